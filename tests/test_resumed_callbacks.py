"""After a resume, callbacks and metrics go on as in a `fit` that never stopped."""

import collections
import json
import signal

import keras
import pytest
from keras.callbacks import BackupAndRestore, LambdaCallback

from tests import support, watching
from tests.support import assert_close, pair, state_of, train
from tests.watching import Stopped, stop

X, Y = support.regression_data()  # Three steps an epoch.


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def adam(**settings):
    return lambda: keras.optimizers.Adam(0.05, **settings)


class Job:
    """Runs `fit` as a new process would, but on one model, so that its step is traced once."""

    def __init__(self, build=support.mlp, optimizer=None):
        self.model, _ = pair(build, optimizer or adam(), metrics=["mae"])
        with self.model.distribute_strategy.scope():
            self.model.optimizer.build(self.model.trainable_weights)
        self._start = state_of(self.model)

    def run(self, folder, callbacks, epochs=9, **settings):
        folder.mkdir(exist_ok=True)
        variables = self.model.weights + self.model.optimizer.variables
        for variable, value in zip(variables, self._start, strict=True):
            variable.assign(value)
        self.history = train(self.model, callbacks=callbacks, epochs=epochs, **settings)
        return watching.outcome(self.model, folder)

    def check(self, folder, make, interruption, place=99, error=Stopped, **settings):
        """Compares a run that `interruption` stops, at its place in the list, with a steady one."""
        steady = self.run(folder / "steady", make(folder / "steady"), **settings)
        own, callbacks = folder / "resumed", make(folder / "resumed")
        callbacks.insert(place, interruption)
        with pytest.raises(error):
            self.run(own, callbacks, **settings)
        assert_close(self.run(own, make(own), **settings), steady, 0)


@pytest.fixture(scope="module")
def job():
    return Job()


def with_backup(place, **settings):
    def make(folder):
        callbacks = watching.callbacks(folder)
        callbacks.insert(place, BackupAndRestore(folder / "backup", **settings))
        return callbacks

    return make


def after_epoch(number, action=stop):
    return LambdaCallback(on_epoch_end=lambda epoch, logs: epoch == number and action())


def terminate(*_, **__):
    assert callable(signal.getsignal(signal.SIGTERM))  # Or the signal would end the tests.
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.versions
def test_the_best_file_the_rate_the_log_and_the_last_epoch_are_those_of_a_steady_run(job, tmp_path):
    job.check(tmp_path, with_backup(0, save_freq=5), watching.stop_before(job.model, 13))
    assert job.history["score"] == watching.SCORES[3:6]
    assert_close(job.history["learning_rate"], [0.05, 0.025, 0.025])
    best = watching.arrays_in(tmp_path / "resumed" / "best.weights.h5")
    assert best["optimizer/vars/0"] == 6
    assert_close(job.model.get_weights()[0], best["layers/dense/vars/0"], 0)


@pytest.mark.parametrize(
    ("backup", "epoch", "kill"),
    [
        (0, 5, 6),  # `EarlyStopping` has decided.
        slow(0, 1, 1),
        slow(5, 1, 2),  # The best file is written, and the backup is not.
        slow(2, 3, 4),  # The rate is lowered, and `EarlyStopping` has not counted.
        slow(5, 5, 5),  # The log has a row that the backup lacks.
    ],
)
def test_a_kill_between_two_callbacks_changes_nothing(job, tmp_path, backup, epoch, kill):
    job.check(tmp_path, with_backup(backup), after_epoch(epoch), kill)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["on_train_batch_end", "on_test_batch_end", "on_epoch_end"])
def test_sigterm_backs_up_the_callbacks_too(job, tmp_path, moment):
    step = 11 if moment == "on_train_batch_end" else 12
    signaller = LambdaCallback(
        **{moment: lambda *_, **__: job.model.optimizer.iterations.numpy() == step and terminate()}
    )
    make = with_backup(0, save_freq=100)
    job.check(tmp_path, make, signaller, 0, SystemExit, validation_data=(X[:8], Y[:8]))


@pytest.mark.slow
def test_a_second_try_that_scores_worse_leaves_the_best_file(job, tmp_path):
    def run(scores, *more):
        backup = BackupAndRestore(tmp_path / "backup")
        chosen = [watching.score(scores), watching.checkpoint(tmp_path), *more, backup]
        return job.run(tmp_path, chosen, epochs=3)[1]["best.weights.h5"]["optimizer/vars/0"]

    with pytest.raises(Stopped):
        run([5, 1, 9], after_epoch(1))
    assert run([5, 4, 2]) == 6


@pytest.mark.versions
def test_a_checkpoint_keeps_its_rhythm_and_sees_the_whole_epochs_loss(job, tmp_path):
    def make(folder):
        path = folder / "{epoch}-{batch}-{loss:.6f}.weights.h5"
        saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=4)
        return [BackupAndRestore(folder / "backup", save_freq=7), saver]

    job.check(tmp_path, make, watching.stop_before(job.model, 7), epochs=3)


