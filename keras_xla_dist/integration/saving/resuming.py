"""Makes the callbacks, the metrics and Keras's loop continue from where a backup left them.

`backups.py` reads the files and restores the variables. The callback here applies the rest of the
backup when training begins.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import keras
import tensorflow as tf

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.integration.data.progress import Progress
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.saving import callback_files, exact_weights
from keras_xla_dist.integration.saving.backups import Backup, Restored, optimizer_scalars
from keras_xla_dist.integration.saving.callback_state import KINDS, CallbackState


class FitCall(Protocol):
    """Declares what resuming needs from the running call of `fit`."""

    def build_for_restoring(self) -> None: ...

    def continue_metrics(self, state: Any) -> None: ...

    def skip_remaining_steps(self) -> None: ...


class Resumption(keras.callbacks.Callback):
    """Restores the user's callbacks, after they reset themselves in `on_train_begin`."""

    def __init__(
        self, engine: Engine, callbacks: list[Any], progress: Progress, loop: FitCall
    ) -> None:
        super().__init__()
        self._engine = engine
        self._callbacks = callbacks
        self._progress = progress
        self._loop = loop
        self._state = state = CallbackState(callbacks)
        self._restorers = [c for c in callbacks if isinstance(c, keras.callbacks.BackupAndRestore)]
        self.backups = [Backup(engine, c, progress, state, callbacks) for c in self._restorers]
        self._within_epoch: tuple[Restored, list[tuple[keras.Variable, Any]]] | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[list[Any]]:
        """Yields the callbacks in their order, with this one last."""
        with contextlib.ExitStack() as stack:
            for backup in self.backups:
                stack.enter_context(backup.active())
            stack.enter_context(hooked(keras.Variable, "assign", self._assign))
            if self._engine.team.is_chief and any(backup.exists() for backup in self.backups):
                for callback in self._callbacks:
                    if isinstance(callback, keras.callbacks.CSVLogger):
                        stack.enter_context(callback_files.appending(callback))
            yield [*self._with_backups_late(stack), self]

    def _with_backups_late(self, stack: contextlib.ExitStack) -> list[Any]:
        """Returns the callbacks with each backup moved after those whose state it saves.

        A backup counts a step or an epoch as done, so those callbacks must have seen its end.
        """
        callbacks = list(self._callbacks)
        kinds = *KINDS, keras.callbacks.SwapEMAWeights
        ends = (index + 1 for index, c in enumerate(callbacks) if isinstance(c, kinds))
        end = max(ends, default=0)
        early = [c for c in callbacks[:end] if c in self._restorers]
        for restorer in early:  # It still restores at its original position.
            begin = keras.callbacks.LambdaCallback(on_train_begin=restorer.on_train_begin)
            callbacks[callbacks.index(restorer)] = begin
            stack.enter_context(hooked(restorer, "on_train_begin", lambda *_, **__: None))
        return [*callbacks[:end], *early, *callbacks[end:]]

    def _assign(self, original: Any, variable: keras.Variable, value: Any) -> Any:
        is_metric = variable.synchronization == "on_read"
        if not is_metric and tf.executing_eagerly():
            for backup in self.backups:
                backup.note_assignment()
        return original(variable, value)

    def on_train_begin(self, logs: Any = None) -> None:
        self._state.begin()
        restored = next((b.restored for b in reversed(self.backups) if b.restored), None)
        if restored is None:
            return
        for backup in self.backups:
            backup.restored = None  # Otherwise old best weights would stay in memory.
        metadata, model = restored.metadata, self._engine.model
        if self._engine.team.is_chief:
            self._mend_files(metadata)
        self._state.restore(metadata.get("callbacks", {}), restored.arrays)
        if metadata.get("swapped"):
            exact_weights.swap_again(model, self._callbacks)
        if self._progress.steps_done:
            self._within_epoch = restored, [(v, v.numpy()) for v in optimizer_scalars(model)]
            self._loop.continue_metrics(metadata.get("metrics"))
        if metadata.get("stopped_of_epochs") == self.params["epochs"]:
            model.stop_training = True
            if self._progress.steps_done:  # The epoch's validation and its end are yet to come.
                self._loop.skip_remaining_steps()
            else:
                keras_private.initial_epoch.set(model, self.params["epochs"])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # A resumed epoch begins twice, and a scheduler must not lower the learning rate twice.
        if self._within_epoch:
            (restored, scalars), self._within_epoch = self._within_epoch, None
            self._state.restore(restored.metadata.get("callbacks", {}), restored.arrays)
            for variable, value in scalars:
                variable.assign(value)

    def _mend_files(self, metadata: dict[str, Any]) -> None:
        epoch = self._progress.epoch
        for name, callback in self._state.callbacks.items():
            if (count := metadata.get("log_lines", {}).get(name)) is not None:
                callback_files.drop_later_rows(callback, count, epoch)
            is_known = name in metadata.get("callbacks", {})
            if isinstance(callback, keras.callbacks.ModelCheckpoint) and not is_known:
                callback_files.keep_best_file(callback, epoch)
