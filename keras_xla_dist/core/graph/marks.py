"""Defines marks, the typed facts that one stage attaches to an operation for a later stage.

The main one is `Exchange`, which stands for a collective, such as an all-reduce or an all-gather.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import tensorflow as tf

# "sum" is an all-reduce of each input, and "gather" an all-gather along the first axis.
# "blocks" lists its inputs once per replica, and gives each replica's values in turn.
# "scatter" is a reduce-scatter: it takes a row for each replica, and gives each its rows' sum.
# "stack" takes one row, equally long everywhere, and gives those of all replicas.
Kind = Literal["sum", "gather", "blocks", "scatter", "stack"]
# The labels of exchanges that an optimizer makes once for each update.
ACCUMULATED, UPDATES = "accumulated gradients", "updates"
# The labels of the exchanges that sharded weights need, in each stage of the step.
WEIGHTS, BLOCK_SUMS = "weights", "blocks of gradients"
# The labels of the two exchanges that a lookup in a sharded table takes.
IDS, TABLE_ROWS = "ids", "rows of tables"

_details: contextvars.ContextVar[Mapping[str, Any]] = contextvars.ContextVar("exchange details")


class Mark:
    """This is the base class of all marks. An operation has at most one mark."""


class Once(Mark):
    """Marks an operation that the first replica of a process runs on behalf of all its replicas."""


class Bucketed(Mark):
    """Marks a result that has one of a few sizes, although it is made from data of any size."""


class FromSlices(Mark):
    """Marks an operation that passes on a dense gradient, then its sparse values and indices."""


class Gate(Mark):
    """Marks the select that guards a write. It gives its second input if there is no fault."""


@dataclasses.dataclass(frozen=True)
class Respelled(Mark):
    """Marks an operation that a pass has rewritten in another form, which `how` describes."""

    how: str


@dataclasses.dataclass(frozen=True, eq=False)
class Cause:
    """A cause names the recorded operation that needs all replicas' rows, and the bytes moved.

    Several exchanges may share a cause, as those that gather strings do.
    """

    op: tf.Operation
    bytes: int


@dataclasses.dataclass(frozen=True, eq=False)
class Exchange(Mark):
    """Marks an operation that stands in for a collective. The operation itself never runs."""

    kind: Kind
    labels: tuple[str, ...]
    turn: int | None = None  # For gradients: their place in the order in which they become ready.
    cause: Cause | None = None
    parts: tuple[tf.Tensor, ...] = ()  # What was flattened into its buffers.
    # Whether a scatter's or stack's rows are in the collective's ring order, not by replica id.
    in_ring_order: bool = False

    @property
    def is_staged(self) -> bool:
        return self.labels in ((WEIGHTS,), (BLOCK_SUMS,))


def mark_of(op: tf.Operation) -> Mark | None:
    return getattr(op, "kxd_mark", None)


def attach(op: tf.Operation, mark: Mark | None) -> None:
    op.kxd_mark = mark


def passed_through(tensors: Sequence[tf.Tensor], mark: Mark) -> list[tf.Tensor]:
    """Returns `tensors` as the outputs of an operation that only carries `mark`."""
    outputs = tf.raw_ops.IdentityN(input=list(tensors), name=type(mark).__name__)
    attach(outputs[0].op, mark)
    return list(outputs)


def bucketed(tensor: tf.Tensor) -> tf.Tensor:
    attach((tensor := tf.raw_ops.Identity(input=tensor)).op, Bucketed())
    return tensor


def exchange(tensors: Sequence[tf.Tensor], kind: Kind, *labels: str) -> list[tf.Tensor]:
    """Adds a stand-in for a collective on `tensors`, and returns its results."""
    if kind in ("scatter", "stack"):  # The results have other numbers of rows.
        tensors = [tf.compat.v1.placeholder_with_default(t, [None, t.shape[1]]) for t in tensors]
    return passed_through(tensors, Exchange(kind, labels, **_details.get({})))


@contextlib.contextmanager
def exchanges_with(**details: Any) -> Iterator[None]:
    """Sets the given fields on every `Exchange` that is made in this context."""
    token = _details.set({**_details.get({}), **details})
    try:
        yield
    finally:
        _details.reset(token)


def set_origin(op: tf.Operation, recorded: tf.Operation) -> None:
    """Says which recorded operation `op` stands for, whose traceback leads to the user's line."""
    op.kxd_origin = origin_of(recorded)


def origin_of(op: tf.Operation) -> tf.Operation:
    """Returns the recorded operation that `op` stands for, or else `op` itself."""
    return getattr(op, "kxd_origin", op)
