"""Small messages between the worker processes of a job, sent from host to host."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.errors import WorkerError

# Far from the keys that TensorFlow's strategies hand out.
_GROUP_KEY = 0x6B786400
_LOST_WORKER = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


class Team:
    """The workers. All of them must call the same methods in the same order."""

    def __init__(self, size: int, index: int, timeout: float) -> None:
        self.size = size
        self.index = index
        self._timeout = timeout

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def gather_integers(self, values: Sequence[int] | np.ndarray, topic: str) -> np.ndarray:
        """Returns a row of `values` for each worker. All pass equally many."""
        # TensorFlow keeps a record of each key for ever, so messages of one kind share theirs.
        key = zlib.crc32(f"{topic} {len(values)}".encode()) % 2**30 + 2**30
        with tf.device("CPU:0"), self.watching():
            # Workers learn their place from TensorFlow's order of tasks, which may not be ours.
            row = np.concatenate([[self.index], values], dtype=np.int64)[None]
            rows = tf.raw_ops.CollectiveGatherV2(
                input=row,
                group_size=self.size,
                group_key=_GROUP_KEY,
                instance_key=key,
                ordering_token=[],
                communication_hint="ring",
                timeout_seconds=float(self._timeout),
            ).numpy()
        return rows[np.argsort(rows[:, 0]), 1:]

    def any(self, flags: Sequence[bool], topic: str) -> list[bool]:
        table = self.gather_integers([int(flag) for flag in flags], topic)
        return [bool(column.any()) for column in table.T]

    def gather_bytes(self, message: bytes, topic: str) -> list[bytes]:
        lengths = self.gather_integers([len(message)], f"length of {topic}")[:, 0]
        padded = message.ljust(max(8, 1 << int(lengths.max()).bit_length()), b"\0")
        rows = self.gather_integers(np.frombuffer(padded, np.int64), topic)
        return [row.tobytes()[:length] for row, length in zip(rows, lengths, strict=True)]

    def gather_json(self, value: Any, topic: str) -> list[Any]:
        message = json.dumps(value, default=str).encode()
        return [json.loads(reply) for reply in self.gather_bytes(message, topic)]

    def gather_tensors(self, tensors: Sequence[tf.Tensor], topic: str) -> list[list[tf.Tensor]]:
        """Returns each worker's tensors, which may have any shape and dtype."""
        with tf.device("CPU:0"):
            packed = tf.io.serialize_tensor([tf.io.serialize_tensor(t) for t in tensors])
            replies = self.gather_bytes(packed.numpy(), topic)
            return [
                [
                    tf.io.parse_tensor(part, tensor.dtype)
                    for part, tensor in zip(
                        tf.io.parse_tensor(reply, tf.string), tensors, strict=True
                    )
                ]
                for reply in replies
            ]

    def require_same(self, facts: dict[str, Any]) -> None:
        """Raises, on every worker, unless all have the same facts."""
        chief, *others = self.gather_json(facts, "facts")
        for index, other in enumerate(others, start=1):
            for name in chief:
                if other.get(name) != chief[name]:
                    ours, theirs = _first_difference(chief[name], other.get(name))
                    raise WorkerError(
                        f"The workers' {name} differ: worker 0 has {ours}, and worker {index} has "
                        f"{theirs}. Build and compile the model in the same way on every worker."
                    )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Explains the errors with which TensorFlow's collectives end when a worker is lost."""
        try:
            yield
        except tf.errors.OpError as error:
            if not isinstance(error, _LOST_WORKER) and "ollective" not in error.message:
                raise
            raise WorkerError(
                f"Worker {self.index} lost touch with another worker, which has died, or has not "
                f"answered within the timeout of {self._timeout:g} seconds. See the other "
                "workers' output. Restart all workers, with `keras.callbacks.BackupAndRestore` to "
                "resume, and raise `kxd.Options(timeout=...)` if a worker is only slow."
            ) from error


def _first_difference(first: Any, second: Any) -> tuple[Any, Any]:
    if isinstance(first, dict) and isinstance(second, dict):
        name = next(key for key in {**first, **second} if first.get(key) != second.get(key))
        return f"{name}={first.get(name)!r}", f"{name}={second.get(name)!r}"
    if isinstance(first, list) and isinstance(second, list):
        pairs = (pair for pair in zip(first, second, strict=False) if pair[0] != pair[1])
        return next(pairs, (f"{len(first)} of them", f"{len(second)}"))
    return first, second
