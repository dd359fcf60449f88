"""Runs a program from eager code: region by region for a new shape, then as one graph."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.communication import watchdog
from keras_xla_dist.core.program import Program
from keras_xla_dist.core.setting import Layout

# Turns a call's tensors into each local replica's layout and inputs.
Spread = Callable[[Sequence[tf.Tensor]], tuple[list[Layout], list[list[tf.Tensor]]]]
# Picks what a call returns from each local replica's outputs.
Collect = Callable[[list[list[tf.Tensor]]], list[tf.Tensor]]


class Driver:
    def __init__(self, program: Program, spread: Spread, collect: Collect) -> None:
        self.program = program
        self.spread = spread
        self._collect = collect
        self.proven: set[Hashable] = set()
        # Shapes that host operations have handed to compiled regions.
        self.inner_shapes: set[bytes] = set()
        self._graphs: dict[Hashable, Any] = {}

    def run(self, key: Hashable, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Runs one step. Calls with equal keys must have tensors of equal shapes."""
        with watchdog.watching():
            if key in self.proven:
                results, shapes = self._call(self._step, tensors)
            else:
                results, shapes = self._step(*tensors)
                self.proven.add(key)
        if shapes:
            self.inner_shapes.add(shapes[0].numpy().tobytes())
        return results

    def run_many(self, steps: list[list[tf.Tensor]]) -> list[tf.Tensor]:
        """Runs steps of one proven shape in a single call, and returns the last one's results."""
        with tf.device("CPU:0"):
            stacked = [tf.stack(column) for column in zip(*steps, strict=True)]
        with watchdog.watching():
            return self._call(self._steps, stacked)

    def _call(self, function: Callable[..., Any], tensors: list[tf.Tensor]) -> Any:
        key = function.__name__, len(tensors), self.program.revision
        if key not in self._graphs:
            specs = [tf.TensorSpec([None] * t.shape.rank, t.dtype) for t in tensors]
            self._graphs[key] = tf.function(function, autograph=False).get_concrete_function(*specs)
        graph = self._graphs[key]
        # Matching the arguments to the signature again would take a fifth of a small step.
        return graph._call_flat(tensors, graph.captured_inputs)

    def _step(self, *tensors: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        outputs, shapes = self.program.run(*self.spread(tensors))
        return self._collect(outputs), [tf.concat(shapes, 0)] if shapes else []

    def _steps(self, *stacked: tf.Tensor) -> list[tf.Tensor]:
        def step(index: tf.Tensor, previous: Any) -> Any:
            with tf.device("CPU:0"):
                tensors = [tf.gather(column, index) for column in stacked]
            return index + 1, self._step(*tensors)[0]

        count = tf.shape(stacked[0])[0]
        outputs = self._collect(
            [list(self.program.trace.outputs)] * len(self.program.replicas.devices)
        )
        start = 0, [tf.zeros((), tensor.dtype) for tensor in outputs]
        shapes = tf.TensorShape(()), [tf.TensorShape(None)] * len(outputs)
        return tf.while_loop(lambda i, _: i < count, step, start, shapes, parallel_iterations=1)[1]