class Smoothed(keras.callbacks.EarlyStopping):
    """Watches the mean of two epochs, and counts their beginnings."""

    def on_train_begin(self, logs=None):
        super().on_train_begin(logs)
        self.recent, self.begun = collections.deque(maxlen=2), 0

    def on_epoch_begin(self, epoch, logs=None):
        self.begun += 1

    def on_epoch_end(self, epoch, logs=None):
        self.recent.append(logs["score"])
        logs.update(mean=float(sum(self.recent) / len(self.recent)), begun=self.begun)
        super().on_epoch_end(epoch, logs)


@pytest.mark.slow
def test_a_subclass_keeps_what_it_has_counted(job, tmp_path):
    def make(folder):
        backup = BackupAndRestore(folder / "backup", save_freq=1)
        logger = keras.callbacks.CSVLogger(folder / "log.csv", append=True)
        return [backup, watching.score(), Smoothed("mean", patience=2, mode="min"), logger]

    job.check(tmp_path, make, watching.stop_before(job.model, 10))


@pytest.mark.slow
def test_a_stop_within_an_epoch_holds_until_fit_has_ended(job, tmp_path):
    def make(folder):
        def limit(batch, logs):
            job.model.stop_training |= job.model.optimizer.iterations.numpy() == 4

        backup = BackupAndRestore(folder / "backup", save_freq=1, delete_checkpoint=False)
        logger = keras.callbacks.CSVLogger(folder / "log.csv")
        return [logger, backup, LambdaCallback(on_train_batch_end=limit)]

    job.check(tmp_path, make, after_epoch(1), 0, epochs=2)
    job.run(tmp_path / "resumed", make(tmp_path / "resumed"), epochs=2)
    assert job.model.optimizer.iterations.numpy() == 6


@pytest.mark.slow
def test_a_backup_holds_the_weights_that_a_later_callback_assigns(job, tmp_path):
    def make(folder):
        kernel = job.model.weights[0]
        shrink = LambdaCallback(on_train_batch_end=lambda *_, **__: kernel.assign(kernel * 0.5))
        return [BackupAndRestore(folder / "backup", save_freq=1), shrink]

    job.check(tmp_path, make, watching.stop_before(job.model, 2), epochs=1)


@pytest.mark.versions
def test_a_backup_without_the_callbacks_state_keeps_the_best_file_aside(job, tmp_path):
    make, path = with_backup(0), tmp_path / "backup" / "training_metadata.json"
    with pytest.raises(Stopped):
        job.run(tmp_path, [*make(tmp_path), after_epoch(2)])
    path.write_text(json.dumps({"epoch": 3, "batch": 0, "steps_done": 0}))
    with pytest.warns(UserWarning, match="kept as .*before-epoch-4.best.weights.h5"):
        _, saved, _ = job.run(tmp_path, make(tmp_path), epochs=4)
    assert saved["before-epoch-4.best.weights.h5"]["optimizer/vars/0"] == 6
    rows = (tmp_path / "log.csv").read_text().splitlines()
    assert [row.split(",")[0] for row in rows] == ["epoch", "0", "1", "2", "3"]


@pytest.mark.slow
def test_stock_keras_resumes_from_a_backup_with_best_weights(job, tmp_path):
    job.run(tmp_path, with_backup(0, delete_checkpoint=False)(tmp_path), epochs=2)
    _, stock = pair(optimizer=adam())
    assert (
        len(train(stock, epochs=3, callbacks=[BackupAndRestore(tmp_path / "backup")])["loss"]) == 1
    )
    train(job.model, epochs=1)
    assert_close(state_of(stock), state_of(job.model))


@pytest.mark.slow
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_new_model_logs_the_whole_of_a_resumed_epoch(tmp_path, run_eagerly):
    def fit(*more):
        model, _ = pair(metrics=["mae", keras.metrics.R2Score(None)], run_eagerly=run_eagerly)
        backup = BackupAndRestore(tmp_path, save_freq=1)
        return train(model, epochs=1, callbacks=[backup, *(make(model) for make in more)])

    with pytest.raises(Stopped):
        fit(lambda model: watching.stop_before(model, 2))
    assert_close(fit(), train(pair(metrics=["mae", keras.metrics.R2Score(None)])[1], epochs=1))


@pytest.mark.slow
def test_swapped_averages_and_their_callbacks_resume_exactly(tmp_path):
    def make(folder):
        return [keras.callbacks.SwapEMAWeights(swap_on_epoch=True), *with_backup(0)(folder)]

    job = Job(optimizer=adam(use_ema=True, ema_momentum=0.5))
    job.check(tmp_path, make, after_epoch(3))


@pytest.mark.versions
def test_lora_goes_on_from_its_factors_and_not_from_zero(tmp_path):
    job = Job(lambda: support.sequential(keras.layers.Dense(6, lora_rank=2)))
    job.check(tmp_path, lambda own: [BackupAndRestore(own / "backup")], after_epoch(0), epochs=2)
