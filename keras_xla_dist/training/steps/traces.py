"""Finds the program for a batch, and traces one when there is none."""

import functools
from collections.abc import Hashable
from typing import Any

from keras_xla_dist.core import shape_limit
from keras_xla_dist.core.driver import Driver
from keras_xla_dist.core.program import Program
from keras_xla_dist.core.tracing.trace import flat_tensors
from keras_xla_dist.options import JitCompile
from keras_xla_dist.training.data import batches
from keras_xla_dist.training.data.batches import Batch
from keras_xla_dist.training.engine import Engine
from keras_xla_dist.training.steps import recording


class Traces:
    """Those of one kind of step."""

    def __init__(self, engine: Engine, kind: str, measures_norms: bool) -> None:
        self._engine = engine
        self._kind = kind
        self._limit = engine.options.max_shapes
        self._measures_norms = measures_norms
        self._by_batch: dict[Hashable, Driver] = {}
        self._by_trace: dict[Hashable, Driver] = {}
        self._first_shapes: dict[str, Any] = {}
        self._changing_axes: dict[str, frozenset[tuple[int, int]]] = {}
        self.sizes_change_inside = False

    def driver(self, batch: Batch) -> Driver:
        driver = self._by_batch.get(batch.key)
        if driver is None:
            self._first_shapes.setdefault(batch.structure, batch.shapes[0])
            self._changing_axes[batch.structure] = self._changing_axes_with(batch)
            driver = self._find_or_trace(batch, self._by_trace)
            if len(self._by_batch) < 4 * self._limit:
                self._by_batch[batch.key] = driver
        return driver

    def preview(self, batch: Batch) -> Program:
        """Returns a program like the one that would run `batch`, and changes no later step."""
        driver = self._by_batch.get(batch.key)
        if driver is None or not driver.proven:
            have_run = {key: known for key, known in self._by_trace.items() if known.proven}
            driver = self._find_or_trace(batch, have_run)
        if not driver.proven:
            driver.program.rehearse()
        return driver.program

    def agree_with_workers(self, batch: Batch) -> None:
        """Takes the chief's routes, and checks that all workers will exchange the same."""
        team = self._engine.team
        routes = {route.variable: route.route for route in self.driver(batch).program.trace.routes}
        chief_routes = team.gather_json(list(routes.values()), "routes")[0]
        agreed = dict(zip(routes, chief_routes, strict=False))
        self._engine.routes.update(agreed)
        if agreed != routes:
            self._by_batch.clear()
            self._by_trace.clear()
        team.require_same({"models' steps": self.driver(batch).program.exchange_signature()})

    def has_outgrown_xla(self, driver: Driver) -> bool:
        """Whether the sizes inside a step have changed too often. Later traces avoid XLA."""
        if len(driver.inner_shapes) <= self._limit or not driver.program.jit_compile:
            return False
        self.sizes_change_inside = True
        self._by_batch.clear()
        return True

    def past_the_limit(self) -> str:
        """Names what has had too many shapes for another to be compiled, if anything has."""
        if self.sizes_change_inside:
            return "A tensor inside the step"
        return "The batch" if len(self._by_batch) >= self._limit else ""

    def _find_or_trace(self, batch: Batch, known: dict[Hashable, Driver]) -> Driver:
        """Returns a driver from `known`, or a new one, which it adds if other batches fit it."""
        engine = self._engine
        jit_compile: JitCompile = engine.effective_mode()
        why_not = "op determinism is on" if engine.mode and not jit_compile else ""
        if jit_compile and (subject := self.past_the_limit()):
            jit_compile, why_not = False, shape_limit.too_many_shapes(subject.lower(), self._limit)
        unknown_axes = batch.uneven_axes
        if not jit_compile:
            unknown_axes |= self._changing_axes_with(batch)
        specs = batch.specs(unknown_axes)
        traits = batch.is_global, 0 in batch.rows, bool(batch.uneven_axes), jit_compile, why_not
        key: Hashable = batch.structure, tuple(batches.leaves(specs)), batch.odd_leaves, traits
        if driver := known.get((key, None)) or known.get((key, sum(batch.rows))):
            return driver

        trace = recording.trace_for(
            engine, self._kind, batch, specs, bool(jit_compile), self._measures_norms
        )
        spread = functools.partial(
            batches.spread,
            specs=specs,
            splits=batch.is_global and engine.replicas.count > 1,
            whole=trace.setting.whole_inputs,
            local_count=len(engine.replicas.devices),
        )
        known[key, trace.fixed_rows] = driver = Driver(
            Program(trace, jit_compile, why_not),
            spread,
            flat_tensors if self._kind == "predict" else lambda outputs: outputs[0],
        )
        return driver

    def _changing_axes_with(self, batch: Batch) -> frozenset[tuple[int, int]]:
        """Returns the axes whose size has not been the same in `batch` and all before it."""
        first = self._first_shapes.get(batch.structure, batch.shapes[0])
        changed = {
            (index, axis)
            for index, (old, new) in enumerate(zip(first, batch.shapes[0], strict=True))
            for axis, sizes in enumerate(zip(old[2], new[2], strict=False))
            if sizes[0] != sizes[1]
        }
        return self._changing_axes.get(batch.structure, frozenset()) | changed
