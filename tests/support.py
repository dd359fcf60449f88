"""Strategies, the one-device oracle, and comparisons with it."""

import contextlib
import functools
import itertools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras.src.optimizers.base_optimizer import BaseOptimizer
from tensorflow.python.distribute import collective_all_reduce_strategy

import keras_xla_dist as kxd
from keras_xla_dist.core.variables.sharded import ShardedVariable

ROOT = Path(__file__).parent.parent
TOLERANCE = 1e-5
_collective_keys = itertools.count(100_000, 100_000)


def fresh_collective_keys():
    """Strategies of different sizes in one process must not share their keys."""
    base = next(_collective_keys)
    tf.distribute.MirroredStrategy._collective_key_base = base
    collective_all_reduce_strategy.CollectiveAllReduceStrategy._collective_key_base = base


@functools.cache
def mirrored(count=2):
    fresh_collective_keys()
    kind = os.environ["KXD_TEST_DEVICE"]
    return tf.distribute.MirroredStrategy([f"{kind}:{index + 1}" for index in range(count)])


@contextlib.contextmanager
def dense_gradients():
    """Makes stock Keras the oracle: its optimizers get no slices."""
    stock_apply = BaseOptimizer.apply

    def apply(self, grads, trainable_variables=None):
        grads = [None if g is None else tf.convert_to_tensor(g) for g in grads]
        return stock_apply(self, grads, trainable_variables)

    with mock.patch.object(BaseOptimizer, "apply", apply):
        yield


def optimizer_variables(model):
    optimizers = [value for value in vars(model).values() if isinstance(value, keras.Optimizer)]
    return [v for optimizer in optimizers if optimizer.built for v in optimizer.variables]


def state_of(model):
    return [variable.numpy() for variable in model.weights + optimizer_variables(model)]


def assert_close(actual, expected, tolerance=TOLERANCE):
    tf.nest.assert_same_structure(actual, expected, check_types=False)
    for ours, theirs in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        ours, theirs = np.asarray(ours, "float64"), np.asarray(theirs, "float64")
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, equal_nan=False)


def assert_replicas_identical(model):
    for variable in model.weights + optimizer_variables(model):
        if isinstance(variable.value, ShardedVariable):
            continue
        first, *others = getattr(variable.value, "values", [variable.value])
        for other in others:
            np.testing.assert_array_equal(other.numpy(), first.numpy(), err_msg=variable.path)


def regression_data(rows=24, features=4, outputs=2, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(rows, features)).astype("float32")
    return x, generator.normal(size=(rows, outputs)).astype("float32")


def token_data(rows=24, length=5, vocabulary=12, seed=0):
    """Returns ids that repeat, padded with a different number of zeros in each row."""
    generator = np.random.default_rng(seed)
    ids = generator.integers(1, vocabulary, (rows, length)).astype("int32")
    ids[np.arange(length) >= generator.integers(1, length + 1, (rows, 1))] = 0
    return ids, regression_data(rows, seed=seed)[1]


def sequential(*middle, shape=(4,), dtype="float32", outputs=2):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *middle, keras.layers.Dense(outputs)])


def mlp():
    return sequential(keras.layers.Dense(6, activation="tanh"))


def embedding_model(vocabulary=12, **embedding):
    layers = keras.layers.Embedding(vocabulary, 3, **embedding), keras.layers.Flatten()
    return sequential(*layers, shape=(5,), dtype="int32")


def run_python(*arguments, timeout=600, cwd=ROOT, python=sys.executable, **environment):
    """Runs a new interpreter to its end, and returns what it printed."""
    result = subprocess.run(
        [str(python), *map(str, arguments)],
        env={**os.environ, **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def pair(
    build=mlp,
    optimizer=lambda: keras.optimizers.SGD(0.1),
    loss="mse",
    strategy=None,
    metrics=None,
    **settings,
):
    """Returns an accelerated model on replicas, and its stock twin on one device."""
    with (strategy or mirrored()).scope():
        keras.utils.set_random_seed(0)
        model = kxd.accelerate(build())
        model.compile(optimizer(), loss, metrics=metrics, **settings)
    keras.utils.set_random_seed(0)
    oracle = build()
    oracle.compile(optimizer(), loss, metrics=metrics)
    return model, oracle


def train(model, data=None, **arguments):
    arguments = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0, **arguments}
    return model.fit(*(data or regression_data()), **arguments).history
