"""Lists facts about TensorFlow's operations that both tracing and planning need.

Examples are which operations have bodies, which read variables, and which have an XLA kernel.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph.walks import in_order_of_need, reached
from keras_xla_dist.core.private.tf_private import tf_private

BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
LOOPS = frozenset({"While", "StatelessWhile"})
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
CONTROL_FLOW = BRANCHES | LOOPS | CALLS
PYTHON_CALLS = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})
VARIABLE_READS = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
)
VARIABLE_ASSIGNMENTS = frozenset({"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"})
MEASURES = frozenset({"Shape", "ShapeN", "Size", "Rank"})
MEASUREMENTS = MEASURES | {"VariableShape", "TensorListElementShape"}
# Aliases return their inputs unchanged. Views return a tensor that shares its source's memory.
ALIASES = frozenset("EnsureShape Identity IdentityN PlaceholderWithDefault StopGradient".split())
VIEWS = ALIASES - {"StopGradient"} | {"ExpandDims", "ReadVariableOp", "Reshape", "Squeeze"}
# The inputs of an operation whose values decide the size of its result.
SIZE_INPUTS: dict[str, tuple[int, ...]] = {
    op_type: inputs
    for inputs, op_types in {
        (0,): """Fill Empty RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal
            StatelessRandomUniformV2 StatelessRandomUniformIntV2 StatelessRandomNormalV2
            StatelessTruncatedNormalV2""",
        (1,): """Reshape Tile BroadcastTo OneHot TopKV2 Pad PadV2 MirrorPad SplitV Bincount
            DenseBincount ResizeBilinear ResizeNearestNeighbor""",
        (2,): """Slice ScatterNd UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMin
            UnsortedSegmentMax""",
        (0, 1, 2): "Range",
        (1, 2, 3): "StridedSlice",
    }.items()
    for op_type in op_types.split()
}
_SELECTIONS = frozenset(
    """
    Where Unique UniqueV2 UniqueWithCounts UniqueWithCountsV2 DynamicPartition ListDiff
    NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV5 ComputeAccidentalHits
    """.split()
)


def is_static(tensor: tf.Tensor) -> bool:
    return tensor.shape.is_fully_defined()


def is_collective(op_type: str) -> bool:
    return op_type.startswith(("Collective", "Nccl"))


def is_real(dtype: tf.DType) -> bool:
    """Returns whether `dtype` is a floating-point or a complex type."""
    return dtype.is_floating or dtype.is_complex


def wire_dtype(dtype: tf.DType) -> tf.DType:
    """Returns the dtype in which a collective sends tensors of `dtype`.

    NCCL takes neither bfloat16 nor booleans, and TensorFlow keeps int32 on the host.
    """
    if dtype == tf.bfloat16:
        return tf.float32
    return tf.int64 if dtype.is_integer or dtype.is_bool else dtype


def byte_size(tensor: tf.Tensor) -> int:
    return tensor.shape.num_elements() * tensor.dtype.size


def selects_by_value(op: tf.Operation) -> bool:
    """Returns whether the sizes of the outputs of `op` depend on the values of its inputs."""
    if op.type in _SELECTIONS:
        return True
    # Operations that make ragged or sparse tensors return int64 splits or indices with them.
    return (
        len(op.outputs) > 1
        and op.type not in CONTROL_FLOW | PYTHON_CALLS
        and any(output.dtype == tf.int64 and not is_static(output) for output in op.outputs)
        and not xla_kernels(op.type, "CPU")
    )


def behind_identities(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def ancestors(
    tensors: Iterable[tf.Tensor], follows: Callable[[tf.Tensor], bool]
) -> list[tf.Tensor]:
    """Returns `tensors` and their ancestors, going only through inputs that `follows` accepts."""
    return in_order_of_need(tensors, lambda tensor: filter(follows, tensor.op.inputs))


def live_operations(
    graph: Any, stand_ins: Mapping[int, tf.Tensor] | None = None
) -> list[tf.Operation]:
    """Returns the operations that run, in the order they were made, each after its inputs.

    Args:
        stand_ins: Tensors that take the place of others, by the ids of those. An operation whose
            outputs are replaced follows their stand-ins, and does not need its inputs.
    """

    def sources(op: tf.Operation) -> list[tf.Operation]:
        if stand_ins and op.outputs and id(op.outputs[0]) in stand_ins:
            return [stand_ins[id(tensor)].op for tensor in op.outputs]
        return [*(tensor.op for tensor in op.inputs), *op.control_inputs]

    needs = functools.cache(sources)
    live = reached([*graph.control_outputs, *(tensor.op for tensor in graph.outputs)], needs)
    # A gradient gives a loop new inputs, long after it was made.
    recorded = (op for op in graph.get_operations() if op in live)
    return in_order_of_need(recorded, lambda op: reversed(needs(op)))


def scales_by(op: tf.Operation, factor: float) -> bool:
    """Returns whether `op` multiplies by the constant `factor`, or divides by its inverse."""
    if op.type == "Mul":
        operands, expected = op.inputs, factor
    elif op.type in ("RealDiv", "DivNoNan"):
        operands, expected = op.inputs[1:], 1 / factor
    else:
        return False
    values = (tf.get_static_value(operand) for operand in operands if operand.shape.rank == 0)
    return any(value is not None and abs(float(value) / expected - 1) < 1e-3 for value in values)


def picks_known_dimensions(op: tf.Operation) -> bool:
    """Returns whether `op` is `tf.shape(x)[...]` of dimensions that are known while tracing."""
    if op.type != "StridedSlice" or op.inputs[0].op.type != "Shape":
        return False
    if op.outputs[0].shape.rank == 1:
        return tf_private.value_as_shape(op.outputs[0]).is_fully_defined()
    return known_dimension(op.outputs[0]) is not None


def known_dimension(size: tf.Tensor) -> int | None:
    """Returns the value of a scalar `tf.shape(x)[i]`, if it is known while tracing."""
    op = size.op
    if op.type != "StridedSlice" or op.inputs[0].op.type != "Shape" or size.shape.rank != 0:
        return None
    shape, index = op.inputs[0].op.inputs[0].shape, tf.get_static_value(op.inputs[1])
    if index is None:
        index = tf_private.evaluate_constant(op.inputs[1])  # Slower, but it does arithmetic.
    return None if index is None or shape.rank is None else shape[int(index[0])]


@functools.cache
def is_stateful(op_type: str) -> bool:
    """Returns whether a type of operation is stateful. An unknown type counts as stateful.

    The answer is cached, since TensorFlow parses an operation's `op_def` anew on each use.
    """
    definition = tf_private.op_def(op_type)
    return definition is None or definition.is_stateful


@functools.cache
def xla_kernels(op_type: str, device_type: str) -> tuple[dict[str, frozenset[int]], ...]:
    """Returns, for each XLA kernel of an operation, the dtypes that its attributes allow."""
    _register_xla_kernels()
    return tuple(
        {rule.name: frozenset(rule.allowed_values.list.type) for rule in kernel.constraint}
        for kernel in tf_private.kernels_for(op_type).kernel
        if kernel.device_type == f"XLA_{device_type}_JIT"
    )


@functools.cache
def _register_xla_kernels() -> None:
    """Lowers a trivial function, since TensorFlow registers XLA's kernels only on first use."""
    with tf.init_scope():
        lowered = tf.function(lambda x: -x, jit_compile=True, autograph=False)
        with tf.device("CPU:0"):
            lowered.experimental_get_compiler_ir(tf.constant(0.0))(stage="hlo")
