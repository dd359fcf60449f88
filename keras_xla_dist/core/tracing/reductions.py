"""Turns reductions over a replica's rows into reductions over the global batch.

The step is traced with an unknown number of rows. An operation that takes a tensor with rows
and returns one of known shape has therefore reduced over the batch.
"""

from collections.abc import Callable, Iterator

import tensorflow as tf

from keras_xla_dist.core import op_facts
from keras_xla_dist.core.tracing import exchange, extremes
from keras_xla_dist.core.tracing.lineage import Kind
from keras_xla_dist.core.tracing.session import Meaning, Session

_LABEL = "batch reductions"
_SIZES = "batch sizes"
_ADDITIVE = frozenset(
    """
    Sum L2Loss MatMul BatchMatMulV2 BatchMatMulV3 Einsum UnsortedSegmentSum ScatterNd Bincount
    DenseBincount SparseToDense
    """.split()
)
_COMBINED_BY = {
    "Max": tf.reduce_max,
    "Min": tf.reduce_min,
    "Prod": tf.reduce_prod,
    "Any": tf.reduce_any,
    "All": tf.reduce_all,
    "EuclideanNorm": tf.math.reduce_euclidean_norm,
    "UnsortedSegmentMax": tf.reduce_max,
    "UnsortedSegmentMin": tf.reduce_min,
}
_REDUCTIONS = _ADDITIVE | {*_COMBINED_BY, "Mean"}
_SELECTIONS = frozenset({"StridedSlice", "Slice", "GatherV2", "GatherNd", "TopKV2"})


def replacement(session: Session, op: tf.Operation) -> Callable[[], tf.Tensor] | None:
    """Returns what computes the global result of a new operation, if that is not its own."""
    if session.is_paused or not op.outputs or not op_facts.is_real(op.outputs[0].dtype):
        return None
    output = op.outputs[0]
    if op.type in _SELECTIONS and _drops_batch(session, op) and not session.is_in_scaled_loss:
        session.warn(
            f"'{op.name}' takes a fixed number of values from the batch. Each replica takes them "
            "from its own rows, so the result differs from one device's. Gather the rows first, "
            "with `tf.distribute.get_replica_context().all_gather`."
        )
    if (op.type != "Cast" and op.type not in _REDUCTIONS) or not session.in_lockstep():
        return None
    if session.is_in_scaled_loss:
        if output.shape.rank == 0 and _reduces_batch(session, op):
            session.loss_shares.add(id(output))
    elif _reduces_batch(session, op):
        return lambda: _global_result(session, op)
    elif op.type == "Cast" and _is_local_count(session, op.inputs[0]):
        return lambda: _cast_global_count(session, op)
    return None


def global_count(session: Session, tensor: tf.Tensor) -> tf.Tensor:
    """Returns what one device would compute for an integer made from sizes and counts.

    Integers stay local while they shape tensors. They are made global only on their way into
    floating-point arithmetic, a variable or a log.
    """
    done: dict[int, tf.Tensor] = {}

    def rebuilt(value: tf.Tensor) -> tf.Tensor:
        if not _is_local_count(session, value):
            return value
        if id(value) not in done:
            done[id(value)] = rebuild(session.lineage.source(value))
        return done[id(value)]

    def rebuild(value: tf.Tensor) -> tf.Tensor:
        op = value.op
        if op.type in ("Shape", "ShapeN", "Size"):
            measured = op.inputs[value.value_index]
            if measured.shape.rank is None or not session.lineage.has_rows(measured):
                return value
            shape = _global_shape(session, measured)
            return tf.cast(tf.reduce_prod(shape) if op.type == "Size" else shape, value.dtype)
        if _reduces_batch(session, op):
            return _global_result(session, op)
        if id(value) in session.sparse_shapes:
            return _combined_shape(session, value, [True] + [False] * (value.shape[0] - 1))
        if _counts_ragged_rows(session, op):
            return exchange.all_sum(session, [value], _SIZES)[0]
        inputs = [rebuilt(tensor) for tensor in op.inputs]
        unchanged = all(new is old for new, old in zip(inputs, op.inputs, strict=True))
        if unchanged or op.op_def.is_stateful or op.type in op_facts.CONTROL_FLOW:
            return value
        return copy_op(op, inputs)[value.value_index]

    with session.paused():
        return rebuilt(tensor)


def settle(
    session: Session, tensor: tf.Tensor, label: str, before: tf.Tensor | None = None
) -> tf.Tensor:
    """Returns one value, the same on all replicas, for a log or a metric's new state."""
    tensor = global_count(session, tensor)
    if not session.lineage.varies(tensor):
        return tensor
    if not _is_loss_share(session, tensor):
        return exchange.agree(session, tensor, label)
    if before is None:
        return exchange.all_sum(session, [tensor], label)[0]
    return before + exchange.all_sum(session, [tensor - before], label)[0]


