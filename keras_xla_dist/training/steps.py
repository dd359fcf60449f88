"""Traces a model's own `train_step`, `test_step` or `predict_step`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from keras_xla_dist.core.tracing.replica_context import whole_value
from keras_xla_dist.core.tracing.session import Meaning, Session, Setting
from keras_xla_dist.core.tracing.trace import Trace, as_tensor, trace_step
from keras_xla_dist.training import seeds
from keras_xla_dist.training.batches import Batch
from keras_xla_dist.training.optimizers import optimizers_of
from keras_xla_dist.training.tracing import gathering_inputs, keras_hooks

if TYPE_CHECKING:
    from keras_xla_dist.training.engine import Engine


def trace_for(
    engine: "Engine", kind: str, batch: Batch, specs: Any, for_xla: bool
) -> tuple[Trace, Any]:
    """Traces a step on a replica's shard or, if it cannot take one, on the whole batch.

    Returns the trace and the specs of its input.
    """
    setting = dataclasses.replace(
        engine.setting(for_xla),
        typical_rows=sum(batch.rows),
        some_idle=0 in batch.rows and engine.replicas.count > 1,
        uneven_inputs=bool(batch.uneven_axes),
        shares_scalars=batch.is_global,
    )
    step = getattr(engine.model, f"{kind}_step")
    failure = None
    if not batch.can_split:
        obstacle = "its arrays do not all have the same number of rows"
    elif _has_state_for_whole_batch(engine.model, batch):
        obstacle = "a stateful RNN was built for the global batch size"
    else:
        try:
            return trace_model_step(engine, kind, step, specs, setting), specs
        except (TypeError, ValueError) as error:
            failure = error
            obstacle = (
                "the step fails when the batch size is not known in advance. Use "
                "`keras.ops.shape(x)[0]` in place of `x.shape[0]`. The failure was: "
                f"{type(error).__name__}: {str(error).strip()[:300]}"
            )

    if engine.replicas.worker_count > 1:
        raise ValueError(f"The batch cannot be divided among the workers: {obstacle}") from failure
    whole = dataclasses.replace(batch, parts=(batch.whole(),))
    specs = whole.specs(frozenset(), hides_rows=False)
    setting = dataclasses.replace(setting, some_idle=False, uneven_inputs=False, redundant=True)
    trace = trace_model_step(engine, kind, step, specs, setting)
    if engine.replicas.count > 1:
        engine.notices.warn(
            f"Every replica computes the whole batch, which is right but no faster, "
            f"because {obstacle}",
            UserWarning,
            "redundant",
        )
    return trace, specs


def trace_model_step(
    engine: "Engine", kind: str, step: Callable[[Any], Any], specs: Any, setting: Setting
) -> Trace:
    """Traces `step`. Its result is what `step` returns, and the norms if they are wanted."""
    model = engine.model
    guess = _Guess(restarts_seeds=kind == "train")
    found = guess

    def run(session: Session, data: Any) -> Any:
        nonlocal found
        optimizers = optimizers_of(model)
        metrics = model.metrics if guess.gathers_for_metrics else []
        with (
            keras_hooks(session, engine.measures_norms) as watch,
            gathering_inputs(session, metrics),
        ):
            if guess.restarts_seeds:
                seeds.restart_from_step(
                    [engine.step_generator, *seeds.generators_of(model)], optimizers
                )
            result = tf.nest.map_structure(as_tensor, step(data))
        found = _Guess(
            restarts_seeds=kind == "train" and any(one in optimizers for one in watch.applied),
            gathers_for_metrics=session.has_inexact_metrics
            and setting.meaning is Meaning.ONE_DEVICE,
        )
        if kind != "predict":
            result = tf.nest.map_structure(functools.partial(whole_value, session), result)
        return result, watch.norms()

    trace = trace_step(run, specs, setting)
    if found != guess:
        guess = found
        trace = trace_step(run, specs, setting)
    engine.restore_optimizers()
    return trace


@dataclasses.dataclass(frozen=True)
class _Guess:
    """What a trace must know at its start, and can only show by its end."""

    restarts_seeds: bool  # Needs an optimizer of the model's that counts the steps.
    gathers_for_metrics: bool = False


def _has_state_for_whole_batch(model: keras.Model, batch: Batch) -> bool:
    return any(
        isinstance(layer, keras.layers.RNN)
        and layer.stateful
        and (not layer.built or tf.nest.flatten(layer.states)[0].shape[0] == sum(batch.rows))
        for layer in model._flatten_layers()
    )
