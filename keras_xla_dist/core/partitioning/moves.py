"""Takes a value from one placement to another. Every exchange of the pass's own starts here."""

import dataclasses

import tensorflow as tf

from keras_xla_dist.core import markers
from keras_xla_dist.core.partitioning import exchange, shards, sizes
from keras_xla_dist.core.partitioning.site import Site
from keras_xla_dist.core.partitioning.values import (
    LOCAL,
    REPLICATED,
    SUM,
    NeedsEqualLengths,
    NeedsWholeLists,
    NoRule,
    Partial,
    Placement,
    Source,
    Split,
    Value,
)

REDUCTIONS = "batch reductions"
_COMBINE = {"max": tf.reduce_max, "min": tf.reduce_min, "prod": tf.reduce_prod}


def move(site: Site, value: Value, placement: Placement) -> tf.Tensor:
    """Returns this replica's part of `value` under `placement`. A local value stays as it is."""
    if placement == value.placement or value.placement is LOCAL:
        return value.tensor
    if placement not in value.forms:
        # In the value's own graph, so that no loop repeats it.
        value.forms[placement] = sizes.within(value.graph, lambda: _moved(site, value, placement))
    return value.forms[placement]


def whole(site: Site, value: Value) -> tf.Tensor:
    return move(site, value, REPLICATED)


def placed(site: Site, value: Value, placement: Placement) -> Value:
    if placement == value.placement:
        return value
    tensor = move(site, value, placement)
    return dataclasses.replace(
        value,
        make=lambda: tensor,
        placement=placement,
        source=source_after(value, placement),
        remake=None,
        forms={} if value.placement is LOCAL else value.forms,
    )


def source_after(value: Value, placement: Placement) -> Source:
    gathers_rows = value.split and not value.is_shard and placement is REPLICATED
    return Source.REPEATED_WORK if gathers_rows else value.source


def own_positions(site: Site, split: Split, inner: sizes.Size) -> tf.Tensor:
    """Returns the indices of this replica's block along the axis."""
    if site.has_own_length(inner, split.outer):
        raise NeedsEqualLengths(site.op)
    blocks, width = split.blocks, sizes.as_tensor(inner)
    if blocks.padding:
        blocks.padding.stays_copy = False
    positions = tf.range(blocks.held() * width) + blocks.start() * width
    if split.outer == 1:
        return positions
    offsets = tf.range(sizes.as_tensor(split.outer)) * sizes.as_tensor(blocks.total * inner)
    return tf.reshape(offsets[:, None] + positions, [-1])


def _moved(site: Site, value: Value, placement: Placement) -> tf.Tensor:
    if value.is_blank and value.remake:
        return value.remake(placement) if isinstance(placement, Split) else value.tensor
    if value.dtype == tf.variant:
        if placement is LOCAL and value.placement is REPLICATED:
            return value.tensor
        raise NeedsWholeLists
    has_own_shape = site.lengths_differ and (
        value.shape is None or site.has_own_length(*value.shape)
    )
    if placement is REPLICATED:
        if has_own_shape:
            raise NeedsEqualLengths(site.op)
        return _gathered(site, value) if value.split else _combined(site, value)
    if placement is LOCAL:
        site.rows.refuse_padding()
        return value.tensor if value.split and not value.is_shard else whole(site, value)
    if isinstance(placement, Split):
        return _own_block(site, value, placement)
    assert placement == SUM
    tensor = whole(site, value)
    if not has_own_shape:  # Such a one is the zeros that a gradient starts from.
        site.require_agreement(tensor)
    if site.setting.options.clip == "before_sum" and tensor.dtype.is_floating:
        return exchange.only_if(
            site.rows.is_real, tensor / exchange.busy_replicas(site, tensor.dtype)
        )
    return exchange.only_if(lambda: tf.equal(site.layout.replica_id, 0), tensor)


def _combined(site: Site, value: Value) -> tf.Tensor:
    assert isinstance(value.placement, Partial)
    reduction, term = value.placement.reduction, value.tensor
    if reduction in _COMBINE:
        return _COMBINE[reduction](exchange.stack_replicas(site, term, REDUCTIONS), 0)
    if reduction == "sum":
        return exchange.all_sum(site, [term], REDUCTIONS)[0]
    # As a float, it shares a buffer with the gradients.
    votes = tf.cast(term if reduction == "any" else ~term, tf.float32)
    (count,) = exchange.all_sum(site, [votes], REDUCTIONS)
    return count > 0 if reduction == "any" else tf.equal(count, 0)


def _gathered(site: Site, value: Value) -> tf.Tensor:
    split, tensor, graph = value.split, value.tensor, tf.compat.v1.get_default_graph()
    assert split is not None
    if shards.is_plain(value, split):
        return shards.gather(site, tensor, split, value.integer_shape)
    axis, size = split.axis, value.dims[split.axis]

    def reshaped(tensor: tf.Tensor, *middle: tf.Tensor) -> tf.Tensor:
        shape = tf.unstack(tf.shape(tensor), tensor.shape.rank)
        after = shape[len(shape) - (value.rank - axis - 1) :]
        return tf.reshape(tensor, [*shape[:axis], *middle, *after])

    def blame(marker: tf.Operation) -> None:
        if site.op is not None:
            markers.mark_origin(marker, site.op)
            markers.mark_cause(marker, site.op, value.typical_bytes)

    with markers.watching(blame), graph.name_scope("gather"):
        if split.outer == 1:
            result = exchange.all_gather(site, tensor, "rows", axis, split.blocks.is_real)
        else:
            inner = split.inner(size)
            assert inner is not None
            own = split.blocks.held() * sizes.as_tensor(inner)
            tensor = reshaped(tensor, sizes.as_tensor(split.outer), own)
            result = exchange.all_gather(site, tensor, "rows", axis + 1, split.blocks.is_real)
            result = reshaped(result, sizes.as_tensor(size))
    shape = [size if isinstance(size, int) else None for size in value.dims]
    if shape[axis] is not None:
        result = tf.ensure_shape(result, shape)  # Unlike `set_shape`, this stays off the marker.
    result.set_shape(shape)
    return result


def _own_block(site: Site, value: Value, split: Split) -> tf.Tensor:
    if value.remake:
        try:
            return value.remake(split)
        except NoRule:
            pass
    split.blocks.refuse_padding()  # The whole has a shape of its own in any case.
    tensor = whole(site, value)
    if shards.is_plain(value, split):
        return shards.own_block(tensor, split, value.integer_shape)
    length = tf.shape(tensor)[split.axis]
    inner = split.inner(value.dims[split.axis])
    if inner is None:
        unit = sizes.as_tensor(split.outer * split.blocks.total)
        inner = sizes.unknown(lambda: tf.maximum(length // tf.maximum(unit, 1), 1))
    # The bound keeps a length of 1, which was meant to broadcast, doing so.
    positions = tf.minimum(own_positions(site, split, inner), length - 1)
    positions = tf.compat.v1.placeholder_with_default(positions, [None])
    return tf.gather(tensor, positions, axis=split.axis)
