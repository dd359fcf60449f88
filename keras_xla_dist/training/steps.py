"""Traces a model's own `train_step`, `test_step` or `predict_step`."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from keras_xla_dist.core.setting import Setting
from keras_xla_dist.core.tracing import trace
from keras_xla_dist.core.tracing.session import Session
from keras_xla_dist.training import seeds
from keras_xla_dist.training.batches import Batch
from keras_xla_dist.training.layer_scopes import has_global_state
from keras_xla_dist.training.optimizers import optimizers_of
from keras_xla_dist.training.tracing import keras_hooks

if TYPE_CHECKING:
    from keras_xla_dist.training.engine import Engine


def trace_for(engine: "Engine", kind: str, batch: Batch, specs: Any, for_xla: bool) -> trace.Trace:
    """Traces a step for any number of rows or, if it must know them, for those of `batch`."""
    rows = sum(batch.rows)
    setting = dataclasses.replace(
        engine.setting(for_xla),
        typical_rows=rows,
        may_fix_rows=True,
        some_idle=0 in batch.rows and engine.replicas.count > 1,
        uneven_inputs=bool(batch.uneven_axes),
        whole_inputs=batch.odd_leaves if batch.is_global else frozenset(),
        inputs_with_own_rows=batch.odd_leaves,
        returns_rows=kind == "predict",
    )
    step, recorded = getattr(engine.model, f"{kind}_step"), None
    if not any(has_global_state(layer, rows) for layer in engine.model._flatten_layers()):
        # Such as `x.shape[0] * 2`. If the fault lies elsewhere, the next attempt shows it again.
        with contextlib.suppress(TypeError, ValueError):
            recorded = record_model_step(engine, kind, step, specs, setting)
    if recorded is None:
        whole = batch.specs(batch.uneven_axes, rows)
        recorded = record_model_step(engine, kind, step, whole, setting, knows_rows=True)
    return trace.partition(*recorded, specs)


def record_model_step(
    engine: "Engine",
    kind: str,
    step: Callable[[Any], Any],
    specs: Any,
    setting: Setting,
    knows_rows: bool = False,
) -> tuple[Session, Any]:
    """Records `step`. Its result is what `step` returns, and the norms if they are wanted."""
    model = engine.model
    restarts_seeds = counts_steps = kind == "train"

    def run(session: Session, data: Any) -> Any:
        nonlocal counts_steps
        optimizers = optimizers_of(model)
        with keras_hooks(session, engine.measures_norms) as watch:
            if restarts_seeds:
                generators = [engine.step_generator, *seeds.generators_of(model)]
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
