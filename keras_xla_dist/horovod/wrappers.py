"""Provides a gradient tape and an optimizer that average their gradients over the processes.

Both take Horovod's arguments, so that existing scripts run unchanged.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from keras_xla_dist.horovod.operations import Average, Compression, ReduceOp, reduce_together
from keras_xla_dist.horovod.world import global_process_set, require_all_processes
from keras_xla_dist.integration.saving.models import saved_as_stock

OptimizerT = TypeVar("OptimizerT", bound=keras.Optimizer)


@dataclasses.dataclass(frozen=True)
class _Averaging:
    compression: Compression
    sparse_as_dense: bool
    op: ReduceOp
    predivide_factor: float

    def __call__(self, gradients: Sequence[Any]) -> list[Any]:
        if self.sparse_as_dense:
            gradients = [None if g is None else tf.convert_to_tensor(g) for g in gradients]
        factor = self.predivide_factor
        return reduce_together(gradients, self.compression, self.op, 1 / factor, factor)


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, before or after it records, to all-reduce its gradients.

    The devices, the groups and `scale_local_gradients` have no effect.
    """

    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Compression = Compression.none,
        sparse_as_dense: bool = False,
        op: ReduceOp = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: Any = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        require_all_processes(process_set)
        self._wrapped = gradtape
        self._average = _Averaging(compression, sparse_as_dense, op, gradient_predivide_factor)

    def gradient(
        self, target: Any, sources: Any, *args: Any, use_generic_names: bool = False, **kwargs: Any
    ) -> Any:
        gradients = self._wrapped.gradient(target, sources, *args, **kwargs)
        return tf.nest.pack_sequence_as(gradients, self._average(tf.nest.flatten(gradients)))

    def __enter__(self) -> "DistributedGradientTape":
        self._wrapped.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._wrapped.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)


def DistributedOptimizer(
    optimizer: OptimizerT,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compression = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: ReduceOp = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: Any = global_process_set,
    scale_local_gradients: bool = True,
) -> OptimizerT:
    """Makes a Keras optimizer average the gradients that it is given, and returns it.

    Only `compression`, `sparse_as_dense`, `op` and `gradient_predivide_factor` have an effect.
    """
    require_all_processes(process_set)
    if not isinstance(optimizer, keras.Optimizer):
        raise TypeError(f"`optimizer` must be a Keras 3 optimizer. Received: {optimizer!r}")
    if backward_passes_per_step != 1:
        raise ValueError(
            "`backward_passes_per_step` is not supported. Give the optimizer "
            f"`gradient_accumulation_steps={backward_passes_per_step}` instead."
        )
    if not isinstance(optimizer, _AveragesFirst):
        object.__setattr__(
            optimizer, "__class__", saved_as_stock(_AveragesFirst, optimizer.__class__)
        )
    vars(optimizer)["_average"] = _Averaging(
        compression, sparse_as_dense, op, gradient_predivide_factor
    )
    return optimizer


class _AveragesFirst:
    _average: _Averaging

    def apply(self, grads: Any, trainable_variables: Any = None) -> Any:
        return super().apply(self._average(list(grads)), trainable_variables)  # type: ignore[misc]
