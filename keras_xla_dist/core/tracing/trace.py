"""Records a step as one device would run it, and partitions that into a graph for a replica."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core import findings, op_facts
from keras_xla_dist.core.faults import Guard
from keras_xla_dist.core.partitioning import inputs, norms, partitioner, ranges, state, uneven
from keras_xla_dist.core.partitioning.site import Site
from keras_xla_dist.core.partitioning.values import (
    NeedsEqualLengths,
    NeedsGlobalNorm,
    NeedsRows,
    NeedsWholeLists,
)
from keras_xla_dist.core.setting import Layout, Lengths, NormChoice, Route, Setting
from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.core.tracing import recording, replica_context
from keras_xla_dist.core.tracing.session import Session

Step = Callable[[Session, Any], Any]


@dataclasses.dataclass(frozen=True)
class Trace:
    """One replica's step. Its inputs are a `Layout` followed by the step's own tensors."""

    setting: Setting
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


def trace_step(step: Step, specs: Any, setting: Setting) -> Trace:
    """Traces `step(session, tensors)`, where `specs` describes a replica's tensors."""
    return partition(*record(step, specs, setting), specs, setting)


def record(
    step: Step, specs: Any, setting: Setting, knows_rows: bool = False
) -> tuple[Session, Any]:
    """Returns the finished session, and what the step returned."""
    found: list[tuple[Session, Any]] = []
    sliced: set[int] = set()

    def run(placeholders: list[tf.Tensor]) -> list[tf.Tensor]:
        session = Session(setting, knows_rows, sliced)
        session.ragged_inputs = set(map(id, _ragged(specs, placeholders)))
        with recording.recording(session):
            result = tf.nest.map_structure(
                as_tensor, step(session, replace_tensors(specs, placeholders))
            )
            outputs = [tf.identity(tensor) for tensor in flat_tensors(result)]
        found.append((session, result))
        return outputs

    # In XLA's context, the gradients of branches and loops hide no tensors in optionals.
    with setting.replicas.scope(), _xla_context():
        # As in `tf.function`, a trace that makes variables is dropped with what it wrote to them.
        for _ in range(2):
            tf_private.graph_from_function("step", run, None, None, signature=[flat_tensors(specs)])
            if not found[-1][0].is_stale:
                return found[-1]
    raise ValueError("The step makes new variables on every call. Make them once, outside it.")


def partition(session: Session, result: Any, specs: Any, setting: Setting) -> Trace:
    """Makes a replica's trace from a recording. `specs` describes that replica's tensors."""
    setting = dataclasses.replace(setting, meaning=session.setting.meaning)
    recorded = session.recording()
    fixes_rows, splits_lists, traces = session.knows_rows, True, []
    norm = norms.choose(setting)

    def build(layout: Layout, placeholders: list[tf.Tensor]) -> None:
        site = Site(setting, recorded, layout, fixes_rows, splits_lists, norm)
        remaining, arguments, own_inputs = iter(placeholders), [], []
        for index, spec in enumerate(_leaves(specs)):
            tensors = [next(remaining) for _ in flat_tensors(spec)]
            arguments += inputs.arguments(site, index, spec, tensors)
            own_inputs += [] if index in setting.whole_inputs else tensors
        values = iter(partitioner.partition(site, arguments))
        leaves = [
            inputs.results(site, [next(values) for _ in flat_tensors(leaf)])
            for leaf in tf.nest.flatten(result)
        ]
        outputs = [tf.identity(tensor) for tensors, _ in leaves for tensor in tensors]
        state.finish(site)
        fault = ranges.first_fault(site)
        norms.check(site)
        uneven.check(site, own_inputs)
        traces.append(
            Trace(
                setting=setting,
                graph=site.graph,
                inputs=(*layout, *placeholders),
                ragged_inputs=tuple(_ragged(specs, placeholders)),
                outputs=tuple(outputs),
                fault=fault,
                guard=site.guard,
                result=tf.nest.map_structure(_loosely, result),
                varying_results=tuple(varies for _, varies in leaves),
                routes=tuple(session.routes.values()),
                averaged_variables=tuple(session.averaged_variables),
                steps_per_update=session.steps_per_update,
                layer_scopes=session.layer_scopes,
                fixed_rows=setting.typical_rows if fixes_rows else None,
                pads_rows=site.rows.is_padded,
                arithmetic=tuple(site.arithmetic),
                norm=norm if session.norms else None,
                rewrites=tuple(sorted(site.rewrites)),
                warnings=tuple(session.warnings),
            )
        )

    signature = Layout(*[tf.TensorSpec((), tf.int32)] * len(Layout._fields)), flat_tensors(specs)
    has_strategy = setting.replicas.has_strategy
    with setting.replicas.scope(), _xla_context() if setting.for_xla else contextlib.nullcontext():
        while not traces:
            try:
                tf_private.graph_from_function(
                    "step",
                    replica_context.as_any_replica(setting.replicas)(build)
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
                if setting.lengths is not Lengths.UNKNOWN:
                    raise _unequal_lengths(need.args[0], session.layer_scopes) from None
                setting = dataclasses.replace(setting, lengths=Lengths.CHECKED)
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
