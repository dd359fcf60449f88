"""Takes batches through a model's train, test or predict step, to its logs or predictions."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm import failures
from keras_xla_dist.core.diagnostics.progress import phase
from keras_xla_dist.core.run.driver import Driver
from keras_xla_dist.core.run.fitting import NeedsSaving
from keras_xla_dist.core.run.program import Program
from keras_xla_dist.integration.data import batches
from keras_xla_dist.integration.data.batches import Batch
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.state import accumulation
from keras_xla_dist.integration.state.room import room_for
from keras_xla_dist.integration.steps import eager
from keras_xla_dist.integration.steps.log import StepLog, Variant
from keras_xla_dist.integration.steps.padding import Skipper
from keras_xla_dist.integration.steps.traces import Traces


def runner_for(engine: Engine, kind: str, log: StepLog | None = None) -> "Runner":
    measures_norms = kind == "train" and log is not None and log.norms is not None
    defers_sums = (log is None or log.defers_sums) and accumulation.can_defer(engine)
    variant = Variant(measures_norms, defers_sums and kind == "train" and not measures_norms)
    return engine.traces(kind, variant, lambda: Runner(engine, kind, variant))


class Runner:
    def __init__(self, engine: Engine, kind: str, variant: Variant) -> None:
        self._engine = engine
        self._kind = kind
        self._can_loop = kind != "predict" and not engine.has_peers and not variant.measures_norms
        self.traces = Traces(engine, kind, variant)
        self.skipper = Skipper(engine)
        # A step takes all devices, and its collectives must not meet those of another thread's.
        self._turn = threading.RLock()
        self._previous: tuple[str, Any] = "", ()  # The last batch's structure and shapes.

    def run(
        self,
        group: Sequence[Batch],
        log: StepLog,
        compares_workers: bool,
        job_steps: int | None = None,
    ) -> Any:
        """Runs a step for each batch. Returns the last logs, or all the predictions.

        Raises `NeedsSaving`, before any step and on all workers, if the optimizer must be sharded.

        Args:
            job_steps: How many steps of this kind the whole job has, if that is known.
        """
        results: list[Any] = []
        with self._turn, failures.on_all_workers(self._engine.replicas):
            if self._engine.runs_eagerly:
                for batch in group:
                    results.append(eager.run_step(self._engine, self._kind, batch))
                    self._count(None, batch, 1)
            else:
                if compares_workers:
                    self.traces.agree_with_workers(group[0])
                    self._agree_on_savings(group[0])
                for _, alike in itertools.groupby(group, lambda batch: batch.key):
                    self._run_alike(list(map(self.traces.fitted, alike)), log, results, job_steps)
        return batches.concatenate(results) if self._kind == "predict" else results[-1]

    def _agree_on_savings(self, batch: Batch) -> None:
        engine, count = self._engine, 0
        if self._kind == "train" and (own := room_for(engine, may_shard=True)).savings:
            try:
                tensors = batches.step_tensors(batch, engine.replicas)
                self.traces.driver(batch).fit(tensors, lambda: own)
            except NeedsSaving as need:
                count = need.count
            if count := max(engine.team.gather_json(count, "savings")):
                raise NeedsSaving(count)

    def _run_alike(
        self, group: list[Batch], log: StepLog, results: list[Any], job_steps: int | None
    ) -> None:
        engine, replicas = self._engine, self._engine.replicas
        while group:
            batch = group[0]
            driver = self.traces.driver(batch)
            if driver.program.why_not_compiled:
                self._give_up_on_shapes(batch, log)
            can_loop = self._can_loop and driver.can_loop(batch.key) and group[-1].key == batch.key
            if skipped := self.skipper.prepared(batch, driver, job_steps):
                driver, batch, can_loop = skipped.driver, skipped.batch, False
            program, is_first = driver.program, batch.key not in driver.proven
            count = len(group) if can_loop else 1
            tensors = [batches.step_tensors(one, replicas) for one in (batch, *group[1:count])]
            if count > 1:
                outputs = driver.run_many(batch.key, tensors, log.notices)
            else:
                compiling = functools.partial(self._compiling, driver, batch, log)
                may_shard = self._kind == "train" and not results and not engine.has_peers
                room = functools.partial(room_for, engine, may_shard)
                tables = skipped.tables if skipped else lambda most_rows: []
                outputs = driver.run(batch.key, tensors[0], log.notices, compiling, room, tables)
            if skipped and self.skipper.has_new_shapes(skipped) and not is_first:
                driver.compiled_late = "it skips padding, and has met rows of a new length"
            if driver.compiled_late and program.jit_compile:
                self._engine.tally.compilations += 1
                log.compiled(self._kind, driver.compiled_late)
            if self.traces.has_outgrown_xla(driver):
                self._give_up_on_shapes(batch, log)
            if self._kind == "predict":
                places = skipped.hands.dealt if skipped else None
                results.append(self._predictions(program, batch, outputs, places))
            else:
                results.append(_logs(program, outputs, log))
            self._count(driver.program, batch, count, skipped.tokens if skipped else 0)
            self._previous, group = (batch.structure, batch.shapes[0]), group[count:]

    @contextlib.contextmanager
    def _compiling(self, driver: Driver, batch: Batch, log: StepLog) -> Iterator[None]:
        with phase(f"{self._kind} step"), contextlib.ExitStack() as stack:
            if driver.program.jit_compile:
                self._engine.tally.compilations += 1
                stack.enter_context(log.compiling(self._kind, self._change(batch)))
            yield

    def _count(self, program: Program | None, batch: Batch, steps: int, tokens: int = 0) -> None:
        if self._kind == "train":
            tally = self._engine.tally
            tally.program, self._engine.is_sharded_on_trial = program, False
            tally.steps += steps
            tally.tokens += tokens
            tally.rows += steps * sum(batch.rows)

    def _give_up_on_shapes(self, batch: Batch, log: StepLog) -> None:
        subject = self.traces.past_the_limit
        if mode := self._engine.effective_mode():
            if not self.traces.sizes_change_inside and (change := self._change(batch)):
                subject += f" ({change})"
            self.traces.cache.give_up(mode, log.notices, subject)

    def _predictions(
        self, program: Program, batch: Batch, outputs: list[tf.Tensor], places: np.ndarray | None
    ) -> Any:
        """Joins the replicas' results. `places` says where each row was in the batch as given."""
        trace, engine = program.trace, self._engine
        if engine.has_peers:
            outputs = list(itertools.chain(*engine.team.gather_tensors(outputs, "predictions")))
        width = len(trace.outputs)
        shards = [
            tf.nest.flatten(trace.pack(outputs[index * width : (index + 1) * width])[0])
            for index, rows in enumerate(batch.rows)
            if rows or (index == 0 and not any(batch.rows))
        ]
        joined = []
        with tf.device("CPU:0"):
            for varies, *column in zip(trace.varying_results, *shards, strict=True):
                if varies and batch.padded_to:
                    column = [x[:n] for x, n in zip(column, filter(None, batch.rows), strict=True)]
                joined.append(batches.concatenate(column) if varies else column[0])
                if varies and places is not None:
                    joined[-1] = tf.gather(joined[-1], np.argsort(places))
        return tf.nest.pack_sequence_as(trace.result[0], joined)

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


def _logs(program: Program, outputs: list[tf.Tensor], log: StepLog) -> Any:
    logs, norms = program.trace.result
    if type(logs) is dict and not norms and all(map(tf.is_symbolic_tensor, logs.values())):
        # The usual case, for which `pack` takes a tenth of a small step.
        return logs | dict(zip(sorted(logs), outputs, strict=True))
    logs, norms = program.trace.pack(outputs)
    if norms and log.norms is not None:
        log.norms.append(norms)
    return logs


def _input_names(batch: Batch) -> list[str]:
    data = batch.parts[0]
    parts = data if isinstance(data, tuple) and len(data) <= 3 else (data,)
    return [
        name + "".join(f"[{key!r}]" for key in path)
        for name, part in zip(("x", "y", "sample_weight"), parts, strict=False)
        for path, leaf in keras.tree.flatten_with_path(part)
        if leaf is not None
    ]
