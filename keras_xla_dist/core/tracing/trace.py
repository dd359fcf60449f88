"""Traces a step into one graph that serves every replica."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from keras_xla_dist.core import op_facts
from keras_xla_dist.core.hooks import hooked
from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.core.tracing import (
    cpu_rewrites,
    extremes,
    gradients,
    python_calls,
    randomness,
    reductions,
    replica_context,
    row_updates,
    variables,
)
from keras_xla_dist.core.tracing.lineage import Kind
from keras_xla_dist.core.tracing.session import Layout, Route, Session, Setting


@dataclasses.dataclass(frozen=True)
class Trace:
    """One replica's step. Its inputs are a `Layout` followed by the step's own tensors."""

    setting: Setting
    graph: tf.Graph
    inputs: tuple[tf.Tensor, ...]
    ragged_inputs: tuple[tf.Tensor, ...]  # Those whose size depends on the data.
    outputs: tuple[tf.Tensor, ...]
    result: Any  # What the step returned, with `outputs` as its tensors.
    varying_results: tuple[bool, ...]  # For each leaf of `result`.
    routes: tuple[Route, ...]
    layer_scopes: Mapping[str, str]
    rewrites: tuple[str, ...]
    warnings: tuple[str, ...]

    def pack(self, tensors: list[tf.Tensor]) -> Any:
        """Returns `result` with `tensors` in place of `outputs`."""
        return replace_tensors(self.result, tensors)


def flat_tensors(structure: Any) -> list[Any]:
    """Returns the dense tensors, or the specs of those, that make up a structure."""
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor | tf.TensorSpec)]


def replace_tensors(structure: Any, tensors: list[tf.Tensor]) -> Any:
    """The inverse of `flat_tensors`."""
    remaining = iter(tensors)
    return tf.nest.map_structure(
        lambda leaf: next(remaining) if isinstance(leaf, tf.Tensor | tf.TensorSpec) else leaf,
        structure,
        expand_composites=True,
    )


def trace_step(step: Callable[[Session, Any], Any], specs: Any, setting: Setting) -> Trace:
    """Traces `step(session, tensors)`, where `specs` describes the tensors."""
    traces = []

    def record(layout: Layout, placeholders: list[tf.Tensor]) -> None:
        session = Session(setting, layout)
        ragged = _declare_inputs(session, specs, placeholders)
        arguments = replace_tensors(specs, placeholders)
        watch = variables.VariableWatch(session)
        with session.active(), _recording(session, watch):
            result = tf.nest.map_structure(as_tensor, step(session, arguments))
            result = replace_tensors(result, [tf.identity(t) for t in flat_tensors(result)])
            watch.finish()
        if session.made_variables:
            return
        leaves = tf.nest.flatten(result)
        traces.append(
            Trace(
                setting=setting,
                graph=session.graph,
                inputs=(*layout, *placeholders),
                ragged_inputs=tuple(ragged),
                outputs=tuple(flat_tensors(result)),
                result=result,
                varying_results=tuple(
                    any(map(session.lineage.varies, flat_tensors(leaf))) for leaf in leaves
                ),
                routes=tuple(session.routes.values()),
                layer_scopes=session.layer_scopes,
                rewrites=tuple(sorted(session.rewrites)),
                warnings=tuple(session.warnings),
            )
        )

    layout = Layout(*[tf.TensorSpec((), tf.int32)] * len(Layout._fields))
    with setting.replicas.scope(), _xla_context() if setting.for_xla else contextlib.nullcontext():
        signature = layout, flat_tensors(specs)
        # As in `tf.function`, a trace that makes variables is dropped with what it wrote to them.
        for _ in range(2):
            tf_private.graph_from_function("step", record, None, None, signature=signature)
            if traces:
                return traces[0]
    raise ValueError("The step makes new variables on every call. Make them once, outside it.")


def _declare_inputs(session: Session, specs: Any, placeholders: list[tf.Tensor]) -> list[tf.Tensor]:
    """Records where the inputs come from. Returns those whose size depends on the data."""
    ragged, remaining = [], iter(placeholders)
    for spec in tf.nest.flatten(specs):
        is_composite = not isinstance(spec, tf.TensorSpec)
        for _ in flat_tensors(spec):
            tensor = next(remaining)
            is_shared = session.setting.shares_scalars and tensor.shape.rank == 0
            kind = Kind.SAME if is_shared else Kind.VARYING
            session.lineage.declare(tensor, kind, is_composite or session.setting.uneven_inputs)
            if is_composite and not op_facts.is_static(tensor):
                ragged.append(tensor)
            elif isinstance(spec, tf.SparseTensorSpec):
                session.sparse_shapes.add(id(tensor))
    return ragged


def as_tensor(value: Any) -> Any:
    """Converts a leaf of a step's result, as `tf.function` does."""
    if value is None or isinstance(value, tf.Operation):
        return None
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor | tf.IndexedSlices):
        return value
    return tf.convert_to_tensor(value)


