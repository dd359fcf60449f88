"""Stops a step that has a class label out of range, on all replicas and before its writes.

XLA's cross-entropy gives NaN for such a label. TensorFlow's raises, but only on the replica that
has it, while the others wait. So each replica finds its own bad label and computes on with valid
ones, until the plan reaches a `Check` that all of them fail alike.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core import markers, op_facts
from keras_xla_dist.core.planning import flow, levels
from keras_xla_dist.core.planning.flow import Node
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.tf_private import tf_private

_CROSS_ENTROPY = "SparseSoftmaxCrossEntropyWithLogits"
# A label travels with the gradients as two float32 digits of this base, which are exact.
_BASE = 2**24


@dataclasses.dataclass(frozen=True, eq=False)
class Check:
    """A step of a plan that raises if any replica has a bad label for one cross-entropy."""

    loss: tf.Operation
    is_valid: tf.Tensor
    bad_label: tf.Tensor
    classes: tf.Tensor
    is_sent: bool = False  # Whether the values are those of all workers.
    # Raising cancels whatever is in flight, and a peer may still need that.
    awaited: tuple[tf.Tensor, ...] = ()

    @property
    def inputs(self) -> tuple[tf.Tensor, ...]:
        return self.is_valid, self.bad_label, self.classes

    def enforce(self, is_valid: tf.Tensor, bad_label: tf.Tensor, classes: tf.Tensor) -> Any:
        """Takes a replica's values of `inputs`. Returns the operation that raises, in a graph."""
        known = tf.get_static_value(self.classes)
        limit = "the number of classes" if known is None else known
        message = (
            f"A class label is outside the valid range of [0, {limit}), so this step has made no "
            "update. Number the classes from 0 and give the model an output for each, or pass "
            "`ignore_class` to the loss for a label that means none. The label:"
        )
        data = [message, bad_label, *(["The classes:", classes] if known is None else [])]
        return tf.raw_ops.Assert(condition=is_valid, data=data, name="check_labels")


def add_checks(
    graph: Any, outputs: Sequence[tf.Tensor], replicas: Replicas, replica_id: tf.Tensor
) -> list[Check]:
    """Makes every cross-entropy in `graph` safe, and returns the checks that it then needs."""
    losses = [op for op in graph.get_operations() if op.type == _CROSS_ENTROPY]
    with graph.as_default(), tf.name_scope("label_check"):
        checks = [_made_safe(loss) for loss in losses]
        if not checks or replicas.worker_count == 1:
            return checks
        rounds = levels.group_by_exchange(flow.live_nodes(graph, outputs, {}))
        return [_told_to_all(check, rounds, replicas.count, replica_id) for check in checks]


def with_check(rounds: list[list[Node] | Check], check: Check) -> list[list[Node] | Check]:
    """Returns `rounds` with `check` before the first writes that can wait for it."""
    places = _places(rounds, check)
    if places is None:
        return rounds
    index = places[1]
    group = rounds[index]
    assert isinstance(group, list)
    if group[0].exchange:
        before, after = group, []
    else:
        needed = {tensor.op for tensor in check.inputs}
        for node in reversed(group):
            if node.op in needed:
                needed.update(earlier.op for earlier in (*node.sources, *node.after))
        before = [node for node in group if node.op in needed]
        after = [node for node in group if node.op not in needed]
    earlier_nodes = [n for r in (*rounds[:index], before) if isinstance(r, list) for n in r]
    received = tuple(t for node in earlier_nodes if node.exchange for t in node.op.outputs)
    middle = before, dataclasses.replace(check, awaited=received), after
    return [*rounds[:index], *(part for part in middle if part), *rounds[index + 1 :]]


def _places(rounds: Sequence[list[Node] | Check], check: Check) -> tuple[int, int] | None:
    """Returns the indices of the round that has the loss, and of the one that has to wait.

    Rounds hold nodes as late as they can, so an earlier write is one that an exchange needs.
    """
    groups = {index: group for index, group in enumerate(rounds) if isinstance(group, list)}
    for start, group in groups.items():
        if any(node.op is check.loss for node in group):
            writing = (i for i in groups if i > start and any(node.writes for node in groups[i]))
            return start, next(writing, max(groups))
    return None  # Nothing uses this loss.


def _made_safe(loss: tf.Operation) -> Check:
    logits, labels = loss.inputs
    known = _known_classes(logits)
    classes = tf.shape(logits, labels.dtype)[1] if known is None else known
    classes = tf.convert_to_tensor(classes, labels.dtype)
    # With any class at all, 0 is a valid label.
    zero = tf.zeros((), labels.dtype)
    lowest, highest = tf.reduce_min(labels, 0), tf.reduce_max(labels, 0)
    bad_label = tf.where(lowest < zero, lowest, tf.where(highest >= classes, highest, zero))
    is_valid = tf.equal(bad_label, zero)
    tf_private.update_input.of(loss)(1, tf.where(is_valid, labels, zero))
    return Check(loss, is_valid, bad_label, classes)


def _known_classes(logits: tf.Tensor) -> int | None:
    if logits.shape[-1] is None and logits.op.type == "Reshape":
        sizes = logits.op.inputs[1].op  # Flattening a sequence hides the last dimension.
        return op_facts.known_dimension(sizes.inputs[-1]) if sizes.type == "Pack" else None
    return logits.shape[-1]


def _told_to_all(
    check: Check, rounds: list[list[Node]], count: int, replica_id: tf.Tensor
) -> Check:
    """Sends each replica's bad label with sums that the step exchanges anyway."""
    places = _places(rounds, check)
    if places is None or places[0] == places[1]:
        return check  # No other worker waits for this one after the loss.
    own = tf.cast(check.bad_label, tf.int64)
    high = tf.truncatediv(own, _BASE)
    digits = tf.cast(tf.stack([high, own - high * _BASE]), tf.float32)
    rows = markers.mark_rider(tf.one_hot(replica_id, count)[:, None] * digits, "label check")
    received = tf.cast(rows, tf.int64)
    labels = received[:, 0] * _BASE + received[:, 1]
    lowest = tf.reduce_min(labels, 0)
    bad_label = tf.where(lowest < 0, lowest, tf.reduce_max(labels, 0))
    is_valid = tf.equal(bad_label, 0)
    for node in rounds[places[1]]:
        if node.writes:
            tf_private.add_control_input.of(node.op)(is_valid.op)
    return dataclasses.replace(check, is_valid=is_valid, bad_label=bad_label, is_sent=True)
