"""Adds collectives, such as all-reduce and all-gather, to a replica's graph.

These functions only leave operations that are marked as an `Exchange`. The communication itself
happens when the plan runs.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import marks
from keras_xla_dist.core.graph.op_facts import wire_dtype
from keras_xla_dist.core.partition.builder import Builder

IsReal = Callable[[], tf.Tensor] | None


def all_sum(builder: Builder, tensors: Sequence[tf.Tensor], label: str) -> list[tf.Tensor]:
    """Returns the sum of each tensor over the replicas (an all-reduce)."""
    if builder.replicas.count == 1 or not tensors:
        return list(tensors)
    if len(tensors) == 1 and tensors[0].dtype.is_complex:
        parts = tf.math.real(tensors[0]), tf.math.imag(tensors[0])
        return [tf.complex(*all_sum(builder, parts, label))]
    return _through(tensors, "sum", label)


def all_gather(
    builder: Builder, tensor: tf.Tensor, label: str, axis: int = 0, is_real: IsReal = None
) -> tf.Tensor:
    """Concatenates the replicas' tensors along `axis`, leaving out any where `is_real` is false."""
    if builder.replicas.count == 1:
        return tensor
    if axis:
        order = list(range(tensor.shape.rank))
        order[0], order[axis] = axis, 0
        return tf.transpose(
            all_gather(builder, tf.transpose(tensor, order), label, 0, is_real), order
        )
    if is_real is not None:
        tensor = tensor[: tf.shape(tensor)[0] * tf.cast(is_real(), tf.int32)]
    if tensor.dtype == tf.string:
        return _gather_strings(builder, tensor, label)
    if tensor.dtype.is_complex:
        parts = tf.math.real(tensor), tf.math.imag(tensor)
        return tf.complex(*(all_gather(builder, part, label) for part in parts))
    any_length = tf.TensorShape([None]).concatenate(tensor.shape[1:])
    sent = tf.compat.v1.placeholder_with_default(tensor, any_length)
    return _through([sent], "gather", label)[0]


def stack_replicas(
    builder: Builder, tensor: tf.Tensor, label: str, is_real: IsReal = None
) -> tf.Tensor:
    """Returns the replicas' tensors, stacked along a new first axis."""
    return all_gather(builder, tensor[None], label, 0, is_real)


def from_first(builder: Builder, tensor: tf.Tensor, label: str) -> tf.Tensor:
    """Returns the first replica's tensor, whatever the shapes of the others'."""
    flat = all_gather(builder, tf.reshape(tensor, [-1]), label, 0, builder.is_first)
    shape = tensor.shape
    if not shape.is_fully_defined():
        shape = all_gather(builder, tf.shape(tensor), label, 0, builder.is_first)
    return tf.ensure_shape(tf.reshape(flat, shape), tensor.shape)


def agree(builder: Builder, tensor: tf.Tensor, label: str) -> tf.Tensor:
    """Returns one value for all replicas: the mean of floats, weighted by rows.

    For other dtypes, it returns the value of the first replica that has rows.
    """
    if not tensor.dtype.is_floating:
        return stack_replicas(builder, tensor, label, builder.rows.refuse_padding())[0]
    share = only_if(builder.rows.refuse_padding(), tensor * row_fraction(builder, tensor.dtype))
    return all_sum(builder, [share], label)[0]


def row_fraction(builder: Builder, dtype: tf.DType) -> tf.Tensor:
    """Returns the fraction of the global batch's rows that this replica has."""
    rows, total = builder.layout.rows, builder.layout.total_rows
    return tf.cast(tf.cast(rows, tf.float64) / tf.cast(tf.maximum(total, 1), tf.float64), dtype)


def busy_replicas(builder: Builder, dtype: tf.DType) -> tf.Tensor:
    """Returns the number of replicas that have real rows."""
    if builder.rows.refuse_padding():
        return tf.cast(builder.layout.busy_replicas, dtype)
    return tf.constant(builder.replicas.count, dtype)


def only_if(is_real: IsReal, tensor: tf.Tensor, otherwise: float = 0) -> tf.Tensor:
    """Returns `tensor` where `is_real()` holds or `is_real` is None, and `otherwise` elsewhere."""
    if is_real is None:
        return tensor
    # A select, because a product would keep the NaN of a filler row.
    return tf.where(is_real(), tensor, tf.cast(tf.constant(otherwise), tensor.dtype))


def _through(tensors: Sequence[tf.Tensor], kind: marks.Kind, label: str) -> list[tf.Tensor]:
    sent = [tf.cast(tensor, wire_dtype(tensor.dtype)) for tensor in tensors]
    received = marks.exchange(sent, kind, label)
    return [tf.cast(new, old.dtype) for new, old in zip(received, tensors, strict=True)]


def _gather_strings(builder: Builder, strings: tf.Tensor, label: str) -> tf.Tensor:
    """All-gathers strings, by sending their lengths and their bytes packed into int64 words."""
    lengths = tf.strings.length(strings)
    padding = tf.strings.substr(tf.fill(tf.shape(strings), " " * 8), 0 * lengths, -lengths % 8)
    words = tf.io.decode_raw(tf.strings.reduce_join(strings + padding), tf.int64)
    lengths, words = all_gather(builder, lengths, label), all_gather(builder, words, label)
    characters = tf.constant([bytes([code]) for code in range(256)])
    # Flat, because Grappler merges this bitcast with the transport's, and changes its rank.
    codes = tf.cast(tf.reshape(tf.bitcast(words, tf.uint8), [-1]), tf.int32)
    text = tf.strings.reduce_join(tf.gather(characters, codes))
    flat = tf.reshape(lengths, [-1])
    starts = tf.cumsum(flat + -flat % 8, exclusive=True)
    return tf.reshape(tf.strings.substr(text, starts, flat), tf.shape(lengths))
