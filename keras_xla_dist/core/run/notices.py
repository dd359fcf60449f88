"""Gives each warning about a step once, however often the step is traced or run.

Most warnings are given once for a model or a function. Reminders are given once in each of its
loops, such as a call of `fit`.
"""

import warnings

from keras_xla_dist.core.diagnostics import findings
from keras_xla_dist.core.graph.faults import Faults
from keras_xla_dist.core.run import gathers
from keras_xla_dist.core.run.program import Program
from keras_xla_dist.errors import FallbackWarning


class Notices:
    """Tracks the warnings about a model or function or, given `lasting`, one of its loops."""

    def __init__(self, lasting: "Notices | None" = None) -> None:
        self.given: set[object] = lasting.given if lasting else set()
        self._reminded: set[str] = set()
        self.faults = Faults(may_wait=lasting is not None)

    def review(self, program: Program) -> None:
        """Warns of what the recording noted, of repeated work, and of arithmetic outside XLA."""
        for message in program.trace.recording.warnings:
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