def copy_op(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Repeats `op` on other inputs, in the current graph."""
    graph = tf.compat.v1.get_default_graph()
    dtypes = [output.dtype for output in op.outputs]
    attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    return graph.create_op(op.type, inputs, dtypes, attrs=attrs).outputs


def scalar_ancestors(
    session: Session, tensor: tf.Tensor, stop: Callable[[tf.Operation], bool] = lambda op: False
) -> Iterator[tf.Tensor]:
    """Yields `tensor` and what it is made from, back to the reductions over the batch."""
    pending, seen = [tensor], {id(tensor)}
    while pending:
        value = pending.pop()
        yield value
        if stop(value.op):
            continue
        for source in value.op.inputs:
            from_batch = session.lineage.kind(source) >= Kind.GLOBAL
            if from_batch and op_facts.is_static(source) and id(source) not in seen:
                seen.add(id(source))
                pending.append(source)


def scales_by(op: tf.Operation, factor: float) -> bool:
    """Whether `op` multiplies by the constant `factor`, or divides by its inverse."""
    if op.type == "Mul":
        operands, expected = op.inputs, factor
    elif op.type in ("RealDiv", "DivNoNan"):
        operands, expected = op.inputs[1:], 1 / factor
    else:
        return False
    values = (tf.get_static_value(operand) for operand in operands if operand.shape.rank == 0)
    return any(value is not None and abs(float(value) / expected - 1) < 1e-3 for value in values)


def _is_loss_share(session: Session, tensor: tf.Tensor) -> bool:
    if session.setting.meaning is not Meaning.SCALED_LOSS:
        return False
    sources = scalar_ancestors(session, tensor, lambda op: scales_by(op, session.replicas.count))
    return any(id(source) in session.loss_shares for source in sources)


def _reduces_batch(session: Session, op: tf.Operation) -> bool:
    return op.type in _REDUCTIONS and _drops_batch(session, op)


def _drops_batch(session: Session, op: tf.Operation) -> bool:
    return (
        op_facts.is_static(op.outputs[0])
        and session.lineage.kind(op.outputs[0]) == Kind.VARYING
        and any(map(session.lineage.has_rows, op.inputs))
    )


def _is_local_count(session: Session, tensor: tf.Tensor) -> bool:
    return (
        (tensor.dtype.is_integer or tensor.dtype.is_bool)
        and session.lineage.kind(tensor) == Kind.VARYING
        and op_facts.is_static(tensor)
    )


def _cast_global_count(session: Session, op: tf.Operation) -> tf.Tensor:
    with session.paused():
        return tf.cast(global_count(session, op.inputs[0]), op.outputs[0].dtype)


def _global_result(session: Session, op: tf.Operation) -> tf.Tensor:
    local = op.outputs[0]
    with session.paused():
        if op.type in _ADDITIVE:
            return exchange.all_sum(session, [local], _LABEL)[0]
        if extremes.is_extreme(op):
            local = extremes.repeat(op)
        if op.type in _COMBINED_BY:
            return _COMBINED_BY[op.type](exchange.stack_replicas(session, local, _LABEL), axis=0)
        # A mean of means would be wrong for uneven shards, and NaN for an empty selection.
        values, axes = op.inputs
        dtype = tf.float32 if local.dtype in (tf.float16, tf.bfloat16) else local.dtype
        total = tf.reduce_sum(tf.cast(values, dtype), axes, keepdims=op.get_attr("keep_dims"))
        if values.shape.rank is None:
            (size,) = exchange.all_sum(session, [tf.size(values, tf.int64)], _LABEL)
        else:
            size = tf.reduce_prod(_global_shape(session, values))
        count = tf.cast(size // max(local.shape.num_elements(), 1), dtype)
        (total,) = exchange.all_sum(session, [total], _LABEL)
        return tf.cast(total / count if dtype.is_floating else total // count, local.dtype)


def _global_shape(session: Session, tensor: tf.Tensor) -> tf.Tensor:
    """Returns the shape that `tensor` has on one device. Its first unknown axis is the batch."""
    shape = tf.shape(tensor, tf.int64)
    batch_axis = tensor.shape.as_list().index(None)
    is_batch_axis = [axis == batch_axis for axis in range(tensor.shape.rank)]
    if session.lineage.origin(tensor).uneven:
        return _combined_shape(session, shape, is_batch_axis)
    rows = tf.cast(tf.maximum(session.layout.rows, 1), tf.int64)
    scaled = shape * tf.cast(session.layout.total_rows, tf.int64) // rows
    return session.lineage.declare(tf.where(is_batch_axis, scaled, shape), Kind.GLOBAL)


def _combined_shape(session: Session, shape: tf.Tensor, is_batch_axis: list[bool]) -> tf.Tensor:
    shapes = exchange.stack_replicas(session, shape, _SIZES)
    return tf.where(is_batch_axis, tf.reduce_sum(shapes, 0), tf.reduce_max(shapes, 0))


def _counts_ragged_rows(session: Session, op: tf.Operation) -> bool:
    """Whether `op` is `len(row_splits) - 1`, where every replica has its own extra split."""
    if op.type != "Sub" or op.inputs[0].op.type != "StridedSlice":
        return False
    shape = op.inputs[0].op.inputs[0].op
    if shape.type != "Shape" or shape.inputs[0].shape.rank != 1:
        return False
    splits, one = shape.inputs[0], tf.get_static_value(op.inputs[1])
    return splits.dtype.is_integer and session.lineage.origin(splits).uneven and one == 1
