"""Decides which operations work on the blocks of sharded variables, and which get them whole.

An optimizer's update, a cast and a weight penalty work on a replica's own block. For other uses,
the blocks are all-gathered.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from keras_xla_dist.core.diagnostics import findings
from keras_xla_dist.core.graph import bodies, op_facts
from keras_xla_dist.core.partition import emitting, folding, lookups, moves, shards
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.rules import SIGNATURES
from keras_xla_dist.core.partition.rules.arithmetic import elementwise
from keras_xla_dist.core.partition.values import (
    LOCAL,
    REPLICATED,
    SUM,
    CannotShard,
    Holding,
    NoRule,
    Partial,
    Source,
    Split,
    Value,
    Variable,
    value_of,
)
from keras_xla_dist.core.private.tf_private import tf_private

_WITH_BODIES = op_facts.BRANCHES | op_facts.LOOPS
# Besides elementwise ones, these need no more of a weight than its block.
_ON_BLOCKS = frozenset("Identity IdentityN StopGradient L2Loss Max Mean Min Sum".split())


def prepared(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Returns the inputs of `op`, with any shards gathered that it cannot work on."""
    if not any(value.is_shard for value in inputs) or lookups.is_lookup(builder, op, inputs):
        return inputs
    if op.type in op_facts.CALLS or builder.recording.takes_shards(op):
        return inputs
    if op.type in _WITH_BODIES:
        return inputs if _is_update(builder, op, inputs) else _gathered(builder, inputs)
    if (
        builder.at.paths_differ
        or builder.recording.noted_rule(op)
        or any(_has_own_rows(builder, value) for value in inputs)
        or (builder.config.shards_weights and not _suits_weights(builder, op, inputs))
    ):
        return _gathered(builder, inputs)
    builder.at = dataclasses.replace(builder.at, is_on_shards=True, is_verbatim=False)
    return inputs


def finished(
    builder: Builder, op: tf.Operation, inputs: list[Value], results: Sequence[Value]
) -> Sequence[Value]:
    """All-reduces the results of reducing shards, so that none is taken for a gradient's term."""
    if op.type == "UnsortedSegmentSum" and results[0].placement is REPLICATED:
        results[0].remake = functools.partial(_block_of_sum, builder, inputs, results[0])
    if not builder.at.is_on_shards:
        return results
    return [
        moves.placed(builder, value, REPLICATED) if isinstance(value.placement, Partial) else value
        for value in results
    ]


@contextlib.contextmanager
def gathered_ahead(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Iterator[None]:
    """Gathers the weights of a model's loop or branch beforehand, so that it exchanges nothing."""
    is_of_model = op.type in _WITH_BODIES and not _is_update(builder, op, inputs)
    variables = [one for one in _sharded(inputs) if one.whole is None] if is_of_model else []
    for variable in variables:
        dtype = variable.distributed.dtype
        block = tf.raw_ops.ReadVariableOp(resource=variable.inner(), dtype=dtype)
        shape = tuple(variable.distributed.shape)
        value = value_of(block, builder.shards[shape], Source.VARIABLES, shape)
        variable.whole = moves.placed(builder, value, REPLICATED)
    try:
        yield
    finally:
        for variable in variables:
            variable.whole = None


def use_variable(
    builder: Builder, op: tf.Operation, inputs: list[Value], variable: Variable
) -> list[Value]:
    """Partitions a read or an assignment of a sharded variable, or raises `CannotShard`."""
    shape, arguments = tuple(variable.distributed.shape), inputs[1:]
    if op.type == "VariableShape":
        return [folding.value_from(builder, list(shape), op.outputs[0].dtype, Source.VARIABLES)]
    if op.type == "ReadVariableOp" and variable.whole:
        return [variable.whole]
    if builder.at.paths_differ or any(value.placement is LOCAL for value in arguments):
        raise CannotShard(variable.distributed, "in a way that differs between replicas")
    if op.type not in {"ReadVariableOp", *op_facts.VARIABLE_ASSIGNMENTS}:
        place = findings.place_of([op, *builder.at.around], builder.recording.layer_scopes)
        raise CannotShard(variable.distributed, f"through {op.type}{place}")
    split = builder.shards[shape]
    blocks = [moves.move(builder, value, split) for value in arguments]
    shapes = [shape] * len(op.outputs)
    return emitting.emit(op, [variable.inner(), *blocks], split, Source.VARIABLES, shapes)


def _block_of_sum(builder: Builder, inputs: list[Value], total: Value, split: Split) -> tf.Tensor:
    """Computes only this replica's block of a scatter into a sharded variable."""
    rows, indices = inputs[:2]
    if indices.rank != 1 or not shards.is_plain(total, split):
        raise NoRule
    values, places = (moves.whole(builder, value) for value in (rows, indices))
    return shards.block_of_slices(values, places, split, total.integer_shape)


def _gathered(builder: Builder, inputs: list[Value]) -> list[Value]:
    return [moves.placed(builder, v, REPLICATED) if v.is_shard else v for v in inputs]


def _sharded(inputs: Sequence[Value]) -> list[Variable]:
    return [v.variable for v in inputs if v.variable and v.variable.holding is Holding.BLOCKS]


def _is_update(builder: Builder, op: tf.Operation, inputs: list[Value]) -> bool:
    """Returns whether a branch or a loop belongs to an optimizer, as in gradient accumulation."""
    if not builder.config.shards_weights:
        return not bodies.is_assertion(op)
    written = set(map(id, tf_private.resource_accesses(op)[1]))
    return bool(_sharded([v for v, t in zip(inputs, op.inputs, strict=True) if id(t) in written]))


def _has_own_rows(builder: Builder, value: Value) -> bool:
    is_split = value.split is not None and not value.is_shard
    return value.placement is LOCAL or is_split or emitting.counts_rows(builder, value)


def _suits_weights(builder: Builder, op: tf.Operation, inputs: list[Value]) -> bool:
    """Returns whether `op` can work on the blocks of sharded weights.

    Casts and penalties can. The model's own operations need a weight whole.
    """
    blocks = [value for value in inputs if value.is_shard]
    if terms := [value for value in inputs if isinstance(value.placement, Partial) and value.shape]:
        # As where a penalty's gradient joins that of the rows.
        are_alike = all(v.placement == SUM and v.shape == blocks[0].shape for v in terms)
        adds = op.type in ("AddN", "AddV2") and builder.config.options.clip == "after_sum"
        return adds and are_alike and not builder.at.is_verbatim
    is_on_variable = inputs[0].variable is not None
    if is_on_variable or op.type in op_facts.MEASUREMENTS:
        return True
    if any(value.source >= Source.BATCH for value in blocks):  # A gradient, or an update.
        return True
    if any(value.dtype.is_integer for value in blocks):  # Gather them while they are small.
        return False
    if SIGNATURES.get(op.type) is not elementwise:
        return op.type in _ON_BLOCKS
    # Gather first if another input is made of weights, as LoRA's product is. Otherwise the weight's
    # gather would have to wait for that input.
    return not any(
        not value.is_shard and value.source is Source.VARIABLES and value.typical_size > 1
        for value in inputs
    )
