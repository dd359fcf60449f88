"""Places the step's arguments, and brings its results to where its caller expects them."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.partitioning import (
    emitting,
    exchange,
    folding,
    moves,
    sizes,
    state,
    uneven,
)
from keras_xla_dist.core.partitioning.rules import pointers
from keras_xla_dist.core.partitioning.rules.selections import counted_blocks
from keras_xla_dist.core.partitioning.site import Site
from keras_xla_dist.core.partitioning.sizes import Size
from keras_xla_dist.core.partitioning.values import (
    LOCAL,
    REPLICATED,
    Blocks,
    Pointer,
    Source,
    Split,
    Value,
    local,
    value_of,
)
from keras_xla_dist.core.setting import Lengths, Meaning

_SIZES = "batch sizes"


def arguments(site: Site, index: int, spec: Any, tensors: Sequence[tf.Tensor]) -> list[Value]:
    """Describes the tensors that make up one leaf of the step's argument."""
    setting = site.setting
    if setting.replicas.count == 1 or index in setting.whole_inputs:
        return [value_of(tensor, REPLICATED, Source.BATCH) for tensor in tensors]
    if not spec.shape.rank and setting.meaning is Meaning.ONE_DEVICE:
        return [_common_scalar(site, tensor) for tensor in tensors]
    if setting.meaning is Meaning.REPLICA or not spec.shape.rank:
        return [local(tensor) for tensor in tensors]
    if isinstance(spec, tf.SparseTensorSpec):
        return _sparse(site, spec, *tensors)
    if isinstance(spec, tf.RaggedTensorSpec) and len(tensors) > 1:
        values, *splits = tensors
        rows = [site.rows.total] + [None] * (len(splits) - 1)
        offsets = [_row_splits(site, *pair) for pair in zip(splits, rows, strict=True)]
        return [_split(site, values, _blocks_of(site, values)), *offsets]
    (tensor,) = tensors
    has_rows = index not in setting.inputs_with_own_rows
    return [_split(site, tensor, site.rows if has_rows else _blocks_of(site, tensor))]


def results(site: Site, values: Sequence[Value]) -> tuple[list[tf.Tensor], bool]:
    """Returns the tensors of one leaf of the result, and whether they hold only own rows."""
    setting = site.setting
    is_own = [value.placement in (LOCAL, Split(0, site.rows)) for value in values]
    keeps_rows = setting.returns_rows and (any if site.has_local_sizes else all)(is_own)
    if keeps_rows and all(value.split for value in values):  # The caller cuts off any padding.
        return [value.tensor for value in values], any(is_own)
    if keeps_rows or not setting.is_like_one_device:
        site.rows.refuse_padding()
        return [moves.move(site, value, LOCAL) for value in values], any(is_own)
    finished = [emitting.one_device_sizes(site, emitting.with_rows(site, v)) for v in values]
    finished = [state.settled(site, v, "logs") if v.placement is LOCAL else v for v in finished]
    return [site.require_agreement(moves.whole(site, value)) for value in finished], False


def _blocks_of(site: Site, tensor: tf.Tensor) -> Blocks:
    typical = site.setting.typical_rows * 8
    blocks = counted_blocks(site, lambda: tf.shape(tensor)[0], typical, site.rows.is_real)
    site.blocks[tensor.ref()] = blocks
    return blocks


def _split(site: Site, tensor: tf.Tensor, blocks: Blocks) -> Value:
    shape: list[Size | None] = [blocks.total, *tensor.shape[1:]]
    if None in shape:
        _check_lengths(site, tf.shape(tensor))
    return value_of(emitting.with_unknown_size(tensor, 0), Split(0, blocks), Source.BATCH, shape)


def _check_lengths(site: Site, shape: tf.Tensor) -> None:
    if site.setting.lengths is Lengths.CHECKED:
        problem = "The replicas' batches differ in length, and the step needs them alike."
        _assert_equal(site, shape[1:], f"{problem} {uneven.PAD_ALIKE} Their lengths:")


def _common_scalar(site: Site, tensor: tf.Tensor) -> Value:
    message = (
        "The replicas were given different values of a scalar, which one device could not be. Give "
        "it a batch axis, or write the step for replicas and compile with "
        "`distribute_options=kxd.Options(loss_is_scaled=True)`. The values:"
    )
    make = sizes.deferred(lambda: _assert_equal(site, tensor, message))
    return Value(make, REPLICATED, (), tensor.dtype, Source.BATCH)


def _assert_equal(site: Site, tensor: tf.Tensor, message: str) -> tf.Tensor:
    """Returns the value that all replicas with rows have."""
    everyones = exchange.stack_replicas(site, tensor, "inputs", site.rows.is_real)
    holds = tf.reduce_all(tf.equal(everyones, everyones[0]))
    tf.raw_ops.Assert(condition=holds, data=[message, everyones], summarize=8)
    return tf.ensure_shape(everyones[0], tensor.shape)


def _row_splits(site: Site, splits: tf.Tensor, rows: Size | None) -> Value:
    if site.has_local_sizes:
        return local(splits)
    lengths = exchange.all_gather(site, splits[1:] - splits[:-1], _SIZES, 0, site.rows.is_real)
    whole = tf.pad(tf.cumsum(lengths), [[1, 0]])
    return value_of(whole, REPLICATED, Source.BATCH, [None if rows is None else rows + 1])


def _sparse(
    site: Site, spec: Any, indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor
) -> list[Value]:
    blocks, rows = _blocks_of(site, values), site.rows
    if None in spec.shape[1:]:
        _check_lengths(site, shape)

    def size(axis: int) -> Size:
        known = spec.shape[axis]
        return sizes.unknown(lambda: shape[axis], least=0) if known is None else known

    start = pointers.offset(site, rows, rows.total, tf.int64)
    places = _split(site, indices + tf.pad(start[None], [[0, spec.shape.rank - 1]]), blocks)
    places.pointer = Pointer(Split(0, blocks), rows, rows.total, is_column=True)
    dims = [rows.total, *map(size, range(1, spec.shape.rank))]
    return [places, _split(site, values, blocks), folding.value_from(site, dims, tf.int64)]
