"""Finds the compiled program for a batch, and makes one when there is none.

A new shape is recorded, partitioned and wrapped in a `Driver`, which runs it. After
`Options.max_shapes` shapes, further ones run without XLA.
"""

import functools
import weakref
from collections.abc import Hashable

from keras_xla_dist.core.diagnostics.progress import phase
from keras_xla_dist.core.graph.structures import flat_tensors
from keras_xla_dist.core.partition.recording import Recording
from keras_xla_dist.core.run.cache import ProgramCache
from keras_xla_dist.core.run.driver import Driver
from keras_xla_dist.core.run.program import Program
from keras_xla_dist.integration.data import batches
from keras_xla_dist.integration.data.batches import Axes, Batch
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.steps.log import Variant
from keras_xla_dist.integration.steps.recordings import Recordings, config_for
from keras_xla_dist.integration.steps.short_batches import ShortBatches
from keras_xla_dist.integration.steps.shown_shapes import ShownShapes
from keras_xla_dist.options import JitCompile


class Traces:
    """Caches the recordings and programs of one kind of step: train, test or predict."""

    def __init__(self, engine: Engine, kind: str, variant: Variant) -> None:
        self._engine = engine
        self._kind = kind
        self._variant = variant
        self.sizes_change_inside = False
        self._forget()

    def fitted(self, batch: Batch) -> Batch:
        """Pads a batch to a size that is compiled already, if the step allows that."""
        if (batch.key, batch.undeclared) in self._by_batch or self.sizes_change_inside:
            return self._short.as_it_is(batch)
        return self._short.padded(batch, self._hidden_axes(batch))

    def driver(self, batch: Batch) -> Driver:
        """Returns the driver that runs `batch`, and makes it if there is none yet."""
        if batch.padded_to:
            return self._short.driver(batch)
        if driver := self._by_batch.get((batch.key, batch.undeclared)):
            return driver
        hidden = self._hidden_axes(batch)
        is_admitted = self.cache.admits(self._short.counted_as(batch))
        driver = self._find_or_make(batch, hidden, is_admitted, self.cache, self._recordings)
        if is_admitted:
            self._by_batch[batch.key, batch.undeclared] = driver
            self._short.add(batch, hidden, driver)
        return driver

    def preview(self, batch: Batch) -> Driver:
        """Returns a driver like the one that would run `batch`, and changes no later step."""
        driver = self._by_batch.get((batch.key, batch.undeclared))
        hidden = self._hidden_axes(batch, keeps=False)
        if driver is None and not self.sizes_change_inside:
            fitted = self._short.best_fit(batch, hidden)
            driver = self._short.driver(fitted) if fitted else None
        if driver is None or not driver.has_run:
            cache = self.cache.for_a_preview()
            is_admitted = cache.admits(self._short.counted_as(batch))
            driver = self._find_or_make(batch, hidden, is_admitted, cache, self._recordings.copy())
        return driver

    def build(self, batch: Batch) -> None:
        """Creates the model's variables by tracing the step on the shapes of `batch`."""
        config = config_for(self._engine, self._kind, batch, for_xla=False)
        with phase("building the model"):
            self._recordings.build(batch, self._hidden_axes(batch, keeps=False), config)

    def agree_with_workers(self, batch: Batch) -> None:
        """Checks that all workers' steps will exchange the same tensors.

        It first adopts the chief's routes, which say whether each sparse gradient is sent as
        slices.
        """
        team, own = self._engine.team, self.driver(batch).program.trace.recording.routes
        routes = {name: route.route for name, route in own.items()}
        chief_routes = team.gather_json(list(routes.values()), "routes")[0]
        agreed = dict(zip(routes, chief_routes, strict=False))
        self._engine.routes.update(agreed)
        if agreed != routes:
            self._forget()
        team.require_same({"models' steps": self.driver(batch).program.exchange_signature()})

    def has_outgrown_xla(self, driver: Driver) -> bool:
        """Returns whether sizes inside the step changed too often. Later traces then skip XLA."""
        if len(driver.inner_shapes) <= self.cache.limit or not driver.program.jit_compile:
            return False
        self.sizes_change_inside = True
        self._by_batch.clear()
        return True

    @property
    def past_the_limit(self) -> str:
        """Names what has had too many shapes, when a step is not compiled for that reason."""
        return "A tensor inside the step" if self.sizes_change_inside else "The batch"

    def _forget(self) -> None:
        self._recordings = Recordings(self._engine, self._kind, self._variant)
        self.cache = ProgramCache(self._engine.options.max_shapes)
        self._by_batch: dict[Hashable, Driver] = {}  # A fast lookup for shapes within the limit.
        self._need_lengths: weakref.WeakSet[Recording] = weakref.WeakSet()
        self._short = ShortBatches(self._engine.replicas)

    def _hidden_axes(self, batch: Batch, keeps: bool = True) -> Axes:
        return self._engine.traces(self._kind, "shapes", ShownShapes).hidden_axes(batch, keeps)

    def _find_or_make(
        self, batch: Batch, hidden: Axes, is_admitted: bool, cache: ProgramCache, made: Recordings
    ) -> Driver:
        engine = self._engine
        jit_compile: JitCompile = engine.effective_mode()
        why_not = "op determinism is on" if engine.mode and not jit_compile else ""
        if jit_compile and (self.sizes_change_inside or not is_admitted):
            jit_compile, why_not = False, cache.too_many_shapes(self.past_the_limit.lower())
        config = config_for(engine, self._kind, batch, bool(jit_compile))

        def driver_for(axes: Axes) -> Driver:
            def make() -> Driver:
                spread = functools.partial(
                    batches.spread,
                    specs=specs,
                    splits=batch.is_global and engine.replicas.count > 1,
                    whole=config.whole_inputs,
                    local_count=len(engine.replicas.devices),
                )
                collect = flat_tensors if self._kind == "predict" else lambda outputs: outputs[0]
                program = Program(recording, specs, config, jit_compile, why_not)
                return Driver(program, spread, collect)

            specs = batch.specs(axes)
            traits = batch.is_global, batch.odd_leaves, config.some_idle, config.lengths
            has_few_rows = recording.has_batch_norm and config.has_few_rows
            key = recording, *batches.leaves(specs), traits, has_few_rows, jit_compile, why_not
            return cache.driver(key, sum(batch.rows), make)

        with phase(f"{self._kind} step"):
            recording, unknown = made.of(batch, hidden, config)
            if not jit_compile or not unknown - batch.row_axes - batch.uneven_axes:
                return driver_for(unknown)
            # One trace serves all lengths, unless the step is better off with each length fixed.
            if recording not in self._need_lengths and not batch.uneven_axes:
                driver = driver_for(unknown)
                if driver.has_run or driver.suits_any_length(
                    batches.step_tensors(batch, engine.replicas)
                ):
                    return driver
                self._need_lengths.add(recording)
            return driver_for(batch.uneven_axes)
