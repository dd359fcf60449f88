"""Sets up the processes of a Horovod-style job, and exchanges tensors between them.

`init` reads the ranks from `TF_CONFIG` and configures TensorFlow's collectives, without a strategy.
`World` offers a sum and a gather, from which all other operations are built.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.cli.gpus import ALL_GPUS
from keras_xla_dist.core.comm import watchdog
from keras_xla_dist.core.comm.channel import Load
from keras_xla_dist.core.comm.collectives import HOST, sealed
from keras_xla_dist.core.comm.transport import Transport
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.options import Options

# Horovod's name for all the processes. There are no other sets.
global_process_set = object()


@dataclasses.dataclass(frozen=True)
class World:
    """Holds this process's rank in the job, and exchanges tensors with the other processes."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    timeout: float

    @functools.cached_property
    def device(self) -> str:
        return "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"

    def sum(self, tensors: Sequence[tf.Tensor], remark: str = "") -> list[tf.Tensor]:
        """Sums each tensor over the processes, which must all pass the same `remark` text."""
        totals = self._exchange("sums", tensors, remark)
        for total, tensor in zip(totals, tensors, strict=True):
            total.set_shape(tensor.shape)
        return totals

    def gather(self, tensor: tf.Tensor) -> tf.Tensor:
        """Concatenates the processes' tensors by rank."""
        (rows,) = self._exchange("gathers", [tensor], "")
        rows.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
        return rows

    def _exchange(self, kind: str, tensors: Sequence[tf.Tensor], remark: str) -> list[tf.Tensor]:
        exchange = _exchange(self, kind, tuple(tensor.dtype for tensor in tensors))
        if not tf.executing_eagerly():
            watchdog.watch_from_now_on()
        with tf.device(HOST):
            text = tf.constant(remark)
        with watchdog.watching(), tf.device(self.device):
            return exchange(text, *map(tf.stop_gradient, tensors))


@functools.cache
def _exchange(job: World, kind: str, dtypes: tuple[tf.DType, ...]) -> Callable[..., Any]:
    """Returns an exchange as one operation, so that no compilation comes between its parts."""

    def exchange(remark: tf.Tensor, *tensors: tf.Tensor) -> list[tf.Tensor]:
        replicas = Replicas(tf_private.default_strategy(), (job.device,), job.size, job.rank)
        transport = Transport(replicas, Options(timeout=job.timeout))
        (received,) = transport.exchange([Load(**{kind: tensors})], remark)
        return getattr(received, kind)

    specs = [tf.TensorSpec(None, dtype) for dtype in dtypes]
    return sealed(exchange, tf.TensorSpec([], tf.string), *specs)


_world: World | None = None


def init(
    comm: None = None,
    process_sets: Sequence[Any] | None = None,
    *,
    timeout: float = Options.timeout,
) -> None:
    """Joins the job that `TF_CONFIG` describes, or else makes a job of this one process.

    Call it before any TensorFlow operation. The runtime starts with the first of those, so the
    visible GPUs can still be chosen afterwards.

    Args:
        comm: Must be None: there is no MPI.
        process_sets: Must be None or empty.
        timeout: Seconds that a collective waits for the other processes.
    """
    global _world
    Options(timeout=timeout)
    if comm is not None or process_sets:
        raise ValueError(
            "`comm` and `process_sets` are not supported: all the processes of `TF_CONFIG` work "
            f"together. Call `hvd.init()`. Received: comm={comm!r}, process_sets={process_sets!r}"
        )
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
    context.enable_collective_ops(_LateServerDef(resolver))


@dataclasses.dataclass(frozen=True)
class _LateServerDef:
    """Stands in for a `ServerDef`, which the runtime reads when it starts.

    The server makes the process's devices from the config in it, so that must be read only after
    the script has chosen its GPU.
    """

    resolver: Any

    def __getattr__(self, name: str) -> Any:
        definition = tf.train.ServerDef(
            cluster=self.resolver.cluster_spec().as_cluster_def(),
            default_session_config=tf_private.context().config,
            job_name=self.resolver.task_type,
            task_index=self.resolver.task_id,
            protocol=self.resolver.rpc_layer or "grpc",
        )
        return getattr(definition, name)


def require_all_processes(process_set: Any) -> None:
    """Raises unless `process_set` is the global one, since subsets are not supported."""
    if process_set is not global_process_set:
        raise ValueError(
            "Process sets are not supported: every process takes part in every collective. Leave "
            f"out `process_set`. Received: process_set={process_set!r}"
        )


def current() -> World:
    """Returns the job that `init` has joined, or raises if `init` has not been called."""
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
