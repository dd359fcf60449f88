"""Rewrites a few operations for which XLA's code is unsafe, or slow on CPUs.

Two tables at the end give, for each type of operation, a test of whether the rewrite applies, the
rewrite itself, and the sentence that `explain` shows for it.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.config import Target
from keras_xla_dist.core.graph import marks, op_facts
from keras_xla_dist.core.graph.flow import Edit, in_every_body
from keras_xla_dist.core.private.tf_private import tf_private

_LARGEST_DEPTHWISE_WINDOW = 49
_SHIFTED = "depthwise convolutions are computed as shifted products"
# Which operand each is the gradient of.
_DEPTHWISE_GRADIENTS = {
    "DepthwiseConv2dNativeBackpropInput": 0,
    "DepthwiseConv2dNativeBackpropFilter": 1,
}

Tensors = Sequence[tf.Tensor]


@in_every_body
def respell_for_xla(edit: Edit, target: Target) -> None:
    """Replaces each operation in this module's tables with an equivalent that suits XLA."""
    table = _FOR_SAFETY | (_FASTER_ON_CPUS if target.compiles_for_cpus else {})
    for node in edit.flow.nodes if target.config.for_xla else ():
        if node.type in table:
            applies, respell, how = table[node.type]
            if applies(node.op, node.inputs):
                with edit.in_place_of(node):
                    result = respell(node.op, node.inputs)
                marks.attach(result.op, marks.Respelled(how))
                edit.replace(node.op.outputs[0], result)


def _has_known_image(op: tf.Operation, shape: tf.TensorShape) -> bool:
    return (
        op.get_attr("data_format") == b"NHWC" and shape.rank == 4 and shape[1:].is_fully_defined()
    )


def _pools_whole_tiles(op: tf.Operation, inputs: Tensors) -> bool:
    window = op.get_attr("ksize")
    return (
        _has_known_image(op, inputs[0].shape)
        and op.get_attr("padding") != b"EXPLICIT"
        and window == op.get_attr("strides")
        and window[0] == window[3] == 1
        and all(inputs[0].shape[axis] % window[axis] == 0 for axis in (1, 2))
    )


