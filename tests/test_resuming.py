"""`BackupAndRestore` in one process: a resumed `fit` ends as one that never stopped."""

import json
import os
import shutil
import signal
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.callbacks import BackupAndRestore, LambdaCallback

from keras_xla_dist.integration import auto_steps
from keras_xla_dist.integration.data import batches, epochs
from keras_xla_dist.integration.saving import files
from keras_xla_dist.integration.steps.runner import Runner
from tests import orders, support
from tests.support import assert_close, pair, state_of

X, Y = support.regression_data(32)
MORE_X, MORE_Y = support.regression_data(64)


class Stopped(Exception):
    pass


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[8 * index : 8 * index + 8], Y[8 * index : 8 * index + 8]


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(32, seed=1)


def arrays(**more):
    return {"x": X, "y": Y, "batch_size": 8, **more}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


DATA = {
    "arrays": arrays,
    "tensors": lambda: arrays(x=tf.constant(X)),
    "arrays, in short epochs": lambda: arrays(x=MORE_X, y=MORE_Y, steps_per_epoch=4),
    "PyDataset": lambda: {"x": Batches()},
    "PyDataset with threads": lambda: {"x": Batches(workers=2)},
    "dataset": lambda: {"x": rows().batch(8)},
    "dataset of unknown length": lambda: {"x": rows().filter(lambda x, y: True).batch(8)},
    "endless dataset": lambda: {"x": rows().repeat().batch(8), "steps_per_epoch": 4},
    "generator": lambda: {"x": (b for b in rows().repeat().batch(8)), "steps_per_epoch": 4},
    "distributed": lambda: {
        "x": support.mirrored().experimental_distribute_dataset(rows().batch(8))
    },
}


class Job:
    """Runs `fit` as a new process would, but on one model, so that its step is traced once.

    Every batch must have 8 rows. Whether a shorter one is padded, and so how it rounds, would
    depend on the tests before.
    """

    def __init__(self, optimizer=lambda: keras.optimizers.Adam(0.05), **settings):
        def build():
            return support.sequential(keras.layers.Dense(6), keras.layers.Dropout(0.3))

        self.model, _ = pair(build, optimizer, **settings)
        self.model.train_on_batch(X[:8], Y[:8])
        self._variables = self.model.weights + self.model.optimizer.variables
        self._start = state_of(self.model)

    def run(self, *callbacks, data=arrays, seed=0):
        for variable, value in zip(self._variables, self._start, strict=True):
            variable.assign(value)
        if seed is None:
            tf.random.set_seed(None)
            np.random.set_bit_generator(np.random.MT19937())
        else:
            keras.utils.set_random_seed(seed)
        self.history = self.model.fit(**data(), epochs=3, callbacks=list(callbacks), verbose=0)
        return state_of(self.model)

    @property
    def steps(self):
        return int(self.model.optimizer.iterations.numpy()) - 1

    def after(self, step, action):
        return LambdaCallback(
            on_train_batch_end=lambda batch, logs: self.steps == step and action()
        )

    def crash(self, step, *callbacks, **settings):
        with pytest.raises(Stopped):
            self.run(*callbacks, self.after(step, mock.Mock(side_effect=Stopped)), **settings)

    def resume(self, *callbacks, **settings):
        """Returns the final state, and the number of each step that was made."""
        made = []
        counter = LambdaCallback(on_train_batch_end=lambda batch, logs: made.append(self.steps))
        return self.run(*callbacks, counter, **settings), made


@pytest.fixture(scope="module")
def job():
    return Job()


def terminate(*_, **__):
    # Without the package's handler, the signal would end the tests.
    assert callable(signal.getsignal(signal.SIGTERM))
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.versions
@pytest.mark.filterwarnings("ignore:Your input ran out", "ignore:`shuffle=True`")
@pytest.mark.parametrize(
    ("kind", "step"),
    [
        *((kind, 10) if kind == "arrays" else slow(kind, 10) for kind in DATA),
        # In the first epoch, and between an epoch's last step and its end.
        slow("arrays", 2),
        slow("dataset of unknown length", 8),
    ],
)
def test_shuffled_data_goes_on_from_the_step_of_the_backup(job, tmp_path, kind, step):
    steady = job.run(BackupAndRestore(tmp_path), data=DATA[kind])
    job.crash(step, BackupAndRestore(tmp_path, save_freq=1), data=DATA[kind])
    state, made = job.resume(BackupAndRestore(tmp_path, save_freq=100), data=DATA[kind])
    assert made == list(range(step + 1, 13))
    assert_close(state, steady, 0)
    assert "loss" in job.history.history


