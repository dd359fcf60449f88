"""The state of one trace, which every hook reads."""

import contextlib
import contextvars
import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.core.tracing.lineage import Kind, Lineage
from keras_xla_dist.options import Options


class Meaning(enum.Enum):
    """What the step's author had in mind."""

    ONE_DEVICE = enum.auto()  # A reduction over the batch is one over the global batch.
    SCALED_LOSS = enum.auto()  # The same, but under a tape the step handles replicas itself.
    REPLICA = enum.auto()  # Plain `tf.distribute`: nothing is global unless the step says so.


class Layout(NamedTuple):
    """A replica's place in one step, as int32 scalars."""

    replica_id: Any
    rows: Any  # 0 on an idle replica, which runs on a filler row and contributes nothing.
    total_rows: Any
    busy_replicas: Any


@dataclasses.dataclass(frozen=True)
class Route:
    """How one gradient travels. Bytes are those that one replica receives in a step."""

    variable: str
    sparse: bool
    route: str
    dense_bytes: int
    gather_bytes: int | None


@dataclasses.dataclass(frozen=True)
class Setting:
    """Everything but the step and its arguments that decides what a trace looks like."""

    replicas: Replicas
    options: Options
    meaning: Meaning
    draw_seed: Callable[[], tf.Tensor]
    for_xla: bool = True
    typical_rows: int = 1  # In the global batch. Only used to estimate sizes.
    some_idle: bool = False
    # The replicas' inputs may differ in more than their numbers of rows.
    uneven_inputs: bool = False
    shares_scalars: bool = False  # Scalar inputs are the same on all replicas.
    # Every replica computes the whole batch, so all must draw the same numbers.
    redundant: bool = False
    routes: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Decided earlier.


_current: contextvars.ContextVar["Session | None"] = contextvars.ContextVar("trace", default=None)


def current() -> "Session | None":
    """Returns the trace that this thread is making, if any."""
    return _current.get()


@contextlib.contextmanager
def eagerly(replicas: Replicas) -> Iterator[None]:
    """Leaves a trace, to do something once and for all replicas."""
    with (
        tf.init_scope(),
        contextlib.nullcontext() if tf.distribute.has_strategy() else replicas.scope(),
    ):
        yield


class Session:
    """A trace under way."""

    def __init__(self, setting: Setting, layout: Layout) -> None:
        self.setting = setting
        self.replicas = setting.replicas
        self.options = setting.options
        self.graph = tf.compat.v1.get_default_graph()
        self.lineage = Lineage(self.graph, Kind.GLOBAL if setting.redundant else max(Kind))
        self.layout = layout
        for value, kind in zip(layout, [Kind.VARYING] * 2 + [Kind.GLOBAL] * 2, strict=True):
            self.lineage.declare(value, kind)
        # Graphs that all replicas run together: the step, and bodies that open a tape.
        self.lockstep_graphs = {self.graph}
        self.is_paused = False
        self.routes: dict[str, Route] = {}
        self.variable_names: dict[int, str] = {}  # By the id of a handle.
        self.private_variables: set[int] = set()  # Handles of state that each replica owns.
        self.layer_scopes: dict[str, str] = {}
        self.local_gradients: dict[int, tuple[Any, Any]] = {}  # By the id of their sum.
        self.sparse_shapes: set[int] = set()  # The `dense_shape` of each sparse input.
        self.loss_shares: set[int] = set()
        self.row_updates: dict[int, Any] = {}
        self.replica_count_was_read = False
        self.made_variables = False
        self.has_inexact_metrics = False
        self.rewrites: set[str] = set()
        self.warnings: list[str] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps reductions and gradients local to the replica."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    @property
    def is_like_one_device(self) -> bool:
        return self.setting.meaning is not Meaning.REPLICA and self.replicas.count > 1

    @property
    def is_in_scaled_loss(self) -> bool:
        return self.setting.meaning is Meaning.SCALED_LOSS and tf_private.tape_is_recording()

    def in_lockstep(self) -> bool:
        """Whether all replicas will reach the operation being made equally often."""
        return tf.compat.v1.get_default_graph() in self.lockstep_graphs

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
