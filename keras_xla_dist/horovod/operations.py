"""Implements Horovod's all-reduce, all-gather and broadcast, with its semantics and gradients.

All are built on the sum and the gather of `world.World`. A broadcast is a sum in which every
process but the root contributes zeros.
"""

import enum
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.comm.channel import packed
from keras_xla_dist.core.graph import buckets, marks, slices
from keras_xla_dist.core.graph.op_facts import wire_dtype
from keras_xla_dist.horovod import world
from keras_xla_dist.horovod.world import global_process_set
from keras_xla_dist.options import Options


class ReduceOp(enum.Enum):
    """Says whether an all-reduce averages or sums."""

    AVERAGE = "average"
    SUM = "sum"


Average, Sum = ReduceOp.AVERAGE, ReduceOp.SUM


class Compression(enum.Enum):
    """Says how floats are sent. `fp16` casts without scaling, so large values become infinite."""

    none = None
    fp16 = "float16"


def allreduce(
    tensor: Any,
    average: Any = None,
    device_dense: Any = "",
    device_sparse: Any = "",
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: Any = global_process_set,
    ignore_name_scope: bool = False,
    *,
    param_index: int | None = None,
    num_params: int | None = None,
) -> Any:
    """Averages a tensor over the processes, or with `op=Sum` adds it up.

    By position it also takes SageMaker's `param_index, num_params, compression, op`. The devices,
    the names, `param_index` and `num_params` have no effect.
    """
    world.require_all_processes(process_set)
    if isinstance(device_sparse, Compression):  # The arguments are in SageMaker's order.
        op = compression if isinstance(compression, ReduceOp) else op
        average, compression = None, device_sparse
    elif isinstance(average, numbers.Integral) and not isinstance(average, bool):
        names_a_device = isinstance(device_dense, str) and device_dense
        average = average if names_a_device else None  # Else it is SageMaker's `param_index`.
    if average is not None:
        if op is not None:
            raise ValueError("Pass either `op` or `average`, not both.")
        op = Average if average else Sum
    factors = prescale_factor, postscale_factor
    return reduce_together([tensor], compression, op or Average, *factors)[0]


def oob_allreduce(
    tensor: Any, compression: Compression = Compression.none, op: ReduceOp = Average
) -> Any:
    """All-reduces a tensor. This is SageMaker's name for use on anything but a gradient."""
    return allreduce(tensor, compression=compression, op=op)


def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> tf.Tensor:
    """Concatenates the processes' tensors by rank. Their first dimensions may differ."""
    world.require_all_processes(process_set)
    job, tensor = world.current(), tf.convert_to_tensor(tensor)
    if job.size == 1:
        return tensor

    @tf.custom_gradient
    def gathered(part: tf.Tensor) -> Any:
        rows = job.gather(part)
        if not tf.executing_eagerly():
            rows = marks.bucketed(rows)

        def own_rows(upstream: tf.Tensor) -> tf.Tensor:
            length = tf.shape(part, tf.int64)[0]
            start = tf.reduce_sum(job.gather(length[None])[: job.rank])
            return tf.gather(allreduce(tf.convert_to_tensor(upstream)), start + tf.range(length))

        return rows, own_rows

    return gathered(tensor[None] if tensor.shape.rank == 0 else tensor)


def broadcast(
    tensor: Any,
    root_rank: int = 0,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Any = global_process_set,
) -> tf.Tensor:
    """Returns the root's tensor on every process."""
    world.require_all_processes(process_set)
    job, tensor = _job_with_root(root_rank), tf.convert_to_tensor(tensor)
    if job.size == 1:
        return tensor

    @tf.custom_gradient
    def from_root(value: tf.Tensor) -> Any:
        (result,) = _from_root([value], root_rank)
        return result, lambda upstream: allreduce(upstream) * float(job.rank == root_rank)

    return from_root(tensor)


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int = 0,
    process_set: Any = global_process_set,
    inplace: bool = False,
) -> None:
    """Gives every process the root's values of `variables`. `inplace` has no effect."""
    world.require_all_processes(process_set)
    job = _job_with_root(root_rank)
    if callable(variables):
        raise TypeError("`variables` must be a list. In Keras 3, use `optimizer.variables`.")
    variables = list(variables)
    if job.size == 1:
        return
    values = [tf.convert_to_tensor(variable) for variable in variables]
    totals = _from_root(values, root_rank)
    for variable, total in zip(variables, totals, strict=True):
        variable.assign(total)


def reduce_together(
    tensors: Sequence[Any],
    compression: Compression,
    op: ReduceOp,
    prescale: float = 1.0,
    postscale: float = 1.0,
) -> list[Any]:
    """All-reduces several tensors, packing small dense ones into buffers. None stays None."""
    if not isinstance(op, ReduceOp) or not isinstance(compression, Compression):
        raise ValueError(
            "Use `op=hvd.Average` or `hvd.Sum`, and `compression=hvd.Compression.none` or "
            f"`hvd.Compression.fp16`. Received: op={op!r}, compression={compression!r}"
        )
    job = world.current()
    divisor = job.size if op is Average else 1

    def scaled(value: tf.Tensor, factor: float, divisor: int = 1) -> tf.Tensor:
        value = value if factor == 1 else value * tf.cast(factor, value.dtype)
        if divisor == 1:
            return value
        return value // divisor if value.dtype.is_integer else value / divisor

    @tf.custom_gradient
    def reduced(*parts: tf.Tensor) -> Any:
        totals = _sum(
            [scaled(part, prescale) for part in parts],
            f"an allreduce with op={op.name.title()}",
            compression,
        )
        results = [scaled(total, postscale, divisor) for total in totals]
        return results, lambda *upstream: reduce_together(
            upstream, compression, op, prescale, postscale
        )

    results, dense = list(tensors), {}
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, tf.IndexedSlices):
            whole = slices.combine(tensor, allgather, job.size) if job.size > 1 else tensor
            values = scaled(whole.values, prescale * postscale, divisor)
            results[index] = tf.IndexedSlices(values, whole.indices, tensor.dense_shape)
        elif tensor is not None:
            dense[index] = tf.convert_to_tensor(tensor)
    for index, total in zip(dense, reduced(*dense.values()) if dense else [], strict=True):
        results[index] = total
    return results


def _from_root(values: list[tf.Tensor], root_rank: int) -> list[tf.Tensor]:
    terms = values if world.rank() == root_rank else [tf.zeros_like(value) for value in values]
    return _sum(terms, f"a broadcast from rank {root_rank}")


def _sum(
    tensors: list[tf.Tensor], purpose: str, compression: Compression = Compression.none
) -> list[tf.Tensor]:
    job = world.current()
    if job.size == 1 or not tensors:
        return tensors

    def sent_as(dtype: tf.DType) -> tf.DType:
        return tf.float16 if compression.value and dtype.is_floating else wire_dtype(dtype)

    def move(buffers: list[tf.Tensor]) -> list[tf.Tensor]:
        sharing = [tensor for tensor in sent if not any(tensor is buffer for buffer in buffers)]
        return job.sum(buffers, f"{purpose}\n{packed(sharing)}")

    sent = [tf.cast(tensor, sent_as(tensor.dtype)) for tensor in tensors]
    totals = buckets.through(buckets.fill(sent, Options.bucket_bytes), sent, move)
    return [tf.cast(total, tensor.dtype) for total, tensor in zip(totals, tensors, strict=True)]


def _job_with_root(root_rank: int) -> world.World:
    job = world.current()
    if root_rank not in range(job.size):
        raise ValueError(f"`root_rank` must be from 0 to {job.size - 1}. Received: {root_rank!r}")
    return job
