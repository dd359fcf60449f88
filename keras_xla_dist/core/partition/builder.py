"""The state of one run of the pass, which every rule reads."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.config import Layout, Lengths, NormChoice, StepConfig
from keras_xla_dist.core.graph import markers
from keras_xla_dist.core.graph.faults import Guard
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import (
    Blocks,
    NeedsEqualLengths,
    NeedsRows,
    Padding,
    Source,
    Split,
    Value,
)
from keras_xla_dist.core.replicas import distributed_variable
from keras_xla_dist.core.variables.sharded import ShardedVariable, block_width

# Takes a recorded operation and its inputs. Makes what replaces it, and returns the outputs.
Rule = Callable[["Builder", tf.Operation, list[Value]], Sequence[Value]]


@dataclasses.dataclass(frozen=True)
class Recording:
    """A step as one device would run it."""

    graph: Any
    notes: Sequence[Rule]  # For the operations that `markers.mark_note` made.
    scaled_ops: frozenset[tf.Operation]  # Those under the tapes of `loss_is_scaled`.
    backward_ops: frozenset[tf.Operation]  # Those that compute gradients.
    private_variables: frozenset[int]  # The ids of handles of state that each replica owns.
    averaged_variables: frozenset[int]  # Likewise, of accumulators whose sums are deferred.
    seeds: frozenset[int]  # Likewise, of random state, which a failed step may as well advance.


class Builder:
    """A replica's graph under construction."""

    def __init__(
        self,
        config: StepConfig,
        recording: Recording,
        layout: Layout,
        fixes_rows: bool,
        splits_lists: bool,
        norm: NormChoice,
    ) -> None:
        self.config = config
        self.replicas = config.replicas
        self.recording = recording
        self.layout = layout
        self.fixes_rows = fixes_rows
        self.splits_lists = splits_lists
        self.norm = norm
        # What batch norm has made of each replica's own rows, and the gradients of that.
        self.normalised: list[tf.Tensor] = []
        self.norms_upstream: list[tf.Tensor] = []
        self.graph = tf.compat.v1.get_default_graph()
        pads = config.may_pad_rows and config.is_like_one_device
        pads &= not (fixes_rows or config.some_idle or config.scales_its_loss)
        self.rows = Blocks(
            config.typical_rows
            if fixes_rows
            else sizes.unknown(lambda: layout.total_rows, config.typical_rows, least=1),
            lambda: layout.first_row,
            lambda: layout.held,
            sizes.deferred(lambda: layout.rows > 0) if config.some_idle else None,
            may_be_empty=False,
            padding=Padding(layout.rows) if pads else None,
        )
        self.blocks: dict[Hashable, Blocks] = {"rows": self.rows}  # By what divided them so.
        used = (distributed_variable(outer) for outer, _ in recording.graph.captures)
        sharded = {tuple(v.shape): v.axis for v in used if isinstance(v, ShardedVariable)}
        totals = {shape[axis] for shape, axis in sharded.items()}
        blocks = {total: self._blocks_of_state(total) for total in sorted(totals)}
        # How the step's sharded variables of each shape are split.
        self.shards: dict[Any, Split] = {s: Split(a, blocks[s[a]]) for s, a in sharded.items()}
        self.is_on_shards = False  # The operation at hand works on such blocks.
        self.partition_body: Callable[[Any, Sequence[Value]], list[Value]]
        self.op: tf.Operation | None = None  # The recorded operation at hand.
        self.enclosing: list[tf.Operation] = []  # The calls, branches and loops around it.
        self.is_verbatim = not config.is_like_one_device  # Operations are only copied.
        self.is_backward = False  # The operation at hand computes a gradient.
        self.paths_differ = False  # Within control flow that each replica decides for itself.
        self.handles: dict[Value, tf.Tensor] = {}
        self.captured: dict[int, tf.Tensor] = {}  # The same, by the id of the new placeholder.
        self.diverged: dict[Value, None] = {}  # Handles of variables whose copies differ.
        self.pooled: dict[Value, None] = {}
        self.memory: dict[Hashable, Any] = {}  # What one rule leaves for another.
        self.row_updates: dict[int, Any] = {}
        self.arithmetic: list[tuple[int, bool, tf.Operation]] = []  # With whether it runs whole.
        self.rewrites: set[str] = set()
        # Under uneven lengths, tensors that are taken to be the same on all replicas.
        self.must_agree: list[tuple[tf.Tensor, tf.Operation | None]] = []
        self.guard = Guard()

    @property
    def lengths_differ(self) -> bool:
        """Whether each replica may have its own value of a size that is not known yet."""
        may_differ = self.config.lengths in (Lengths.UNEVEN, Lengths.UNKNOWN)
        return may_differ and self.config.is_like_one_device and not self.config.scales_its_loss

    @property
    def has_local_sizes(self) -> bool:
        """Whether the step's integers count a replica's own rows, as `loss_is_scaled` asks."""
        return self.config.scales_its_loss and not self.is_on_shards

    def ask_for_rows(self) -> None:
        """Starts again with the batch size as a number, if that is possible and new."""
        if self.config.may_fix_rows and not self.fixes_rows and not self.has_local_sizes:
            raise NeedsRows

    def is_divided(self, size: Size) -> bool:
        """Whether `size` counts things of which each replica has its own number."""
        found = sizes.unknowns(size)
        return any(found & sizes.unknowns(blocks.total) for blocks in self.blocks.values())

    def size_tensor(self, size: Size, dtype: tf.DType = tf.int32) -> tf.Tensor:
        """Returns `size` as the step sees it."""
        if not self.has_local_sizes:
            return self.global_size(size, dtype)
        held = {one: b.held for b in self.blocks.values() for one in sizes.unknowns(b.total)}
        return sizes.as_tensor(size, dtype, lambda one: held.get(one, one.tensor)())

    def global_size(self, size: Size, dtype: tf.DType = tf.int32) -> tf.Tensor:
        """Returns `size`. Under uneven lengths, `rows * length` adds up every row's length."""
        each = sizes.quotient(size, self.rows.total)
        if each is None or not self.has_own_length(each):
            return sizes.as_tensor(size, dtype)

        def add_up() -> tf.Tensor:
            own = tf.cast(self.layout.rows, tf.int64) * sizes.as_tensor(each, tf.int64)
            return markers.mark_exchange([own], "sum", "batch sizes")[0]

        if ("total", each) not in self.memory:
            if self.is_divided(each) or any(
                u.graph is not self.graph for u in sizes.unknowns(each)
            ):
                raise NeedsEqualLengths(self.op)
            self.memory["total", each] = sizes.within(self.graph, add_up)
        return tf.cast(self.memory["total", each], dtype)

    def has_own_length(self, *shape: Size) -> bool:
        """Whether one of these sizes may differ between the replicas."""
        if not self.lengths_differ:
            return False
        totals = {one for blocks in self.blocks.values() for one in sizes.unknowns(blocks.total)}
        return any(sizes.unknowns(size) - totals for size in shape)

    def require_agreement(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns `tensor`, which must not follow from a replica's own lengths."""
        if self.lengths_differ:
            self.must_agree.append((tensor, self.op))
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
        """Where the batch's size is a number, any multiple of it may or may not count rows."""
        return self.fixes_rows and bool(sizes.quotient(size, self.rows.total))

    def natural_split(self, value: Value) -> Split | None:
        """Returns how to share out costly work on a value that every replica has whole."""
        is_in_body = tf.compat.v1.get_default_graph() is not self.graph
        if is_in_body and not self.splits_lists:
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
        """Notes, roughly, the work that an operation does on rows."""
        if not self.is_on_shards and any(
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
