"""Facts that one stage attaches to an operation for a later one."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import tensorflow as tf

# "sum" adds each input over the replicas. "gather" concatenates it along the first axis.
# "blocks" lists its inputs once per replica, and gives each replica's values in turn.
# "scatter" takes a row for each replica, and gives each the sum of the rows that are meant for it.
# "stack" takes one row, equally long everywhere, and gives those of all replicas.
Kind = Literal["sum", "gather", "blocks", "scatter", "stack"]
# The labels of exchanges that an optimizer makes once for each update.
ACCUMULATED, UPDATES = "accumulated gradients", "updates"
# The labels of those that sharded weights need, in each stage of the step.
WEIGHTS, BLOCK_SUMS = "weights", "blocks of gradients"
# Those of the two that a lookup in a sharded table takes.
IDS, TABLE_ROWS = "ids", "rows of tables"

_details: contextvars.ContextVar[Mapping[str, Any]] = contextvars.ContextVar("exchange details")


class Mark:
    """An operation has at most one."""


class Once(Mark):
    """The first replica of a process runs it for all of them."""


class Bucketed(Mark):
    """Its result has one of a few sizes, although its source has any size."""


class FromSlices(Mark):
    """Passes on a dense gradient, and then the values and the indices that add up to it."""


class Gate(Mark):
    """Selects what is written to a variable: its second input, unless the step has a fault."""


@dataclasses.dataclass(frozen=True)
class Respelled(Mark):
    how: str


@dataclasses.dataclass(frozen=True, eq=False)
class Cause:
    """A recorded operation that needs all replicas' rows. Strings take several exchanges."""

    op: tf.Operation
    bytes: int


@dataclasses.dataclass(frozen=True, eq=False)
class Exchange(Mark):
    """Stands in for a collective. The operation itself never runs."""

    kind: Kind
    labels: tuple[str, ...]
    turn: int | None = None  # Of gradients: their place in the order that they are ready in.
    cause: Cause | None = None
    parts: tuple[tf.Tensor, ...] = ()  # What was flattened into its buffers.
    in_ring_order: bool = False  # Whether a scatter's or stack's rows are, and not by replica.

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
    if kind in ("scatter", "stack"):  # The results have other numbers of rows.
        tensors = [tf.compat.v1.placeholder_with_default(t, [None, t.shape[1]]) for t in tensors]
    return passed_through(tensors, Exchange(kind, labels, **_details.get({})))


@contextlib.contextmanager
def exchanges_with(**details: Any) -> Iterator[None]:
    """Sets fields of the exchanges that are made inside it."""
    token = _details.set({**_details.get({}), **details})
    try:
        yield
    finally:
        _details.reset(token)


def set_origin(op: tf.Operation, recorded: tf.Operation) -> None:
    """Says which recorded operation `op` stands for, whose traceback leads to the user's line."""
    op.kxd_origin = origin_of(recorded)


def origin_of(op: tf.Operation) -> tf.Operation:
    return getattr(op, "kxd_origin", op)
