"""What a model's steps have done, for callbacks to read."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from keras_xla_dist.core.program import Program

Norms = Mapping[str, tf.Tensor]
# Takes the kind of step, its program, why it compiles again, and an event for when it is done.
CompileListener = Callable[[str, Program, str | None, threading.Event], None]


class ActivityLog:
    def __init__(self) -> None:
        self.compilations = 0
        self.steps = 0
        self.rows = 0
        self.program: Program | None = None  # Of the last training step.
        self.compile_listeners: list[CompileListener] = []
        self._norms: list[Norms] = []

    @contextlib.contextmanager
    def compiling(self, kind: str, program: Program, change: str | None) -> Iterator[None]:
        done = threading.Event()
        if program.jit_compile:
            self.compilations += 1
            for listener in self.compile_listeners:
                listener(kind, program, change, done)
        try:
            yield
        finally:
            done.set()

    def stepped(self, program: Program | None, rows: int, norms: Sequence[Norms]) -> None:
        """Counts a step of `rows` rows for each entry of `norms`."""
        self.program = program
        self.steps += len(norms)
        self.rows += rows * len(norms)
        self._norms += filter(None, norms)

    def take_norms(self) -> list[Norms]:
        """Returns the norms of the steps made since the last call."""
        norms, self._norms = self._norms, []
        return norms
