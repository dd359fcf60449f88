"""The callbacks that go around the user's, to track `fit` and to stop it at a safe point."""

import contextlib
import math
import os
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras

from keras_xla_dist.training import agreement
from keras_xla_dist.training.backups import Backup, optimizer_scalars
from keras_xla_dist.training.feed import Feed
from keras_xla_dist.training.progress import Progress

if TYPE_CHECKING:
    from keras_xla_dist.training.engine import Engine

_CHIEF_ONLY = (
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.TensorBoard,
)


def arrange(engine: "Engine", callbacks: list[Any], cleanup: contextlib.ExitStack) -> list[Any]:
    """Returns the callbacks that this process runs, in their order."""
    # Callbacks that add to the logs go before those that write them.
    callbacks = sorted(callbacks, key=lambda callback: not getattr(callback, "adds_logs", False))
    if not engine.team.is_chief:
        callbacks = [callback for callback in callbacks if not isinstance(callback, _CHIEF_ONLY)]
    restorers = [c for c in callbacks if isinstance(c, keras.callbacks.BackupAndRestore)]
    has_peers = engine.replicas.worker_count > 1
    if not engine.is_training or not (restorers or has_peers):
        return callbacks

    if has_peers:
        agreement.require_same_backups(engine, len(restorers))
    if restorers:
        engine.build_for_restoring()
    backups = [cleanup.enter_context(Backup(engine, callback).active()) for callback in restorers]
    swaps_weights = any(isinstance(c, keras.callbacks.SwapEMAWeights) for c in callbacks)
    if swaps_weights:  # A backup must hold the weights that train, not their averages.
        callbacks.sort(key=lambda callback: callback not in restorers)
    closing = _Closing(engine, backups, swaps_weights)
    if threading.current_thread() is threading.main_thread():
        cleanup.enter_context(closing.catching_sigterm())
    return [_Opening(engine.progress), *callbacks, closing]


class _Opening(keras.callbacks.Callback):
    """Runs first, so that `Progress` is true when another callback saves."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._progress.begin_epoch(epoch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._progress.logs = dict(logs or {})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # An epoch that was resumed after its last step has no logs of its own.
        for name, value in (self._progress.logs or {}).items():
            logs.setdefault(name, value)
        self._progress.begin_epoch(epoch + 1)


class _Closing(keras.callbacks.Callback):
    """Runs last. Stops all workers after the same step, when a callback or SIGTERM stops one."""

    def __init__(self, engine: "Engine", backups: list[Backup], swaps_weights: bool) -> None:
        super().__init__()
        self._engine = engine
        self._backups = backups
        self._swaps_weights = swaps_weights
        self._is_terminated = False
        self._own_handler: Any = signal.SIG_DFL
        self._restored: list[tuple[keras.Variable, Any]] = []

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
        if self._is_terminated:  # After the last point at which a backup could be written.
            signal.raise_signal(signal.SIGTERM)

    def on_train_begin(self, logs: Any = None) -> None:
        if self._engine.progress.steps_done:
            self._restored = [(v, v.numpy()) for v in optimizer_scalars(self._engine.model)]

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # A resumed epoch begins twice, and a scheduler must not lower the learning rate twice.
        while self._restored:
            variable, value = self._restored.pop()
            variable.assign(value)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        has_next = batch + 1 < (self.params.get("steps") or math.inf)
        self._agree(self._engine.feed if has_next else None, can_back_up=True)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._backups:
            self._agree(None, can_back_up=not self._swaps_weights)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._swaps_weights:
            for backup in self._backups:
                backup.refresh()
        self._agree(None, can_back_up=not self._swaps_weights)

    def _agree(self, feed: Feed | None, can_back_up: bool) -> None:
        engine = self._engine
        has_peers = engine.replicas.worker_count > 1
        flags = [bool(engine.model.stop_training), self._is_terminated and can_back_up]
        if has_peers:
            flags = feed.announce_next(flags) if feed else engine.team.any(flags, "stop")
        stops, is_terminated = flags
        if stops:
            engine.model.stop_training = True
        if not is_terminated:
            return
        for backup in self._backups:
            backup.save()
        if has_peers:
            engine.team.any([False], "backup written")
        was_signalled, self._is_terminated = self._is_terminated, False
        if was_signalled and callable(self._own_handler):
            self._own_handler(signal.SIGTERM, None)
        if has_peers or self._own_handler is signal.SIG_DFL:
            raise SystemExit(128 + signal.SIGTERM)
