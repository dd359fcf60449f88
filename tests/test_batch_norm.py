"""Whose rows batch norm normalises, and its moving statistics."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_xla_dist as kxd
from keras_xla_dist.model import engine_of
from tests import families, models, support
from tests.support import assert_close, mirrored, pair, state_of, train

X, Y = support.regression_data(50)


def normalising(**settings):
    norm = layers.BatchNormalization(momentum=0.5, epsilon=0.1, **settings)
    return support.sequential(layers.Dense(5), norm)


def choice(model, rows):
    report = kxd.explain(model, X[:rows], Y[:rows], batch_size=rows, analyze_memory=False)
    assert str(report.batch_norm) in " ".join(str(report).split())
    return report.batch_norm.is_global, report.batch_norm.reason


@pytest.mark.versions
@pytest.mark.parametrize("replicas", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_few_rows_on_a_replica_are_normalised_as_on_one_device(replicas):
    model, oracle = pair(normalising, strategy=mirrored(replicas))
    for one in (model, oracle):
        train(one, (X[:7], Y[:7]), batch_size=replicas)
    assert_close(state_of(model), state_of(oracle))
    assert choice(model, 16 * replicas - 1) == (True, "a replica may have fewer than 16 rows")


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [families.matching_loss, lambda y, p: ops.sum((ops.transpose(p) @ p / 32) ** 2)],
    ids=["contrastive", "covariance"],
)
def test_rows_that_meet_in_the_loss_are_normalised_as_on_one_device(loss):
    model, oracle = pair(lambda: models.with_step(loss, body=normalising))
    assert choice(model, 32) == (True, "rows meet in the loss")
    for one in (model, oracle):
        train(one, (X[:32], Y[:32]), batch_size=32)
    assert_close(state_of(model), state_of(oracle))


@pytest.mark.versions
def test_large_shares_have_their_own_statistics_and_one_devices_moving_ones():
    def build():
        return keras.Sequential([keras.Input((2,)), layers.BatchNormalization(momentum=0.5)])

    model, oracle = pair(build, lambda: keras.optimizers.SGD(0.0))
    x = np.concatenate([X[:17, :2] + 3, X[17:33, :2]])
    normalized = np.concatenate(
        [(s - s.mean(0)) / np.sqrt(s.var(0) + 1e-3) for s in (x[:17], x[17:])]
    )
    assert_close(model.train_on_batch(x, Y[:33]), np.mean((normalized - Y[:33]) ** 2))
    oracle.train_on_batch(x, Y[:33])
    assert_close(state_of(model), state_of(oracle))
    support.assert_replicas_identical(model)
    report = kxd.explain(model, x, Y[:33], batch_size=33, analyze_memory=False)
    assert not report.batch_norm.is_global and len(report.to_dict()["exchanges"]) == 1


@pytest.mark.slow
def test_moving_statistics_count_unmasked_values_of_every_call_however_far_from_zero():
    class Twice(models.Wrapped):
        def __init__(self):
            super().__init__(layers.BatchNormalization(momentum=0.5))
            self.body.build((None, None, 2))

        def call(self, x):
            for shift in (0, 100):
                result = self.body(x + shift, training=True, mask=x[..., 0] > 0)
            return result[:, 0]

    model, oracle = pair(Twice, lambda: keras.optimizers.SGD(0.0), strategy=mirrored(3))
    x = X.reshape(50, 2, 2) + np.arange(50, dtype="float32")[:, None, None] / 25
    for one in (model, oracle):
        one.train_on_batch(x, Y)
    assert_close(state_of(model), state_of(oracle))
    report = kxd.explain(model, x, Y, batch_size=50, analyze_memory=False)
    assert not report.batch_norm.is_global and len(report.to_dict()["exchanges"]) == 1


@pytest.mark.slow
def test_the_option_overrules_and_renorm_is_global():
    for option, is_global in ("replica", False), ("global", True):
        model, _ = pair(normalising, distribute_options=kxd.Options(batch_norm=option))
        assert choice(model, 4 + 40 * is_global) == (
            is_global,
            f'of `Options(batch_norm="{option}")`',
        )
    model, oracle = pair(lambda: normalising(renorm=True))
    assert choice(model, 32) == (True, "a layer has `renorm`")
    for one in (model, oracle):
        one.train_on_batch(X, Y)
    assert_close(state_of(model), state_of(oracle))


def in_groups(sizes_of):
    """Returns a model for one device that normalises groups of rows, as replicas would."""

    class Grouped(layers.BatchNormalization):
        def call(self, x, training=None):
            groups = tf.split(x, sizes_of[x.shape[0]])
            moments = (ops.moments(group, [0]) for group in groups)
            super().call(x, training=training)  # For the moving statistics.
            normal = [
                (g - m) / ops.sqrt(v + 0.1) for g, (m, v) in zip(groups, moments, strict=True)
            ]
            return tf.concat(normal, 0) * self.gamma + self.beta

    model = support.sequential(layers.Dense(5), Grouped(momentum=0.5, epsilon=0.1))
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    return model


@pytest.mark.versions
@pytest.mark.parametrize("distributes", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("extra", [{}, pytest.param({25: [25]}, marks=pytest.mark.slow)], ids=str)
def test_a_short_batch_is_compiled_only_if_it_needs_statistics_across_replicas(distributes, extra):
    groups = {40: [20, 20], 35: [18, 17], 19: [19], 1: [1]} | extra
    model, _ = pair(normalising)
    oracle = in_groups(groups)
    oracle.set_weights(model.get_weights())
    spec = tf.TensorSpec([None, 4]), tf.TensorSpec([None, 2])
    batches = [(X[-rows:], Y[-rows:]) for rows in groups]
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=spec)
    if distributes:
        shards = [[part[: (len(part) + 1) // 2] for part in batch] for batch in batches]
        rests = [[part[(len(part) + 1) // 2 :] for part in batch] for batch in batches]
        halves = [tuple(half) for both in zip(shards, rests, strict=True) for half in both]
        data = mirrored().distribute_datasets_from_function(
            lambda _: tf.data.Dataset.from_generator(lambda: halves, output_signature=spec)
        )
    model.fit(data, steps_per_epoch=len(groups), shuffle=False, verbose=0)
    for batch in batches:
        oracle.train_on_batch(*batch)
    assert_close(state_of(model), state_of(oracle))
    assert engine_of(model).tally.compilations == 1 + len(extra)


@pytest.mark.slow
def test_a_short_batch_of_the_global_statistics_is_not_compiled():
    model, oracle = pair(normalising)
    for one in (model, oracle):
        train(one, (X[:19], Y[:19]), batch_size=8)
    assert_close(state_of(model), state_of(oracle))
    assert engine_of(model).tally.compilations == 1
