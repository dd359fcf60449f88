"""Installs the hooks on TensorFlow that leave notes in a step while it is recorded.

They intercept gradients, `tf.py_function` and new variables, and inline nested `tf.function`s.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph import reuse
from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.record import (
    activations,
    gradients,
    python_calls,
    replica_context,
    variables,
)
from keras_xla_dist.core.record.recorder import Recorder, adding_to
from keras_xla_dist.core.variables import sharded


@contextlib.contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Installs all hooks of a recording, for the current thread."""

    def is_tracing() -> bool:
        graph = tf.compat.v1.get_default_graph()
        while getattr(graph, "is_control_flow_graph", False):
            graph = graph.outer_graph
        return graph is recorder.graph and not tf.executing_eagerly()

    def inline(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        # A nested `tf.function` would be cached with our notes, which serve one recording.
        if not is_tracing() or type(function) is not tf_private.Function:
            return original(function, *args, **kwargs)
        body = function.python_function
        if tf_private.uses_autograph.of(function):
            body = with_autograph(body)
        return body(*args, **kwargs)

    def tape_gradient(
        original: Any, tape: Any, target: Any, sources: Any, *a: Any, **k: Any
    ) -> Any:
        compute = functools.partial(original, tape, target, sources, *a, **k)
        if not is_tracing():
            return compute()
        return gradients.differentiate(recorder, compute, target, sources)

    def graph_gradient(original: Any, ys: Any, xs: Any, *a: Any, **k: Any) -> Any:
        compute = functools.partial(original, ys, xs, *a, **k)
        if not is_tracing() or k.get("src_graph") is not None:
            return compute()
        return gradients.differentiate(recorder, compute, ys, xs)

    spans: dict[int, contextlib.ExitStack] = {}

    def open_tape(original: Any, tape: Any) -> Any:
        spans[id(tape)] = contextlib.ExitStack()
        spans[id(tape)].enter_context(recorder.under_tape())
        return original(tape)

    def close_tape(original: Any, tape: Any, *exception: Any) -> Any:
        spans.pop(id(tape)).close()
        return original(tape, *exception)

    def call_python(original: Any, func: Any, inp: Any, Tout: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, **kwargs)
        is_differentiable = kwargs.get("use_eager_py_func") and tf_private.tape_is_recording()
        if is_tracing() and is_differentiable and python_calls.needs_own_tape(recorder, inp, Tout):
            return python_calls.call_with_own_tape(recorder, call, func, inp, Tout)
        return call(func, inp, Tout)

    def batch_indices(original: Any, *args: Any) -> Any:
        with adding_to(recorder.within_row_ops):
            return original(*args)

    replicas = recorder.replicas
    with (
        recorder.active(),
        replica_context.recording(recorder) if replicas.has_strategy else contextlib.nullcontext(),
        tf.variable_creator_scope(functools.partial(variables.create_outside_trace, recorder)),
        sharded.recorded_as_whole(),
        activations.recording(recorder),
        hooked(tf_private.Function, "__call__", inline),
        hooked(tf.GradientTape, "gradient", tape_gradient),
        tf_private.graph_gradients.hooked(graph_gradient),
        tf_private.call_python.hooked(call_python),
        tf_private.batch_indices.hooked(batch_indices),
        reuse.of_constants(),
        contextlib.ExitStack() as stack,
    ):
        if recorder.has_scaled_loss:
            stack.enter_context(hooked(tf.GradientTape, "__enter__", open_tape))
            stack.enter_context(hooked(tf.GradientTape, "__exit__", close_tape))
        else:  # Under a scaled loss, a size is a replica's on a tape and global off it: no reuse.
            stack.enter_context(reuse.of_results())
        yield


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Converts Python control flow on tensors, as `tf.function` does."""
    return tf_private.autograph.convert(recursive=True, user_requested=True)(function)
