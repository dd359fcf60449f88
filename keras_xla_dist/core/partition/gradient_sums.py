"""Holds the rules that add up gradients over the replicas.

`record.gradients` attaches these rules to gradients as notes. A dense gradient takes an all-reduce,
or a reduce-scatter if its state is sharded, and a sparse one is gathered as slices. A replica's
contribution to a sum is called its term.
"""

import dataclasses
import enum
import functools
from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.config import WrittenFor
from keras_xla_dist.core.graph import marks, slices
from keras_xla_dist.core.partition import emitting, exchange, filler, moves, shards
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import (
    LOCAL,
    REPLICATED,
    SUM,
    Source,
    Split,
    Value,
    local,
    value_of,
)

_LABEL, _SPARSE = "gradients", "sparse gradients"
_FLOAT16_HEADROOM = 2.0**15


class Origin(enum.Enum):
    """Says where a gradient comes from, which decides what a replica's own value of it means."""

    TAPE = enum.auto()
    STEP = enum.auto()  # The step gives it to an optimizer.
    ALL_REDUCE = enum.auto()  # The step asks for the sum.
    ACCUMULATOR = enum.auto()  # Its sum was deferred until the update.


def sum_dense(
    origin: Origin, builder: Builder, op: tf.Operation, inputs: list[Value]
) -> list[Value]:
    """All-reduces those dense gradients that are not yet sums over the replicas."""
    terms = {
        i: term for i, v in enumerate(inputs) if (term := _term(origin, builder, v)) is not None
    }
    # In the order of the recording, which is the same on all workers whether they compile or not.
    position = {recorded: place for place, recorded in enumerate(op.graph.get_operations())}
    turns = [position[op.inputs[index].op] for index in terms]
    totals = _add_up(builder, list(terms.values()), turns, _label(origin), [None] * len(terms))
    results = list(inputs)
    for index, turn, total in zip(terms, turns, totals, strict=True):
        old = inputs[index]
        results[index] = emitting.describe(
            total, op.outputs[index], REPLICATED, Source.BATCH, old.shape
        )
        results[index].term, results[index].turn = terms[index], turn
        if old.placement == SUM:
            old.forms[REPLICATED] = results[index].tensor
    return [v if v.is_shard else moves.placed(builder, v, REPLICATED) for v in results]


def to_shards(
    origin: Origin, builder: Builder, op: tf.Operation, inputs: list[Value]
) -> list[Value]:
    """Reduce-scatters the gradients that have the shape of sharded state.

    Each replica gets the sum of its own block. The all-reduce of a whole gradient is dropped,
    unless the step uses that too.
    """
    chosen = [v for v in inputs if v.shape in builder.shards and v.turn is not None]
    splits = [builder.shards[value.shape] for value in chosen]
    terms = [tf.ensure_shape(v.term, v.shape) for v in chosen]
    label = marks.BLOCK_SUMS if builder.config.shards_weights else _label(origin)
    blocks = _add_up(builder, terms, [v.turn or 0 for v in chosen], label, splits)
    results = {
        value: value_of(
            emitting.with_unknown_size(block, split.axis), split, value.source, value.shape
        )
        for value, split, block in zip(chosen, splits, blocks, strict=True)
    }
    for whole, block in results.items():
        block.term = whole.term
    return [results.get(value, value) for value in inputs]


