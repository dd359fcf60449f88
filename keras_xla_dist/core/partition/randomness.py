"""Partitions random draws, so that each replica draws its block of what one device would draw.

The common draws are replaced by the samplers of `graph.random_numbers`, which compute each element
from the seed and its position.
"""

from typing import Any

import tensorflow as tf

from keras_xla_dist.core.config import Lengths
from keras_xla_dist.core.graph import copying, random_numbers
from keras_xla_dist.core.graph.random_numbers import Stream
from keras_xla_dist.core.partition import emitting, folding, moves, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import LOCAL, REPLICATED, NoRule, Source, Split, Value

_REPLICA_STRIDE = 1_000_003
_SEEDS = ("seed", "key", "counter")
_PARAMETERS = ("minval", "maxval", "logits", "value", "alpha")
# Each takes a stream, a dtype and the operation's parameters. Rarer draws keep their own kernel.
_SAMPLERS: dict[str, Any] = {
    op_type: sampler
    for sampler, op_types in {
        random_numbers.uniform: "RandomUniform StatelessRandomUniform StatelessRandomUniformV2",
        random_numbers.integers: """RandomUniformInt StatelessRandomUniformInt
            StatelessRandomUniformIntV2""",
        random_numbers.bits: "StatelessRandomUniformFullInt StatelessRandomUniformFullIntV2",
        random_numbers.normal: "RandomStandardNormal StatelessRandomNormal StatelessRandomNormalV2",
        random_numbers.truncated_normal: """TruncatedNormal StatelessTruncatedNormal
            StatelessTruncatedNormalV2""",
        random_numbers.categorical: "Multinomial StatelessMultinomial",
        random_numbers.shuffled: "RandomShuffle StatelessShuffle",
        random_numbers.gamma: "RandomGamma StatelessRandomGammaV2 StatelessRandomGammaV3",
    }.items()
    for op_type in op_types.split()
}


def is_draw(op: tf.Operation) -> bool:
    """Returns whether `op` is a random draw that this module partitions."""
    if op.type in _SAMPLERS:
        return "Shuffle" not in op.type or op.outputs[0].shape.rank != 0
    if op.type.startswith("Stateless") and "GetKeyCounter" not in op.type:
        return any(argument.name in _SEEDS for argument in op.op_def.input_arg)
    return op.type == "RandomPoissonV2"


