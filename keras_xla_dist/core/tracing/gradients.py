"""Makes the gradients that a step asks for those of the global batch."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core import op_facts
from keras_xla_dist.core.tracing import exchange, reductions, slices
from keras_xla_dist.core.tracing.lineage import Kind
from keras_xla_dist.core.tracing.session import Meaning, Route, Session

_LABEL = "gradients"
_FLOAT16_HEADROOM = 2.0**15


def differentiate(
    session: Session, compute: Callable[[Any], Any], target: Any, sources: Any, seeds: Any
) -> Any:
    """Stands in for `tape.gradient` and `tf.gradients`.

    Each replica differentiates its share of the target, so the shares' gradients add up to
    the one-device gradient. `compute` takes the seeds and returns this replica's gradients.
    """
    if session.is_paused or session.replicas.count == 1:
        return compute(seeds)
    lineage = session.lineage
    if session.setting.meaning is Meaning.REPLICA:
        return tf.nest.map_structure(lambda part: _as_share(session, part), compute(seeds))

    targets = [tf.convert_to_tensor(value) for value in tf.nest.flatten(target)]
    if any(lineage.kind(value) == Kind.ELEMENT for value in targets):
        with session.paused():  # The gradient of one row, inside a loop over rows.
            return compute(seeds)
    for value in targets:
        _check_scaling(session, value)
    given = [None] * len(targets) if seeds is None else tf.nest.flatten(seeds)
    with session.paused():
        gradients = compute([_seed(session, *pair) for pair in zip(targets, given, strict=True)])

    flat, flat_sources = tf.nest.flatten(gradients), tf.nest.flatten(sources)
    shared = [
        index
        for index, source in enumerate(flat_sources)
        if not (tf.is_symbolic_tensor(source) and lineage.varies(source))
    ]
    totals = sum_gradients(session, [flat[i] for i in shared], [flat_sources[i] for i in shared])
    for index, total in zip(shared, totals, strict=True):
        session.local_gradients[id(total)] = total, flat[index]
        flat[index] = total
    return tf.nest.pack_sequence_as(gradients, flat)


def sum_gradients(session: Session, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
    """Adds gradients over the replicas, each by its own route. None stays None."""
    totals = list(gradients)
    dense: dict[int, tf.Tensor] = {}
    with session.paused():
        for index, (gradient, source) in enumerate(zip(gradients, sources, strict=True)):
            if gradient is None:
                continue
            if choose_route(session, gradient, source).route == "gather":
                totals[index] = slices.gather_slices(session, gradient)
            elif getattr(source, "overwrite_with_gradient", False):
                # Float8 training passes the largest magnitude seen in place of a gradient.
                totals[index] = tf.reduce_max(exchange.stack_replicas(session, gradient, _LABEL), 0)
            else:
                dense[index] = tf.convert_to_tensor(gradient)
                if source is not None and source.shape.is_fully_defined():
                    dense[index].set_shape(source.shape)
        for index, total in zip(dense, _sum_dense(session, list(dense.values())), strict=True):
            totals[index] = total
    return totals


def choose_route(session: Session, gradient: Any, source: Any) -> Route:
    """Decides how a gradient travels, and records that for the report."""
    name = _name(session, source)
    count, is_sparse = session.replicas.count, isinstance(gradient, tf.IndexedSlices)
    shape = gradient.shape if source is None else source.shape
    elements = shape.num_elements() or 0
    # A ring all-reduce passes each element twice. A gather passes each slice once.
    dense_bytes, gather_bytes, route = 2 * elements * gradient.dtype.size, None, "dense"
    if is_sparse:
        row_bytes = (gradient.values.shape[1:].num_elements() or 1) * gradient.dtype.size + 8
        gather_bytes = slices.estimate_count(session, gradient.indices) * row_bytes
        route = session.setting.routes.get(name, session.options.sparse)
        if route == "auto":
            route = "gather" if gather_bytes < dense_bytes or not elements else "dense"
        gather_bytes = gather_bytes * (count - 1) // count
    decision = Route(name, is_sparse, route, dense_bytes * (count - 1) // count, gather_bytes)
    session.routes[name] = decision
    return decision


def is_summed(session: Session, gradient: Any) -> bool:
    """Whether an optimizer can apply `gradient` as it is."""
    values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
    kind = session.lineage.kind(tf.convert_to_tensor(values))
    return kind == Kind.GLOBAL or (kind < Kind.GLOBAL and session.is_like_one_device)


def _name(session: Session, source: Any) -> str:
    if source is None or tf.is_symbolic_tensor(source):
        return f"tensor {len(session.routes)}"
    # Names need not be unique, and routes are remembered by name.
    key = id(source.handle)
    if key not in session.variable_names:
        name = getattr(source, "path", None) or source.name
        taken = name in session.routes
        session.variable_names[key] = f"{name} ({len(session.routes)})" if taken else name
    return session.variable_names[key]


def _as_share(session: Session, gradient: Any) -> Any:
    """Marks a gradient as one that is yet to be summed, even if all replicas' are equal."""
    if isinstance(gradient, tf.IndexedSlices):
        values = _as_share(session, gradient.values)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    if gradient is None or session.lineage.varies(gradient):
        return gradient
    return session.lineage.declare(tf.identity(gradient), Kind.VARYING)


