"""Partitions an operation from how its axes relate, as in einsum's `ij,jk->ik`.

A signature labels the axes of the inputs and the outputs. Splitting one label splits every axis
that has it, and an output without that label becomes a partial result, such as a term of a sum.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph import copying
from keras_xla_dist.core.partition import emitting, filler, folding, moves, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.emitting import Known
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import (
    REPLICATED,
    SUM,
    Blocks,
    NoRule,
    Partial,
    Placement,
    Reduction,
    Source,
    Split,
    Value,
    highest_source,
)

# One label for each axis. Axes with the same label are split together, and None never is.
Labels = Sequence[Hashable]
_DEEPEST_REMAKE = 32
# A partial sum that only these operations read is not all-reduced yet, since their result may be
# smaller, or may be added to other partial sums.
_KEEP_TERMS = frozenset(
    """
    AddN AddV2 Sub Neg Mul RealDiv Sum Cast Reshape Transpose Squeeze ExpandDims Identity IdentityN
    MatMul ConcatV2 Pack Pad Slice StridedSlice StridedSliceGrad While StatelessWhile Shape
    """.split()
)


@dataclasses.dataclass(frozen=True)
class Signature:
    """A signature says how the axes of an operation's inputs and outputs relate.

    Any inputs beyond those that `inputs` lists are needed whole.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    # What becomes of a label that an output lacks. None if such an axis cannot be split.
    reduction: Reduction | None = None
    # Integer inputs, by index, with the label of the axis that each entry measures.
    size_inputs: Mapping[int, Labels] = dataclasses.field(default_factory=dict)
    shapes: Sequence[Known] = ()  # The outputs' shapes, where the labels do not give them.
    # Labels whose axes differ in length, as in a concatenation. They split in whole batches.
    resized: Labels = ()
    is_heavy: bool = False  # Worth sharing out, even if every replica has the inputs whole.
    addends: Sequence[int] = ()  # The operation is linear in these inputs together...
    factors: Sequence[int] = ()  # ...or in each of these alone.
    # A row adds nothing to the reduction if it is neutral in any one of these inputs.
    maskable: Sequence[int] = ()
    changes: Mapping[str, Any] | None = None  # Attributes to change when it is split.


@dataclasses.dataclass(frozen=True)
class _Division:
    """A division is one way to split an operation: along the axes that have `label`."""

    label: Hashable
    blocks: Blocks
    outer: Size
    inner: Size | None


def apply(
    builder: Builder, op: tf.Operation, inputs: list[Value], signature: Signature
) -> list[Value]:
    """Partitions `op` by its signature, along the label that needs the fewest bytes gathered.

    If no label can be split, the operation runs on terms of a sum, or else whole.
    """
    use = _Use(builder, op, inputs, signature)
    divisions = list(use.divisions(value.split for value in inputs))
    if not divisions and signature.is_heavy and not any(value.split for value in inputs):
        divisions = list(use.divisions(builder.natural_split(value) for value in inputs))
    if divisions:
        division = min(divisions, key=use.gathered_bytes)
        if builder.has_local_sizes and use.gathered_bytes(division):
            raise NoRule
        return use.split(division)
    if any(value.split for value in inputs):
        if builder.has_local_sizes:
            raise NoRule
    elif terms := use.terms():
        return use.on_terms(terms)
    return use.whole()


