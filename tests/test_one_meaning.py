"""A step means what it means on one device: its shapes, its replica context and its effects."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from tensorflow.python.summary.summary_iterator import summary_iterator

import keras_xla_dist as kxd
from keras_xla_dist.model import engine_of
from tests import matrix, models, support
from tests.models import replica
from tests.support import assert_close, mirrored, pair, state_of, train
from tests.test_shapes import QUIET, Counted, batches, sequence_model

X, Y = support.regression_data()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def rows():
    return tf.data.Dataset.from_tensor_slices((X.reshape(24, 2, 2), Y))


def of_any_length():
    specs = tf.TensorSpec((4, None, 2)), tf.TensorSpec((4, 2))
    return tf.data.Dataset.from_generator(lambda: batches((4, 2), (4, 3)), output_signature=specs)


SEQUENCES = X.reshape(24, 2, 2)
CALLS = {
    "arrays": lambda m: [m.fit(SEQUENCES, Y, size, **QUIET) for size in (8, 8, 6, 8, 4)],
    "a short batch": lambda m: [m.evaluate(SEQUENCES, Y, size, 0) for size in (7, 8)],
    "datasets": lambda m: [m.fit(rows().batch(6, drop), **QUIET) for drop in (True, False)],
    "any length": lambda m: m.fit(of_any_length(), steps_per_epoch=2, **QUIET),
    "single batches": lambda m: [
        m.train_on_batch(*b) for b in batches((4, 2), (4, 3), (3, 3), (5, 5))
    ],
    "predict": lambda m: m.predict(SEQUENCES, 9, 0),
}


@pytest.mark.versions
@pytest.mark.parametrize("calls", [name if name == "arrays" else slow(name) for name in CALLS])
def test_python_runs_when_stock_keras_runs_it_and_sees_the_same_shapes(calls):
    def by_shape(x):
        return x / (x.shape[0] or 1) / (x.shape[1] or 1)

    seen = []
    for model in (both := pair(lambda: sequence_model(Counted(by_shape)), strategy=mirrored(3))):
        model.layers[1].seen.clear()
        CALLS[calls](model)
        seen.append(list(dict.fromkeys(model.layers[1].seen)))
    assert seen[0] == seen[1]
    assert_close(*map(state_of, both))


def test_a_new_batch_size_sees_a_frozen_layer_and_a_changed_attribute():
    both = pair(lambda: support.sequential(layers.Dense(3), Counted()))
    for model in both:
        train(model, epochs=1)
        model.layers[0].trainable, model.layers[1].function = False, tf.tanh
        before = model.layers[0].get_weights()
        train(model, epochs=1, batch_size=6)
        assert_close(model.layers[0].get_weights(), before, 0)
    assert_close(*map(state_of, both))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_a_direct_train_step_sees_the_global_rows_and_a_frozen_layer(wrap):
    model, oracle = pair(matrix.around(lambda: models.AddsLoss(models.two_views)))
    shards = mirrored().experimental_distribute_values_from_function(
        lambda c: [(X[:4], Y[:4]), (X[4:7], Y[4:7])][c.replica_id_in_sync_group]
    )
    for trainable in (True, False):
        model.layers[0].trainable = oracle.layers[0].trainable = trainable
        wrap(lambda batch: mirrored().run(model.train_step, (batch,)))(shards)
        oracle.train_step((tf.constant(X[:7]), tf.constant(Y[:7])))
        assert_close(state_of(model), state_of(oracle))


@pytest.mark.slow
def test_a_step_that_fails_on_unknown_rows_in_any_words_is_shown_them():
    def by_row(x):
        return tf.stack([x[row] for row in range(ops.shape(x)[0])][::-1])

    model, oracle = pair(lambda: support.sequential(layers.Dense(3), Counted(by_row)))
    oracle.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    assert_close(*(train(one, batch_size=10) for one in (model, oracle)))


def test_a_count_that_was_stored_is_ambiguous_and_is_said_to_be_once():
    model, oracle = pair(lambda: models.with_step(lambda *ys: models.mean_error(*ys) / 2))
    with warnings.catch_warnings(record=True, action="always") as caught:
        histories = [[train(one), train(one, batch_size=7)] for one in (model, oracle)]
    (message,) = [str(w.message) for w in caught if "number of replicas" in str(w.message)]
    assert "loss_is_scaled=True" in message
    assert_close(*histories)


@pytest.mark.slow
def test_what_a_step_does_to_the_host_is_done_once(tmp_path):
    writer, counts = tf.summary.create_file_writer(str(tmp_path)), iter(range(100))
    source = iter(tf.data.Dataset.range(100))

    def loss(y, y_pred):
        error = models.mean_error(y, y_pred)
        with writer.as_default():
            tf.summary.write("always", error, step=0)
            with tf.summary.record_if(lambda: replica().replica_id_in_sync_group == 0):
                tf.summary.write("on the first", error, step=0)
        count = tf.numpy_function(lambda: np.float32(next(counts)), [], "float32")
        return 0 * error + tf.reshape(count, ()) + 10 * tf.cast(source.get_next(), "float32")

    model, _ = pair(lambda: models.with_step(loss), strategy=mirrored(3))
    with pytest.warns(kxd.FallbackWarning):
        assert_close(train(model, epochs=1)["loss"], [11.0])
    writer.close()
    (path,) = tmp_path.iterdir()
    tags = [value.tag for event in summary_iterator(str(path)) for value in event.summary.value]
    assert sorted(tags) == ["always"] * 3 + ["on the first"] * 3


@pytest.mark.slow
def test_a_scalar_for_each_replica_needs_the_explicit_option():
    class Tempered(models.Wrapped):
        def call(self, inputs):
            return self.body(inputs[0]) * inputs[1]

    def shards(*factors):
        parts = [((X[4 * i : 4 * i + 4], f), Y[4 * i : 4 * i + 4]) for i, f in enumerate(factors)]
        stacked = tf.nest.map_structure(lambda *leaves: tf.stack(leaves), *parts)
        dataset = tf.data.Dataset.from_tensor_slices(stacked)
        return mirrored().distribute_datasets_from_function(lambda _: dataset)

    model, oracle = pair(Tempered)
    model.fit(shards(2.0, 2.0), steps_per_epoch=1, **QUIET)
    oracle.fit(tf.data.Dataset.from_tensors(((X[:8], 2.0), Y[:8])), **QUIET)
    with pytest.raises(tf.errors.InvalidArgumentError, match="loss_is_scaled=True"):
        model.fit(shards(2.0, 3.0), steps_per_epoch=1, **QUIET)
    assert_close(state_of(model), state_of(oracle))


class Lazy(keras.optimizers.Optimizer):
    """Has momentum only in the rows that a step uses."""

    def build(self, variables):
        super().build(variables)
        self.pasts = [self.add_variable(v.shape, "ones") for v in variables]

    def update_step(self, gradient, variable, learning_rate):
        past = self.pasts[self._get_variable_index(variable)]
        if not isinstance(gradient, tf.IndexedSlices):
            return self.assign_sub(variable, learning_rate * gradient)
        if self.name == "stock":  # It hands over repeated indices.
            indices, places = tf.unique(gradient.indices)
            totals = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(indices))
            gradient = tf.IndexedSlices(totals, indices)
        rows = 0.5 * tf.gather(past.value, gradient.indices) + gradient.values
        self.assign(past, tf.IndexedSlices(rows, gradient.indices))
        self.assign_sub(variable, tf.IndexedSlices(learning_rate * rows, gradient.indices))


@pytest.mark.filterwarnings("ignore::keras_xla_dist.FallbackWarning")
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(lambda: {}, marks=pytest.mark.versions),
        slow(lambda: {"strategy": mirrored(3), "distribute_options": kxd.Options(sparse="dense")}),
        slow(lambda: {"strategy": tf.distribute.get_strategy()}),
        slow(lambda: {"distribute_options": kxd.Options(loss_is_scaled=True)}),
        slow(lambda: {"run_eagerly": True}),
    ],
)
def test_a_lazy_optimizer_stays_lazy(settings):
    names = iter(["ours", "stock"])
    ids = matrix.IDS % 5 + 1 + 5 * (np.arange(17)[:, None] >= 8)  # Row 0 is never used.
    model, oracle = pair(support.embedding_model, lambda: Lazy(0.1, name=next(names)), **settings())
    # The last batch leaves replicas idle, which a loss that is scaled by their number would feel.
    count = 16 if engine_of(model).options.loss_is_scaled else 17
    data = ids[:count], matrix.Y[:count]
    assert_close(train(model, data), train(oracle, data))
    assert_close(state_of(model), state_of(oracle))
    assert (model.optimizer.pasts[0].numpy()[0] == 1).all()
    support.assert_replicas_identical(model)
