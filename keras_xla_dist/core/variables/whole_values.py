"""Moves the whole value of one sharded variable at a time between workers.

Values travel through the team's messages, in pieces of bounded size. The chief keeps an assigned
value in a temporary file until it is clear whether the other workers need it.
"""

import collections
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterator

import numpy as np

from keras_xla_dist.core.comm.team import Team

_BYTES_AT_A_TIME = 2**24  # From all workers together.


def joined(team: Team, own: np.ndarray, size: int, topic: str) -> np.ndarray:
    """Returns a row of `size` bytes for each worker: its array's bytes, and then padding."""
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
        # Pieces are padded to a few lengths, since TensorFlow keeps a record of each length.
        sent = np.zeros(min(step, max(8, 1 << (length - 1).bit_length())), np.uint8)
        sent[: len(part)] = part
        received = np.ascontiguousarray(team.gather_integers(sent.view(np.int64), topic))
        yield start, received.view(np.uint8)[:, :length]


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Assignment:
    """Holds a whole value that one worker was given, until it is known whether the others were.

    The chief keeps the value on disk for them, since a load gives it all of the model.
    """

    def __init__(self, whole: np.ndarray, keeps: bool) -> None:
        data = _bytes_of(whole)
        self.checksum = zlib.crc32(data.data)
        self._size, self._spool, self._start = data.size, None, 0
        if keeps:
            self._spool = _spools.get("open") or _spools.setdefault("open", _Spool())
            self._start = self._spool.write(data)
            weakref.finalize(self, self._spool.release, self._start, self._size)

    def read(self) -> np.ndarray | None:
        return self._spool.read(self._start, self._size) if self._spool else None


class _Spool:
    """A spool is a file without a name, which the system frees however the process ends.

    All values share one, since a model may have more weights than a process may have open files.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._free: dict[int, list[int]] = collections.defaultdict(list)  # Starts, by their size.

    def write(self, data: np.ndarray) -> int:
        """Stores the bytes, and returns where they start."""
        with self._lock:
            free = self._free[data.size]
            start = self._file.seek(free.pop()) if free else self._file.seek(0, os.SEEK_END)
            self._file.write(data.data)
            self._file.flush()
            return start

    def read(self, start: int, size: int) -> np.ndarray:
        with self._lock:
            self._file.seek(start)
            return np.frombuffer(self._file.read(size), np.uint8)

    def release(self, start: int, size: int) -> None:
        self._free[size].append(start)  # Without the lock, which a finalizer may interrupt.


# The spool lasts as long as a value in it does.
_spools: weakref.WeakValueDictionary[str, _Spool] = weakref.WeakValueDictionary()
