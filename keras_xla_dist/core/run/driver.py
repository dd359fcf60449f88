"""The one way in which a program is run, whoever calls it."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.comm import watchdog
from keras_xla_dist.core.config import Layout
from keras_xla_dist.core.graph import faults
from keras_xla_dist.core.private.tf_private import tf_private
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
        self.proven: set[Hashable] = set()
        # Shapes that host operations have handed to compiled regions.
        self.inner_shapes: set[bytes] = set()
        self._graphs: dict[Hashable, Any] = {}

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
            shapes, found = [], []
        elif is_new:
            with compiling(), watchdog.watching():
                results, shapes, found = self._step(tensors, self._earlier_faults(notices))
            self.proven.add(key)
        else:
            results, shapes, found = self._call(self._step, tensors, notices)
        if shapes:
            self.inner_shapes.add(shapes[0].numpy().tobytes())
        if is_new:
            notices.review(program)
        self._note(found, notices)
        return results

    def can_loop(self, key: Hashable) -> bool:
        is_regular = not self.program.trace.ragged_inputs and len(self.inner_shapes) <= 1
        return is_regular and key in self.proven

    def run_many(self, steps: list[list[tf.Tensor]], notices: Notices) -> list[tf.Tensor]:
        """Runs steps of one proven shape in a single call, and returns the last one's results."""
        with tf.device("CPU:0"):
            stacked = [tf.stack(column) for column in zip(*steps, strict=True)]
        self.program.prepare_variables()
        results, found = self._call(self._steps, stacked, notices)
        self._note(found, notices)
        return results

    def _earlier_faults(self, notices: Notices) -> list[tf.Tensor]:
        program = self.program
        return list(notices.faults.so_far(program.replicas.devices)) if program.lookups else []

    def _note(self, found: list[tf.Tensor], notices: Notices) -> None:
        if found:
            notices.faults.note(self.program.lookups, found, self.program.replicas.have_own_memory)

    def _in_graph(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        watchdog.watch_from_now_on()
        outcome = self.program.run(*self._spread(tensors))
        # Raising cancels whatever has not run, and a peer may still need that.
        with tf.control_dependencies([*outcome.ends, *tf.nest.flatten(outcome.outputs)]):
            for fault in outcome.faults:
                faults.assertion(fault, self.program.lookups)
        return self._collect(outcome.outputs)

    def _call(
        self, function: Callable[..., Any], tensors: list[tf.Tensor], notices: Notices
    ) -> Any:
        key = function.__name__, len(tensors), self.program.revision
        earlier = self._earlier_faults(notices)
        if key not in self._graphs:
            specs = [tf.TensorSpec([None] * t.shape.rank, t.dtype) for t in tensors]
            traced = tf.function(function, autograph=False)
            self._graphs[key] = traced.get_concrete_function(specs, [faults.SPEC] * len(earlier))
        graph = self._graphs[key]
        # Matching the arguments to the signature again would take a fifth of a small step.
        with watchdog.watching():
            return tf_private.call_flat.of(graph)(tensors + earlier, graph.captured_inputs)

    def _step(self, tensors: list[tf.Tensor], earlier_faults: list[tf.Tensor]) -> tuple[Any, ...]:
        outputs, shapes, found, _ = self.program.run(*self._spread(tensors), earlier_faults)
        return self._collect(outputs), [tf.concat(shapes, 0)] if shapes else [], found

    def _steps(self, stacked: list[tf.Tensor], earlier_faults: list[tf.Tensor]) -> Any:
        def step(index: tf.Tensor, previous: Any, earlier: list[tf.Tensor]) -> Any:
            with tf.device("CPU:0"):
                tensors = [tf.gather(column, index) for column in stacked]
            results, _, found = self._step(tensors, earlier)
            return index + 1, results, found

        count = tf.shape(stacked[0])[0]
        outputs = self._collect(
            [list(self.program.trace.outputs)] * len(self.program.replicas.devices)
        )
        start = 0, [tf.zeros((), tensor.dtype) for tensor in outputs], earlier_faults
        any_shape = tf.nest.map_structure(lambda _: tf.TensorShape(None), start)
        return tf.while_loop(
            lambda i, *_: i < count, step, start, any_shape, parallel_iterations=1
        )[1:]
