"""Moves tensors between replicas. Each method takes and returns a value per local replica."""

from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.hooks import hooked
from keras_xla_dist.core.planning.buckets import Packing
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.running.collectives import Collectives
from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.options import Options

# Two terms add up alike in either order. With more, replicas might round differently.
_MOST_READERS = 2


class Transport:
    """The strategy's own collectives, or plain reads where the replicas share their memory."""

    def __init__(self, replicas: Replicas, options: Options) -> None:
        self._replicas = replicas
        if options.collective == "nccl" and replicas.device_type != "GPU":
            raise ValueError(
                f'`Options(collective="nccl")` needs GPUs, but the replicas are on '
                f'{replicas.device_type}s. Use `Options(collective="auto")`.'
            )
        self.shares_memory = (
            options.collective == "auto"
            and replicas.device_type == "CPU"
            and replicas.worker_count == 1
        )
        reads_in_place = self.shares_memory and replicas.count <= _MOST_READERS
        readers = replicas.count if reads_in_place else 0
        self.packing = Packing(options.bucket_bytes, self.shares_memory, readers)
        implementations = tf.distribute.experimental.CommunicationImplementation
        use_nccl = options.collective == "nccl" or (
            options.collective == "auto" and _has_whole_gpus(replicas)
        )
        self._options = tf.distribute.experimental.CommunicationOptions(
            implementation=implementations.NCCL if use_nccl else implementations.RING,
            timeout_seconds=options.timeout if replicas.worker_count > 1 else None,
        )
        self._workers = Collectives(replicas, self._options) if replicas.worker_count > 1 else None

    def sum(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if self._workers:
            return self._workers.sum(parts)
        if self.shares_memory:
            with tf.device(self._replicas.devices[0]):
                return [tf.add_n(list(parts))] * len(parts)
        value = self._per_replica(parts)
        extended = self._replicas.strategy.extended
        # A key for each call of a graph would cost Python time, and a record that is never freed.
        # One for each place in the graph needs that place to keep its shape.
        has_own_key = parts[0].shape.is_fully_defined()
        with hooked(
            tf_private.CollectiveLauncher,
            "_use_unique_instance_key",
            lambda original, launcher: not has_own_key and original(launcher),
        ):
            return self._local(extended.reduce_to("SUM", value, value, self._options))

    def gather(self, parts: Sequence[Sequence[tf.Tensor]]) -> Sequence[Sequence[tf.Tensor]]:
        """Concatenates each of the replicas' tensors along its first axis."""
        if self._workers:
            return self._workers.gather(parts)
        return list(zip(*map(self._gather_one, zip(*parts, strict=True)), strict=True))

    def _gather_one(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if self.shares_memory or parts[0].dtype == tf.string:
            with tf.device(self._replicas.devices[0]):
                return [tf.concat(list(parts), 0)] * len(parts)
        value = self._per_replica(parts)
        extended = self._replicas.strategy.extended
        return self._local(extended._gather_to(value, value, 0, self._options))

    def _per_replica(self, parts: Sequence[tf.Tensor]) -> tf.distribute.DistributedValues:
        placed = []
        for device, part in zip(self._replicas.devices, parts, strict=True):
            with tf.device(device):
                placed.append(tf.identity(part))
        return tf_private.PerReplica(placed)

    def _local(self, value: tf.distribute.DistributedValues) -> list[tf.Tensor]:
        results = list(self._replicas.strategy.experimental_local_results(value))
        return results * (len(self._replicas.devices) // len(results))


def _has_whole_gpus(replicas: Replicas) -> bool:
    """NCCL refuses two logical devices on one GPU."""
    physical, logical = tf.config.get_visible_devices("GPU"), tf.config.list_logical_devices("GPU")
    return replicas.device_type == "GPU" and len(logical) <= len(physical)
