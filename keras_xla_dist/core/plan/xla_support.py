"""What XLA can run, judged from an operation's definition alone."""

import tensorflow as tf

from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.private.tf_private import tf_private

# XLA has kernels for these, but they do something else.
_OVERRIDES = {
    "Assert": "XLA drops assertions",
    "CheckNumerics": "XLA drops numeric checks",
    "CheckNumericsV2": "XLA drops numeric checks",
}
# With this attribute, a write past the end of a list. XLA overwrites the last element instead.
_GROWS = "resize_if_index_out_of_bounds"
_DATA_MOVEMENT = frozenset(
    """
    Bitcast BroadcastTo Cast CheckNumerics CheckNumericsV2 ConcatV2 DynamicPartition DynamicStitch
    EnsureShape ExpandDims FakeParam Fill GatherNd GatherV2 Identity IdentityN OnesLike Pack Pad
    PadV2 ParallelDynamicStitch PlaceholderWithDefault RaggedGather RaggedTensorToSparse
    RaggedTensorToTensor Reshape Select SelectV2 Slice SparseFillEmptyRows SparseReorder
    SparseToDense Split SplitV Squeeze StopGradient StridedSlice Tile Transpose Unpack ZerosLike
    """.split()
)


def refusal(definition: tf.compat.v1.NodeDef, device_type: str) -> str | None:
    """Returns why an operation cannot be compiled, or None if it can."""
    op_type = definition.op
    if is_collective(definition):
        return "it communicates with other replicas"
    if op_type in _OVERRIDES:
        return _OVERRIDES[op_type]
    if _GROWS in definition.attr and definition.attr[_GROWS].b:
        return "XLA cannot grow a `TensorArray` that has `dynamic_size=True`"
    if op_type == "FakeParam" and definition.attr["dtype"].type == tf.variant:
        return "XLA cannot differentiate a loop inside a branch"
    if op_type in op_facts.PYTHON_CALLS:
        return "it calls Python"
    if op_type in op_facts.CONTROL_FLOW or tf_private.op_def(op_type) is None:
        return None  # Judged by the functions that it calls.
    kernels = op_facts.xla_kernels(op_type, device_type)
    if not kernels:
        return "XLA has no kernel for it"
    for kernel in kernels:
        if all(allowed.issuperset(_dtypes(definition, name)) for name, allowed in kernel.items()):
            return None
    return "XLA has no kernel for it with these dtypes"


def is_collective(definition: tf.compat.v1.NodeDef) -> bool:
    return definition.op.startswith(("Collective", "Nccl"))


def is_arithmetic(definition: tf.compat.v1.NodeDef) -> bool:
    """Whether an operation computes floats from floats, as opposed to moving them."""
    op_type = definition.op
    signature = tf_private.op_def(op_type)
    if (
        signature is None
        or op_type in _DATA_MOVEMENT
        or op_type in op_facts.CONTROL_FLOW
        or op_type.startswith(("TensorList", "Optional", "Lookup"))
        or is_collective(definition)
    ):
        return False

    def any_real(arguments: list) -> bool:
        return any(
            op_facts.is_real(tf.as_dtype(dtype))
            for argument in arguments
            for dtype in (
                [argument.type]
                if argument.type
                else _dtypes(definition, argument.type_attr or argument.type_list_attr)
            )
        )

    is_python = op_type in op_facts.PYTHON_CALLS
    return any_real(signature.output_arg) and (is_python or any_real(signature.input_arg))


def _dtypes(definition: tf.compat.v1.NodeDef, attribute: str) -> list[int]:
    if attribute not in definition.attr:
        return []
    value = definition.attr[attribute]
    return [value.type] if value.type else list(value.list.type)
