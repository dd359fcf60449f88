"""Caches the programs of one step, and decides which of its input shapes XLA compiles.

XLA compiles again for each shape, so only a limited number are admitted. Further shapes run without
XLA, unless they keep coming.
"""

import collections
import copy
from collections.abc import Callable, Hashable

from keras_xla_dist.core.run.driver import Driver
from keras_xla_dist.core.run.notices import Notices
from keras_xla_dist.errors import FallbackWarning, NotCompilableError
from keras_xla_dist.options import JitCompile

# Past the limit, a shape is compiled once it has come this often, and in this share of the steps
# that ran without XLA. Shapes that are all rare are never compiled.
_OFTEN, _SHARE = 10, 1 / 32
_MOST_COUNTED = 4096


class ProgramCache:
    """Keeps a step's drivers, and admits to XLA the first shapes and those that keep coming."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.drivers: dict[Hashable, Driver] = {}
        self._admitted: set[Hashable] = set()
        self._refusals: collections.Counter[Hashable] = collections.Counter()
        self._refused = 0

    def driver(self, key: Hashable, rows: int | None, make: Callable[[], Driver]) -> Driver:
        """Returns the driver for `key` that fits a global batch of `rows`, made on first use."""
        driver = self.drivers.get((key, None)) or self.drivers.get((key, rows))
        if driver is None:
            driver = make()
            trace = driver.program.trace
            if not trace.captures_a_graph:
                self.drivers[key, trace.fixed_rows] = driver
        return driver

    def admits(self, shape: Hashable) -> bool:
        """Counts a step of this shape, and returns whether XLA may compile it."""
        is_frequent = self._refusals[shape] >= max(_OFTEN, _SHARE * self._refused)
        if shape in self._admitted or len(self._admitted) < self.limit or is_frequent:
            self._admitted.add(shape)
            return True
        if len(self._refusals) >= _MOST_COUNTED:
            self._refusals.clear()
            self._refused = 0
        self._refusals[shape] += 1
        self._refused += 1
        return False

    def for_a_preview(self) -> "ProgramCache":
        """Returns a copy with the programs that have run. Using the copy changes no later step."""
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        twin.drivers = {key: driver for key, driver in self.drivers.items() if driver.has_run}
        return twin

    def too_many_shapes(self, subject: str) -> str:
        return f"{subject} has had more than {self.limit} shapes, and XLA compiles for each"

    def give_up(self, jit_compile: JitCompile, notices: Notices, subject: str) -> None:
        """Warns that further shapes run without XLA, or raises if XLA was required."""
        problem = f"{self.too_many_shapes(subject)}."
        cure = (
            "Pad the data to one length, since masked padding is skipped, "
            f"or raise `Options(max_shapes={self.limit})`"
        )
        if jit_compile is True:
            raise NotCompilableError(f'{problem} {cure}, or use `jit_compile="auto"`.')
        effect = "Further shapes run without XLA, unless they keep coming."
        notices.remind(f"{problem} {effect} {cure}.", FallbackWarning, "shapes")
