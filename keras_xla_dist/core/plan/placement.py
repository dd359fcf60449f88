"""Decides, for each operation, whether XLA runs it, and records the reason if not.

An operation stays outside if XLA has no kernel for it, if its size depends on the data, if it uses
another device or the host's resources, or if XLA has already refused it.
"""

import dataclasses
import enum
from collections.abc import Mapping, Sequence

import tensorflow as tf

from keras_xla_dist.core.config import Target
from keras_xla_dist.core.graph import marks, op_facts
from keras_xla_dist.core.graph.flow import Node
from keras_xla_dist.core.plan import constants, loops, xla_support
from keras_xla_dist.core.private.tf_private import COLOCATION
from keras_xla_dist.core.replicas import Replicas, is_variable, same_device

OF_THE_DATA = "its size depends on the data"
# These operations turn a varying number of values back into rows.
_BACK_TO_ROWS = (
    *("RaggedTensorToTensor", "SparseToDense", "SparseTensorDenseMatMul", "ScatterNd"),
    *("Segment", "UnsortedSegment", "SparseSegment", "DynamicStitch", "ParallelDynamicStitch"),
    *("DenseBincount", "RaggedBincount", "SparseBincount"),
)


class Lane(enum.IntEnum):
    """A lane says how an operation is run: by XLA, or in one of three ways outside it."""

    PLAIN = 0  # TensorFlow's ordinary kernels, on each replica.
    XLA = 1
    ONCE = 2  # Writes to a variable that the replicas share.
    CONTROL = 3  # A branch, loop or call whose bodies are cut in their turn.


@dataclasses.dataclass(frozen=True)
class Place:
    """A place is an operation's lane, with the reason if that lane is not XLA."""

    lane: Lane
    reason: str = ""
    culprit: str = ""  # The type of the operation that the reason is about.
    is_cause: bool = True  # False if it only follows another operation out of XLA.
    lockstep: bool = False  # For CONTROL: whether the replicas must take it together.


def place_nodes(
    nodes: Sequence[Node], around: Target, refused: Mapping[Node, str]
) -> dict[Node, Place]:
    """Returns each node's place. `refused` holds what failed when XLA tried it."""
    ragged = _ragged_tensors(nodes, around.ragged_inputs)
    recompiling = constants.recompiling_nodes(nodes)
    places = {}
    for node in nodes:
        place = _own_place(node, around)
        if place.lane is Lane.XLA:
            if not around.config.for_xla:
                place = Place(Lane.PLAIN, "XLA is off", is_cause=False)
            elif node in refused:
                place = Place(Lane.PLAIN, refused[node], node.type)
            elif any(id(tensor) in ragged for tensor in (*node.inputs, *node.op.outputs)):
                place = Place(Lane.PLAIN, OF_THE_DATA, node.type)
            elif node in recompiling:
                reason = "XLA would compile again for each value of its size or offset"
                place = Place(Lane.PLAIN, reason, node.type)
        places[node] = place

    # XLA would return a copy of a table's block, for a lookup of a few rows.
    compiled_readers = {s for n in nodes if places[n].lane is not Lane.PLAIN for s in n.sources}
    for node in nodes:
        is_block = node.type == "ReadVariableOp" and not op_facts.is_static(node.op.outputs[0])
        if is_block and node not in compiled_readers and places[node].lane is Lane.XLA:
            places[node] = Place(Lane.PLAIN, "it feeds a host operation", is_cause=False)
    # Preparation for a host operation would only make a region that computes nothing.
    prepares: set[Node] = set()
    for node in nodes:
        reads = node.type in op_facts.VARIABLE_READS or node.writes or node.exchange
        if not reads and not is_arithmetic(node) and prepares.issuperset(node.sources):
            prepares.add(node)
    for node in reversed(nodes):
        for source in node.sources if places[node].lane is Lane.PLAIN else ():
            if source in prepares and places[source].lane is Lane.XLA:
                places[source] = Place(Lane.PLAIN, "it feeds a host operation", is_cause=False)
    return places


def is_arithmetic(node: Node) -> bool:
    """Returns whether a node, or any operation in its bodies, computes floats from floats."""
    if node.type == "Mul" and any(map(_is_mask, node.inputs)):
        return False  # It only selects, as the gradient of a sharded lookup does.
    return any(map(xla_support.is_arithmetic, node.within()))


def _is_mask(tensor: tf.Tensor) -> bool:
    while tensor.op.type in ("Reshape", "ExpandDims"):
        tensor = tensor.op.inputs[0]
    return tensor.op.type == "Cast" and tensor.op.inputs[0].dtype == tf.bool


