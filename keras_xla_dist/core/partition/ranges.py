"""Tests the indices of a step on the device, since XLA would silently clamp them.

An index that is out of range becomes a fault, which `graph.faults` turns into an error.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.diagnostics import findings
from keras_xla_dist.core.graph import faults, indices, marks
from keras_xla_dist.core.graph.indices import Range
from keras_xla_dist.core.partition import exchange, filler, moves, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import (
    LOCAL,
    REPLICATED,
    Partial,
    Source,
    Split,
    Value,
    value_of,
)
from keras_xla_dist.core.replicas import held_by


def tested(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Adds a test of the indices of `op`, and returns its inputs with the indices clamped."""
    place = indices.place_of_indices(op)
    if place is None or _is_safe(builder, op, inputs[place]):
        return inputs
    given = inputs[place]
    ranges = indices.ranges_of(
        op, functools.partial(_size, builder, inputs[0]), lambda i: _argument(builder, inputs[i])
    )
    known = tf.get_static_value(op.inputs[place]) if given.entries is None else given.entries
    if _are_within(known, ranges):
        return inputs
    has_columns = ranges[0].column is not None
    if isinstance(given.placement, Partial) or (
        has_columns and given.split and given.split.axis == given.rank - 1
    ):
        given = moves.placed(builder, given, REPLICATED)
    # A gradient scatters to where its gather has read.
    if not builder.at.is_backward or op.type in indices.GATHERS:
        _test(builder, op, given, ranges)
    if op.type == "StridedSlice":
        return inputs
    safe = dataclasses.replace(
        given,
        make=sizes.deferred(lambda: indices.clamped(given.tensor, ranges)),
        entries=None,
        pointer=given.pointer and dataclasses.replace(given.pointer, unclamped=given),
        forms={},
        graph=tf.compat.v1.get_default_graph(),
    )
    if given.remake:
        safe.remake = lambda split: indices.clamped(moves.move(builder, given, split), ranges)
    return [safe if index == place else value for index, value in enumerate(inputs)]


@contextlib.contextmanager
def apart(builder: Builder) -> Iterator[None]:
    """Collects a body's faults apart from the outer graph's, in `builder.guard.own`.

    The body must return that fault itself.
    """
    outer, builder.guard.own = builder.guard.own, None
    try:
        yield
    finally:
        builder.guard.own = outer


def verdict(builder: Builder) -> tuple[list[faults.Check], list[tf.Tensor], list[tf.Tensor]]:
    """Ends the pass. Returns the checks, the input for an earlier fault, and the first fault."""
    guard, own = builder.guard, builder.guard.own
    if own is None and guard.common is None:
        return [], [], []
    if own is not None:
        own = marks.passed_through([own, builder.layout.replica_id], faults.OwnFault())[0]
    earlier = tf.compat.v1.placeholder(faults.SPEC.dtype, faults.SPEC.shape)
    fault = faults.first(earlier, faults.first(own, guard.common))
    return guard.checks, [earlier], marks.passed_through([fault], faults.Verdict(guard.checks))


def _is_safe(builder: Builder, op: tf.Operation, given: Value) -> bool:
    if op.type in indices.LIST_ITEMS:  # Loops count their way through lists.
        return builder.at.is_backward or given.source < Source.BATCH
    # TensorFlow's own arithmetic on shapes.
    return builder.at.is_backward and op.type in indices.GATHERS and op.outputs[0].dtype.is_integer


def _size(builder: Builder, table: Value, axis: Any) -> Any:
    if table.variable:
        shape = tf.TensorShape(held_by(table.variable.handle).shape)
        if shape.rank and shape[axis] is not None:
            return shape[axis]
    if table.dtype in (tf.variant, tf.resource):
        return indices.size_of(table.tensor, axis)
    if builder.at.is_verbatim or table.shape is None or not isinstance(axis, int):
        return indices.size_of(_argument(builder, table), axis)
    size = table.dims[axis]
    return size if isinstance(size, int) else builder.size_tensor(size)


def _argument(builder: Builder, value: Value) -> tf.Tensor:
    return moves.move(builder, value, LOCAL if builder.at.is_verbatim else REPLICATED)


def _are_within(constant: Any, ranges: list[Range]) -> bool:
    if constant is None or len(ranges) > 1 or not isinstance(limit := ranges[0].limit, int):
        return False
    numbers = np.ravel(constant).tolist()
    return all(isinstance(number, int) and 0 <= number < limit for number in numbers)


def _test(builder: Builder, op: tf.Operation, given: Value, ranges: list[Range]) -> None:
    guard = builder.guard
    place = findings.place_of([op, *builder.at.around], builder.recording.layer_scopes)
    guard.checks.append(faults.Check.of_indices(op, place))
    split = given.split
    if given.placement is REPLICATED and given.remake and (split := builder.split_of(given.shape)):
        tensor = moves.move(
            builder, given, split
        )  # The whole would be compiled for each batch size.
    else:
        tensor = given.tensor
    for within in ranges:
        that_count = functools.partial(_in_real_rows, builder, given, split, within)
        fault = faults.found(len(guard.checks), tensor, within, that_count)
        is_own = (
            split or given.placement is LOCAL or builder.at.is_verbatim or builder.has_local_sizes
        )
        if (
            is_own
            or builder.lengths_differ
            or tf.compat.v1.get_default_graph() is not builder.graph
        ):
            guard.own = faults.first(guard.own, fault)
        else:
            guard.common = faults.first(guard.common, fault)


def _in_real_rows(
    builder: Builder, given: Value, split: Split | None, within: Range, flags: tf.Tensor
) -> tf.Tensor:
    if split is None:
        return (
            exchange.only_if(builder.rows.refuse_padding(), flags)
            if given.placement is LOCAL
            else flags
        )
    shape = given.dims if within.column is None else given.dims[:-1]
    value = value_of(flags, split, given.source, shape)
    return filler.without_idle(split.blocks, filler.masked(builder, value, "any"), "any")
