"""Marks that one stage leaves in a graph for the next."""

import contextlib
import contextvars
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private

# "sum" adds each input over the replicas. "gather" concatenates it along the first axis.
# "blocks" lists its inputs once per replica, and gives each replica's values in turn.
# "scatter" takes a row for each replica, and gives each the sum of the rows that are meant for it.
# "stack" takes one row, equally long everywhere, and gives those of all replicas.
Exchange = Literal["sum", "gather", "blocks", "scatter", "stack"]

_EXCHANGE = "_kxd_exchange"
_LABEL = "_kxd_label"
_BUCKETED = "_kxd_bucketed"
_RIDER = "_kxd_rider"
_ONCE = "_kxd_once"
_NOTE = "_kxd_note"
_CAUSE = "_kxd_cause"
_TURN = "_kxd_turn"
# The labels of exchanges that an optimizer makes once for each update.
ACCUMULATED, UPDATES = "accumulated gradients", "updates"
# Name scopes for parts of TensorFlow's gradients, which look like anyone's arithmetic.
BATCH_INDICES, JOINED_SLICES = "kxd_batch_indices", "kxd_joined_slices"
_watcher: contextvars.ContextVar[Callable[[tf.Operation], None] | None] = contextvars.ContextVar(
    "watcher", default=None
)


def mark_note(tensors: Sequence[tf.Tensor], number: int) -> list[tf.Tensor]:
    """Passes tensors on, and tells the partitioner which rule to apply to them."""
    outputs = tf.raw_ops.IdentityN(input=list(tensors), name="note")
    _annotate(outputs[0].op, _NOTE, str(number))
    return list(outputs)


def note_of(op: tf.Operation) -> int | None:
    is_note = op.type == "IdentityN" and _NOTE in op.node_def.attr
    return int(op.get_attr(_NOTE)) if is_note else None


@contextlib.contextmanager
def watching(watcher: Callable[[tf.Operation], None]) -> Iterator[None]:
    """Shows `watcher` each exchange that is marked."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def is_part_of(op: tf.Operation, scope: str) -> bool:
    return any(name.startswith(scope) for name in op.name.split("/"))


def mark_origin(op: tf.Operation, recorded: tf.Operation) -> None:
    """Says which recorded operation `op` stands for, whose traceback leads to the user's line."""
    op.kxd_origin = origin_of(recorded)


def origin_of(op: tf.Operation) -> tf.Operation:
    return getattr(op, "kxd_origin", op)


def mark_cause(exchange: tf.Operation, cause: tf.Operation, size: int) -> None:
    """Says which recorded operation needs a gather, and of how many bytes."""
    _annotate(exchange, _CAUSE, json.dumps([cause.type, cause.name, size]))


def cause_of(node: tf.compat.v1.NodeDef) -> tuple[str, str, int] | None:
    return tuple(json.loads(node.attr[_CAUSE].s)) if _CAUSE in node.attr else None


def mark_exchange(tensors: Sequence[tf.Tensor], exchange: Exchange, label: str) -> list[tf.Tensor]:
    """Stands in for a collective: the planner replaces it, and it never runs."""
    if exchange in ("scatter", "stack"):  # The results have other numbers of rows.
        tensors = [tf.compat.v1.placeholder_with_default(t, [None, t.shape[1]]) for t in tensors]
    outputs = tf.raw_ops.IdentityN(input=list(tensors), name=f"all_{exchange}")
    _annotate(outputs[0].op, _EXCHANGE, exchange)
    _annotate(outputs[0].op, _LABEL, label)
    if watcher := _watcher.get():
        watcher(outputs[0].op)
    return list(outputs)


def in_turn(turn: int | None) -> contextlib.AbstractContextManager[None]:
    """Marks exchanges of gradients with their place in the order that they are ready in."""
    if turn is None:
        return contextlib.nullcontext()
    return watching(lambda marker: _annotate(marker, _TURN, str(turn)))


def turn_of(node: tf.compat.v1.NodeDef) -> int | None:
    return int(node.attr[_TURN].s) if _TURN in node.attr else None


def mark_rider(tensor: tf.Tensor, label: str) -> tf.Tensor:
    """Marks a small sum that is read before those which it travels with are unpacked."""
    (total,) = mark_exchange([tensor], "sum", label)
    _annotate(total.op, _RIDER, "yes")
    return total


def mark_bucketed(tensor: tf.Tensor) -> tf.Tensor:
    """Says that `tensor` has one of a few sizes, although its source has any size."""
    tensor = tf.raw_ops.Identity(input=tensor)
    _annotate(tensor.op, _BUCKETED, "yes")
    return tensor


def mark_once(op: tf.Operation) -> None:
    """Has the first replica of a process run `op` for all of them."""
    _annotate(op, _ONCE, "yes")


def is_once(node: tf.compat.v1.NodeDef) -> bool:
    return _ONCE in node.attr


def exchange_of(node: tf.compat.v1.NodeDef) -> str:
    """Returns the kind of exchange that `node` marks, or "" for an ordinary operation."""
    return node.attr[_EXCHANGE].s.decode() if _EXCHANGE in node.attr else ""


def sent_by(marker: tf.Operation) -> list[tf.Tensor]:
    """Returns a marker's inputs of fixed size, from before their number of rows was hidden."""
    hides_rows = exchange_of(marker.node_def) in ("scatter", "stack")
    tensors = (tensor.op.inputs[0] if hides_rows else tensor for tensor in marker.inputs)
    return [tensor for tensor in tensors if tensor.shape.is_fully_defined()]


def label_of(node: tf.compat.v1.NodeDef) -> str:
    return node.attr[_LABEL].s.decode()


def is_rider(node: tf.compat.v1.NodeDef) -> bool:
    return _RIDER in node.attr


def is_bucketed(node: tf.compat.v1.NodeDef) -> bool:
    return _BUCKETED in node.attr


def _annotate(op: tf.Operation, name: str, text: str) -> None:
    tf_private.set_attr.of(op)(name, tf.compat.v1.AttrValue(s=text.encode()))