def defer(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Replaces summed gradients by each replica's terms, which an accumulator adds up locally."""
    return [
        value_of(value.term, SUM, value.source, value.shape)
        if value.term is not None
        else moves.placed(builder, value, SUM)
        for value in inputs
    ]


def sum_slices(
    origin: Origin, builder: Builder, op: tf.Operation, inputs: list[Value]
) -> list[Value]:
    """Sums a sparse gradient over the replicas, by all-gathering its slices.

    The inputs are the values and the indices of each part of the gradient, in pairs. The first pair
    of outputs holds the result.
    """
    pairs = list(zip(inputs[::2], inputs[1::2], strict=True))
    if is_summed := _are_summed(origin, builder, pairs):
        own = _joined(_whole_slices(builder, pairs))
    else:
        own = _joined([_own_slices(origin, builder, *pair) for pair in pairs])
    results = _described(own if is_summed else _gathered(builder, own), op)
    if not is_summed:
        results[0].term, results[1].term = own.values, own.indices
    return results + inputs[2:]


def sum_distinct_slices(
    origin: Origin, builder: Builder, op: tf.Operation, inputs: list[Value]
) -> list[Value]:
    """Works like `sum_slices`, but leaves exactly one slice for each index that a real row used."""
    builder.rows.refuse_padding()
    pairs = list(zip(inputs[::2], inputs[1::2], strict=True))
    if _are_summed(origin, builder, pairs):
        total = slices.distinct(_joined(_whole_slices(builder, pairs)))
    else:
        own = [_own_slices(origin, builder, *pair) for pair in pairs]
        used = [
            exchange.all_gather(builder, indices, "rows in use", 0, _is_real(builder, value))
            for (_, indices), (_, value) in zip(own, pairs, strict=True)
        ]
        total = slices.distinct(_joined(own), tf.concat(used, 0))
        (values,) = exchange.all_sum(builder, [total.values], _SPARSE)
        total = tf.IndexedSlices(values, total.indices)
    return _described(total, op) + inputs[2:]


def from_slices(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Marks a dense gradient as made of slices, or builds only this replica's shard of it.

    The inputs are the dense gradient, and the values and the indices that add up to it.
    """
    dense, values, indices = (moves.whole(builder, value) for value in inputs)
    # The lookup reports any index that is out of range, and the step then changes nothing.
    indices, shape = tf.clip_by_value(indices, 0, dense.shape[0] - 1), inputs[0].shape
    if split := builder.shards.get(shape):
        block = shards.block_of_slices(values, indices, split, inputs[0].integer_shape)
        return [value_of(block, split, Source.BATCH, shape), *inputs[1:]]
    dense = marks.passed_through([dense, values, indices], marks.FromSlices())[0]
    return [dataclasses.replace(inputs[0], make=lambda: dense, forms={}, remake=None), *inputs[1:]]


def take_largest(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Takes the maximum over the replicas, for float8 training.

    Such training passes the largest magnitude that it has seen in place of a gradient.
    """
    (value,) = inputs
    if value.placement is not LOCAL:
        return inputs
    stacked = exchange.stack_replicas(builder, value.tensor, _LABEL, builder.rows.refuse_padding())
    return [value_of(tf.reduce_max(stacked, 0), REPLICATED, Source.BATCH)]


def keep_apart(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Marks gradients as yet to be summed, even if all replicas' are equal."""
    return [local(moves.move(builder, value, LOCAL)) for value in inputs]


def own_terms(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Replaces summed gradients by this replica's contributions to them, as local values."""
    results = []
    for value in inputs:
        term = value.term
        if term is None and value.placement is not LOCAL and value.dtype.is_floating:
            term = moves.move(builder, value, SUM)
        results.append(local(moves.whole(builder, value) if term is None else term))
    return results


def _label(origin: Origin) -> str:
    return marks.ACCUMULATED if origin is Origin.ACCUMULATOR else _LABEL


def _term(origin: Origin, builder: Builder, value: Value) -> tf.Tensor | None:
    """Returns what this replica adds to the sum, or None if `value` needs no sum."""
    written_for = builder.config.written_for
    if value.is_shard:  # It stands for a value that every replica has.
        value = moves.placed(builder, value, REPLICATED)
    if builder.replicas.count == 1 or value.split:
        return None
    if value.placement == SUM:
        return None if REPLICATED in value.forms else value.tensor
    if origin is Origin.ACCUMULATOR:
        return None
    if value.placement is LOCAL:
        return exchange.only_if(builder.rows.refuse_padding(), value.tensor)
    if value.placement is not REPLICATED:
        return None
    is_share = {
        Origin.TAPE: written_for is WrittenFor.SCALED_LOSS,
        Origin.STEP: written_for is WrittenFor.REPLICA and value.source < Source.BATCH,
        Origin.ALL_REDUCE: written_for is WrittenFor.REPLICA or value.source < Source.BATCH,
    }[origin]
    if is_share:
        return exchange.only_if(builder.rows.refuse_padding(), value.tensor)
    may_differ = value.source is Source.REPEATED_WORK and not builder.replicas.scatters_in_order
    return moves.move(builder, value, SUM) if may_differ else None


def _are_summed(origin: Origin, builder: Builder, pairs: list[tuple[Value, Value]]) -> bool:
    return all(_term(origin, builder, values) is None and not values.split for values, _ in pairs)


def _whole_slices(builder: Builder, pairs: list[tuple[Value, Value]]) -> list[Sequence[tf.Tensor]]:
    return [[moves.whole(builder, value) for value in pair] for pair in pairs]


def _joined(parts: list[Sequence[tf.Tensor]]) -> tf.IndexedSlices:
    return tf.IndexedSlices(*(tf.concat(column, 0) for column in zip(*parts, strict=True)))


def _gathered(builder: Builder, own: tf.IndexedSlices) -> tf.IndexedSlices:
    """Returns the slices of all replicas. Like one device's, they may repeat an index."""
    gather = functools.partial(exchange.all_gather, builder, label=_SPARSE)
    if builder.replicas.count > 1 and not builder.replicas.scatters_in_order:
        return slices.combine(own, gather, builder.replicas.count)
    return tf.IndexedSlices(gather(own.values), gather(own.indices))


def _described(total: tf.IndexedSlices, op: tf.Operation) -> list[Value]:
    pairs = zip((total.values, total.indices), op.outputs, strict=False)
    return [emitting.describe(*pair, REPLICATED, Source.BATCH) for pair in pairs]


def _is_real(builder: Builder, indices: Value) -> exchange.IsReal:
    return (indices.split.blocks if indices.split else builder.rows).refuse_padding()


def _own_slices(
    origin: Origin, builder: Builder, values: Value, indices: Value
) -> Sequence[tf.Tensor]:
    split = values.split
    if split and split.axis == 0:
        term = filler.without_idle(split.blocks, filler.masked(builder, values))
        return term, moves.move(builder, indices, split)
    if values.placement is LOCAL or indices.placement is LOCAL:
        return _term(origin, builder, local(moves.move(builder, values, LOCAL))), moves.move(
            builder, indices, LOCAL
        )
    term = _term(origin, builder, values)
    return moves.move(builder, values, SUM) if term is None else term, moves.whole(builder, indices)


def _add_up(
    builder: Builder,
    terms: list[tf.Tensor],
    turns: list[int],
    label: str,
    splits: Sequence[Split | None],
) -> list[tf.Tensor]:
    """Returns each sum or, given a split, this replica's block of it."""
    compression = builder.config.options.compression
    compressed = [i for i, term in enumerate(terms) if compression and term.dtype == tf.float32]
    scales: dict[int, tf.Tensor] = {}
    if compression == "float16" and compressed:
        # Stages cannot wait for each other's gradients.
        is_staged = label == marks.BLOCK_SUMS
        for own in [[index] for index in compressed] if is_staged else [compressed]:
            about = label if is_staged else "float16 scales"
            factors = _float16_scales(builder, [terms[index] for index in own], about)
            scales |= dict(zip(own, factors, strict=True))
    totals = []
    for index, (term, turn, split) in enumerate(zip(terms, turns, splits, strict=True)):
        sent = term * scales[index] if index in scales else term
        sent = tf.cast(sent, compression) if index in compressed else sent
        with marks.exchanges_with(turn=turn):
            if split:
                total = shards.scatter_sum(builder, sent, split, label)
            elif index in compressed:
                (total,) = marks.exchange([sent], "sum", label)
            else:
                (total,) = exchange.all_sum(builder, [sent], label)
        total = tf.cast(total, term.dtype)
        totals.append(total / scales[index] if index in scales else total)
    return totals


def _float16_scales(builder: Builder, terms: list[tf.Tensor], label: str) -> list[tf.Tensor]:
    # The sum of the replicas' largest magnitudes bounds every partial sum, so that nothing
    # overflows on the way. A power of two scales without rounding.
    largest = tf.stack([tf.reduce_max(tf.abs(term)) for term in terms])
    (bounds,) = exchange.all_sum(builder, [largest], label)
    exponents = tf.floor(tf.math.log(_FLOAT16_HEADROOM / bounds) / tf.math.log(2.0))
    exponents = tf.where(tf.math.is_finite(exponents), tf.clip_by_value(exponents, -120, 120), 0.0)
    return tf.unstack(2.0**exponents)
