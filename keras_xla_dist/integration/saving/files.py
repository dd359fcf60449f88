"""Replaces files and folders so that they are all old or all new, even if the writer is killed.

A save first goes to a temporary folder. One file is then renamed into place, and several are
changed together by `switching.py`. Where that is impossible, as on remote storage, they are renamed
in turn, in such a way that a mix of old and new fails to load.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import tensorflow as tf

from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.saving import disk, scratch, switching
from keras_xla_dist.integration.saving.disk import PARTIAL

# Loaders start from one of these files, and fail without it. The outermost kinds come first.
_ENTRIES = "/config.json", "/saved_model.pb", ".weights.json", ".xml", ".onnx"
_COMPARED_BYTES = 2**24

Changes = dict[str, Path | None]  # The new file for each destination, or None to delete it.


@contextlib.contextmanager
def appearing_whole(path: str | os.PathLike[str], obsolete: Collection[str] = ()) -> Iterator[str]:
    """Yields a local path to write a file or a folder to, and then moves the files to `path`.

    They replace the files of their names together. Other files in a folder stay, except for those
    named in `obsolete` and the shards of an index that is replaced.
    """
    path = str(path)
    if is_remote(path):
        (parent, _, name), nearby = path.rstrip("/").rpartition("/"), None
    else:
        target = Path(path).resolve() if os.path.isdir(path) else Path(path).absolute()
        parent, name = str(target.parent), target.name
        # A folder may be a mount point, or the only place that its user can write to.
        nearby = next(folder for folder in (target, *target.parents) if folder.is_dir())
    with scratch.folder(PARTIAL, nearby) as stage:
        staged = Path(stage, name)
        yield str(staged)
        made = {f"{parent}/{e.relative_to(stage)}": e for e in sorted(Path(stage).rglob("*"))}
        if not made:
            return
        _make_folder(parent)
        if nearby and staged.is_dir() and _move_if_new(staged, target):
            return
        changes: Changes = {f"{parent}/{name}/{file}": None for file in obsolete}
        for destination, entry in made.items():
            if entry.is_dir():
                _make_folder(destination)
            else:
                changes[destination] = entry
        if nearby:
            _publish(changes, (target if staged.is_dir() else target.parent).resolve())
        else:
            _publish_in_turn(_with_stale_shards(changes), os.path.basename(stage))


def can_be_replaced(path: object) -> bool:
    """Returns whether `path` names a file or folder, and not a stream, device or model hub."""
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
        disk.rename(Path(source), Path(destination))


def _make_folder(path: str) -> None:
    if is_remote(path):
        tf.io.gfile.makedirs(path)
    else:
        os.makedirs(os.path.realpath(path), exist_ok=True)


def _move_if_new(staged: Path, folder: Path) -> bool:
    """Renames `staged` to `folder` if that does not exist yet, and returns whether it did.

    A model server that watches for new folders then never sees one that is half filled.
    """
    if os.path.lexists(folder):
        return False
    for entry in (*staged.rglob("*"), staged):
        disk.sync(entry)
    try:
        disk.rename(staged, folder)
    except OSError:  # Another worker was first.
        return False
    return True


def _with_stale_shards(changes: Changes) -> Changes:
    """Adds deletions for the shards of replaced indexes, and drops those of missing files."""
    stale: Changes = {}
    for index in (path for path in changes if path.endswith(".weights.json")):
        unreadable = OSError, tf.errors.OpError, ValueError, KeyError, TypeError
        with contextlib.suppress(*unreadable), tf.io.gfile.GFile(index) as file:
            shards = tf.nest.flatten(json.load(file)["weight_map"])
            # An index that was copied from another name shares that one's shards.
            own = os.path.basename(index).removesuffix(".weights.json") + "_"
            names = (name for name in map(os.path.basename, shards) if name.startswith(own))
            stale |= {f"{index.rpartition('/')[0]}/{name}": None for name in names}
    return {
        path: file for path, file in (stale | changes).items() if file or tf.io.gfile.exists(path)
    }


def _publish(changes: Changes, folder: Path) -> None:
    with disk.locked(folder) if len(changes) > 1 else contextlib.nullcontext():
        real: dict[Path, Path | None] = {}
        for name, file in _with_stale_shards(changes).items():
            # A link keeps pointing to its file.
            path = switching.behind_links(Path(name)) if file else _itself(Path(name))
            real[path] = file
            if file:
                path.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(OSError):  # The file is new, or its system has no modes.
                    shutil.copymode(path, file)
        if len(real) == 1 or not switching.switch(folder, real):
            prefix = PARTIAL + os.urandom(4).hex()
            _publish_in_turn({str(path): file for path, file in real.items()}, prefix)


def _itself(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _publish_in_turn(changes: Changes, prefix: str) -> None:
    """Renames one file at a time, where the files cannot change together.

    If several changes matter, the entry file that loaders start from is removed first and put back
    last. So a mix of old and new files fails to load.
    """
    entry = next((path for end in _ENTRIES for path in changes if path.endswith(end)), None)
    is_at_risk = len(changes) > 1 and sum(_matters(*change) for change in changes.items()) > 1
    hidden = {
        path: f"{path.rpartition('/')[0]}/{prefix}-{path.rpartition('/')[2]}"
        for path, file in changes.items()
        if file
    }
    try:
        for path, file in changes.items():
            if file and is_remote(path):
                tf.io.gfile.copy(str(file), hidden[path], overwrite=True)
            elif file:
                disk.duplicate(file, Path(hidden[path]))
        if not is_at_risk:
            _rename_all(changes, hidden, entry)
    except BaseException:
        for path in hidden.values():
            _remove(path)
        raise
    if is_at_risk:
        try:
            if entry:
                _remove(entry)
            _rename_all(changes, hidden, entry)
        except BaseException as error:
            error.add_note(
                f"The new files are whole. Save again, or take `{prefix}-` off their names, "
                f"that of {entry} last."
            )
            raise


def _rename_all(changes: Changes, hidden: dict[str, str], entry: str | None) -> None:
    for path in sorted(changes, key=lambda path: (path == entry, path in hidden)):
        if path in hidden:
            replace(hidden[path], path)
        else:
            _remove(path)


def _matters(path: str, file: Path | None) -> bool:
    """Returns whether a change can alter what is loaded. The metadata, with its date, cannot."""
    if file is None or (size := file.stat().st_size) > _COMPARED_BYTES:
        return True
    with contextlib.suppress(tf.errors.OpError), tf.io.gfile.GFile(path, "rb") as old:
        return file.name != "metadata.json" and old.read(size + 1) != file.read_bytes()
    return True


def _remove(path: str) -> None:
    with contextlib.suppress(tf.errors.NotFoundError):  # Another worker may have been first.
        tf.io.gfile.remove(path)