def _max_pool_gradient(op: tf.Operation, inputs: Tensors) -> tf.Tensor:
    """Gives each tile's gradient to its first maximum, as TensorFlow's kernel does."""
    images, _, upstream = inputs
    _, height, width, channels = images.shape
    _, down, across, _ = op.get_attr("ksize")
    tiles = tf.reshape(images, [-1, height // down, down, width // across, across, channels])
    # Comparing with the forward maxima would be unsafe: XLA may compute the images again, and round
    # differently.
    first, best = tf.constant(0), tiles[:, :, 0, :, 0]
    for place, (row, column) in enumerate(np.ndindex(down, across)):
        candidate = tiles[:, :, row, :, column]
        first, best = tf.where(candidate > best, place, first), tf.maximum(candidate, best)
    places = np.arange(down * across, dtype="int32").reshape(down, 1, across, 1)
    is_first = tf.equal(places, first[:, :, None, :, None])
    spread = tf.where(is_first, upstream[:, :, None, :, None], tf.zeros((), upstream.dtype))
    return tf.reshape(spread, [-1, height, width, channels])


def _depthwise_shapes(op: tf.Operation, inputs: Tensors) -> list[tf.TensorShape]:
    """Returns the shapes of the image and the kernel. A gradient gets one of them as a tensor."""
    shapes = [tensor.shape for tensor in inputs[:2]]
    if (wanted := _DEPTHWISE_GRADIENTS.get(op.type)) is not None:
        shapes[wanted] = tf_private.value_as_shape(inputs[wanted])
        if op.outputs[0].shape[1:].is_fully_defined():
            shapes[wanted] = op.outputs[0].shape
    return shapes


def _is_small_depthwise(op: tf.Operation, inputs: Tensors) -> bool:
    images, kernel = _depthwise_shapes(op, inputs)
    return (
        _has_known_image(op, images)
        and op.get_attr("padding") != b"EXPLICIT"
        and set(op.get_attr("dilations")) == {1}
        and op.outputs[0].dtype in (tf.float32, tf.float64)
        and kernel.is_fully_defined()
        and kernel[0] * kernel[1] <= _LARGEST_DEPTHWISE_WINDOW
    )


def _depthwise_gradient(op: tf.Operation, inputs: Tensors) -> tf.Tensor:
    *operands, upstream = inputs
    wanted = _DEPTHWISE_GRADIENTS[op.type]
    # The convolution is linear, so its gradient is the same at zero.
    operands[wanted] = source = tf.zeros(operands[wanted], upstream.dtype)
    shape = _depthwise_shapes(op, inputs)[wanted]
    source.set_shape([None, *shape[1:]] if wanted == 0 else shape)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(source)
        result = _depthwise_convolution(op, operands)
    return tape.gradient(result, source, upstream)


def _depthwise_convolution(op: tf.Operation, inputs: Tensors) -> tf.Tensor:
    """Adds up shifted copies of the image, each times one tap of the kernel."""
    images, kernel = inputs
    strides, is_valid = op.get_attr("strides")[1:3], op.get_attr("padding") == b"VALID"
    starts = [images.shape[i + 1] - (kernel.shape[i] - 1) * is_valid for i in (0, 1)]
    sizes = [math.ceil(count / stride) for count, stride in zip(starts, strides, strict=True)]
    spans = [(size - 1) * stride + 1 for size, stride in zip(sizes, strides, strict=True)]
    missing = [max(spans[i] + kernel.shape[i] - 1 - images.shape[i + 1], 0) for i in (0, 1)]
    images = tf.pad(images, [[0, 0], *([gap // 2, gap - gap // 2] for gap in missing), [0, 0]])
    if kernel.shape[3] > 1:
        images = tf.repeat(images, kernel.shape[3], axis=3)
    taps = tf.unstack(tf.reshape(kernel, [kernel.shape[0] * kernel.shape[1], -1]))
    offsets = itertools.product(range(kernel.shape[0]), range(kernel.shape[1]))
    terms = [
        images[:, y : y + spans[0] : strides[0], x : x + spans[1] : strides[1]] * tap
        for (y, x), tap in zip(offsets, taps, strict=True)
    ]
    return tf.add_n(terms)


def _is_in_gelu(op: tf.Operation, inputs: Tensors) -> bool:
    """Returns whether an `erfc` is part of GELU's `x / 2 * erfc(-x * c)`.

    Elsewhere `1 - erf` is no substitute, since the tail's relative precision may matter.
    """
    scaled, users = inputs[0].op, op.outputs[0].consumers()
    if inputs[0].dtype != tf.float32 or scaled.type != "Mul" or scaled.inputs[0].op.type != "Neg":
        return False
    x, halves = scaled.inputs[0].op.inputs[0], [user.inputs[0].op for user in users]
    is_gelu = any(op_facts.scales_by(half, 0.5) and half.inputs[1] is x for half in halves)
    return is_gelu and all(user.type == "Mul" for user in users)


def _one_minus_erf(op: tf.Operation, inputs: Tensors) -> tf.Tensor:
    return 1 - tf.math.erf(inputs[0])


def _rgb_to_hsv(op: tf.Operation, inputs: Tensors) -> tf.Tensor:
    """Converts RGB to HSV by comparing the channels with each other.

    XLA's own form tests which channel equals their maximum. If it computes a channel again and
    rounds differently, none may be equal.
    """
    red, green, blue = tf.unstack(inputs[0], 3, axis=-1)
    value = tf.maximum(tf.maximum(red, green), blue)
    spread, zero = value - tf.minimum(tf.minimum(red, green), blue), tf.zeros((), value.dtype)
    unless_red = tf.where(green >= blue, (blue - red) / spread + 2, (red - green) / spread + 4)
    hue = tf.where((red >= green) & (red >= blue), (green - blue) / spread, unless_red) / 6
    hue = tf.where(spread > 0, tf.where(hue < 0, hue + 1, hue), zero)
    return tf.stack([hue, tf.where(value > 0, spread / value, zero), value], -1)


_FOR_SAFETY = {
    "RGBToHSV": (lambda op, inputs: True, _rgb_to_hsv, "hues are computed by comparisons"),
}
_FASTER_ON_CPUS = {
    "MaxPoolGrad": (
        _pools_whole_tiles,
        _max_pool_gradient,
        "the gradient of max pooling is computed by comparisons",
    ),
    "DepthwiseConv2dNative": (_is_small_depthwise, _depthwise_convolution, _SHIFTED),
    **dict.fromkeys(_DEPTHWISE_GRADIENTS, (_is_small_depthwise, _depthwise_gradient, _SHIFTED)),
    "Erfc": (_is_in_gelu, _one_minus_erf, "GELU is computed from erf"),
}