@pytest.mark.slow
def test_a_long_way_back_to_the_backup_is_announced(job, tmp_path, monkeypatch):
    monkeypatch.setattr(epochs, "_MANY_BATCHES", 6)
    job.crash(6, BackupAndRestore(tmp_path, save_freq=1), data=DATA["endless dataset"])
    with pytest.warns(UserWarning, match="reads and drops 6 batches"):
        job.run(BackupAndRestore(tmp_path), data=DATA["endless dataset"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["arrays", "PyDataset"])
def test_a_backup_does_not_change_a_seeded_order(job, tmp_path, kind):
    backed_up = job.run(BackupAndRestore(tmp_path), data=DATA[kind])
    assert_close(backed_up, job.run(data=DATA[kind]), 0)


def steady_and_resumed(job, folder, step, **settings):
    """Returns the final states of a run, and of one that resumes from its backup after `step`."""
    keep = job.after(step, lambda: shutil.copytree(folder / "first", folder / "kept"))
    steady = job.run(BackupAndRestore(folder / "first", save_freq=step), keep, **settings)
    resumed, made = job.resume(BackupAndRestore(folder / "kept"), **settings)
    assert made[0] == step + 1
    return steady, resumed


def ordered(kind, folder, **more):
    return lambda: {"x": orders.KINDS[kind](folder), "shuffle": False, **more}


@pytest.mark.parametrize("kind", ["arrays", slow("PyDataset")])
def test_a_shuffle_without_a_seed_is_resumed_too(job, tmp_path, kind):
    assert_close(*steady_and_resumed(job, tmp_path, 6, data=DATA[kind], seed=None), 0)


@pytest.mark.versions
@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        ("files", None),
        ("reshuffling", None),
        slow("reshuffling", 0),
        *(slow(kind, None) for kind in orders.KINDS if kind not in ("files", "reshuffling")),
        *(slow(kind, 0) for kind in ("files", "cached", "repeated", "from a function")),
    ],
)
def test_an_order_that_builds_on_earlier_passes_is_found_again(job, tmp_path, kind, seed):
    data = ordered(kind, tmp_path)
    assert_close(*steady_and_resumed(job, tmp_path, 10, data=data, seed=seed), 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cached", "reshuffling"])
def test_a_first_epoch_without_a_seed_is_found_again(job, tmp_path, kind):
    assert_close(*steady_and_resumed(job, tmp_path, 2, data=ordered(kind, tmp_path), seed=None), 0)


@pytest.mark.slow
def test_validation_data_that_reshuffles_does_not_move_a_resumed_order(job, tmp_path):
    def data():
        return {"x": orders.Reshuffling(), "validation_data": orders.Reshuffling()}

    assert_close(*steady_and_resumed(job, tmp_path, 10, data=data), 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["twice", "reshuffling", "reshuffling with `random`"])
def test_a_backup_keeps_the_seeded_order_of_stock_keras(job, tmp_path, kind):
    data = ordered(kind, tmp_path, shuffle=kind != "twice")
    assert_close(job.run(BackupAndRestore(tmp_path / "b"), data=data), job.run(data=data), 0)


def test_an_order_that_cannot_be_repeated_is_refused_and_the_cure_works(job, tmp_path):
    def data():
        return {"x": orders.Reshuffling(np.random.default_rng().shuffle)}

    job.crash(6, BackupAndRestore(tmp_path, save_freq=1), data=data)
    before, saved = state_of(job.model), {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(RuntimeError, match=r'step 2 of epoch 2.*set "steps_done" to 0'):
        job.run(BackupAndRestore(tmp_path, save_freq=1), data=data)
    assert_close(state_of(job.model), before, 0)
    assert saved == {path: path.read_bytes() for path in tmp_path.iterdir()}
    path = tmp_path / "training_metadata.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "steps_done": 0}))
    assert job.resume(BackupAndRestore(tmp_path), data=data)[1] == list(range(7, 15))


@pytest.mark.slow
def test_arrays_under_another_seed_are_refused(job, tmp_path):
    job.crash(6, BackupAndRestore(tmp_path, save_freq=1))
    with pytest.raises(RuntimeError, match="gives other batches"):
        job.run(BackupAndRestore(tmp_path), seed=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "shows_rows"), [(orders.Y, True), (orders.Y[:8].tolist() * 4, False)]
)
def test_an_unseeded_augmentation_resumes_if_labels_show_the_rows(
    job, tmp_path, labels, shows_rows
):
    def data():
        return {"x": orders.Noisy(np.float32(labels)), "shuffle": False}

    job.crash(5, BackupAndRestore(tmp_path, save_freq=1), data=data)
    if shows_rows:
        assert job.resume(BackupAndRestore(tmp_path), data=data)[1] == list(range(6, 13))
    else:
        with pytest.raises(RuntimeError, match="gives other batches"):
            job.run(BackupAndRestore(tmp_path), data=data)


@pytest.mark.slow
def test_an_order_without_memory_is_found_without_reading_earlier_epochs(job, tmp_path):
    data, count = ordered("twice", tmp_path), mock.Mock(side_effect=batches.make_batch)
    job.crash(10, BackupAndRestore(tmp_path, save_freq=1), data=data)
    with mock.patch.object(batches, "make_batch", count):
        job.run(BackupAndRestore(tmp_path), data=data)
    assert count.call_count == 1 + 1 + 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        lambda: {"strategy": tf.distribute.get_strategy()},
        lambda: {"strategy": tf.distribute.OneDeviceStrategy("CPU:1")},
        lambda: {"strategy": tf.distribute.experimental.CentralStorageStrategy(["CPU:1", "CPU:2"])},
        lambda: {"steps_per_execution": 3},
        lambda: {"steps_per_execution": "auto"},
    ],
    ids=["no strategy", "one device", "central storage", "3 steps a call", "paced"],
)
def test_sigterm_backs_up_under_every_strategy(tmp_path, settings, monkeypatch):
    monkeypatch.setattr(auto_steps, "choose_steps", lambda *seconds: 3)
    job = Job(**settings())
    steady = job.run()
    with pytest.raises(SystemExit, match="143"):
        job.run(BackupAndRestore(tmp_path), job.after(7, terminate))
    state, made = job.resume(BackupAndRestore(tmp_path))
    assert made[0] == 8
    assert_close(state, steady)


