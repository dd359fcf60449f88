"""Defines `Program`, a traced step together with its plan, and the main entry to the core.

A program partitions and plans a recording, runs the plan through the interpreter, and keeps track
of the variables that a failed run may have damaged.
"""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm.transport import Transport
from keras_xla_dist.core.config import Layout, StepConfig
from keras_xla_dist.core.diagnostics import findings
from keras_xla_dist.core.graph import faults, op_facts
from keras_xla_dist.core.partition.recording import Recording
from keras_xla_dist.core.partition.values import Holding
from keras_xla_dist.core.pipeline import plan_step
from keras_xla_dist.core.plan import plan as planning
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Control, Plan, Region, Round, Step
from keras_xla_dist.core.replicas import distributed_variable, is_variable
from keras_xla_dist.core.run import running_out
from keras_xla_dist.core.run.interpreter import Frame, Interpreter
from keras_xla_dist.core.run.regions import Regions
from keras_xla_dist.core.run.undoing import Undo, bytes_of, uninterrupted
from keras_xla_dist.core.variables import damage, deferred_sums
from keras_xla_dist.core.variables.sharded import ShardedVariable
from keras_xla_dist.errors import NotCompilableError
from keras_xla_dist.options import JitCompile

_OF_DATA = tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError
_LARGEST_KEPT_BLOCK = 2**25 - 2**16


class Outcome(NamedTuple):
    """Holds the results of one run of a program, and what that run reports about itself."""

    outputs: list[list[tf.Tensor]]  # The outputs of each local replica.
    shapes: list[tf.Tensor]  # The shapes of the tensors that host operations gave to regions.
    branches: list[tf.Tensor]  # The bits of the compiled bodies that were entered.
    faults: list[tf.Tensor]  # Each local replica's fault, if the step has checks.
    ends: list[tf.Operation]  # In a graph, what the step's effects end with.


