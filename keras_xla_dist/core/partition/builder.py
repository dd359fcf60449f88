"""Holds the state of one run of the partitioning pass, which every rule reads."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.config import Layout, Lengths, NormChoice, StepConfig, WrittenFor
from keras_xla_dist.core.graph import marks
from keras_xla_dist.core.graph.faults import Guard
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.partition.recording import Recording
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import (
    Blocks,
    NeedsEqualLengths,
    Padding,
    Source,
    Split,
    Value,
    Variable,
    WrongAssumption,
)
from keras_xla_dist.core.replicas import distributed_variable
from keras_xla_dist.core.variables.blocks import block_width
from keras_xla_dist.core.variables.sharded import ShardedVariable

# A rule takes a recorded operation and its inputs, adds its replacement, and returns the outputs.
Rule = Callable[["Builder", tf.Operation, list[Value]], Sequence[Value]]


@dataclasses.dataclass(frozen=True)
class Assumptions:
    """Holds what a run of the pass takes for granted, until the step shows otherwise."""

    fixes_rows: bool  # Whether the trace is for one size of batch.
    norm: NormChoice
    splits_lists: bool = True


@dataclasses.dataclass(frozen=True)
class Position:
    """Says where in the recording the pass is."""

    is_verbatim: bool  # Whether operations are only copied, and not partitioned.
    op: tf.Operation | None = None
    around: tuple[tf.Operation, ...] = ()  # The calls, branches and loops, the innermost first.
    is_backward: bool = False  # The operation computes a gradient.
    is_on_shards: bool = False  # It works on blocks of sharded state.
    paths_differ: bool = False  # It lies in control flow that each replica decides for itself.


class Builder:
    """A builder holds a replica's graph under construction, and what the pass knows so far."""

    def __init__(
        self, config: StepConfig, recording: Recording, layout: Layout, assumed: Assumptions
    ) -> None:
        self.config = config
        self.replicas = config.replicas
        self.recording = recording
        self.layout = layout
        self.assumed = assumed
        self.graph = tf.compat.v1.get_default_graph()
        taken = (s for s in recording.selections if config.masks_products or not s.repeats_products)
        self.stand_ins = {key: tensor for one in taken for key, tensor in one.stand_ins.items()}
        pads = config.may_pad_rows and config.written_for is WrittenFor.ONE_DEVICE
        pads &= not (assumed.fixes_rows or config.some_idle)
        # A single replica has its rows split too, if that lets a short batch be padded.
        self.splits_rows = config.is_like_one_device or pads
        self.at = Position(is_verbatim=not self.splits_rows)
        self.rows = Blocks(
            config.typical_rows
            if assumed.fixes_rows
            else sizes.unknown(lambda: layout.total_rows, config.typical_rows, least=1),
            lambda: layout.first_row,
            lambda: layout.held,
            sizes.deferred(lambda: layout.rows > 0) if config.some_idle else None,
            may_be_empty=False,
            padding=Padding(layout.rows) if pads else None,
        )
        # Keyed by the cause of each division.
        self.blocks: dict[Hashable, Blocks] = {"rows": self.rows}
        used = (distributed_variable(outer) for outer, _ in recording.graph.captures)
        sharded = {tuple(v.shape): v.axis for v in used if isinstance(v, ShardedVariable)}
        totals = {shape[axis] for shape, axis in sharded.items()}
        blocks = {total: self._blocks_of_state(total) for total in sorted(totals)}
        # How the step's sharded variables of each shape are split.
        self.shards: dict[Any, Split] = {s: Split(a, blocks[s[a]]) for s, a in sharded.items()}
        self.partition_body: Callable[[Any, Sequence[Value]], list[Value]]
        self._made: dict[Hashable, tf.Tensor] = {}

        # What the pass collects, for the checks and the reports that follow it.
        self.variables: list[Variable] = []
        self.guard = Guard()
        # Each entry is a rough cost, whether the operation runs whole, and the operation.
        self.arithmetic: list[tuple[int, bool, tf.Operation]] = []
        self.row_numberings: set[tf.Operation] = set()  # They tell a random draw its rows.
        # For each top-level recorded operation: the new graph's size at its visit, and itself.
        self.visits: list[tuple[int, tf.Operation | None]] = []
        # The outputs of batch norm over each replica's own rows, and their gradients.
        self.normalised: list[tf.Tensor] = []
        self.norms_upstream: list[tf.Tensor] = []
        # Under uneven lengths, tensors that are taken to be the same on all replicas.
        self.must_agree: list[tuple[tf.Tensor, tf.Operation | None]] = []

    @property
    def fixes_rows(self) -> bool:
        return self.assumed.fixes_rows

    def is_first(self) -> tf.Tensor:
        """Returns a boolean tensor that is true on replica 0."""
        return tf.equal(self.layout.replica_id, 0)

    def once(self, key: Hashable, graph: tf.Graph, make: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Calls `make` in `graph` the first time that `key` is asked for, and caches its result."""
        if (key, graph) not in self._made:
            self._made[key, graph] = sizes.within(graph, make)
        return self._made[key, graph]

    def check_padding(self) -> None:
        """Restarts the pass if a single replica's rows were split, but cannot be padded after all.

        Such a replica is better off with the step as it was recorded.
        """
        if self.replicas.count == 1 and self.splits_rows and not self.rows.is_padded:
            raise WrongAssumption

    @property
    def lengths_differ(self) -> bool:
        """Whether each replica may have its own value of a size that is not known yet."""
        may_differ = self.config.lengths in (Lengths.UNEVEN, Lengths.UNKNOWN)
        return may_differ and self.config.is_like_one_device and not self.config.scales_its_loss

    @property
    def has_local_sizes(self) -> bool:
        """Whether the step's integers count a replica's own rows, as `loss_is_scaled` asks."""
        return self.config.scales_its_loss and not self.at.is_on_shards

    def ask_for_rows(self) -> None:
        """Restarts the pass with a fixed batch size, if that is allowed and not yet the case."""
        if self.config.may_fix_rows and not self.fixes_rows and not self.has_local_sizes:
            raise WrongAssumption(fixes_rows=True)

    def is_divided(self, size: Size) -> bool:
        """Returns whether `size` counts things of which each replica has its own number."""
        found = sizes.unknowns(size)
        return any(found & sizes.unknowns(blocks.total) for blocks in self.blocks.values())

    def size_tensor(self, size: Size, dtype: tf.DType = tf.int32) -> tf.Tensor:
        """Returns `size` as a tensor: the global size, or a replica's under `loss_is_scaled`."""
        if not self.has_local_sizes:
            return self.global_size(size, dtype)
        held = {one: b.held for b in self.blocks.values() for one in sizes.unknowns(b.total)}
        return sizes.as_tensor(size, dtype, lambda one: held.get(one, one.tensor)())

    def global_size(self, size: Size, dtype: tf.DType = tf.int32) -> tf.Tensor:
        """Returns `size` for the global batch, as a tensor.

        If the replicas' lengths differ, `rows * length` is the sum of all rows' lengths.
        """
        each = sizes.quotient(size, self.rows.total)
        if each is None or not self.has_own_length(each):
            return sizes.as_tensor(size, dtype)

        def add_up() -> tf.Tensor:
            own = tf.cast(self.layout.rows, tf.int64) * sizes.as_tensor(each, tf.int64)
            return marks.exchange([own], "sum", "batch sizes")[0]

        if self.is_divided(each) or any(u.graph is not self.graph for u in sizes.unknowns(each)):
            raise NeedsEqualLengths(self.at.op)
        return tf.cast(self.once(each, self.graph, add_up), dtype)

    def has_own_length(self, *shape: Size) -> bool:
        """Returns whether one of the given sizes may differ between the replicas."""
        if not self.lengths_differ:
            return False
        totals = {one for blocks in self.blocks.values() for one in sizes.unknowns(blocks.total)}
        return any(sizes.unknowns(size) - totals for size in shape)

    def require_agreement(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns `tensor`, and notes that it must not depend on a replica's own lengths."""
        if self.lengths_differ:
            self.must_agree.append((tensor, self.at.op))
        return tensor

    def split_of(self, shape: Sequence[Size | None] | None) -> Split | None:
        """Returns the split along the first axis of `shape` that counts things already divided."""
        for axis, size in enumerate(shape or ()):
            if not isinstance(size, sizes.Formula):
                continue
            for blocks in self.blocks.values():
                if sizes.unknowns(blocks.total) and sizes.quotient(size, blocks.total):
                    return Split(axis, blocks)
        return None

    def may_be_rows(self, size: Size) -> bool:
        """Returns whether `size` is a multiple of a fixed batch size, and so might count rows."""
        return self.fixes_rows and bool(sizes.quotient(size, self.rows.total))

    def natural_split(self, value: Value) -> Split | None:
        """Returns how to share out costly work on a value that every replica has whole."""
        is_in_body = tf.compat.v1.get_default_graph() is not self.graph
        if is_in_body and not self.assumed.splits_lists:
            return None
        if (split := self.split_of(value.shape)) or value.source < Source.BATCH or not value.shape:
            return split
        length = value.shape[0]
        if isinstance(length, int):
            # Not a summed gradient, whose first axis may happen to be as long.
            is_batch = value.source is Source.REPEATED_WORK and self.may_be_rows(length)
            return Split(0, self.rows) if is_batch else None
        if self.has_local_sizes or is_in_body:
            return None
        if length not in self.blocks:
            self.blocks[length] = self._even_blocks(length)
        return Split(0, self.blocks[length])

    def count_arithmetic(
        self, inputs: Sequence[Value], result: tf.Tensor, is_whole: bool, products: int = 0
    ) -> None:
        """Notes a rough estimate of the work that an operation does on rows."""
        if not self.at.is_on_shards and any(
            value.split or value.source is Source.REPEATED_WORK for value in inputs
        ):
            work = max(products, *(value.typical_size for value in inputs))
            self.arithmetic.append((work, is_whole, result.op))

    def _blocks_of_state(self, total: int) -> Blocks:
        width = block_width(total, self.replicas.count)
        start = sizes.deferred(lambda: self.layout.replica_id * width)
        is_even = width * self.replicas.count == total
        held = sizes.deferred(
            lambda: tf.constant(width) if is_even else tf.minimum(total - start(), width)
        )
        return Blocks(total, start, held, may_be_empty=False, width=width)

    def _even_blocks(self, total: Size) -> Blocks:
        whole, index = sizes.as_tensor(total), self.layout.replica_id
        each, extra = whole // self.replicas.count, whole % self.replicas.count
        own = each + tf.cast(index < extra, tf.int32)
        is_real = (own > 0) | tf.equal(whole, 0)
        start = tf.where(is_real, each * index + tf.minimum(index, extra), 0)
        held = tf.where(is_real, own, 1)
        return Blocks(total, lambda: start, lambda: held, lambda: is_real, may_be_empty=False)
