"""Represents one step's data, and divides it among the replicas.

A *global batch* holds the rows of all replicas, and a *shard* those of one. A *leaf* is one tensor
of a batch's nested structure. A replica without rows is *idle*: it runs on a filler row, and its
results are ignored.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.config import Layout
from keras_xla_dist.core.graph.structures import flat_tensors, replace_tensors, spec_like
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.integration.keras_private import keras_private

Axes = frozenset[tuple[int, int]]  # Pairs of a leaf's index and an axis.
_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)


@dataclasses.dataclass(frozen=True)
class Batch:
    """Holds one step's data: the global batch as one part, or one part for each local replica."""

    parts: tuple[Any, ...]
    is_global: bool
    rows: tuple[int, ...]  # The row count of every replica of the job. 0 means idle.
    starts: tuple[int, ...]  # Where each local replica's rows begin in its part.
    uneven_axes: Axes = frozenset()  # The axes whose size differs between replicas.
    # The local replicas' tensors of a global batch, if they are on their devices already.
    placed: tuple[tf.Tensor, ...] = ()
    padded_to: tuple[int, ...] = ()  # Each replica's rows with their filler, after `padded`.
    undeclared: Axes = frozenset()  # The axes whose size Keras would not know before the step runs.

    @property
    def held(self) -> tuple[int, ...]:
        """Returns each replica's number of rows, including any padding rows."""
        return self.padded_to or self.rows

    @functools.cached_property
    def structure(self) -> str:
        return repr(tf.nest.map_structure(lambda leaf: leaf is None, self.parts[0]))

    @functools.cached_property
    def shapes(self) -> tuple[tuple[Any, ...], ...]:
        """Returns the type, dtype and shape of every leaf of each part."""
        return tuple(tuple(map(_describe, leaves(part))) for part in self.parts)

    @functools.cached_property
    def key(self) -> Hashable:
        """Returns a key that is equal for batches which the same compiled code can run."""
        return self.structure, self.shapes, self.held, self.uneven_axes

    @functools.cached_property
    def lengths(self) -> Hashable:
        """Returns a key that is equal for batches which differ only in their numbers of rows."""
        shapes = tuple(
            (kind, dtype, shape if index in self.odd_leaves and self.is_global else shape[1:])
            for part in self.shapes
            for index, (kind, dtype, shape) in enumerate(part)
        )
        return self.structure, shapes, self.is_global, self.odd_leaves, self.uneven_axes

    @functools.cached_property
    def odd_leaves(self) -> frozenset[int]:
        """Returns the indices of leaves that are scalars, or whose first axis is not the rows."""
        return frozenset(
            index
            for part, rows in zip(self.parts, map(count_rows, self.parts), strict=True)
            for index, leaf in enumerate(leaves(part))
            if not leaf.shape.rank or leaf.shape[0] != rows
        )

    @property
    def row_axes(self) -> Axes:
        return frozenset((i, 0) for i in range(len(self.shapes[0])) if i not in self.odd_leaves)

    @property
    def is_empty(self) -> bool:
        """Returns whether the batch has zero rows, as opposed to having no batch axis."""
        return not any(self.rows) and any(leaf.shape.rank for leaf in leaves(self.parts))

    def specs(self, unknown_axes: Axes, rows: int | None = None) -> Any:
        """Returns the specs of one replica's shard or, given its `rows`, of the global batch."""
        specs = []
        for index, leaf in enumerate(leaves(self.parts[0])):
            shape = list(leaf.shape)
            if index not in self.odd_leaves:
                shape[0] = rows
            elif shape and not self.is_global:
                shape[0] = None
            shape = [None if (index, axis) in unknown_axes else n for axis, n in enumerate(shape)]
            specs.append(spec_like(leaf, shape))
        return with_leaves(self.parts[0], specs)

    def whole(self) -> Any:
        """Returns this process's rows as one structure."""
        if self.is_global:
            return self.parts[0]
        return concatenate([part for part, rows in zip(self.parts, self.rows, strict=True) if rows])


