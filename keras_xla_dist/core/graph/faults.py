"""What a step finds wrong with its batch, from the device to the error that names it.

A fault is three int64: the number of a check or 0, and two numbers for its message, such as an
index and the size that it exceeds. The device itself holds back a faulty step's writes, and
those of every later step until the host has looked. So the host need not wait for each step.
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
    """The words for one fault."""

    template: str  # It has a `{}` for each of the two numbers.
    counts_from_the_end: bool = False

    @classmethod
    def of_indices(cls, op: tf.Operation, place: str) -> "Check":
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
    """What the partitioner has found so far."""

    checks: list[Check] = dataclasses.field(default_factory=list)
    own: tf.Tensor | None = None  # This replica's first fault, in the graph at hand.
    common: tf.Tensor | None = None  # The first that all replicas find for themselves.


class OwnFault(marks.Mark):
    """Passes on a fault that only one replica may have found, and that replica's id."""


@dataclasses.dataclass(frozen=True)
class Verdict(marks.Mark):
    """Passes on the step's first fault, or that of an earlier step."""

    checks: Sequence[Check]


def none() -> tf.Tensor:
    return tf.zeros(SPEC.shape, SPEC.dtype)


def found(
    number: int,
    tensor: tf.Tensor,
    within: indices.Range,
    that_count: Callable[[tf.Tensor], tf.Tensor] = lambda flags: flags,
) -> tf.Tensor:
    """Tests a tensor of indices. `that_count` clears the flags of filler."""
    values, limit = indices.column_of(tensor, within), within.limit
    is_outside = that_count(indices.outside(values, within))
    worst = tf.reduce_max(tf.where(is_outside, values, tf.constant(values.dtype.min, values.dtype)))
    is_bad = tf.cast(tf.reduce_any(is_outside), tf.int64)
    return tf.stack([is_bad * number, tf.cast(worst, tf.int64), tf.cast(limit, tf.int64)])


def first(earlier: tf.Tensor | None, later: tf.Tensor | None) -> tf.Tensor | None:
    if earlier is None or later is None:
        return later if earlier is None else earlier
    return tf.where(earlier[:1] > 0, earlier, later)


def assertion(fault: tf.Tensor, checks: Sequence[Check]) -> tf.Operation:
    """Raises from a graph, which no Python follows."""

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
    """Those of the steps that the host has not looked at. A loop may wait, and look at its end."""

    def __init__(self, may_wait: bool) -> None:
        self._may_wait = may_wait
        self._unread: list[tuple[Sequence[Check], Sequence[tf.Tensor]]] = []
        self._none: list[tf.Tensor] = []

    def so_far(self, devices: Sequence[str]) -> Sequence[tf.Tensor]:
        """Returns what each replica's next step starts from."""
        if self._unread:
            return self._unread[-1][1]
        if len(self._none) != len(devices):
            self._none = [_on(device, none) for device in devices]
        return self._none

    def note(self, checks: Sequence[Check], faults: Sequence[tf.Tensor], is_far: bool) -> None:
        """Follows a step. `is_far` says that reading would make its device stand idle."""
        self._unread.append((checks, faults))
        if not (is_far and self._may_wait) or len(self._unread) >= _STEPS_BETWEEN_LOOKS:
            self.look()

    def look(self) -> None:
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
