"""Records a part of a step that each replica runs on its own rows, as batch norm may.

Reductions in such a part cover only a replica's rows, and not the global batch.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.partition import per_replica
from keras_xla_dist.core.partition.builder import Rule
from keras_xla_dist.core.partition.emitting import with_unknown_size
from keras_xla_dist.core.record.recorder import Recorder


class PerReplica:
    """Marks the tensors that enter and leave a part of the step that runs per replica.

    Every tensor that has rows or a gradient must come in and go out through these methods.
    """

    def __init__(self, recorder: Recorder, rules: per_replica.Scope) -> None:
        self._recorder = recorder
        self._rules = rules
        self._rows: int | None = None
        self._is_open = False

    def enter(self, tensor: tf.Tensor) -> tf.Tensor:
        """Brings in a tensor with rows. The first such tensor decides how rows are divided."""
        rule = self._rules.enter if self._is_open else self._rules.open
        self._is_open, self._rows = True, tensor.shape[0]
        return self._inward(tensor, rule)

    def leave(self, tensor: Any) -> tf.Tensor:
        """Returns a result of the part as rows of the global batch again."""

        @tf.custom_gradient
        def left(tensor: tf.Tensor) -> Any:
            (result,) = self._recorder.note([with_unknown_size(tensor, 0)], self._rules.leave)
            result.set_shape([self._rows, *result.shape[1:]])
            return result, lambda upstream: self._inward(upstream, self._rules.enter)

        return left(tf.convert_to_tensor(tensor))

    def weights(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Brings in tensors without rows, whose gradients are summed over the replicas."""

        @tf.custom_gradient
        def shared(weight: tf.Tensor) -> Any:
            def gradient(upstream: Any) -> tf.Tensor:
                return self._recorder.note([upstream], self._rules.add_gradients)[0]

            return tf.identity(weight), gradient

        return list(map(shared, tensors))

    def state(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Brings in state that each replica updates for itself."""
        return self._recorder.note(tensors, self._rules.own_copies)

    def _inward(self, tensor: Any, rule: Rule) -> tf.Tensor:
        @tf.custom_gradient
        def entered(tensor: tf.Tensor) -> Any:
            (result,) = self._recorder.note([with_unknown_size(tensor, 0)], rule)
            return result, self.leave

        return entered(tf.convert_to_tensor(tensor))
