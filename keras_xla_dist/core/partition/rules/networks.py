"""Holds the rules for operations that treat each row, or each matrix of a stack, by itself.

Examples are convolutions, pooling, softmax, image operations and linear algebra.
"""

from collections.abc import Hashable

import tensorflow as tf

from keras_xla_dist.core.partition import folding, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.rules.table import attribute, axes, broadcast, signature
from keras_xla_dist.core.partition.signatures import Signature
from keras_xla_dist.core.partition.values import NoRule, Value

# Inputs and outputs: "b" has the rows on its first axis, "s" is the shape of a "b", and "-" has
# no rows. An output without rows is a sum over them.
_BY_ROW = {
    "b-->b": "Conv2D Conv3D DepthwiseConv2dNative Dilation2D",
    "s-b->b": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "b-b->-": """
        Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter
        Dilation2DBackpropFilter
    """,
    "b-b->b": "Dilation2DBackpropInput",
    "b->b": """
        AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2 LRN DepthToSpace SpaceToDepth
        ExtractImagePatches ExtractVolumePatches ResizeArea ResizeBicubic ResizeBilinear
        ResizeNearestNeighbor ResizeNearestNeighborGrad ScaleAndTranslate
    """,
    "sb->b": "AvgPoolGrad AvgPool3DGrad",
    "bbb->b": "MaxPoolGrad MaxPool3DGrad MaxPoolGradGrad MaxPoolGradV2 LRNGrad",
    "bb->b": """
        ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad InTopKV2 LowerBound UpperBound
    """,
    "bb->bb": "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
}
_FORMS = {op_type: form for form, op_types in _BY_ROW.items() for op_type in op_types.split()}
# How many of the last axes each input and output needs whole.
_BY_STACK = {
    (1, 1): "Softmax LogSoftmax FFT IFFT RFFT IRFFT RGBToHSV HSVToRGB",
    (2, 2): """
        Cholesky MatrixBandPart MatrixInverse MatrixSquareRoot FFT2D IFFT2D RFFT2D IRFFT2D
    """,
    (3, 3): "AdjustContrastv2 AdjustHue AdjustSaturation FFT3D IFFT3D RFFT3D IRFFT3D",
    (1, 1, 1): "TopKV2",
    (1, 2): "MatrixDiag",
    (2, 0): "MatrixDeterminant",
    (2, 0, 0): "LogMatrixDeterminant",
    (2, 1): "MatrixDiagPart",
    (2, 2, 2): "Qr",
}
_CORES = {op_type: form for form, op_types in _BY_STACK.items() for op_type in op_types.split()}


@signature(" ".join(_FORMS))
def _by_row(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    given, made = _FORMS[op.type].split("->")
    if op.type == "SoftmaxCrossEntropyWithLogits" and any(v.dims[0] == 1 for v in inputs):
        raise NoRule  # It broadcasts.

    def labels(letter: str, rank: int | None) -> list[Hashable]:
        if rank is None:
            raise NoRule
        return ["rows" if axis == 0 and letter != "-" else None for axis in range(rank)]

    pairs = list(zip(given, inputs, strict=False))
    rank = next(value.rank for letter, value in pairs if letter == "b")
    return Signature(
        [labels(letter, value.rank) if letter == "b" else () for letter, value in pairs],
        [
            labels(letter, rank if output.shape.rank is None else output.shape.rank)
            for letter, output in zip(made, op.outputs, strict=True)
        ],
        "sum",
        size_inputs={given.index("s"): labels("b", rank)} if "s" in given else {},
        is_heavy="Conv" in op.type,
        maskable=(0, 2) if "Conv" in op.type else (2,),  # For the gradients of filters.
    )


@signature(" ".join(_CORES))
def _by_stack(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    core, *results = _CORES[op.type]
    stack = axes(inputs[0].rank - core)
    keeps_shape = "Softmax" in op.type or op.type == "MatrixBandPart"
    return Signature(
        [stack + [None] * core],
        [stack + [None] * result for result in results],
        shapes=[inputs[0].dims] if keeps_shape else (),
    )


@signature("MatrixDiagV3 MatrixDiagPartV3")
def _diagonal(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    if len(set(folding.integers(builder, inputs[1]))) > 1:
        raise NoRule  # A band.
    core = 1 if op.type == "MatrixDiagV3" else 2
    stack = axes(inputs[0].rank - core)
    return Signature([stack + [None] * core], [stack + [None] * (3 - core)])


@signature("MatrixSolve MatrixTriangularSolve")
def _solve(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    stack = axes(max(value.rank for value in inputs) - 2)
    labels = [[*broadcast(value.dims[:-2]), None, None] for value in inputs]
    return Signature(labels, [[*stack, None, None]])


@signature("BiasAdd")
def _bias_add(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    labels = axes(inputs[0].rank)
    return Signature([labels, [labels[_channel_axis(op)]]], [labels])


@signature("BiasAddGrad")
def _bias_gradient(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    labels = axes(inputs[0].rank)
    return Signature([labels], [[labels[_channel_axis(op)]]], "sum", maskable=[0])


@signature("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _transform(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    image = ["rows", None, None, None]
    return Signature([image, [None if inputs[1].dims[0] == 1 else "rows", None]], [image])


@signature("ReverseSequence")
def _reverse_sequence(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    rank = inputs[0].rank
    labels = ["rows" if axis == op.get_attr("batch_dim") % rank else None for axis in range(rank)]
    return Signature([labels, ["rows"]], [labels], shapes=[inputs[0].dims])


@signature("SpaceToBatchND BatchToSpaceND")
def _space_and_batch(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    """Describes the operations with which dilated convolutions stack copies of the batch."""
    copies, rows = sizes.product(folding.integers(builder, inputs[1])), inputs[0].dims[0]
    result = rows * copies if op.type == "SpaceToBatchND" else sizes.quotient(rows, copies)
    rest = [None] * (inputs[0].rank - 1)
    if result is None:
        raise NoRule
    labels = ["rows", *rest]
    return Signature([labels], [labels], shapes=[[result, *rest]], resized=["rows"])


def _channel_axis(op: tf.Operation) -> int:
    return 1 if attribute(op, "data_format") == b"NCHW" else -1
