"""Derives each step's random state from what Keras saves, so that a resumed run draws the same.

A training step starts by setting the seed generators' counters from the optimizers' step count.
"""

import random
import zlib
from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import LossScaleOptimizer, innermost

# A generator counts its draws, so the steps' counters must lie far apart.
_STEP_STRIDE = 1_000_003


def make_step_generator(name: str = "") -> keras.random.SeedGenerator:
    """Returns the seed generator for draws that name none. Call it in the strategy's scope."""
    seed = tf_private.global_seed()
    if seed is None:
        seed = random.SystemRandom().randrange(2**30)
    # Neither a layer that was given the global seed, nor another step, may repeat these draws.
    return keras.random.SeedGenerator(
        zlib.crc32(f"{seed} {name}".encode()) % 2**30, name="step_seed"
    )


def restart_from_step(
    generators: Sequence[keras.random.SeedGenerator], optimizers: Sequence[keras.Optimizer]
) -> None:
    """Sets the generators' counters from the number of steps that the optimizers have made."""
    step = tf.constant(0, tf.int64)
    for optimizer in optimizers:
        step += tf.cast(keras_private.iterations.of(innermost(optimizer)), tf.int64)
    counter = step * _STEP_STRIDE
    for optimizer in optimizers:
        if isinstance(optimizer, LossScaleOptimizer):
            # A skipped step is not counted, but it halves the scale.
            scale = tf.convert_to_tensor(optimizer.scale_loss(tf.constant(1.0)))
            counter += tf.cast(tf.bitcast(scale, tf.int32), tf.int64)
    for generator in generators:
        state = tf.convert_to_tensor(generator.state)
        generator.state.assign(tf.stack([state[0], tf.cast(counter % tf.int32.max, state.dtype)]))
