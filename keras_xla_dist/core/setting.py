"""What recording and partitioning a step both start from."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.options import Options


class Meaning(enum.Enum):
    """What the step's author had in mind."""

    ONE_DEVICE = enum.auto()  # The step sees the global batch.
    SCALED_LOSS = enum.auto()  # The same, but under a tape the step handles replicas itself.
    REPLICA = enum.auto()  # Plain `tf.distribute`: nothing is global unless the step says so.


class Layout(NamedTuple):
    """A replica's place in one step, as int32 scalars."""

    replica_id: Any
    first_row: Any  # In the global batch.
    rows: Any  # 0 on an idle replica, which runs on a filler row and contributes nothing.
    total_rows: Any
    busy_replicas: Any
    held: Any  # The rows that it computes on: its own, and then any filler.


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
    typical_rows: int = 1  # In the global batch. Used to estimate sizes.
    may_fix_rows: bool = False  # Whether the trace may be for `typical_rows` rows only.
    some_idle: bool = False
    may_pad_rows: bool = False  # Whether to make the trace fit shards that end in filler too.
    uneven_inputs: bool = False  # The replicas' inputs may differ in more than their rows.
    # Inputs that every replica is given whole, by their place among the leaves.
    whole_inputs: frozenset[int] = frozenset()
    inputs_with_own_rows: frozenset[int] = frozenset()  # Shards of other lengths than the batch's.
    returns_rows: bool = False  # The caller joins the replicas' results.
    routes: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Decided earlier.

    @property
    def shares_memory(self) -> bool:
        return self.replicas.read_each_other(self.options.collective)

    @property
    def is_like_one_device(self) -> bool:
        """Whether several replicas together have to give the result of one device."""
        return self.meaning is not Meaning.REPLICA and self.replicas.count > 1