def _own_place(node: Node, around: Target) -> Place:
    replicas, op = around.replicas, node.op
    within = list(node.within())
    is_control_flow = op.type in op_facts.CONTROL_FLOW
    written = [around.resources.get(id(tensor)) for tensor in node.writes]
    if any(h is not None and replicas.share(h) for h in written):
        lane = Lane.CONTROL if is_control_flow else Lane.ONCE
        return Place(lane, "it writes a variable that the replicas share", op.type, lockstep=True)
    if is_control_flow and any(inner.exchange for inner in within):
        return Place(Lane.CONTROL, "replicas exchange values inside it", op.type, lockstep=True)

    obstacle = _obstacle(node, within, around)
    if any(isinstance(inner.mark, marks.Once) for inner in within):
        reason, culprit = obstacle or ("it acts once for all replicas", op.type)
        return Place(Lane.CONTROL if is_control_flow else Lane.ONCE, reason, culprit, lockstep=True)
    if obstacle is None:
        if is_control_flow and around.config.for_xla and (resizing := loops.resizing_node(node)):
            reason = f"XLA gets a loop wrong when sizes inside it change, as at its {resizing.type}"
            return Place(Lane.PLAIN, reason, op.type)
        return Place(Lane.XLA)
    has_lists = any(tensor.dtype == tf.variant for tensor in (*node.inputs, *op.outputs))
    is_worth_cutting = (
        is_control_flow and around.config.for_xla and not has_lists and is_arithmetic(node)
    )
    return Place(Lane.CONTROL if is_worth_cutting else Lane.PLAIN, *obstacle)


def _obstacle(node: Node, within: list[Node], around: Target) -> tuple[str, str] | None:
    """Returns why XLA should not run `node`, and the type of the operation to blame."""
    replicas, op = around.replicas, node.op
    for inner in within:
        if reason := xla_support.refusal(inner, replicas.device_type):
            return reason, inner.type
    if any(tensor.dtype == tf.string for tensor in (*node.inputs, *op.outputs)):
        return "it works on strings", op.type
    for tensor in node.inputs:
        if tensor.dtype == tf.resource:
            handle = around.resources.get(id(tensor))
            if handle is None or not is_variable(handle):
                return "it uses a resource that lives on the host", op.type
            if not replicas.own(handle):
                return f"it uses a variable on another device, {handle.device}", op.type
    if is_pinned(node.definition, replicas):
        return f"it is pinned to {op.device}", op.type
    return None


def is_pinned(definition: tf.compat.v1.NodeDef, replicas: Replicas) -> bool:
    """Returns whether the step asked for a device that is not the replica's."""
    if not definition.device or COLOCATION in definition.attr:
        return False
    home = tf.DeviceSpec.from_string(replicas.devices[0])
    wanted = home.make_merged_spec(tf.DeviceSpec.from_string(definition.device))
    return not same_device(wanted.to_string(), replicas.devices[0])


def _ragged_tensors(nodes: Sequence[Node], inputs: Sequence[tf.Tensor]) -> set[int]:
    """Returns the ids of the tensors whose size changes with the values in the batch."""
    ragged = set(map(id, inputs))
    sizes: set[int] = set()  # Integers that tell such a size.
    counts: set[int] = set()  # Integers computed from values, which may become sizes.
    for node in nodes:
        op = node.op
        if _counts_values(node, counts):
            counts.update(map(id, op.outputs))
        # XLA would compile again for every value of such a size.
        is_sized_by_values = any(
            id(node.inputs[i]) in counts for i in op_facts.SIZE_INPUTS.get(op.type, ())
        )
        if op.type.startswith(_BACK_TO_ROWS) or op_facts.picks_known_dimensions(op):
            continue
        if isinstance(node.mark, marks.Bucketed):
            continue
        pairs = [(node.inputs, op.outputs)]
        if op.type in ("IdentityN", "ShapeN"):
            pairs = [([a], [b]) for a, b in zip(node.inputs, op.outputs, strict=True)]
        for sources, results in pairs:
            from_size = any(id(tensor) in sizes for tensor in sources)
            from_ragged = any(id(tensor) in ragged for tensor in sources)
            for result in results:
                if result.dtype == tf.resource:
                    continue
                if op_facts.is_static(result):
                    measures = from_ragged and op.type in ("Shape", "ShapeN", "Size")
                    if result.dtype.is_integer and (from_size or measures):
                        sizes.add(id(result))
                elif (
                    from_size or from_ragged or is_sized_by_values or op_facts.selects_by_value(op)
                ):
                    ragged.add(id(result))
    return ragged


def _counts_values(node: Node, counts: set[int]) -> bool:
    op = node.op
    if (
        not op.outputs
        or not op.outputs[0].dtype.is_integer
        or op.type in ("Shape", "ShapeN", "Size")
    ):
        return False
    if op.type in ("Sum", "Max", "Min") and not op_facts.is_static(node.inputs[0]):
        return True
    from_float = op.type == "Cast" and node.inputs[0].op.type in ("Sum", "Max", "Min", "IdentityN")
    return (from_float and node.inputs[0].dtype.is_floating) or any(
        id(t) in counts for t in node.inputs
    )
