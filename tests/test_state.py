"""Rounding, mixed precision, saving and resuming."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from tests import models, support
from tests.support import assert_close, mirrored, pair, regression_data, state_of, train

X, Y = regression_data()


def test_gelu_is_right_to_rounding_and_erfc_keeps_its_tail():
    def both(x):
        return keras.ops.gelu(x, approximate=False), tf.math.erfc(x)

    x = np.linspace(-9, 9, 4000, dtype="float32").reshape(4, -1)
    with mirrored().scope():
        model = kxd.accelerate(models.Wrapped(keras.layers.Lambda(both)))
    gelu, erfc = model.predict(x, verbose=0)
    exact_erfc = np.vectorize(math.erfc)
    assert_close(gelu, x / 2 * exact_erfc(-x / math.sqrt(2)))
    np.testing.assert_allclose(erfc, exact_erfc(x), rtol=2e-5)


@pytest.mark.parametrize(("policy", "bits"), [("mixed_float16", 11), ("mixed_bfloat16", 8)])
@pytest.mark.parametrize("route", ["dense", "gather"])
def test_mixed_precision_matches_one_device_to_its_rounding(policy, bits, route):
    keras.config.set_dtype_policy(policy)
    model, oracle = pair(support.embedding_model, distribute_options=kxd.Options(sparse=route))
    start = oracle.get_weights()
    with support.dense_gradients():
        for each in (model, oracle):
            train(each, support.token_data())
    for ours, theirs, first in zip(model.get_weights(), oracle.get_weights(), start, strict=True):
        # A few roundings at the policy's precision, relative to the update.
        assert np.abs(ours - theirs).max() < 8 * 2.0**-bits * np.abs(theirs - first).max()
    support.assert_replicas_identical(model)


@pytest.mark.parametrize("options", [{}, {"compression": "float16"}, {"clip": "before_sum"}])
def test_an_overflow_on_one_replica_skips_the_step_on_all(options):
    keras.config.set_dtype_policy("mixed_float16")
    model, _ = pair(
        optimizer=lambda: keras.optimizers.SGD(0.1, clipvalue=1.0),
        distribute_options=kxd.Options(**options),
    )
    y = 0.01 * Y[:8]
    y[-1] = 1e4
    before = model.get_weights()
    history = train(model, (0.01 * X[:8], y), epochs=1, callbacks=[kxd.callbacks.GradientNorms()])
    assert history["skipped_steps"] == [1]
    assert_close(model.get_weights(), before, 0)
    assert model.optimizer.dynamic_scale.numpy() == 2**14
    support.assert_replicas_identical(model)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.slow
def test_float16_compression_neither_overflows_nor_underflows(scale):
    def loss(y, y_pred):
        return scale * keras.losses.mean_squared_error(y, y_pred)

    options = kxd.Options(compression="float16")
    model, oracle = pair(
        optimizer=lambda: keras.optimizers.SGD(0.1 / scale), loss=loss, distribute_options=options
    )
    train(model), train(oracle)
    assert_close(model.get_weights(), oracle.get_weights(), 2.0**-11)
    assert (
        max(
            np.abs(a - b).max()
            for a, b in zip(model.get_weights(), oracle.get_weights(), strict=True)
        )
        > 1e-6
    )


def test_clipping_before_the_sum_clips_each_replicas_share():
    options = kxd.Options(clip="before_sum")
    model, oracle = pair(
        optimizer=lambda: keras.optimizers.SGD(1.0, global_clipnorm=0.1), distribute_options=options
    )
    expected = oracle.get_weights()
    for rows in (slice(0, 4), slice(4, 8)):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((oracle(X[rows]) - Y[rows]) ** 2) / 2
        clipped = tf.clip_by_global_norm(tape.gradient(loss, oracle.weights), 0.1)[0]
        expected = [weight - step for weight, step in zip(expected, clipped, strict=True)]
    model.train_on_batch(X[:8], Y[:8])
    assert_close(model.get_weights(), expected)


def dropout_model():
    return support.sequential(keras.layers.Dense(8), keras.layers.Dropout(0.5))


def adam():
    return keras.optimizers.Adam(0.05, epsilon=0.01)


@pytest.mark.parametrize(
    ("build", "replicas"),
    [(lambda: models.with_step(models.mean_error, body=dropout_model), 2), (dropout_model, 3)],
    ids=["own step", "another number of replicas"],
)
@pytest.mark.slow
def test_resuming_gives_the_weights_of_never_stopping(build, replicas, tmp_path):
    path = tmp_path / "half.weights.h5"
    steady, _ = pair(build, adam)
    train(steady)
    steady.save_weights(path)
    train(steady)
    resumed, _ = pair(build, adam, strategy=mirrored(replicas))
    resumed.load_weights(path)
    train(resumed)
    assert_close(state_of(resumed), state_of(steady))


@pytest.mark.slow
def test_a_rate_that_is_set_after_a_load_outlasts_the_state_that_waits_for_the_step(tmp_path):
    model, oracle = pair(lambda: models.with_step(models.mean_error), adam)
    train(oracle, epochs=1)
    oracle.save_weights(tmp_path / "start.weights.h5")
    model.load_weights(tmp_path / "start.weights.h5")
    for each in (model, oracle):
        train(each, callbacks=[keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)])
    assert_close(state_of(model), state_of(oracle))


@pytest.mark.versions
@pytest.mark.slow
def test_backup_and_restore_resumes_an_unbuilt_model(tmp_path):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    steady, stopped, resumed = (pair(models.Lazy, adam)[0] for _ in range(3))
    train(steady)
    with pytest.raises(KeyboardInterrupt):
        callbacks = (
            keras.callbacks.BackupAndRestore(tmp_path),
            keras.callbacks.LambdaCallback(interrupt),
        )
        train(stopped, callbacks=list(callbacks))
    assert len(train(resumed, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])["loss"]) == 1
    assert_close(state_of(resumed), state_of(steady))


@pytest.mark.versions
def test_a_mixin_model_reloads_with_its_optimizer(tmp_path):
    with mirrored().scope():
        model = models.Mixed()
        model.compile(adam(), "mse", jit_compile="auto", steps_per_execution="auto")
    train(model)
    model.save(tmp_path / "model.keras")
    with mirrored().scope():
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is models.Mixed
    assert_close(train(loaded), train(model))
    assert_close(state_of(loaded), state_of(model))


@pytest.mark.slow
def test_an_accelerated_model_reloads_and_serves_without_this_package(tmp_path):
    model, _ = pair(optimizer=adam)
    train(model)
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "served", verbose=False)
    script = """
import sys
sys.modules["keras_xla_dist"] = None
import keras, numpy as np, tensorflow as tf
model, x = keras.saving.load_model("model.keras"), np.ones((1, 4), "float32")
served = tf.saved_model.load("served")
print(type(model) is keras.Sequential, model.optimizer.iterations.numpy())
print(*model.predict(x, verbose=0)[0], *served.serve(x).numpy()[0])
model.train_on_batch(x, np.ones((1, 2)))
"""
    is_stock, steps, *values = support.run_python("-c", script, cwd=tmp_path).split()
    assert (is_stock, steps) == ("True", "6")
    assert_close(
        np.array(values, "float32"), np.tile(model.predict(np.ones((1, 4)), verbose=0)[0], 2)
    )
