"""Runs a program on a batch. Every step goes through here, whoever calls it.

The first batch of a shape is fitted into memory and then run eagerly, region by region, so that a
refusal by XLA does no harm. Later batches of that shape run as one graph.
"""

import contextlib
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.comm import failures, watchdog
from keras_xla_dist.core.config import Layout
from keras_xla_dist.core.diagnostics.progress import graph_phase, phase
from keras_xla_dist.core.graph import faults
from keras_xla_dist.core.memory import reading
from keras_xla_dist.core.memory.obstacles import without_a_bound
from keras_xla_dist.core.memory.planner import Room
from keras_xla_dist.core.padding.pieces import TABLES
from keras_xla_dist.core.padding.skipping import CannotSkip, Skipping
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.run.fitting import Fitted, Fitting
from keras_xla_dist.core.run.gathers import gathers_in
from keras_xla_dist.core.run.interpreter import together
from keras_xla_dist.core.run.notices import Notices
from keras_xla_dist.core.run.program import Program
from keras_xla_dist.errors import MemoryPlanWarning

Shards = tuple[list[Layout], list[list[tf.Tensor]]]  # Each local replica's layout and inputs.
Spread = Callable[[Sequence[tf.Tensor]], Shards]
# Picks what a call returns from each local replica's outputs.
Collect = Callable[[list[list[tf.Tensor]]], list[tf.Tensor]]
# Takes how many full rows a piece may have, and returns each local replica's `pieces.Tables`.
Tables = Callable[[int | None], list[tf.Tensor]]


