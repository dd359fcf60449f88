"""The processes of a Horovod-style job, and the two collectives that the rest is made of."""

import dataclasses
import functools
import os
from typing import Any

import tensorflow as tf

from keras_xla_dist.cli.gpus import ALL_GPUS
from keras_xla_dist.core.running.collectives import instance_key
from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.options import Options

# Far from the keys that TensorFlow's strategies hand out.
_GROUP_KEY = 0x6B786401


@dataclasses.dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int
    timeout: float

    @functools.cached_property
    def device(self) -> str:
        return "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"

    @functools.cached_property
    def _turn(self) -> tf.Variable:
        """Every collective takes this variable, so a graph runs them in the script's order."""
        with tf.init_scope(), tf.device(self.device):
            return tf.Variable(0.0, trainable=False, name="collective_order")

    def sum(self, tensor: tf.Tensor) -> tf.Tensor:
        total = self._collective(
            tf.raw_ops.CollectiveReduceV2, "sum", tensor, merge_op="Add", final_op="Id"
        )
        return tf.ensure_shape(tf.reshape(total, tf.shape(tensor)), tensor.shape)

    def stack(self, tensor: tf.Tensor) -> tf.Tensor:
        """Stacks the processes' equally shaped tensors, in an order of TensorFlow's choosing."""
        stacked = self._collective(tf.raw_ops.CollectiveGatherV2, "gather", tensor)
        return tf.reshape(stacked, tf.concat([[self.size], tf.shape(tensor)], 0))

    def _collective(
        self, operation: Any, kind: str, tensor: tf.Tensor, **attributes: str
    ) -> tf.Tensor:
        key = instance_key(kind, tensor)
        with tf.device(self.device):
            return operation(
                input=tf.reshape(tensor, [-1]),
                group_size=self.size,
                group_key=_GROUP_KEY,
                instance_key=key,
                ordering_token=[self._turn.handle],
                communication_hint="nccl" if self.device.startswith("GPU") else "ring",
                timeout_seconds=float(self.timeout),
                **attributes,
            )


_world: World | None = None


def init(*, timeout: float = Options.timeout) -> None:
    """Joins the job that `TF_CONFIG` describes, or else makes a job of this one process.

    Call it before any TensorFlow operation. The runtime starts with the first of those, so the
    visible GPUs can still be chosen afterwards.

    Args:
        timeout: Seconds that a collective waits for the other processes.
    """
    global _world
    Options(timeout=timeout)
    if _world is not None:
        return
    if ALL_GPUS in os.environ:
        # These scripts choose `gpus[local_rank()]` themselves, so they need the whole list.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ[ALL_GPUS]
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    cluster = resolver.cluster_spec().as_dict()
    tasks = [(job, i) for job in ("chief", "worker") for i in range(len(cluster.get(job, ())))]
    if len(tasks) < 2:
        _world = World(0, 1, 0, 1, timeout)
        return
    own = resolver.task_type, resolver.task_id
    if own not in tasks:
        raise ValueError(
            f"`TF_CONFIG` must name this process as a chief or a worker. It names {own}."
        )
    hosts = [cluster[job][index].rpartition(":")[0] for job, index in tasks]
    rank = tasks.index(own)
    _prepare_runtime(resolver, tasks)
    host = hosts[rank]
    _world = World(rank, len(tasks), hosts[:rank].count(host), hosts.count(host), timeout)


def _prepare_runtime(resolver: Any, tasks: list[tuple[str, int]]) -> None:
    """Sets up collectives as `MultiWorkerMirroredStrategy` does, but starts nothing."""
    context = tf_private.context()
    leader = f"/job:{tasks[0][0]}/replica:0/task:0"
    try:
        context.configure_collective_ops(
            collective_leader=leader,
            device_filters=(f"/job:{resolver.task_type}/task:{resolver.task_id}",),
        )
    except RuntimeError as error:
        raise RuntimeError(
            "TensorFlow is already running. Call `hvd.init()` at the start of the script, before "
            "making any tensor, dataset or model."
        ) from error
    context.configure_coordination_service(service_type="standalone", service_leader=leader)
    context.enable_collective_ops(
        tf.train.ServerDef(
            cluster=resolver.cluster_spec().as_cluster_def(),
            default_session_config=context.config,
            job_name=resolver.task_type,
            task_index=resolver.task_id,
            protocol=resolver.rpc_layer or "grpc",
        )
    )


def current() -> World:
    if _world is None:
        raise ValueError("The job has not been joined. Call `hvd.init()` first.")
    return _world


def is_initialized() -> bool:
    return _world is not None


def rank() -> int:
    """Returns this process's number in the job, from 0."""
    return current().rank


def size() -> int:
    """Returns the number of processes in the job."""
    return current().size


def local_rank() -> int:
    """Returns this process's number among those on its host."""
    return current().local_rank


def local_size() -> int:
    """Returns the number of processes on this host."""
    return current().local_size
