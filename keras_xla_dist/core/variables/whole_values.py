"""Takes the whole value of one sharded variable at a time from worker to worker."""

import functools
import itertools
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from keras_xla_dist.core.comm.team import Team

_BYTES_AT_A_TIME = 2**24  # From all workers together.
_serial_numbers = itertools.count()


def joined(team: Team, own: np.ndarray, size: int, topic: str) -> np.ndarray:
    """Returns a row of `size` bytes for each worker: those of its array, and then any."""
    rows = np.empty((team.size, size), np.uint8)
    for start, piece in _pieces(team, own, size, topic):
        rows[:, start : start + piece.shape[1]] = piece
    return rows


def chiefs(team: Team, own: np.ndarray | None, size: int, topic: str) -> np.ndarray:
    """Returns the `size` bytes of the chief's array."""
    row = np.empty(size, np.uint8)
    for start, piece in _pieces(team, np.empty(0) if own is None else own, size, topic):
        row[start : start + piece.shape[1]] = piece[0]
    return row


def _pieces(team: Team, own: np.ndarray, size: int, topic: str) -> Iterator[tuple[int, np.ndarray]]:
    data, step = _bytes_of(own), 8 * max(_BYTES_AT_A_TIME // 8 // team.size, 1)
    for start in range(0, size, step):
        length, part = min(step, size - start), data[start : start + step]
        # Of few lengths, since TensorFlow keeps a record of each.
        sent = np.zeros(min(step, max(8, 1 << (length - 1).bit_length())), np.uint8)
        sent[: len(part)] = part
        received = np.ascontiguousarray(team.gather_integers(sent.view(np.int64), topic))
        yield start, received.view(np.uint8)[:, :length]


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Assignment:
    """A whole value that one worker was given. Nothing tells yet whether the others were.

    The chief keeps it for them on disk, since a load gives it all of the model.
    """

    def __init__(self, whole: np.ndarray, keeps: bool) -> None:
        data = _bytes_of(whole)
        self.checksum = zlib.crc32(data.data)
        self._path = os.path.join(_folder().name, str(next(_serial_numbers))) if keeps else None
        if self._path:
            data.tofile(self._path)
            weakref.finalize(self, Path(self._path).unlink, missing_ok=True)

    def read(self) -> np.ndarray | None:
        return np.fromfile(self._path, np.uint8) if self._path else None


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="kxd-assigned-")
