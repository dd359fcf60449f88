"""Implements the roll call, in which the workers compare what they are about to send.

Collectives of different sizes would wait for each other for ever. The roll call always has the same
size and key, so workers that disagree still meet in it, and can say how they differ. It is skipped
for an exchange that `forecast` has predicted. The text that describes what a replica sends is
called its subject.
"""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm import forecast, watchdog
from keras_xla_dist.core.comm.collectives import HOST, Group, sealed

ROOM = 123  # How many integers travel in the roll call itself. More take a second message.
_NEXT_REPLICA = "\f"
_SUBJECTS = tf.TensorSpec([None], tf.string)
_INTEGERS = tf.TensorSpec([None], tf.int64)


class Role(enum.IntEnum):
    """Says whether a message may be put off for another worker's, or puts others off itself."""

    INSISTS = 0
    YIELDS = 1
    INTERRUPTS = 2


@dataclasses.dataclass(frozen=True)
class RollCall:
    """Checks that all workers are about to exchange the same thing.

    In its methods, `subjects` has a text for each local replica, with a line for each thing that
    the replica sends.
    """

    workers: int
    worker: int
    timeout: float

    def compare(self, subjects: tf.Tensor) -> tf.Tensor:
        """Fails on all workers unless all subjects are equal."""
        return _compare(self)(subjects, tf.constant([Role.INSISTS], tf.int64))

    def begin(self, subjects: tf.Tensor, code: int, length: tf.Tensor) -> tf.Tensor:
        """Starts the watchdog's clock, and compares the subjects unless they were foreseen.

        Returns:
            Whether the subjects were foreseen, and the code and length of the collective that all
            workers now begin with.
        """
        wish = tf.stack([code, length])
        return _begin(self, forecast.group())(subjects, tf.cast(wish, tf.int64))

    def confirm(
        self, subjects: tf.Tensor, terms: tf.Tensor, marks: tf.Tensor, lengths: tf.Tensor
    ) -> tf.Tensor:
        """Fails on all workers if one had something else to send than the forecast collective.

        Args:
            terms: What `begin` returned.
            marks: Values from that collective's result. A worker that disagrees makes one NaN.
            lengths: The lengths that the replicas need. The longest is returned.
        """
        return _confirm(self)(subjects, terms, tf.cast(marks, tf.float32), lengths)

    def end(self, checks_for_abort: bool = False) -> tf.Tensor:
        """Stops the watchdog's clock. With `checks_for_abort`, fails if there was an abort."""
        with tf.device(HOST):
            return _end(self.worker, checks_for_abort)()

    def gather(self, subject: str, values: np.ndarray, role: Role = Role.INSISTS) -> np.ndarray:
        """All-gathers integers from eager code, and returns a row for each worker.

        The result has no rows if a worker has interrupted the exchange.
        """
        if self.workers == 1:
            return values[None]
        with watchdog.watching(), tf.device(HOST):
            first = tf.constant(np.append(role, values[:ROOM]), tf.int64)
            table = _message(self, forecast.group())(tf.constant([subject]), first).numpy()
            if table[:, 0].max() == Role.INTERRUPTS:
                return table[:0]
            if len(values) <= ROOM:
                return table[:, 1 : 1 + len(values)]
            return np.hstack([table[:, 1:], _overflow(self)(tf.constant(values[ROOM:], tf.int64))])