def make_batch(data: Any, replicas: Replicas) -> Batch:
    """Divides what an iterator or a user gave among the replicas of this process."""
    local_count = len(replicas.devices)
    if any(isinstance(leaf, tf.distribute.DistributedValues) for leaf in tf.nest.flatten(data)):
        return batch_of_shards([tf_private.select_replica(i, data) for i in range(local_count)])
    return _divided(as_tensors(data), replicas.count, replicas)


def on_first_replica(batch: Batch, replicas: Replicas) -> Batch:
    """Returns the batch with all its rows on the first replica, and the other replicas idle."""
    with tf.device("CPU:0"):
        new = _divided(batch.whole(), 1, replicas)
        if batch.is_global:
            return dataclasses.replace(batch, rows=new.rows, starts=new.starts)
        spans = zip(new.starts, new.rows, strict=True)
        return batch_of_shards([take_rows(new.parts[0], *span) for span in spans])


def _divided(data: Any, busy: int, replicas: Replicas) -> Batch:
    total = count_rows(data)
    rows = [total // busy + (i < total % busy) if i < busy else 0 for i in range(replicas.count)]
    own = range(replicas.first_id, replicas.first_id + len(replicas.devices))
    starts = tuple(sum(rows[:index]) if rows[index] else 0 for index in own)
    return Batch((data,), True, tuple(rows), starts)


def with_a_row(batch: Batch, replicas: Replicas) -> Batch:
    """Returns `batch`, or a batch of one row of zeros if `batch` is empty."""
    return make_batch(one_blank_row(batch.parts[0]), replicas) if batch.is_empty else batch


def padded(batch: Batch, held: tuple[int, ...], first_id: int) -> Batch:
    """Pads each shard of dense tensors with copies of a real row, until it has `held` rows."""

    def picked(part: Any, positions: np.ndarray) -> Any:
        pairs = enumerate(leaves(part))
        return with_leaves(
            part, [x if i in batch.odd_leaves else tf.gather(x, positions) for i, x in pairs]
        )

    def positions(start: int, index: int) -> np.ndarray:
        return start + np.minimum(np.arange(held[index]), max(batch.rows[index] - 1, 0))

    own, starts, placed = range(first_id, first_id + len(batch.starts)), batch.starts, []
    with tf.device("CPU:0"):
        if batch.is_global:
            firsts = [sum(batch.rows[:i]) if rows else 0 for i, rows in enumerate(batch.rows)]
            order = np.concatenate([positions(first, i) for i, first in enumerate(firsts)])
            parts, starts = [picked(batch.parts[0], order)], tuple(sum(held[:i]) for i in own)
        else:
            parts = [picked(x, positions(0, i)) for x, i in zip(batch.parts, own, strict=True)]
        for start, index in zip(starts, own, strict=True) if batch.placed else ():
            placed += leaves(take_rows(parts[0], start, held[index]))
    return dataclasses.replace(
        batch, parts=tuple(parts), starts=starts, placed=tuple(placed), padded_to=held
    )


def batch_of_shards(shards: Sequence[Any]) -> Batch:
    """Returns a batch made of one given shard for each local replica."""
    shards = [as_tensors(shard) for shard in shards]
    rows = tuple(map(count_rows, shards))
    # An idle replica runs on a row of another, and its results are ignored.
    filler = shards[int(np.argmax(rows))]
    filler = take_rows(filler, 0, 1) if max(rows) else one_blank_row(filler)
    parts = tuple(shard if count else filler for shard, count in zip(shards, rows, strict=True))
    uneven = frozenset(
        (index, axis)
        for index, twins in enumerate(zip(*map(leaves, parts), strict=True))
        for axis in range(1, twins[0].shape.rank)
        if len({twin.shape[axis] for twin in twins}) > 1
    )
    return Batch(parts, False, rows, (0,) * len(parts), uneven_axes=uneven)


def as_tensors(data: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, tf.experimental.Optional):
            return None
        return leaf if isinstance(leaf, _TENSORS) else tf.convert_to_tensor(leaf)

    if all(isinstance(leaf, _TENSORS) for leaf in tf.nest.flatten(data)):
        return data
    with tf.device("CPU:0"):
        return tf.nest.map_structure(convert, data)


def leaves(data: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(data) if leaf is not None]


def with_leaves(data: Any, new_leaves: Sequence[Any]) -> Any:
    remaining = iter(new_leaves)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else next(remaining), data)


