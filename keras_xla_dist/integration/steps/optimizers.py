"""Sums the replicas' gradients as they enter an optimizer, which then runs as on one device.

While a step is recorded, a hook on `optimizer.apply` marks where the all-reduce belongs, and
Keras's own is turned off. The hook also handles clipping before the sum, sparse gradients, deferred
sums under gradient accumulation, and gradient norms.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.graph import reuse, slices
from keras_xla_dist.core.partition import gradient_sums
from keras_xla_dist.core.partition.builder import Rule
from keras_xla_dist.core.partition.gradient_sums import Origin
from keras_xla_dist.core.partition.values import Holding
from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.record import gradients
from keras_xla_dist.core.record.gradients import values_of, with_values
from keras_xla_dist.core.record.recorder import Recorder, eagerly
from keras_xla_dist.core.variables import creation
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import LossScaleOptimizer, innermost, takes_slices
from keras_xla_dist.integration.steps.log import Variant


class OptimizerWatch:
    """Intercepts every `optimizer.apply` while a step is recorded."""

    def __init__(self, recorder: Recorder, variant: Variant) -> None:
        self._recorder = recorder
        self._variant = variant
        self._depth = 0
        self._already_clipped = False
        self._deferring: list[keras.Optimizer] = []
        self._unsummed: dict[int, tf.Tensor] = {}
        self.applied: list[keras.Optimizer] = []
        self._squares: dict[str, list[tf.Tensor]] = {"gradient_norm": [], "weight_norm": []}
        self._skipped: list[tf.Tensor] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def check_finite(original: Any, optimizer: Any, grads: list[Any]) -> Any:
            values = [_witness(g) if id(g) in self._unsummed else values_of(g) for g in grads]
            return original(optimizer, values)

        def clip(original: Any, optimizer: Any, grads: list[Any]) -> Any:
            if optimizer in self._deferring:  # This is the update, and the sums are due.
                rule = functools.partial(gradient_sums.sum_dense, Origin.ACCUMULATOR)
                grads = self._recorder.note(grads, rule)
                if self._recorder.options.shard:
                    rule = functools.partial(gradient_sums.to_shards, Origin.ACCUMULATOR)
                    grads = self._recorder.note(grads, rule)
            return grads if self._already_clipped else original(optimizer, grads)

        with (
            hooked(keras_private.BaseOptimizer, "apply", self._apply),
            keras_private.clip_gradients.hooked(clip),
            keras_private.sum_gradients.hooked(lambda original, optimizer, pairs: pairs),
            hooked(LossScaleOptimizer, "apply", self._apply),
            hooked(LossScaleOptimizer, "check_finite", check_finite),
        ):
            yield

    def norms(self) -> dict[str, tf.Tensor]:
        """Returns what `GradientNorms` logs, over all the optimizers of the step."""
        if not self._skipped:
            return {}
        norms = {name: tf.sqrt(tf.add_n(squares)) for name, squares in self._squares.items()}
        return {**norms, "skipped": tf.reduce_any(self._skipped)}

    def _apply(
        self, original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None
    ) -> Any:
        grads = list(grads)
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        variables = trainable_variables or keras_private.optimized_variables.of(optimizer)
        if not grads or len(grads) != len(variables):
            return original(optimizer, grads, trainable_variables)  # Keras handles or reports this.
        if not optimizer.built:
            with (
                eagerly(self._recorder.replicas),
                self._sharded_as(variables),
                keras.name_scope(optimizer.name, caller=optimizer),
            ):
                optimizer.build(variables)
            # Trace again: an unbuilt optimizer has scaled the loss by a constant.
            self._recorder.is_stale = True
        is_outermost = not self._depth
        if is_outermost:
            self.applied.append(optimizer)
            grads = self._summed(optimizer, grads, variables)
            steps = innermost(optimizer).gradient_accumulation_steps or 1
            self._recorder.steps_per_update = max(self._recorder.steps_per_update, steps)
            if self._variant.defers_sums and self._can_defer(optimizer):
                grads = self._deferred(optimizer, grads, variables)
            elif self._recorder.options.shard:
                dense = [i for i, gradient in enumerate(grads) if isinstance(gradient, tf.Tensor)]
                rule = functools.partial(gradient_sums.to_shards, Origin.STEP)
                grads = self._noted(grads, dense, rule)
            if (
                self._variant.measures_norms
                and tf.compat.v1.get_default_graph() is self._recorder.graph
            ):
                self._measure(optimizer, grads, variables)
        if not isinstance(optimizer, LossScaleOptimizer) and not takes_slices(optimizer):
            grads = list(map(self._as_dense, grads, variables))
        self._depth += 1
        try:
            with contextlib.nullcontext() if takes_slices(optimizer) else reuse.of_scalars():
                return original(optimizer, grads, trainable_variables)
        finally:
            self._depth -= 1
            self._already_clipped &= not is_outermost

    def _sharded_as(self, variables: list[Any]) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the optimizer state of sharded weights is created sharded."""
        if not any(map(gradients.is_sharded, variables)):
            return contextlib.nullcontext()
        return creation.sharding_scope(self._recorder.replicas, self._recorder.options.timeout)

    def _summed(self, optimizer: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        recorder, origin = self._recorder, Origin.STEP
        if recorder.options.clip == "before_sum" and (
            shares := self._clipped_shares(optimizer, grads)
        ):
            grads, origin = shares, Origin.ALL_REDUCE
        if takes_slices(optimizer):
            gradients.keep_slices(recorder, variables)
            return gradients.summed(recorder, grads, variables, origin)
        totals = gradients.summed(recorder, grads, variables, origin)
        return [gradients.with_few_lengths(recorder, gradient) for gradient in totals]

    def _can_defer(self, optimizer: Any) -> bool:
        recorder = self._recorder
        return (
            bool(innermost(optimizer).gradient_accumulation_steps)
            and not recorder.has_scaled_loss
            and not self._already_clipped
            and tf.compat.v1.get_default_graph() is recorder.graph
        )

    def _deferred(self, optimizer: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        """Leaves unsummed the dense gradients that go straight from a tape to an accumulator."""
        recorder, inner = self._recorder, innermost(optimizer)
        chosen = [
            index
            for index, gradient in enumerate(grads)
            if isinstance(gradient, tf.Tensor)
            and id(gradient) in recorder.summed_gradients
            and not gradient.consumers()
            and not getattr(variables[index], "overwrite_with_gradient", False)
            # A loss scale must see a float16 sum overflow.
            and (optimizer is inner or gradient.dtype != tf.float16)
        ]
        for index in chosen:
            place = keras_private.variable_index.of(inner)(variables[index])
            accumulator = keras_private.accumulators.of(inner)[place]
            recorder.holdings[id(accumulator.value.values[0].handle)] = Holding.MEAN
        self._deferring.append(inner)
        grads = self._noted(grads, chosen, gradient_sums.defer)
        self._unsummed.update((id(grads[index]), grads[index]) for index in chosen)
        return grads

    def _noted(self, grads: list[Any], chosen: list[int], rule: Rule) -> list[Any]:
        noted = self._recorder.note([grads[index] for index in chosen], rule, takes_shards=True)
        new = dict(zip(chosen, noted, strict=True))
        return [new.get(index, gradient) for index, gradient in enumerate(grads)]

    def _clipped_shares(self, optimizer: Any, grads: list[Any]) -> list[Any] | None:
        recorder, inner = self._recorder, innermost(optimizer)
        clips = inner.clipnorm or inner.global_clipnorm or inner.clipvalue
        if not clips or recorder.replicas.count == 1:
            return None
        present = [index for index, gradient in enumerate(grads) if gradient is not None]
        are_changed = any(id(grads[index]) not in recorder.summed_gradients for index in present)
        if are_changed and recorder.summed_gradients:
            recorder.warn(
                '`Options(clip="before_sum")` has no effect, because the step changes its '
                "gradients after they are summed. They are clipped after the sum."
            )
            return None
        scale = tf.convert_to_tensor(optimizer.scale_loss(tf.constant(1.0)))
        parts = [
            _merged(gradients.noted(recorder, grads[i], gradient_sums.own_terms)) for i in present
        ]
        unscaled = [values_of(part) / tf.cast(scale, part.dtype) for part in parts]
        shares = list(grads)
        clipped = keras_private.clip_gradients.of(inner)(unscaled)
        for index, part, values in zip(present, parts, clipped, strict=True):
            # Clipping must not hide an overflow from the loss scale.
            values = tf.where(tf.math.is_finite(values_of(part)), values, values_of(part))
            shares[index] = with_values(part, values * tf.cast(scale, part.dtype))
        self._already_clipped = True
        return shares

    def _as_dense(self, gradient: Any, variable: Any) -> Any:
        # Keras would square repeated slices before it sums them, so it must not get slices.
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient
        return gradients.as_dense(self._recorder, gradient, tf.TensorShape(variable.shape))

    def _measure(self, optimizer: Any, grads: list[Any], variables: list[Any]) -> None:
        def squared(tensors: list[Any]) -> tf.Tensor:
            return tf.add_n([tf.reduce_sum(tf.square(tf.cast(t, tf.float32))) for t in tensors])

        scale = tf.cast(optimizer.scale_loss(tf.constant(1.0)), tf.float32)
        values = [values_of(_merged(gradient)) for gradient in grads if gradient is not None]
        self._squares["gradient_norm"].append(
            squared([tf.cast(value, tf.float32) / scale for value in values])
        )
        self._squares["weight_norm"].append(squared([tf.convert_to_tensor(v) for v in variables]))
        is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(value)) for value in values])
        self._skipped.append(~is_finite & isinstance(optimizer, LossScaleOptimizer))


def without_repeated_slices(
    original: Callable[..., Any], optimizer: Any, grads: Any, *args: Any, **kwargs: Any
) -> Any:
    """Hooks `apply` in eager steps, to sum a sparse gradient's repeated indices first.

    Speed does not matter there, so Keras's own optimizers simply get dense gradients.
    """
    convert = slices.distinct if takes_slices(optimizer) else tf.convert_to_tensor
    grads = [convert(g) if isinstance(g, tf.IndexedSlices) else g for g in grads]
    return original(optimizer, grads, *args, **kwargs)


def _witness(gradient: tf.Tensor) -> tf.Tensor:
    """Returns one number that is finite if the whole gradient is, to be exchanged in its place."""
    # A tensor that also enters a branch would be summed first. The factor rules out an overflow.
    return tf.reduce_sum(tf.identity(gradient) * 2.0**-64)


def _merged(gradient: Any) -> Any:
    """Returns `gradient` with at most one nonzero slice for an index, as norms need."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    indices, totals, is_first = slices.sum_repeats(gradient.indices, gradient.values)
    return tf.IndexedSlices(slices.only_rows(is_first, totals), indices, gradient.dense_shape)