@contextlib.contextmanager
def _xla_context() -> Iterator[None]:
    """Makes the gradients of branches and loops avoid operations that XLA lacks."""

    def stand_ins(original: Any, branch: Any, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        # TensorFlow declares their unknown sizes to be 0, which holds for neither branch's result.
        pairs = zip(original(branch, tensors), tensors, strict=True)
        with branch.as_default():
            return [
                a if a.shape == b.shape else tf.compat.v1.placeholder_with_default(a, b.shape)
                for a, b in pairs
            ]

    context = tf_private.XLAControlFlowContext()
    context.Enter()
    try:
        with hooked(tf_private.cond_v2, "_create_fakeparams", stand_ins):
            yield
    finally:
        context.Exit()


@contextlib.contextmanager
def _recording(session: Session, watch: variables.VariableWatch) -> Iterator[None]:
    def is_tracing() -> bool:
        graph = tf.compat.v1.get_default_graph()
        while getattr(graph, "is_control_flow_graph", False):
            graph = graph.outer_graph
        return graph is session.graph and not tf.executing_eagerly()

    def inline(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        # A nested `tf.function` would hide its reductions, and be cached with our markers.
        if not is_tracing() or type(function) is not tf_private.Function:
            return original(function, *args, **kwargs)
        body = function.python_function
        if function._autograph:
            body = with_autograph(body)
        return body(*args, **kwargs)

    def tape_gradient(
        original: Any,
        tape: Any,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        def compute(seeds: Any) -> Any:
            return original(tape, target, sources, seeds, unconnected_gradients)

        if not is_tracing():
            return compute(output_gradients)
        return gradients.differentiate(session, compute, target, sources, output_gradients)

    def graph_gradient(
        original: Any, ys: Any, xs: Any, grad_ys: Any = None, *a: Any, **k: Any
    ) -> Any:
        def compute(seeds: Any) -> Any:
            return original(ys, xs, seeds, *a, **k)

        if not is_tracing() or k.get("src_graph") is not None:
            return compute(grad_ys)
        return gradients.differentiate(session, compute, ys, xs, grad_ys)

    def open_tape(original: Any, tape: Any) -> None:
        if is_tracing() and not session.is_paused:
            session.lockstep_graphs.add(tf.compat.v1.get_default_graph())
        original(tape)

    def per_row(original: Any, *args: Any, **kwargs: Any) -> Any:
        with session.paused():
            return original(*args, **kwargs)

    def call_python(original: Any, func: Any, inp: Any, Tout: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, **kwargs)
        is_differentiable = kwargs.get("use_eager_py_func") and tf_private.tape_is_recording()
        if is_tracing() and is_differentiable and python_calls.needs_own_tape(session, inp, Tout):
            return python_calls.call_with_own_tape(session, call, func, inp, Tout)
        return call(func, inp, Tout)

    rewriter = _OpRewriter(session, watch, is_tracing)
    replicas = session.replicas
    with (
        replica_context.recording(session) if replicas.has_strategy else contextlib.nullcontext(),
        tf.variable_creator_scope(functools.partial(variables.create_outside_trace, session)),
        hooked(tf_private.Function, "__call__", inline),
        hooked(tf.GradientTape, "gradient", tape_gradient),
        hooked(tf.GradientTape, "_push_tape", open_tape),
        hooked(tf_private.gradients_util, "_GradientsHelper", graph_gradient),
        hooked(tf_private.parallel_for, "_pfor_impl", per_row),
        hooked(tf_private.script_ops, "_internal_py_func", call_python),
        hooked(tf_private.op_def_library, "_apply_op_helper", rewriter.make_op),
        hooked(tf_private.execute, "must_record_gradient", rewriter.wants_result),
        hooked(tf_private.execute, "record_gradient", rewriter.replace_result),
    ):
        yield


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Converts Python control flow on tensors, as `tf.function` does."""
    return tf_private.autograph.convert(recursive=True, user_requested=True)(function)


class _OpRewriter:
    """Sees each operation as TensorFlow makes it, and may change its inputs or its result.

    Each of TensorFlow's generated functions makes its operation, offers the list of results to
    the gradient tapes, and returns that list. A result is replaced after the tapes have seen
    it, so that the replacement can be differentiated.
    """

    def __init__(
        self, session: Session, watch: variables.VariableWatch, is_tracing: Callable[[], bool]
    ) -> None:
        self._session = session
        self._watch = watch
        self._is_tracing = is_tracing
        self._pending: tuple[tf.Tensor, Callable[[], tf.Tensor]] | None = None

    def make_op(self, original: Any, op_type: str, name: Any = None, **arguments: Any) -> Any:
        session = self._session
        if not self._is_tracing():
            return original(op_type, name, **arguments)
        is_one_of_many = session.replicas.count > 1
        if is_one_of_many and "resource" in arguments:
            arguments = self._watch.before_use(op_type, arguments)
        elif is_one_of_many and op_type.startswith("Stateless"):
            arguments = randomness.with_replica_seed(session, op_type, arguments)
        if op_type in op_facts.VARIABLE_ASSIGNMENTS:
            write = row_updates.write(session, op_type, arguments["resource"], arguments["value"])
            if write is not None:
                return [], True, write, []

        made = original(op_type, name, **arguments)
        op = made[2]
        session.lineage.visit(op)
        if is_one_of_many:
            self._watch.after_op(op)
        replace = randomness.replacement(session, op) or cpu_rewrites.replacement(session, op)
        if session.row_updates:
            replace = replace or row_updates.follow(session, op)
        if session.is_like_one_device:
            replace = replace or reductions.replacement(session, op)
        replace = replace or extremes.replacement(session, op)
        self._pending = None if replace is None else (op.outputs[0], replace)
        return made

    def wants_result(self, original: Any) -> bool:
        return self._pending is not None or original()

    def replace_result(
        self, original: Any, op_type: str, inputs: Any, attrs: Any, results: Any
    ) -> None:
        pending, self._pending = self._pending, None
        original(op_type, inputs, attrs, results)
        if pending is not None and results[0] is pending[0]:
            results[0] = pending[1]()
