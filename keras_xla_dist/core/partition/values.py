"""Defines what the partitioner knows about each tensor of the one-device step.

A `Value` has a placement, which says what each replica holds: the whole tensor (`REPLICATED`), a
block along one axis (`Split`), a term of a reduction (`Partial`), or a value of its own (`LOCAL`).
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.partition.sizes import Size

Reduction = Literal["sum", "max", "min", "prod", "any", "all"]
Shape = tuple[Size, ...]
_TYPICAL_STRING_BYTES = 16
_ON_READ = tf.VariableSynchronization.ON_READ


class NoRule(Exception):
    """Signals that a rule does not cover this use of its operation, which therefore runs whole."""


class WrongAssumption(Exception):
    """Signals that the pass must start again, with other values for some of its `Assumptions`."""

    def __init__(self, **instead: Any) -> None:
        self.instead = instead


class NeedsWholeLists(WrongAssumption):
    """Signals that a tensor list would have to be gathered, so that no list may be split."""

    def __init__(self) -> None:
        super().__init__(splits_lists=False)


class CannotShard(ValueError):
    """Signals that the step uses sharded state in a way that needs all of it."""

    def __init__(self, variable: Any, use: str) -> None:
        super().__init__(
            f"'{variable.name}' cannot be sharded, because the step uses it {use}. Train with "
            "`Options(shard=None)`, on variables that were made in the strategy's own scope."
        )
        self.variable = variable
        self.reason = f"the step uses '{variable.name}' {use}"


class NeedsEqualLengths(Exception):
    """Signals that something has no meaning if the replicas' batches differ in length.

    Its argument is the recorded operation to blame, or None for a result of the step.
    """


class Holding(enum.Enum):
    """Says how the replicas' copies of a variable relate to the variable that one device has."""

    EQUAL = enum.auto()
    SUM = enum.auto()  # The copies add up to it, as a metric's do.
    MEAN = enum.auto()  # It is their mean, as for an accumulator whose all-reduce is deferred.
    BLOCKS = enum.auto()  # Each copy is one shard of it.
    OWN = enum.auto()  # They are unrelated: each replica has state of its own.


@dataclasses.dataclass(eq=False)
class Variable:
    """Describes a variable, and what has become of its copies in the step so far."""

    handle: tf.Tensor  # The first replica's, outside any graph.
    inner: Callable[[], tf.Tensor]  # A replica's own, in its graph.
    distributed: Any  # None if there is only one copy.
    holding: Holding
    has_diverged: bool = False
    term: tf.Tensor | None = None  # What this replica's copy held before it was pooled.
    is_written: bool = False  # Whether an operation may have changed it.
    # For a sharded variable: its value, gathered before the current loop or branch.
    whole: "Value | None" = None

    @property
    def is_pooled(self) -> bool:
        """Whether each copy holds the whole sum, until the step ends."""
        return self.term is not None

    @property
    def is_plain(self) -> bool:
        return self.holding is Holding.EQUAL and not self.has_diverged

    @property
    def stays_equal(self) -> bool:
        """Whether any replica's copy can stand for the others'."""
        return self.is_plain and getattr(self.distributed, "synchronization", None) != _ON_READ


@dataclasses.dataclass(eq=False)
class Padding:
    """Lets each block end in copies of a real row, so that a short batch is no new shape."""

    real: tf.Tensor  # The number of real rows, which come before the copies.
    is_possible: bool = True
    stays_copy: bool = True  # False once the step has used the positions of rows.


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """Says how `total` things, such as rows, are divided among the replicas, in order."""

    total: Size
    start: Callable[[], tf.Tensor]
    held: Callable[[], tf.Tensor]  # How many this replica computes on.
    # Gives false on an idle replica, which holds only filler. None if no replica is idle.
    is_busy: Callable[[], tf.Tensor] | None = None
    may_be_empty: bool = True
    padding: Padding | None = None
    width: int | None = None  # For blocks of sharded state: the length of all but the last.
    is_private: bool = False  # Whether each replica treats its own block as the whole.
    _held_in: dict[tf.Graph, Size] = dataclasses.field(default_factory=dict, init=False)

    @property
    def is_padded(self) -> bool:
        return self.padding is not None and self.padding.is_possible

    def refuse_padding(self) -> Callable[[], tf.Tensor] | None:
        """Disables row padding for this step, and returns `is_busy`, the test for an idle replica.

        Call it wherever a block is treated as either all real or all filler.
        """
        if self.padding:
            self.padding.is_possible = False
        return self.is_busy

    def reduced(self, reduction: Reduction) -> "Placement":
        """Returns the placement of what a replica gets from reducing its block."""
        return REPLICATED if self.is_private else Partial(reduction)

    def own_size(self, size: Size) -> Size:
        """Returns this replica's share of a size that is a multiple of `total`."""
        share = sizes.quotient(size, self.total)
        assert share is not None
        return self.times_held(share)

    def times_held(self, share: Size) -> Size:
        """Returns `share` times the number of things that this replica holds."""
        graph = tf.compat.v1.get_default_graph()
        return share * self._held_in.setdefault(graph, sizes.unknown(self.held))


@dataclasses.dataclass(frozen=True)
class Split:
    """This placement gives each replica its block along `axis`.

    The axis is read as `(outer, blocks.total, inner)`: two batches concatenated have an `outer`
    of 2, and flattened sequences have their length as `inner`.
    """

    axis: int
    blocks: Blocks
    outer: Size = 1

    def at(self, axis: int) -> "Split":
        return Split(axis, self.blocks, self.outer)

    def inner(self, size: Size) -> Size | None:
        return sizes.quotient(size, self.outer * self.blocks.total)


