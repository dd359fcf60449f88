"""Marks the sizes of a batch that stock Keras would not know when it traces a step.

They are the axes that are `None` in the dataset's element spec. The step is later traced with the
same sizes unknown, so that the user's code sees the static shapes that it sees in stock Keras.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration.data import batches
from keras_xla_dist.integration.data.batches import Batch
from keras_xla_dist.integration.keras_private import keras_private

Declare = Callable[[Batch], Batch]  # Fills in `Batch.undeclared`.


def by_adapter(adapter: Any) -> Declare:
    """Returns a function that marks the axes which a Keras data adapter leaves unknown.

    Only `fit` and `evaluate` use it. Other calls show the step a batch with all its sizes.
    """
    if isinstance(adapter, keras_private.ArrayDataAdapter):  # Its dataset would copy the arrays.
        return without_rows if adapter.has_partial_batch else as_it_is
    dataset = adapter.get_tf_dataset()
    return by_specs(tf_private.original_dataset.of(dataset, dataset).element_spec)


def by_specs(element_spec: Any) -> Declare:
    """Returns a function that marks the axes which are unknown in `element_spec`."""
    specs = (tf_private.replica_specs.of(spec, [spec])[0] for spec in tf.nest.flatten(element_spec))
    shapes = [spec.shape for spec in specs if hasattr(spec, "shape")]  # Other specs stand for None.

    @functools.cache
    def unknown(*ranks: int) -> batches.Axes:
        # Class weights come after the labels, and have their leading axes.
        pairs = enumerate(zip(ranks, [*shapes, shapes[-1]], strict=False))
        return frozenset(
            (index, axis)
            for index, (rank, shape) in pairs
            for axis in range(rank)
            if shape.rank is None or shape[axis] is None
        )

    def declare(batch: Batch) -> Batch:
        ranks = (leaf.shape.rank for leaf in batches.leaves(batch.parts[0]))
        return dataclasses.replace(batch, undeclared=unknown(*ranks))

    return declare


def without_rows(batch: Batch) -> Batch:
    """Returns `batch` with the first axis of every leaf marked as unknown."""
    return dataclasses.replace(batch, undeclared=_first_axes(len(batches.leaves(batch.parts[0]))))


def as_it_is(batch: Batch) -> Batch:
    return batch


@functools.cache
def _first_axes(count: int) -> batches.Axes:
    return frozenset((index, 0) for index in range(count))
