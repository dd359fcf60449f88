"""Holds the state of the recording in progress, which every hook reads."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.config import StepConfig, WrittenFor
from keras_xla_dist.core.partition.recording import Recording
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import Replicas

_current: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar("trace", default=None)


def current() -> "Recorder | None":
    """Returns the recording that this thread is making, if any."""
    return _current.get()


@contextlib.contextmanager
def eagerly(replicas: Replicas) -> Iterator[None]:
    """Steps out of a recording, to run something eagerly, once for all replicas."""
    with (
        tf.init_scope(),
        contextlib.nullcontext() if tf.distribute.has_strategy() else replicas.scope(),
    ):
        yield


class Recorder(Recording):
    """A recorder is a `Recording` in progress, with the state that only the hooks need."""

    def __init__(self, config: StepConfig, knows_rows: bool, sliced: set[int]) -> None:
        super().__init__(config, tf.compat.v1.get_default_graph(), knows_rows)
        self.replicas = config.replicas
        self.options = config.options
        self.ragged_inputs: set[int] = set()
        self.sliced = sliced  # Handles of variables whose optimizer is to be given slices.
        self.variable_names: dict[int, str] = {}  # By the id of a handle.
        self.summed_gradients: dict[int, Any] = {}
        self.is_differentiating = False
        self.replica_count_was_read = False
        self.is_stale = False  # Whether the step must be recorded again, as after making variables.

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def under_tape(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that marks the operations which `loss_is_scaled` runs per replica."""
        return adding_to(self.scaled_ops) if self.has_scaled_loss else contextlib.nullcontext()

    def going_backward(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that marks the operations made in it as part of the backward pass."""
        return adding_to(self.backward_ops)

    @property
    def has_scaled_loss(self) -> bool:
        return self.config.written_for is WrittenFor.SCALED_LOSS

    @property
    def is_alone(self) -> bool:
        """Whether the strategy answers the step as it would on one device."""
        return self.config.written_for is WrittenFor.ONE_DEVICE or self.replicas.count == 1

    @property
    def loss_is_global(self) -> bool:
        """Whether the loss is the global batch's, so no helper may divide it by the replicas."""
        is_scaled = self.has_scaled_loss and tf_private.tape_is_recording()
        return self.config.is_like_one_device and not is_scaled

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)


@contextlib.contextmanager
def adding_to(operations: set[tf.Operation]) -> Iterator[None]:
    """Adds the operations that are made in this context to `operations`."""
    graph = tf.compat.v1.get_default_graph()
    first = graph.num_operations()
    yield
    operations.update(graph.get_operations()[first:])
