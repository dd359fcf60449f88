"""Follows the integer arithmetic on shapes, so that rules can see which numbers count rows.

This is constant folding on symbolic sizes. The entries of a small integer tensor are kept in a
NumPy array of integers and formulas, and a tensor is made only if something needs one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.graph.op_facts import MEASURES
from keras_xla_dist.core.partition import moves, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.sizes import Formula, Size
from keras_xla_dist.core.partition.values import LOCAL, REPLICATED, NoRule, Source, Value
from keras_xla_dist.core.private.tf_private import tf_private

_MOST_ENTRIES = 32


def is_small_integer(dtype: tf.DType, shape: Sequence[Size | None] | None) -> bool:
    if dtype not in (tf.int32, tf.int64) or shape is None:
        return False
    known = [size for size in shape if isinstance(size, int)]
    return len(known) == len(shape) and math.prod(known) <= _MOST_ENTRIES


def as_entries(numbers: Any) -> np.ndarray:
    return np.array(numbers.tolist() if hasattr(numbers, "tolist") else numbers, object)


def entries(builder: Builder, value: Value) -> np.ndarray:
    """Returns a small integer tensor's entries. Any that cannot be inferred become new unknowns."""
    if value.entries is not None:
        return value.entries
    if not is_small_integer(value.dtype, value.shape) or value.placement is LOCAL:
        raise NoRule
    tensor = moves.whole(builder, value)
    may_be_constant = value.source is Source.CONSTANTS or builder.fixes_rows
    known = tf_private.evaluate_constant(tensor) if may_be_constant else None
    if known is None:
        known = np.empty(value.integer_shape, object)
        for index in np.ndindex(known.shape):
            measure = functools.partial(lambda at: tensor[at] if at else tensor, index)
            known[index] = sizes.within(value.graph, functools.partial(sizes.unknown, measure))
    value.entries = as_entries(known)
    return value.entries


def listed(builder: Builder, value: Value) -> list[Size]:
    """Returns a small integer tensor's entries as a flat list."""
    return list(entries(builder, value).flat)


def integers(builder: Builder, value: Value) -> list[int]:
    """Returns a tensor's entries as plain integers, or raises `NoRule` if any is unknown."""
    return _plain(entries(builder, value)).ravel().tolist()


def tensor_of(numbers: np.ndarray, dtype: tf.DType, compute: Callable[..., Any]) -> tf.Tensor:
    """Makes a tensor from entries. `compute(size, dtype)` makes each entry that is a formula."""
    if all(isinstance(size, int) for size in numbers.flat):
        return tf.constant(numbers.astype(dtype.as_numpy_dtype), dtype)
    if not numbers.ndim:
        size = numbers.item()
        return compute(size, dtype) if isinstance(size, Formula) else tf.cast(size, dtype)
    return tf.stack([tensor_of(row[0, ...], dtype, compute) for row in numbers[:, None]])


def sizes_tensor(builder: Builder, numbers: Any, dtype: tf.DType) -> tf.Tensor:
    """Returns a tensor of sizes as the step sees them. It is cached, since most reshapes repeat."""
    known = as_entries(numbers)
    key = known.shape, tuple(known.flat), dtype, builder.has_local_sizes
    make = functools.partial(tensor_of, known, dtype, builder.size_tensor)
    return builder.once(key, tf.compat.v1.get_default_graph(), make)


def value_from(
    builder: Builder, numbers: Any, dtype: tf.DType, source: Source = Source.BATCH
) -> Value:
    """Returns a value with the given entries, whose tensor is made only if it is needed."""
    known = as_entries(numbers)
    if not _has_formula(known) and not builder.fixes_rows:
        source = Source.CONSTANTS
    make = sizes.deferred(lambda: sizes_tensor(builder, known, dtype))
    return Value(make, REPLICATED, known.shape, dtype, source, known)


