"""Defines a variable that is sharded among the replicas, but reads and assigns whole values.

Each replica holds one block along one axis. An eager read joins the blocks on the host, and an
eager write divides the value. A recorded step sees a whole variable, and the partitioner then
rewrites it to work on blocks.
"""

import contextlib
import contextvars
import copy
import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm.collectives import HOST, in_own_thread
from keras_xla_dist.core.comm.team import Team
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.variables import damage, whole_values
from keras_xla_dist.core.variables.blocks import block_width
from keras_xla_dist.errors import WorkerError

_TOPIC = "sharded variables, which all workers must read or save together"
_is_recorded = contextvars.ContextVar("is_recorded", default=False)


@contextlib.contextmanager
def recorded_as_whole() -> Iterator[None]:
    """Lets a graph use a sharded variable, as if its first block were all of it."""
    token = _is_recorded.set(True)
    try:
        yield
    finally:
        _is_recorded.reset(token)


class ShardedVariable(tf.Variable):
    """A sharded variable has one block on each replica. Whole values exist only on the host.

    The argument `first` is the whole initial value, or a function that makes a block's initial
    value from its shape.
    """

    def __init__(
        self,
        replicas: Replicas,
        team: Team,
        spec: tf.TensorSpec,
        axis: int,
        first: tf.Tensor | Callable[[list[int]], tf.Tensor],
        trainable: bool = False,
    ) -> None:
        self.distribute_strategy = replicas.strategy
        self.axis = axis
        self.before_read: Callable[[], Any] = lambda: None
        self._replicas, self._team, self._spec, self._is_trained = replicas, team, spec, trainable
        self._width = block_width(spec.shape[axis], replicas.count)
        self._assigned: whole_values.Assignment | None = None
        self.values = in_own_thread(lambda: list(self._new_blocks(first)))
        self._handle = in_own_thread(self._handle_of_the_whole)
        for handle in self._handle, self.values[0].handle:
            tf_private.container.set(handle, weakref.ref(self))
        tf_private.variable_strategy.set(self, replicas.strategy)
        tf_private.acts_as_variable.set(self, True)
        tf_private.variable_id.set(self, tf_private.variable_id.of(self.values[0]))
        if not callable(first):
            self._note_assignment(first)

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
        return self._is_trained

    @property
    def constraint(self) -> None:
        return None

    @property
    def aggregation(self) -> tf.VariableAggregation:
        return tf.VariableAggregation.NONE

    @property
    def synchronization(self) -> tf.VariableSynchronization:
        return tf.VariableSynchronization.AUTO

    @property
    def handle(self) -> tf.Tensor:
        return self._handle

    @property
    def longest_block(self) -> list[int]:
        return self._shape_with(self._width)

    @property
    def assigned_checksum(self) -> int:
        """Returns the checksum of this worker's last assignment, or -1 once `align` has run."""
        return self._assigned.checksum if self._assigned else -1

    def forget_assignment(self) -> None:
        self._assigned = None

    def __repr__(self) -> str:
        return f"<ShardedVariable '{self.name}' shape={self.shape} dtype={self.dtype.name}>"

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.read_value(), dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def value(self) -> tf.Tensor:
        return self.read_value()

    def read_value(self) -> tf.Tensor:
        tf_private.variable_accessed(self)
        if tf.executing_eagerly():
            value = self._whole()
            tf_private.record_operation("ReadVariableOp", [value], [self.handle], lambda g: [g])
            return value
        if _is_recorded.get():
            value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        else:  # Keras traces layers for their shapes, in graphs that never run.
            value = tf.numpy_function(functools.partial(_refuse, self.name), [], self.dtype)
        value.set_shape(self.shape)
        return value

    def numpy(self) -> np.ndarray:
        if self._team.size == 1:
            return self._own_blocks()
        try:
            self.before_read()
            self.align()
            width = self._width * len(self.values)
            own = np.moveaxis(self._own_blocks(), self.axis, 0)
            size = width * math.prod(own.shape[1:]) * self.dtype.size
            rows = whole_values.joined(self._team, own, size, self._topic)
        except WorkerError as error:
            raise WorkerError(
                f"Each worker holds only a part of the sharded variable '{self.name}', and not all "
                "have joined this read or save of it. Call `save`, `get_weights`, `generate` or "
                "the model itself on every worker, and give all the same `ModelCheckpoint`. "
                f"{error}"
            ) from error
        whole = rows.reshape(-1).view(own.dtype).reshape(-1, *own.shape[1:])
        return np.ascontiguousarray(np.moveaxis(whole[: self.shape[self.axis]], 0, self.axis))

    def assign(self, value: Any, *args: Any, **kwargs: Any) -> "ShardedVariable":
        return self.write("AssignVariableOp", value)

    def assign_add(self, delta: Any, *args: Any, **kwargs: Any) -> "ShardedVariable":
        return self.write("AssignAddVariableOp", delta)

    def assign_sub(self, delta: Any, *args: Any, **kwargs: Any) -> "ShardedVariable":
        return self.write("AssignSubVariableOp", delta)

    def scatter_add(self, sparse_delta: Any, *args: Any, **kwargs: Any) -> "ShardedVariable":
        return self.assign_add(self._spread(sparse_delta.values, sparse_delta.indices))

    def scatter_sub(self, sparse_delta: Any, *args: Any, **kwargs: Any) -> "ShardedVariable":
        return self.assign_sub(self._spread(sparse_delta.values, sparse_delta.indices))

    def scatter_update(self, sparse_delta: Any, *args: Any, **kwargs: Any) -> "ShardedVariable":
        indices = tf.reshape(sparse_delta.indices, [-1])
        rows = tf.reshape(sparse_delta.values, [-1, *self.shape[1:]])
        places = tf.range(tf.size(indices))
        last = tf.gather(tf.math.unsorted_segment_max(places, indices, self.shape[0]), indices)
        is_last = tf.reshape(tf.equal(last, places), [-1] + [1] * (self.shape.rank - 1))
        new = self._spread(tf.where(is_last, rows, tf.zeros((), self.dtype)), indices)
        is_new = self._spread(tf.ones_like(rows, tf.float32), indices) > 0
        return self.assign(tf.where(is_new, new, self.read_value()))

    def scatter_nd_add(self, indices: Any, updates: Any, name: Any = None) -> "ShardedVariable":
        return self.assign(tf.tensor_scatter_nd_add(self.read_value(), indices, updates))

    def scatter_nd_sub(self, indices: Any, updates: Any, name: Any = None) -> "ShardedVariable":
        return self.assign(tf.tensor_scatter_nd_sub(self.read_value(), indices, updates))

    def scatter_nd_update(self, indices: Any, updates: Any, name: Any = None) -> "ShardedVariable":
        return self.assign(tf.tensor_scatter_nd_update(self.read_value(), indices, updates))

    @tf_private.assign_to_slice.overriding
    def _assign_to_slice(self, value: Any, **place: Any) -> "ShardedVariable":
        value = tf.convert_to_tensor(value, self.dtype)
        update = tf.raw_ops.TensorStridedSliceUpdate
        return self.assign(update(input=self.read_value(), value=value, **place))

    def _refuse_a_scatter(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"'{self.name}' cannot be sharded, because the step uses a scatter operation that "
            "sharded variables do not support. Compute the new value, and `assign` it."
        )

    scatter_mul = scatter_div = scatter_min = scatter_max = batch_scatter_update = _refuse_a_scatter

    def write(self, op_type: str, value: Any) -> "ShardedVariable":
        """Applies the assignment operation `op_type`, given a value of the whole shape."""
        if not tf.executing_eagerly():
            if not _is_recorded.get():
                _refuse(self.name)
            value = tf.convert_to_tensor(value, self.dtype)
            getattr(tf.raw_ops, op_type)(resource=self.handle, value=value)
            return self
        with tf.device(HOST):
            whole = tf.convert_to_tensor(value, self.dtype)
        self.shape.assert_is_compatible_with(whole.shape)
        # `strategy.extended.update` calls its function once for each replica.
        updated = tf_private.updated_replica()
        if updated is None and op_type != "AssignVariableOp" and self._team.size > 1:
            # Workers compare only whole values, so a change to one worker's blocks would be missed.
            with tf.device(HOST):
                change = -whole if op_type == "AssignSubVariableOp" else whole
                return self.assign(self._whole() + change)
        self._write_blocks(op_type, whole, updated)
        if updated is None and op_type == "AssignVariableOp":
            self._note_assignment(whole)
            damage.forget(self)
        return self

    def align(self) -> None:
        """Gives all workers their blocks of a value that only the chief was given, as by a load."""
        checksums = self._team.gather_integers([self.assigned_checksum], self._topic)[:, 0]
        assigned, self._assigned = self._assigned, None
        if checksums[0] >= 0 and len(set(checksums)) > 1:
            size = self.shape.num_elements() * self.dtype.size
            own = assigned.read() if assigned else None
            data = whole_values.chiefs(self._team, own, size, self._topic)
            with tf.device(HOST):
                whole = tf.constant(data.view(self.dtype.as_numpy_dtype).reshape(self.shape))
            self._write_blocks("AssignVariableOp", whole, None)
        elif len(set(checksums)) > 1:
            raise ValueError(
                f"The sharded variable '{self.name}' was loaded or assigned on some workers, but "
                "not on the chief. Load it on all workers, or on the chief alone."
            )

    @functools.cached_property
    def _topic(self) -> str:
        return f"{_TOPIC} (one of shape {self.shape})"

    def _note_assignment(self, whole: tf.Tensor) -> None:
        if self._team.size > 1:
            self._assigned = whole_values.Assignment(np.asarray(whole), self._team.is_chief)

    def _whole(self) -> tf.Tensor:
        with tf.device(HOST), tf_private.stop_recording():
            if self._team.size > 1:
                return tf.constant(self.numpy())
            return tf.concat([block.read_value() for block in self.values], self.axis)

    def _spread(self, rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        """Returns sparse rows as a dense tensor. In a step, each replica makes only its block."""
        return tf.math.unsorted_segment_sum(rows, indices, self.shape[0])

    def _handle_of_the_whole(self) -> tf.Tensor:
        """Returns the first block's handle, with the whole shape that a recording must see."""
        own = self.values[0].handle
        described = copy.deepcopy(tf_private.handle_data.of(own))
        described.shape_and_type[0].shape.CopyFrom(self.shape.as_proto())
        with tf.device(own.device):
            handle = tf.raw_ops.Identity(input=own)
        tf_private.handle_data.set(handle, described)
        return handle

    def _new_blocks(self, first: Any) -> Iterator[tf.Variable]:
        for replica, device in enumerate(self._replicas.devices, self._replicas.first_id):
            with tf.device(device):
                shape = self._shape_with(self._length(replica))
                block = first(shape) if callable(first) else self._block(first, replica)
                yield tf.Variable(block, trainable=False, shape=self._shape_with(None))

    def _write_blocks(self, op_type: str, whole: tf.Tensor, only: int | None) -> None:
        for index, variable in enumerate(self.values):
            if only in (None, index):
                block = self._block(whole, self._replicas.first_id + index)
                with tf.device(variable.device):
                    getattr(tf.raw_ops, op_type)(resource=variable.handle, value=block)

    def _block(self, whole: tf.Tensor, replica: int) -> tf.Tensor:
        begin = [replica * self._width * (axis == self.axis) for axis in range(self.shape.rank)]
        with tf.device(HOST):  # A mere slice would keep the whole alive.
            block = tf.slice(whole, begin, self._shape_with(self._length(replica)))
            return tf.raw_ops.DeepCopy(x=block)

    def _length(self, replica: int) -> int:
        return min(self._width, self.shape[self.axis] - replica * self._width)

    def _own_blocks(self) -> np.ndarray:
        return np.concatenate([np.asarray(block.value()) for block in self.values], self.axis)

    def _shape_with(self, length: Any) -> list[Any]:
        return [length if axis == self.axis else size for axis, size in enumerate(self.shape)]


def _refuse(name: str) -> None:
    raise RuntimeError(
        f"'{name}' is sharded, so a `tf.function` of your own cannot use it. Use it eagerly, in "
        "the steps of a model that `kxd.accelerate` was given, or in a `kxd.function`."
    )


@contextlib.contextmanager
def served_to_the_chief(team: Team, variables: Sequence[ShardedVariable]) -> Iterator[None]:
    """Lets the chief read sharded variables by itself. All workers must enter this context.

    The other workers answer the chief's reads as they leave it.
    """

    def ask(index: int = -1) -> int:
        return int(team.gather_integers([index], f"{_TOPIC} (for the chief)")[0, 0])

    if team.size == 1 or not variables:
        yield
    elif team.is_chief:
        for index, variable in enumerate(variables):
            variable.before_read = functools.partial(ask, index)
        try:
            yield
        finally:
            for variable in variables:
                variable.before_read = lambda: None
            # After a `WorkerError` the others are gone.
            if not isinstance(sys.exception(), WorkerError):
                ask()
    else:
        yield
        while (index := ask()) >= 0:
            variables[index].numpy()
