"""Connects the steps of one loop to the callbacks that observe them.

The steps report their compilations and gradient norms to a `StepLog`.
"""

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
    """Says what a loop needs from a step besides its result."""

    measures_norms: bool = False
    defers_sums: bool = False  # Accumulated gradients may stay with their replicas.


@dataclasses.dataclass
class StepLog:
    """Collects the warnings, compilations and gradient norms of one loop's steps."""

    notices: Notices
    compile_listeners: list[CompileListener] = dataclasses.field(default_factory=list)
    # The norms of the training steps since the list was last emptied. None turns measuring off.
    norms: list[Mapping[str, tf.Tensor]] | None = None
    defers_sums: bool = False

    def compiled(self, kind: str, why: str) -> None:
        """Tells the listeners about a compilation that was noticed only after it had finished."""
        (done := threading.Event()).set()
        for listener in self.compile_listeners:
            listener(kind, why, done)

    @contextlib.contextmanager
    def compiling(self, kind: str, change: str | None) -> Iterator[None]:
        """Tells the listeners that a compilation runs for the length of a `with` block."""
        done = threading.Event()
        for listener in self.compile_listeners:
            listener(kind, change, done)
        try:
            yield
        finally:
            done.set()
