"""Replicas whose kernels add in different orders still end with identical weights."""

import functools

import keras
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_xla_dist as kxd
from keras_xla_dist.core.passes import agreeing
from tests import dry_run, support
from tests.support import assert_close, mirrored, pair, train
from tests.test_cut_properties import seeded

SGD = functools.partial(keras.optimizers.SGD, 0.1)
OPTIMIZERS = {
    "global norm": lambda: SGD(global_clipnorm=0.01),
    "scaled loss": lambda: keras.optimizers.LossScaleOptimizer(SGD(clipnorm=0.01), 64.0),
    "accumulation": lambda: SGD(global_clipnorm=0.01, gradient_accumulation_steps=2),
    "Lamb": lambda: keras.optimizers.Lamb(0.01, epsilon=0.1),
    "Adafactor": lambda: keras.optimizers.Adafactor(0.01),
    "Muon": lambda: keras.optimizers.Muon(0.01, ns_steps=2, epsilon=0.1),
}
# What an update may do to a gradient.
STEPS = {
    "normalise": lambda g: g / (1 + tf.norm(g)),
    "centre rows": lambda g: g - tf.reduce_mean(g, 1, keepdims=True),
    "whiten": lambda g: g - 0.1 * g @ tf.transpose(g) @ g,
    "squash": tf.tanh,
    "compare": lambda g: tf.where(tf.reduce_sum(g * g) > 1e3, -g, g),
    "branch": lambda g: tf.cond(tf.reduce_sum(g * g) < 1e3, lambda: g * tf.norm(g), lambda: g),
    "loop": lambda g: tf.while_loop(
        lambda i, _: i < 2, lambda i, g: (i + 1, g / (1 + tf.norm(g))), (0, g)
    )[1],
}


def trained(optimizer, cure):
    with dry_run.gpus(), dry_run.other_kernels(cure):
        model, oracle = pair(optimizer=optimizer, strategy=mirrored(3), jit_compile=False)
        train(model, epochs=1)
    return model, oracle


def assert_same_everywhere(optimizer):
    model, oracle = trained(optimizer, agreeing._agree)
    train(oracle, epochs=1)
    support.assert_replicas_identical(model)
    assert_close(model.get_weights(), oracle.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_update_that_reduces_leaves_identical_weights(name):
    assert_same_everywhere(OPTIMIZERS[name])


@pytest.mark.slow
def test_without_the_pass_they_drift_apart():
    model, _ = trained(OPTIMIZERS["global norm"], None)
    with pytest.raises(AssertionError):
        support.assert_replicas_identical(model)


@pytest.mark.parametrize(("clip", "rounds"), [(None, 1), (0.01, 2)])
def test_it_costs_one_small_exchange_and_only_with_a_norm(clip, rounds):
    with dry_run.gpus(), dry_run.other_kernels(agreeing._agree):
        model, _ = pair(optimizer=lambda: SGD(global_clipnorm=clip), strategy=mirrored(3))
        report = kxd.explain(model, *support.regression_data(), analyze_memory=False)
    exchanges = report.to_dict()["exchanges"]
    assert len(exchanges) == rounds and all(one["bytes"] < 64 for one in exchanges[1:])


@seeded(4)
@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=3))
def test_any_update_keeps_its_result_and_its_copies_equal(names):
    class Own(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            for name in names if gradient.shape.rank == 2 else ():
                gradient = STEPS[name](gradient)
            super().update_step(gradient, variable, learning_rate)

    assert_same_everywhere(lambda: Own(0.1))
