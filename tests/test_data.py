"""Data at its edges: batches without rows, changing lengths, and class weights for shards."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.integration.data import batches
from keras_xla_dist.integration.data.reconciler import BatchReconciler, Origin
from tests import orders, support
from tests.support import assert_close, mirrored, pair, state_of

X, Y = support.regression_data()
LABELS = np.arange(24) % 2
QUIET = {"shuffle": False, "verbose": 0}
WEIGHTED = {"class_weight": {0: 0.2, 1: 3.0}, "epochs": 2, **QUIET}

pytestmark = pytest.mark.filterwarnings("ignore:Your input ran out")


def classifier():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])


def stream(*ends):
    return ((X[start:end], Y[start:end]) for start, end in zip((0, *ends), ends, strict=False))


@pytest.mark.filterwarnings("error::keras_xla_dist.FallbackWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"steps_per_execution": 2}, marks=pytest.mark.slow),
        pytest.param({"run_eagerly": True}, marks=pytest.mark.slow),
    ],
)
def test_a_batch_without_rows_changes_nothing(settings):
    model, oracle = pair(optimizer=lambda: "adam", metrics=["mae"], **settings)
    with_gaps, whole = (0, 8, 8, 16, 16), (8, 16)
    # Stock Keras counts the step that finds the data at its end.
    expected = oracle.fit(stream(*whole), steps_per_epoch=2, **QUIET).history
    assert_close(model.fit(stream(*with_gaps), **QUIET).history, expected)
    assert_close(state_of(model), state_of(oracle))
    for method in ("evaluate", "predict"):
        ours = getattr(model, method)(stream(*with_gaps), verbose=0)
        assert_close(ours, getattr(oracle, method)(stream(*whole), verbose=0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lengths", "backs_up", "workers", "steps"),
    [((3, 3, 2, 4, 1), True, 1, 2), ((4, 4, 3, 2, 1), True, 2, 1), ((2, 4, 1, 3, 4), False, 1, 1)],
)
def test_a_py_dataset_may_change_its_length(tmp_path, lengths, backs_up, workers, steps):
    model, oracle = pair(steps_per_execution=steps)
    oracle.steps_per_execution = steps
    backup = [keras.callbacks.BackupAndRestore(tmp_path)] * backs_up
    ours = orders.fit_resizing(model, lengths, workers, callbacks=backup)
    assert_close(ours, orders.fit_resizing(oracle, lengths, workers))
    # Stock Keras's optimizer also counts a step that finds the data at its end.
    assert_close(model.get_weights(), oracle.get_weights())


@pytest.mark.slow
def test_class_weights_apply_to_a_distributed_dataset():
    model, oracle = pair(loss="sparse_categorical_crossentropy", build=classifier)
    rows = tf.data.Dataset.from_tensor_slices((X[:17], LABELS[:17]))
    distributed = mirrored().experimental_distribute_dataset(rows.batch(8))
    ours = model.fit(distributed, **WEIGHTED).history
    assert_close(ours, oracle.fit(rows.batch(8), **WEIGHTED).history)
    assert_close(state_of(model), state_of(oracle))


def test_the_chiefs_batch_arrives_whole_whatever_its_tensors_are():
    def batch(rows):
        ragged = tf.ragged.constant([list(range(row + 1)) for row in range(rows)])
        images = np.zeros((rows, 200, 200), "float32")
        images[-1] = rows
        texts = tf.constant(["a" * row for row in range(rows)])
        data = {"ragged": ragged, "sparse": ragged.to_sparse(), "text": texts, "image": images}
        return batches.make_batch((data, None), engine.replicas)

    def values(batch):
        return [np.asarray(tensor).tolist() for tensor in batches.flat_tensors(batch.parts)]

    engine = mock.Mock(replicas=Replicas.of(mirrored()))
    chiefs, own = batch(3), batch(2)
    engine.team.is_chief = False
    engine.team.gather_tensors.return_value = [batches.flat_tensors(chiefs.parts)]
    reconciler = BatchReconciler(engine, iter([]), Origin())
    received = reconciler._chiefs(own)
    assert values(received) == values(chiefs) and received.rows == chiefs.rows
    assert reconciler.codes(received) == reconciler.codes(chiefs) != reconciler.codes(own)


def test_class_weights_beside_sample_weights_are_refused():
    model, _ = pair(loss="sparse_categorical_crossentropy", build=classifier)
    before = model.get_weights()
    rows = tf.data.Dataset.from_tensor_slices((X, LABELS, np.ones(24))).batch(8)
    with pytest.raises(ValueError, match=r"`class_weight` and `sample_weight`"):
        model.fit(mirrored().experimental_distribute_dataset(rows), class_weight={0: 2.0}, **QUIET)
    assert_close(model.get_weights(), before, 0)
