"""Notices which of some distributed variables are written outside the recorded steps."""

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
    """Holds variables by their ids. Asking it costs nothing while none has been written."""

    def __init__(self) -> None:
        self.written: set[int] = set()
        # A `tf.function` of the user's writes these, and may run at any time without Python.
        self.restless: set[int] = set()

    def watch(self, variable: Any) -> None:
        # Every way to write a distributed variable ends at its copies, and not all pass through it.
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
