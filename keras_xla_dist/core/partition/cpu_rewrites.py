"""Other spellings of a few operations, for which XLA's CPU code is slow."""

import itertools
import math
import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.private.tf_private import tf_private

_LARGEST_DEPTHWISE_WINDOW = 49
_SHIFTED = "depthwise convolutions are computed as shifted products"
# Which operand each is the gradient of.
_DEPTHWISE_GRADIENTS = {
    "DepthwiseConv2dNativeBackpropInput": 0,
    "DepthwiseConv2dNativeBackpropFilter": 1,
}

Tensors = Sequence[tf.Tensor]


def respelled(builder: Builder, op: tf.Operation, inputs: Tensors) -> tf.Tensor | None:
    """Computes the result of a recorded operation more quickly, if that is possible."""
    if op.type not in _REWRITES or not builder.config.for_xla:
        return None
    applies, rewrite, note = _REWRITES[op.type]
    if builder.replicas.device_type != "CPU" or not applies(op, inputs):
        return None
    builder.rewrites.add(note)
    with tf.compat.v1.get_default_graph().name_scope(op.name):
        return rewrite(builder, op, inputs)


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


def _max_pool_gradient(builder: Builder, op: tf.Operation, inputs: Tensors) -> tf.Tensor:
    """Gives each tile's gradient to its first maximum, as TensorFlow's kernel does."""
    images, _, upstream = inputs
    _, height, width, channels = images.shape
    _, down, across, _ = op.get_attr("ksize")
    tiles = tf.reshape(images, [-1, height // down, down, width // across, across, channels])
    # Not by comparing with the forward maxima: XLA may compute the images again, and round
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
    """Returns those of the image and the kernel. A gradient is given one of them as a tensor."""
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


def _depthwise_gradient(builder: Builder, op: tf.Operation, inputs: Tensors) -> tf.Tensor:
    *operands, upstream = inputs
    wanted = _DEPTHWISE_GRADIENTS[op.type]
    # The convolution is linear, so its gradient is the same at zero.
    operands[wanted] = source = tf.zeros(operands[wanted], upstream.dtype)
    shape = _depthwise_shapes(op, inputs)[wanted]
    source.set_shape([None, *shape[1:]] if wanted == 0 else shape)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(source)
        result = _depthwise_convolution(builder, op, operands)
    return tape.gradient(result, source, upstream)


def _depthwise_convolution(builder: Builder, op: tf.Operation, inputs: Tensors) -> tf.Tensor:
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
    # Elsewhere the tail's relative precision may matter. GELU's tail is next to nothing.
    return bool(re.search(r"(^|/)Gelu[_\d]*/Erfc$", op.name)) and op.outputs[0].dtype == tf.float32


def _one_minus_erf(builder: Builder, op: tf.Operation, inputs: Tensors) -> tf.Tensor:
    return 1 - tf.math.erf(inputs[0])


def _is_dropout_noise(op: tf.Operation, inputs: Tensors) -> bool:
    is_from_seed = op.inputs[2].op.type == "StatelessRandomGetKeyCounter"
    return "stateless_dropout" in op.name and op.outputs[0].dtype == tf.float32 and is_from_seed


def _dropout_noise(builder: Builder, op: tf.Operation, inputs: Tensors) -> tf.Tensor:
    """Hashes each position with the seed, which XLA fuses into every use of the mask."""
    shape, key, counter = inputs[:3]
    # Not with the key, whose long derivation would be compiled again for each of those uses.
    low, high = tf.unstack(tf.cast(counter.op.inputs[0], tf.uint32), 2)
    if key.op is not counter.op:  # Each replica draws its own.
        low += tf.cast(builder.layout.replica_id, tf.uint32) * np.uint32(0x9E3779B9)
    first = _scramble(_scramble(low) + high)
    bits = tf.cast(tf.range(tf.reduce_prod(shape)), tf.uint32)
    for word in (first, _scramble(first + low)):
        bits = _scramble(tf.bitwise.bitwise_xor(bits, word))
    uniform = tf.cast(tf.cast(tf.bitwise.right_shift(bits, 8), tf.int32), tf.float32) * 2.0**-24
    return tf.reshape(uniform, shape)


def _scramble(bits: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's finaliser: a permutation in which every bit changes every other."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, shift)) * np.uint32(factor)
    return tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, 16))


_REWRITES = {
    "MaxPoolGrad": (
        _pools_whole_tiles,
        _max_pool_gradient,
        "the gradient of max pooling is computed by comparisons",
    ),
    "DepthwiseConv2dNative": (_is_small_depthwise, _depthwise_convolution, _SHIFTED),
    **dict.fromkeys(_DEPTHWISE_GRADIENTS, (_is_small_depthwise, _depthwise_gradient, _SHIFTED)),
    "Erfc": (_is_in_gelu, _one_minus_erf, "GELU is computed from erf"),
    "StatelessRandomUniformV2": (
        _is_dropout_noise,
        _dropout_noise,
        "dropout masks come from a hash",
    ),
}
