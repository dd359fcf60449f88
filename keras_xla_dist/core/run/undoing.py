"""Keeps what a step's first run overwrites, so that a failure of that run leaves no trace.

XLA does not update a variable in place while its value is held elsewhere on the device, so such a
variable also survives a region that runs out of memory. One that is copied to the host does not.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.comm.collectives import HOST
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Region
from keras_xla_dist.core.replicas import held_by, is_variable, read_variable
from keras_xla_dist.core.run.interpreter import Frame

_SMALL = 2**18  # A variable of up to this many bytes is always worth keeping.


class Undo:
    """Backs up the small variables that `regions` write, and some large ones.

    Args:
        is_strict: Whether to keep all that is written before the last compiled region, which XLA
            may still refuse.
        spare: The host keeps the large variables if all that is written fits in these bytes.
    """

    def __init__(
        self, regions: Sequence[Region], frames: Sequence[Frame], is_strict: bool, spare: int
    ) -> None:
        compiled = [index for index, region in enumerate(regions) if region.lane is Lane.XLA]
        early = _written(regions[: max(compiled, default=0)]) if is_strict else {}
        written = _written(regions)
        self._kept: list[tuple[tf.Tensor, tf.Tensor]] = []
        self.on_device: dict[int, tf.Tensor] = {}  # The values kept there, by the id of a handle.
        for frame in frames:
            handles = {key: frame.value(tensor) for key, tensor in written.items()}
            sizes = {key: bytes_of(one) for key, one in handles.items() if is_variable(one)}
            for key, size in sizes.items():
                if key in early or 0 < size <= _SMALL:
                    value = self.on_device[id(handles[key])] = read_variable(handles[key])
                    self._kept.append((handles[key], value))
                elif size and sum(sizes.values()) <= spare:
                    value = read_variable(handles[key])
                    with tf.device(HOST):
                        self._kept.append((handles[key], tf.raw_ops.DeepCopy(x=value)))

    def covers(self, handles: set[int]) -> bool:
        return handles <= {id(handle) for handle, _ in self._kept}

    def restore(self) -> None:
        for handle, value in self._kept:
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defers Ctrl-C to the end of the block, so that no update changes only some of the weights."""
    # No signal reaches another thread, and Python cannot put back a handler that C has set.
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    received: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if received:
            signal.raise_signal(signal.SIGINT)


def bytes_of(handle: tf.Tensor) -> int:
    """Returns a variable's size in bytes, or 0 if its size is unknown."""
    held: Any = held_by(handle)
    return (tf.TensorShape(held.shape).num_elements() or 0) * tf.as_dtype(held.dtype).size


def _written(regions: Sequence[Region]) -> dict[int, tf.Tensor]:
    return {id(t): t for region in regions for t in region.writes}