@pytest.mark.parametrize("prefix", ["", slow("file://")], ids=["local", "remote"])
def test_sigterm_backs_up_and_a_schedule_is_not_applied_twice(job, tmp_path, prefix):
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    steady, folder = job.run(halve), f"{prefix}{tmp_path}/backup"
    with pytest.raises(SystemExit, match="143"):
        job.run(BackupAndRestore(folder), halve, job.after(6, terminate))
    assert job.steps == 6 and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert_close(job.run(BackupAndRestore(folder), halve), steady, 0)
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_backup_holds_the_rate_that_a_later_callback_sets(job, tmp_path):
    rate = job.model.optimizer.learning_rate
    halve = LambdaCallback(on_epoch_end=lambda epoch, logs: rate.assign(rate / 2))
    steady = job.run(halve)
    job.crash(6, BackupAndRestore(tmp_path), halve)
    assert_close(job.run(BackupAndRestore(tmp_path), halve), steady, 0)


@pytest.mark.slow
def test_a_backup_never_holds_swapped_in_averages(tmp_path):
    def callbacks():
        return keras.callbacks.SwapEMAWeights(swap_on_epoch=True), BackupAndRestore(tmp_path)

    job = Job(optimizer=lambda: keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5))
    steady = job.run(*callbacks())
    job.crash(6, *callbacks())
    assert_close(job.run(*callbacks()), steady)


@pytest.mark.slow
def test_sigterm_during_validation_does_not_lose_the_epochs_end(job, tmp_path):
    def data():
        return arrays(validation_data=(X, Y))

    steady, logs = job.run(data=data), job.history.history
    with pytest.raises(SystemExit):
        job.run(BackupAndRestore(tmp_path), LambdaCallback(on_test_batch_end=terminate), data=data)
    assert_close(job.run(BackupAndRestore(tmp_path), data=data), steady, 0)
    assert_close(job.history.history, logs)


