"""Describes where the replicas of a strategy are, and which copy of a variable each one uses.

`Replicas` gives the same view of every kind of strategy. The functions below it inspect the
resource handles that a graph captures.
"""

import contextlib
import dataclasses
import functools
import weakref
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.devices import kind_of
from keras_xla_dist.core.private.tf_private import tf_private


@dataclasses.dataclass(frozen=True)
class Replicas:
    """Describes the replicas of a strategy, as this process sees them."""

    strategy: tf.distribute.Strategy
    devices: tuple[str, ...]  # The devices of this process's replicas.
    count: int  # The number of replicas in all processes.
    first_id: int

    @classmethod
    def of(cls, strategy: tf.distribute.Strategy, default_device: str = "") -> "Replicas":
        if strategy is tf_private.default_strategy():
            with tf.init_scope():
                return cls(strategy, (default_device or tf.zeros([1]).device,), 1, 0)
        first_id = 0
        if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            first_id = tf_private.global_replica_id.of(strategy.extended)(0)
        devices = tuple(strategy.extended.worker_devices)
        return cls(strategy, devices, strategy.num_replicas_in_sync, first_id)

    @property
    def has_strategy(self) -> bool:
        return self.strategy is not tf_private.default_strategy()

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return self.strategy.scope() if self.has_strategy else contextlib.nullcontext()

    @property
    def worker_count(self) -> int:
        return self.count // len(self.devices)

    @property
    def worker_index(self) -> int:
        return self.first_id // len(self.devices)

    @functools.cached_property
    def device_type(self) -> str:
        return kind_of(self.devices[0])

    @property
    def have_own_memory(self) -> bool:
        """Returns whether a batch must be copied from the host to reach the replicas."""
        return self.device_type != "CPU"

    def read_each_other(self, collective: str) -> bool:
        """Returns whether the replicas read each other's tensors in place, with no collective.

        `collective` is the value of `Options.collective`.
        """
        return collective == "auto" and not self.have_own_memory and self.worker_count == 1

    @property
    def mirrors_variables(self) -> bool:
        """Returns whether the strategy gives each replica a copy of each variable."""
        kinds = tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy
        return isinstance(self.strategy, kinds)

    @property
    def scatters_in_order(self) -> bool:
        """Returns whether a scatter adds repeated indices in the same order on every replica."""
        return self.device_type == "CPU"

    @property
    def use_collectives(self) -> bool:
        """Returns whether the strategy uses collectives, and not other `cross_device_ops`."""
        route = tf_private.cross_device_ops.of(self.strategy.extended, None)
        return self.worker_count > 1 or isinstance(route, tf_private.CollectiveAllReduce)

    @property
    def chosen_collective(self) -> str:
        """Returns "ring" if the strategy's `communication_options` ask for it, else "auto"."""
        if not isinstance(self.strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return "auto"  # No other strategy takes these options from the user.
        options = tf_private.communication_options.of(self.strategy.extended)
        return "ring" if options.implementation.name == "RING" else "auto"

    def copies(self, captured: tf.Tensor) -> list[tf.Tensor]:
        """Returns each local replica's counterpart of a tensor that the first one captured."""
        variable = distributed_variable(captured)
        if variable is None or variable.distribute_strategy is not self.strategy:
            return [captured] * len(self.devices)
        return [copy.handle for copy in variable.values]

    def own(self, handle: tf.Tensor) -> bool:
        """Returns whether every replica has this variable on its own device, as XLA requires."""
        devices = (copy.device for copy in self.copies(handle))
        return is_variable(handle) and all(map(same_device, devices, self.devices))

    def share(self, handle: tf.Tensor) -> bool:
        """Returns whether several replicas use one copy of this variable."""
        copies = self.copies(handle)
        return is_variable(handle) and len(copies) > 1 and copies[0] is copies[1]


def distributed_variable(handle: tf.Tensor) -> Any:
    """Returns the variable of which `handle` is one replica's copy, or None."""
    reference = tf_private.container.of(handle, None)
    return reference and reference()


def link_copies(variable: Any) -> None:
    """Lets `distributed_variable` find `variable` even if it was made inside a `tf.function`."""
    if isinstance(variable, tf_private.DistributedVariable):
        tf_private.container.set(variable.values[0].handle, weakref.ref(variable))


def is_variable(handle: tf.Tensor) -> bool:
    """Returns whether a handle is a variable's. Tables, iterators and writers carry no shape."""
    description = tf_private.handle_data.of(handle, None)
    return handle.dtype == tf.resource and bool(description and description.shape_and_type)


def held_by(handle: tf.Tensor) -> Any:
    """Returns the `shape` and `dtype` of a variable, as protocol buffers spell them."""
    return tf_private.handle_data.of(handle).shape_and_type[0]


def read_variable(handle: tf.Tensor) -> tf.Tensor:
    """Reads the variable behind an eager handle. The result shares the variable's buffer."""
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=held_by(handle).dtype)


@functools.cache
def same_device(first: str, second: str) -> bool:
    def place(device: str) -> tuple[Any, ...]:
        spec = tf.DeviceSpec.from_string(device)
        return spec.job or "localhost", spec.task or 0, spec.device_type, spec.device_index or 0

    return place(first) == place(second)
