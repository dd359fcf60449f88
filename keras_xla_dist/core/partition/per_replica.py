"""Holds the rules for what a step does for each replica on purpose, such as `all_reduce`.

The recording attaches these rules to tensors as notes. Each instance of a class serves one place in
a step: what its forward rule finds decides what its backward rule does.
"""

import dataclasses

import tensorflow as tf

from keras_xla_dist.core.partition import emitting, exchange, filler, moves, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import (
    LOCAL,
    REPLICATED,
    SUM,
    Blocks,
    Source,
    Split,
    Value,
    local,
    value_of,
)


class Scope:
    """A scope is a part of the step that sees only a replica's own rows, like `shard_map` in JAX.

    Its values are local. Padded rows stay split instead, in private blocks, so that the rules keep
    the filler out of the scope's reductions.
    """

    def __init__(self, has_state: bool = True) -> None:
        self._has_state = has_state
        self._split: Split | None = None
        self._private: Split | None = None
        self._rows: Size = 0

    def open(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        """Works like `enter`, for the first tensors, which decide whether rows are split at all."""
        first = inputs[0]
        split = builder.natural_split(first) if first.placement is REPLICATED else first.split
        is_by_row = split and split.axis == 0 and not split.blocks.may_be_empty
        self._split = split if is_by_row and not builder.at.is_verbatim else None
        self._rows, self._private = first.dims[0] if self._split else 0, None
        is_outermost = tf.compat.v1.get_default_graph() is builder.graph
        if self._split and self._split.blocks.is_padded and is_outermost and not self._has_state:
            self._private = Split(0, _own_rows(builder), self._split.outer)
        return self.enter(builder, op, inputs)

    def enter(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        """Turns tensors with rows into each replica's own."""
        if self._split is None:
            return inputs
        blocks = [moves.move(builder, value, self._split) for value in inputs]
        if self._private is None:
            return [local(block, v.source) for block, v in zip(blocks, inputs, strict=True)]
        each = sizes.quotient(self._rows, self._split.blocks.total)
        rows = each and each * self._private.blocks.total
        return [
            value_of(block, self._private, v.source, v.shape and [rows, *v.shape[1:]])
            for block, v in zip(blocks, inputs, strict=True)
        ]

    def leave(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        """Turns a replica's own result back into its block of the global batch."""
        (value,), recorded = inputs, op.outputs[0]
        if not self._is_own(value):
            return inputs
        assert self._split is not None
        block = moves.move(builder, value, self._private or LOCAL)
        shape = [self._rows if sizes.is_visible(self._rows) else None]
        shape += (value.shape or recorded.shape)[1:]
        return [emitting.describe(block, recorded, self._split, value.source, shape)]

    def own_copies(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        """Gives each replica its own copy of state. The copies are made equal after the step."""
        if self._split is None:
            return inputs
        return [local(moves.move(builder, value, LOCAL), value.source) for value in inputs]

    def add_gradients(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        """Turns a replica's own gradient of a weight into a term of the sum over the replicas."""
        (value,) = inputs
        if not self._is_own(value):
            return inputs
        return [value_of(self._if_busy(builder, value.tensor), SUM, value.source)]

    def _is_own(self, value: Value) -> bool:
        return bool(self._split and (self._private or value.placement is LOCAL))

    def _if_busy(self, builder: Builder, term: tf.Tensor) -> tf.Tensor:
        assert self._split is not None
        if self._private:
            return exchange.only_if(lambda: builder.layout.rows > 0, term)
        return filler.without_filler(self._split.blocks, term)


def _own_rows(builder: Builder) -> Blocks:
    """Returns the private blocks in which each replica sees only its own rows.

    A replica without rows counts its first filler row as real, so that nothing overflows.
    """
    if "own rows" not in builder.blocks:
        total = sizes.unknown(lambda: tf.maximum(builder.layout.rows, 1), least=1)
        builder.blocks["own rows"] = dataclasses.replace(
            builder.rows, total=total, start=lambda: tf.constant(0), is_private=True
        )
    return builder.blocks["own rows"]


class AllReduce:
    """Holds the rules for a step's own call of `all_reduce`.

    A tensor that already has its one-device value is not summed a second time.
    """

    def __init__(self, is_mean: bool) -> None:
        self._is_mean = is_mean
        self._input: Value | None = None  # If it was summed.

    def forward(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        (value,) = inputs
        is_own = value.placement is LOCAL or value.split or emitting.counts_rows(builder, value)
        if not is_own and value.source >= Source.BATCH and builder.config.is_like_one_device:
            self._input = None
            return inputs
        self._input = value
        return [self._total(builder, op, value, bool(is_own))]

    def backward(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        (upstream,) = inputs
        if self._input is None:
            return inputs
        if (
            builder.at.is_verbatim
            or upstream.placement is LOCAL
            or self._input.placement is REPLICATED
        ):
            return [self._total(builder, op, upstream, upstream.placement is LOCAL)]
        own = self._scaled(builder, moves.whole(builder, upstream))
        return [emitting.with_rows(builder, local(own))]

    def _total(self, builder: Builder, op: tf.Operation, value: Value, is_own: bool) -> Value:
        term = moves.move(builder, value, LOCAL)
        if is_own:
            (total,) = exchange.all_sum(
                builder, [exchange.only_if(builder.rows.refuse_padding(), term)], "all_reduce"
            )
        else:
            total = term * exchange.busy_replicas(builder, term.dtype)
        source = _source_of_mean(builder) if self._is_mean else Source.BATCH
        return emitting.describe(self._scaled(builder, total), op.outputs[0], REPLICATED, source)

    def _scaled(self, builder: Builder, total: tf.Tensor) -> tf.Tensor:
        return total / exchange.busy_replicas(builder, total.dtype) if self._is_mean else total


class AllGather:
    """Holds the rules for a step's own call of `all_gather`."""

    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._input: Value

    def forward(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        (value,), axis = inputs, self._axis
        self._input = value
        own = moves.move(builder, value, LOCAL)
        whole = exchange.all_gather(builder, own, "all_gather", axis, builder.rows.refuse_padding())
        return [emitting.describe(whole, op.outputs[0], REPLICATED, Source.REPEATED_WORK)]

    def backward(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        upstream, shape = inputs
        value, axis = self._input, self._axis
        total = moves.whole(builder, upstream)
        if upstream.placement is LOCAL:
            term = exchange.only_if(builder.rows.refuse_padding(), total)
            (total,) = exchange.all_sum(builder, [term], "gradient of all_gather")
        elif builder.at.is_verbatim:
            total *= exchange.busy_replicas(builder, total.dtype)
        length, replica_id = shape.tensor[axis], builder.layout.replica_id
        owners = tf.fill([length], replica_id)
        owners = exchange.all_gather(
            builder, owners, "lengths of all_gather", 0, builder.rows.refuse_padding()
        )
        start = tf.reduce_sum(tf.cast(owners < replica_id, tf.int32))
        # An idle replica's filler row may lie past the end.
        positions = tf.minimum(start + tf.range(length), tf.shape(total)[axis] - 1)
        own = tf.gather(total, positions, axis=axis)
        if builder.at.is_verbatim or value.placement is LOCAL:
            return [
                emitting.with_rows(
                    builder, emitting.describe(own, op.outputs[0], LOCAL, Source.BATCH)
                ),
                shape,
            ]
        placement = value.split or SUM
        own = own if value.split else exchange.only_if(builder.rows.refuse_padding(), own)
        return [emitting.describe(own, op.outputs[0], placement, Source.BATCH, value.shape), shape]


def divide_by_replicas(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Turns a sum of slices into the mean that `all_reduce` was asked for."""
    mean = moves.whole(builder, inputs[0]) / exchange.busy_replicas(builder, inputs[0].dtype)
    return [emitting.describe(mean, op.outputs[0], REPLICATED, _source_of_mean(builder))]


def _source_of_mean(builder: Builder) -> Source:
    # Under `tf.distribute` an optimizer sums such a mean again, and users count on it.
    return Source.BATCH if builder.config.is_like_one_device else Source.VARIABLES


def replica_id(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    return [local(builder.layout.replica_id)]


def hidden_replica_id(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Returns the replica's id, for use as a key that changes no result.

    The id is described as replicated, so the operations that take it stay replicated too.
    """
    return [value_of(builder.layout.replica_id, REPLICATED, Source.VARIABLES)]


def aggregate(
    aggregation: tf.VariableAggregation, builder: Builder, op: tf.Operation, inputs: list[Value]
) -> list[Value]:
    """Applies a variable's own aggregation to a value that a replica writes to it."""
    (value,) = inputs
    if aggregation == tf.VariableAggregation.SUM:
        return AllReduce(is_mean=False).forward(builder, op, inputs)
    if value.placement is not LOCAL:
        return inputs
    stacked = exchange.stack_replicas(builder, value.tensor, "variable updates")
    is_mean = aggregation == tf.VariableAggregation.MEAN
    result = tf.reduce_mean(stacked, 0) if is_mean else stacked[0]
    return [emitting.describe(result, op.outputs[0], REPLICATED, Source.BATCH)]
