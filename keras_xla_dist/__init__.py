"""Train Keras models with XLA under `tf.distribute`, with the results of one device."""

import pkgutil
from typing import TYPE_CHECKING, Any

from keras_xla_dist.errors import (
    FallbackWarning,
    MemoryLimitError,
    MemoryPlanWarning,
    NotCompilableError,
    WorkerError,
)
from keras_xla_dist.options import Options
from keras_xla_dist.version import __version__

if TYPE_CHECKING:
    from keras_xla_dist import callbacks, horovod
    from keras_xla_dist.custom_loops import function
    from keras_xla_dist.explaining import explain
    from keras_xla_dist.model import DistributedXLAModel, accelerate
    from keras_xla_dist.report import Report
    from keras_xla_dist.scope import sharded

__all__ = [
    "DistributedXLAModel",
    "FallbackWarning",
    "MemoryLimitError",
    "MemoryPlanWarning",
    "NotCompilableError",
    "Options",
    "Report",
    "WorkerError",
    "__version__",
    "accelerate",
    "callbacks",
    "explain",
    "function",
    "horovod",
    "sharded",
]

# Imported on first use, so that the launcher starts without TensorFlow.
_HOMES = {
    "DistributedXLAModel": "model:DistributedXLAModel",
    "Report": "report:Report",
    "accelerate": "model:accelerate",
    "callbacks": "callbacks",
    "explain": "explaining:explain",
    "function": "custom_loops:function",
    "horovod": "horovod",
    "sharded": "scope:sharded",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_HOMES[name]}")


def __dir__() -> list[str]:
    return __all__
