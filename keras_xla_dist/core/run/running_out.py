"""Keeps the process alive when a compiled region runs out of memory.

XLA updates a variable in place by taking over its buffer. If the region then fails, XLA frees that
buffer, but the variable still points at it. Reading the variable would give garbage, and assigning
it would free the buffer again, which aborts the process. So this module tracks which regions were
running at a failure, and `damage.replace_freed` takes the freed buffers away from their variables.
"""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.comm.collectives import in_own_thread
from keras_xla_dist.core.run.functions import RegionFunction

# XLA reports these as unknown or internal errors when it tunes or loads a GPU's kernels.
_LACKS_MEMORY = re.compile(r"out[ _]of[ _]memory|ALLOC_FAILED|allocation failed", re.IGNORECASE)
_WHILE_TUNING = re.compile(
    r"autotun|failed to profile|Failed to determine best|All algorithms tried", re.IGNORECASE
)


def as_exhaustion(error: BaseException) -> tf.errors.ResourceExhaustedError | None:
    """Returns `error` as a `ResourceExhaustedError` if a lack of memory caused it, else None."""
    if isinstance(error, tf.errors.ResourceExhaustedError):
        return error
    is_disguised = isinstance(error, tf.errors.UnknownError | tf.errors.InternalError)
    if not is_disguised or not _LACKS_MEMORY.search(str(error)):
        return None
    exhaustion = tf.errors.ResourceExhaustedError(None, None, str(error))
    exhaustion.__cause__ = error
    return exhaustion


def came_while_compiling(error: tf.errors.ResourceExhaustedError) -> bool:
    """Returns whether XLA ran out before it had taken over any variable's buffer."""
    return bool(_WHILE_TUNING.search(error.message))


class RunningUpdates:
    """Says, after a graph has failed, which variables its compiled regions were updating.

    The error does not name every region that failed. So the graph raises a flag before each region
    that writes variables, and lowers it when the last part of that update has ended.
    """

    def __init__(self) -> None:
        self._flags: dict[tuple[RegionFunction, str], tuple[tf.Variable, Sequence[tf.Tensor]]] = {}
        self._raised: dict[str, list[tf.Tensor]] = {}  # By device, in the graph being built.

    def call(
        self,
        function: RegionFunction,
        arguments: Sequence[tf.Tensor],
        device: str,
        written: Sequence[tf.Tensor],
    ) -> tuple[list[tf.Tensor], Any]:
        """Adds a call of `function` to the graph. `written` are one replica's eager handles."""
        if (function, device) not in self._flags:
            self._flags[function, device] = in_own_thread(lambda: _new_flag(device)), written
        handle = self._flags[function, device][0].handle
        # Sizes come from the host, and are there before the step begins.
        awaited = [tensor for tensor in arguments if tensor.dtype not in (tf.resource, tf.int32)]
        with tf.control_dependencies(list(filter(tf.is_symbolic_tensor, awaited))):
            raised = tf.raw_ops.AssignVariableOp(resource=handle, value=True)
        with tf.control_dependencies([raised]):
            results, op = function(arguments)
        self._raised.setdefault(device, []).append(handle)
        return results, op

    def end(self, device: str, after: Sequence[Any]) -> None:
        """Lowers the flags of a whole update, once the operations `after` have run."""
        for flag in self._raised.pop(device, ()):
            with tf.device(device), tf.control_dependencies(after):
                tf.raw_ops.AssignVariableOp(resource=flag, value=False)

    def interrupted(self) -> list[tf.Tensor]:
        """Returns the handles that unfinished regions were writing, and lowers their flags."""
        handles: list[tf.Tensor] = []
        for flag, written in self._flags.values():
            if flag.numpy():
                handles += written
                flag.assign(False)
        return handles


def _new_flag(device: str) -> tf.Variable:
    with tf.device(device):
        return tf.Variable(False, trainable=False)
