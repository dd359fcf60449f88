"""Differentiable collectives for a trace. They leave markers, and communicate nothing."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core import markers
from keras_xla_dist.core.tracing.lineage import Kind
from keras_xla_dist.core.tracing.session import Session


def all_sum(
    session: Session, tensors: Sequence[tf.Tensor], label: str, idle_too: bool = False
) -> list[tf.Tensor]:
    """Adds each tensor over the replicas that have rows, or with `idle_too` over all."""
    if session.replicas.count == 1 or not tensors:
        return list(tensors)

    @tf.custom_gradient
    def summed(*parts: tf.Tensor) -> Any:
        if session.setting.some_idle and not idle_too:
            parts = tuple(zero_if_idle(session, part) for part in parts)
        totals = _through(session, parts, "sum", label)
        return totals, lambda *upstream: sum_or_multiply(session, upstream, f"gradient of {label}")

    with session.paused():
        return summed(*tensors)


def sum_or_multiply(session: Session, tensors: Sequence[Any], label: str) -> list[tf.Tensor]:
    """Is `all_sum`, without sending what every replica already knows."""
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    # What a loop carries may come to differ in a later iteration.
    is_in_body = tf.compat.v1.get_default_graph() is not session.graph
    varies = [is_in_body or session.lineage.varies(tensor) for tensor in tensors]
    totals = iter(all_sum(session, [t for t, v in zip(tensors, varies, strict=True) if v], label))
    return [
        next(totals) if differs else tensor * busy_replicas(session, tensor.dtype)
        for tensor, differs in zip(tensors, varies, strict=True)
    ]


def all_gather(session: Session, tensor: tf.Tensor, label: str, axis: int = 0) -> tf.Tensor:
    """Concatenates the replicas' tensors, which may differ in length, along `axis`."""
    if session.replicas.count == 1:
        return tensor
    order = list(range(tensor.shape.rank or 1))
    order[0], order[axis] = order[axis], order[0]

    @tf.custom_gradient
    def gathered(part: tf.Tensor) -> Any:
        def own_rows(upstream: tf.Tensor) -> tf.Tensor:
            (total,) = sum_or_multiply(session, [upstream], f"gradient of {label}")
            length, replica_id = tf.shape(part)[0], session.layout.replica_id
            owners = all_gather(session, tf.fill([length], replica_id), f"lengths of {label}")
            start = tf.reduce_sum(tf.cast(owners < replica_id, tf.int32))
            # An idle replica's filler row may lie past the end.
            return tf.gather(total, tf.minimum(start + tf.range(length), tf.shape(total)[0] - 1))

        sent = part
        if session.setting.some_idle:
            sent = part[: tf.shape(part)[0] * tf.minimum(session.layout.rows, 1)]
        any_length = tf.TensorShape([None]).concatenate(part.shape[1:])
        sent = tf.compat.v1.placeholder_with_default(sent, any_length)
        return _through(session, [sent], "gather", label)[0], own_rows

    with session.paused():
        if order[0] == 0:
            return gathered(tensor)
        return tf.transpose(gathered(tf.transpose(tensor, order)), order)


def stack_replicas(session: Session, tensor: tf.Tensor, label: str) -> tf.Tensor:
    """Stacks the values of the replicas that have rows."""
    return all_gather(session, tensor[None], label)


def agree(session: Session, tensor: tf.Tensor, label: str) -> tf.Tensor:
    """Returns the mean of the replicas' floats, weighted by rows, or else the first's value."""
    with session.paused():
        if not tensor.dtype.is_floating:
            return stack_replicas(session, tensor, label)[0]
        share = zero_if_idle(session, tensor * row_fraction(session, tensor.dtype))
        return all_sum(session, [share], label)[0]


def row_fraction(session: Session, dtype: tf.DType) -> tf.Tensor:
    with session.paused():
        rows, total = session.layout.rows, session.layout.total_rows
        return tf.cast(tf.cast(rows, tf.float64) / tf.cast(tf.maximum(total, 1), tf.float64), dtype)


def busy_replicas(session: Session, dtype: tf.DType) -> tf.Tensor:
    if session.setting.some_idle:
        return tf.cast(session.layout.busy_replicas, dtype)
    return tf.constant(session.replicas.count, dtype)


def zero_if_idle(session: Session, tensor: tf.Tensor) -> tf.Tensor:
    # A select, because a product would keep the NaN of a filler row.
    return tf.where(session.layout.rows > 0, tensor, tf.zeros((), tensor.dtype))


def _through(
    session: Session, tensors: Sequence[tf.Tensor], exchange: markers.Exchange, label: str
) -> list[tf.Tensor]:
    sent = [tf.cast(tensor, wire_dtype(tensor.dtype)) for tensor in tensors]
    results = []
    for tensor, received in zip(tensors, markers.mark_exchange(sent, exchange, label), strict=True):
        uneven = exchange == "gather" and session.lineage.origin(tensor).uneven
        results.append(
            tf.cast(session.lineage.declare(received, Kind.GLOBAL, uneven), tensor.dtype)
        )
    return results


def wire_dtype(dtype: tf.DType) -> tf.DType:
    """NCCL takes neither bfloat16 nor booleans, and int32 lives on the host."""
    if dtype == tf.bfloat16:
        return tf.float32
    return tf.int64 if dtype.is_integer or dtype.is_bool else dtype
