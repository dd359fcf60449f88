"""Holds the rule for `tf.where(mask)`, whose result has a size that depends on the data.

Each replica selects from its own rows, so the result is split into blocks of run-time sizes.
"""

import functools
from collections.abc import Callable, Hashable

import tensorflow as tf

from keras_xla_dist.core.graph import copying
from keras_xla_dist.core.graph.slices import with_zeros
from keras_xla_dist.core.partition import emitting, exchange, filler, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.rules import pointers
from keras_xla_dist.core.partition.rules.table import rule
from keras_xla_dist.core.partition.values import Blocks, NoRule, Pointer, Split, Value

_SIZES = "batch sizes"
_DEEPEST_COMPARISON = 8


def counted_blocks(
    builder: Builder, held: Callable[[], tf.Tensor], typical: int, is_real: exchange.IsReal = None
) -> Blocks:
    """Returns blocks of run-time sizes. Replicas exchange those sizes only if a rule needs them."""
    held = sizes.deferred(held)
    own = sizes.deferred(lambda: exchange.only_if(is_real, held()))

    def total() -> tf.Tensor:
        return exchange.all_sum(builder, [own()], _SIZES)[0]

    def start() -> tf.Tensor:
        is_earlier = tf.range(builder.replicas.count) > builder.layout.replica_id
        starts = exchange.all_sum(builder, [own() * tf.cast(is_earlier, tf.int32)], _SIZES)[0]
        return exchange.only_if(is_real, tf.gather(starts, builder.layout.replica_id))

    return Blocks(sizes.unknown(total, typical, least=0), sizes.deferred(start), held, is_real)


@rule("Where")
def _where(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    (mask,) = inputs
    split = mask.split
    if split is None or split != Split(0, split.blocks):
        raise NoRule
    (found,) = copying.copy_op(
        op, [filler.without_idle(split.blocks, filler.masked(builder, mask))]
    ).outputs
    # Two selections by the same mask, as of labels and predictions, must line up.
    key = "where", tf.compat.v1.get_default_graph(), expression_of(op.inputs[0])
    if key not in builder.blocks:
        typical = sizes.estimate(sizes.product(mask.dims))
        builder.blocks[key] = counted_blocks(builder, lambda: tf.shape(found)[0], typical)
    result = Split(0, builder.blocks[key])
    start = pointers.offset(builder, split.blocks, mask.dims[0], tf.int64)
    indices = found + with_zeros(start[None], after=mask.rank - 1)
    shape = [result.blocks.total, mask.rank]
    value = emitting.describe(indices, op.outputs[0], result, mask.source, shape)
    value.pointer = Pointer(result, split.blocks, mask.dims[0], is_column=True)
    return [value]


def expression_of(tensor: tf.Tensor, depth: int = _DEEPEST_COMPARISON) -> Hashable:
    """Returns a key that is equal for tensors that are computed in the same way."""
    op = tensor.op
    is_source = not op.inputs and op.type != "Const"
    if not depth or is_source or op.op_def.is_stateful or len(op.inputs) > 3:
        return tensor.ref()
    attrs = sorted((k, v.SerializeToString()) for k, v in op.node_def.attr.items() if k[0] != "_")
    operands = map(functools.partial(expression_of, depth=depth - 1), op.inputs)
    return op.type, tensor.value_index, tuple(attrs), tuple(operands)
