"""Notes that tracing leaves in a graph for the planner."""

from collections.abc import Sequence
from typing import Literal

import tensorflow as tf

# "sum" adds each input over the replicas. "gather" concatenates it along the first axis.
# "blocks" lists its inputs once per replica, and gives each replica's values in turn.
Exchange = Literal["sum", "gather", "blocks"]

_EXCHANGE = "_kxd_exchange"
_LABEL = "_kxd_label"
_BUCKETED = "_kxd_bucketed"
_RIDER = "_kxd_rider"


def mark_exchange(tensors: Sequence[tf.Tensor], exchange: Exchange, label: str) -> list[tf.Tensor]:
    """Stands in for a collective: the planner replaces it, and it never runs."""
    outputs = tf.raw_ops.IdentityN(input=list(tensors), name=f"all_{exchange}")
    _annotate(outputs[0].op, _EXCHANGE, exchange)
    _annotate(outputs[0].op, _LABEL, label)
    return list(outputs)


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


def exchange_of(node: tf.compat.v1.NodeDef) -> str:
    """Returns the kind of exchange that `node` marks, or "" for an ordinary operation."""
    return node.attr[_EXCHANGE].s.decode() if _EXCHANGE in node.attr else ""


def label_of(node: tf.compat.v1.NodeDef) -> str:
    return node.attr[_LABEL].s.decode()


def is_rider(node: tf.compat.v1.NodeDef) -> bool:
    return _RIDER in node.attr


def is_bucketed(node: tf.compat.v1.NodeDef) -> bool:
    return _BUCKETED in node.attr


def _annotate(op: tf.Operation, name: str, text: str) -> None:
    op._set_attr(name, tf.compat.v1.AttrValue(s=text.encode()))