@pytest.mark.parametrize("moment", ["on_epoch_end", "on_train_end"])
def test_the_programs_own_handler_gets_the_signal(job, tmp_path, moment):
    handler = mock.Mock(side_effect=Stopped)
    signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(Stopped):
            job.run(BackupAndRestore(tmp_path), LambdaCallback(**{moment: terminate}))
    finally:
        assert signal.signal(signal.SIGTERM, signal.SIG_DFL) is handler
    handler.assert_called_once()


@pytest.mark.parametrize("renames", [slow(4), slow(5), slow(6), 7])
def test_a_backup_that_is_cut_short_leaves_one_that_resumes(job, tmp_path, renames):
    def replace(*paths):
        if spy.call_count > renames:
            raise OSError("Input/output error")
        stock_replace(*paths)

    steady, stock_replace = job.run(), files.replace
    with mock.patch.object(files, "replace", side_effect=replace) as spy, pytest.raises(OSError):
        job.run(BackupAndRestore(tmp_path))
    state, made = job.resume(BackupAndRestore(tmp_path))
    assert made[0] in (5, 9)
    assert_close(state, steady, 0)


@pytest.mark.parametrize(
    ("step", "metadata"),
    [
        slow(4, {"epoch": 1, "batch": 0}),
        (6, {"epoch": 1, "batch": 1}),
        (5, {"epoch": 1, "batch": 0}),
        slow(1, {"epoch": 0, "batch": 0}),
        slow(5, {"epoch": 1, "batch": 0, "steps_done": 1}),
    ],
    ids=[
        "Keras's, after an epoch",
        "Keras's, within one",
        "Keras's, after its first step",
        "Keras's, after the very first step",
        "version 0.1's, of workers",
    ],
)
def test_a_backup_in_an_older_format_resumes(job, tmp_path, step, metadata):
    job.crash(step, BackupAndRestore(tmp_path, save_freq=1))
    (tmp_path / "training_metadata.json").write_text(json.dumps(metadata))
    state, made = job.resume(BackupAndRestore(tmp_path))
    assert made[0] == step + 1
    assert_close(state, job.run(), 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Your input ran out", "ignore:`shuffle=True`")
@pytest.mark.parametrize("step", [8, 9])
def test_keras_format_finds_its_step_in_data_of_unknown_length(job, tmp_path, step):
    data = DATA["dataset of unknown length"]
    job.crash(step, BackupAndRestore(tmp_path, save_freq=1), data=data)
    (tmp_path / "training_metadata.json").write_text(json.dumps({"epoch": 2, "batch": 0}))
    state, made = job.resume(BackupAndRestore(tmp_path), data=data)
    assert made[0] == step + 1
    assert_close(state, job.run(data=data), 0)


@pytest.mark.slow
def test_stock_keras_resumes_from_a_backup(tmp_path):
    model, stock = pair(optimizer=keras.optimizers.Adam)
    support.train(model, callbacks=[BackupAndRestore(tmp_path, delete_checkpoint=False)])
    resumed = support.train(stock, epochs=3, callbacks=[BackupAndRestore(tmp_path)])
    assert_close(resumed, support.train(model, epochs=1))
    assert_close(state_of(stock), state_of(model))


@pytest.mark.parametrize(
    ("error", "raised"),
    [slow(tf.errors.InternalError, tf.errors.OpError), (tf.errors.OutOfRangeError, RuntimeError)],
)
def test_a_step_that_fails_is_not_backed_up(job, tmp_path, error, raised):
    def run(runner, *arguments):
        logs = stock_run(runner, *arguments)
        if job.steps == 6:
            job.model.weights[0].assign(job.model.weights[0] + 1)
            terminate()
            raise error(None, None, "half done")
        return logs

    steady, stock_run = job.run(), Runner.run
    with mock.patch.object(Runner, "run", run), pytest.raises(raised, match="half done"):
        job.run(BackupAndRestore(tmp_path))
    state, made = job.resume(BackupAndRestore(tmp_path))
    assert made[0] == 5
    assert_close(state, steady, 0)


def test_a_backup_adds_nothing_to_the_history(job, tmp_path):
    note = LambdaCallback(on_train_batch_end=lambda batch, logs: logs.update(note=np.float32(1)))
    job.run(BackupAndRestore(tmp_path), note)
    assert list(job.history.history) == ["loss"]
