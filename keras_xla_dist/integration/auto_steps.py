"""Chooses the number of steps in each call for `steps_per_execution="auto"`.

It times the first steps and the gaps between them, where callbacks and Keras's loop run. It then
groups enough steps into one call to make those gaps a small share of the time.
"""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator

_SAMPLES = 9
_ACCEPTED_OVERHEAD = 0.02
_MOST_STEPS = 64
_LONGEST_CALL = 0.25  # Seconds, so that callbacks and Ctrl-C stay prompt.


class AutoSteps:
    """Times a few single steps, then sets `steps_per_call` to hide the gaps between calls."""

    def __init__(self) -> None:
        self.steps_per_call = 1
        self._inside: list[float] = []
        self._between: list[float] = []
        self._last_end: float | None = None

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if len(self._between) == _SAMPLES:
            return
        end = time.perf_counter()
        if self._last_end is not None:
            self._between.append(start - self._last_end)
            self._inside.append(end - start)
        self._last_end = end
        if len(self._between) == _SAMPLES:
            self.steps_per_call = choose_steps(
                statistics.median(self._inside), statistics.median(self._between)
            )


def choose_steps(step_seconds: float, overhead_seconds: float) -> int:
    """Returns how many steps a call needs to hide its overhead, within limits on its length."""
    wanted = math.ceil(overhead_seconds / (_ACCEPTED_OVERHEAD * step_seconds))
    return max(1, min(wanted, _MOST_STEPS, int(_LONGEST_CALL / step_seconds)))
