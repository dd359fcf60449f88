"""Computes cheap checksums that tell whether two batches hold the same rows.

Workers use them to compare their batches, and a resumed `fit` to recognise its data. Large tensors
are only sampled.
"""

import itertools
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.graph.structures import flat_tensors
from keras_xla_dist.integration.data.batches import Batch

_SAMPLED_VALUES = 2**14  # A larger tensor is sampled, since reading all of it would be slow.
_VALUES_OF_A_ROW = 16
_ROWS_OF_EVIDENCE = 64
_BITS_OF_EVIDENCE = 16


def samples(batch: Batch) -> list[Any]:
    """Returns a small sample of every row of each tensor, without waiting for a device."""
    return [_sample(tensor) for tensor in flat_tensors(batch.parts)]


def checksum(parts: Iterable[Any]) -> int:
    total = 0
    for part in parts:
        total = zlib.crc32(_bytes(np.asarray(part)), total)
    return total


def of_rows(tensor: Any) -> list[int]:
    """Returns a checksum for each row, which padding at its end does not change."""
    array = np.atleast_1d(tensor)
    return [zlib.crc32(_bytes(array[i : i + 1]).rstrip(b"\0")) for i in range(len(array))]


def of_contents(tensor: Any) -> int:
    """Returns a checksum that depends neither on the rows' order nor on the folders of files."""
    array = np.ravel(tensor)
    if array.dtype.kind in "OSU":
        return sum(zlib.crc32(tf.compat.as_bytes(text).rpartition(b"/")[2]) for text in array)
    return int(array.view(np.uint8).sum(dtype=np.uint64))


def evidence(sample: Any) -> tuple[int, float]:
    """Returns a checksum, and about how many bits it takes to guess the order of the rows."""
    rows = of_rows(np.atleast_1d(sample)[:_ROWS_OF_EVIDENCE])
    changes = sum(one != other for one, other in itertools.pairwise(rows))
    return checksum([sample]), changes * math.log2(len(set(rows)) or 1)


def identifies_rows(history: Sequence[tuple[int, float]], batches: int) -> bool:
    """Returns whether agreement in one tensor shows that batches have the same rows.

    For example, equal labels show this even if the images were augmented at random. A constant
    tensor does not, nor does a pattern that every batch repeats.

    Args:
        history: The tensor's `evidence` in some batches.
        batches: How many different values the tensor must have taken in those batches.
    """
    distinct = dict(history)
    return len(distinct) >= batches and sum(distinct.values()) >= _BITS_OF_EVIDENCE


def _sample(tensor: tf.Tensor) -> Any:
    size = math.prod(shape := tensor.shape)
    if size <= _SAMPLED_VALUES:
        return tensor
    # An odd step does not keep to one column of an image.
    step = min(size // _SAMPLED_VALUES, size // shape[0] // _VALUES_OF_A_ROW) | 1
    if "CPU" in tensor.backing_device:
        return np.asarray(tensor).reshape(shape[0], -1)[:, ::step].copy()
    with tf.device(tensor.backing_device):
        return tf.reshape(tensor, [shape[0], -1])[:, ::step]


def _bytes(array: np.ndarray) -> bytes:
    return b"\0".join(array.flat) if array.dtype == object else array.tobytes()
