"""Copies the next batch to the replicas' devices while they work on the current one.

A background thread splits the batch and copies the shards. It does so only for large global batches
of dense tensors.
"""

import concurrent.futures
import dataclasses
import itertools
from collections.abc import Iterator

import tensorflow as tf

from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.integration.data import batches
from keras_xla_dist.integration.data.batches import Batch

# A smaller batch is copied in less time than a thread takes to hand it over.
SMALLEST_BYTES = 2**20
_HOST_DTYPES = (tf.int32, tf.string)


def prefetched(source: Iterator[Batch], replicas: Replicas) -> Iterator[Batch]:
    """Yields the batches of `source`, with the shards of large ones already on their devices."""
    batch = next(source, None)
    if batch is None or _bytes_to_copy(batch) < SMALLEST_BYTES:
        yield from itertools.chain([] if batch is None else [batch], source)
        return

    def fetch() -> Batch | None:
        following = next(source, None)
        return None if following is None else _placed(following, replicas)

    batch = _placed(batch, replicas)
    pool = concurrent.futures.ThreadPoolExecutor(1)  # Its thread ends when it is freed.
    while batch is not None:
        coming = pool.submit(fetch)
        yield batch
        batch = coming.result()


def _bytes_to_copy(batch: Batch) -> int:
    leaves = batches.leaves(batch.parts)
    is_plain = batch.is_global and not batch.odd_leaves and all(batch.rows)
    if not is_plain or not all(isinstance(leaf, tf.Tensor) for leaf in leaves):
        return 0
    copied = (leaf for leaf in leaves if leaf.dtype not in _HOST_DTYPES)
    return sum(leaf.shape.num_elements() * leaf.dtype.size for leaf in copied)


def _placed(batch: Batch, replicas: Replicas) -> Batch:
    if not _bytes_to_copy(batch):
        return batch
    shards = []
    own_rows = batch.rows[replicas.first_id :]
    for device, start, rows in zip(replicas.devices, batch.starts, own_rows, strict=False):
        with tf.device("CPU:0"):
            shard = batches.leaves(batches.take_rows(batch.parts[0], start, rows))
        with tf.device(device):
            shards += [leaf if leaf.dtype in _HOST_DTYPES else tf.identity(leaf) for leaf in shard]
    return dataclasses.replace(batch, placed=tuple(shards))
