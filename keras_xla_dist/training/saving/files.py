"""Files that are whole or absent, however their writer ends."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from keras_xla_dist.training.keras_private import keras_private

PARTIAL = ".partial-"


@contextlib.contextmanager
def appearing_whole(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yields a local path to write a file or a folder to, and then moves the files to `path`.

    Each replaces the file of its name. Other files in a folder stay.
    """
    path = str(path)
    if is_remote(path):
        (parent, _, name), nearby = path.rstrip("/").rpartition("/"), None
    else:
        target = Path(path).resolve() if os.path.isdir(path) else Path(path).absolute()
        parent, name = str(target.parent), target.name
        # A folder may be a mount point, or the only place that its user can write to.
        nearby = next(folder for folder in (target, *target.parents) if folder.is_dir())
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=nearby) as stage:
        yield os.path.join(stage, name)
        # Sharded weights are several files, and their index must come last.
        written = sorted(Path(stage).rglob("*"), key=lambda file: file.suffix == ".json")
        moves = {file: f"{parent}/{file.relative_to(stage)}" for file in written if file.is_file()}
        _publish(moves, os.path.basename(stage))


def can_be_replaced(path: object) -> bool:
    """Whether `path` names a file or a folder, and not a stream, a device or a model hub."""
    if not isinstance(path, str | os.PathLike) or str(path).startswith("hf://"):
        return False
    return os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)


def is_remote(path: str) -> bool:
    return keras_private.file_utils.is_remote_path(path)


def replace(source: str, destination: str) -> None:
    """Renames a file, so that the change outlasts a loss of power."""
    if is_remote(destination):
        tf.io.gfile.rename(source, destination, overwrite=True)
    else:
        os.replace(source, destination)
        with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
            _sync(os.path.dirname(destination) or ".")


def _publish(moves: dict[Path, str], prefix: str) -> None:
    """Puts every file beside its destination, and renames none until all are there."""
    waiting = {}
    try:
        for file, destination in moves.items():
            if not is_remote(destination):
                destination = os.path.realpath(destination)  # A link keeps pointing to the file.
            folder, _, name = destination.rpartition("/")
            hidden = f"{folder}/{prefix}-{name}"
            waiting[hidden] = destination
            if is_remote(destination):
                tf.io.gfile.makedirs(folder)
                tf.io.gfile.copy(str(file), hidden, overwrite=True)
            else:
                os.makedirs(folder or "/", exist_ok=True)
                shutil.move(file, hidden)
                _sync(hidden)
                with contextlib.suppress(OSError):  # The file is new, or its system has no modes.
                    shutil.copymode(destination, hidden)
        for hidden, destination in waiting.items():
            replace(hidden, destination)
    finally:
        for hidden in filter(keras_private.file_utils.exists, waiting):
            keras_private.file_utils.remove(hidden)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
