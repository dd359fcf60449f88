"""What a short batch and a new length cost, and that neither changes a result."""

import warnings
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from keras_xla_dist.core import pipeline
from keras_xla_dist.core.run.cache import ProgramCache
from keras_xla_dist.model import engine_of
from tests import support
from tests.support import assert_close, mirrored, pair, state_of

X, Y = support.regression_data(24)
QUIET = {"shuffle": False, "verbose": 0}


class Counted(keras.layers.Layer):
    """Applies a function, and notes the shape of each input that Python sees."""

    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function, self.seen = function, []

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        self.seen.append(str(x.shape))
        return self.function(x)


def compilations(model):
    return engine_of(model).tally.compilations


def batches(*shapes):
    """Returns sequences with the given rows and lengths."""
    draw = np.random.default_rng(0).normal
    return [(draw(size=(*shape, 2)).astype("float32"), Y[: shape[0]]) for shape in shapes]


def sequence_model(layer):
    middle = keras.layers.Dense(3), layer, keras.layers.GlobalAveragePooling1D()
    return support.sequential(*middle, shape=(None, 2))


def train_both(model, oracle, steps):
    for batch in steps:
        assert_close(model.train_on_batch(*batch), oracle.train_on_batch(*batch))
    assert_close(state_of(model), state_of(oracle))


@pytest.mark.versions
def test_a_short_batch_is_neither_traced_nor_compiled():
    def build():  # A row of zeros would give NaN.
        return support.sequential(Counted(lambda x: tf.math.log(x * x)), keras.layers.Dense(3))

    model, oracle = pair(build, strategy=mirrored(3), metrics=["mae"])
    for rows in (11, 10, 7):  # The last leaves two replicas idle.
        data = X[:rows], Y[:rows]
        ours, theirs = (
            [m.fit(*data, 6, **QUIET).history, m.evaluate(*data, 6, 0)] for m in (model, oracle)
        )
        assert_close(ours, theirs)
        assert (len(model.layers[0].seen), compilations(model)) == (2, 2)
    for rows in (11, 10, 7):  # Keras shows `predict` the first size, and then none.
        assert_close(*(m.predict(X[:rows], 6, 0) for m in (model, oracle)))
        assert (len(model.layers[0].seen), compilations(model)) == (4, 4)
    assert_close(state_of(model), state_of(oracle))


@pytest.mark.slow
def test_short_shards_of_a_distributed_dataset_are_padded():
    model, oracle = pair()
    dataset = tf.data.Dataset.from_tensor_slices((X[:17], Y[:17])).batch(8)
    history = model.fit(mirrored().experimental_distribute_dataset(dataset), **QUIET).history
    assert_close(
        [history, state_of(model)], [oracle.fit(dataset, **QUIET).history, state_of(oracle)]
    )
    assert compilations(model) == 1


@pytest.mark.slow
def test_rows_that_meet_get_a_shape_of_their_own():
    model, oracle = pair(lambda: sequence_model(Counted(tf.cumsum)))
    train_both(model, oracle, batches((8, 3), (6, 3), (3, 3)))
    assert compilations(model) == 3


@pytest.mark.slow
def test_a_small_batch_that_keeps_coming_is_no_longer_padded():
    model, oracle = pair()
    train_both(model, oracle, [(X[:20], Y[:20]), (X, Y)] + [(X[:2], Y[:2])] * 16)
    assert compilations(model) == 2
    train_both(model, oracle, [(X[:2], Y[:2])])
    assert compilations(model) == 3


@pytest.mark.slow
@pytest.mark.parametrize("draw", ["normal", "uniform", "truncated_normal"])
def test_padding_does_not_change_what_rows_draw(draw):
    """A resumed run may meet its short batch first, and then does not pad it."""

    def predictions(*sizes):
        def noisy(x):
            return x + getattr(tf.random, f"stateless_{draw}")(tf.shape(x), seed)

        with mirrored().scope():
            seed = tf.Variable([1, 2], dtype="int64")
            model = kxd.accelerate(keras.Sequential([keras.Input((4,)), Counted(noisy)]))
        return [model.predict_on_batch(X[:size]) for size in sizes][-1]

    assert_close(predictions(12, 10, 4), predictions(4), 0)


def test_python_runs_no_more_for_a_third_length_and_short_batches_do_not_count():
    options = kxd.Options(max_shapes=4)
    model, oracle = pair(lambda: sequence_model(Counted()), distribute_options=options)
    with warnings.catch_warnings(action="error", category=kxd.FallbackWarning):
        train_both(
            model, oracle, batches(*((n, length) for length in (2, 3, 4, 5) for n in (4, 3)))
        )
    assert model.layers[1].seen[-2:] == ["(None, 2, 3)", "(None, None, 3)"]
    assert compilations(model) == 5


@pytest.mark.slow
def test_a_step_that_needs_its_length_is_recorded_for_each():
    model, oracle = pair(lambda: sequence_model(Counted(lambda x: x / float(x.shape[1]))))
    steps = batches((4, 2), (4, 3), (4, 4))
    for batch in steps:
        model.train_on_batch(*batch)
        oracle.make_train_function(force=True)
        oracle.train_on_batch(*batch)
    assert_close(state_of(model), state_of(oracle))
    assert compilations(model) == 3


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("has_strategy", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_short_batch_on_one_replica_is_not_compiled(has_strategy):
    def build():
        middle = keras.layers.Embedding(12, 3, mask_zero=True), keras.layers.BatchNormalization()
        pooling = keras.layers.GlobalAveragePooling1D()
        return support.sequential(*middle, pooling, shape=(5,), dtype="int32")

    strategy = mirrored(1) if has_strategy else tf.distribute.get_strategy()
    model, oracle = pair(build, strategy=strategy, metrics=["mae"])
    data = support.token_data(19)
    with support.dense_gradients():
        histories = [support.train(one, data, validation_data=data) for one in (model, oracle)]
    assert_close(*histories)
    assert_close(state_of(model), state_of(oracle))
    assert compilations(model) == 2  # The train step and the test step.


def test_an_unbuilt_model_is_built_by_its_forward_pass_and_then_recorded_once():
    class Counting(keras.optimizers.SGD):
        applied = 0

        def apply(self, *args):
            Counting.applied += 1
            return super().apply(*args)

    with mirrored().scope():
        model = kxd.accelerate(keras.Sequential([keras.layers.Dense(2)]))
        model.compile(Counting(), "mse")
    with mock.patch.object(pipeline, "partition", wraps=pipeline.partition) as partition:
        model.fit(X[:19], Y[:19], batch_size=8, **QUIET)
    assert (Counting.applied, partition.call_count) == (1, 1)


def test_a_length_that_keeps_coming_ends_up_compiled():
    options = kxd.Options(max_shapes=1)
    model, oracle = pair(lambda: sequence_model(Counted()), distribute_options=options)
    with pytest.warns(kxd.FallbackWarning, match="unless they keep coming"):
        train_both(model, oracle, batches((4, 2), (4, 5), *[(4, 3)] * 11))
    assert compilations(model) == 2 and engine_of(model).tally.program.jit_compile


def test_shapes_that_are_all_rare_are_not_compiled():
    limit, shapes = ProgramCache(2), np.random.default_rng(0).integers(0, 500, 20_000)
    assert {shape for shape in shapes if limit.admits(shape)} == set(shapes[:2])
