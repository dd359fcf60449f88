"""Holds the rules for concatenating, slicing and padding.

Along the axis of the rows, these operations stay split only if they add or remove whole batches.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_xla_dist.core.partition import folding, signatures, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.rules import pointers
from keras_xla_dist.core.partition.rules.table import (
    axes,
    axis_of,
    describes,
    rule,
    signature,
    without,
)
from keras_xla_dist.core.partition.signatures import Signature
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import Value


@signature("ConcatV2")
def _concatenate(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    *parts, _ = inputs
    rank = parts[0].rank
    labels, axis = axes(rank), axis_of(builder, inputs[-1], rank)
    shape: list[Size | None] = [None] * rank
    shape[axis] = sum(part.dims[axis] for part in parts)
    return Signature(
        [labels] * len(parts),
        [labels],
        shapes=[shape],
        resized=[labels[axis]],
        addends=range(len(parts)) if parts[0].dtype.is_floating else (),
    )


@signature("Split")
def _split(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    data, count = inputs[1], len(op.outputs)
    labels, axis = axes(data.rank), axis_of(builder, inputs[0], data.rank)
    shape: list[Size | None] = list(data.dims)
    shape[axis] = sizes.quotient(data.dims[axis], count)
    labels = without(labels, [axis]) if shape[axis] is None else labels
    return Signature([(), labels], [labels] * count, shapes=[shape] * count, resized=[labels[axis]])


@signature("SplitV")
def _split_by_sizes(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    data, lengths = inputs[0], folding.listed(builder, inputs[1])
    labels, axis = axes(data.rank), axis_of(builder, inputs[2], data.rank)
    rest = data.dims[axis] - sum(length for length in lengths if length != -1)
    return Signature(
        [labels],
        [labels] * len(lengths),
        size_inputs={1: [None if length == -1 else labels[axis] for length in lengths]},
        shapes=[
            [*data.dims[:axis], rest if n == -1 else n, *data.dims[axis + 1 :]] for n in lengths
        ],
        resized=[labels[axis]],
    )


@signature("Slice")
def _slice(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    dims, labels = inputs[0].dims, axes(inputs[0].rank)
    begins, lengths = (folding.listed(builder, value) for value in inputs[1:])
    shape = [d - b if n == -1 else n for d, b, n in zip(dims, begins, lengths, strict=True)]
    to_end = [axis for axis, length in enumerate(lengths) if length == -1]
    return Signature(
        [labels],
        [labels],
        size_inputs={1: labels, 2: without(labels, to_end)},
        shapes=[shape],
        resized=[label for label, old, new in zip(labels, dims, shape, strict=True) if old != new],
        addends=[0],
    )


@signature("XlaDynamicUpdateSlice")
def _update_slice(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    """Describes `XlaDynamicUpdateSlice`, which is the gradient of `Slice`."""
    whole, part, _ = inputs
    labels = axes(whole.rank)
    pairs = zip(labels, whole.dims, part.dims, strict=True)
    resized = [label for label, old, new in pairs if old != new]
    return Signature([labels] * 2, [labels], None, {2: labels}, [whole.dims], resized)


@signature("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    dims, margins = inputs[0].dims, folding.entries(builder, inputs[1])
    sign = -1 if op.type == "MirrorPadGrad" else 1
    shape = [size + sign * (low + high) for size, (low, high) in zip(dims, margins, strict=True)]
    padded = [axis for axis, size in enumerate(dims) if size != shape[axis]]
    labels = without(axes(len(dims)), padded if "Mirror" in op.type else [])
    return Signature(
        [labels],
        [labels],
        size_inputs={1: [label for label in labels for _ in range(2)]},
        shapes=[shape],
        resized=[labels[axis] for axis in padded],
        addends=[0] if op.type == "Pad" else [],
    )


class _Slicing(NamedTuple):
    """Says what a strided slice does to the axes."""

    labels: list[Hashable]  # Of the whole tensor.
    part_labels: list[Hashable]
    part_shape: list[Size | None]
    begin_labels: list[Hashable]
    end_labels: list[Hashable]
    resized: list[Hashable]


@describes("StridedSlice")
def _part(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    cut = _slicing(builder, op, inputs[0].dims, inputs[1:4])
    return Signature(
        [cut.labels],
        [cut.part_labels],
        size_inputs={1: cut.begin_labels, 2: cut.end_labels},
        shapes=[cut.part_shape],
        resized=cut.resized,
        addends=[0],
    )


@rule("StridedSlice")
def _strided_slice(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    described = _part(builder, op, inputs)
    values = signatures.apply(builder, op, inputs, described)
    if inputs[0].pointer and not inputs[0].pointer.is_column and not described.resized:
        values[0].pointer = pointers.relabelled(inputs[0], *described.inputs, *described.outputs)
    return values


@signature("StridedSliceGrad")
def _strided_slice_gradient(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    dims = folding.listed(builder, inputs[0])
    cut = _slicing(builder, op, dims, inputs[1:4])
    return Signature(
        [(), (), (), (), cut.part_labels],
        [cut.labels],
        size_inputs={0: cut.labels, 1: cut.begin_labels, 2: cut.end_labels},
        shapes=[dims],
        resized=cut.resized,
        addends=[4],
    )


def _slicing(
    builder: Builder, op: tf.Operation, dims: Sequence[Size], bounds: list[Value]
) -> _Slicing:
    spec = folding.slice_spec(op, *(folding.listed(builder, value) for value in bounds))
    skipped = len(dims) - sum(item is not None and item is not ... for item in spec)
    cut = _Slicing([], [], [], [None] * len(spec), [None] * len(spec), [])

    def keep(label: Hashable, size: Size | None) -> None:
        cut.labels.append(label)
        cut.part_labels.append(label)
        cut.part_shape.append(size)

    for place, item in enumerate(spec if any(item is ... for item in spec) else [*spec, ...]):
        axis = len(cut.labels)
        if item is ...:
            for later in range(axis, axis + skipped):
                keep(later, dims[later])
        elif item is None:
            cut.part_labels.append(None)
            cut.part_shape.append(1)
        elif not isinstance(item, slice):
            cut.labels.append(None)
        elif item.step != 1 or (length := _length(item, dims[axis])) is None:
            keep(None, None)
        else:
            keep(axis, length)
            cut.begin_labels[place] = None if item.start is None else axis
            cut.end_labels[place] = None if item.stop is None else axis
            if length != dims[axis]:
                cut.resized.append(axis)
    return cut


def _length(span: slice, size: Size) -> Size | None:
    """Returns how many items `span` takes, if it is sure to lie within the axis."""

    def from_start(bound: Any, default: Size) -> Size:
        if bound is None:
            return default
        return bound + size if sizes.is_positive(-bound) else bound

    begin, end = from_start(span.start, 0), from_start(span.stop, size)
    if span.start in (None, 0) and span.stop is None:
        return size
    return (
        end - begin if all(map(sizes.is_never_negative, (begin, end - begin, size - end))) else None
    )
