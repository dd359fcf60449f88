"""Makes `BackupAndRestore` safe against a kill, exact within an epoch, and one for a whole job."""

import contextlib
import json
import numbers
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

from keras_xla_dist.core.hooks import hooked
from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.training.data.progress import Progress
from keras_xla_dist.training.engine import Engine
from keras_xla_dist.training.keras_private import keras_private
from keras_xla_dist.training.meeting import Meeting
from keras_xla_dist.training.parts import optimizers_of
from keras_xla_dist.training.saving import files
from keras_xla_dist.training.saving.models import for_the_chief


class Backup:
    """Writes and reads the files of one `BackupAndRestore` callback, on the chief alone.

    They are Keras's own, with a few more keys in the metadata. The weights and the metadata
    change together: once the next metadata exists, the next weights are complete.
    """

    def __init__(
        self,
        engine: Engine,
        callback: keras.callbacks.Callback,
        progress: Progress,
        meeting: Meeting,
    ) -> None:
        self._engine = engine
        self._progress = progress
        self._meeting = meeting
        self._callback = callback
        self._disk = keras_private.file_utils
        self._folder = str(callback.backup_dir)
        self._weights = keras_private.backup_weights.of(callback)
        self._metadata = keras_private.backup_metadata.of(callback)
        self._next_weights = self._disk.join(self._folder, "next.weights.h5")
        self._next_metadata = self._disk.join(self._folder, "next_metadata.json")
        self._saved: tuple[int, int, list[bytes]] | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator["Backup"]:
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
                # Or the next `fit` starts there too.
                keras_private.initial_epoch.set(self._engine.model, None)

    def save(self) -> None:
        with for_the_chief(self._engine):
            if self._engine.team.is_chief:
                self._write()
        self._saved = self._moment()

    def _write(self) -> None:
        self._engine.model.save_weights(self._next_weights)
        with files.appearing_whole(self._next_metadata) as path:
            Path(path).write_text(json.dumps(self._describe()))
        if self._callback.double_checkpoint:
            for latest in filter(self._disk.exists, (self._weights, self._metadata)):
                with files.appearing_whole(f"{latest}.bkp") as path:
                    self._disk.copy(latest, path)
        self._finish_saving()

    def refresh(self) -> None:
        """Saves again if a later callback has changed the learning rate at this same point."""
        if self._saved and (now := self._moment())[:2] == self._saved[:2] and now != self._saved:
            self.save()

    def _moment(self) -> tuple[int, int, list[bytes]]:
        progress, scalars = self._progress, optimizer_scalars(self._engine.model)
        return progress.epoch, progress.steps_done, [v.numpy().tobytes() for v in scalars]

    def _describe(self) -> dict[str, Any]:
        metadata = self._progress.position()
        if self._progress.logs:
            logs = self._progress.logs.items()
            metadata["logs"] = {k: float(v) for k, v in logs if isinstance(v, numbers.Real)}
        return metadata

    def _finish_saving(self) -> None:
        if self._disk.exists(self._next_metadata):
            if self._disk.exists(self._next_weights):
                files.replace(self._next_weights, self._weights)
            files.replace(self._next_metadata, self._metadata)

    def _restore(self, load: Callable[[], None]) -> None:
        engine, progress = self._engine, self._progress
        metadata = self._read(load) if engine.team.is_chief else None
        if engine.has_peers:
            metadata = engine.team.gather_json(metadata, "backup")[0]
        if metadata is None:
            return
        if engine.has_peers:
            self._meeting.align(again=True)
        progress.go_to(metadata, engine.model)
        progress.logs = metadata.get("logs")
        keras_private.initial_epoch.set(engine.model, progress.epoch)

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
            # First, since weights without their metadata would be trained again from epoch 0.
            self._disk.remove(self._weights)
        end(logs)


def optimizer_scalars(model: keras.Model) -> list[keras.Variable]:
    """Returns the variables that callbacks change, such as the learning rate."""
    return [v for optimizer in optimizers_of(model) for v in optimizer.variables if v.ndim == 0]
