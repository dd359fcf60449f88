"""Replicas whose batches differ in length: every real element counts alike, and nothing else."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests import models, support
from tests.support import assert_close, mirrored, pair, state_of

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
QUIET = {"shuffle": False, "verbose": 0}


def shards(*shapes):
    """No row holds id 0."""
    draw = np.random.default_rng(0).integers
    return [(ids, ids % 3) for ids in (draw(1, 12, shape, "int32") for shape in shapes)]


def dataset_of(parts):
    specs = (tf.TensorSpec((None, None), "int32"),) * 2
    return tf.data.Dataset.from_generator(lambda: parts, output_signature=specs)


def distributed(parts, strategy):
    return strategy.distribute_datasets_from_function(lambda _: dataset_of(parts))


def step_by_hand(oracle, parts):
    """Minimises the mean over all tokens, and returns it."""
    with tf.GradientTape() as tape:
        totals = [LOSS(y, oracle(x, training=True)) * y.size for x, y in parts]
        loss = sum(totals) / sum(y.size for _, y in parts)
    gradients = tape.gradient(loss, oracle.trainable_weights)
    oracle.optimizer.apply(list(map(tf.convert_to_tensor, gradients)), oracle.trainable_weights)
    return loss


class Positions(layers.Layer):
    def build(self, shape):
        self.sliced, self.looked_up = self.add_weight((9, 4)), layers.Embedding(9, 4)
        self.looked_up.build()

    def call(self, x):
        length = ops.shape(x)[1]
        return x + ops.tanh(self.sliced[:length]) + self.looked_up(ops.arange(length))


class Attends(layers.Layer):
    def build(self, shape):
        self.attention = layers.MultiHeadAttention(1, 2)
        self.attention.build(shape, shape)

    def call(self, x):
        return self.attention(x, x, use_causal_mask=True) + ops.mean(x, 1, keepdims=True)


def tagger(*makers):
    def build():
        middle = layers.Embedding(12, 4), *(make() for make in makers)
        return support.sequential(*middle, shape=(None,), dtype="int32", outputs=3)

    return build


MODELS = {
    "tokens alone": tagger(),
    "transformer": tagger(Positions, Attends, layers.LayerNormalization),
    "recurrent": tagger(lambda: layers.Bidirectional(layers.GRU(2, return_sequences=True))),
    "convolution": tagger(lambda: layers.Conv1D(3, 3, padding="same")),
}


@pytest.mark.filterwarnings("error::keras_xla_dist.FallbackWarning", "ignore:Your input ran out")
@pytest.mark.parametrize(
    ("name", "replicas"),
    [
        pytest.param("tokens alone", 2, marks=pytest.mark.versions),
        *(pytest.param(name, 3, marks=pytest.mark.slow) for name in list(MODELS)[1:]),
    ],
)
def test_each_token_counts_alike_and_none_is_added(name, replicas):
    model, oracle = pair(MODELS[name], loss=LOSS, strategy=mirrored(replicas))
    # On three replicas, the second step leaves one idle.
    parts, losses = shards((2, 2), (3, 6), (1, 1), (2, 5), (2, 3))[: replicas + 2], []
    logger = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: losses.append(logs["loss"])
    )
    model.fit(distributed(parts, mirrored(replicas)), callbacks=[logger], **QUIET)
    expected = [step_by_hand(oracle, group) for group in (parts[:replicas], parts[replicas:])]
    assert_close(losses[0], expected[0])
    assert_close(state_of(model), state_of(oracle))
    support.assert_replicas_identical(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_logs_and_predictions_hold_no_padding():
    model, oracle = pair(tagger(), loss=LOSS, metrics=["accuracy"])
    parts = shards((2, 2), (3, 6))
    outputs = [oracle(x).numpy() for x, _ in parts]
    logs = model.evaluate(distributed(parts, mirrored()), verbose=0, return_dict=True)
    expected = oracle.evaluate(dataset_of(parts), steps=2, verbose=0, return_dict=True)
    assert_close(logs["accuracy"], expected["accuracy"])
    predictions = model.predict(distributed(parts, mirrored()), verbose=0)
    assert_close([row.numpy() for row in predictions], [row for part in outputs for row in part])


@pytest.mark.slow
@pytest.mark.parametrize(
    "penalty",
    [
        lambda x: ops.mean(ops.mean(x, 0) ** 2),
        lambda x: ops.mean(x * tf.roll(x, 1, 0)),
        lambda x: ops.mean(x) + ops.cast(ops.shape(x)[1], "float32"),
    ],
    ids=["a mean for each position", "rows that meet", "the length in a log"],
)
def test_a_step_that_needs_equal_lengths_says_so_and_changes_nothing(penalty):
    model, oracle = pair(tagger(lambda: models.AddsLoss(penalty)), loss=LOSS)
    with pytest.raises(ValueError, match=r"differ in length.*Pad all replicas' batches"):
        model.fit(distributed(shards((2, 1), (2, 3)), mirrored()), **QUIET)

    run = tf.function(lambda iterator: mirrored().run(model.train_step, (next(iterator),)))
    with pytest.raises(tf.errors.InvalidArgumentError):
        run(iter(distributed(shards((2, 1), (2, 3)), mirrored())))
    assert_close(model.get_weights(), oracle.get_weights(), 0)
    run(iter(distributed(parts := shards((2, 3), (2, 3)), mirrored())))
    oracle.train_on_batch(*map(np.concatenate, zip(*parts, strict=True)))
    assert_close(model.get_weights(), oracle.get_weights())