def count_rows(data: Any) -> int:
    return next((leaf.shape[0] for leaf in leaves(data) if leaf.shape.rank), 1)


def take_rows(data: Any, start: Any, count: Any, whole: frozenset[int] = frozenset()) -> Any:
    """Returns `count` rows from `start`. Scalars and the leaves listed in `whole` are not cut."""

    def take(index: int, leaf: Any) -> Any:
        if leaf.shape.rank == 0 or index in whole:
            return leaf
        if not isinstance(leaf, tf.SparseTensor):
            return leaf[start : start + count]
        begin = tf.cast([start] + [0] * (leaf.shape.rank - 1), tf.int64)
        size = tf.concat([tf.cast([count], tf.int64), leaf.dense_shape[1:]], 0)
        return tf.sparse.slice(leaf, begin, size)

    return with_leaves(data, [take(*pair) for pair in enumerate(leaves(data))])


def one_blank_row(like: Any) -> Any:
    """Returns a row of zeros with the structure of a batch, or of a dataset's element spec."""

    def blank(leaf: Any) -> Any:
        shape = [1 if axis == 0 else size or 1 for axis, size in enumerate(leaf.shape)]
        zeros = tf.zeros(shape, leaf.dtype)
        if isinstance(leaf, tf.RaggedTensor | tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(zeros, ragged_rank=leaf.ragged_rank)
        is_sparse = isinstance(leaf, tf.SparseTensor | tf.SparseTensorSpec)
        return tf.sparse.from_dense(zeros) if is_sparse else zeros

    return with_leaves(like, [blank(leaf) for leaf in leaves(like)])


def concatenate(parts: Sequence[Any]) -> Any:
    columns = zip(*map(leaves, parts), strict=True)
    return with_leaves(parts[0], [keras_private.concatenate(list(column)) for column in columns])


def step_tensors(batch: Batch, replicas: Replicas) -> list[tf.Tensor]:
    """Returns a batch as the flat list of tensors that `spread` takes."""
    table = _layout_table(batch.rows, batch.held, batch.starts, replicas.first_id)
    return [table, *flat_tensors(batch.parts), *batch.placed]


def spread(
    tensors: Sequence[tf.Tensor], specs: Any, splits: bool, whole: frozenset[int], local_count: int
) -> tuple[list[Layout], list[list[tf.Tensor]]]:
    """Returns each local replica's layout and inputs. It works eagerly and in a graph."""
    table, *data = tensors
    width = len(flat_tensors(specs))
    if len(data) > width * local_count:  # `Batch.placed` follows the global batch.
        data, splits = data[width:], False
    layouts, inputs = [], []
    with tf.device("CPU:0"):
        entries = tf.unstack(table, local_count * _COLUMNS)
        for index in range(local_count):
            *fields, start = entries[index * _COLUMNS : (index + 1) * _COLUMNS]
            layouts.append(layout := Layout(*fields))
            own = data[index * width : (index + 1) * width] if len(data) > width else data
            if splits:
                own = flat_tensors(
                    take_rows(replace_tensors(specs, own), start, layout.held, whole)
                )
            inputs.append(own)
    return layouts, inputs


_COLUMNS = len(Layout._fields) + 1


@functools.lru_cache(maxsize=256)
def _layout_table(
    rows: tuple[int, ...], held: tuple[int, ...], starts: tuple[int, ...], first_id: int
) -> tf.Tensor:
    busy = sum(map(bool, rows))
    table = [
        [
            index,
            sum(rows[:index]) if rows[index] else 0,
            rows[index],
            sum(rows),
            busy,
            max(held[index], 1),
            start,
        ]
        for index, start in enumerate(starts, first_id)
    ]
    with tf.device("CPU:0"):
        return tf.constant(np.ravel(table), tf.int32)


def _describe(leaf: Any) -> tuple[Any, ...]:
    return type(leaf), leaf.dtype.name, tuple(leaf.shape)
