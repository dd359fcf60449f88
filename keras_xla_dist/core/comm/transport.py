"""Moves tensors between replicas, by whichever means suits the strategy and the options.

The methods that move tensors take and return one value for each local replica.
"""

from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.comm import link, watchdog
from keras_xla_dist.core.comm.channel import Load
from keras_xla_dist.core.graph.op_facts import wire_dtype
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.options import NO_BFLOAT16, Options


class Transport:
    """A transport uses collectives, plain reads of shared memory, or the strategy's `reduce_to`."""

    def __init__(self, replicas: Replicas, options: Options) -> None:
        self._replicas = replicas
        self.replica_count = replicas.count
        if options.collective == "nccl" and replicas.device_type != "GPU":
            raise ValueError(
                f'`Options(collective="nccl")` needs GPUs, but the replicas are on '
                f'{replicas.device_type}s. Use `Options(collective="auto")`.'
            )
        if options.compression == "bfloat16" and replicas.have_own_memory and replicas.count > 1:
            raise ValueError(NO_BFLOAT16)
        self.shares_memory = replicas.read_each_other(options.collective)
        # Cutting the backward pass costs time, which only waiting for a slow link makes up for.
        # A GPU starts an exchange after all work that is queued, which is often the next stage.
        pays = replicas.worker_count > 1 and not replicas.have_own_memory and link.is_slow()
        self.overlaps: bool = (
            (pays if options.overlap == "auto" else options.overlap)
            and not self.shares_memory
            and options.compression != "float16"  # Its scales need every gradient first.
        )
        self._is_sharded = bool(options.shard)
        self._channel = None
        if replicas.count > 1 and not self.shares_memory and replicas.use_collectives:
            self._channel = link.channel_for(replicas, options)

    def ring(self) -> tuple[int, ...] | None:
        """Returns the order in which blocks of sharded state travel, if that is known yet."""
        channel = self._channel
        return channel.ring() if self._is_sharded and channel and channel.knows_ring else None

    def sum(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        loads = [Load(sums=[tf.convert_to_tensor(part)]) for part in parts]
        return [load.sums[0] for load in self.exchange(loads)]

    def gather(self, parts: Sequence[Sequence[tf.Tensor]]) -> Sequence[Sequence[tf.Tensor]]:
        """Concatenates each of the replicas' tensors along its first axis, in replica order."""
        return [load.gathers for load in self.exchange([Load(gathers=own) for own in parts])]

    def blocks(self, parts: Sequence[Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
        """Lists the tensors of replicas that share their memory, in replica order."""
        assert self.shares_memory
        return [[tensor for own in parts for tensor in own]] * len(parts)

    def exchange(
        self, loads: Sequence[Load], remark: str | tf.Tensor = "", in_ring_order: bool = False
    ) -> list[Load]:
        """Does several sums and gathers in one round, as `Channel.exchange` describes."""
        has_strings = any(tensor.dtype == tf.string for tensor in loads[0].gathers)
        if self._channel and not has_strings:
            with watchdog.watching():
                return self._channel.exchange(loads, remark, in_ring_order)
        if self._replicas.worker_count > 1:
            raise TypeError(
                "The step gathers strings, which cannot travel between workers. Turn them into "
                "ids first, for example with `keras.layers.StringLookup`."
            )
        terms, parts, tables, rows = (
            list(zip(*field, strict=True)) for field in zip(*loads, strict=True)
        )
        sums, summed_tables = (list(map(self._sum_locally, kind)) for kind in (terms, tables))
        with tf.device(self._replicas.devices[0]):
            gathers, stacks = ([tf.concat(list(c), 0) for c in kind] for kind in (parts, rows))
        received = []
        for index, device in enumerate(self._replicas.devices):
            with tf.device(device):
                scatters = [totals[index][index : index + 1] for totals in summed_tables]
            received.append(Load([totals[index] for totals in sums], gathers, scatters, stacks))
        return received

    def _sum_locally(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        replicas = self._replicas
        if self.shares_memory or replicas.count == 1:
            with tf.device(replicas.devices[0]):
                total = tf.add_n([tf.cast(part, wire_dtype(part.dtype)) for part in parts])
                return [tf.cast(total, parts[0].dtype)] * len(parts)
        if self._channel:
            return self.sum(parts)
        placed = []
        for device, part in zip(replicas.devices, parts, strict=True):
            with tf.device(device):
                placed.append(tf.identity(tf.cast(part, wire_dtype(part.dtype))))
        value = tf_private.PerReplica(placed)
        total = replicas.strategy.extended.reduce_to("SUM", value, value)
        results = list(replicas.strategy.experimental_local_results(total))
        for index, result in enumerate(results):
            with tf.device(result.device):
                results[index] = tf.cast(result, parts[0].dtype)
        return results * (len(parts) // len(results))
