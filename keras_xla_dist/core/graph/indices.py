"""Says which operations take indices, and what the valid range of those indices is.

XLA silently clamps an index that TensorFlow would reject, so a step tests its indices itself.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

LABELS = "SparseSoftmaxCrossEntropyWithLogits"
GATHERS = frozenset({"GatherV2", "ResourceGather", "GatherNd", "ResourceGatherNd"})
LIST_ITEMS = frozenset({"TensorListGetItem", "TensorListSetItem"})
_UPDATES = "Add Sub Mul Div Min Max Update".split()
_ROW_SCATTERS = frozenset(f"ResourceScatter{name}" for name in _UPDATES)
_SEGMENTS = frozenset(f"UnsortedSegment{name}" for name in ("Sum", "Prod", "Min", "Max"))
# Their indices' last axis has an entry for each of the table's first axes.
_BY_POINT = frozenset(
    {"GatherNd", "ResourceGatherNd", "ScatterNd"}
    | {kind + name for kind in ("TensorScatter", "ResourceScatterNd") for name in _UPDATES}
)
_INDEXED = GATHERS | LIST_ITEMS | _ROW_SCATTERS | _SEGMENTS | _BY_POINT | {LABELS, "StridedSlice"}


class Range(NamedTuple):
    """A range gives the valid indices: from `lowest` up to, but not including, `limit`."""

    column: int | None  # The entry of the indices' last axis that it limits, or None for all.
    limit: Any
    lowest: Any = 0  # None if the operation ignores negative indices.


def place_of_indices(op: tf.Operation) -> int | None:
    """Returns which input holds indices, if `op` has any that could be out of range."""
    if op.type not in _INDEXED or (op.type == "StridedSlice" and not _picked_axes(op)):
        return None
    place = 0 if op.type == "ScatterNd" else 1
    has_no_depth = op.type in _BY_POINT and not (op.inputs[place].shape[-1:] or [None])[0]
    return None if has_no_depth else place


def ranges_of(
    op: tf.Operation, size: Callable[[Any], Any], argument: Callable[[int], tf.Tensor]
) -> list[Range]:
    """Returns the valid ranges for the indices of `op`.

    `size(axis)` gives the size of an axis of the first input, and `argument(i)` gives input `i`.
    """
    if op.type == "GatherV2":
        axis = tf.get_static_value(op.inputs[2])
        return [Range(None, size(argument(2) if axis is None else int(axis)))]
    if op.type == "ResourceGather":
        return [Range(None, size(op.get_attr("batch_dims")))]
    if op.type == "ScatterNd":
        return [Range(axis, argument(2)[axis]) for axis in range(op.inputs[0].shape[-1])]
    if op.type in _BY_POINT:
        return [Range(axis, size(axis)) for axis in range(op.inputs[1].shape[-1])]
    if op.type in _SEGMENTS:
        return [Range(None, argument(2), None)]
    if op.type == "StridedSlice":
        return [Range(place, size(axis), -size(axis)) for place, axis in _picked_axes(op)]
    return [Range(None, size(-1 if op.type == LABELS else 0))]


def size_of(table: tf.Tensor, axis: Any) -> Any:
    """Returns the size of an axis of a tensor or a variable, or the length of a list."""
    if table.dtype == tf.variant:
        return tf.raw_ops.TensorListLength(input_handle=table)
    if table.dtype == tf.resource:
        return tf.raw_ops.VariableShape(input=table)[axis]
    known = table.shape[axis] if table.shape.rank and isinstance(axis, int) else None
    return tf.shape(table)[axis] if known is None else known


def column_of(indices: tf.Tensor, within: Range) -> tf.Tensor:
    """Returns the indices to which `within` applies, as int32 or int64."""
    wide = indices if indices.dtype == tf.int32 else tf.cast(indices, tf.int64)
    return wide if within.column is None else tf.gather(wide, within.column, axis=-1)


def outside(indices: tf.Tensor, within: Range) -> tf.Tensor:
    """Returns a flag for each index that is out of range. `indices` comes from `column_of`."""
    is_high = indices >= tf.cast(within.limit, indices.dtype)
    if within.lowest is None:
        return is_high
    return is_high | (indices < tf.cast(within.lowest, indices.dtype))


def clamped(indices: tf.Tensor, ranges: Sequence[Range]) -> tf.Tensor:
    """Clamps indices, so that no kernel raises on one replica while the other replicas wait."""
    wide = column_of(indices, Range(None, None))
    limits = [tf.cast(within.limit, wide.dtype) for within in ranges]
    wide = tf.minimum(wide, (limits[0] if ranges[0].column is None else tf.stack(limits)) - 1)
    result = tf.cast(wide if ranges[0].lowest is None else tf.maximum(wide, 0), indices.dtype)
    result.set_shape(indices.shape)
    return result


def counts_from_the_end(op: tf.Operation) -> bool:
    """Returns whether Keras has added the table's length to the negative indices of `op`."""
    return op.type in GATHERS and is_shift_of_negatives(op.inputs[1].op)


def is_shift_of_negatives(op: tf.Operation) -> bool:
    """Returns whether `op` passes on its last input, except where that is negative."""
    if op.type != "SelectV2":
        return False
    test = op.inputs[0].op
    is_on_sign = test.type == "Less" and tf.get_static_value(test.inputs[1]) == 0
    return bool(is_on_sign and test.inputs[0] is op.inputs[2])


def _picked_axes(op: tf.Operation) -> list[tuple[int, int]]:
    """Returns the place and the axis of each `x[i]` whose `i` is no constant."""
    picks = op.get_attr("shrink_axis_mask")
    if not picks or tf.get_static_value(begin := op.inputs[1]) is not None:
        return []
    count, dots, new = begin.shape[0], op.get_attr("ellipsis_mask"), op.get_attr("new_axis_mask")
    places = [place for place in range(count or 0) if not new >> place & 1]
    entries = begin.op.inputs if begin.op.type == "Pack" else [begin] * (count or 0)
    return [
        # After an ellipsis, axes count from the end.
        (place, axis - len(places) if dots and dots < 1 << place else axis)
        for axis, place in enumerate(places)
        if picks >> place & 1 and tf.get_static_value(entries[place]) is None
    ]
