"""Runs TensorFlow's collective operations, with keys that do not depend on the caller.

TensorFlow keeps a record of each instance key for ever, and a new key costs a round trip to the
leader. The members of a group make the same calls in the same order, one at a time, so calls of
one kind and size share a key, however often each worker traces.
"""

import concurrent.futures
import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Literal, TypeVar, get_args

import tensorflow as tf

from keras_xla_dist.core.devices import kind_of
from keras_xla_dist.core.private.tf_private import NO_INLINE, tf_private

T = TypeVar("T")
Kind = Literal["sum", "gather", "scatter"]
HOST = "CPU:0"
# Far above the keys that a strategy counts through. The modulus is prime.
_FIRST_KEY, _KEY_MODULUS = 2**30, 2**30 - 35


@dataclasses.dataclass(frozen=True)
class Group:
    """A group is the devices that run collectives together, equally many in each worker."""

    devices: tuple[str, ...]  # Only this worker's devices.
    workers: int
    implementation: str = "ring"

    @property
    def size(self) -> int:
        return self.workers * len(self.devices)

    @property
    def can_scatter(self) -> bool:
        """Returns whether the group can reduce-scatter, as all can but the ring of GPUs.

        NCCL has a reduce-scatter, and the ring of CPUs has an all-to-all.
        """
        return self.implementation == "nccl" or kind_of(self.devices[0]) == "CPU"

    @property
    def key(self) -> int:
        names = self.devices
        if self.workers > 1:  # Each worker has its own task in these names.
            names = tuple(name.rpartition("device:")[2] for name in names)
        identity = f"{names} {self.workers} {self.implementation}"
        return zlib.crc32(identity.encode()) % _KEY_MODULUS + _FIRST_KEY

    def run(self, kind: Kind, device: str, flat: tf.Tensor, lane: int = 0) -> tf.Tensor:
        """Adds up the members' equally long vectors, or joins them in TensorFlow's ring order.

        A scatter gives each member, in that order, an equal part of the sum. Calls in different
        lanes never meet each other.
        """
        code = 3 * flat.dtype.as_datatype_enum + get_args(Kind).index(kind)
        code += lane * _KEY_MODULUS // 1021
        size = flat.shape.num_elements()
        if size is None:
            with tf.device(device):
                size = tf.size(flat, tf.int64)
        with tf.device(HOST):
            key = tf.cast((size * 64 + code) % _KEY_MODULUS + _FIRST_KEY, tf.int32)
        with tf.device(device):
            return _collective(self, kind, device, flat.dtype)(flat, key)


@functools.cache
def _collective(group: Group, kind: Kind, device: str, dtype: tf.DType) -> Callable[..., tf.Tensor]:
    def collective(flat: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        # No timeout: TensorFlow would start a thread that sleeps through all of it.
        arguments = {
            "input": flat,
            "group_size": group.size,
            "group_key": group.key,
            "instance_key": key,
            "ordering_token": [_ordering_token(device)],
            "communication_hint": group.implementation,
        }
        with tf.device(device):
            if kind == "sum":
                return tf.raw_ops.CollectiveReduceV2(merge_op="Add", final_op="Id", **arguments)
            if kind == "gather":
                return tf.raw_ops.CollectiveGatherV2(**arguments)
            if group.implementation == "nccl":
                scatter = tf.raw_ops.CollectiveReduceScatterV2
                return scatter(merge_op="Add", final_op="Id", **arguments)
            arguments["input"] = tf.reshape(flat, [group.size, -1])
            return tf.reduce_sum(tf.raw_ops.CollectiveAllToAllV2(**arguments), 0)

    return sealed(collective, tf.TensorSpec([None], dtype), tf.TensorSpec([], tf.int32))


@functools.cache
def _ordering_token(device: str) -> tf.Tensor:
    """Every collective on a device takes this resource, so a graph runs them one at a time."""
    return new_resource(device)


def new_resource(device: str) -> tf.Tensor:
    """Returns the bare handle of a variable, which no strategy mirrors and no region compiles."""
    with tf.init_scope(), tf.device(device):
        return tf.raw_ops.VarHandleOp(
            dtype=tf.float64, shape=None, shared_name=tf_private.anonymous_name()
        )


def sealed(function: Callable[..., T], *specs: tf.TensorSpec) -> Callable[..., T]:
    """Traces a function that runs as one operation, alike eagerly and in any graph.

    A collective meets only those in the same iteration of a loop of the same name. A function
    that is never inlined is outside every loop.
    """
    traced = tf.function(function, autograph=False, experimental_attributes={NO_INLINE: True})
    concrete = in_own_thread(lambda: traced.get_concrete_function(*specs))
    call = tf_private.call_flat.of(concrete)
    return lambda *tensors: call(list(tensors), concrete.captured_inputs)


def in_own_thread(work: Callable[[], T]) -> T:
    """Runs `work` eagerly, outside this thread's graph, scopes, tapes and hooks."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()
