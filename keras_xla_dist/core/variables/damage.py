"""Tracks the variables that a failed step has damaged, and keeps later steps from using them.

A step may fail on some replicas only, after others have written. Copies that must be equal are then
mended from the first copy. A variable of which each replica holds its own share, or whose value is
lost, is refused until it is assigned again.
"""

import ctypes
import functools
import math
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.comm.collectives import in_own_thread
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import held_by, read_variable

# By the id of the distributed variable.
_doubted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_spoiled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_lost: weakref.WeakValueDictionary[int, tf.Tensor] = weakref.WeakValueDictionary()  # Handles.
CURE = (
    "Load the weights again, from a file that has the optimizer's state too, or else set the "
    "weights and compile with a new optimizer."
)


def note(mirrored: Collection[Any], shares: Collection[Any]) -> None:
    """Notes the variables that a failed step may have left inconsistent.

    The copies of the `mirrored` variables must be equal. Each replica holds its own share of those
    in `shares`.
    """
    _doubted.update({id(variable): variable for variable in mirrored})
    for variable in shares:
        _spoiled[id(variable)] = variable
        if isinstance(variable, tf_private.DistributedVariable):  # A sharded one calls `forget`.
            vars(variable)["assign"] = functools.partial(_assign_and_forget, variable)


def forget(share: Any) -> None:
    """Clears a variable's damage, after its whole value has been assigned."""
    _spoiled.pop(id(share), None)


def replace_freed(handles: Collection[tf.Tensor]) -> None:
    """Gives each variable a buffer full of NaN, in place of the one that XLA has freed."""
    for handle in handles:
        tf.raw_ops.DisableCopyOnRead(resource=handle)
        # TensorFlow frees a buffer with its last reference, so this one must outlast the process.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(read_variable(handle)))
    for handle in handles:
        _lost[id(handle)] = handle
        with tf.device(handle.device):
            shape = tf.raw_ops.VariableShape(input=handle)
            tf.raw_ops.AssignVariableOp(resource=handle, value=tf.fill(shape, _no_value(handle)))


def mend(mirrored: Collection[Any], shares: Collection[Any], handles: Iterable[tf.Tensor]) -> None:
    """Makes mirrored copies equal again before a step, and raises if a variable's value is lost."""
    if _spoiled and any(id(variable) in _spoiled for variable in shares):
        raise RuntimeError(
            "An earlier step failed when only some replicas may have changed their share of a "
            f"variable. {CURE}"
        )
    doubted = [variable for variable in mirrored if id(variable) in _doubted] if _doubted else []
    _refuse_lost(variable.values[0].handle for variable in doubted)
    for variable in doubted:
        in_own_thread(functools.partial(_copy_the_first, variable))
        del _doubted[id(variable)]
    _refuse_lost(handles)


def _refuse_lost(handles: Iterable[tf.Tensor]) -> None:
    for handle in (one for one in handles if id(one) in _lost) if _lost else ():
        if in_own_thread(functools.partial(_is_lost, handle)):
            raise RuntimeError(
                "An earlier step ran out of memory or failed while it updated the variables, and "
                f"not all of them have been given new values since. {CURE}"
            )
        del _lost[id(handle)]


def _assign_and_forget(variable: Any, *args: Any, **kwargs: Any) -> Any:
    result = type(variable).assign(variable, *args, **kwargs)
    if tf.executing_eagerly():
        del vars(variable)["assign"]
        forget(variable)
    return result


def _no_value(handle: tf.Tensor) -> tf.Tensor:
    dtype = tf.as_dtype(held_by(handle).dtype)
    return tf.cast(dtype.max if dtype.is_integer else math.nan, dtype)


def _is_lost(handle: tf.Tensor) -> bool:
    first = tf.reshape(read_variable(handle), [-1])[:1].numpy()
    # Any value of a boolean may be its own.
    return first.dtype != bool and first.tobytes() == _no_value(handle).numpy().tobytes()


def _copy_the_first(variable: Any) -> None:
    first, *others = variable.values
    for copy in others:
        copy.assign(first)
