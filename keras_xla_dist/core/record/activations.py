"""Records a step in a form whose activations are cheap to hold, and to split by rows.

Its hooks change how three things are recorded: `tf.recompute_grad`, the gradient of a batched
gather, and the product of a stack of matrices with one matrix.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.record.recorder import Recorder, adding_to

_RECOMPUTING = "recompute_grad.<locals>.inner"


@contextlib.contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Installs this module's hooks for the length of a recording."""

    def custom_gradient(original: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """Leaves a `tf.recompute_grad` block to this package's activation checkpointing.

        TensorFlow's version would call the block's Python twice, draw other dropout masks, and make
        every row wait for the first row of the batch.
        """
        is_own_graph = tf.compat.v1.get_default_graph() is recorder.graph
        if not is_own_graph or getattr(function, "__qualname__", "") != _RECOMPUTING:
            return original(function, args, kwargs)
        block: set[tf.Operation] = set()
        with adding_to(block):
            result = inspect.getclosurevars(function).nonlocals["f"](*args, **kwargs)
        recorder.recomputed_blocks.append(block)
        return result

    with (
        tf_private.custom_gradient.hooked(custom_gradient),
        tf_private.batch_gather_gradient.hooked(functools.partial(_gradient_of_picks, recorder)),
        tf_private.stacked_product.hooked(_product),
    ):
        yield


def _gradient_of_picks(
    recorder: Recorder,
    original: Any,
    shape: tf.Tensor,
    values: Any,
    indices: tf.Tensor,
    batch_dims: int,
    size: Any,
) -> Any:
    """Computes the gradient of a batched gather within each row, so that it splits by rows.

    TensorFlow's version numbers the entries of all rows in one sequence, and scatters into that.
    """
    rank = shape.shape[0] if shape.shape.rank == 1 else None
    if not (batch_dims and rank and indices.shape.rank is not None and tf.is_tensor(values)):
        return original(shape, values, indices, batch_dims, size)
    values, shape = tf.convert_to_tensor(values), tf.cast(shape, tf.int32)
    # One pick from each row, such as a label's logit, needs only a comparison.
    if indices.shape[batch_dims:].num_elements() == 1:
        column = tf.concat([shape[:batch_dims], [1]], 0)
        is_picked = tf.equal(tf.range(tf.cast(size, indices.dtype)), tf.reshape(indices, column))
        is_picked = is_picked[(..., *[None] * (rank - batch_dims - 1))]
        values = tf.reshape(values, tf.concat([column, shape[batch_dims + 1 :]], 0))
        return tf.where(is_picked, values, tf.zeros((), values.dtype))
    # Outside XLA, a GPU has no deterministic kernel for this.
    if rank > batch_dims + 1 or not recorder.config.for_xla or not values.dtype.is_floating:
        return original(shape, values, indices, batch_dims, size)

    @tf.custom_gradient
    def scattered(values: tf.Tensor) -> Any:
        flat = [tf.reduce_prod(shape[:-1]), tf.reduce_prod(tf.shape(indices)[batch_dims:])]
        # The gather reports any index that is out of range, and the step then changes nothing.
        bins = tf.minimum(
            tf.maximum(tf.cast(tf.reshape(indices, flat), tf.int32), 0), shape[-1] - 1
        )
        weights = tf.cast(values, tf.float64 if values.dtype == tf.float64 else tf.float32)
        sums = tf.raw_ops.DenseBincount(
            input=bins, size=shape[-1], weights=tf.reshape(weights, flat)
        )
        result = tf.reshape(tf.cast(sums, values.dtype), shape)
        return result, lambda upstream: tf.gather(upstream, indices, batch_dims=batch_dims)

    return scattered(tf.reshape(values, tf.shape(indices)))


def _product(original: Any, x: tf.Tensor, y: tf.Tensor, **attributes: Any) -> tf.Tensor:
    """Records a stack of matrices times one matrix as a single matrix product.

    With a batched product, the one matrix would get a separate gradient for each row.
    """
    is_plain = x.dtype.is_floating and not attributes.get("adj_x")
    if not (is_plain and (x.shape.rank or 0) > 2 and y.shape.rank == 2 and y.shape.num_elements()):
        return original(x, y, **attributes)
    flips = bool(attributes.get("adj_y"))
    depth, width = y.shape[:: -1 if flips else 1]
    x.shape[-1:].assert_is_compatible_with([depth])
    sizes = [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape[:-1])]
    flat = tf.matmul(tf.reshape(x, [-1, depth]), y, transpose_b=flips)
    return tf.reshape(flat, [*sizes, width])
