"""Finds the program for a batch, and traces one when there is none."""

import dataclasses
import functools
from collections.abc import Hashable

from keras_xla_dist.core.record import trace
from keras_xla_dist.core.run.driver import Driver
from keras_xla_dist.core.run.program import Program
from keras_xla_dist.core.run.shape_limit import ShapeLimit, too_many_shapes
from keras_xla_dist.integration.data import batches
from keras_xla_dist.integration.data.batches import Axes, Batch
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.steps import recordings
from keras_xla_dist.integration.steps.log import Variant
from keras_xla_dist.integration.steps.shown_shapes import ShownShapes
from keras_xla_dist.options import JitCompile

# A length's full batch and its short one count as one shape.
_SIZES_OF_A_LENGTH = 2
# After this many steps in a row that were mostly padding, their size gets a shape of its own.
_MOST_WASTEFUL_STEPS = 16


class Traces:
    """Those of one kind of step."""

    def __init__(self, engine: Engine, kind: str, variant: Variant) -> None:
        self._engine = engine
        self._kind = kind
        self._variant = variant
        self._limit = ShapeLimit(engine.options.max_shapes)
        self._wasteful_steps = 0
        self.sizes_change_inside = False
        self._forget()

    def fitted(self, batch: Batch) -> Batch:
        """Pads a batch to a size that is compiled already, if the step allows that."""
        held = None
        if (batch.key, batch.undeclared) not in self._by_batch:
            hidden = self._hidden_axes(batch)
            held = self._room_for(batch, hidden)
        is_wasteful = held is not None and sum(held) >= 2 * sum(batch.rows)
        self._wasteful_steps = self._wasteful_steps + 1 if is_wasteful else 0
        if held is None or self._wasteful_steps > _MOST_WASTEFUL_STEPS:
            return batch
        batch = dataclasses.replace(batch, undeclared=hidden)
        return batches.padded(batch, held, self._engine.replicas.first_id)

    def driver(self, batch: Batch) -> Driver:
        if batch.padded_to:
            return self._sizes[batch.lengths][batch.undeclared, batch.padded_to]
        if driver := self._by_batch.get((batch.key, batch.undeclared)):
            return driver
        hidden = self._hidden_axes(batch)
        is_admitted = self._limit.admits(self._counted_as(batch))
        driver = self._find_or_trace(batch, hidden, is_admitted, self._by_trace, self._recordings)
        if is_admitted:
            self._by_batch[batch.key, batch.undeclared] = driver
            self._sizes.setdefault(batch.lengths, {})[hidden, batch.rows] = driver
        return driver

    def preview(self, batch: Batch) -> Program:
        """Returns a program like the one that would run `batch`, and changes no later step."""
        driver = self._by_batch.get((batch.key, batch.undeclared))
        hidden = self._hidden_axes(batch, keeps=False)
        if driver is None and (held := self._room_for(batch, hidden)):
            driver = self._sizes[batch.lengths][hidden, held]
        if driver is None or not driver.proven:
            have_run = {key: known for key, known in self._by_trace.items() if known.proven}
            is_admitted = self._limit.allows(self._counted_as(batch))
            driver = self._find_or_trace(
                batch, hidden, is_admitted, have_run, self._recordings.copy()
            )
        if not driver.proven:
            driver.program.rehearse()
        return driver.program

    def build(self, batch: Batch) -> None:
        """Makes every variable that the step makes on its first call, and keeps no trace."""
        config = recordings.config_for(self._engine, self._kind, batch, for_xla=False)
        self._recordings.copy().of(batch, self._hidden_axes(batch, keeps=False), config)

    def agree_with_workers(self, batch: Batch) -> None:
        """Takes the chief's routes, and checks that all workers will exchange the same."""
        team = self._engine.team
        routes = {route.variable: route.route for route in self.driver(batch).program.trace.routes}
        chief_routes = team.gather_json(list(routes.values()), "routes")[0]
        agreed = dict(zip(routes, chief_routes, strict=False))
        self._engine.routes.update(agreed)
        if agreed != routes:
            self._forget()
        team.require_same({"models' steps": self.driver(batch).program.exchange_signature()})

    def has_outgrown_xla(self, driver: Driver) -> bool:
        """Whether the sizes inside a step have changed too often. Later traces avoid XLA."""
        is_within = len(driver.inner_shapes) <= self._engine.options.max_shapes
        if is_within or not driver.program.jit_compile:
            return False
        self.sizes_change_inside = True
        self._by_batch.clear()
        return True

    @property
    def past_the_limit(self) -> str:
        """Names what has had too many shapes, when a step is not compiled for that reason."""
        return "A tensor inside the step" if self.sizes_change_inside else "The batch"

    def _forget(self) -> None:
        self._recordings = recordings.Recordings(self._engine, self._kind, self._variant)
        self._by_batch: dict[Hashable, Driver] = {}  # All but those past the limit.
        self._by_trace: dict[Hashable, Driver] = {}
        # For each set of lengths, the hidden axes and replicas' rows that it was admitted with.
        self._sizes: dict[Hashable, dict[tuple[Axes, tuple[int, ...]], Driver]] = {}

    def _hidden_axes(self, batch: Batch, keeps: bool = True) -> Axes:
        return self._engine.traces(self._kind, "signatures", ShownShapes).hidden_axes(batch, keeps)

    def _counted_as(self, batch: Batch) -> Hashable:
        sizes = {rows for _, rows in self._sizes.get(batch.lengths, {})}
        is_free = batch.rows in sizes or len(sizes) < _SIZES_OF_A_LENGTH
        return batch.lengths if is_free else (batch.lengths, batch.rows)

    def _room_for(self, batch: Batch, hidden: Axes) -> tuple[int, ...] | None:
        """Returns the smallest shards that `batch` can be padded to."""
        rows, each = batch.rows, len(batch.starts)
        workers = (rows[first : first + each] for first in range(0, len(rows), each))
        has_rows_to_copy = batch.is_global or all(map(any, workers))
        roomy = (
            held
            for (axes, held), driver in self._sizes.get(batch.lengths, {}).items()
            if axes == hidden
            and driver.program.trace.pads_rows
            and all(map(int.__le__, rows, held))
        )
        is_worth_it = has_rows_to_copy and not self.sizes_change_inside
        return min(roomy, key=sum, default=None) if is_worth_it else None

    def _find_or_trace(
        self,
        batch: Batch,
        hidden: Axes,
        is_admitted: bool,
        known: dict[Hashable, Driver],
        made: recordings.Recordings,
    ) -> Driver:
        """Returns a driver from `known`, or a new one, which it adds."""
        engine = self._engine
        jit_compile: JitCompile = engine.effective_mode()
        why_not = "op determinism is on" if engine.mode and not jit_compile else ""
        if jit_compile and (self.sizes_change_inside or not is_admitted):
            subject = self.past_the_limit.lower()
            jit_compile, why_not = False, too_many_shapes(subject, engine.options.max_shapes)
        config = recordings.config_for(engine, self._kind, batch, bool(jit_compile))
        recorder, result, unknown = made.of(batch, hidden, config)
        # XLA compiles for each length anyway. Without it, one program serves them all.
        specs = batch.specs(batch.uneven_axes if jit_compile else unknown)
        traits = batch.is_global, batch.odd_leaves, config.some_idle, config.lengths
        has_few_rows = bool(recorder.norms) and config.has_few_rows
        key = recorder, tuple(batches.leaves(specs)), traits, has_few_rows, jit_compile, why_not
        if driver := known.get((key, None)) or known.get((key, sum(batch.rows))):
            return driver

        program = Program(trace.partition(recorder, result, specs, config), jit_compile, why_not)
        spread = functools.partial(
            batches.spread,
            specs=specs,
            splits=batch.is_global and engine.replicas.count > 1,
            whole=config.whole_inputs,
            local_count=len(engine.replicas.devices),
        )
        collect = trace.flat_tensors if self._kind == "predict" else lambda outputs: outputs[0]
        known[key, program.trace.fixed_rows] = driver = Driver(program, spread, collect)
        return driver
