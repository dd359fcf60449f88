"""The state of one recording, which every hook reads."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.config import Route, StepConfig, WrittenFor
from keras_xla_dist.core.graph import markers
from keras_xla_dist.core.partition.builder import Recording, Rule
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import Replicas

_Span = tuple[Any, int, int]  # A graph, and a range of its operations.
_current: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar("trace", default=None)


def current() -> "Recorder | None":
    """Returns the recording that this thread is making, if any."""
    return _current.get()


@contextlib.contextmanager
def eagerly(replicas: Replicas) -> Iterator[None]:
    """Leaves a recording, to do something once and for all replicas."""
    with (
        tf.init_scope(),
        contextlib.nullcontext() if tf.distribute.has_strategy() else replicas.scope(),
    ):
        yield


class Recorder:
    """A recording under way."""

    def __init__(self, config: StepConfig, knows_rows: bool, sliced: set[int]) -> None:
        self.config = config
        self.replicas = config.replicas
        self.options = config.options
        self.graph = tf.compat.v1.get_default_graph()
        self.knows_rows = knows_rows  # The step sees the global batch's size as a number.
        self.ragged_inputs: set[int] = set()
        self.routes: dict[str, Route] = {}
        self.sliced = sliced  # Handles of variables whose optimizer is to be given slices.
        self.variable_names: dict[int, str] = {}  # By the id of a handle.
        self.private_variables: set[int] = set()  # Handles of state that each replica owns.
        self.averaged_variables: dict[int, None] = {}  # Those of accumulators with deferred sums.
        self.seeds: set[int] = set()  # Those of random state.
        self.steps_per_update = 1
        self.norms: list[str] = []  # The layers that could normalise each replica's own rows.
        self.layer_scopes: dict[str, str] = {}
        self.summed_gradients: dict[int, Any] = {}
        self.is_differentiating = False
        self.replica_count_was_read = False
        self.is_stale = False  # It has learned what would change it, and must be made again.
        self.warnings: list[str] = []
        self._notes: list[Rule] = []
        self._scaled_spans: list[_Span] = []
        self._backward_spans: list[_Span] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def note(self, tensors: Sequence[Any], rule: Rule) -> list[tf.Tensor]:
        """Returns `tensors`, and has the partitioner apply `rule` to them."""
        if not tensors:
            return []
        self._notes.append(rule)
        return markers.mark_note(list(map(tf.convert_to_tensor, tensors)), len(self._notes) - 1)

    def under_tape(self) -> contextlib.AbstractContextManager[None]:
        """Marks the operations that `loss_is_scaled` leaves to each replica."""
        return _noting(self._scaled_spans) if self.has_scaled_loss else contextlib.nullcontext()

    def going_backward(self) -> contextlib.AbstractContextManager[None]:
        return _noting(self._backward_spans)

    @property
    def has_scaled_loss(self) -> bool:
        return self.config.written_for is WrittenFor.SCALED_LOSS

    @property
    def is_alone(self) -> bool:
        """Whether the strategy answers the step as it would on one device."""
        return self.config.written_for is WrittenFor.ONE_DEVICE or self.replicas.count == 1

    @property
    def loss_is_global(self) -> bool:
        """Whether a helper that would now divide a loss by the number of replicas must not."""
        is_scaled = self.has_scaled_loss and tf_private.tape_is_recording()
        return self.config.is_like_one_device and not is_scaled

    def recording(self) -> Recording:
        return Recording(
            self.graph,
            self._notes,
            _within(self._scaled_spans),
            _within(self._backward_spans),
            frozenset(self.private_variables),
            frozenset(self.averaged_variables),
            frozenset(self.seeds),
        )

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)


@contextlib.contextmanager
def _noting(spans: list[_Span]) -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()
    first = graph.num_operations()
    yield
    spans.append((graph, first, graph.num_operations()))


def _within(spans: list[_Span]) -> frozenset[tf.Operation]:
    return frozenset(
        op for graph, first, last in spans for op in graph.get_operations()[first:last]
    )
