"""The one way in which a program is run, whoever calls it."""

import contextlib
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.comm import failures, watchdog
from keras_xla_dist.core.config import Layout
from keras_xla_dist.core.diagnostics.progress import phase
from keras_xla_dist.core.graph import faults
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.run.interpreter import together
from keras_xla_dist.core.run.notices import Notices
from keras_xla_dist.core.run.program import Program

# Turns a call's tensors into each local replica's layout and inputs.
Spread = Callable[[Sequence[tf.Tensor]], tuple[list[Layout], list[list[tf.Tensor]]]]
# Picks what a call returns from each local replica's outputs.
Collect = Callable[[list[list[tf.Tensor]]], list[tf.Tensor]]


class Driver:
    """Runs a new shape region by region, so that XLA can fail without harm, then as one graph."""

    def __init__(self, program: Program, spread: Spread, collect: Collect) -> None:
        self.program = program
        self._spread = spread
        self._collect = collect
        # The shapes that have run, each with the bits of the compiled branches that it has not.
        self.proven: dict[Hashable, int] = {}
        # Shapes that host operations have handed to compiled regions.
        self.inner_shapes: set[bytes] = set()
        self.compiled_late: str | None = None  # Why the last call compiled, if its shape had run.
        self._graphs: dict[Hashable, Any] = {}
        self._seconds = 0.0  # Of the last call.

    def run(
        self,
        key: Hashable,
        tensors: list[tf.Tensor],
        notices: Notices,
        compiling: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> list[tf.Tensor]:
        """Runs one step, or adds it to the current graph.

        Args:
            key: Equal only for calls whose tensors have equal shapes.
            compiling: Surrounds the first run of a key.
        """
        program, is_new, is_eager = self.program, key not in self.proven, tf.executing_eagerly()
        program.prepare_variables()
        if is_new:
            program.check_strictly()
            # In a graph no region runs now, so none can show its failure by running.
            program.rehearse(bodies_only=is_eager)
        if not is_eager:
            results = self._in_graph(tensors)
        elif is_new:
            with compiling(), watchdog.watching(), program.minding_failure(is_graph=False):
                results, *rest = self._step(tensors, self._earlier_faults(notices))
            self.proven[key] = program.branch_bits
            self._note(key, notices, *rest)
            self.compiled_late = None
        else:
            results = self._call(key, self._step, tensors, notices)
        if is_new:
            notices.review(program)
        return results

    def can_loop(self, key: Hashable) -> bool:
        is_regular = not self.program.trace.ragged_inputs and len(self.inner_shapes) <= 1
        return is_regular and key in self.proven

    def run_many(
        self, key: Hashable, steps: list[list[tf.Tensor]], notices: Notices
    ) -> list[tf.Tensor]:
        """Runs steps of one proven shape in a single call, and returns the last one's results."""
        with tf.device("CPU:0"):
            stacked = [tf.stack(column) for column in zip(*steps, strict=True)]
        self.program.prepare_variables()
        return self._call(key, self._steps, stacked, notices)

    def _earlier_faults(self, notices: Notices) -> list[tf.Tensor]:
        devices = self.program.replicas.devices
        return list(notices.faults.so_far(devices)) if self.program.trace.checks else []

    def _note(self, key: Hashable, notices: Notices, shapes: Any, bits: Any, found: Any) -> None:
        """Takes in what a step has said about itself."""
        program, self.compiled_late = self.program, None
        if shapes and (sizes := shapes[0].numpy().tobytes()) not in self.inner_shapes:
            self.inner_shapes.add(sizes)
            self.compiled_late = "a size inside it changed"
        if self.proven[key] and (entered := self.proven[key] & int(bits[0])):
            self.proven[key] -= entered
            self.compiled_late = "it took a branch for the first time"
        if found:
            notices.faults.note(program.trace.checks, found, program.replicas.have_own_memory)

    def _in_graph(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        watchdog.watch_from_now_on()
        outcome = self.program.run(*self._spread(tensors))
        # Raising cancels whatever has not run, and a peer may still need that.
        with tf.control_dependencies([*outcome.ends, *tf.nest.flatten(outcome.outputs)]):
            for fault in outcome.faults:
                faults.assertion(fault, self.program.trace.checks)
        return self._collect(outcome.outputs)

    def _call(
        self, key: Hashable, function: Any, tensors: list[tf.Tensor], notices: Notices
    ) -> list[tf.Tensor]:
        name = function.__name__, len(tensors), self.program.revision
        earlier, start = self._earlier_faults(notices), time.monotonic()
        waiting: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if (graph := self._graphs.get(name)) is None:
            waiting = phase("joining the step's parts into one graph")
        elif self.proven[key] or self.inner_shapes:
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
        outputs, shapes, bits, found, _ = self.program.run(*self._spread(tensors), earlier_faults)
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


def _returned_in_place(original: Any, dependencies: Any, tensor: Any) -> Any:
    """Or a result would go by way of the first device, and the call would wait for those copies."""
    with tf.device(getattr(tensor, "device", None) or None):
        return original(dependencies, tensor)
