"""A keras-hub task shuffles its arrays and strings. CI runs this with and without `grain`."""

import importlib.util

import keras
import numpy as np
import pytest
import tensorflow as tf

pytest.importorskip("keras_hub")

import pandas as pd

from tests import tasks
from tests.cluster import run_job
from tests.support import assert_close, mirrored
from tests.tasks import FEATURES, NUMBERS, ROWS, TEXTS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:`shuffle=True` was passed")]

FIT = {"batch_size": 8, "epochs": 2, "verbose": 0}
IN_ORDER = list(range(ROWS))
HAS_GRAIN = importlib.util.find_spec("grain") is not None


def assert_shuffled(seen, rows=ROWS):
    epochs = np.reshape(seen, (-1, rows))
    assert (np.sort(epochs) == np.arange(rows)).all()
    assert len({*map(tuple, epochs), tuple(range(rows))}) == len(epochs) + 1 > 2


def assert_trained_in_order(task, seen, weights=None):
    """Compares with stock Keras on one device, which is given the rows in the order seen."""
    keras.utils.set_random_seed(0)
    oracle = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    oracle.compile(keras.optimizers.SGD(0.1), "mse")
    for order in np.reshape(seen, (-1, ROWS)):
        weighed = None if weights is None else weights[order]
        oracle.fit(
            FEATURES[order], NUMBERS[order] / ROWS, 8, 1, 0, None, 0, None, False, None, weighed
        )
    assert_close(task, oracle.get_weights())


def preprocessor(to_features):
    return lambda x, y=None, sample_weight=None: keras.utils.pack_x_y_sample_weight(
        to_features(x), y, sample_weight
    )


STRINGS = [[str(value) for value in row] for row in FEATURES]
KINDS = {
    "arrays": lambda: (FEATURES, NUMBERS, None),
    "lists": lambda: (FEATURES.tolist(), NUMBERS.tolist(), None),
    "pandas": lambda: (pd.DataFrame(FEATURES), pd.Series(NUMBERS, IN_ORDER[::-1]), None),
    "strings": lambda: (STRINGS, NUMBERS, preprocessor(tf.strings.to_number)),
    "a dict of a tuple": lambda: (
        {"parts": (FEATURES[:, 0], tf.constant(FEATURES[:, 1]))},
        NUMBERS,
        preprocessor(lambda x: tf.stack(x["parts"], axis=1)),
    ),
    "ragged": lambda: (
        tf.RaggedTensor.from_tensor(FEATURES, padding=0),
        NUMBERS,
        preprocessor(lambda x: x.to_tensor(shape=[None, 2])),
    ),
    "sparse": lambda: (tf.sparse.from_dense(FEATURES), NUMBERS, preprocessor(tf.sparse.to_dense)),
    "Python alone": lambda: (STRINGS, NUMBERS, preprocessor(lambda x: np.array(x, "float32"))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_epoch_has_a_new_order_and_rows_stay_whole(kind):
    if kind == ("sparse" if HAS_GRAIN else "Python alone"):
        pytest.skip("keras-hub itself cannot take this.")
    x, y, preprocess = KINDS[kind]()
    weights = 1 + NUMBERS / ROWS
    task, seen = tasks.regressor(mirrored(3 if kind == "arrays" else 2), preprocess)
    task.fit(x, y, sample_weight=weights, **FIT)
    assert_shuffled(seen)
    assert_trained_in_order(task.get_weights(), seen, weights)
    assert_close(task.predict(x, batch_size=8, verbose=0), task(FEATURES))


def test_the_arguments_of_fit_keep_their_meaning():
    task, seen = tasks.regressor(mirrored())

    def order(x=FEATURES, y=NUMBERS, **arguments):
        seen.clear()
        with mirrored().scope():
            task.fit(x, y, **FIT | arguments)
        return list(seen)

    assert order(shuffle=False) == IN_ORDER * 2
    by_batch = order(shuffle="batch")
    assert_shuffled(by_batch)
    assert [row // 8 for row in by_batch] == [row // 8 for row in IN_ORDER] * 2
    split = np.reshape(order(validation_split=0.25), (2, ROWS))
    assert_shuffled(split[:, :16], 16)
    assert (split[:, 16:] == IN_ORDER[16:]).all()
    assert_shuffled(order(epochs=6, steps_per_epoch=1))
    assert order(initial_epoch=1) == order()[ROWS:]
    assert_shuffled(order(class_weight=dict.fromkeys(IN_ORDER, 0.5)))
    dataset = tf.data.Dataset.from_tensor_slices((FEATURES, NUMBERS)).batch(8)
    assert order(dataset, None, batch_size=None, shuffle=False) == IN_ORDER * 2
    with pytest.raises(ValueError, match="must have a batch dimension"):
        order("one string", None)
    with pytest.raises(ValueError, match=r"same batch dimension|not compatible"):
        order(y=NUMBERS[1:])
    tf.random.set_seed(None)
    assert order() != order()


@pytest.mark.parametrize("seed", [0, None])
def test_a_resumed_run_has_the_rows_that_were_left(tmp_path, seed):
    python = KINDS["Python alone"]() if HAS_GRAIN and seed is None else KINDS["strings"]()
    x, y, preprocess = python
    seen = []
    for stop in (4, 3, None):
        task, own = tasks.regressor(mirrored(), preprocess)
        tf.random.set_seed(seed)
        callbacks = [keras.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=1)]
        try:
            task.fit(
                x, y, callbacks=[*callbacks, tasks.stop_after(stop or 99)], **FIT | {"epochs": 3}
            )
        except tasks.Stopped:
            assert stop
        seen += own
    assert_shuffled(seen)
    assert len(seen) == 3 * ROWS
    assert_trained_in_order(task.get_weights(), seen)


@pytest.fixture(scope="module")
def masked_on_one_device(tmp_path_factory):
    """Without a backup or other workers, nothing makes keras-hub's masks repeatable."""
    model = tasks.masked_lm(tf.distribute.get_strategy())
    backup = keras.callbacks.BackupAndRestore(tmp_path_factory.mktemp("one") / "backup")
    model.fit(TEXTS, callbacks=[backup], **FIT)
    return model.get_weights()


@pytest.mark.xdist_group("tasks' rows")
def test_a_random_preprocessor_draws_alike_after_a_restart(tmp_path, masked_on_one_device):
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=1)
    model = tasks.masked_lm(mirrored())
    with pytest.raises(tasks.Stopped):
        model.fit(TEXTS, callbacks=[backup, tasks.stop_after(4)], **FIT)
    model = tasks.masked_lm(mirrored())
    model.fit(TEXTS, callbacks=[keras.callbacks.BackupAndRestore(tmp_path / "backup")], **FIT)
    assert_close(model.get_weights(), masked_on_one_device)


@pytest.mark.xdist_group("tasks' rows")
def test_workers_shuffle_as_one_device_does(tmp_path, masked_on_one_device):
    task, seen = tasks.regressor(tf.distribute.get_strategy())
    task.fit(FEATURES, NUMBERS, **FIT)
    workers = run_job(tmp_path, "task_rows")
    for results in workers:
        assert results["seeded"][0] == seen
        assert_trained_in_order(results["seeded"][1], seen)
        assert_close(results["masked"], masked_on_one_device)
        assert_shuffled(results["unseeded"])
        assert results["unseeded"] == workers[0]["unseeded"]
        assert all(
            outcome.startswith("WorkerError: The workers' data") for outcome in results["refused"]
        )
