"""Computes random numbers from a seed and a position, so a replica can draw just its own block.

A position is two words: the index along the first axis, and the flat index along the others. The
hash is short, since XLA fuses a copy of it into each use of a dropout mask.
"""

import dataclasses
import math

import numpy as np
import tensorflow as tf

# For the key of the rows and for that of the columns: where each starts, and its odd factor.
_KEYS = ((0x243F6A88, 0x9E3779B1), (0x13198A2E, 0x27D4EB2F))
_SIGNIFICANT_BITS = {tf.bfloat16: 8, tf.float16: 11, tf.float32: 24, tf.float64: 53}
_TAIL = math.erfc(math.sqrt(2)) / 2  # The mass of one normal tail beyond two standard deviations.
_GAMMA_TRIES = 8  # Each succeeds at least 95 times in 100.


@dataclasses.dataclass(frozen=True)
class Stream:
    """A stream selects the elements of a random draw that lie in the given rows and columns."""

    seed: tf.Tensor  # A vector of integers, of known length.
    shape: tf.Tensor  # The shape of the result, which has an element for each row and column.
    rows: tf.Tensor
    columns: tf.Tensor

    def with_axis(self, length: tf.Tensor | int) -> "Stream":
        """Returns the stream that has `length` numbers for each element of this one."""
        columns = tf.reshape(self.columns[:, None] * length + tf.range(length), [-1])
        return Stream(self.seed, tf.concat([self.shape, [length]], 0), self.rows, columns)


def bits(stream: Stream, dtype: tf.DType) -> tf.Tensor:
    """Draws integers of 32 or 64 bits, over their whole range."""
    seed = tf.bitcast(stream.seed, tf.uint32)
    words = tf.unstack(seed if seed.shape.rank == 1 else tf.reshape(seed, [-1]))
    result = _hash(stream, words)
    if dtype.size == 8:
        high = tf.cast(_hash(stream, [*words, np.uint32(1)]), tf.uint64)
        result = tf.bitwise.left_shift(high, 32) + tf.cast(result, tf.uint64)
    return result if result.dtype == dtype else tf.bitcast(result, dtype)


def integers(stream: Stream, dtype: tf.DType, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    unsigned = tf.uint64 if dtype.size == 8 else tf.uint32
    return low + tf.bitcast(bits(stream, unsigned) % tf.bitcast(high - low, unsigned), dtype)


def uniform(stream: Stream, dtype: tf.DType) -> tf.Tensor:
    """Draws from [0, 1), with no more bits than `dtype` holds, so that nothing rounds to 1."""
    count = _SIGNIFICANT_BITS[dtype]
    return tf.cast(_top_bits(stream, _precise(dtype), count) * 2.0**-count, dtype)


def normal(stream: Stream, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.math.ndtri(_inside_unit(stream, _precise(dtype))), dtype)


def truncated_normal(stream: Stream, dtype: tf.DType) -> tf.Tensor:
    quantiles = _inside_unit(stream, _precise(dtype)) * (1 - 2 * _TAIL) + _TAIL
    return tf.cast(tf.math.ndtri(quantiles), dtype)


def categorical(stream: Stream, dtype: tf.DType, logits: tf.Tensor) -> tf.Tensor:
    """Draws classes from `logits` by the Gumbel-max trick.

    With cumulative sums, a change in the rounding of the logits would often change a sample.
    """
    logits = tf.cast(logits, _precise(logits.dtype))
    quantiles = _inside_unit(stream.with_axis(tf.shape(logits)[1]), logits.dtype)
    return tf.argmax(logits[:, None] - tf.math.log(-tf.math.log(quantiles)), 2, dtype)


def shuffled(stream: Stream, dtype: tf.DType, value: tf.Tensor) -> tf.Tensor:
    return tf.gather(value, tf.argsort(_top_bits(stream, tf.float64, 53)))


def gamma(stream: Stream, dtype: tf.DType, alpha: tf.Tensor) -> tf.Tensor:
    """Draws from a gamma distribution by Marsaglia and Tsang's method, with all tries at once.

    Making the tries together avoids a loop.
    """
    alpha = tf.cast(alpha, _precise(dtype))[..., None]
    quantiles = _inside_unit(stream.with_axis(2 * _GAMMA_TRIES + 1), alpha.dtype)
    proposed, tests, scales = tf.split(quantiles, [_GAMMA_TRIES, _GAMMA_TRIES, 1], -1)
    mode = tf.where(alpha < 1, alpha + 1, alpha) - 1 / 3
    x = tf.math.ndtri(proposed)
    y = x * tf.math.rsqrt(9 * mode)
    bound = x * x / 2 + mode * (3 * tf.math.log1p(y) - y * (3 + y * (3 + y)))
    is_accepted = (y > -1) & (tf.math.log(tests) < bound)
    # The accepted try with the highest number. If there is none, the mode stands in.
    numbers = tf.where(is_accepted, tf.range(1, _GAMMA_TRIES + 1), 0)
    is_taken = is_accepted & tf.equal(numbers, tf.reduce_max(numbers, -1, keepdims=True))
    root = 1 + tf.reduce_sum(tf.where(is_taken, y, 0), -1, keepdims=True)
    samples = mode * root * root * root * tf.where(alpha < 1, scales ** (1 / alpha), 1)
    return tf.cast(samples[..., 0], dtype)


def _precise(dtype: tf.DType) -> tf.DType:
    return dtype if dtype == tf.float64 else tf.float32


def _inside_unit(stream: Stream, dtype: tf.DType) -> tf.Tensor:
    """Draws from (0, 1), symmetrically."""
    count = _SIGNIFICANT_BITS[dtype] - 1
    return (_top_bits(stream, dtype, count) + 0.5) * 2.0**-count


def _top_bits(stream: Stream, dtype: tf.DType, count: int) -> tf.Tensor:
    """Draws whole numbers below `2**count`, as floats."""
    unsigned, signed = (tf.uint64, tf.int64) if dtype.size == 8 else (tf.uint32, tf.int32)
    numbers = tf.bitwise.right_shift(bits(stream, unsigned), 8 * dtype.size - count)
    return tf.cast(tf.bitcast(numbers, signed), dtype)  # CPUs convert signed integers faster.


def _hash(stream: Stream, words: list[tf.Tensor]) -> tf.Tensor:
    halves = []
    for positions, (start, factor) in zip((stream.rows, stream.columns), _KEYS, strict=True):
        key = np.uint32(start)
        for word in words:
            key = tf.add(word, key) * np.uint32(factor)
        halves.append(_scramble(tf.cast(positions, tf.uint32) + key))
    mixed = tf.bitwise.bitwise_xor(tf.expand_dims(halves[0], 1), halves[1])
    return tf.reshape(_scramble(mixed), stream.shape)


def _scramble(word: tf.Tensor) -> tf.Tensor:
    """Applies two rounds of MurmurHash3's finaliser, a permutation that spreads each bit."""
    for factor, shift in ((0x85EBCA6B, 13), (0xC2B2AE35, 16)):
        word *= np.uint32(factor)
        word = tf.bitwise.bitwise_xor(word, tf.bitwise.right_shift(word, shift))
    return word
