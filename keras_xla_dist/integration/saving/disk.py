"""Provides operations on a local file system whose results survive a loss of power.

Each change is flushed with `fsync`. Unfinished files have names that start with `PARTIAL`.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial-"


def sync(path: Path) -> None:
    """Flushes a file or a folder to the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # Some file systems cannot sync a folder.
            raise


def rename(source: Path, destination: Path) -> None:
    os.replace(source, destination)
    sync(destination.parent)


def duplicate(source: Path, destination: Path) -> None:
    """Hard-links a file, or copies it where a link is not possible."""
    try:
        os.link(source.resolve(), destination)
    except OSError:
        shutil.copy(source, destination)
    sync(destination)


@contextlib.contextmanager
def replacing(destination: Path) -> Iterator[Path]:
    """Yields a free path beside `destination`, and then renames that path to `destination`."""
    hidden = destination.with_name(PARTIAL + secrets.token_hex(8))
    try:
        yield hidden
        rename(hidden, destination)
    finally:
        hidden.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Locks a folder against other writers, if its file system supports locks."""
    path = folder / f"{PARTIAL}lock"  # NFS cannot lock the folder itself.
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ImportError):
            import fcntl

            while True:
                lock = stack.enter_context(path.open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX)
                with contextlib.suppress(FileNotFoundError):  # The last holder deletes it.
                    if os.path.samestat(os.fstat(lock.fileno()), path.stat()):
                        break
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()