@functools.cache
def _compare(call: RollCall) -> Callable[..., tf.Tensor]:
    """Returns a function that compares subjects, and all-gathers a role and some values."""

    def compare(subjects: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        hashes = _hashes(subjects)
        text = tf.strings.reduce_join(subjects, separator=_NEXT_REPLICA)
        head = [
            tf.reduce_min(hashes),
            tf.reduce_max(hashes),
            tf.cast(tf.strings.length(text), "int64"),
        ]
        row = tf.concat([head, values, tf.zeros([ROOM], tf.int64)], 0)[: 4 + ROOM]
        table = _rows(call, tf.ensure_shape(row, [4 + ROOM]))
        roles = table[:, 3]
        gives_way = tf.reduce_all(roles != Role.INSISTS.value) & tf.reduce_any(
            roles == Role.INTERRUPTS.value
        )
        agreed = tf.cond(
            tf.reduce_all(table[:, :2] == table[0, 0]) | gives_way,
            lambda: tf.constant(True),
            lambda: fail(text, tf.reduce_max(table[:, 2])),
        )
        with tf.control_dependencies([agreed]):
            return table[:, 3:]

    def fail(text: tf.Tensor, longest: tf.Tensor) -> tf.Tensor:
        length = tf.cast(longest // 1024 + 1, tf.int32) * 1024
        texts = _rows(call, tf.io.decode_raw(text, tf.int64, fixed_length=length))
        message = tf.numpy_function(_difference, [texts], tf.string, stateful=False)
        with tf.control_dependencies([message]):
            ended = [watchdog.of_worker(call.worker).end()] if call.workers > 1 else []
        with tf.control_dependencies(ended):
            failure = tf.raw_ops.Assert(condition=False, data=[message])
        with tf.control_dependencies([failure]):
            return tf.identity(False)

    return sealed(compare, _SUBJECTS, _INTEGERS)


def _unforeseen(
    call: RollCall, group: Group | None, foreseen: tf.Tensor, *message: tf.Tensor
) -> tf.Tensor:
    """Joins with NaN the collective that other workers may have begun, and then compares."""
    joined = foreseen
    if group:
        send_nan = functools.partial(forecast.nan_sender(group), foreseen)
        joined = tf.cond(foreseen[1] > 0, send_nan, lambda: tf.constant(True))
    with tf.control_dependencies([joined]):
        return _compare(call)(*message)


@functools.cache
def _message(call: RollCall, group: Group | None) -> Callable[..., tf.Tensor]:
    def message(subjects: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([watchdog.of_worker(call.worker).begin(call.timeout)]):
            table = _unforeseen(call, group, forecast.history().next(), subjects, values)
        is_common = tf.cast(tf.reduce_all(table[:, 0] != Role.INTERRUPTS.value), tf.int64)
        entry = tf.pad(_hashes(subjects) * is_common, [[0, 2]])
        with tf.control_dependencies([forecast.history().note(entry, starts_afresh=True)]):
            watchdog.of_worker(call.worker).end()
        return table

    return sealed(message, tf.TensorSpec([1], tf.string), _INTEGERS)


@functools.cache
def _overflow(call: RollCall) -> Callable[..., tf.Tensor]:
    def overflow(values: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([watchdog.of_worker(call.worker).begin(call.timeout)]):
            table = _rows(call, values)
        with tf.control_dependencies([table]):
            watchdog.of_worker(call.worker).end()
        return table

    return sealed(overflow, _INTEGERS)


@functools.cache
def _begin(call: RollCall, group: Group | None) -> Callable[..., tf.Tensor]:
    def begin(subjects: tf.Tensor, wish: tf.Tensor) -> tf.Tensor:
        def ask() -> tf.Tensor:
            table = _unforeseen(call, group, foreseen, subjects, tf.pad(wish, [[1, 0]]))
            return tf.stack([0, tf.reduce_min(table[:, 1]), tf.reduce_max(table[:, 2])])

        with tf.control_dependencies([watchdog.of_worker(call.worker).begin(call.timeout)]):
            foreseen = forecast.history().next()
        is_foreseen = (foreseen[1] > 0) & tf.reduce_all(_hashes(subjects) == foreseen[0])
        return tf.cond(is_foreseen, lambda: tf.concat([[1], foreseen[1:]], 0), ask)

    return sealed(begin, _SUBJECTS, tf.TensorSpec([2], tf.int64))


@functools.cache
def _confirm(call: RollCall) -> Callable[..., tf.Tensor]:
    def confirm(
        subjects: tf.Tensor, terms: tf.Tensor, marks: tf.Tensor, lengths: tf.Tensor
    ) -> tf.Tensor:
        # If the NaN is a true sum, the subjects turn out equal.
        is_suspect = (terms[0] > 0) & tf.reduce_any(tf.math.is_nan(marks))
        compared = tf.cond(is_suspect, lambda: call.compare(subjects)[0], lambda: terms)
        with tf.control_dependencies([compared]):
            longest = tf.reduce_max(lengths)
            forecast.history().note(tf.stack([_hashes(subjects)[0], terms[1], longest]))
        return longest

    return sealed(confirm, _SUBJECTS, _INTEGERS, tf.TensorSpec([None], tf.float32), _INTEGERS)


def _hashes(subjects: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(subjects, 2**60)


@functools.cache
def _end(worker: int, checks_for_abort: bool) -> Callable[[], tf.Tensor]:
    def end() -> tf.Tensor:
        with tf.control_dependencies([watchdog.fail_if_aborted()] if checks_for_abort else []):
            ended = watchdog.of_worker(worker).end()
        with tf.control_dependencies([ended]):
            return tf.identity(True)

    return sealed(end)


def _rows(call: RollCall, row: tf.Tensor) -> tf.Tensor:
    """Stacks the workers' equally long rows, in the workers' order and not the ring's."""
    if call.workers == 1:
        return row[None]
    signed = tf.concat([tf.constant([call.worker], tf.int64), row], 0)
    rows = tf.reshape(Group((HOST,), call.workers).run("gather", HOST, signed), [call.workers, -1])
    return tf.gather(rows[:, 1:], tf.math.invert_permutation(rows[:, 0]))


def _difference(texts: np.ndarray) -> bytes:
    """Names the first thing that some replica sends, and the first replica does not."""
    senders = []
    for worker, row in enumerate(texts):
        subjects = row.tobytes().rstrip(b"\0").decode().split(_NEXT_REPLICA)
        for replica, subject in enumerate(subjects):
            name = (
                f"replica {replica} of worker {worker}" if len(subjects) > 1 else f"worker {worker}"
            )
            senders.append((name, subject.splitlines()))
    first, ours = senders[0]
    other, theirs = next(sender for sender in senders if sender[1] != ours)
    pairs = itertools.zip_longest(ours, theirs, fillvalue="nothing more")
    one, another = next(pair for pair in pairs if pair[0] != pair[1])
    return watchdog.reported(
        f"The workers are not exchanging the same thing: {first} has {one}, where {other} has "
        f"{another}. All must run the same steps equally often, and exchange the same dtypes and "
        "shapes in the same order."
    ).encode()
