"""Runs a model's train, test or predict step on batches, tracing it when needed."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from keras_xla_dist.core.driver import Driver
from keras_xla_dist.core.program import Program
from keras_xla_dist.core.shape_limit import MOST_SHAPES, give_up_on_shapes, too_many_shapes
from keras_xla_dist.core.tracing.trace import flat_tensors
from keras_xla_dist.options import JitCompile
from keras_xla_dist.training import batches, eager, steps
from keras_xla_dist.training.batches import Batch

if TYPE_CHECKING:
    from keras_xla_dist.training.engine import Engine


class Runner:
    """Holds the traces of one kind of step."""

    def __init__(self, engine: "Engine", kind: str) -> None:
        self._engine = engine
        self.kind = kind
        self._by_batch: dict[Hashable, Driver] = {}
        self._by_trace: dict[Hashable, Driver] = {}
        self._first_shapes: dict[str, Any] = {}
        self._changing_axes: dict[str, frozenset[tuple[int, int]]] = {}
        self._sizes_change_inside = False
        self._previous: tuple[str, Any] = "", ()  # The last batch's structure and shapes.

    def run(self, group: Sequence[Batch]) -> Any:
        """Runs a step for each batch. Returns the last logs, or all the predictions."""
        engine = self._engine
        if engine.runs_eagerly:
            results = [eager.run_step(engine, self.kind, batch) for batch in group]
        else:
            results = []
            for _, alike in itertools.groupby(group, lambda batch: batch.key):
                results += self._run_alike(list(alike))
        return batches.concatenate(results) if self.kind == "predict" else results[-1]

    def program_for(self, batch: Batch) -> Program:
        return self._driver(batch).program

    def preview(self, batch: Batch) -> Program:
        """Returns a program like the one that would run `batch`, and changes no later step."""
        driver = self._by_batch.get(batch.key)
        if driver is None or not driver.proven:
            have_run = {key: known for key, known in self._by_trace.items() if known.proven}
            driver = self._find_or_trace(batch, have_run)
        if not driver.proven:
            driver.program.rehearse()
        return driver.program

    def _run_alike(self, group: list[Batch]) -> list[Any]:
        engine, results = self._engine, []
        while group:
            batch = group[0]
            driver = self._driver(batch)
            if engine.must_compare_workers:
                driver = self._agreed_driver(driver, batch)
            program = driver.program
            if program.why_not_compiled:
                self._give_up_on_shapes(batch)
            is_new = batch.key not in driver.proven
            together = len(group) if not is_new and self._can_loop(driver) else 1
            tensors = [batches.step_tensors(member, engine.replicas) for member in group[:together]]
            if is_new:
                program.check_strictly()
                program.rehearse(bodies_only=True)
                with engine.activity_log.compiling(self.kind, program, self._change(batch)):
                    outputs = driver.run(batch.key, tensors[0])
                engine.notices.review(program)
            elif together > 1:
                outputs = driver.run_many(tensors)
            else:
                outputs = driver.run(batch.key, tensors[0])
            if len(driver.inner_shapes) > MOST_SHAPES and program.jit_compile:
                self._sizes_change_inside = True
                self._by_batch.clear()
                self._give_up_on_shapes(batch)
            engine.notices.ran(program)
            results.append(self._result(program, batch, outputs, together))
            self._previous, group = (batch.structure, batch.shapes[0]), group[together:]
        return results

    def _can_loop(self, driver: Driver) -> bool:
        return (
            self.kind != "predict"
            and self._engine.replicas.worker_count == 1
            and not self._engine.measures_norms
            and not driver.program.trace.ragged_inputs
            and len(driver.inner_shapes) <= 1
        )

    def _result(self, program: Program, batch: Batch, outputs: list[tf.Tensor], count: int) -> Any:
        if self.kind == "predict":
            return self._predictions(program, batch, outputs)
        logs, norms = program.trace.result
        if type(logs) is dict and not norms and all(map(tf.is_symbolic_tensor, logs.values())):
            # The usual case, for which `pack` takes a tenth of a small step.
            logs = logs | dict(zip(sorted(logs), outputs, strict=True))
        else:
            logs, norms = program.trace.pack(outputs)
        if self.kind == "train":
            self._engine.activity_log.stepped(program, sum(batch.rows), [norms] * count)
        return logs

    def _predictions(self, program: Program, batch: Batch, outputs: list[tf.Tensor]) -> Any:
        trace, engine = program.trace, self._engine
        if engine.replicas.worker_count > 1:
            outputs = list(itertools.chain(*engine.team.gather_tensors(outputs, "predictions")))
        width = len(trace.outputs)
        shards = [
            tf.nest.flatten(trace.pack(outputs[index * width : (index + 1) * width])[0])
            for index, rows in enumerate(batch.rows)
            if rows or (index == 0 and not any(batch.rows))
        ]
        with tf.device("CPU:0"):
            joined = [
                batches.concatenate(column) if varies else column[0]
                for column, varies in zip(
                    zip(*shards, strict=True), trace.varying_results, strict=True
                )
            ]
        return tf.nest.pack_sequence_as(trace.result[0], joined)

    def _driver(self, batch: Batch) -> Driver:
        driver = self._by_batch.get(batch.key)
        if driver is None:
            driver = self._make_driver(batch)
            if len(self._by_batch) < 4 * MOST_SHAPES:
                self._by_batch[batch.key] = driver
        return driver

    def _make_driver(self, batch: Batch) -> Driver:
        self._note_changes(batch)
        return self._find_or_trace(batch, self._by_trace)

    def _find_or_trace(self, batch: Batch, known: dict[Hashable, Driver]) -> Driver:
        """Returns a driver from `known`, or a new one, which it adds if other batches fit it."""
        engine = self._engine
        jit_compile: JitCompile = engine.effective_mode()
        why_not = "op determinism is on" if engine.mode and not jit_compile else ""
        if jit_compile and (subject := self._past_the_limit()):
            jit_compile, why_not = False, too_many_shapes(subject.lower())
        unknown_axes = batch.uneven_axes
        if not jit_compile:
            unknown_axes |= self._changing_axes_with(batch)
        specs = batch.specs(unknown_axes)
        traits = batch.is_global, 0 in batch.rows, bool(batch.uneven_axes), jit_compile, why_not
        key: Hashable = batch.structure, tuple(batches.leaves(specs)), batch.odd_leaves, traits
        if driver := known.get((key, None)) or known.get((key, sum(batch.rows))):
            return driver

        trace = steps.trace_for(engine, self.kind, batch, specs, bool(jit_compile))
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
            flat_tensors if self.kind == "predict" else lambda outputs: outputs[0],
        )
        return driver

    def _past_the_limit(self) -> str:
        """Names what has had too many shapes for another to be compiled, if anything has."""
        if self._sizes_change_inside:
            return "A tensor inside the step"
        return "The batch" if len(self._by_batch) >= MOST_SHAPES else ""

    def _give_up_on_shapes(self, batch: Batch) -> None:
        engine, subject = self._engine, self._past_the_limit()
        if subject and (mode := engine.effective_mode()):
            if not self._sizes_change_inside and (change := self._change(batch)):
                subject += f" ({change})"
            give_up_on_shapes(mode, engine.notices, subject)

    def _agreed_driver(self, driver: Driver, batch: Batch) -> Driver:
        """Takes the chief's routes, and checks that all workers will exchange the same."""
        engine = self._engine
        engine.must_compare_workers = False
        routes = {route.variable: route.route for route in driver.program.trace.routes}
        chief_routes = engine.team.gather_json(list(routes.values()), "routes")[0]
        agreed = dict(zip(routes, chief_routes, strict=False))
        engine.routes.update(agreed)
        if agreed != routes:
            self._by_batch.clear()
            self._by_trace.clear()
            driver = self._driver(batch)
        engine.team.require_same({"models' steps": driver.program.exchange_signature()})
        return driver

    def _note_changes(self, batch: Batch) -> None:
        self._first_shapes.setdefault(batch.structure, batch.shapes[0])
        self._changing_axes[batch.structure] = self._changing_axes_with(batch)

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

    def _change(self, batch: Batch) -> str | None:
        """Names the input whose shape differs from that in the previous batch."""
        structure, shapes = self._previous
        if structure != batch.structure:
            return None
        pairs = zip(shapes, batch.shapes[0], strict=True)
        for name, (old, new) in zip(_input_names(batch), pairs, strict=True):
            if old != new:
                return f"input {name} changed from {old[1]}{list(old[2])} to {new[1]}{list(new[2])}"
        return f"the replicas' rows changed to {list(batch.rows)}"


def _input_names(batch: Batch) -> list[str]:
    data = batch.parts[0]
    parts = data if isinstance(data, tuple) and len(data) <= 3 else (data,)
    return [
        name + "".join(f"[{key!r}]" for key in path)
        for name, part in zip(("x", "y", "sample_weight"), parts, strict=False)
        for path, leaf in keras.tree.flatten_with_path(part)
        if leaf is not None
    ]
