"""Records a step as one device would run it, and partitions that into a graph for a replica."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.config import Layout, Lengths, NormChoice, Route, StepConfig
from keras_xla_dist.core.diagnostics import findings
from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.graph.faults import Guard
from keras_xla_dist.core.partition import inputs, norms, partitioner, ranges, state, uneven
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import (
    NeedsEqualLengths,
    NeedsGlobalNorm,
    NeedsRows,
    NeedsWholeLists,
)
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.record import replica_context, tf_hooks
from keras_xla_dist.core.record.recorder import Recorder

Step = Callable[[Recorder, Any], Any]


@dataclasses.dataclass(frozen=True)
class Trace:
    """One replica's step. Its inputs are a `Layout` followed by the step's own tensors."""

    config: StepConfig
    graph: tf.Graph
    inputs: tuple[tf.Tensor, ...]
    ragged_inputs: tuple[tf.Tensor, ...]  # Those whose size depends on the data.
    outputs: tuple[tf.Tensor, ...]
    fault: tf.Tensor | None  # The first index out of range, if the step looks any up.
    guard: Guard
    result: Any  # What the step returned, with `outputs` as its tensors.
    varying_results: tuple[bool, ...]  # For each leaf of `result`.
    routes: tuple[Route, ...]
    averaged_variables: tuple[int, ...]  # The ids of handles: see `deferred_sums`.
    steps_per_update: int
    layer_scopes: Mapping[str, str]
    fixed_rows: int | None  # The size of the global batch, if the trace is for no other.
    pads_rows: bool  # Whether shards may end in copies of a row, which then change nothing.
    # The operations that work on rows, each with its rough cost, and whether it runs whole.
    arithmetic: tuple[tuple[int, bool, tf.Operation], ...]
    norm: NormChoice | None  # If the step has batch norm to decide about.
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


def spec_like(leaf: Any, shape: Sequence[int | None]) -> tf.TypeSpec:
    if isinstance(leaf, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, leaf.dtype, leaf.ragged_rank, leaf.row_splits.dtype)
    kind = tf.SparseTensorSpec if isinstance(leaf, tf.SparseTensor) else tf.TensorSpec
    return kind(shape, leaf.dtype)


def trace_step(step: Step, specs: Any, config: StepConfig) -> Trace:
    """Traces `step(session, tensors)`, where `specs` describes a replica's tensors."""
    return partition(*record(step, specs, config), specs, config)


def record(
    step: Step, specs: Any, config: StepConfig, knows_rows: bool = False
) -> tuple[Recorder, Any]:
    """Returns the finished session, and what the step returned."""
    found: list[tuple[Recorder, Any]] = []
    sliced: set[int] = set()

    def run(placeholders: list[tf.Tensor]) -> list[tf.Tensor]:
        recorder = Recorder(config, knows_rows, sliced)
        recorder.ragged_inputs = set(map(id, _ragged(specs, placeholders)))
        with tf_hooks.recording(recorder):
            result = tf.nest.map_structure(
                as_tensor, step(recorder, replace_tensors(specs, placeholders))
            )
            outputs = [tf.identity(tensor) for tensor in flat_tensors(result)]
        found.append((recorder, result))
        return outputs

    # In XLA's context, the gradients of branches and loops hide no tensors in optionals.
    with config.replicas.scope(), _xla_context():
        # As in `tf.function`, a trace that makes variables is dropped with what it wrote to them.
        for _ in range(2):
            tf_private.graph_from_function("step", run, None, None, signature=[flat_tensors(specs)])
            if not found[-1][0].is_stale:
                return found[-1]
    raise ValueError("The step makes new variables on every call. Make them once, outside it.")