def draw(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Partitions a random draw."""
    values = dict(zip((argument.name for argument in op.op_def.input_arg), inputs, strict=True))
    # A fixed seed makes a constant, which must be the one that the model has without this package.
    is_fixed = {values[name].source for name in _SEEDS if name in values} == {Source.CONSTANTS}
    is_own = any(value.placement is LOCAL for value in inputs)
    is_own |= builder.at.is_verbatim and not is_fixed
    shape = None if is_own else _shape(builder, op, values)
    split = None
    if (
        shape is not None
        and not builder.at.is_verbatim
        and (builder.has_local_sizes or not is_fixed)
    ):
        split = _split(builder, values, shape)
    if split is None and builder.has_local_sizes:
        is_own |= any(value.split or emitting.counts_rows(builder, value) for value in inputs)
    placement = split or (LOCAL if is_own and builder.replicas.count > 1 else REPLICATED)

    tensors = {
        name: moves.move(builder, value, placement if is_own or name == "logits" else REPLICATED)
        for name, value in values.items()
        if name != "shape" or split is None
    }
    if is_fixed and placement is REPLICATED:
        results = copying.copy_op(op, list(tensors.values())).outputs
    else:
        seed = _seed(builder, tensors)
        if placement is LOCAL:
            seed = _for_this_replica(builder, seed)
        with tf.compat.v1.get_default_graph().name_scope(op.name):
            if op.type not in _SAMPLERS:
                results = _by_own_kernel(builder, op, tensors, seed)
            else:
                stream = (
                    _block(builder, seed, shape, split)
                    if shape and split
                    else _whole(seed, _shape_tensor(op, tensors))
                )
                parameters = [tensors[name] for name in _PARAMETERS if name in tensors]
                results = [_SAMPLERS[op.type](stream, op.outputs[0].dtype, *parameters)]
    source = max(Source.CONSTANTS if is_fixed else Source.VARIABLES, *(v.source for v in inputs))
    known = None if placement is LOCAL else shape
    return [
        emitting.with_rows(builder, emitting.describe(result, recorded, placement, source, known))
        for result, recorded in zip(results, op.outputs, strict=True)
    ]


def _seed(builder: Builder, tensors: dict[str, tf.Tensor]) -> tf.Tensor:
    if "key" in tensors:
        key, counter = tensors["key"], tensors["counter"]
        # Use the seed itself: deriving a key is slow to compile, and adds nothing.
        if key.op is counter.op and "GetKeyCounter" in key.op.type:
            return tf.reshape(key.op.inputs[0], [2])
        return tf.stack([key[0], counter[0], counter[-1]])
    # An operation's own state would be lost on resuming, and XLA ignores its seed.
    return tf.reshape(tensors["seed"], [2]) if "seed" in tensors else builder.config.draw_seed()


def _for_this_replica(builder: Builder, seed: tf.Tensor) -> tf.Tensor:
    salt = tf.cast(builder.layout.replica_id * _REPLICA_STRIDE, seed.dtype)
    return tf.bitwise.bitwise_xor(seed, salt)


def _by_own_kernel(
    builder: Builder, op: tf.Operation, tensors: dict[str, tf.Tensor], seed: tf.Tensor
) -> list[tf.Tensor]:
    if "seed" in tensors:
        return copying.copy_op(op, list((tensors | {"seed": seed}).values())).outputs
    shape, rate, dtype = _shape_tensor(op, tensors), tensors["rate"], op.outputs[0].dtype
    return [tf.raw_ops.StatelessRandomPoisson(shape=shape, seed=seed, lam=rate, dtype=dtype)]


def _shape_tensor(op: tf.Operation, tensors: dict[str, tf.Tensor]) -> tf.Tensor:
    if "logits" in tensors:
        return tf.stack([tf.shape(tensors["logits"])[0], tensors["num_samples"]])
    if "value" in tensors:
        return tf.shape(tensors["value"])[:1]
    shape, *parameters = tensors.values()
    shape = tf.cast(shape, tf.int32)
    # These draw `shape` samples for each parameter.
    counts_samples = op.type in ("RandomGamma", "RandomPoissonV2")
    return tf.concat([shape, tf.shape(parameters[0])], 0) if counts_samples else shape


def _shape(builder: Builder, op: tf.Operation, values: dict[str, Value]) -> list[Size] | None:
    """Returns the shape of a draw whose elements all have one distribution, or have rows."""
    try:
        if "logits" in values:
            return [values["logits"].dims[0], *folding.listed(builder, values["num_samples"])]
        parameters = (value for name, value in values.items() if name not in ("shape", *_SEEDS))
        if op.type in _SAMPLERS and "shape" in values and not any(v.rank for v in parameters):
            return folding.listed(builder, values["shape"])
    except NoRule:
        pass
    return None


def _split(builder: Builder, values: dict[str, Value], shape: list[Size]) -> Split | None:
    if "logits" in values:
        split = values["logits"].split
        return split if split and split.axis == 0 else None
    if split := builder.split_of(shape):
        return split
    # With a fixed batch size, guess which axis has the rows. A wrong guess only costs a gather.
    axes = [axis for axis, size in enumerate(shape) if builder.may_be_rows(size)]
    if builder.rows.total == 1 or not axes or (axes[0] and shape[axes[0]] != builder.rows.total):
        return None
    return Split(axes[0], builder.rows)


def _whole(seed: tf.Tensor, shape: tf.Tensor) -> Stream:
    rows, columns = (tf.range(tf.reduce_prod(part)) for part in (shape[:1], shape[1:]))
    return Stream(seed, shape, rows, columns)


def _block(builder: Builder, seed: tf.Tensor, shape: list[Size], split: Split) -> Stream:
    axis, blocks, tensor = split.axis, split.blocks, builder.size_tensor
    outer, inner = split.outer * sizes.product(shape[1:axis]), split.inner(shape[axis])
    assert inner is not None
    inner *= sizes.product(shape[axis + 1 :]) if axis else 1
    if builder.config.lengths is Lengths.UNEVEN and builder.has_own_length(inner):
        seed = _for_this_replica(builder, seed)  # The blocks' positions would overlap.

    own = tf.range(blocks.held())
    if blocks.padding:  # Filler stays a copy of the last real row.
        own = tf.minimum(own, tf.maximum(blocks.padding.real - 1, 0))
    own = tf.add(own, blocks.start())
    builder.row_numberings.update([own.op] if blocks is builder.rows else [])
    if outer != 1:
        own = tf.range(tensor(outer))[:, None] * sizes.as_tensor(blocks.total) + own
    if inner != 1:
        own = own[..., None] * tensor(inner) + tf.range(tensor(inner))
    own = own if own.shape.rank == 1 else tf.reshape(own, [-1])
    others = tf.range(tensor(shape[0] if axis else sizes.product(shape[1:])))

    entries = [*shape[:axis], blocks.own_size(shape[axis]), *shape[axis + 1 :]]
    own_shape = folding.tensor_of(folding.as_entries(entries), tf.int32, tensor)
    return Stream(seed, own_shape, *((others, own) if axis else (own, others)))
