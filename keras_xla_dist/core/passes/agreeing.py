"""Keeps the workers' variables identical, although each worker's GPUs run kernels of their own.

XLA picks the kernel of a reduction or a product by timing it, in each process, and kernels add in
different orders. So a norm of equal gradients may differ in its last bit. Whatever such a result
contributes to a variable is replaced with its mean over the replicas, which all receive alike.
"""

import math
from collections.abc import Iterator

import tensorflow as tf

from keras_xla_dist.core.config import Target
from keras_xla_dist.core.graph import marks, op_facts
from keras_xla_dist.core.graph.flow import Edit, Flow, Node, in_every_body

_REORDERED = frozenset(
    """
    AvgPool BatchMatMul BatchMatMulV2 BatchMatMulV3 BiasAddGrad Cholesky Conv2D Cumprod Cumsum
    Einsum EuclideanNorm L2Loss LogSoftmax MatMul MatrixInverse MatrixSolve MatrixTriangularSolve
    Mean Prod Qr SelfAdjointEigV2 Softmax Sum Svd
    """.split()
)
_READ_NO_VALUES = op_facts.MEASUREMENTS | {"OnesLike", "ZerosLike"}
# Up to so many elements are averaged in float64, which leaves values that were equal as they are.
_MOST_EXACT = 2**16
_LABEL = "rounded values"


def agree_on_rounding(flow: Flow, target: Target) -> Flow:
    """Averages results that may round differently by worker, before they reach a variable."""
    is_needed = target.replicas.worker_count > 1 and target.replicas.have_own_memory
    return _agree(flow, target) if is_needed else flow


@in_every_body
def _agree(edit: Edit, target: Target) -> None:
    shared = set(_shared_inputs(edit.flow, target))
    rounded: set[int] = set()  # The ids of the tensors that may differ in their last bits.
    means: dict[int, tf.Tensor] = {}
    for node in (node for node in edit.flow.nodes if not node.exchange):
        inputs = list(node.inputs)
        doubted = {i: t for i, t in enumerate(inputs) if id(t) in rounded and (node, i) in shared}
        if doubted and _is_time(node, sum(map(_size, doubted.values()))):
            for place, tensor in doubted.items():
                if id(tensor) not in means:
                    with edit.in_place_of(node):
                        means[id(tensor)] = _mean(tensor, target.replicas.count)
                inputs[place] = means[id(tensor)]
            edit.change(node, inputs=inputs)
        reorders = any(inner.type in _REORDERED for inner in node.within())
        if reorders or any(id(tensor) in rounded for tensor in inputs):
            rounded.update(id(tensor) for tensor in node.op.outputs if tensor.dtype.is_floating)


def _shared_inputs(flow: Flow, target: Target) -> Iterator[tuple[Node, int]]:
    """Yields the inputs that reach, without an exchange, a variable whose copies are all equal.

    All replicas should have the same values in these inputs, so only these may be averaged.
    """
    needed: set[int] = set()
    for node in reversed(flow.nodes):
        places: list[int] = []
        if node.bodies:  # Its results may mix such values with the replica's own.
            first = len(node.inputs) - len(node.arguments)
            for body in node.bodies:
                inside = {id(one.inputs[place]) for one, place in _shared_inputs(body, target)}
                places += [first + i for i, given in enumerate(body.inputs) if id(given) in inside]
            places += range(first) if places else ()
        elif node.writes:
            handles = (id(target.resources.get(id(handle))) for handle in node.writes)
            places += range(len(node.inputs)) if target.equal_variables.issuperset(handles) else ()
        elif not node.exchange and node.type not in _READ_NO_VALUES:
            places = [i for i, tensor in enumerate(node.op.outputs) if id(tensor) in needed]
            if places and node.type != "IdentityN":
                places = list(range(len(node.inputs)))
        needed.update(id(node.inputs[place]) for place in places)
        yield from ((node, place) for place in places)


def _is_time(node: Node, elements: float) -> bool:
    """Returns whether to average a node's inputs now, as later would cost more or be too late."""
    if node.writes or node.bodies or not all(t.dtype.is_floating for t in node.op.outputs):
        return True
    return node.type not in _REORDERED and elements < max(map(_size, node.op.outputs))


def _size(tensor: tf.Tensor) -> float:
    size = tensor.shape.num_elements()
    return math.inf if size is None else size


def _mean(tensor: tf.Tensor, count: int) -> tf.Tensor:
    is_exact = _size(tensor) <= _MOST_EXACT or tensor.dtype == tf.float64
    wide = tf.cast(tensor, tf.float64 if is_exact else tf.float32)
    return tf.cast(marks.exchange([wide], "sum", _LABEL)[0] / count, tensor.dtype)