class Program:
    """Runs one trace on this process's replicas, for any batch that fits the trace.

    `why_not_compiled` is the reason, if `jit_compile` is off against the user's wish.
    """

    def __init__(
        self,
        recording: Recording,
        specs: Any,
        config: StepConfig,
        jit_compile: JitCompile,
        why_not_compiled: str = "",
    ) -> None:
        self.jit_compile = jit_compile
        self.why_not_compiled = why_not_compiled
        self.replicas, self._specs = config.replicas, specs
        self.transport = Transport(self.replicas, config.options)
        self.trace, self.target, self.schedule = plan_step(
            recording, specs, config, self.transport, is_strict=jit_compile is True
        )
        captures = self.trace.graph.captures
        self._captured = [(inner, self.replicas.copies(outer)) for outer, inner in captures]
        used = {id(outer): distributed_variable(outer) for outer, _ in captures}
        averaged = {key for key, held in recording.holdings.items() if held is Holding.MEAN}
        self._deferred = [variable for key, variable in used.items() if key in averaged]
        self._must_be_equal = [variable for key, variable in used.items() if key not in averaged]
        equal = (used.get(key) for key in self.trace.equal_variables)
        self._mirrored = [variable for variable in equal if variable is not None]
        self._shares = {
            key: variable
            for key, variable in used.items()
            if key in averaged or isinstance(variable, ShardedVariable)
        }
        handles = (handle for node in self.schedule.flow.nodes for handle in node.writes)
        self._writes = {id(self.target.resources.get(id(handle))) for handle in handles}
        self.adopt(planning.plan_of(self.schedule, self.target))

    @functools.cached_property
    def masked(self) -> "Program | None":
        """Returns a program whose products on selected positions run on all, under a mask.

        Returns None if that would change whether short batches can be padded.
        """
        trace = self.trace
        config = dataclasses.replace(
            trace.config,
            masks_products=True,
            may_fix_rows=trace.fixed_rows is not None,
            may_pad_rows=trace.pads_rows,
        )
        found = Program(
            trace.recording, self._specs, config, self.jit_compile, self.why_not_compiled
        )
        return found if found.trace.pads_rows == trace.pads_rows else None

    def with_plan(self, plan: Plan) -> "Program":
        """Returns the program that runs the same trace by `plan`."""
        if plan is self.plan:
            return self
        return copy.copy(self).adopt(plan)

    def adopt(self, plan: Plan) -> "Program":
        """Starts afresh with `plan`. The program must not have run yet."""
        self.plan = plan
        self._is_strict = False
        self.can_run_again = False  # Whether the run that has just failed left no trace.
        self._regions = Regions(self._refuse_if_strict)
        self._interpreter = Interpreter(self._regions, self.transport, list(self.steps()))
        self._interpreter.last_uses = planning.last_uses(plan)
        self._interpreter.unfinished = planning.unfinished_updates(plan)
        if plan.has_parts and not (
            self.replicas.have_own_memory or self.trace.config.shards_weights
        ):
            # glibc keeps as much freed memory as the largest block that it has seen, up to 32 MB. A
            # whole step's scratch space is such a block. Parts are smaller, so without this
            # allocation they would fault their pages in anew.
            np.empty(_LARGEST_KEPT_BLOCK, np.uint8)
        self._freed_after = planning.freed_after(plan)
        self._updates = running_out.RunningUpdates()
        # The counters' values before the first run, by the id of a handle.
        self._counters: dict[int, tf.Tensor] = {}
        self.branch_bits = sum(set(self._interpreter.branch_bits.values()))
        return self

    @property
    def revision(self) -> int:
        """Returns a number that changes when a graph built by `run` no longer matches the plan."""
        return self._regions.revision

    def steps(self, within: Sequence[Step] | None = None) -> Iterator[Step]:
        """Yields the steps as they run now, each followed by those of its bodies."""
        for step in self._regions.current(self.plan.steps if within is None else within):
            yield step
            for body in step.bodies if isinstance(step, Control) else ():
                yield from self.steps(body.steps)

    def outermost(self, steps: Sequence[Step]) -> Iterator[Step]:
        """Yields `steps` as they run now, without those of their bodies."""
        return self._regions.current(steps)

    def code_of(self, region: Region) -> str:
        """Returns a name that regions have in common if XLA compiles them once for all."""
        return self._regions.function(region).name

    def fallbacks(self) -> list[findings.Finding]:
        """Returns the arithmetic that was meant to be compiled and is not."""
        if self.why_not_compiled:
            return [findings.Finding("The whole step", self.why_not_compiled, None, None, True)]
        return self._fallbacks_in(self.plan.steps)

    def exchange_signature(self) -> list[str]:
        """Describes the collective calls, which must be the same on every worker."""
        return [
            f"{mark.kind} of {tensor.dtype.name}"
            + (str(tensor.shape) if mark.kind in ("sum", "scatter", "stack") else "")
            for step in self.steps()
            if isinstance(step, Round)
            for node, mark in zip(step.nodes, step.exchanges, strict=True)
            for tensor in node.inputs
        ]

    def rehearse(self, bodies_only: bool = False) -> None:
        """Looks for compile failures in regions that a first eager run cannot try."""
        steps = list(self.steps())
        if bodies_only:
            controls = (s for s in self.plan.steps if isinstance(s, Control) and not s.is_over_rows)
            steps = [s for control in controls for b in control.bodies for s in self.steps(b.steps)]
        self._regions.rehearse(steps, self.replicas.devices[0])

    @property
    def variable_bytes(self) -> int:
        """Returns the bytes that the step's variables take on one device."""
        blocks = (one for one in self._shares.values() if isinstance(one, ShardedVariable))
        whole = sum(map(bytes_of, filter(is_variable, self.trace.resources.values())))
        return whole + sum(math.prod(one.longest_block) * one.dtype.size for one in blocks)

    def check_strictly(self) -> None:
        """Makes `jit_compile=True` raise for every fallback, known or found later."""
        self._is_strict = self.jit_compile is True
        self._refuse_if_strict(self.plan.steps)

    def prepare_variables(self) -> None:
        """Mends or refuses damaged variables, and settles deferred sums. It precedes each call."""
        handles = (handle for _, copies in self._captured for handle in copies)
        damage.mend(self._mirrored, self._shares.values(), handles)
        deferred_sums.settle(self._must_be_equal)
        deferred_sums.note(self._deferred, self.transport)

    @contextlib.contextmanager
    def minding_failure(self, is_graph: bool) -> Iterator[None]:
        """Surrounds each call of this program, and notes the variables that a failure damages."""
        try:
            yield
        except BaseException as error:
            if is_graph:  # Nothing tells how far each replica got, but bad data stops them all.
                is_damaged = isinstance(error, tf.errors.OpError) and not isinstance(
                    error, _OF_DATA
                )
                written = self._writes & self._shares.keys() if is_damaged else set()
            else:  # After a refusal, all is undone.
                is_undone = isinstance(error, NotCompilableError)
                written = set() if is_undone else self._interpreter.written & self._shares.keys()
            damage.note(self._mirrored, [self._shares[key] for key in written])
            interrupted = self._updates.interrupted() if is_graph else []
            if is_graph and (lack := running_out.as_exhaustion(error)):
                is_intact = running_out.came_while_compiling(lack)
                freed = [] if is_intact and not self._interpreter.unfinished else interrupted
                self._lose(freed)
                if freed or written:
                    raise _with_lost_variables(lack) from error
                raise lack  # noqa: B904
            self._lose(
                interrupted if is_graph and is_damaged and self._interpreter.unfinished else []
            )
            raise

    def run(
        self,
        layouts: Sequence[Layout],
        inputs: Sequence[Sequence[tf.Tensor]],
        earlier_faults: Sequence[tf.Tensor] = (),
        spare: int = 0,
        is_minded: bool = True,
    ) -> Outcome:
        """Runs one step, or adds it to the current graph.

        Args:
            spare: The bytes of host memory that `Undo` may use to back up large variables.
            is_minded: Whether `minding_failure` will surround the calls of the graph.
        """
        if self.trace.checks and not earlier_faults:
            earlier_faults = [faults.none()] * len(layouts)
        graph = self.trace.graph
        late = tf.nest.flatten(graph.deferred_internal_captures, expand_composites=True)
        late_values = tf.nest.flatten([make() for make in graph.deferred_external_captures])
        frames = []
        for index, device in enumerate(self.replicas.devices):
            frame = Frame(device, {id(inner): copies[index] for inner, copies in self._captured})
            frame.write(late, late_values)
            frame.write(
                self.plan.inputs,
                [*layouts[index], *inputs[index], *earlier_faults[index : index + 1]],
            )
            frames.append(frame)
        self._interpreter.start(self._updates if is_minded and not tf.executing_eagerly() else None)
        with self._undoing(frames, spare), contextlib.ExitStack() as whole_update:
            revision, measured = -1, set()
            for step in self.plan.steps:
                if step in self._interpreter.unfinished and tf.executing_eagerly():
                    whole_update.enter_context(uninterrupted())
                self._interpreter.run([step], frames)
                if step not in self._interpreter.unfinished:
                    whole_update.close()
                if revision != self.revision:
                    revision, measured = self.revision, set(map(id, self.sized_on_host()))
                self._release(step, frames, measured)
        # If XLA refused a region on some replicas only, the others did not run its parts.
        sized = [id(tensor) for tensor in self.sized_on_host()]
        shapes = [tf.shape(f.values[key]) for f in frames for key in sized if key in f.values]
        branches = [bits for frame in frames for bits in frame.branches]
        width = len(self.trace.outputs)
        ends = [op for frame in frames for op in frame.previous]
        with tf.control_dependencies(ends):
            outputs = [frame.read(self.plan.outputs) for frame in frames]
        found = [tensor for own in outputs for tensor in own[width:]]
        return Outcome([own[:width] for own in outputs], shapes, branches, found, ends)

    def _release(self, step: Step, frames: list[Frame], measured: set[int]) -> None:
        """Frees what no later step reads, so that a first run needs no more memory than a graph."""
        for key in set(self._freed_after[step]) - measured:
            for frame in frames:
                frame.values.pop(key, None)

    def sized_on_host(self) -> list[tf.Tensor]:
        """Returns the tensors of varying size that compiled regions get from outside XLA."""
        regions = [s for s in self._regions.current(self.plan.steps) if isinstance(s, Region)]
        from_host = {
            id(t) for region in regions if region.lane is Lane.PLAIN for t in region.outputs
        }
        return [
            tensor
            for region in regions
            for tensor in region.inputs
            if region.lane is Lane.XLA
            and id(tensor) in from_host
            and not op_facts.is_static(tensor)
        ]

    @contextlib.contextmanager
    def _undoing(self, frames: list[Frame], spare: int) -> Iterator[None]:
        """Takes back what a first run has written, if XLA refuses a region or memory runs out."""
        regions = [step for step in self.plan.steps if isinstance(step, Region)]
        undo = Undo(regions if tf.executing_eagerly() else [], frames, self._is_strict, spare)
        kept = undo.on_device.items()
        self._counters |= {key: value for key, value in kept if _is_counter(value)}
        try:
            yield
        except NotCompilableError:
            undo.restore()
            raise
        except tf.errors.ResourceExhaustedError as error:
            self._lose(self._interpreter.freed, undo.on_device)
            is_kept = undo.covers(self._interpreter.written)
            self.can_run_again = is_kept and not self._interpreter.has_acted
            if not is_kept:
                raise _with_lost_variables(error) from error
            undo.restore()
            self._interpreter.written.clear()
            raise

    def _lose(self, freed: Sequence[tf.Tensor], intact: Container[int] = ()) -> None:
        """Marks the variables that XLA has freed as lost, and restores the counters among them.

        Counters such as seeds are in no saved file, so loading one would not bring them back.
        """
        freed = [handle for handle in freed if id(handle) not in intact]
        damage.replace_freed(freed)
        for handle in (handle for handle in freed if id(handle) in self._counters):
            tf.raw_ops.AssignVariableOp(resource=handle, value=self._counters[id(handle)])

    def _fallbacks_in(self, steps: Sequence[Step]) -> list[findings.Finding]:
        found = findings.findings_of(self.steps(steps), self.trace.recording.layer_scopes)
        return [finding for finding in found if finding.is_arithmetic and self.jit_compile]

    def _refuse_if_strict(self, steps: Sequence[Step]) -> None:
        if self._is_strict and (fallbacks := self._fallbacks_in(steps)):
            raise NotCompilableError(
                "`jit_compile=True`, but XLA cannot run all of this step's arithmetic:\n"
                f"{findings.describe_fallbacks(fallbacks)}\n"
                'Use `jit_compile="auto"` to run that outside XLA and compile the rest.'
            )


def _is_counter(value: tf.Tensor) -> bool:
    return value.dtype.is_integer and value.shape.rank < 2


def _with_lost_variables(error: tf.errors.OpError) -> tf.errors.ResourceExhaustedError:
    lost = f"The step may have been updating variables, whose values are then lost. {damage.CURE}"
    return tf.errors.ResourceExhaustedError(None, None, f"{error.message}\n{lost}")
