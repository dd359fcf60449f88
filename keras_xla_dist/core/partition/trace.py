"""Turns a recording into a `Trace`, the graph of one replica.

`partition` is the entry point of this folder. It runs the partitioner, and runs it again if the
step disproves one of its assumptions.
"""

import bisect
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.config import Layout, Lengths, NormChoice, StepConfig
from keras_xla_dist.core.diagnostics import findings
from keras_xla_dist.core.graph import bodies, faults, reuse, structures
from keras_xla_dist.core.graph.structures import flat_tensors
from keras_xla_dist.core.partition import inputs, norms, partitioner, ranges, state, uneven
from keras_xla_dist.core.partition.builder import Assumptions, Builder
from keras_xla_dist.core.partition.recording import Recording
from keras_xla_dist.core.partition.values import NeedsEqualLengths, WrongAssumption
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.variables import solo


@dataclasses.dataclass(frozen=True)
class Trace:
    """A trace is the partitioned step, a graph that every replica runs.

    Its inputs are a `Layout`, the step's own tensors and, if it has checks, the earlier fault.
    """

    recording: Recording
    config: StepConfig
    graph: Any
    inputs: tuple[tf.Tensor, ...]
    ragged_inputs: Sequence[tf.Tensor]  # The inputs whose size depends on the data.
    outputs: tuple[tf.Tensor, ...]
    all_outputs: tuple[tf.Tensor, ...]  # `outputs`, then the first fault if there are checks.
    checks: Sequence[faults.Check]
    result: Any  # What the step returned, with `outputs` as its tensors.
    # For each leaf of `result`: whether it holds only a replica's own rows.
    varying_results: tuple[bool, ...]
    # The ids of the handles of the variables whose copies never differ.
    equal_variables: frozenset[int]
    fixed_rows: int | None  # The size of the global batch, if the trace is for no other.
    pads_rows: bool  # Whether shards may end in copies of a row, which then change nothing.
    # The operations that work on rows, each with its rough cost, and whether it runs whole.
    arithmetic: tuple[tuple[int, bool, tf.Operation], ...]
    norm: NormChoice | None  # If the step has batch norm to decide about.
    visits: Sequence[tuple[int, tf.Operation | None]]  # As in `Builder`.
    row_numberings: Container[tf.Operation]  # The operations that tell a random draw its rows.

    def recorded_at(self, position: int) -> tf.Operation | None:
        """Returns the recorded operation for which the one at `position` was made."""
        index = bisect.bisect_right(self.visits, position, key=lambda visit: visit[0])
        return self.visits[index - 1][1] if index else None

    @property
    def backward_end(self) -> float:
        """The position of the first operation that was made after all gradients."""
        pairs, backward = itertools.pairwise(self.visits), self.recording.backward_ops
        return max((end for (_, op), (end, _) in pairs if op in backward), default=math.inf)

    @property
    def resources(self) -> Mapping[int, tf.Tensor]:
        """The eager resource handles that the trace uses, by the id of their placeholder."""
        return {id(i): outer for outer, i in self.graph.captures if i.dtype == tf.resource}

    @property
    def captures_a_graph(self) -> bool:
        """Whether the trace uses tensors of its caller's `tf.function`, and so serves no other."""
        return any(map(tf.is_symbolic_tensor, self.graph.external_captures))

    def pack(self, tensors: list[tf.Tensor]) -> Any:
        """Returns `result` with `tensors` in place of `outputs`."""
        return structures.replace_tensors(self.result, tensors)