class Driver:
    """A driver runs one trace, and keeps a program and a graph for the shapes that have run."""

    def __init__(
        self, program: Program, spread: Spread, collect: Collect, skipping: Skipping | None = None
    ) -> None:
        self.program = program  # The last call's. Its programs differ only in how they save memory.
        self.skipping = skipping
        self._plain = program
        self._skippers: list[Driver] = []  # The drivers that run the same trace without padding.
        self._fitting = Fitting(program, skipping)
        self._programs: dict[Hashable, Program] = {}
        # How many rows of full length the memory allows in a piece.
        self._most_rows: int | None = None
        self._spread = spread
        self._collect = collect
        # The shapes that have run, each with a bit for each compiled branch that it has not yet
        # taken.
        self.proven: dict[Hashable, int] = {}
        # Shapes that host operations have handed to compiled regions.
        self.inner_shapes: set[bytes] = set()
        self.compiled_late: str | None = None  # Why the last call compiled, if its shape had run.
        self._graphs: dict[Hashable, Any] = {}
        self._seconds = 0.0  # How long the last call took.

    def run(
        self,
        key: Hashable,
        tensors: list[tf.Tensor],
        notices: Notices,
        compiling: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
        room: Callable[[], Room] | None = None,
        tables: Tables = lambda most_rows: [],
    ) -> list[tf.Tensor]:
        """Runs one step, or adds it to the current graph.

        Args:
            key: Equal only for calls whose tensors have equal shapes.
            compiling: Surrounds the first run of a key.
            room: Returns the memory for the step. By default, that is what its variables leave.
            tables: Needed by a driver that skips padding.
        """
        self.program.prepare_variables()
        if tf.executing_eagerly() and key in self.proven:
            self.program = self._programs[key]
            return self._call(key, self._step, tensors + tables(self._most_rows), notices)
        if tf.executing_eagerly():
            with watchdog.watching():
                shards = self._spread(tensors)
                results = self._first_run(key, shards, notices, compiling, room, tables)
        else:
            watchdog.watch_from_now_on()
            results = self._in_graph(key, self._spread(tensors), room)
        notices.review(self.program)
        return results

    def fit(self, tensors: list[tf.Tensor], room: Callable[[], Room]) -> None:
        """Plans the memory for a call, as its first run would."""
        self._fitting.fitted(self._fitting.sample(*self._spread(tensors)), room)

    def without_padding(self, tensors: list[tf.Tensor], batch: Sequence[tf.Tensor]) -> "Driver":
        """Returns a driver that skips the padding of calls of this shape, or raises `CannotSkip`.

        Args:
            batch: The step's inputs for some of the call's rows.
        """
        program, sample = self._plain, self._fitting.sample(*self._spread(tensors))
        if any(selection.repeats_products for selection in program.trace.recording.selections):
            if program.replicas.worker_count > 1:  # Masks would change the step's exchanges.
                raise CannotSkip(
                    "on several workers, the step selects tokens before a matrix product"
                )
            program = program.masked or program
        with graph_phase("looking for padding to skip"):
            draft = reading.read(program.schedule, program.target, sample, program.trace, True)
            skipping = Skipping(draft, program.trace, batch)
        self._skippers.append(Driver(program, self._spread, self._collect, skipping))
        return self._skippers[-1]

    @property
    def has_run(self) -> bool:
        return any(driver.proven for driver in (self, *self._skippers))

    def suits_any_length(self, tensors: list[tf.Tensor]) -> bool:
        """Returns whether lengths that were unknown to the trace have cost it nothing."""
        program, steps = self.program, list(self.program.steps())
        can_pad = program.trace.pads_rows or not program.trace.config.may_pad_rows
        if program.fallbacks() or program.sized_on_host() or gathers_in(steps, program.trace):
            return False
        return can_pad and self._fitting.knows_all_sizes(
            self._fitting.sample(*self._spread(tensors))
        )

    def preview(self, tensors: list[tf.Tensor], room: Room, asks_xla: bool) -> Fitted:
        """Returns how a call would run in `room`, and changes no later one."""
        found = self._fitting.preview(self._fitting.sample(*self._spread(tensors)), room, asks_xla)
        if not found.decision.saving and found.program not in self._programs.values():
            found.program.rehearse()
        return found

    def _first_run(
        self,
        key: Hashable,
        shards: Shards,
        notices: Notices,
        compiling: Callable[[], contextlib.AbstractContextManager[Any]],
        room: Callable[[], Room] | None,
        tables: Tables,
    ) -> list[tf.Tensor]:
        fitted = self._fitting.fitted(self._fitting.sample(*shards), room)
        if fitted.room.is_asked_for and fitted.planner.unbounded:
            notices.warn(without_a_bound(fitted.planner.unbounded), MemoryPlanWarning)
        self._prepare(fitted.program)
        with compiling():
            while True:
                try:
                    with self.program.minding_failure(is_graph=False):
                        earlier = self._earlier_faults(notices)
                        self._most_rows = fitted.decision.choice.rows
                        given = _with_tables(shards, tables(self._most_rows))
                        results, *rest = self._on_shards(given, earlier, fitted.spare)
                    break
                except tf.errors.ResourceExhaustedError:
                    if not self.program.can_run_again or not (
                        leaner := self._fitting.leaner(fitted)
                    ):
                        raise
                fitted = leaner
                notices.remind(_ran_out(fitted), MemoryPlanWarning, str(fitted.decision.choice))
                self._prepare(fitted.program)
        self._programs[key], self.proven[key] = self.program, self.program.branch_bits
        self._note(key, notices, *rest)
        self.compiled_late = None
        return results

    def _prepare(self, program: Program) -> None:
        self.program = program
        program.check_strictly()
        # In a graph no region runs now, so none can show its failure by running.
        program.rehearse(bodies_only=tf.executing_eagerly())

    def can_loop(self, key: Hashable) -> bool:
        """Returns whether `run_many` can run steps of this shape."""
        is_regular = not self.program.trace.ragged_inputs and len(self.inner_shapes) <= 1
        return is_regular and key in self.proven

    def run_many(
        self, key: Hashable, steps: list[list[tf.Tensor]], notices: Notices
    ) -> list[tf.Tensor]:
        """Runs steps of one proven shape in a single call, and returns the last one's results."""
        with tf.device("CPU:0"):
            stacked = [tf.stack(column) for column in zip(*steps, strict=True)]
        self.program = self._programs[key]
        self.program.prepare_variables()
        return self._call(key, self._steps, stacked, notices)

    def _earlier_faults(self, notices: Notices) -> list[tf.Tensor]:
        devices = self.program.replicas.devices
        return list(notices.faults.so_far(devices)) if self.program.trace.checks else []

    def _note(self, key: Hashable, notices: Notices, shapes: Any, bits: Any, found: Any) -> None:
        """Records the inner shapes, the branches and the faults that a step has reported."""
        program, self.compiled_late = self.program, None
        if shapes and (sizes := shapes[0].numpy().tobytes()) not in self.inner_shapes:
            self.inner_shapes.add(sizes)
            self.compiled_late = "a size inside it changed"
        if self.proven[key] and (entered := self.proven[key] & int(bits[0])):
            self.proven[key] -= entered
            self.compiled_late = "it took a branch for the first time"
        if found:
            notices.faults.note(program.trace.checks, found, program.replicas.have_own_memory)

    def _in_graph(
        self, key: Hashable, shards: Shards, room: Callable[[], Room] | None
    ) -> list[tf.Tensor]:
        if key in self.proven:
            self.program = self._programs[key]
        else:
            self._prepare(self._fitting.fitted(self._fitting.sample(*shards), room).program)
        outcome = self.program.run(*shards, is_minded=False)
        # Raising cancels whatever has not run, and a peer may still need that.
        with tf.control_dependencies([*outcome.ends, *tf.nest.flatten(outcome.outputs)]):
            for fault in outcome.faults:
                faults.assertion(fault, self.program.trace.checks)
        return self._collect(outcome.outputs)

    def _call(
        self, key: Hashable, function: Any, tensors: list[tf.Tensor], notices: Notices
    ) -> list[tf.Tensor]:
        name = function.__name__, len(tensors), self.program, self.program.revision
        earlier, start = self._earlier_faults(notices), time.monotonic()
        waiting: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if (graph := self._graphs.get(name)) is None:
            waiting = phase("joining the step's parts into one graph")
        elif self.proven[key] or self.inner_shapes or self.skipping:
            patience = 1 + 3 * self._seconds
            waiting = phase("a long step: XLA may be compiling a new branch or size", patience)
        with (
            waiting,
            self.program.minding_failure(is_graph=True),
            failures.around_a_graph(self.program.replicas),
            watchdog.watching(),
        ):
            if graph is None:
                specs = [tf.TensorSpec([None] * t.shape.rank, t.dtype) for t in tensors]
                trace = tf.function(function, autograph=False).get_concrete_function
                with tf_private.mark_as_return.hooked(_returned_in_place):
                    graph = self._graphs[name] = trace(specs, [faults.SPEC] * len(earlier))
            # Matching the arguments to the signature again would take a fifth of a small step.
            results, *rest = tf_private.call_flat.of(graph)(
                tensors + earlier, graph.captured_inputs
            )
        self._seconds = time.monotonic() - start
        self._note(key, notices, *rest)
        return results

    def _step(self, tensors: list[tf.Tensor], earlier_faults: list[tf.Tensor]) -> tuple[Any, ...]:
        count = len(tensors) - TABLES * len(self.program.replicas.devices) * bool(self.skipping)
        shards = _with_tables(self._spread(tensors[:count]), tensors[count:])
        return self._on_shards(shards, earlier_faults)

    def _on_shards(
        self, shards: Shards, earlier_faults: list[tf.Tensor], spare: int = 0
    ) -> tuple[Any, ...]:
        outputs, shapes, bits, found, _ = self.program.run(*shards, earlier_faults, spare)
        shapes = [tf.concat(shapes, 0)] if shapes else []
        return self._collect(outputs), shapes, [together(bits)] if bits else [], found

    def _steps(self, stacked: list[tf.Tensor], earlier_faults: list[tf.Tensor]) -> tuple[Any, ...]:
        def step(index: tf.Tensor, _: Any, taken: tf.Tensor, earlier: list[tf.Tensor]) -> Any:
            with tf.device("CPU:0"):
                tensors = [tf.gather(column, index) for column in stacked]
            results, _, bits, found = self._step(tensors, earlier)
            return index + 1, results, together([taken, *bits]), found

        count = tf.shape(stacked[0])[0]
        outputs = self._collect(
            [list(self.program.trace.outputs)] * len(self.program.replicas.devices)
        )
        start = 0, [tf.zeros((), tensor.dtype) for tensor in outputs], 0, earlier_faults
        any_shape = tf.nest.map_structure(lambda _: tf.TensorShape(None), start)
        _, results, bits, found = tf.while_loop(
            lambda i, *_: i < count, step, start, any_shape, parallel_iterations=1
        )
        return results, [], [bits], found


def _with_tables(shards: Shards, tables: Sequence[tf.Tensor]) -> Shards:
    layouts, inputs = shards
    return layouts, [[*own, *tables[TABLES * i : TABLES * (i + 1)]] for i, own in enumerate(inputs)]


def _ran_out(fitted: Fitted) -> str:
    return (
        "A device ran out of memory before any weight had changed, so a leaner plan is taken. "
        f"{fitted.planner.describe(fitted.decision.choice)} To start with such a plan, pass "
        "`Options(memory_limit=...)`."
    )


def _returned_in_place(original: Any, dependencies: Any, tensor: Any) -> Any:
    """Keeps each output on its own device, so that the call need not wait for a copy."""
    with tf.device(getattr(tensor, "device", None) or None):
        return original(dependencies, tensor)
