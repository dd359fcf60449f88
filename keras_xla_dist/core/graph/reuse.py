"""Reuses the sizes and scalars that a step has computed before, instead of adding operations.

Most of a recorded graph is shapes and small integer constants, and an optimizer works out its rate
and its corrections anew for each variable. Making an operation is slow, and every later stage would
spend its time on each copy too.
"""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.private.tf_private import tf_private

_ON_SIZES = frozenset({"Shape", "StridedSlice", "Pack", "InvertPermutation"})
_ON_SCALARS = frozenset("AddV2 Cast Mul Pow ReadVariableOp RealDiv Sqrt Sub".split())
_MOST_ENTRIES = 8

# Each optimizer update sets a new object, so it reuses no tensor that the step's own code has.
_update: contextvars.ContextVar[object] = contextvars.ContextVar("update", default=None)


@contextlib.contextmanager
def of_scalars() -> Iterator[None]:
    """Extends reuse to float scalars, for the length of one optimizer update.

    No tape may watch such a scalar, since the tape would see the uses of all its merged copies.
    """
    token = _update.set(object())
    try:
        yield
    finally:
        _update.reset(token)


@contextlib.contextmanager
def of_constants() -> Iterator[None]:
    """Makes each small integer constant once in a graph."""
    known: dict[Hashable, tf.Tensor] = {}

    def constant(original: Any, value: Any, *args: Any, **of_a_capture: Any) -> tf.Tensor:
        if of_a_capture or args[1] is not None or (content := _content(value)) is None:
            return original(value, *args, **of_a_capture)
        dtype = args[0] and tf.as_dtype(args[0])  # `args` are the dtype and the shape.
        key = tf.compat.v1.get_default_graph(), _update.get(), content, dtype
        if (found := known.get(key)) is None:
            found = original(value, *args)
            known.update({key: found} if found.dtype.is_integer or _update.get() else {})
        return found

    with tf_private.graph_constant.hooked(constant):
        yield


@contextlib.contextmanager
def of_results() -> Iterator[None]:
    """Makes each operation on sizes once in a graph. In an update, it does so for scalars too."""
    known: dict[Hashable, Any] = {}  # Keeps the arguments alive, so that their ids are not reused.
    reads: dict[Hashable, Any] = {}

    def apply(original: Any, kind: str, name: Any = None, **arguments: Any) -> Any:
        if kind in _ON_SIZES or (kind in _ON_SCALARS and _update.get()):
            contents = tuple(_content(value, with_tensors=True) for value in arguments.values())
            key = tf.compat.v1.get_default_graph(), _update.get(), kind, contents
            made = reads if kind == "ReadVariableOp" else known
            if key in made:
                return made[key][0]
            *_, op, (result,) = found = original(kind, name, **arguments)
            is_small = result.shape.rank in ((0, 1) if result.dtype.is_integer else (0,))
            is_of_sizes = kind not in _ON_SIZES or result.dtype.is_integer
            if None not in contents and is_small and is_of_sizes and not op.device:
                made[key] = found, arguments
            return found
        *_, op, _ = found = original(kind, name, **arguments)
        is_large_write = kind in op_facts.VARIABLE_ASSIGNMENTS and op.inputs[1].shape.rank
        if op_facts.is_stateful(kind) and not (kind in op_facts.VARIABLE_READS or is_large_write):
            reads.clear()
        return found

    with tf_private.apply_op.hooked(apply):
        yield


def _content(value: Any, with_tensors: bool = False) -> Hashable:
    """Returns a key that is equal for equal small values, or None for any other value."""
    if isinstance(value, bool | int | float | tf.DType):
        return type(value).__name__, repr(value)
    if isinstance(value, tf.Tensor):
        return id(value) if with_tensors else None
    if isinstance(value, list | tuple) and len(value) <= _MOST_ENTRIES:
        entries = tuple(_content(entry, with_tensors) for entry in value)
        return None if None in entries else entries
    if isinstance(value, np.ndarray | np.generic) and value.size <= _MOST_ENTRIES:
        return (value.dtype, value.shape, value.tobytes()) if value.dtype.kind in "if" else None
    return None
