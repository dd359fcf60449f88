"""Records a model's own `train_step`, `test_step` or `predict_step` as a one-device graph.

The step first sees the static shapes that stock Keras would show it. If it raises on an unknown
size, it is recorded again with more sizes known.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import keras

from keras_xla_dist.core.config import Lengths, StepConfig, WrittenFor
from keras_xla_dist.core.partition.recording import Recording
from keras_xla_dist.core.record.record import record_once, record_until_built
from keras_xla_dist.core.record.recorder import Recorder
from keras_xla_dist.integration import seeds
from keras_xla_dist.integration.data import batches
from keras_xla_dist.integration.data.batches import Axes, Batch
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import generators_of, layers_of, optimizers_of
from keras_xla_dist.integration.state import sharding
from keras_xla_dist.integration.steps.keras_hooks import keras_hooks
from keras_xla_dist.integration.steps.layer_scopes import has_global_state
from keras_xla_dist.integration.steps.log import Variant

# What code raises when it meets `None` for a size, or refuses one.
_OF_UNKNOWN_SIZES = TypeError, ValueError, AssertionError, LookupError, RuntimeError


class Recorded(NamedTuple):
    """Pairs a recording with the axes that were unknown while it was made."""

    recording: Recording
    unknown: Axes  # The axes whose size the step was not shown.


def config_for(engine: Engine, kind: str, batch: Batch, for_xla: bool) -> StepConfig:
    """Returns the settings for recording and partitioning a step that runs `batch`."""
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
    """Caches the recordings of one kind of step, by the shapes that the step was shown."""

    def __init__(
        self, engine: Engine, kind: str, variant: Variant, made: Iterable[Any] = ()
    ) -> None:
        self._engine, self._kind, self._variant = engine, kind, variant
        # None marks shapes with which the step failed.
        self._made: dict[Hashable, Recorded | None] = dict(made)

    def copy(self) -> "Recordings":
        return Recordings(self._engine, self._kind, self._variant, self._made.items())

    def of(self, batch: Batch, unknown: Axes, config: StepConfig) -> Recorded:
        """Returns the recording for `batch`, and makes it if there is none yet."""
        return self._first_that_works(batch, unknown, config, self._made, builds_only=False)

    def build(self, batch: Batch, unknown: Axes, config: StepConfig) -> None:
        """Creates the model's variables from the batch's shapes, and keeps no recording."""
        self._first_that_works(batch, unknown, config, {}, builds_only=True)

    def _first_that_works(
        self,
        batch: Batch,
        unknown: Axes,
        config: StepConfig,
        made: dict[Hashable, Recorded | None],
        builds_only: bool,
    ) -> Recorded:
        # Under a scaled loss, it is the recording that decides what batch norm does.
        kind = batch.structure, config.scales_its_loss and config.has_few_rows
        tries = {
            (kind, *batches.leaves(batch.specs(axes, sum(batch.rows)))): axes
            for axes in self._ever_fewer(batch, unknown, config)
        }
        *earlier, last = tries
        recorded, failed = None, []
        for key in earlier:
            with contextlib.suppress(
                *_OF_UNKNOWN_SIZES
            ):  # If no size is at fault, all tries raise.
                if key not in made:
                    made[key] = self._record(batch, tries[key], config, builds_only)
            if recorded := made.get(key):
                break
            failed.append(key)
        if recorded is None:
            recorded = made.get(last) or self._record(batch, tries[last], config, builds_only)
            made[last] = recorded
        made.update(dict.fromkeys(failed))
        return recorded

    def _ever_fewer(self, batch: Batch, unknown: Axes, config: StepConfig) -> Iterator[Axes]:
        """Yields the sets of axes to leave unknown, in the order in which they are tried."""
        rows = batch.row_axes
        layers = layers_of(self._engine.model)
        if not any(has_global_state(layer, config.typical_rows) for layer in layers):
            yield unknown | rows if config.scales_its_loss else unknown
            if config.scales_its_loss or unknown & rows:
                yield batch.uneven_axes | rows
        if not batch.uneven_axes:
            yield unknown - rows
        yield batch.uneven_axes | rows if batch.uneven_axes else frozenset()

    def _record(
        self, batch: Batch, unknown: Axes, config: StepConfig, builds_only: bool
    ) -> Recorded:
        engine, kind, knows_rows = self._engine, self._kind, not batch.row_axes <= unknown
        config = dataclasses.replace(
            config,
            written_for=WrittenFor.ONE_DEVICE if knows_rows else config.written_for,
            for_xla=bool(engine.effective_mode()),  # A shape past the limit may be compiled later.
        )
        step, specs = getattr(engine.model, f"{kind}_step"), batch.specs(unknown, sum(batch.rows))
        if builds_only and kind == "train" and engine.has_stock_train_step:
            step = functools.partial(_loss_alone, engine.model)
        record = record_once if builds_only else record_until_built
        made = record_model_step(
            engine, kind, step, specs, config, self._variant, knows_rows, record
        )
        return Recorded(made, unknown)


def _loss_alone(model: keras.Model, data: Any) -> Any:
    """Runs the forward pass and the loss: all of Keras's `train_step` that can make a weight."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    compute_loss = keras_private.compute_loss.of(model)
    return compute_loss(x, y, model(x, training=True), sample_weight, training=True)


def record_model_step(
    engine: Engine,
    kind: str,
    step: Callable[[Any], Any],
    specs: Any,
    config: StepConfig,
    variant: Variant,
    knows_rows: bool,
    record: Callable[..., Recording] = record_until_built,
) -> Recording:
    """Records `step`. The recording outputs the step's result, and the norms if they are wanted."""
    model = engine.model
    restarts_seeds = counts_steps = kind == "train" and record is record_until_built

    def run(recorder: Recorder, data: Any) -> Any:
        nonlocal counts_steps
        optimizers = optimizers_of(model)
        with keras_hooks(recorder, variant) as watch:
            if restarts_seeds:
                seeds.restart_from_step([engine.step_generator, *generators_of(model)], optimizers)
            result = step(data)
        counts_steps = any(optimizer in optimizers for optimizer in watch.applied)
        return result, watch.norms()

    with sharding.at_birth(engine):
        recording = record(run, specs, config, knows_rows)
        if restarts_seeds and not counts_steps:
            restarts_seeds = False
            recording = record(run, specs, config, knows_rows)
    engine.restore_optimizers()
    return recording
