"""A variable of which each replica holds one block, and which reads and assigns whole values."""

import contextlib
import contextvars
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm.collectives import HOST, in_own_thread
from keras_xla_dist.core.comm.team import Team
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.errors import WorkerError

_TOPIC = "sharded optimizer state, which all workers must read or save together"
_is_recorded = contextvars.ContextVar("is_recorded", default=False)


@contextlib.contextmanager
def recorded_as_whole() -> Iterator[None]:
    """Lets a graph use a sharded variable, as if its first block were all of it."""
    token = _is_recorded.set(True)
    try:
        yield
    finally:
        _is_recorded.reset(token)


def block_width(size: int, replicas: int) -> int:
    """Returns the length of every block but the last, which has the rest."""
    return -(-size // replicas)


class ShardedVariable(tf.Variable):
    """Whole values exist only on the host. A recorded step gets the blocks, as a placement.

    Args:
        fill: Makes a block's first value from its shape.
    """

    def __init__(
        self,
        replicas: Replicas,
        team: Team,
        spec: tf.TensorSpec,
        axis: int,
        fill: Callable[[list[int]], tf.Tensor],
    ) -> None:
        self.distribute_strategy = replicas.strategy
        self.axis = axis
        self._replicas, self._team, self._spec = replicas, team, spec
        self._width = block_width(spec.shape[axis], replicas.count)
        self._on_host: np.ndarray | None = None
        # The checksum of the last whole value that this worker was given, and the chief's value.
        self._assigned: tuple[int, np.ndarray | None] = -1, None
        self.values = in_own_thread(lambda: list(self._new_blocks(fill)))
        tf_private.container.set(self.handle, weakref.ref(self))

    @property
    def name(self) -> str:
        return f"{self._spec.name}:0"

    @property
    def shape(self) -> tf.TensorShape:
        return self._spec.shape

    @property
    def dtype(self) -> tf.DType:
        return self._spec.dtype

    @property
    def device(self) -> str:
        return self.values[0].device

    @property
    def trainable(self) -> bool:
        return False

    @property
    def handle(self) -> tf.Tensor:
        return self.values[0].handle

    @property
    def longest_block(self) -> list[int]:
        return self._shape_with(self._width)

    @property
    def assigned_checksum(self) -> int:
        """That of the whole value which this worker was last given, until the workers compare."""
        return self._assigned[0]

    def forget_assignment(self) -> None:
        self._assigned = -1, None

    def __repr__(self) -> str:
        return f"<ShardedVariable '{self.name}' shape={self.shape} dtype={self.dtype.name}>"

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.read_value(), dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def value(self) -> tf.Tensor:
        return self.read_value()

    def read_value(self) -> tf.Tensor:
        if self._is_in_graph():
            value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
            value.set_shape(self.shape)
            return value
        with tf.device(HOST):
            return tf.constant(self.numpy())

    def numpy(self) -> np.ndarray:
        if self._on_host is not None:
            return self._on_host
        if self._team.size == 1:
            return self._own_blocks()
        try:
            self.align()
            parts = self._team.gather_bytes(self._own_blocks().tobytes(), _TOPIC)
        except WorkerError as error:
            raise WorkerError(
                "Each worker holds only a part of the sharded optimizer state, and not all have "
                "joined this read or save of it. Call `save` or `save_weights` on every worker, "
                f"and give all the same `ModelCheckpoint`. {error}"
            ) from error
        return np.concatenate(list(map(self._from_bytes, parts)), self.axis)

    def assign(self, value: Any, *args: Any, **kwargs: Any) -> "ShardedVariable":
        return self.write("AssignVariableOp", value)

    def assign_add(self, delta: Any, *args: Any, **kwargs: Any) -> "ShardedVariable":
        return self.write("AssignAddVariableOp", delta)

    def assign_sub(self, delta: Any, *args: Any, **kwargs: Any) -> "ShardedVariable":
        return self.write("AssignSubVariableOp", delta)

    def write(self, op_type: str, value: Any) -> "ShardedVariable":
        if self._is_in_graph():
            value = tf.convert_to_tensor(value, self.dtype)
            getattr(tf.raw_ops, op_type)(resource=self.handle, value=value)
            return self
        with tf.device(HOST):
            whole = tf.convert_to_tensor(value, self.dtype).numpy()
        self.shape.assert_is_compatible_with(whole.shape)
        # `strategy.extended.update` calls its function once for each replica.
        updated = tf_private.updated_replica()
        self._write_blocks(op_type, whole, updated)
        if self._team.size > 1 and updated is None and op_type == "AssignVariableOp":
            self._assigned = zlib.crc32(whole.tobytes()), whole if self._team.is_chief else None
        return self

    def align(self) -> None:
        """Gives all workers their blocks of a value that only the chief was given, as by a load."""
        checksums = self._team.gather_integers([self._assigned[0]], _TOPIC)[:, 0]
        (_, whole), self._assigned = self._assigned, (-1, None)
        if checksums[0] >= 0 and len(set(checksums)) > 1:
            message = b"" if whole is None else whole.tobytes()
            chiefs = self._from_bytes(self._team.gather_bytes(message, _TOPIC)[0])
            self._write_blocks("AssignVariableOp", chiefs, None)
        elif len(set(checksums)) > 1:
            raise ValueError(
                "Sharded optimizer state was loaded or assigned on some workers, but not on the "
                "chief. Load it on all workers, or on the chief alone."
            )

    @contextlib.contextmanager
    def readable_alone(self, keeps: bool) -> Iterator[None]:
        """All workers enter this together. Those that pass `keeps` can then read by themselves."""
        before, self._on_host = self._on_host, self.numpy()
        self._on_host = self._on_host if keeps else before
        try:
            yield
        finally:
            self._on_host = before

    def _new_blocks(self, fill: Callable[[list[int]], tf.Tensor]) -> Iterator[tf.Variable]:
        for replica, device in enumerate(self._replicas.devices, self._replicas.first_id):
            length = min(self._width, self.shape[self.axis] - replica * self._width)
            with tf.device(device):
                block = fill(self._shape_with(length))
                yield tf.Variable(block, trainable=False, shape=self._shape_with(None))

    def _write_blocks(self, op_type: str, whole: np.ndarray, only: int | None) -> None:
        blocks = np.split(whole, self._width * np.arange(1, self._replicas.count), self.axis)
        for index, variable in enumerate(self.values):
            if only in (None, index):
                with tf.device(variable.device):
                    block = tf.constant(blocks[self._replicas.first_id + index])
                    getattr(tf.raw_ops, op_type)(resource=variable.handle, value=block)

    def _own_blocks(self) -> np.ndarray:
        return np.concatenate([block.numpy() for block in self.values], self.axis)

    def _from_bytes(self, data: bytes) -> np.ndarray:
        return np.frombuffer(data, self.dtype.as_numpy_dtype).reshape(self._shape_with(-1))

    def _shape_with(self, length: Any) -> list[Any]:
        return [length if axis == self.axis else size for axis, size in enumerate(self.shape)]

    def _is_in_graph(self) -> bool:
        if not tf.executing_eagerly() and not _is_recorded.get():
            raise RuntimeError(
                f"'{self.name}' is sharded, so a `tf.function` of your own cannot use it. Use it "
                "eagerly or in the model's `train_step`, or compile with `Options(shard=None)`."
            )
        return not tf.executing_eagerly()
