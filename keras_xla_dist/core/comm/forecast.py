"""Forecasts the workers' next exchange from earlier ones, so that it needs no roll call.

Only exchanges that all workers have agreed on are noted, so all make the same forecast. They then
begin with the forecast collective, whatever they have to send. A worker that has something else to
send fills it with NaN, which calls the others to a roll call. So a wrong forecast costs time, and
never changes a value.
"""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm.collectives import HOST, Group, Kind, in_own_thread, sealed
from keras_xla_dist.core.devices import kind_of

Collective = tuple[Kind, tf.DType]  # What a collective does, and to which dtype.
# The collectives that can be forecast. Their codes count from 1.
FORESEEABLE: tuple[Collective, ...] = (
    ("gather", tf.float16),
    ("gather", tf.float32),
    ("sum", tf.float32),
    ("sum", tf.float16),
    ("sum", tf.bfloat16),
)
_SLOTS = 16381  # A prime.
_LEAST_REPEATS = 2
# Every graph must be able to join a forecast collective with NaN, so only the first group's
# collectives are forecast.
_groups: list[Group] = []


def code_of(group: Group, collective: Collective) -> int:
    """Returns a collective's code in the history, or 0 if its group's are never forecast."""
    _groups[:] = _groups or [group]
    return FORESEEABLE.index(collective) + 1 if group == _groups[0] else 0


def group() -> Group | None:
    """Returns the one group whose collectives are forecast, or None before the first exchange."""
    return _groups[0] if _groups else None


class History:
    """Remembers which exchange has followed each series of recent ones.

    An entry holds the hash of the exchange's description, and the code and the length of its first
    collective.
    """

    def __init__(self) -> None:
        with tf.device(HOST):
            self._recent = tf.Variable(np.int64(0), trainable=False)
            # A slot holds an entry, how often it has come in a row, and how long the last such run
            # was.
            self._slots = tf.Variable(tf.zeros([_SLOTS, 5], tf.int64), trainable=False)

    def next(self) -> tf.Tensor:
        """Returns the foreseen entry, or zeros."""
        entry, run, last_run = tf.split(self._slots.sparse_read(self._recent % _SLOTS), [3, 1, 1])
        return entry * tf.cast((run >= _LEAST_REPEATS) & (run != last_run), tf.int64)

    def note(self, entry: tf.Tensor, starts_afresh: bool = False) -> tf.Operation:
        """Records that `entry` has followed the recent exchanges, and adds it to them."""
        recent = self._recent.read_value()
        old, run, last_run = tf.split(self._slots.sparse_read(recent % _SLOTS), [3, 1, 1])
        counts = tf.where(
            tf.reduce_all(old == entry),
            tf.concat([run + 1, last_run], 0),
            tf.concat([tf.ones_like(run), tf.where(run > 1, run, last_run)], 0),
        )
        slot = tf.IndexedSlices(tf.concat([entry, counts], 0)[None], [recent % _SLOTS])
        # Each exchange's hash shifts the earlier ones by six bits, until they drop out.
        earlier = 0 if starts_afresh else recent % 2**54 * 2**6
        return tf.group(self._slots.scatter_update(slot), self._recent.assign(earlier + entry[0]))


@functools.cache
def history() -> History:
    return in_own_thread(History)


@functools.cache
def nan_sender(group: Group) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns a function that joins a history entry's collective, and sends only NaN."""

    def join(kind: Kind, dtype: tf.DType, length: tf.Tensor) -> tf.Tensor:
        results = []
        for device in group.devices:
            with tf.device(device):
                results.append(group.run(kind, device, tf.fill([length], tf.cast(np.nan, dtype))))
        with tf.control_dependencies(results):
            return tf.identity(True)

    is_on_cpus = kind_of(group.devices[0]) == "CPU"

    def send_nan(entry: tf.Tensor) -> tf.Tensor:
        carried = (o for o in FORESEEABLE if o[1] != tf.bfloat16 or is_on_cpus)
        branches = [functools.partial(join, *collective, entry[2]) for collective in carried]
        return tf.switch_case(tf.cast(entry[1] - 1, tf.int32), branches)

    return sealed(send_nan, tf.TensorSpec([3], tf.int64))
