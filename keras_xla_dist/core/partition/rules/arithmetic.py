"""Holds the rules for elementwise operations, reductions and matrix products."""

from collections.abc import Hashable, Sequence

import tensorflow as tf

from keras_xla_dist.core.partition import emitting, filler, folding, moves, signatures, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.rules import pointers
from keras_xla_dist.core.partition.rules.table import (
    attribute,
    axes,
    axes_of,
    broadcast,
    describes,
    rule,
    signature,
    without,
)
from keras_xla_dist.core.partition.signatures import Signature
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import (
    REPLICATED,
    NoRule,
    Reduction,
    Source,
    Value,
    value_of,
)

_ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual Asin Asinh AsString Atan Atan2 Atanh
    BesselI0 BesselI0e BesselI1 BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast
    Ceil CheckNumerics CheckNumericsV2 ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div
    DivNoNan Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs
    FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVars Floor FloorDiv FloorMod Greater
    GreaterEqual Igamma Igammac IgammaGradA Imag Inv Invert IsFinite IsInf IsNan LeakyRelu
    LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual OnesLike Polygamma PopulationCount Pow
    PreventGradient RandomGammaGrad Real RealDiv Reciprocal ReciprocalGrad RegexFullMatch Relu Relu6
    Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid
    SigmoidGrad Sign Sin Sinh Snapshot Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad
    Square SquaredDifference StaticRegexFullMatch StaticRegexReplace StringJoin StringLength
    StringLower StringStrip StringToHashBucket StringToHashBucketFast StringToHashBucketStrong
    StringToNumber StringUpper Sub Tan Tanh TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy
    ZerosLike Zeta
"""
_FACTORS = {"Mul": (0, 1), "RealDiv": (0,), "Neg": (0,)}
_REDUCTIONS: dict[str, Reduction] = {
    "Sum": "sum",
    "Max": "max",
    "Min": "min",
    "Prod": "prod",
    "Any": "any",
    "All": "all",
}


@describes(_ELEMENTWISE)
def elementwise(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    rank = max(value.rank for value in inputs)
    labels = [broadcast(value.dims) for value in inputs]
    used = {label for own in labels for label in own}
    result = op.outputs[0].dtype
    adds = op.type in ("AddN", "AddV2", "Sub") and result.is_floating
    widens = (
        op.type == "Cast" and inputs[0].dtype.is_floating and result in (tf.float32, tf.float64)
    )
    return Signature(
        labels,
        [[label if label in used else None for label in axes(rank)]],
        shapes=[[None if label in used else 1 for label in axes(rank)]],
        addends=range(len(inputs)) if adds or widens else (),
        factors=_FACTORS.get(op.type, ()) if result.is_floating else (),
    )


@rule(_ELEMENTWISE)
def _elementwise(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    if op.type == "Cast" and not op.outputs[0].dtype.is_integer:
        inputs = [emitting.one_device_sizes(builder, inputs[0])]
    elif any(emitting.counts_rows(builder, value) for value in inputs):
        raise NoRule
    if op.type == "Equal" and _have_equal_entries(*inputs):
        return [value_of(tf.ones(inputs[0].dims, tf.bool), REPLICATED, Source.CONSTANTS)]
    if op.type == "Equal" and inputs[0] is inputs[1] and not inputs[0].dtype.is_floating:
        # TensorFlow's checks of ragged tensors would otherwise gather what they compare.
        shape = folding.value_from(builder, list(inputs[0].dims), tf.int32)
        if not builder.has_local_sizes and inputs[0].dtype.is_integer:
            ones = tf.ones(shape.tensor, tf.bool)
            return [
                emitting.describe(ones, op.outputs[0], REPLICATED, Source.BATCH, inputs[0].dims)
            ]
    values = signatures.apply(builder, op, inputs, elementwise(builder, op, inputs))
    values[0].pointer = pointers.after_elementwise(builder, op, inputs, values[0])
    return values


def _have_equal_entries(left: Value, right: Value) -> bool:
    if left.entries is None or right.entries is None:
        return False
    return left.entries.tolist() == right.entries.tolist()


@signature("Select")
def _select(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    labels = axes(inputs[1].rank)
    return Signature([labels[: inputs[0].rank], labels, labels], [labels])


@signature("Bitcast")
def _bitcast(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    if inputs[0].dtype.size != op.outputs[0].dtype.size:
        raise NoRule
    return Signature([axes(inputs[0].rank)], [axes(inputs[0].rank)])


def reduced(
    rank: int, over: Sequence[int], keeps: bool, reduction: Reduction | None, is_sum: bool = False
) -> Signature:
    """Returns the signature of a reduction over the axes `over`. `keeps` is its `keepdims`."""
    labels = axes(rank)
    output = without(labels, over)
    output = output if keeps else [label for label in output if label is not None]
    shape = [1 if label is None else None for label in output]
    addends = [0] if is_sum else []
    return Signature([labels], [output], reduction, shapes=[shape], addends=addends, maskable=[0])


@describes(" ".join([*_REDUCTIONS, "Mean"]))
def _along(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    data, over = inputs[0], axes_of(builder, inputs[1], inputs[0].rank)
    is_sum = op.type == "Sum" and data.dtype.is_floating
    return reduced(data.rank, over, op.get_attr("keep_dims"), _REDUCTIONS.get(op.type), is_sum)


@rule(" ".join(_REDUCTIONS))
def _reduction(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    data, keeps = inputs[0], op.get_attr("keep_dims")
    if inputs[1].sums_to is not None and keeps:
        return _sum_to_shape(builder, op, inputs, inputs[1].sums_to)
    over = axes_of(builder, inputs[1], data.rank)
    if all(data.dims[axis] == 1 for axis in over) and (keeps or not over):
        return [data]
    return signatures.apply(builder, op, inputs, _along(builder, op, inputs))


@rule("BroadcastGradientArgs")
def _broadcast_axes(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Tells the sums that undo a broadcast their target shape, if sizes cannot be compared yet."""
    shapes = [folding.listed(builder, value) for value in inputs]
    values = emitting.run_whole(builder, op, inputs)
    for value, shape in zip(values, shapes, strict=True):
        value.sums_to = shape
    return values


