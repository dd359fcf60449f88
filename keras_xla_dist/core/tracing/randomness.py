"""Makes every replica draw its own random numbers, from seeds that XLA respects."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.tracing.lineage import Kind
from keras_xla_dist.core.tracing.session import Session

_raw = tf.raw_ops
_REPLICA_STRIDE = 1_000_003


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


def replacement(session: Session, op: tf.Operation) -> Callable[[], tf.Tensor] | None:
    """Returns what draws in place of a stateful random operation."""
    if op.type not in STATELESS_TWINS or (
        op.outputs[0].shape.rank == 0 and op.type == "RandomShuffle"
    ):
        return None

    def draw() -> tf.Tensor:
        seed = session.setting.draw_seed() + op.get_attr("seed2") % 2**31
        seed = tf.cast(seed % tf.int32.max, tf.int32)
        drawn = STATELESS_TWINS[op.type](seed, op.outputs[0].dtype, *op.inputs)
        drawn.set_shape(op.outputs[0].shape)
        return drawn

    return draw


def with_replica_seed(session: Session, op_type: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Mixes the replica's id into the key or seed of a stateless random operation."""
    name = "key" if "key" in arguments else "seed"
    if name not in arguments or "GetKeyCounter" in op_type or session.setting.redundant:
        return arguments
    key = tf.convert_to_tensor(arguments[name])
    inputs = [value for value in tf.nest.flatten(arguments) if tf.is_symbolic_tensor(value)]
    if session.lineage.kind(key) == Kind.CONSTANT and not any(map(session.lineage.varies, inputs)):
        return arguments  # A fixed seed for a fixed shape is a constant, not a draw.
    salt = tf.cast(session.layout.replica_id * _REPLICA_STRIDE, key.dtype)
    return {**arguments, name: tf.bitwise.bitwise_xor(key, salt)}