@dataclasses.dataclass(frozen=True)
class Partial:
    """This placement gives each replica a term. Reducing all replicas' terms gives the value."""

    reduction: Reduction = "sum"


class Undivided(enum.Enum):
    """Lists the two placements that do not divide a value among the replicas."""

    REPLICATED = enum.auto()  # Each replica has the whole value.
    LOCAL = enum.auto()  # Each has a value of its own, because the step asked for that.


REPLICATED, LOCAL, SUM = Undivided.REPLICATED, Undivided.LOCAL, Partial("sum")
Placement = Split | Partial | Undivided


class Source(enum.IntEnum):
    """Says what a value is computed from. A result has the highest source among its inputs."""

    CONSTANTS = 0
    VARIABLES = 1
    BATCH = 2
    # Computed from gathered rows by each replica for itself. GPUs may round that differently.
    REPEATED_WORK = 3


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A pointer says that, when indices are placed as `split`, each replica's hit its own block."""

    split: Split
    blocks: Blocks  # How the axis that the indices point into is divided.
    size: Size  # The size of that axis.
    is_column: bool = False  # It holds only for the first entry along the last axis.
    # For clamped indices: the original ones, since a block's padding may lie past the axis's end.
    unclamped: "Value | None" = None


@dataclasses.dataclass(eq=False)
class Value:
    """A value is a recorded tensor as one replica has it. A list is placed as its elements are."""

    make: Callable[[], tf.Tensor]
    placement: Placement
    shape: Shape | None  # On one device. None if the rank is unknown.
    dtype: tf.DType
    source: Source = Source.CONSTANTS
    entries: np.ndarray | None = None  # The entries of a small integer tensor, as sizes.
    # Computes one block of a replicated value, at less cost than the whole.
    remake: Callable[[Split], tf.Tensor] | None = None
    remake_depth: int = 0
    pointer: Pointer | None = None
    element: tuple[Size | None, ...] | None = None  # The shape of a tensor list's elements.
    element_entries: np.ndarray | None = None
    is_blank: bool = False  # An empty list, or a stand-in for another branch's result.
    is_share: bool = False  # A local scalar that was reduced under `loss_is_scaled`.
    variable: Variable | None = None  # Set if the tensor is a variable's handle.
    forms: dict[Placement, tf.Tensor] = dataclasses.field(default_factory=dict)
    graph: tf.Graph = dataclasses.field(default_factory=tf.compat.v1.get_default_graph)
    # One rule leaves these for a later one, and a copy of the value starts without them.
    # For a summed gradient: what this replica added to the sum.
    term: tf.Tensor | None = dataclasses.field(default=None, init=False)
    turn: int | None = dataclasses.field(default=None, init=False)  # When `term` was ready.
    # For a list of axes: the shape that a sum over them must give.
    sums_to: list[Size] | None = dataclasses.field(default=None, init=False)
    was_read: bool = dataclasses.field(default=False, init=False)  # For a tensor list.

    @property
    def tensor(self) -> tf.Tensor:
        return self.make()

    @property
    def split(self) -> Split | None:
        return self.placement if isinstance(self.placement, Split) else None

    @property
    def is_shard(self) -> bool:
        """Whether the value is split as sharded state is, and not by the batch's rows."""
        return self.split is not None and self.split.blocks.width is not None

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise NoRule
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def typical_size(self) -> int:
        return sizes.estimate(sizes.product(self.shape or ()))

    @property
    def typical_bytes(self) -> int:
        return self.typical_size * (self.dtype.size or _TYPICAL_STRING_BYTES)

    @property
    def integer_shape(self) -> list[int]:
        return [size for size in self.dims if isinstance(size, int)]


def value_of(
    tensor: tf.Tensor,
    placement: Placement,
    source: Source,
    known: Sequence[Size | None] | None = None,
) -> Value:
    """Describes `tensor`, and measures the sizes that neither `known` nor its shape gives."""
    static = tensor.shape
    if static.rank is None and known is None:
        return Value(lambda: tensor, placement, None, tensor.dtype, source)
    own = [None] * len(known or ()) if static.rank is None else static.as_list()
    shape: list[Size] = []
    for axis, size in enumerate(own):
        given = None if known is None else known[axis]
        if isinstance(placement, Split) and axis == placement.axis:
            if given is None or placement.inner(given) is None:
                given = _measured_split_size(tensor, placement)
            shape.append(given)
        else:
            size = given if size is None else size
            shape.append(_measured(tensor, axis) if size is None else size)
    return Value(lambda: tensor, placement, tuple(shape), tensor.dtype, source)


def local(tensor: tf.Tensor, source: Source = Source.BATCH) -> Value:
    """Describes a replica's own value, whose shape the pass does not track."""
    return Value(lambda: tensor, LOCAL, None, tensor.dtype, source)


def highest_source(values: Sequence[Value]) -> Source:
    return max((value.source for value in values), default=Source.CONSTANTS)


def _measured(tensor: tf.Tensor, axis: int) -> Size:
    return sizes.unknown(lambda: tf.shape(tensor)[axis], least=0)


def _measured_split_size(tensor: tf.Tensor, split: Split) -> Size:
    if split.blocks.may_be_empty:
        raise NoRule  # A replica with an empty block could not measure it.

    def inner() -> tf.Tensor:
        held = sizes.as_tensor(split.outer) * split.blocks.held()
        return tf.shape(tensor)[split.axis] // tf.maximum(held, 1)

    return split.outer * split.blocks.total * sizes.unknown(inner, typical=1, least=0)
