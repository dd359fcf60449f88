"""Decides how each variable's gradient is summed over the replicas, and leaves a note of that.

A dense gradient takes an all-reduce. A sparse one is either all-gathered as slices or made dense,
by default whichever moves fewer bytes. That choice is called the gradient's route.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.config import Route, WrittenFor
from keras_xla_dist.core.graph import op_facts, slices
from keras_xla_dist.core.partition import gradient_sums
from keras_xla_dist.core.partition.builder import Rule
from keras_xla_dist.core.partition.emitting import with_unknown_size
from keras_xla_dist.core.partition.gradient_sums import Origin
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.record import scaling
from keras_xla_dist.core.record.recorder import Recorder
from keras_xla_dist.core.replicas import distributed_variable
from keras_xla_dist.core.variables.sharded import ShardedVariable

_RESHAPES = frozenset({"Reshape", "Identity", "Cast", "ExpandDims", "Squeeze"})


def differentiate(recorder: Recorder, compute: Callable[[], Any], target: Any, sources: Any) -> Any:
    """Stands in for `tape.gradient` and `tf.gradients`, which `compute` calls."""
    if recorder.is_differentiating or recorder.replicas.count == 1:
        with recorder.going_backward():
            return compute()
    for loss in tf.nest.flatten(target):
        scaling.check(recorder, tf.convert_to_tensor(loss))
    with recorder.under_tape(), recorder.going_backward():
        recorder.is_differentiating = True
        try:
            with recorder.going_backward():  # `_parts` asks about these before the outer one ends.
                gradients = compute()
        finally:
            recorder.is_differentiating = False
        flat, flat_sources = tf.nest.flatten(gradients), tf.nest.flatten(sources)
        if recorder.config.written_for is WrittenFor.REPLICA:
            flat = [g if g is None else noted(recorder, g, gradient_sums.keep_apart) for g in flat]
        elif not tf_private.tape_is_recording():
            pairs = zip(flat, flat_sources, strict=True)
            of_variables = [None if tf.is_symbolic_tensor(source) else g for g, source in pairs]
            totals = summed(recorder, of_variables, flat_sources, Origin.TAPE)
            flat = [old if new is None else new for old, new in zip(flat, totals, strict=True)]
    return tf.nest.pack_sequence_as(gradients, flat)


def summed(
    recorder: Recorder, gradients: Sequence[Any], sources: Sequence[Any], origin: Origin
) -> list[Any]:
    """Returns the gradients of the global batch, each by its own route. None stays None."""
    totals = list(gradients)
    dense: dict[int, tf.Tensor] = {}
    for index, (gradient, source) in enumerate(zip(gradients, sources, strict=True)):
        if gradient is None or id(gradient) in recorder.summed_gradients:
            continue
        if choose_route(recorder, gradient, source).route == "gather":
            parts = [with_unknown_size(t, 0) for part in _parts(recorder, gradient) for t in part]
            is_sliced = _is_sliced(recorder, source)
            add_up = gradient_sums.sum_distinct_slices if is_sliced else gradient_sums.sum_slices
            values, indices, *_ = recorder.note(parts, functools.partial(add_up, origin))
            totals[index] = tf.IndexedSlices(values, indices, gradient.dense_shape)
        elif getattr(source, "overwrite_with_gradient", False):
            (totals[index],) = recorder.note([gradient], gradient_sums.take_largest)
        else:
            dense[index] = _densified(recorder, gradient)
            if source is not None and source.shape.is_fully_defined():
                dense[index].set_shape(source.shape)
    rule = functools.partial(gradient_sums.sum_dense, origin)
    sums = dict(zip(dense, recorder.note([*dense.values()], rule, takes_shards=True), strict=True))
    # Shard the sums at once, so that a step that clips or scales gradients never has them whole.
    sharded = {index: total for index, total in sums.items() if is_sharded(sources[index])}
    rule = functools.partial(gradient_sums.to_shards, origin)
    sums |= zip(sharded, recorder.note([*sharded.values()], rule, takes_shards=True), strict=True)
    for index, total in sums.items():
        totals[index] = total
    if origin is Origin.TAPE:
        recorder.summed_gradients |= {id(total): total for total in totals if total is not None}
    return totals


def keep_slices(recorder: Recorder, variables: Sequence[Any]) -> None:
    """Has the sparse gradients of `variables` summed to exactly one slice for each used row."""
    for key in {id(variable.handle) for variable in variables} - recorder.sliced:
        recorder.sliced.add(key)
        route = recorder.routes.get(recorder.variable_names.get(key, ""))
        recorder.is_stale |= bool(route and route.sparse)  # A tape has summed it in another way.


def noted(recorder: Recorder, gradient: Any, rule: Rule) -> Any:
    """Returns a dense or sparse gradient with a note that applies `rule` to it."""
    if not isinstance(gradient, tf.IndexedSlices):
        return recorder.note([gradient], rule, takes_shards=True)[0]
    values, indices = recorder.note([gradient.values, gradient.indices], rule)
    return tf.IndexedSlices(values, indices, gradient.dense_shape)


def with_few_lengths(recorder: Recorder, gradient: Any) -> Any:
    """Pads slices whose number depends on the data, so that XLA compiles only a few shapes."""
    if not isinstance(gradient, tf.IndexedSlices) or not recorder.config.for_xla:
        return gradient
    varies = any(
        id(tensor) in recorder.ragged_inputs or op_facts.selects_by_value(tensor.op)
        for tensor in op_facts.ancestors(
            [gradient.indices], lambda one: not op_facts.is_static(one)
        )
    )
    return slices.pad_to_bucket(gradient) if varies else gradient


def as_dense(recorder: Recorder, gradient: tf.IndexedSlices, shape: tf.TensorShape) -> tf.Tensor:
    """Returns `gradient` as a dense tensor whose arithmetic will be done row by row."""
    values = tf.convert_to_tensor(gradient.values)
    values.set_shape([None, *shape[1:]])
    with recorder.going_backward():
        dense = tf.math.unsorted_segment_sum(values, gradient.indices, shape[0])
    dense.set_shape(shape)
    return recorder.note([dense, values, gradient.indices], gradient_sums.from_slices)[0]


def values_of(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def with_values(gradient: Any, values: tf.Tensor) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values


def choose_route(recorder: Recorder, gradient: Any, source: Any) -> Route:
    """Decides how a gradient travels, and records that for the report."""
    name = _name(recorder, source)
    count, is_sparse = recorder.replicas.count, isinstance(gradient, tf.IndexedSlices)
    shape = gradient.shape if source is None else source.shape
    elements = shape.num_elements() or 0
    # A ring all-reduce passes each element twice. A gather passes each slice once.
    dense_bytes, gather_bytes, route = 2 * elements * gradient.dtype.size, None, "dense"
    if is_sparse:
        row_bytes = (gradient.values.shape[1:].num_elements() or 1) * gradient.dtype.size + 8
        gather_bytes = _estimate_count(recorder, gradient.indices) * row_bytes
        route = recorder.config.routes.get(name, recorder.options.sparse)
        if _is_sliced(recorder, source):
            route = "gather"
        elif route == "auto":
            route = "gather" if gather_bytes < dense_bytes or not elements else "dense"
        gather_bytes = gather_bytes * (count - 1) // count
    decision = Route(name, is_sparse, route, dense_bytes * (count - 1) // count, gather_bytes)
    recorder.routes[name] = decision
    return decision


def _is_sliced(recorder: Recorder, source: Any) -> bool:
    is_variable = source is not None and not tf.is_symbolic_tensor(source)
    return is_variable and id(source.handle) in recorder.sliced


def is_sharded(source: Any) -> bool:
    handle = getattr(source, "handle", None)
    return isinstance(distributed_variable(handle), ShardedVariable)


def _name(recorder: Recorder, source: Any) -> str:
    if source is None or tf.is_symbolic_tensor(source):
        return f"tensor {len(recorder.routes)}"
    # Names need not be unique, and routes are remembered by name.
    key = id(source.handle)
    if key not in recorder.variable_names:
        name = getattr(source, "path", None) or source.name
        taken = name in recorder.routes
        recorder.variable_names[key] = f"{name} ({len(recorder.routes)})" if taken else name
    return recorder.variable_names[key]


def _parts(recorder: Recorder, gradient: tf.IndexedSlices) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Takes apart the slices that a tape has joined from several uses of a table."""
    values, indices = (tf.convert_to_tensor(t) for t in (gradient.values, gradient.indices))
    is_joined = len(values.op.inputs) == len(indices.op.inputs) and all(
        op.type == "ConcatV2"
        and op in recorder.backward_ops
        and tf.get_static_value(op.inputs[-1]) == 0
        for op in (values.op, indices.op)
    )
    if not is_joined:
        return [(values, indices)]
    pairs = zip(values.op.inputs[:-1], indices.op.inputs[:-1], strict=True)
    return [part for pair in pairs for part in _parts(recorder, tf.IndexedSlices(*pair))]


def _densified(recorder: Recorder, gradient: Any) -> tf.Tensor:
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.convert_to_tensor(gradient)
    parts = (tf.IndexedSlices(*part, gradient.dense_shape) for part in _parts(recorder, gradient))
    return functools.reduce(tf.add, map(tf.convert_to_tensor, parts))


def _estimate_count(recorder: Recorder, indices: tf.Tensor) -> int:
    """Guesses how many slices all replicas make. The first unknown size is taken for the rows."""
    indices = tf.convert_to_tensor(indices)
    if indices.shape.is_fully_defined():
        return indices.shape.num_elements() * (
            1 if recorder.knows_rows else recorder.replicas.count
        )
    op = indices.op
    if op.type == "ConcatV2":
        return sum(_estimate_count(recorder, part) for part in op.inputs[:-1])
    sizes, config = list(indices.shape or ()), recorder.config
    guess = math.prod(config.typical_length if size is None else size for size in sizes)
    if not recorder.knows_rows:
        guess = guess * config.typical_rows // (config.typical_length if sizes else 1)
    earlier = _estimate_count(recorder, op.inputs[0]) if op.type in _RESHAPES else 0
    return max(guess, earlier)
