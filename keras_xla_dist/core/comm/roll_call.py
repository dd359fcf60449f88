"""The message with which every exchange begins: what each worker is about to send.

It always has the same size and key, so workers that disagree still meet in it, and can say how they
differ. Collectives of different sizes would wait for each other for ever.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm import watchdog
from keras_xla_dist.core.comm.collectives import HOST, Group, in_own_thread, sealed

# The integers that travel in the roll call itself. More take a second message.
_ROOM = 124
_NEXT_REPLICA = "\f"


@dataclasses.dataclass(frozen=True)
class RollCall:
    workers: int
    worker: int
    timeout: float

    def begin(self, subjects: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """Starts the watchdog's clock, and fails on all workers unless all subjects are equal.

        Args:
            subjects: For each local replica, a text with a line for each thing that it will send.
            values: A vector of int64, whose length follows from the subject.

        Returns:
            Each worker's values, a row for each.
        """
        with tf.device(HOST):
            return _begin(self, values.shape[0] > _ROOM)(subjects, values)

    def end(self, checks_for_abort: bool = False) -> tf.Tensor:
        """Stops the watchdog's clock. With `checks_for_abort`, fails if it is too late."""
        with tf.device(HOST):
            return _end(self.worker, checks_for_abort)()

    def gather(self, subject: str, values: np.ndarray) -> np.ndarray:
        """Is a whole exchange of a few integers, from eager code."""
        if self.workers == 1:
            return values[None]
        with watchdog.watching(), tf.device(HOST):
            whole = _begin(self, len(values) > _ROOM, ends=True)
            return whole(tf.constant([subject]), tf.constant(values, tf.int64)).numpy()


@functools.cache
def _begin(call: RollCall, overflows: bool, ends: bool = False) -> Callable[..., tf.Tensor]:
    guard = in_own_thread(lambda: watchdog.of_worker(call.worker)) if call.workers > 1 else None

    def begin(subjects: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        hashes = tf.strings.to_hash_bucket_fast(subjects, 2**62)
        text = tf.strings.reduce_join(subjects, separator=_NEXT_REPLICA)
        head = [
            tf.reduce_min(hashes),
            tf.reduce_max(hashes),
            tf.cast(tf.strings.length(text), "int64"),
        ]
        row = tf.concat([head, values[:_ROOM], tf.zeros([_ROOM], tf.int64)], 0)[: len(head) + _ROOM]
        with tf.control_dependencies([guard.begin(call.timeout)] if guard else []):
            table = _rows(call, tf.ensure_shape(row, [len(head) + _ROOM]))
        agreed = tf.cond(
            tf.reduce_all(table[:, :2] == table[0, 0]),
            lambda: tf.constant(True),
            lambda: fail(text, tf.reduce_max(table[:, 2])),
        )
        with tf.control_dependencies([agreed]):
            result = table[:, len(head) : len(head) + tf.size(values)]
            if overflows:
                result = tf.concat([result, _rows(call, values[_ROOM:])], 1)
        if guard and ends:
            with tf.control_dependencies([result]):
                guard.end()
        return result

    def fail(text: tf.Tensor, longest: tf.Tensor) -> tf.Tensor:
        length = tf.cast(longest // 1024 + 1, tf.int32) * 1024
        texts = _rows(call, tf.io.decode_raw(text, tf.int64, fixed_length=length))
        message = tf.numpy_function(_difference, [texts], tf.string, stateful=False)
        with tf.control_dependencies([message]):
            ended = [guard.end()] if guard else []
        with tf.control_dependencies(ended):
            failure = tf.raw_ops.Assert(condition=False, data=[message])
        with tf.control_dependencies([failure]):
            return tf.identity(False)

    return sealed(begin, tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.int64))


@functools.cache
def _end(worker: int, checks_for_abort: bool) -> Callable[[], tf.Tensor]:
    guard = in_own_thread(lambda: watchdog.of_worker(worker))

    def end() -> tf.Tensor:
        checks = []
        if checks_for_abort:  # Whoever aborted, even a collective with no partner now fails.
            host = tf.config.list_logical_devices("CPU")[0].name
            checks.append(Group((host,), 1).run("sum", host, tf.zeros([1])))
        with tf.control_dependencies(checks):
            ended = guard.end()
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
    return watchdog.enveloped(
        f"The workers are not exchanging the same thing: {first} has {one}, where {other} has "
        f"{another}. All must run the same steps equally often, and exchange the same dtypes and "
        "shapes in the same order."
    ).encode()
