"""Detects writes to distributed variables that happen outside the recorded steps.

It wraps the `assign` and `scatter` methods of each watched variable. The workers then need to
compare only the variables that user code has written.
"""

import functools
import weakref
import zlib
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.private.hooks import without_autograph
from keras_xla_dist.core.record import recorder
from keras_xla_dist.core.variables.sharded import ShardedVariable

_LOGS = "_kxd_write_logs"
_WRITERS = [name for name in dir(tf.Variable) if name.startswith(("assign", "scatter_"))]


class WriteLog:
    """Holds the ids of the watched variables that were written. Without writes it costs nothing."""

    def __init__(self) -> None:
        self.written: set[int] = set()
        # A user's `tf.function` writes these, and may do so at any time without running Python.
        self.restless: set[int] = set()

    def watch(self, variable: Any) -> None:
        # Watch a replica's copy, since every write reaches it and some bypass the distributed
        # variable.
        target = variable if isinstance(variable, ShardedVariable) else variable.values[0]
        attributes: Any = vars(target)
        if _LOGS not in attributes:
            attributes[_LOGS] = weakref.WeakKeyDictionary()
            for name in _WRITERS:
                write = functools.partial(_write, weakref.ref(target), name)
                attributes[name] = without_autograph(write)
        attributes[_LOGS][self] = id(variable)


def checksum(variable: Any) -> int:
    """Returns a number that is equal on workers which have written the same value."""
    if isinstance(variable, ShardedVariable):
        return variable.assigned_checksum
    return zlib.crc32(variable.values[0].numpy().tobytes())


@without_autograph
def _write(reference: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    target = reference()
    if recorder.current() is None:
        for log, key in vars(target)[_LOGS].items():
            (log.written if tf.executing_eagerly() else log.restless).add(key)
    return getattr(type(target), method)(target, *args, **kwargs)
