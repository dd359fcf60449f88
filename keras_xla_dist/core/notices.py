"""Warnings that are given once, however often a step is traced or run."""

import warnings

from keras_xla_dist.core import findings, gathers
from keras_xla_dist.core.program import Program
from keras_xla_dist.core.stray_ids import IdWatch
from keras_xla_dist.errors import FallbackWarning

_CALLS_BETWEEN_LOOKS = 64


class Notices:
    """The warnings about a model or a function or, given those, about one of its loops."""

    def __init__(self, lasting: "Notices | None" = None) -> None:
        self.given: set[object] = lasting.given if lasting else set()
        self._reminded: set[str] = set()
        self._unread: set[IdWatch] = set()
        self._calls = 0

    def review(self, program: Program) -> None:
        for message in program.trace.warnings:
            self.warn(message, UserWarning)
        if repeated := gathers.repeated_work(list(program.steps()), program.trace):
            self.warn(repeated, UserWarning, "repeated work")
        # Whoever turned XLA off for the whole step has given its own warning.
        fallbacks = program.fallbacks() if program.jit_compile else []
        keys = {(finding.operation, finding.layer) for finding in fallbacks}
        if not keys <= self.given:
            self.given.update(keys)
            self.warn(
                "Part of this step's arithmetic runs outside XLA. The rest is compiled, and the "
                f"results are unaffected.\n{findings.describe_fallbacks(fallbacks)}",
                FallbackWarning,
            )

    def ran(self, program: Program) -> None:
        """Notes a call of `program`. Looking at its ids takes time, so that is done seldom."""
        if program.ids.outputs:
            self._unread.add(program.ids)
            self._calls += 1
            if self._calls < _CALLS_BETWEEN_LOOKS or self._calls % _CALLS_BETWEEN_LOOKS == 0:
                self.look_at_ids()

    def look_at_ids(self) -> None:
        unread, self._unread = list(self._unread), set()
        for watch in unread:
            for table, message in watch.complaints().items():
                self.warn(message, UserWarning, f"ids of {table}")

    def warn(self, message: str, category: type[Warning], topic: str | None = None) -> None:
        if (topic or message) not in self.given:
            self.given.add(topic or message)
            warnings.warn(message, category, stacklevel=2)

    def remind(self, message: str, category: type[Warning], topic: str) -> None:
        """Warns once in each loop."""
        if topic not in self._reminded:
            self._reminded.add(topic)
            # `warnings.warn` would drop a text that it has shown before.
            warnings.warn_explicit(message, category, __file__, 0, __name__)
