"""The state of one recording, which every hook reads."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core import markers
from keras_xla_dist.core.partitioning.site import Recording, Rule
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.setting import Meaning, Route, Setting
from keras_xla_dist.core.tf_private import tf_private

_current: contextvars.ContextVar["Session | None"] = contextvars.ContextVar("trace", default=None)


def current() -> "Session | None":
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


class Session:
    """A recording under way."""

    def __init__(self, setting: Setting, knows_rows: bool) -> None:
        self.setting = setting
        self.replicas = setting.replicas
        self.options = setting.options
        self.graph = tf.compat.v1.get_default_graph()
        # The step sees the global batch's size as a number, and itself as the only replica.
        self.knows_rows = knows_rows
        self.ragged_inputs: set[int] = set()
        self.routes: dict[str, Route] = {}
        self.variable_names: dict[int, str] = {}  # By the id of a handle.
        self.private_variables: set[int] = set()  # Handles of state that each replica owns.
        self.averaged_variables: dict[int, None] = {}  # Those of accumulators with deferred sums.
        self.steps_per_update = 1
        self.layer_scopes: dict[str, str] = {}
        self.summed_gradients: dict[int, Any] = {}
        self.is_differentiating = False
        self.has_own_scalars = False
        self.replica_id_was_read = False
        self.replica_count_was_read = False
        self.calls_collectives = False
        self.made_variables = False
        self.warnings: list[str] = []
        self._notes: list[Rule] = []
        self._scaled_spans: list[tuple[Any, int, int]] = []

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

    @contextlib.contextmanager
    def under_tape(self) -> Iterator[None]:
        """Marks the operations that `loss_is_scaled` leaves to each replica."""
        graph = tf.compat.v1.get_default_graph()
        first = graph.num_operations()
        yield
        if self.has_scaled_loss:
            self._scaled_spans.append((graph, first, graph.num_operations()))

    @property
    def has_scaled_loss(self) -> bool:
        return self.setting.meaning is Meaning.SCALED_LOSS and not self.knows_rows

    @property
    def loss_is_global(self) -> bool:
        """Whether a helper that would now divide a loss by the number of replicas must not."""
        is_scaled = self.has_scaled_loss and tf_private.tape_is_recording()
        return self.setting.is_like_one_device and not is_scaled

    @property
    def has_local_sizes(self) -> bool:
        """Whether the step has shown that it was written with several replicas in mind."""
        return not self.knows_rows and (
            self.has_scaled_loss
            or self.has_own_scalars
            or self.replica_id_was_read
            or (self.replica_count_was_read and self.calls_collectives)
        )

    def recording(self) -> Recording:
        spans = self._scaled_spans
        return Recording(
            self.graph,
            self._notes,
            self.has_local_sizes and self.setting.is_like_one_device,
            frozenset(
                op for graph, first, last in spans for op in graph.get_operations()[first:last]
            ),
            frozenset(self.private_variables),
            frozenset(self.averaged_variables),
        )

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
