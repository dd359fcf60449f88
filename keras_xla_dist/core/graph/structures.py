"""Converts between nested arguments or results and the dense tensors that they are made of."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph import op_facts


def flat_tensors(structure: Any) -> list[Any]:
    """Returns the dense tensors, or the specs of those, that make up a structure."""
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor | tf.TensorSpec)]


def replace_tensors(structure: Any, tensors: list[tf.Tensor]) -> Any:
    """Returns `structure` with `tensors` in place of its own. It inverts `flat_tensors`."""
    remaining = iter(tensors)
    return tf.nest.map_structure(
        lambda leaf: next(remaining) if isinstance(leaf, tf.Tensor | tf.TensorSpec) else leaf,
        structure,
        expand_composites=True,
    )


def spec_like(leaf: Any, shape: Sequence[int | None]) -> tf.TypeSpec:
    """Returns a spec for a dense, ragged or sparse tensor like `leaf`, with the given shape."""
    if isinstance(leaf, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, leaf.dtype, leaf.ragged_rank, leaf.row_splits.dtype)
    kind = tf.SparseTensorSpec if isinstance(leaf, tf.SparseTensor) else tf.TensorSpec
    return kind(shape, leaf.dtype)


def spec_leaves(specs: Any) -> list[tf.TypeSpec]:
    return [leaf for leaf in tf.nest.flatten(specs) if isinstance(leaf, tf.TypeSpec)]


def ragged_inputs(specs: Any, placeholders: list[tf.Tensor]) -> list[tf.Tensor]:
    """Returns the inputs whose size depends on the data."""
    kinds = [
        isinstance(spec, tf.TensorSpec) for spec in spec_leaves(specs) for _ in flat_tensors(spec)
    ]
    pairs = zip(placeholders, kinds, strict=True)
    return [tensor for tensor, is_dense in pairs if not is_dense and not op_facts.is_static(tensor)]


def as_tensor(value: Any) -> Any:
    """Converts a leaf of a step's result, as `tf.function` does."""
    if value is None or isinstance(value, tf.Operation):
        return None
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor | tf.IndexedSlices):
        return value
    return tf.convert_to_tensor(value)