def partition(recorder: Recorder, result: Any, specs: Any, config: StepConfig) -> Trace:
    """Makes a replica's trace from a recording. `specs` describes that replica's tensors."""
    config = dataclasses.replace(config, written_for=recorder.config.written_for)
    recorded = recorder.recording()
    fixes_rows, splits_lists, traces = recorder.knows_rows, True, []
    norm = norms.choose(config)

    def build(layout: Layout, placeholders: list[tf.Tensor]) -> None:
        builder = Builder(config, recorded, layout, fixes_rows, splits_lists, norm)
        remaining, arguments, own_inputs = iter(placeholders), [], []
        for index, spec in enumerate(_leaves(specs)):
            tensors = [next(remaining) for _ in flat_tensors(spec)]
            arguments += inputs.arguments(builder, index, spec, tensors)
            own_inputs += [] if index in config.whole_inputs else tensors
        values = iter(partitioner.partition(builder, arguments))
        leaves = [
            inputs.results(builder, [next(values) for _ in flat_tensors(leaf)])
            for leaf in tf.nest.flatten(result)
        ]
        outputs = [tf.identity(tensor) for tensors, _ in leaves for tensor in tensors]
        state.finish(builder)
        fault = ranges.first_fault(builder)
        norms.check(builder)
        uneven.check(builder, own_inputs)
        traces.append(
            Trace(
                config=config,
                graph=builder.graph,
                inputs=(*layout, *placeholders),
                ragged_inputs=tuple(_ragged(specs, placeholders)),
                outputs=tuple(outputs),
                fault=fault,
                guard=builder.guard,
                result=tf.nest.map_structure(_loosely, result),
                varying_results=tuple(varies for _, varies in leaves),
                routes=tuple(recorder.routes.values()),
                averaged_variables=tuple(recorder.averaged_variables),
                steps_per_update=recorder.steps_per_update,
                layer_scopes=recorder.layer_scopes,
                fixed_rows=config.typical_rows if fixes_rows else None,
                pads_rows=builder.rows.is_padded,
                arithmetic=tuple(builder.arithmetic),
                norm=norm if recorder.norms else None,
                rewrites=tuple(sorted(builder.rewrites)),
                warnings=tuple(recorder.warnings),
            )
        )

    signature = Layout(*[tf.TensorSpec((), tf.int32)] * len(Layout._fields)), flat_tensors(specs)
    has_strategy = config.replicas.has_strategy
    with config.replicas.scope(), _xla_context() if config.for_xla else contextlib.nullcontext():
        while not traces:
            try:
                tf_private.graph_from_function(
                    "step",
                    replica_context.as_any_replica(config.replicas)(build)
                    if has_strategy
                    else build,
                    None,
                    None,
                    signature=signature,
                )
            except NeedsRows:
                fixes_rows = True
            except NeedsGlobalNorm as reason:
                norm = NormChoice(True, str(reason))
            except NeedsEqualLengths as need:
                if config.lengths is not Lengths.UNKNOWN:
                    raise _unequal_lengths(need.args[0], recorder.layer_scopes) from None
                config = dataclasses.replace(config, lengths=Lengths.CHECKED)
            except NeedsWholeLists:
                if not splits_lists:
                    raise
                splits_lists = False
    return traces[0]


def _unequal_lengths(op: tf.Operation | None, layer_scopes: Mapping[str, str]) -> ValueError:
    what = op.type + findings.place_of([op], layer_scopes) if op else "a result of the step"
    return ValueError(
        f"The replicas' batches differ in length, and {what} has a meaning only if they are alike. "
        f"{uneven.PAD_ALIKE}"
    )


def _leaves(specs: Any) -> list[tf.TypeSpec]:
    return [leaf for leaf in tf.nest.flatten(specs) if isinstance(leaf, tf.TypeSpec)]


def _loosely(leaf: Any) -> Any:
    """Describes a result without its number of rows, which differs between replicas."""
    if isinstance(leaf, tf.RaggedTensor):
        return tf.RaggedTensorSpec(
            [None, *leaf.shape[1:]], leaf.dtype, leaf.ragged_rank, leaf.row_splits.dtype
        )
    if isinstance(leaf, tf.SparseTensor) and leaf.shape.rank:
        return tf.SparseTensorSpec([None, *leaf.shape[1:]], leaf.dtype)
    return leaf


def _ragged(specs: Any, placeholders: list[tf.Tensor]) -> list[tf.Tensor]:
    """Returns the inputs whose size depends on the data."""
    kinds = [isinstance(spec, tf.TensorSpec) for spec in _leaves(specs) for _ in flat_tensors(spec)]
    pairs = zip(placeholders, kinds, strict=True)
    return [tensor for tensor, is_dense in pairs if not is_dense and not op_facts.is_static(tensor)]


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
        with tf_private.branch_stand_ins.hooked(stand_ins):
            yield
    finally:
        context.Exit()
