"""Provides Horovod's and SageMaker's API for custom loops, on TensorFlow's own collectives.

Replace `import horovod.tensorflow as hvd`, or `import smdistributed.dataparallel.tensorflow as
hvd`, with `import keras_xla_dist.horovod as hvd`. Start the script with
`python -m keras_xla_dist launch`, or with `TF_CONFIG` set.
"""

from typing import Any

from keras_xla_dist.horovod.operations import (
    Average,
    Compression,
    ReduceOp,
    Sum,
    allgather,
    allreduce,
    broadcast,
    broadcast_variables,
    oob_allreduce,
)
from keras_xla_dist.horovod.world import (
    global_process_set,
    init,
    is_initialized,
    local_rank,
    local_size,
    rank,
    size,
)
from keras_xla_dist.horovod.wrappers import DistributedGradientTape, DistributedOptimizer

__all__ = [
    "Average",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "ReduceOp",
    "Sum",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_variables",
    "global_process_set",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "oob_allreduce",
    "rank",
    "size",
]


def __getattr__(name: str) -> Any:
    raise AttributeError(
        f"`{name}` is not supported by keras_xla_dist.horovod, which has {', '.join(__all__)}. "
        "For `model.fit`, use `kxd.accelerate` under `MultiWorkerMirroredStrategy`."
    )
