"""BERT-style pre-training, written as for Horovod or SageMaker and compiled by `kxd.function`.

python -m keras_xla_dist launch -n 2 examples/horovod_pretraining.py

The model is small, and its text is Python's own manual, read as bytes.
"""

import argparse
from pydoc_data.topics import topics

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_xla_dist as kxd
import keras_xla_dist.horovod as hvd

LENGTH, WIDTH, BATCH_SIZE, ACCUMULATION_STEPS = 32, 64, 16, 2
MASK = 256  # The token after the bytes.


def make_model() -> keras.Model:
    tokens, positions = keras.Input((LENGTH,), dtype="int32"), keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(MASK + 1, WIDTH)(tokens) + layers.Embedding(LENGTH, WIDTH)(positions)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, WIDTH // 2)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(x)))
    return keras.Model([tokens, positions], layers.Dense(MASK, dtype="float32")(x))


def batches(text: np.ndarray, generator: np.random.Generator):
    """Yields a step's micro-batches: the bytes, and which of them to hide."""
    shape = ACCUMULATION_STEPS, BATCH_SIZE
    while True:
        starts = generator.integers(0, len(text) - LENGTH, (*shape, 1))
        yield (
            text[starts + np.arange(LENGTH)].astype("int32"),
            generator.random((*shape, LENGTH)) < 0.15,
        )


def main(steps: int) -> None:
    hvd.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")
    keras.config.set_dtype_policy("mixed_float16")
    model = make_model()
    weights = model.trainable_weights
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.AdamW(3e-3), 2.0**10)
    optimizer.build(weights)

    def micro_step(targets, hidden):
        positions = tf.broadcast_to(tf.range(LENGTH), tf.shape(targets))
        with tf.GradientTape() as tape:
            logits = model([tf.where(hidden, MASK, targets), positions], training=True)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)
            counted = tf.cast(hidden, tf.float32)
            loss = tf.reduce_sum(losses * counted) / tf.maximum(tf.reduce_sum(counted), 1.0)
            scaled = optimizer.scale_loss(loss / ACCUMULATION_STEPS)
        # The embeddings' sparse gradients become dense, so that they can be added and packed.
        return loss, [tf.convert_to_tensor(gradient) for gradient in tape.gradient(scaled, weights)]

    @kxd.function
    def step(targets, hidden, first_batch):
        if first_batch:
            hvd.broadcast_variables(model.variables, root_rank=0)
            hvd.broadcast_variables(optimizer.variables, root_rank=0)
        results = [micro_step(targets[i], hidden[i]) for i in range(ACCUMULATION_STEPS)]
        losses, parts = zip(*results, strict=True)
        scale = optimizer.scale_loss(1.0)
        gradients = [tf.add_n(own) / scale for own in zip(*parts, strict=True)]
        # Clipped first, so that they fit float16. An overflow turns them all into NaN.
        gradients, gradient_norm = tf.clip_by_global_norm(gradients, 1.0)
        gradients = [
            hvd.allreduce(
                gradient,
                param_index=index,
                num_params=len(weights),
                compression=hvd.Compression.fp16,
            )
            for index, gradient in enumerate(gradients)
        ]
        # Keras 3 unscales gradients itself, and skips the step if one is not finite.
        optimizer.apply([gradient * scale for gradient in gradients], weights)
        weight_norm = tf.linalg.global_norm([tf.convert_to_tensor(weight) for weight in weights])
        return hvd.oob_allreduce(tf.stack([tf.reduce_mean(losses), gradient_norm, weight_norm]))

    text = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode(), "uint8")
    data = batches(text, np.random.default_rng(hvd.rank()))
    for index in range(steps):
        loss, gradient_norm, weight_norm = step(*next(data), tf.constant(index == 0)).numpy()
        if hvd.rank() == 0 and (index % 10 == 0 or index == steps - 1):
            print(
                f"step {index}: loss {loss:.3f}, gradient norm {gradient_norm:.3f}, "
                f"weight norm {weight_norm:.2f}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=100)
    main(parser.parse_args().steps)
