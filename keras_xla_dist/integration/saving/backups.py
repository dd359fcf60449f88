"""Makes `BackupAndRestore` safe against a kill, exact within an epoch, and one for a whole job.

The callback's own save and load are replaced for the length of `fit`. The chief (rank 0) writes the
weights, the position in the data, and the state of the metrics and callbacks. On a restart it reads
them and sends them to the other workers.
"""

import contextlib
import dataclasses
import json
import numbers
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration.data.progress import Progress
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import optimizers_of
from keras_xla_dist.integration.saving import callback_files, exact_weights, files
from keras_xla_dist.integration.saving.callback_state import CallbackState, encoded
from keras_xla_dist.integration.saving.models import for_the_chief
from keras_xla_dist.integration.state import metrics
from keras_xla_dist.integration.workers import alignment


@dataclasses.dataclass(frozen=True)
class Restored:
    """Holds a backup's contents other than variables, until Keras's loop is ready for them."""

    metadata: dict[str, Any]
    arrays: list[np.ndarray]  # The arrays in the callbacks' state.


class Backup:
    """Writes and reads the files of one `BackupAndRestore` callback, on the chief alone.

    The files are Keras's own, with a few more keys in the metadata. The weights and the metadata
    change together: once the next metadata exists, the next weights are complete.
    """

    def __init__(
        self,
        engine: Engine,
        callback: keras.callbacks.Callback,
        progress: Progress,
        state: CallbackState,
        callbacks: list[Any],
    ) -> None:
        self._engine = engine
        self._progress = progress
        self._state = state
        self._callbacks = callbacks
        self._callback = callback
        self._disk = keras_private.file_utils
        self._folder = str(callback.backup_dir)
        self._weights = self._disk.join(self._folder, "latest.weights.h5")
        self._metadata = self._disk.join(self._folder, "training_metadata.json")
        self._next_weights = self._disk.join(self._folder, "next.weights.h5")
        self._next_metadata = self._disk.join(self._folder, "next_metadata.json")
        self._saved_at: tuple[int, int] | None = None
        self._saved_scalars: list[bytes] = []
        self._has_been_assigned = False  # Whether a weight was assigned since the last save.
        self._written: dict[str, Any] | None = None  # The metadata on the chief's disk.
        self.restored: Restored | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator["Backup"]:
        """Replaces the callback's save, load and `on_train_end` for a `with` block."""
        progress = self._progress
        progress.is_backed_up = True
        if progress.shuffle_seed is None and tf_private.global_seed() is None:
            progress.shuffle_seed = random.getrandbits(32)
        with (
            keras_private.save_backup.hooked(lambda original: self.save(), self._callback),
            keras_private.load_backup.hooked(self._restore, self._callback),
            hooked(self._callback, "on_train_end", self._end),
        ):
            try:
                yield self
            finally:
                # Otherwise the next `fit` would also start at the restored epoch.
                keras_private.initial_epoch.set(self._engine.model, None)

    def exists(self) -> bool:
        """Returns whether there is a backup for the chief to resume from."""
        self._finish_saving()
        return self._disk.exists(self._weights) and self._disk.exists(self._metadata)

    def save(self) -> None:
        """Writes a backup of the current step. All workers must call it together."""
        engine, progress = self._engine, self._progress
        with for_the_chief(engine):
            metric_state = metrics.state(engine) if progress.steps_done else None
            if engine.team.is_chief:
                self._write(metric_state)
        self._saved_at, self._saved_scalars = (progress.epoch, progress.steps_done), self._scalars()
        self._has_been_assigned = False

    def _write(self, metric_state: Any) -> None:
        states, arrays = self._state.read()
        is_swapped = exact_weights.is_swapped(self._callbacks)
        metadata = self._describe(states, metric_state, is_swapped)
        exact_weights.write(self._engine.model, self._next_weights, arrays, is_swapped)
        _write_json(self._next_metadata, metadata)
        if self._callback.double_checkpoint:
            for latest in filter(self._disk.exists, (self._weights, self._metadata)):
                with files.appearing_whole(f"{latest}.bkp") as path:
                    self._disk.copy(latest, path)
        self._finish_saving()
        self._written = metadata

    def _describe(self, states: Any, metric_state: Any, is_swapped: bool) -> dict[str, Any]:
        progress = self._progress
        logs = {
            name: np.asarray(value)
            for name, value in (progress.logs or {}).items()
            if isinstance(value, numbers.Real | np.ndarray | tf.Tensor)
        }
        extras = {
            "logs": {
                k: v.astype(float).tolist() for k, v in logs.items() if v.dtype.kind in "biuf"
            },
            "metrics": metric_state,
            "callbacks": states,
            "log_lines": {
                name: len(callback_files.log_lines(callback))
                for name, callback in self._state.callbacks.items()
                if isinstance(callback, keras.callbacks.CSVLogger)
            },
            # Within an epoch, only validation swaps in the averages, and it runs again on a resume.
            "swapped": is_swapped and not progress.steps_done,
            **self._stop(),
        }
        return progress.position() | {name: value for name, value in extras.items() if value}

    @property
    def is_from_now(self) -> bool:
        """Returns whether the last backup was saved at the current step."""
        return self._saved_at == (self._progress.epoch, self._progress.steps_done)

    def is_stale(self) -> bool:
        """Returns whether a weight or a learning rate was assigned after this step's backup."""
        return self.is_from_now and (
            self._has_been_assigned or self._scalars() != self._saved_scalars
        )

    def note_assignment(self) -> None:
        self._has_been_assigned = True

    def note_stop(self) -> None:
        """Adds to this step's backup that a later callback or another worker stopped training."""
        if self.is_from_now:
            self._amend(self._stop())

    def note_best(self, checkpoint: keras.callbacks.ModelCheckpoint) -> None:
        """Records a checkpoint's best score after it saves.

        Resuming does not roll back the checkpoint's file, so it must not roll back the score
        either.
        """
        states = (self._written or {}).get("callbacks", {})
        for name, callback in self._state.callbacks.items():
            if callback is checkpoint and checkpoint.save_best_only:
                own = states.get(name, {}) | {"best": encoded(checkpoint.best)}
                self._amend({"callbacks": states | {name: own}})

    def _stop(self) -> dict[str, int]:
        """Returns the metadata that records a stop, if training is stopping.

        The stop applies to a `fit` with the same number of epochs. A `fit` that asks for more
        continues.
        """
        stops = self._engine.model.stop_training
        return {"stopped_of_epochs": self._callback.params["epochs"]} if stops else {}

    def _amend(self, changes: dict[str, Any]) -> None:
        if self._written is not None and self._written != self._written | changes:
            self._written = self._written | changes
            _write_json(self._metadata, self._written)

    def _scalars(self) -> list[bytes]:
        return [variable.numpy().tobytes() for variable in optimizer_scalars(self._engine.model)]

    def _finish_saving(self) -> None:
        if self._disk.exists(self._next_metadata):
            if self._disk.exists(self._next_weights):
                files.replace(self._next_weights, self._weights)
            files.replace(self._next_metadata, self._metadata)

    def _restore(self, load: Callable[[], None]) -> None:
        engine, progress = self._engine, self._progress
        metadata = self._written = self._read(load) if engine.team.is_chief else None
        arrays = exact_weights.read(self._weights) if metadata else []
        if engine.has_peers:
            metadata = engine.team.gather_json(metadata, "backup")[0]
        if metadata is None:
            return
        if engine.has_peers:
            alignment.align(engine)
            arrays = self._shared(arrays)
        progress.go_to(metadata, engine.model)
        if logs := metadata.get("logs"):
            progress.logs = {
                k: tf.constant(v) if isinstance(v, list) else v for k, v in logs.items()
            }
        keras_private.initial_epoch.set(engine.model, progress.epoch)
        self.restored = Restored(metadata, arrays)

    def _shared(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        engine = self._engine
        kinds = engine.team.gather_json([(a.shape, a.dtype.name) for a in arrays], "arrays")[0]
        own = arrays if engine.team.is_chief else (np.zeros(*kind) for kind in kinds)
        return [np.asarray(alignment.chiefs(engine, tf.constant(array))[0]) for array in own]

    def _read(self, load: Callable[[], None]) -> dict[str, Any] | None:
        disk = self._disk
        self._finish_saving()
        self._remove_partial_files()
        if disk.exists(self._metadata) and not disk.exists(self._weights):
            disk.remove(self._metadata)  # Keras would skip epochs that these weights never saw.
        load()
        if not disk.exists(self._metadata):
            return None
        with disk.File(self._metadata) as file:
            return json.loads(file.read())

    def _remove_partial_files(self) -> None:
        """Frees the space that a killed writer took."""
        disk = self._disk
        for name in disk.listdir(self._folder) if disk.exists(self._folder) else []:
            if name.startswith(files.PARTIAL):
                path = disk.join(self._folder, name)
                (disk.rmtree if disk.isdir(path) else disk.remove)(path)

    def _end(self, end: Callable[[Any], None], logs: Any = None) -> None:
        if not self._engine.team.is_chief:
            return
        if self._callback.delete_checkpoint and self._disk.exists(self._weights):
            # Delete the weights first, since weights without their metadata would be trained again
            # from epoch 0.
            self._disk.remove(self._weights)
        elif self._written and self._written.get("stopped_of_epochs"):
            # A kept backup is meant to be continued, for example after a callback's time limit.
            stoppers = (c for c in self._callbacks if isinstance(c, keras.callbacks.EarlyStopping))
            if not any(stopper.stopped_epoch for stopper in stoppers):
                self._amend({"stopped_of_epochs": None})
        end(logs)


def _write_json(path: str, value: Any) -> None:
    with files.appearing_whole(path) as local:
        Path(local).write_text(json.dumps(value))


def optimizer_scalars(model: keras.Model) -> list[keras.Variable]:
    """Returns the variables that callbacks change, such as the learning rate."""
    return [v for optimizer in optimizers_of(model) for v in optimizer.variables if v.ndim == 0]
