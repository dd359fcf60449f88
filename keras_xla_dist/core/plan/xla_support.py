"""Says whether XLA can run an operation, judging from its definition alone.

It looks up XLA's kernels for the device and the dtypes, and also rules out the operations that XLA
would accept but run differently.
"""

import functools
from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.graph.flow import Node

# XLA has kernels for these, but they do something else.
_OVERRIDES = {
    "Assert": "XLA drops assertions",
    "CheckNumerics": "XLA drops numeric checks",
    "CheckNumericsV2": "XLA drops numeric checks",
}
# This attribute lets a write go past the end of a list. XLA overwrites the last element instead.
_GROWS = "resize_if_index_out_of_bounds"
_DATA_MOVEMENT = frozenset(
    """
    Bitcast BroadcastTo Cast CheckNumerics CheckNumericsV2 ConcatV2 DynamicPartition DynamicStitch
    EnsureShape ExpandDims FakeParam Fill GatherNd GatherV2 Identity IdentityN OnesLike Pack Pad
    PadV2 ParallelDynamicStitch PlaceholderWithDefault RaggedGather RaggedTensorToSparse
    RaggedTensorToTensor Reshape Select SelectV2 Slice SparseFillEmptyRows SparseReorder
    SparseToDense Split SplitV Squeeze StopGradient StridedSlice Tile Transpose Unpack ZerosLike
    XlaDynamicSlice
    """.split()
)


def refusal(node: Node, device_type: str) -> str | None:
    """Returns why an operation cannot be compiled, or None if it can."""
    op_type, definition = node.type, node.definition
    if op_facts.is_collective(op_type):
        return "it communicates with other replicas"
    if op_type in _OVERRIDES:
        return _OVERRIDES[op_type]
    if op_type == "TensorListSetItem" and definition.attr[_GROWS].b:
        return "XLA cannot grow a `TensorArray` that has `dynamic_size=True`"
    if op_type == "FakeParam" and definition.attr["dtype"].type == tf.variant:
        return "XLA cannot differentiate a loop inside a branch"
    if op_type in op_facts.PYTHON_CALLS:
        return "it calls Python"
    if op_type in op_facts.CONTROL_FLOW:
        return None  # Judged by the functions that it calls.
    kernels = op_facts.xla_kernels(op_type, device_type)
    if not kernels:
        return "XLA has no kernel for it"
    for kernel in kernels:
        if all(allowed.issuperset(_dtypes(definition, name)) for name, allowed in kernel.items()):
            return None
    return "XLA has no kernel for it with these dtypes"


def is_arithmetic(node: Node) -> bool:
    """Returns whether an operation computes floats from floats, as opposed to moving them."""
    if not _may_compute(node.type) or not _any_real(node.op.outputs):
        return False
    return node.type in op_facts.PYTHON_CALLS or _any_real(node.inputs)


@functools.cache
def _may_compute(op_type: str) -> bool:
    return not (
        op_type in _DATA_MOVEMENT | op_facts.CONTROL_FLOW
        or op_type.startswith(("TensorList", "Optional", "Lookup"))
        or op_facts.is_collective(op_type)
    )


def _any_real(tensors: Sequence[tf.Tensor]) -> bool:
    return any(op_facts.is_real(tensor.dtype) for tensor in tensors)


def _dtypes(definition: tf.compat.v1.NodeDef, attribute: str) -> list[int]:
    if attribute not in definition.attr:
        return []
    value = definition.attr[attribute]
    return [value.type] if value.type else list(value.list.type)
