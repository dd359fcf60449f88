"""Shows a line on the terminal that says what a long wait is for, and erases it afterwards.

Code names its phases with `phase`, and a background thread prints the current ones. Nothing is
shown unless stderr is a terminal.
"""

import contextlib
import dataclasses
import functools
import gc
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator

_SECONDS_BETWEEN_UPDATES = 0.2
_ERASE = "\r\x1b[K"


@dataclasses.dataclass(eq=False)
class _Phase:
    text: str
    patience: float
    start: float = dataclasses.field(default_factory=time.monotonic)
    is_shown: bool = False


_phases: list[_Phase] = []  # The innermost last.
_lock = threading.Lock()


@contextlib.contextmanager
def phase(text: str, patience: float = 0.5) -> Iterator[None]:
    """Names what happens inside this context, for the progress line.

    The line appears once the outermost phase has lasted its `patience`, in seconds.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    _start_showing(os.getpid())
    _phases.append(own := _Phase(text, patience))
    try:
        yield
    finally:
        with _lock:
            _phases.remove(own)
            if own.is_shown:
                print(_ERASE, end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def graph_phase(text: str) -> Iterator[None]:
    """Enters a phase that builds a graph, with garbage collection off.

    A graph has many objects, and the collector would only walk them again and again.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with phase(text):
            yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _start_showing(process: int) -> None:
    threading.Thread(target=_show, name="kxd progress", daemon=True).start()


def _show() -> None:
    while True:
        time.sleep(_SECONDS_BETWEEN_UPDATES)
        with _lock:
            if _phases and (seconds := time.monotonic() - _phases[0].start) >= _phases[0].patience:
                _phases[0].is_shown = True
                line = f"[{seconds:.0f} s] {': '.join(one.text for one in _phases)}"
                # Only the last line of one that wraps could be erased.
                width = shutil.get_terminal_size().columns
                # From the line's start, a library's own message writes over it.
                print(_ERASE + line[: width - 1], end="\r", file=sys.stderr, flush=True)
