"""Traces a model's own `train_step`, `test_step` or `predict_step`."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from keras_xla_dist.core.config import Lengths, StepConfig, WrittenFor
from keras_xla_dist.core.record import trace
from keras_xla_dist.core.record.recorder import Recorder
from keras_xla_dist.integration import seeds
from keras_xla_dist.integration.data import batches
from keras_xla_dist.integration.data.batches import Axes, Batch
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.parts import generators_of, layers_of, optimizers_of
from keras_xla_dist.integration.steps.keras_hooks import keras_hooks
from keras_xla_dist.integration.steps.layer_scopes import has_global_state
from keras_xla_dist.integration.steps.log import Variant


class Recorded(NamedTuple):
    recorder: Recorder
    result: Any
    unknown: Axes  # Those whose size the step was not shown.


def config_for(engine: Engine, kind: str, batch: Batch, for_xla: bool) -> StepConfig:
    lengths = (batch.shapes[0][leaf][2][axis] for leaf, axis in batch.undeclared if axis)
    return engine.config(
        for_xla,
        typical_rows=sum(batch.rows),
        typical_length=max(filter(None, lengths), default=1),
        fewest_rows=min(batch.rows),
        may_fix_rows=not batch.uneven_axes,
        some_idle=0 in batch.rows and engine.replicas.count > 1,
        may_pad_rows=for_xla and not batch.uneven_axes,
        lengths=Lengths.UNEVEN if batch.uneven_axes else Lengths.EQUAL,
        whole_inputs=batch.odd_leaves if batch.is_global else frozenset(),
        inputs_with_own_rows=batch.odd_leaves,
        returns_rows=kind == "predict",
    )


class Recordings:
    """Those of one step. It is shown the sizes that stock Keras shows, and more if it fails."""

    def __init__(
        self, engine: Engine, kind: str, variant: Variant, made: Iterable[Any] = ()
    ) -> None:
        self._engine, self._kind, self._variant = engine, kind, variant
        self._made: dict[Hashable, Recorded | None] = dict(made)  # None if it needs more sizes.

    def copy(self) -> "Recordings":
        return Recordings(self._engine, self._kind, self._variant, self._made.items())

    def of(self, batch: Batch, unknown: Axes, config: StepConfig) -> Recorded:
        # Under a scaled loss, it is the recording that decides what batch norm does.
        kind = batch.structure, config.scales_its_loss and config.has_few_rows
        tries = {
            (kind, *batches.leaves(batch.specs(axes, sum(batch.rows)))): axes
            for axes in self._ever_fewer(batch, unknown, config)
        }
        *earlier, last = tries
        recorded, failed = None, []
        for key in earlier:
            with contextlib.suppress(Exception):  # If no size is at fault, the last try raises too.
                if key not in self._made:
                    self._made[key] = self._record(batch, tries[key], config)
            if recorded := self._made.get(key):
                break
            failed.append(key)
        if recorded is None:
            recorded = self._made.get(last) or self._record(batch, tries[last], config)
            self._made[last] = recorded
        self._made.update(dict.fromkeys(failed))
        return recorded

    def _ever_fewer(self, batch: Batch, unknown: Axes, config: StepConfig) -> Iterator[Axes]:
        rows = batch.row_axes
        layers = layers_of(self._engine.model)
        if not any(has_global_state(layer, config.typical_rows) for layer in layers):
            yield unknown | rows if config.scales_its_loss else unknown
            if config.scales_its_loss or unknown & rows:
                yield batch.uneven_axes | rows
        if not batch.uneven_axes:
            yield unknown - rows
        yield batch.uneven_axes | rows if batch.uneven_axes else frozenset()

    def _record(self, batch: Batch, unknown: Axes, config: StepConfig) -> Recorded:
        engine, kind, knows_rows = self._engine, self._kind, not batch.row_axes <= unknown
        config = dataclasses.replace(
            config,
            written_for=WrittenFor.ONE_DEVICE if knows_rows else config.written_for,
            for_xla=bool(engine.effective_mode()),  # A shape past the limit may be compiled later.
        )
        step, specs = getattr(engine.model, f"{kind}_step"), batch.specs(unknown, sum(batch.rows))
        made = record_model_step(engine, kind, step, specs, config, self._variant, knows_rows)
        return Recorded(*made, unknown)


def record_model_step(
    engine: Engine,
    kind: str,
    step: Callable[[Any], Any],
    specs: Any,
    config: StepConfig,
    variant: Variant,
    knows_rows: bool = False,
) -> tuple[Recorder, Any]:
    """Records `step`. Its result is what `step` returns, and the norms if they are wanted."""
    model = engine.model
    restarts_seeds = counts_steps = kind == "train"

    def run(recorder: Recorder, data: Any) -> Any:
        nonlocal counts_steps
        optimizers = optimizers_of(model)
        with keras_hooks(recorder, variant) as watch:
            generators = [engine.step_generator, *generators_of(model)]
            recorder.seeds.update(id(generator.state.handle) for generator in generators)
            if restarts_seeds:
                seeds.restart_from_step(generators, optimizers)
            result = step(data)
        counts_steps = any(optimizer in optimizers for optimizer in watch.applied)
        return result, watch.norms()

    recorded = trace.record(run, specs, config, knows_rows)
    if restarts_seeds and not counts_steps:
        restarts_seeds = False
        recorded = trace.record(run, specs, config, knows_rows)
    engine.restore_optimizers()
    return recorded
