"""Sends small messages between the worker processes of a job, from host to host.

Every message is an all-gather of integers through the roll call, under a topic that must be the
same on all workers. Bytes, JSON and tensors are encoded as such integers.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm.roll_call import ROOM, Role, RollCall
from keras_xla_dist.core.graph.op_facts import byte_size
from keras_xla_dist.errors import WorkerError
from keras_xla_dist.words import size_in_words

# In bytes. Parts and tensors travel in protocol buffers, which hold less than 2 GiB.
_LONGEST_PART, _LARGEST_TENSORS = 2**28, 2 * 10**9
_chores: list[Callable[[], None]] = []


@contextlib.contextmanager
def on_call(chore: Callable[[], None]) -> Iterator[None]:
    """Lets any one worker make all workers run `chore` together, by calling `Team.summon`.

    All workers must enter this context.
    """
    _chores.append(chore)
    try:
        yield
    finally:
        _chores.remove(chore)


def is_on_call() -> bool:
    return bool(_chores)


class Team:
    """A team is a job's workers. All of them must call the same methods in the same order."""

    def __init__(self, size: int, index: int, timeout: float) -> None:
        self.size = size
        self.index = index
        self._roll_call = RollCall(size, index, timeout)

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def gather_integers(self, values: Sequence[int] | np.ndarray, topic: str) -> np.ndarray:
        """Returns a row of `values` for each worker. All pass equally many."""
        subject = f"a message about the {topic}\n{len(values)} numbers about the {topic}"
        role = Role.YIELDS if _chores else Role.INSISTS
        while not len(table := self._roll_call.gather(subject, np.array(values, np.int64), role)):
            for chore in _chores:
                chore()
        return table

    def summon(self, topic: str) -> None:
        """Runs the chores of `on_call`. The other workers join in at their next message."""
        self._roll_call.gather(f"a call for {topic}", np.zeros(0, np.int64), Role.INTERRUPTS)
        for chore in _chores:
            chore()

    def any(self, flags: Sequence[bool], topic: str) -> list[bool]:
        """Returns, for each flag, whether it is true on any worker."""
        return [bool(column.any()) for column in self.gather_integers(flags, topic).T]

    def gather_bytes(self, message: bytes, topic: str) -> list[bytes]:
        def gathered(part: bytes, size: int) -> np.ndarray:
            return self.gather_integers(np.frombuffer(part.ljust(size, b"\0"), np.int64), topic)

        data, size = np.int64(len(message)).tobytes() + message, 8 * ROOM
        rows = gathered(data[:size], size)
        end, parts = 8 + int(rows[:, 0].max()), [rows]
        for start in range(size, end, _LONGEST_PART):
            length = min(max(8, 1 << (end - start).bit_length()), _LONGEST_PART)
            parts.append(gathered(data[start : start + length], length))
        return [row[1:].tobytes()[: row[0]] for row in np.hstack(parts)]

    def gather_json(self, value: Any, topic: str) -> list[Any]:
        message = json.dumps(value, default=str).encode()
        return [json.loads(reply) for reply in self.gather_bytes(message, topic)]

    def gather_tensors(self, tensors: Sequence[tf.Tensor], topic: str) -> list[list[tf.Tensor]]:
        """Returns each worker's tensors, which may have any shape and dtype."""
        with tf.device("CPU:0"):
            packed = b""
            if sum(map(byte_size, tensors)) <= _LARGEST_TENSORS:
                packed = tf.io.serialize_tensor(list(map(tf.io.serialize_tensor, tensors))).numpy()
            if not all(replies := self.gather_bytes(packed, topic)):
                raise ValueError(
                    f"A worker would send over {size_in_words(_LARGEST_TENSORS)} for the {topic} "
                    "at once, which is more than one message holds. Use a smaller batch size."
                )
            return [
                [
                    tf.io.parse_tensor(part, tensor.dtype)
                    for part, tensor in zip(
                        tf.io.parse_tensor(reply, tf.string), tensors, strict=True
                    )
                ]
                for reply in replies
            ]

    def require_same(
        self,
        facts: dict[str, Any],
        cure: str = "Build and compile the model in the same way on every worker.",
    ) -> None:
        """Raises, on every worker, unless all have the same facts."""
        chief, *others = self.gather_json(facts, "facts")
        for index, other in enumerate(others, start=1):
            for name in chief:
                if other.get(name) != chief[name]:
                    ours, theirs = _first_difference(chief[name], other.get(name))
                    raise WorkerError(
                        f"The workers' {name} differ: worker 0 has {ours}, and worker {index} has "
                        f"{theirs}. {cure}"
                    )


def _first_difference(first: Any, second: Any) -> tuple[Any, Any]:
    if isinstance(first, dict) and isinstance(second, dict):
        name = next(key for key in {**first, **second} if first.get(key) != second.get(key))
        return f"{name}={first.get(name)!r}", f"{name}={second.get(name)!r}"
    if isinstance(first, list) and isinstance(second, list):
        pairs = (pair for pair in zip(first, second, strict=False) if pair[0] != pair[1])
        return next(pairs, (f"{len(first)} of them", f"{len(second)}"))
    return first, second
