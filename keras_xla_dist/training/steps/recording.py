"""Traces a model's own `train_step`, `test_step` or `predict_step`."""

import re
from collections.abc import Callable
from typing import Any

from keras_xla_dist.core.setting import Setting
from keras_xla_dist.core.tracing import trace
from keras_xla_dist.core.tracing.session import Session
from keras_xla_dist.training import seeds
from keras_xla_dist.training.data.batches import Batch
from keras_xla_dist.training.engine import Engine
from keras_xla_dist.training.parts import generators_of, layers_of, optimizers_of
from keras_xla_dist.training.steps.hooks import keras_hooks
from keras_xla_dist.training.steps.layer_scopes import has_global_state
from keras_xla_dist.training.steps.log import Variant

# How Python, TensorFlow, Keras and users complain of a size that is not known while tracing.
_UNKNOWN_SIZE = re.compile(r"None|known|static|fully.defined|batch.?(size|dim)", re.IGNORECASE)


def setting_for(engine: Engine, kind: str, batch: Batch, for_xla: bool) -> Setting:
    return engine.setting(
        for_xla,
        typical_rows=sum(batch.rows),
        may_fix_rows=True,
        some_idle=0 in batch.rows and engine.replicas.count > 1,
        may_pad_rows=for_xla and not batch.uneven_axes,
        uneven_inputs=bool(batch.uneven_axes),
        whole_inputs=batch.odd_leaves if batch.is_global else frozenset(),
        inputs_with_own_rows=batch.odd_leaves,
        returns_rows=kind == "predict",
    )


def record_for(
    engine: Engine, kind: str, batch: Batch, specs: Any, setting: Setting, variant: Variant
) -> tuple[Session, Any]:
    """Records a step for any number of rows or, if it must know them, for those of `batch`."""
    step, rows = getattr(engine.model, f"{kind}_step"), setting.typical_rows
    if not any(has_global_state(layer, rows) for layer in layers_of(engine.model)):
        try:
            return record_model_step(engine, kind, step, specs, setting, variant)
        except (TypeError, ValueError) as error:
            if not _UNKNOWN_SIZE.search(_complaint(error)):  # As that of `x.shape[0] * 2` does.
                raise
    whole = batch.specs(batch.uneven_axes, rows)
    return record_model_step(engine, kind, step, whole, setting, variant, knows_rows=True)


def _complaint(error: Exception) -> str:
    """Returns an error's own words, without the shapes that Keras lists after any of a layer's."""
    return str(error).partition("Arguments received by")[0]


def record_model_step(
    engine: Engine,
    kind: str,
    step: Callable[[Any], Any],
    specs: Any,
    setting: Setting,
    variant: Variant,
    knows_rows: bool = False,
) -> tuple[Session, Any]:
    """Records `step`. Its result is what `step` returns, and the norms if they are wanted."""
    model = engine.model
    restarts_seeds = counts_steps = kind == "train"

    def run(session: Session, data: Any) -> Any:
        nonlocal counts_steps
        optimizers = optimizers_of(model)
        with keras_hooks(session, variant) as watch:
            if restarts_seeds:
                generators = [engine.step_generator, *generators_of(model)]
                seeds.restart_from_step(generators, optimizers)
            result = step(data)
        counts_steps = any(optimizer in optimizers for optimizer in watch.applied)
        return result, watch.norms()

    recorded = trace.record(run, specs, setting, knows_rows)
    if restarts_seeds and not counts_steps:
        restarts_seeds = False
        recorded = trace.record(run, specs, setting, knows_rows)
    engine.restore_optimizers()
    return recorded