def _seed(session: Session, target: tf.Tensor, given: Any) -> Any:
    is_share = session.setting.meaning is Meaning.SCALED_LOSS and not session.setting.redundant
    if is_share or session.lineage.has_rows(target):
        return tf.ones_like(target) if given is None else given
    if session.lineage.varies(target):
        share = exchange.row_fraction(session, target.dtype)
    else:
        share = 1 / exchange.busy_replicas(session, target.dtype)
    if given is not None:
        return given * share
    return tf.fill(target.shape if op_facts.is_static(target) else tf.shape(target), share)


def _check_scaling(session: Session, target: tf.Tensor) -> None:
    """Warns when the loss does not look the way `Options.loss_is_scaled` says."""
    sources = list(reductions.scalar_ancestors(session, target))
    divided = any(reductions.scales_by(value.op, 1 / session.replicas.count) for value in sources)
    if session.setting.meaning is Meaning.SCALED_LOSS:
        has_mean = any(v.op.type == "Mean" and id(v) in session.loss_shares for v in sources)
        if has_mean and not divided and not session.replica_count_was_read:
            session.warn(
                "`Options(loss_is_scaled=True)` is set, but the loss looks like a plain mean over "
                "a replica's rows, which makes the gradients too large. Remove the option, or "
                "divide the loss by the number of replicas."
            )
    elif divided and session.replica_count_was_read:
        session.warn(
            "The step seems to divide its loss by the number of replicas, although its "
            "reductions already cover the global batch, which makes the gradients too small. "
            "Remove the division, or pass `distribute_options=kxd.Options(loss_is_scaled=True)`."
        )
    elif session.lineage.varies(target) and op_facts.is_static(target):
        session.warn(
            "The loss differs between replicas in a way that cannot be traced to a reduction "
            "over the batch, so the mean of the replicas' losses is minimised, weighted by their "
            "rows. That equals one device only for a mean over rows. To be exact, reduce over "
            "the batch outside any `cond` or loop, with operations such as `keras.ops.sum`."
        )


def _sum_dense(session: Session, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    compressed = [
        index
        for index, gradient in enumerate(gradients)
        if session.options.compression and gradient.dtype == tf.float32
    ]
    if not compressed or session.replicas.count == 1:
        return exchange.all_sum(session, gradients, _LABEL)
    # The sum of the replicas' largest magnitudes bounds every partial sum, so that nothing
    # overflows on the way. A power of two scales without rounding.
    largest = tf.stack([tf.reduce_max(tf.abs(gradients[index])) for index in compressed])
    (bounds,) = exchange.all_sum(session, [largest], "float16 scales")
    exponents = tf.floor(tf.math.log(_FLOAT16_HEADROOM / bounds) / tf.math.log(2.0))
    exponents = tf.where(tf.math.is_finite(exponents), tf.clip_by_value(exponents, -120, 120), 0.0)
    scales = dict(zip(compressed, tf.unstack(2.0**exponents), strict=True))
    sent = [
        tf.cast(gradient * scales[index], tf.float16) if index in scales else gradient
        for index, gradient in enumerate(gradients)
    ]
    return [
        tf.cast(total, tf.float32) / scales[index] if index in scales else total
        for index, total in enumerate(exchange.all_sum(session, sent, _LABEL))
    ]