def partition(recording: Recording, specs: Any, config: StepConfig) -> Trace:
    """Partitions `recording`, for a replica whose input tensors are described by `specs`.

    The usual step takes one run of the pass. A step that disproves an assumption takes another run,
    without that assumption.
    """
    config = dataclasses.replace(config, written_for=recording.config.written_for)
    assumed = Assumptions(recording.knows_rows, norms.choose(config))
    while True:
        try:
            return _trace(recording, specs, config, assumed)
        except WrongAssumption as wrong:
            if config.replicas.count == 1:  # It was only divided so that it could be padded.
                config = dataclasses.replace(config, may_pad_rows=False)
            elif (revised := dataclasses.replace(assumed, **wrong.instead)) == assumed:
                raise
            else:
                assumed = revised
        except NeedsEqualLengths as need:
            if config.lengths is not Lengths.UNKNOWN:
                raise _unequal_lengths(need.args[0], recording) from None
            config = dataclasses.replace(config, lengths=Lengths.CHECKED)


def _trace(recording: Recording, specs: Any, config: StepConfig, assumed: Assumptions) -> Trace:
    made: list[Trace] = []

    def build(layout: Layout, placeholders: list[tf.Tensor]) -> None:
        with solo.as_any_replica(config.replicas), reuse.of_constants():
            made.append(_build(Builder(config, recording, layout, assumed), specs, placeholders))

    signature = Layout(*[tf.TensorSpec((), tf.int32)] * len(Layout._fields)), flat_tensors(specs)
    with (
        config.replicas.scope(),
        bodies.xla_context() if config.for_xla else contextlib.nullcontext(),
    ):
        tf_private.graph_from_function("step", build, None, None, signature=signature)
    return made[0]


def _build(builder: Builder, specs: Any, placeholders: list[tf.Tensor]) -> Trace:
    recording, config = builder.recording, builder.config
    remaining, arguments, own_inputs = iter(placeholders), [], []
    for index, spec in enumerate(structures.spec_leaves(specs)):
        tensors = [next(remaining) for _ in flat_tensors(spec)]
        arguments += inputs.arguments(builder, index, spec, tensors)
        own_inputs += [] if index in config.whole_inputs else tensors
    values = iter(partitioner.partition(builder, arguments))
    leaves = [
        inputs.results(builder, [next(values) for _ in flat_tensors(leaf)])
        for leaf in tf.nest.flatten(recording.result)
    ]
    outputs = tuple(tf.identity(tensor) for tensors, _ in leaves for tensor in tensors)
    state.finish(builder)
    builder.check_padding()
    norms.check(builder)
    uneven.check(builder, own_inputs)
    checks, earlier_fault, fault = ranges.verdict(builder)
    return Trace(
        recording=recording,
        config=config,
        graph=builder.graph,
        inputs=(*builder.layout, *placeholders, *earlier_fault),
        ragged_inputs=structures.ragged_inputs(specs, placeholders),
        outputs=outputs,
        all_outputs=(*outputs, *fault),
        checks=checks,
        result=tf.nest.map_structure(_loosely, recording.result),
        varying_results=tuple(varies for _, varies in leaves),
        equal_variables=frozenset(id(v.handle) for v in builder.variables if v.stays_equal),
        fixed_rows=config.typical_rows if builder.fixes_rows else None,
        pads_rows=builder.rows.is_padded,
        arithmetic=tuple(builder.arithmetic),
        norm=builder.assumed.norm if recording.has_batch_norm else None,
        visits=builder.visits,
        row_numberings=builder.row_numberings,
    )


def _unequal_lengths(op: tf.Operation | None, recording: Recording) -> ValueError:
    what = (
        op.type + findings.place_of([op], recording.layer_scopes) if op else "a result of the step"
    )
    return ValueError(
        f"The replicas' batches differ in length, and {what} has a meaning only if they are alike. "
        f"{uneven.PAD_ALIKE}"
    )


def _loosely(leaf: Any) -> Any:
    """Describes a result without its number of rows, which differs between replicas."""
    if isinstance(leaf, tf.RaggedTensor):
        return tf.RaggedTensorSpec(
            [None, *leaf.shape[1:]], leaf.dtype, leaf.ragged_rank, leaf.row_splits.dtype
        )
    if isinstance(leaf, tf.SparseTensor) and leaf.shape.rank:
        return tf.SparseTensorSpec([None, *leaf.shape[1:]], leaf.dtype)
    return leaf