def _sum_to_shape(
    builder: Builder, op: tf.Operation, inputs: list[Value], shape: list[Size]
) -> list[Value]:
    data = inputs[0]
    shape = [1] * (data.rank - len(shape)) + shape
    labels, output = axes(data.rank), broadcast(shape)
    # Two sizes that may differ at run time tell nothing about a split.
    unsure = [
        axis
        for axis, (own, size) in enumerate(zip(shape, data.dims, strict=True))
        if own not in (1, size) and not (builder.is_divided(own) and builder.is_divided(size))
    ]
    described = Signature(
        [without(labels, unsure)], [without(output, unsure)], "sum", shapes=[shape], maskable=[0]
    )
    return signatures.apply(builder, op, inputs, described)


@rule("Mean")
def _mean(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    data, keeps = inputs[0], op.get_attr("keep_dims")
    over = axes_of(builder, inputs[1], data.rank)
    if not data.split or data.split.axis not in over:
        return signatures.apply(builder, op, inputs, _along(builder, op, inputs))
    # A mean of means would be wrong for uneven blocks.
    dtype = tf.float32 if data.dtype in (tf.float16, tf.bfloat16) else data.dtype
    term = tf.reduce_sum(tf.cast(filler.masked(builder, data), dtype), over, keeps)
    term = filler.without_idle(data.split.blocks, term)
    shape = [1 if axis in over else size for axis, size in enumerate(data.dims)]
    shape = shape if keeps else [size for axis, size in enumerate(shape) if axis not in over]
    count = sizes.product(data.dims[axis] for axis in over)
    divisor = tf.cast(builder.global_size(count, tf.int64), dtype)
    placement = data.split.blocks.reduced("sum")
    if dtype == data.dtype and dtype.is_floating and not data.split.blocks.may_be_empty:
        return [value_of(term / divisor, placement, data.source, shape)]
    total = moves.whole(builder, value_of(term, placement, data.source, shape))
    mean = tf.truncatediv(total, divisor) if dtype.is_integer else total / divisor
    return [value_of(tf.cast(mean, data.dtype), REPLICATED, data.source, shape)]


@signature("EuclideanNorm ArgMax ArgMin")
def _reduction_within_rows(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    over = axes_of(builder, inputs[1], inputs[0].rank)
    return reduced(inputs[0].rank, over, attribute(op, "keep_dims", False), None)


@signature("L2Loss")
def _l2_loss(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    return Signature([axes(inputs[0].rank)], [[]], "sum", maskable=[0])


@signature("Cumsum Cumprod CumulativeLogsumexp ReverseV2")
def _along_axes(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    labels = without(axes(inputs[0].rank), axes_of(builder, inputs[1], inputs[0].rank))
    return Signature([labels], [labels], shapes=[inputs[0].dims])


@signature("Roll")
def _roll(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    return _along_axes(builder, op, [inputs[0], inputs[2]])


@signature("OneHot")
def _one_hot(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    labels, shape = axes(inputs[0].rank), list(inputs[0].dims)
    axis = op.get_attr("axis") % (len(labels) + 1)
    shape.insert(axis, *folding.listed(builder, inputs[1]))
    return Signature([labels], [[*labels[:axis], None, *labels[axis:]]], shapes=[shape])


@signature("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matrix_product(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    left, right = inputs
    flips = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    first, second = (-1 if op.get_attr(name) else 1 for name in flips)
    stacks = broadcast(left.dims[:-2]), broadcast(right.dims[:-2])
    stack = [
        label if label in (*stacks[0], *stacks[1]) else None
        for label in axes(max(left.rank, right.rank) - 2)
    ]
    return Signature(
        [[*stacks[0], *"ij"[::first]], [*stacks[1], *"jk"[::second]]],
        [[*stack, *"ik"]],
        "sum",
        is_heavy=True,
        factors=(0, 1) if op.outputs[0].dtype in (tf.float32, tf.float64) else (),
        maskable=(0, 1),
    )


@signature("Einsum")
def _einsum(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    operands, result = op.get_attr("equation").decode().split("->")
    labels: list[list[Hashable]] = []
    for subscripts, value in zip(operands.split(","), inputs, strict=True):
        before, _, after = subscripts.partition("...")
        labels.append(
            [*before, *broadcast(value.dims[len(before) : value.rank - len(after)]), *after]
        )
    pairs = zip(operands.split(","), inputs, strict=True)
    width = max(value.rank - len(subscripts.replace("...", "")) for subscripts, value in pairs)
    used = {label for own in labels for label in own}
    before, dots, after = result.partition("...")
    middle = [label if label in used else None for label in axes(width)] if dots else []
    output = [*before, *middle, *after]
    return Signature(labels, [output], "sum", is_heavy=True, maskable=range(len(inputs)))
