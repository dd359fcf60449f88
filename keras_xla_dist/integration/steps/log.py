"""Who watches the steps of one loop."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping

import tensorflow as tf

from keras_xla_dist.core.run.notices import Notices

# Takes the kind of step, why it compiles again, and an event for when it is done.
CompileListener = Callable[[str, str | None, threading.Event], None]


@dataclasses.dataclass(frozen=True)
class Variant:
    """What a loop wants of a step, beyond its result."""

    measures_norms: bool = False
    defers_sums: bool = False  # Accumulated gradients may stay with their replicas.


@dataclasses.dataclass
class StepLog:
    notices: Notices
    compile_listeners: list[CompileListener] = dataclasses.field(default_factory=list)
    # Of the training steps since someone last emptied it. If None, steps do not measure them.
    norms: list[Mapping[str, tf.Tensor]] | None = None
    defers_sums: bool = False

    def compiled(self, kind: str, why: str) -> None:
        """Is for a compilation that shows only once it is over."""
        (done := threading.Event()).set()
        for listener in self.compile_listeners:
            listener(kind, why, done)

    @contextlib.contextmanager
    def compiling(self, kind: str, change: str | None) -> Iterator[None]:
        done = threading.Event()
        for listener in self.compile_listeners:
            listener(kind, change, done)
        try:
            yield
        finally:
            done.set()
