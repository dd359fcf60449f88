"""Random draws, from seeds that XLA respects. A draw with rows differs between replicas."""

import functools
from collections.abc import Callable

import tensorflow as tf

from keras_xla_dist.core.graph import copying
from keras_xla_dist.core.partition import emitting, folding, moves, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import (
    LOCAL,
    REPLICATED,
    NoRule,
    Placement,
    Source,
    Split,
    Value,
)

_raw = tf.raw_ops
_REPLICA_STRIDE = 1_000_003
_NORMALS = frozenset({"RandomStandardNormal", "StatelessRandomNormalV2"})


def _samples_of(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


# XLA ignores the seeds of these operations, and on the host all replicas would share them.
STATELESS_TWINS: dict[str, Callable[..., tf.Tensor]] = {
    "RandomUniform": lambda seed, dtype, shape: tf.random.stateless_uniform(
        shape, seed, dtype=dtype
    ),
    "RandomUniformInt": lambda seed, dtype, shape, low, high: tf.random.stateless_uniform(
        shape, seed, low, high, dtype
    ),
    "RandomStandardNormal": lambda seed, dtype, shape: tf.random.stateless_normal(
        shape, seed, dtype=dtype
    ),
    "TruncatedNormal": lambda seed, dtype, shape: tf.random.stateless_truncated_normal(
        shape, seed, dtype=dtype
    ),
    "Multinomial": lambda seed, dtype, logits, count: tf.random.stateless_categorical(
        logits, count, seed, dtype
    ),
    "RandomShuffle": lambda seed, dtype, value: tf.gather(
        value, tf.argsort(tf.random.stateless_uniform(tf.shape(value)[:1], seed))
    ),
    "RandomGamma": lambda seed, dtype, shape, alpha: _raw.StatelessRandomGammaV2(
        shape=_samples_of(shape, alpha), seed=seed, alpha=alpha
    ),
    "RandomPoissonV2": lambda seed, dtype, shape, rate: _raw.StatelessRandomPoisson(
        shape=_samples_of(shape, rate), seed=seed, lam=rate, dtype=dtype
    ),
}


def is_draw(op: tf.Operation) -> bool:
    if op.type in STATELESS_TWINS:
        return op.type != "RandomShuffle" or op.outputs[0].shape.rank != 0
    return op.type.startswith("Stateless") and _seed_index(op) is not None


def draw(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    seed_index = _seed_index(op)
    # A fixed seed makes a constant, of which each replica must get the right rows.
    is_constant = seed_index is not None and inputs[seed_index].source is Source.CONSTANTS
    is_local = any(v.placement is LOCAL or (builder.at.is_verbatim and v.split) for v in inputs)
    placement: Placement = REPLICATED
    shape = None
    if is_local or (builder.at.is_verbatim and not is_constant):
        placement = LOCAL if builder.replicas.count > 1 else REPLICATED
        tensors = [moves.move(builder, value, LOCAL) for value in inputs]
    else:
        shape = _shape(builder, op, inputs)
        own = (
            None
            if is_constant and not builder.has_local_sizes
            else _own(builder, op, inputs, shape)
        )
        placement, first = own or (REPLICATED, moves.whole(builder, inputs[0]))
        tensors = [first, *(moves.whole(builder, value) for value in inputs[1:])]

    def salted(seed: tf.Tensor) -> tf.Tensor:
        if placement is REPLICATED:
            return seed
        salt = tf.cast(builder.layout.replica_id * _REPLICA_STRIDE, seed.dtype)
        return tf.bitwise.bitwise_xor(seed, salt)

    by_row = op.type in _NORMALS and isinstance(placement, Split) and builder.config.may_pad_rows
    if seed_index is None:
        seed = builder.config.draw_seed() + op.get_attr("seed2") % 2**31
        seed = salted(tf.cast(seed % tf.int32.max, tf.int32))
        if by_row:
            results = [_normal(op, functools.partial(tf.random.stateless_uniform, *tensors, seed))]
        else:
            results = [STATELESS_TWINS[op.type](seed, op.outputs[0].dtype, *tensors)]
    else:
        tensors[seed_index] = salted(tensors[seed_index])
        if by_row:
            arguments = dict(zip((a.name for a in op.op_def.input_arg), tensors, strict=True))
            results = [_normal(op, functools.partial(_raw.StatelessRandomUniformV2, **arguments))]
        else:
            results = copying.copy_op(op, tensors).outputs
    source = max(
        [Source.CONSTANTS if is_constant else Source.VARIABLES, *(v.source for v in inputs)]
    )
    return [
        emitting.with_rows(builder, emitting.describe(result, recorded, placement, source, shape))
        for result, recorded in zip(results, op.outputs, strict=True)
    ]


def _normal(op: tf.Operation, uniform: Callable[..., tf.Tensor]) -> tf.Tensor:
    """Draws what padding does not change. XLA's own way pairs the two halves of the tensor."""
    wanted = op.outputs[0].dtype
    dtype, half_a_step = (wanted, 2.0**-53) if wanted == tf.float64 else (tf.float32, 2.0**-24)
    return tf.cast(tf.math.ndtri(uniform(dtype=dtype) + half_a_step), wanted)


def _seed_index(op: tf.Operation) -> int | None:
    names = [argument.name for argument in op.op_def.input_arg]
    found = [index for index, name in enumerate(names) if name in ("key", "seed")]
    return found[0] if found and "GetKeyCounter" not in op.type else None


def _shape(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[sizes.Size] | None:
    """Returns the shape of a draw whose elements all have one distribution, or have rows."""
    try:
        if "Multinomial" in op.type:
            return [inputs[0].dims[0], *folding.listed(builder, inputs[1])]
        arguments = list(zip(op.op_def.input_arg, inputs, strict=True))
        if arguments[0][0].name == "shape" and all(
            argument.name in ("key", "seed", "counter") or value.rank == 0
            for argument, value in arguments[1:]
        ):
            return folding.listed(builder, inputs[0])
    except NoRule:
        pass
    return None


def _own(
    builder: Builder, op: tf.Operation, inputs: list[Value], shape: list[sizes.Size] | None
) -> tuple[Split, tf.Tensor] | None:
    """Returns how a draw is split, and its first argument for this replica's block."""
    first = inputs[0]
    if "Multinomial" in op.type:
        return (first.split, first.tensor) if first.split and first.split.axis == 0 else None
    if shape is None or (split := builder.split_of(shape) or _likely_rows(builder, shape)) is None:
        return None
    if split != Split(0, split.blocks):  # Padding would shift what the real rows draw.
        split.blocks.refuse_padding()
    own = list(shape)
    own[split.axis] = split.blocks.own_size(shape[split.axis])
    return split, folding.tensor_of(folding.as_entries(own), first.dtype, builder.size_tensor)


def _likely_rows(builder: Builder, shape: list[sizes.Size]) -> Split | None:
    """Guesses, where the batch's size is a number. A wrong guess costs a gather, and no more."""
    axes = [axis for axis, size in enumerate(shape) if builder.may_be_rows(size)]
    if builder.rows.total == 1 or not axes or (axes[0] and shape[axes[0]] != builder.rows.total):
        return None
    return Split(axes[0], builder.rows)
