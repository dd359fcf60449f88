"""A tape and an optimizer that average their gradients over the processes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from keras_xla_dist.horovod.operations import Average, Compression, ReduceOp, reduce_together
from keras_xla_dist.training.saving import saved_as_stock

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
    """Wraps a `tf.GradientTape`, before or after it records. `device_*` have no effect."""

    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Compression = Compression.none,
        sparse_as_dense: bool = False,
        op: ReduceOp = Average,
        gradient_predivide_factor: float = 1.0,
    ) -> None:
        self._wrapped = gradtape
        self._average = _Averaging(compression, sparse_as_dense, op, gradient_predivide_factor)

    def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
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
    *,
    compression: Compression = Compression.none,
    sparse_as_dense: bool = False,
    op: ReduceOp = Average,
    gradient_predivide_factor: float = 1.0,
    backward_passes_per_step: int = 1,
) -> OptimizerT:
    """Makes a Keras optimizer average the gradients that it is given, and returns it."""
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