class _Use:
    """Holds one operation with its inputs and its signature, and emits it in each possible way."""

    def __init__(
        self, builder: Builder, op: tf.Operation, inputs: list[Value], signature: Signature
    ) -> None:
        self._builder, self._op, self._inputs, self._signature = builder, op, inputs, signature
        self._labels = [*signature.inputs, *[()] * (len(inputs) - len(signature.inputs))]
        self._entries = {i: folding.listed(builder, inputs[i]) for i in signature.size_inputs}
        self._extents: dict[Hashable, Size] = {}
        measured = [(self._entries[i], labels) for i, labels in signature.size_inputs.items()]
        given = [(v.dims, labels) for v, labels in zip(inputs, self._labels, strict=True) if labels]
        for shape, labels in (*given, *measured):
            if len(shape) != len(labels):
                raise NoRule
            for size, label in zip(shape, labels, strict=True):
                if label is not None and (label not in self._extents or builder.is_divided(size)):
                    self._extents[label] = size
        self._shapes = [
            [
                self._extents.get(label) if size is None else size
                for size, label in zip(shape or [None] * len(labels), labels, strict=True)
            ]
            for labels, shape in zip(
                signature.outputs, signature.shapes or [None] * len(op.outputs), strict=True
            )
        ]

    def divisions(self, splits: Iterator[Split | None]) -> Iterator[_Division]:
        """Yields the divisions that keep one of the inputs split in the given way."""
        for value, labels, split in zip(self._inputs, self._labels, splits, strict=True):
            if split and labels:
                inner = split.inner(value.dims[split.axis])
                division = _Division(labels[split.axis], split.blocks, split.outer, inner)
                if self._allows(division):
                    yield division

    def gathered_bytes(self, division: _Division) -> int:
        pairs = zip(self._inputs, self._input_placements(division), strict=True)
        return sum(
            value.typical_bytes + 1
            for value, placement in pairs
            if value.split and placement != value.placement and REPLICATED not in value.forms
        )

    def split(self, division: _Division) -> list[Value]:
        builder, op, signature = self._builder, self._op, self._signature
        placements = self._input_placements(division)
        if division.blocks.is_padded:  # First, since a move may show what the padding holds.
            for index, (value, placement) in enumerate(zip(self._inputs, placements, strict=True)):
                if index not in signature.size_inputs:
                    moves.move(builder, value, placement)
        results = self._emit(division, self._to_mask(division, placements))
        source = max(map(moves.source_after, self._inputs, placements))
        source = source if division.blocks.width else max(source, Source.BATCH)
        values = []
        for result, recorded, labels, shape in zip(
            results, op.outputs, signature.outputs, self._shapes, strict=True
        ):
            placement = self._placement(division, labels, shape)
            if isinstance(placement, Split):
                is_number = recorded.shape.rank and recorded.shape[placement.axis] is not None
                if is_number and division.blocks is builder.rows:
                    builder.ask_for_rows()
            else:
                assert signature.reduction is not None
                placement = division.blocks.reduced(signature.reduction)
                result = filler.without_idle(division.blocks, result, signature.reduction)
            values.append(emitting.describe(result, recorded, placement, source, shape))
        self._count_arithmetic(results[0], is_whole=False)
        return values

    def terms(self) -> Sequence[int]:
        """Returns the inputs to pass as terms of a sum, if the result can stay one."""
        inputs, signature = self._inputs, self._signature
        partial = [i for i, value in enumerate(inputs) if isinstance(value.placement, Partial)]
        for index in partial:
            readers = {reader.type for reader in self._op.inputs[index].consumers()}
            value = inputs[index]
            if value.placement != SUM or REPLICATED in value.forms or readers - _KEEP_TERMS:
                return ()
        if partial and set(partial) <= set(signature.addends):
            terms = signature.addends
        elif len(partial) == 1 and partial[0] in signature.factors:
            terms = partial
        else:
            return ()
        # An operand that may wait for another exchange would delay this sum until after that one.
        others = [v for i, v in enumerate(inputs) if i not in partial and v.entries is None]
        size = sum(inputs[index].typical_bytes for index in partial)
        grows = sizes.estimate(sizes.product(n or 1 for n in self._shapes[0])) > size
        is_late = any(value.source >= Source.BATCH for value in others)
        return () if is_late or grows else terms

    def on_terms(self, terms: Sequence[int]) -> list[Value]:
        tensors = [
            moves.move(self._builder, value, SUM if index in terms else REPLICATED)
            for index, value in enumerate(self._inputs)
        ]
        return emitting.emit(self._op, tensors, SUM, highest_source(self._inputs), self._shapes)

    def whole(self) -> list[Value]:
        builder = self._builder
        if builder.has_local_sizes and (split := builder.split_of(self._shapes[0])):
            return self.split(self._division_of_output(0, split))
        values = emitting.run_whole(builder, self._op, self._inputs, self._shapes)
        depth = 1 + max((value.remake_depth for value in self._inputs), default=0)
        if depth <= _DEEPEST_REMAKE and not self._signature.is_heavy:
            for index, value in enumerate(values):
                if value.placement is REPLICATED:
                    value.remake, value.remake_depth = functools.partial(self._remake, index), depth
        self._count_arithmetic(values[0].tensor, is_whole=True)
        return values

    def _remake(self, index: int, split: Split) -> tf.Tensor:
        division = self._division_of_output(index, split)
        result = self._emit(division)[index]
        recorded, shape = self._op.outputs[index], self._shapes[index]
        return emitting.describe(result, recorded, split, Source.BATCH, shape).tensor

    def _division_of_output(self, index: int, split: Split) -> _Division:
        size = self._shapes[index][split.axis]
        inner = None if size is None else split.inner(size)
        label = self._signature.outputs[index][split.axis]
        division = _Division(label, split.blocks, split.outer, inner)
        if inner is None or not self._allows(division):
            raise NoRule
        return division

    def _allows(self, division: _Division) -> bool:
        label, signature = division.label, self._signature
        if label is None or any(
            list(own).count(label) > 1 for own in (*self._labels, *signature.outputs)
        ):
            return False
        if signature.reduction is None and any(label not in own for own in signature.outputs):
            return False
        try:
            self._input_placements(division)
            for labels, shape in zip(signature.outputs, self._shapes, strict=True):
                self._placement(division, labels, shape)
                others = (n for n, own in zip(shape, labels, strict=True) if n and own != label)
                if self._builder.has_local_sizes and any(map(self._builder.is_divided, others)):
                    return False  # The step means a replica's own number of rows there.
            for index in self._entries:
                self._local_entries(division, index, lambda share: share)
        except NoRule:
            return False
        return True

    def _input_placements(self, division: _Division) -> list[Placement]:
        return [
            self._placement(division, labels, value.shape or ())
            for value, labels in zip(self._inputs, self._labels, strict=True)
        ]

    def _placement(self, division: _Division, labels: Labels, shape: Sequence[Any]) -> Placement:
        if division.label not in labels:
            return REPLICATED
        axis = list(labels).index(division.label)
        if division.label not in self._signature.resized:
            return Split(axis, division.blocks, division.outer)
        outer = self._batches(division, shape[axis])
        return Split(axis, division.blocks, outer)

    def _batches(self, division: _Division, size: Size | None) -> Size:
        if size is None or division.inner is None:
            raise NoRule
        if (count := sizes.quotient(size, division.blocks.total * division.inner)) is None:
            raise NoRule
        return count

    def _local_entries(
        self, division: _Division, index: int, times_held: Callable[[Size], Size]
    ) -> list[Size]:
        entries = list(self._entries[index])
        for place, label in enumerate(self._signature.size_inputs[index]):
            if label == division.label:
                if label in self._signature.resized:
                    self._batches(division, entries[place])
                if (share := sizes.quotient(entries[place], division.blocks.total)) is None:
                    raise NoRule
                entries[place] = times_held(share)
        return entries

    def _to_mask(self, division: _Division, placements: list[Placement]) -> Sequence[int]:
        """Returns the inputs whose padding must be made neutral."""
        signature, blocks = self._signature, division.blocks
        if not blocks.is_padded or all(division.label in own for own in signature.outputs):
            return ()
        with_rows = [i for i in signature.maskable if isinstance(placements[i], Split)]
        if not with_rows:
            blocks.refuse_padding()
            return ()
        return filler.to_mask(blocks, [(index, self._inputs[index]) for index in with_rows])

    def _emit(self, division: _Division, to_mask: Sequence[int] = ()) -> list[tf.Tensor]:
        builder, tensors, own_share = self._builder, [], division.blocks.times_held
        pairs = zip(self._inputs, self._input_placements(division), strict=True)
        for index, (value, placement) in enumerate(pairs):
            if division.label in self._signature.size_inputs.get(index, ()):
                entries = folding.as_entries(self._local_entries(division, index, own_share))
                shaped = entries.reshape(value.integer_shape)
                tensors.append(folding.sizes_tensor(builder, shaped, value.dtype))
            elif index in to_mask:
                own = moves.placed(builder, value, placement)
                tensors.append(filler.masked(builder, own, self._signature.reduction or "sum"))
            else:
                tensors.append(moves.move(builder, value, placement))
        return list(copying.copy_op(self._op, tensors, self._signature.changes).outputs)

    def _count_arithmetic(self, result: tf.Tensor, is_whole: bool) -> None:
        labelled = sizes.product(self._extents.values()) if self._signature.is_heavy else 0
        self._builder.count_arithmetic(self._inputs, result, is_whole, sizes.estimate(labelled))
