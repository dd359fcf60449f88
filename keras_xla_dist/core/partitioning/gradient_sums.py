"""The rules for notes on gradients, which say how each is added up over the replicas."""

import enum
from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core import markers
from keras_xla_dist.core.partitioning import emitting, exchange, filler, moves, shards, slices
from keras_xla_dist.core.partitioning.site import Site
from keras_xla_dist.core.partitioning.values import (
    LOCAL,
    REPLICATED,
    SUM,
    Source,
    Split,
    Value,
    local,
    value_of,
)
from keras_xla_dist.core.setting import Meaning

_LABEL = "gradients"
_FLOAT16_HEADROOM = 2.0**15


class Origin(enum.Enum):
    """Who made a gradient, which tells what a replica's own value of it means."""

    TAPE = enum.auto()
    STEP = enum.auto()  # The step gives it to an optimizer.
    ALL_REDUCE = enum.auto()  # The step asks for the sum.
    ACCUMULATOR = enum.auto()  # Its sum was deferred until the update.


def sum_dense(origin: Origin, site: Site, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    terms = {i: term for i, v in enumerate(inputs) if (term := _term(origin, site, v)) is not None}
    # In the order of the recording, which is the same on all workers whether they compile or not.
    position = {recorded: place for place, recorded in enumerate(op.graph.get_operations())}
    turns = [position[op.inputs[index].op] for index in terms]
    label = markers.ACCUMULATED if origin is Origin.ACCUMULATOR else _LABEL
    totals = _add_up(site, list(terms.values()), turns, label, [None] * len(terms))
    results = list(inputs)
    for index, turn, total in zip(terms, turns, totals, strict=True):
        old = inputs[index]
        results[index] = emitting.describe(
            total, op.outputs[index], REPLICATED, Source.BATCH, old.shape
        )
        site.memory["term", results[index]] = terms[index]
        site.memory["turn", results[index]] = turn
        if old.placement == SUM:
            old.forms[REPLICATED] = results[index].tensor
    return [moves.placed(site, value, REPLICATED) for value in results]


def to_shards(site: Site, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Sums each replica's block alone, for gradients of the shape of sharded state.

    The sums of the whole gradients are dropped, unless the step uses those too.
    """
    chosen = [v for v in inputs if v.shape in site.shards and ("turn", v) in site.memory]
    splits = [site.shards[value.shape] for value in chosen]
    terms = [tf.ensure_shape(site.memory["term", v], v.shape) for v in chosen]
    blocks = _add_up(site, terms, [site.memory["turn", v] for v in chosen], _LABEL, splits)
    results = {
        value: value_of(
            emitting.with_unknown_size(block, split.axis), split, value.source, value.shape
        )
        for value, split, block in zip(chosen, splits, blocks, strict=True)
    }
    return [results.get(value, value) for value in inputs]


def defer(site: Site, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Goes back from sums to their terms, which an accumulator can take as they are."""
    return [
        value_of(site.memory["term", value], SUM, value.source, value.shape)
        if ("term", value) in site.memory
        else moves.placed(site, value, SUM)
        for value in inputs
    ]


def sum_slices(origin: Origin, site: Site, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Takes the values and indices of each part of a gradient. The first pair gets the result."""
    pairs = list(zip(inputs[::2], inputs[1::2], strict=True))
    if is_summed := _are_summed(origin, site, pairs):
        own = _joined(_whole_slices(site, pairs))
    else:
        own = _joined([_own_slices(origin, site, *pair) for pair in pairs])
    results = _described(own if is_summed else slices.gather_slices(site, own), op)
    if not is_summed:
        site.memory["term", results[0]], site.memory["term", results[1]] = own.values, own.indices
    return results + inputs[2:]


def sum_distinct_slices(
    origin: Origin, site: Site, op: tf.Operation, inputs: list[Value]
) -> list[Value]:
    """Is `sum_slices`, but leaves exactly one slice for each index that a real row has used."""
    site.rows.refuse_padding()
    pairs = list(zip(inputs[::2], inputs[1::2], strict=True))
    if _are_summed(origin, site, pairs):
        total = slices.distinct(_joined(_whole_slices(site, pairs)))
    else:
        own = [_own_slices(origin, site, *pair) for pair in pairs]
        used = [
            exchange.all_gather(site, indices, "rows in use", 0, _is_real(site, value))
            for (_, indices), (_, value) in zip(own, pairs, strict=True)
        ]
        total = slices.distinct(_joined(own), tf.concat(used, 0))
        (values,) = exchange.all_sum(site, [total.values], slices.LABEL)
        total = tf.IndexedSlices(values, total.indices)
    return _described(total, op) + inputs[2:]


def take_largest(site: Site, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Float8 training passes the largest magnitude seen in place of a gradient."""
    (value,) = inputs
    if value.placement is not LOCAL:
        return inputs
    stacked = exchange.stack_replicas(site, value.tensor, _LABEL, site.rows.is_real)
    return [value_of(tf.reduce_max(stacked, 0), REPLICATED, Source.BATCH)]


def keep_apart(site: Site, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Marks gradients as yet to be summed, even if all replicas' are equal."""
    return [local(moves.move(site, value, LOCAL)) for value in inputs]


def own_terms(site: Site, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Goes back from sums to what this replica gave to them."""
    results = []
    for value in inputs:
        term = site.memory.get(("term", value))
        if term is None and value.placement is not LOCAL and value.dtype.is_floating:
            term = moves.move(site, value, SUM)
        results.append(local(moves.whole(site, value) if term is None else term))
    return results


def _term(origin: Origin, site: Site, value: Value) -> tf.Tensor | None:
    """Returns what this replica adds to the sum, or None if `value` needs no sum."""
    meaning = site.setting.meaning
    if site.replicas.count == 1 or value.split:
        return None
    if value.placement == SUM:
        return None if REPLICATED in value.forms else value.tensor
    if origin is Origin.ACCUMULATOR:
        return None
    if value.placement is LOCAL:
        return exchange.only_if(site.rows.is_real, value.tensor)
    if value.placement is not REPLICATED:
        return None
    is_share = {
        Origin.TAPE: meaning is Meaning.SCALED_LOSS,
        Origin.STEP: meaning is Meaning.REPLICA and value.source < Source.BATCH,
        Origin.ALL_REDUCE: meaning is Meaning.REPLICA or value.source < Source.BATCH,
    }[origin]
    if is_share:
        return exchange.only_if(site.rows.is_real, value.tensor)
    may_differ = value.source is Source.REPEATED_WORK and not site.replicas.scatters_in_order
    return moves.move(site, value, SUM) if may_differ else None


def _are_summed(origin: Origin, site: Site, pairs: list[tuple[Value, Value]]) -> bool:
    return all(_term(origin, site, values) is None and not values.split for values, _ in pairs)


def _whole_slices(site: Site, pairs: list[tuple[Value, Value]]) -> list[Sequence[tf.Tensor]]:
    return [[moves.whole(site, value) for value in pair] for pair in pairs]


def _joined(parts: list[Sequence[tf.Tensor]]) -> tf.IndexedSlices:
    return tf.IndexedSlices(*(tf.concat(column, 0) for column in zip(*parts, strict=True)))


def _described(total: tf.IndexedSlices, op: tf.Operation) -> list[Value]:
    pairs = zip((total.values, total.indices), op.outputs, strict=False)
    return [emitting.describe(*pair, REPLICATED, Source.BATCH) for pair in pairs]


def _is_real(site: Site, indices: Value) -> exchange.IsReal:
    return (indices.split.blocks if indices.split else site.rows).is_real


def _own_slices(origin: Origin, site: Site, values: Value, indices: Value) -> Sequence[tf.Tensor]:
    split = values.split
    if split and split.axis == 0:
        term = filler.without_idle(split.blocks, filler.masked(site, values))
        return term, moves.move(site, indices, split)
    if values.placement is LOCAL or indices.placement is LOCAL:
        return _term(origin, site, local(moves.move(site, values, LOCAL))), moves.move(
            site, indices, LOCAL
        )
    term = _term(origin, site, values)
    return moves.move(site, values, SUM) if term is None else term, moves.whole(site, indices)


def _add_up(
    site: Site,
    terms: list[tf.Tensor],
    turns: list[int],
    label: str,
    splits: Sequence[Split | None],
) -> list[tf.Tensor]:
    """Returns each sum or, given a split, this replica's block of it."""
    compression = site.setting.options.compression
    compressed = [i for i, term in enumerate(terms) if compression and term.dtype == tf.float32]
    scales = {}
    if compression == "float16" and compressed:
        factors = _float16_scales(site, [terms[index] for index in compressed])
        scales = dict(zip(compressed, factors, strict=True))
    totals = []
    for index, (term, turn, split) in enumerate(zip(terms, turns, splits, strict=True)):
        sent = term * scales[index] if index in scales else term
        sent = tf.cast(sent, compression) if index in compressed else sent
        with markers.in_turn(turn):
            if split:
                total = shards.scatter_sum(site, sent, split, label)
            elif index in compressed:
                (total,) = markers.mark_exchange([sent], "sum", label)
            else:
                (total,) = exchange.all_sum(site, [sent], label)
        total = tf.cast(total, term.dtype)
        totals.append(total / scales[index] if index in scales else total)
    return totals


def _float16_scales(site: Site, terms: list[tf.Tensor]) -> list[tf.Tensor]:
    # The sum of the replicas' largest magnitudes bounds every partial sum, so that nothing
    # overflows on the way. A power of two scales without rounding.
    largest = tf.stack([tf.reduce_max(tf.abs(term)) for term in terms])
    (bounds,) = exchange.all_sum(site, [largest], "float16 scales")
    exponents = tf.floor(tf.math.log(_FLOAT16_HEADROOM / bounds) / tf.math.log(2.0))
    exponents = tf.where(tf.math.is_finite(exponents), tf.clip_by_value(exponents, -120, 120), 0.0)
    return tf.unstack(2.0**exponents)
