"""Single steps on a local file system that outlast a loss of power."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial-"


def sync(path: Path) -> None:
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
    """Gives a file a second name, or copies it where that cannot be done."""
    try:
        os.link(source.resolve(), destination)
    except OSError:
        shutil.copy(source, destination)
    sync(destination)


@contextlib.contextmanager
def replacing(destination: Path) -> Iterator[Path]:
    """Yields a free name beside `destination`, and then renames what was made there to it."""
    hidden = destination.with_name(PARTIAL + secrets.token_hex(8))
    try:
        yield hidden
        rename(hidden, destination)
    finally:
        hidden.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Has the writers of a folder take turns, if its file system has locks."""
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