def fold(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value] | None:
    """Returns the outputs of `op`, if they follow from what is known of sizes."""
    if not may_fold(op):
        return None
    if op.type not in MEASURES:
        known = [value.entries for value in inputs if value.entries is not None]
        is_wanted = op.type in ("Pack", "ConcatV2") or any(map(_has_formula, known))
        is_possible = all(
            is_small_integer(value.dtype, value.shape) and value.placement is REPLICATED
            for value in inputs
        )
        if not is_possible or not (is_wanted or len(known) == len(inputs)):
            return None
    if (results := evaluated(builder, op, inputs)) is None:
        return None
    source = min(max(value.source for value in inputs), Source.BATCH)
    pairs = zip(results, op.outputs, strict=True)
    return [value_from(builder, result, output.dtype, source) for result, output in pairs]


def may_fold(op: tf.Operation) -> bool:
    """Returns whether `op` is an integer operation that this module can evaluate."""
    is_listed = op.type in _FOLDS or op.type in MEASURES
    return is_listed and op.outputs[0].dtype in (tf.int32, tf.int64)


def evaluated(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[np.ndarray] | None:
    """Returns the entries of the outputs of an operation that `may_fold`, if they are few."""
    try:
        if op.type in MEASURES:
            results = [_MEASURE[op.type](value.dims) for value in inputs]
        else:
            results = _FOLDS[op.type](op, *(entries(builder, value) for value in inputs))
            results = results if op.type in _SEVERAL_RESULTS else [results]
    except (NoRule, IndexError, ValueError, ZeroDivisionError):
        return None  # If the operation is at fault, it says so when it runs.
    results = list(map(as_entries, results))
    return None if any(result.size > _MOST_ENTRIES for result in results) else results


def slice_spec(op: tf.Operation, begin: Any, end: Any, strides: Any) -> list[Any]:
    """Returns the index, as Python writes it, that the arguments of a strided slice encode."""
    masks = [op.get_attr(f"{name}_mask") for name in ("ellipsis", "new_axis", "shrink_axis")]
    no_begin, no_end = op.get_attr("begin_mask"), op.get_attr("end_mask")
    spec = []
    for place, (first, last, step) in enumerate(zip(begin, end, strides, strict=True)):
        bit = 1 << place
        span = slice(None if no_begin & bit else first, None if no_end & bit else last, step)
        choices = zip(masks, (..., None, first), strict=True)
        spec.append(next((choice for mask, choice in choices if mask & bit), span))
    return spec


def _has_formula(numbers: np.ndarray) -> bool:
    return any(isinstance(size, Formula) for size in numbers.flat)


def _plain(numbers: np.ndarray) -> np.ndarray:
    if _has_formula(numbers):
        raise NoRule
    return numbers.astype(np.int64)


def _each(function: Callable[[Any, Any], Size | None]) -> Callable[..., Any]:
    def checked(left: Size, right: Size) -> Size:
        if (result := function(left, right)) is None:
            raise NoRule
        return result

    return lambda op, left, right: np.frompyfunc(checked, 2, 1)(left, right)


def _are_plain(*numbers: Size) -> bool:
    return all(isinstance(number, int) for number in numbers)


def _maximum(left: Any, right: Any) -> Size | None:
    if _are_plain(left, right) or left == right:
        return left if left == right else max(left, right)
    formula, bound = (right, left) if isinstance(left, int) else (left, right)
    return formula if bound in (0, 1) and sizes.is_positive(formula) else None


def _broadcast(left: Size, right: Size) -> Size | None:
    return right if left == 1 else left if right in (1, left) else None


def _aligned(left: np.ndarray, right: np.ndarray) -> list[np.ndarray]:
    rank = max(len(left), len(right))
    return [as_entries([1] * (rank - len(shape)) + list(shape)) for shape in (left, right)]


def _broadcast_axes(op: tf.Operation, left: np.ndarray, right: np.ndarray) -> list[list[int]]:
    left, right = _aligned(left, right)
    _each(_broadcast)(op, left, right)
    # Like TensorFlow, it lists nothing for equal shapes, and else every axis of size 1.
    differ = list(left) != list(right) or op.inputs[0].shape != op.inputs[1].shape
    return [[i for i, size in enumerate(own) if size == 1 and differ] for own in (left, right)]


def _stitch(op: tf.Operation, *arguments: np.ndarray) -> list[Size]:
    half = len(arguments) // 2
    found: dict[int, Size] = {}
    for indices, data in zip(arguments[:half], arguments[half:], strict=True):
        found.update(zip(_plain(indices).flat, data.flat, strict=True))
    if sorted(found) != list(range(len(found))):
        raise NoRule
    return [found[index] for index in sorted(found)]


def _offsets(op: tf.Operation, axis: np.ndarray, *shapes: np.ndarray) -> list[np.ndarray]:
    results, index = [0 * shapes[0]], _plain(axis).item()
    for shape in shapes[:-1]:
        results.append(results[-1].copy())
        results[-1][index] += shape[index]
    return results


def _reduce(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, data, axes: function(
        data, tuple(_plain(axes).flat), keepdims=op.get_attr("keep_dims")
    )


def _gather(op: tf.Operation, data: np.ndarray, indices: np.ndarray, axis: np.ndarray) -> Any:
    if op.get_attr("batch_dims") or (_plain(indices) < 0).any():
        raise NoRule
    return np.take(data, _plain(indices), _plain(axis).item())


def _few(count: int) -> int:
    if count > _MOST_ENTRIES:
        raise NoRule
    return count


def _range(op: tf.Operation, *arguments: np.ndarray) -> list[int]:
    numbers = range(*(_plain(argument).item() for argument in arguments))
    return list(numbers[: _few(len(numbers))])


def _fill(op: tf.Operation, shape: np.ndarray, value: np.ndarray) -> np.ndarray:
    _few(int(_plain(shape).prod()))
    return np.full(_plain(shape), value, object)


def _slice(op: tf.Operation, data: np.ndarray, begin: np.ndarray, size: np.ndarray) -> Any:
    spans = zip(_plain(begin), _plain(size), strict=True)
    return data[tuple(slice(first, None if n < 0 else first + n) for first, n in spans)]


_MEASURE: dict[str, Callable[..., Any]] = {
    "Shape": list,
    "ShapeN": list,
    "Size": sizes.product,
    "Rank": len,
}
_SEVERAL_RESULTS = frozenset({"Unpack", "ConcatOffset", "BroadcastGradientArgs"})
_FOLDS: dict[str, Callable[..., Any]] = {
    "AddV2": _each(lambda a, b: a + b),
    "Sub": _each(lambda a, b: a - b),
    "Mul": _each(lambda a, b: a * b),
    "Neg": lambda op, data: data * -1,
    "FloorDiv": _each(lambda a, b: a // b if _are_plain(a, b) else sizes.quotient(a, b)),
    "FloorMod": _each(lambda a, b: a % b if _are_plain(a, b) else None),
    "Maximum": _each(_maximum),
    "Minimum": _each(lambda a, b: a if a == b else min(a, b) if _are_plain(a, b) else None),
    "Cast": lambda op, data: data,
    "Prod": _reduce(np.prod),
    "Sum": _reduce(np.sum),
    "Pack": lambda op, *parts: np.stack(parts, op.get_attr("axis")),
    "Unpack": lambda op, data: list(np.moveaxis(data, op.get_attr("axis"), 0)),
    "ConcatV2": lambda op, *parts: np.concatenate(parts[:-1], _plain(parts[-1]).item()),
    "ConcatOffset": _offsets,
    "Reshape": lambda op, data, shape: data.reshape(_plain(shape)),
    "ExpandDims": lambda op, data, axis: np.expand_dims(data, _plain(axis).item()),
    "Squeeze": lambda op, data: data.squeeze(tuple(op.get_attr("squeeze_dims")) or None),
    "Transpose": lambda op, data, order: data.transpose(_plain(order)),
    "InvertPermutation": lambda op, order: np.argsort(_plain(order)),
    "StridedSlice": lambda op, data, *at: data[tuple(slice_spec(op, *map(_plain, at)))],
    "Slice": _slice,
    "GatherV2": _gather,
    "DynamicStitch": _stitch,
    "Range": _range,
    "Fill": _fill,
    "ZerosLike": lambda op, data: data * 0,
    "OnesLike": lambda op, data: data * 0 + 1,
    "BroadcastArgs": lambda op, *shapes: _each(_broadcast)(op, *_aligned(*shapes)),
    "BroadcastGradientArgs": _broadcast_axes,
}
