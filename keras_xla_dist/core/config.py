"""Defines the settings that describe a step, its batch and its replicas to the core's stages.

A `StepConfig` decides how a step is traced. A `Target` adds what the passes and the planner need to
know afterwards, and a `Layout` tells a replica at run time which rows of the batch it has.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.options import Options

ENOUGH_ROWS = 16  # The rows that each replica needs to use batch statistics of its own.


class WrittenFor(enum.Enum):
    """Says whether a step was written for one device or for the replicas of a strategy."""

    ONE_DEVICE = enum.auto()  # The step sees the global batch.
    SCALED_LOSS = enum.auto()  # The same, but under a tape the step handles replicas itself.
    REPLICA = enum.auto()  # Plain `tf.distribute`: nothing is global unless the step says so.


class Lengths(enum.Enum):
    """Says how the replicas' inputs compare in the axes other than the rows."""

    EQUAL = enum.auto()
    UNEVEN = enum.auto()
    UNKNOWN = enum.auto()  # Taken as uneven if the step allows that, and else as `CHECKED`.
    CHECKED = enum.auto()  # Taken as equal, which each step asserts.


class Layout(NamedTuple):
    """A layout holds a replica's id and its share of one step's batch, as int32 scalars."""

    replica_id: Any
    first_row: Any  # The index of the replica's first row in the global batch.
    rows: Any  # 0 on an idle replica, which runs on filler alone and contributes nothing.
    total_rows: Any
    busy_replicas: Any
    held: Any  # How many rows it computes on: its own, and then any filler.


@dataclasses.dataclass(frozen=True)
class Route:
    """A route says how a gradient is exchanged, and how many bytes a replica receives per step."""

    variable: str
    sparse: bool
    route: str
    dense_bytes: int
    gather_bytes: int | None


@dataclasses.dataclass(frozen=True)
class NormChoice:
    """Says over which rows batch norm takes its statistics, except in `synchronized` layers."""

    is_global: bool
    reason: str

    def __str__(self) -> str:
        rows = "the global batch" if self.is_global else "each replica's own rows"
        return f"Batch norm normalises {rows}, because {self.reason}."


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """Holds everything that decides what a trace looks like, except the step and its arguments."""

    replicas: Replicas
    options: Options
    written_for: WrittenFor
    draw_seed: Callable[[], tf.Tensor]
    for_xla: bool = True
    typical_rows: int = 1  # In the global batch. Used to estimate sizes.
    may_fix_rows: bool = False  # Whether the trace may be for `typical_rows` rows only.
    typical_length: int = 1  # The assumed size of any other axis that is unknown to the step.
    fewest_rows: int = 0  # The fewest rows that any replica has, or 0 if that is not known.
    some_idle: bool = False
    may_pad_rows: bool = False  # Whether to make the trace fit shards that end in filler too.
    lengths: Lengths = Lengths.EQUAL
    # Inputs that every replica is given whole, by their place among the leaves.
    whole_inputs: frozenset[int] = frozenset()
    inputs_with_own_rows: frozenset[int] = frozenset()  # Shards of other lengths than the batch's.
    # Whether a product on selected positions runs on all positions instead, under a mask.
    masks_products: bool = False
    returns_rows: bool = False  # The caller joins the replicas' results.
    routes: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Decided earlier.

    @property
    def shares_memory(self) -> bool:
        return self.replicas.read_each_other(self.options.collective)

    @property
    def shards_weights(self) -> bool:
        return self.options.shard == "weights" and self.replicas.count > 1

    @property
    def is_like_one_device(self) -> bool:
        """Returns whether several replicas together have to give the result of one device."""
        return self.written_for is not WrittenFor.REPLICA and self.replicas.count > 1

    @property
    def scales_its_loss(self) -> bool:
        return self.written_for is WrittenFor.SCALED_LOSS and self.replicas.count > 1

    @property
    def has_few_rows(self) -> bool:
        return self.fewest_rows < ENOUGH_ROWS


@dataclasses.dataclass(frozen=True)
class Target:
    """A target holds what the passes and the planner need to know beyond the graph itself."""

    config: StepConfig
    overlaps: bool = False  # Whether gradients are sent in stages, during the backward pass.
    # Eager handles, by the id of their placeholder.
    resources: Mapping[int, tf.Tensor] = dataclasses.field(default_factory=dict)
    # The ids of the variables whose copies never differ.
    equal_variables: frozenset[int] = frozenset()
    ragged_inputs: Sequence[tf.Tensor] = ()  # The inputs whose size depends on the data.
    ring: Sequence[int] | None = None  # The replicas in the collectives' order, if that is known.
    backward_end: float = math.inf  # The position of the first operation after all gradients.
    updates_in_parts: bool = False  # Whether several regions may share the update among them.

    @property
    def replicas(self) -> Replicas:
        return self.config.replicas

    @property
    def compiles_for_cpus(self) -> bool:
        return self.config.for_xla and self.replicas.device_type == "CPU"

    @property
    def inside_a_body(self) -> "Target":
        return dataclasses.replace(self, overlaps=False, ragged_inputs=())
