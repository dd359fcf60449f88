"""Makes temporary folders that do not outlive this process, even if SIGKILL ends it.

HDF5 and Keras need files with names, so `janitor.py` runs beside the process and deletes them.
"""

import atexit
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_xla_dist.integration.keras_private import keras_private

_janitors: list[tuple[int, subprocess.Popen[bytes]]] = []  # Each with the pipe that it reads.
_lock = threading.Lock()


@contextlib.contextmanager
def folder(prefix: str = "kxd-", parent: Path | None = None) -> Iterator[str]:
    """Yields a new folder in `parent`, or else in the system's temporary directory."""
    made = tempfile.TemporaryDirectory(prefix=prefix, dir=parent)
    with _watched(made.name), made as path:
        yield path


@contextlib.contextmanager
def watching_keras() -> Iterator[None]:
    """Has the janitor watch Keras's temporary folders too, as for remote or `.keras` files."""

    def make(function: Any, *args: Any, **kwargs: Any) -> Any:
        made = function(*args, **kwargs)
        watches.enter_context(_watched(getattr(made, "name", made)))
        return made

    def look_up(original: Any, name: str) -> Any:
        makes_folder = name in ("mkdtemp", "TemporaryDirectory")
        return functools.partial(make, original(name)) if makes_folder else original(name)

    with contextlib.ExitStack() as watches, keras_private.temporary_files.hooked(look_up):
        yield


@contextlib.contextmanager
def _watched(path: str) -> Iterator[None]:
    path = os.path.abspath(path)
    _tell_janitor(path, is_used=True)
    try:
        yield
    finally:
        _tell_janitor(path, is_used=False)


def _tell_janitor(path: str, is_used: bool) -> None:
    if not sys.executable or getattr(sys, "frozen", False):  # There is no Python to start.
        return
    with _lock, contextlib.suppress(OSError):  # A save does not need the janitor.
        if not _janitors or _janitors[-1][1].poll() is not None:
            _close_pipes()
            _janitors.append(_start_janitor())
        os.write(_janitors[-1][0], f"{json.dumps([path, is_used])}\n".encode())


def _start_janitor() -> tuple[int, subprocess.Popen[bytes]]:
    reading, writing = os.pipe()
    try:
        return writing, subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("janitor.py")],
            stdin=reading,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # A signal to this process's group must not reach it.
        )
    except OSError:
        os.close(writing)
        raise
    finally:
        os.close(reading)


def _close_pipes() -> None:
    while _janitors:
        os.close(_janitors.pop()[0])


@atexit.register
def _dismiss_janitor() -> None:
    janitors = [janitor for _, janitor in _janitors]
    _close_pipes()
    for janitor in janitors:
        with contextlib.suppress(subprocess.TimeoutExpired):
            janitor.wait(1)


def _start_afresh() -> None:
    """Resets this module after a fork, or the child's pipe would keep the janitor waiting."""
    global _lock
    _lock = threading.Lock()
    _close_pipes()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
