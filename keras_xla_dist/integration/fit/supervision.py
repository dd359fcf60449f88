"""Adds callbacks around the user's, to track `fit` and to stop it at a safe point.

One runs first and updates the position in the data. Another runs last, and stops all workers after
the same step. On SIGTERM it first writes the backup, if there is a `BackupAndRestore`. Only the
chief (rank 0) writes checkpoints and logs.
"""

import contextlib
import functools
import math
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import keras

from keras_xla_dist.core.graph.faults import Faults
from keras_xla_dist.integration.data.progress import Progress
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.fit.worker_sync import WorkerSync
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.saving import resuming
from keras_xla_dist.integration.saving.backups import Backup
from keras_xla_dist.integration.saving.models import for_the_chief
from keras_xla_dist.integration.state import accumulation
from keras_xla_dist.integration.workers import agreement

_CHIEF_ONLY = keras.callbacks.ProgbarLogger, keras.callbacks.TensorBoard


def for_this_worker(engine: Engine, callbacks: list[Any]) -> list[Any]:
    """Returns this worker's callbacks. Only the chief keeps Keras's logging and saving ones."""
    # Callbacks that add to the logs go before those that write them.
    callbacks = sorted(callbacks, key=lambda callback: not getattr(callback, "adds_logs", False))
    if engine.team.is_chief:
        return callbacks
    return [_stand_in(c) for c in callbacks if not isinstance(c, _CHIEF_ONLY)]


def _stand_in(callback: Any) -> Any:
    """Returns a replacement for `callback` that writes no file, for workers other than the chief.

    It is of the same Keras class, so that a backup runs at the same place in the list on every
    worker.
    """
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        same = "monitor", "save_best_only", "save_freq", "save_weights_only"
        settings = {name: getattr(callback, name) for name in same}
        return _Joining(callback.filepath, mode="min", **settings)
    if isinstance(callback, keras.callbacks.CSVLogger):
        return keras.callbacks.CSVLogger(os.devnull)
    return callback


@contextlib.contextmanager
def supervising(
    engine: Engine,
    callbacks: list[Any],
    progress: Progress,
    sync: WorkerSync,
    loop: resuming.FitCall,
) -> Iterator[list[Any]]:
    """Yields the callbacks of a `fit` in their order, with those for backups and workers added."""
    restorers = [c for c in callbacks if isinstance(c, keras.callbacks.BackupAndRestore)]
    if not restorers and not engine.has_peers:
        yield callbacks
        return
    if engine.has_peers:
        agreement.require_same_backups(engine, len(restorers))
    if restorers:
        loop.build_for_restoring()
    backups: list[Backup] = []

    def save_checkpoint(callback: Any, original: Any, *args: Any, **kwargs: Any) -> None:
        with for_the_chief(engine):
            original(*args, **kwargs)
        for backup in backups:
            backup.note_best(callback)

    with contextlib.ExitStack() as stack:
        for callback in callbacks:
            if isinstance(callback, keras.callbacks.ModelCheckpoint):
                hook = functools.partial(save_checkpoint, callback)
                stack.enter_context(keras_private.save_checkpoint.hooked(hook, callback))
        if restorers:
            resumption = resuming.Resumption(engine, callbacks, progress, loop)
            backups, callbacks = resumption.backups, stack.enter_context(resumption.active())
        closing = _Closing(engine, progress, sync, backups)
        if threading.current_thread() is threading.main_thread():
            stack.enter_context(closing.catching_sigterm())
        if accumulation.may_be_read_before_steps(engine, callbacks):
            callbacks = [*callbacks, _Waiting(engine)]
        yield [_Opening(engine, progress), *callbacks, closing]


class FaultCheck(keras.callbacks.Callback):
    """Raises an error that a step has found, such as an index out of range.

    Steps after such a fault change no variable. This callback runs first, so that no other callback
    mistakes them for completed steps.
    """

    def __init__(self, faults: Faults) -> None:
        super().__init__()
        self._faults = faults

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self._faults.look()

    on_test_begin = on_test_end = on_predict_end = on_epoch_end


class _Joining(keras.callbacks.ModelCheckpoint):
    """Joins each checkpoint of the chief, which may need this worker's state, and saves none."""

    @keras_private.save_checkpoint.overriding
    def _save_nothing(self, *args: Any, **kwargs: Any) -> None:
        pass


class _Opening(keras.callbacks.Callback):
    """Runs first, so that `Progress` and the accumulators are up to date when a callback saves."""

    def __init__(self, engine: Engine, progress: Progress) -> None:
        super().__init__()
        self._engine = engine
        self._progress = progress

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._progress.begin_epoch(epoch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._progress.logs = dict(logs or {})

    def on_test_begin(self, logs: Any = None) -> None:
        accumulation.settle(self._engine)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        accumulation.settle(self._engine)
        # An epoch that was resumed after its last step has no logs of its own.
        for name, value in (self._progress.logs or {}).items():
            logs.setdefault(name, value)
        self._progress.begin_epoch(epoch + 1)


class _Waiting(keras.callbacks.Callback):
    """Holds a step back until no worker's callback can need the others' accumulators any more."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._engine.team.any([], "start of a step")


class _Closing(keras.callbacks.Callback):
    """Runs last, and stops all workers after the same step when a callback or SIGTERM stops one."""

    def __init__(
        self, engine: Engine, progress: Progress, sync: WorkerSync, backups: list[Backup]
    ) -> None:
        super().__init__()
        self._engine = engine
        self._progress = progress
        self._sync = sync
        self._backups = backups
        self._is_terminated = False
        self._own_handler: Any = signal.SIG_DFL

    @contextlib.contextmanager
    def catching_sigterm(self) -> Iterator[None]:
        process = os.getpid()

        def handle(number: int, frame: Any) -> None:
            self._is_terminated = True
            if os.getpid() != process:  # A `PyDataset`'s pool ends its forks with this signal.
                os._exit(128 + number)

        self._own_handler = signal.signal(signal.SIGTERM, handle) or signal.SIG_DFL
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, self._own_handler)
        if self._is_terminated:  # The signal came after the last chance to write a backup.
            signal.raise_signal(signal.SIGTERM)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # One worker's callback may just have assigned a variable.
        self._engine.changes.is_due = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._agree(before_a_step=batch + 1 < (self.params.get("steps") or math.inf))

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._backups:
            self._agree(is_training=False)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._agree()

    def _agree(self, is_training: bool = True, before_a_step: bool = False) -> None:
        engine = self._engine
        flags = [bool(engine.model.stop_training), self._is_terminated]
        flags.append(is_training and any(backup.is_stale() for backup in self._backups))
        if engine.has_peers:
            flags = self._sync.any(flags, before_a_step)
        stops, is_terminated, is_stale = flags
        if stops:
            engine.model.stop_training = True
        for backup in self._backups:
            if is_terminated or (is_stale and backup.is_from_now):
                backup.save()
            elif stops:
                backup.note_stop()
        if not is_terminated:
            return
        if engine.has_peers:
            engine.team.any([False], "backup written")
        was_signalled, self._is_terminated = self._is_terminated, False
        if was_signalled and callable(self._own_handler):
            self._own_handler(signal.SIGTERM, None)
        if engine.has_peers or self._own_handler is signal.SIG_DFL:
            raise SystemExit(128 + signal.SIGTERM)
