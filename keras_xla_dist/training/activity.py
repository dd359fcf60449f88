"""What a model's steps have done, for callbacks to read."""

from collections.abc import Callable, Mapping

import tensorflow as tf

from keras_xla_dist.core.program import Program

# Takes the kind of step, its program, and what made it compile again, if it is not the first time.
CompileListener = Callable[[str, Program, str | None], None]


class ActivityLog:
    def __init__(self) -> None:
        self.compilations = 0
        self.steps = 0
        self.rows = 0
        self.program: Program | None = None  # Of the last training step.
        self.norms: Mapping[str, tf.Tensor] = {}
        self.compile_listeners: list[CompileListener] = []

    def compiling(self, kind: str, program: Program, change: str | None) -> None:
        if program.jit_compile:
            self.compilations += 1
            for listener in self.compile_listeners:
                listener(kind, program, change)

    def stepped(self, program: Program, rows: int, steps: int, norms: Mapping[str, tf.Tensor]) -> None:
        self.program, self.norms = program, norms
        self.rows += rows
        self.steps += steps
