"""Carries a fault in a batch, such as an index out of range, from the device to a Python error.

A fault is three int64: the number of the check that failed, or 0, and two numbers for its message,
such as an index and the size that it exceeds. The device itself holds back the variable writes of a
faulty step, and of every later step until the host has read the fault. So the host need not wait
for each step.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NoReturn

import tensorflow as tf

from keras_xla_dist.core.graph import indices, marks
from keras_xla_dist.core.private.hooks import without_autograph

SPEC = tf.TensorSpec([3], tf.int64)
_STEPS_BETWEEN_LOOKS = 64


@dataclasses.dataclass(frozen=True)
class Check:
    """A check holds the error message for one test that a step makes on the device."""

    template: str  # It has a `{}` for each of the two numbers.
    counts_from_the_end: bool = False

    @classmethod
    def of_indices(cls, op: tf.Operation, place: str) -> "Check":
        """Returns the check for the indices or labels of `op`. `place` locates it in the model."""
        if op.type == indices.LABELS:
            what, noun = "The cross-entropy", "label"
            cure = (
                "Number the classes from 0 and give the model an output for each, or pass "
                "`ignore_class` to the loss for a label that means none."
            )
        else:
            what, noun = op.type, "index"
            cure = (
                "Make the table (an embedding's `input_dim`) larger than the largest index, or map "
                "unknown ids to a row of their own."
            )
        where = what + place.replace("{}", "{ }")
        template = (
            f"{where} was given the {noun} {{}}, which is outside the valid range of [0, {{}}). "
            f"This step has changed no weight. {cure}"
        )
        return cls(template, indices.counts_from_the_end(op))

    def error(self, index: int, size: int) -> tf.errors.InvalidArgumentError:
        before, between, after = self.template.split("{}")
        index -= size * (index < 0 and self.counts_from_the_end)
        return tf.errors.InvalidArgumentError(None, None, f"{before}{index}{between}{size}{after}")


@dataclasses.dataclass
class Guard:
    """A guard collects the checks and the faults that the partitioner has added so far."""

    checks: list[Check] = dataclasses.field(default_factory=list)
    own: tf.Tensor | None = None  # This replica's first fault, in the graph at hand.
    common: tf.Tensor | None = None  # The first of the faults that all replicas find alike.


class OwnFault(marks.Mark):
    """Marks an operation that passes on a fault that only one replica may have, and its id."""


@dataclasses.dataclass(frozen=True)
class Verdict(marks.Mark):
    """Marks the operation that passes on the step's first fault, or that of an earlier step."""

    checks: Sequence[Check]


def none() -> tf.Tensor:
    """Returns the tensor that means "no fault"."""
    return tf.zeros(SPEC.shape, SPEC.dtype)


def found(
    number: int,
    tensor: tf.Tensor,
    within: indices.Range,
    that_count: Callable[[tf.Tensor], tf.Tensor] = lambda flags: flags,
) -> tf.Tensor:
    """Returns a fault of check `number` if an index in `tensor` is out of range, or else no fault.

    `that_count` takes a flag for each index, and clears the flags in filler rows.
    """
    values, limit = indices.column_of(tensor, within), within.limit
    is_outside = that_count(indices.outside(values, within))
    worst = tf.reduce_max(tf.where(is_outside, values, tf.constant(values.dtype.min, values.dtype)))
    is_bad = tf.cast(tf.reduce_any(is_outside), tf.int64)
    return tf.stack([is_bad * number, tf.cast(worst, tf.int64), tf.cast(limit, tf.int64)])


def first(earlier: tf.Tensor | None, later: tf.Tensor | None) -> tf.Tensor | None:
    """Returns `earlier` if it holds a fault, and otherwise `later`. Either may be None."""
    if earlier is None or later is None:
        return later if earlier is None else earlier
    return tf.where(earlier[:1] > 0, earlier, later)


def assertion(fault: tf.Tensor, checks: Sequence[Check]) -> tf.Operation:
    """Returns an operation that raises the fault, for a graph that no Python code follows."""

    def fail() -> tf.Tensor:
        number, index, size = tf.unstack(fault)
        shift = tf.gather([check.counts_from_the_end for check in checks], number - 1)
        index = tf.where(shift & (index < 0), index - size, index)
        parts = tf.gather([check.template.split("{}") for check in checks], number - 1)
        words = [parts[0], tf.as_string(index), parts[1], tf.as_string(size), parts[2]]
        with tf.control_dependencies(
            [tf.raw_ops.Assert(condition=False, data=[tf.strings.join(words)])]
        ):
            return tf.constant(False)

    return tf.cond(fault[0] > 0, without_autograph(fail), lambda: tf.constant(True)).op


class Faults:
    """Keeps the faults of the steps whose results the host has not read yet.

    With `may_wait`, a training loop reads them only now and then, and must call `look` at its end.
    """

    def __init__(self, may_wait: bool) -> None:
        self._may_wait = may_wait
        self._unread: list[tuple[Sequence[Check], Sequence[tf.Tensor]]] = []
        self._none: list[tf.Tensor] = []

    def so_far(self, devices: Sequence[str]) -> Sequence[tf.Tensor]:
        """Returns, for each replica, the fault that its next step starts from."""
        if self._unread:
            return self._unread[-1][1]
        if len(self._none) != len(devices):
            self._none = [_on(device, none) for device in devices]
        return self._none

    def note(self, checks: Sequence[Check], faults: Sequence[tf.Tensor], is_far: bool) -> None:
        """Stores the faults of a step that has been launched, and reads them unless that can wait.

        `is_far` says that reading them now would make their device stand idle.
        """
        self._unread.append((checks, faults))
        if not (is_far and self._may_wait) or len(self._unread) >= _STEPS_BETWEEN_LOOKS:
            self.look()

    def look(self) -> None:
        """Reads the stored faults, and raises the error for the first one, if there is any."""
        unread, self._unread = self._unread, []
        if unread and any(fault.numpy()[0] for fault in unread[-1][1]):
            _raise_first(unread)


def _raise_first(steps: Sequence[tuple[Sequence[Check], Sequence[tf.Tensor]]]) -> NoReturn:
    values = ((checks, fault.numpy().tolist()) for checks, faults in steps for fault in faults)
    checks, (number, index, size) = next(pair for pair in values if pair[1][0])
    raise checks[number - 1].error(index, size)


def _on(device: str, make: Callable[[], tf.Tensor]) -> tf.Tensor:
    with tf.device(device):
        return make()
