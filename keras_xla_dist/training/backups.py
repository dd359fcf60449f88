"""Files that are whole or absent, however their writer ends."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras

from keras_xla_dist.core.hooks import hooked

if TYPE_CHECKING:
    from keras_xla_dist.training.engine import Engine


@contextlib.contextmanager
def appearing_whole(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yields a path to write to. What is written moves to `path` when it is complete."""
    target = Path(path)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
        yield os.path.join(folder, target.name)
        for written in Path(folder).iterdir():  # Sharded weights are several files.
            destination = target.parent / written.name
            if destination.is_dir():
                shutil.rmtree(destination)
            written.replace(destination)


class SharedBackup:
    """Makes a `BackupAndRestore` callback work for a whole job. Only the chief uses the files.

    They are Keras's own, with `steps_done` added to the metadata. The weights and the metadata
    change together: once the next metadata exists, the next weights are complete.
    """

    def __init__(
        self,
        engine: "Engine",
        callback: keras.callbacks.BackupAndRestore,
        position: Callable[[], tuple[int, int]],
    ) -> None:
        if "://" in str(callback.backup_dir):
            raise ValueError(
                "With several workers, `BackupAndRestore` needs a local or mounted folder. "
                f"Received: backup_dir={callback.backup_dir!r}"
            )
        self._engine = engine
        self._callback = callback
        self._position = position
        self._weights = Path(callback._weights_path)
        self._metadata = Path(callback._training_metadata_path)
        self._next_weights = self._weights.with_name("next.weights.h5")
        self._next_metadata = self._metadata.with_name("next_metadata.json")

    @contextlib.contextmanager
    def active(self) -> Iterator["SharedBackup"]:
        def end(original: Any, logs: Any = None) -> None:
            if self._engine.team.is_chief:
                original(logs)

        with (
            hooked(self._callback, "_save_model", lambda original: self.save()),
            hooked(self._callback, "_load_model", self._restore),
            hooked(self._callback, "on_train_end", end),
        ):
            yield self

    def save(self) -> None:
        if not self._engine.team.is_chief:
            return
        epoch, steps_done = self._position()
        self._weights.parent.mkdir(parents=True, exist_ok=True)
        self._engine.model.save_weights(self._next_weights)
        metadata = {"epoch": epoch, "batch": max(steps_done - 1, 0), "steps_done": steps_done}
        with appearing_whole(self._next_metadata) as path:
            Path(path).write_text(json.dumps(metadata))
        self._finish_saving()

    def _finish_saving(self) -> None:
        if self._next_metadata.exists():
            if self._next_weights.exists():
                self._next_weights.replace(self._weights)
            self._next_metadata.replace(self._metadata)

    def _restore(self, load: Callable[[], None]) -> None:
        engine, metadata = self._engine, None
        if engine.team.is_chief:
            self._finish_saving()
            load()
            if self._metadata.exists():
                metadata = json.loads(self._metadata.read_text())
        # The others get the weights before the first step, when the workers are aligned.
        metadata = engine.team.gather_json(metadata, "backup")[0]
        if metadata is not None:
            engine.model._initial_epoch = metadata["epoch"]
            engine.steps_to_skip = metadata.get("steps_done", 0)
            engine.align_workers()
