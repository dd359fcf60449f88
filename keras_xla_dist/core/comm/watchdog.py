"""Aborts an exchange that has waited too long, and explains why exchanges fail.

An exchange notes its start and its end in a variable, from inside the graph, so that only waiting
counts and not arithmetic or compilation. One thread looks at that variable.
"""

import atexit
import contextlib
import functools
import logging
import threading
from collections.abc import Iterator

import tensorflow as tf

from keras_xla_dist.core.comm.collectives import HOST, Group, in_own_thread, new_resource
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.errors import WorkerError

_SECONDS_BETWEEN_LOOKS = 0.25
_LOST_WORKER = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.FailedPreconditionError,  # It has been restarted.
    tf.errors.UnavailableError,
)
# Reading the variable runs an operation, and TensorFlow can crash on one while another thread loads
# a library of operations, as `import keras_nlp` does. So the thread reads it only while an exchange
# may be under way.
_reasons_to_look: set[object] = set()
# The last error's message. A graph can raise only TensorFlow's errors, and may just say that it was
# cancelled.
_letters: list[str] = []


class Watchdog:
    """A watchdog is a thread that aborts the collectives when an exchange outlasts its timeout."""

    def __init__(self, worker: int) -> None:
        self.worker = worker
        self.verdict: str | None = None  # Set when it has aborted the collectives.
        self._wait = new_resource(HOST)  # When the exchange under way began, and its timeout.
        self.end()
        self._exits = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="kxd watchdog", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def begin(self, timeout: tf.Tensor) -> tf.Operation:
        return self._note([tf.timestamp(), timeout])

    def end(self) -> tf.Operation:
        return self._note([0.0, 0.0])

    def wait_under_way(self) -> tuple[float, float] | None:
        """Returns the start and the timeout of an exchange that has begun and not ended."""
        with tf.init_scope(), tf.device(HOST):
            start, timeout = tf.raw_ops.ReadVariableOp(resource=self._wait, dtype="float64").numpy()
        return (start, timeout) if timeout else None

    def _note(self, wait: list[tf.Tensor]) -> tf.Operation:
        with tf.device(HOST):
            value = tf.convert_to_tensor(wait, tf.float64)
            return tf.raw_ops.AssignVariableOp(resource=self._wait, value=value)

    def _watch(self) -> None:
        # Counting looks, unlike reading a clock, forgives a job that was suspended as a whole.
        previous, looks = None, 0
        while not self._exits.wait(_SECONDS_BETWEEN_LOOKS):
            wait = self.wait_under_way() if _reasons_to_look else None
            previous, looks = wait, looks + 1 if wait == previous else 0
            if wait and looks * _SECONDS_BETWEEN_LOOKS >= wait[1]:
                self.verdict = lost_worker(self.worker, wait[1])
                code = tf.errors.DEADLINE_EXCEEDED
                tf_private.context().abort_collective_ops(code, reported(self.verdict))
                return

    def _stop(self) -> None:
        # A thread that is inside TensorFlow while Python shuts down crashes the process.
        self._exits.set()
        self._thread.join()


_watchdogs: list[Watchdog] = []  # Empty until this process has talked to another.


@functools.cache
def of_worker(worker: int) -> Watchdog:
    """Returns the process's watchdog, which starts on the first call."""
    _watchdogs.append(in_own_thread(lambda: Watchdog(worker)))
    return _watchdogs[-1]


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Surrounds exchanges. Raises `WorkerError` in place of errors that other workers cause."""
    _reasons_to_look.add(reason := object())
    _letters.clear()
    try:
        yield
    except tf.errors.OpError as error:
        if not _watchdogs:
            raise
        watchdog = _watchdogs[-1]
        was_waiting = watchdog.wait_under_way() is not None
        with tf.init_scope():
            watchdog.end()
        abort = _abort() if isinstance(error, _LOST_WORKER) else None
        # `failures` aborts like this, with the failed worker's error as the message.
        if isinstance(abort, tf.errors.AbortedError):
            message = f"{lost_worker(watchdog.worker)} TensorFlow says: {abort.message}"
        elif abort or (was_waiting and isinstance(error, _LOST_WORKER)):
            message = watchdog.verdict or lost_worker(watchdog.worker)
        elif _letters:
            message = _letters.pop()
        else:
            raise
        raise WorkerError(message) from error
    finally:
        _reasons_to_look.discard(reason)


def fail_if_aborted() -> tf.Tensor:
    """Runs a collective with no partner, which fails only if the collectives have been aborted."""
    host = tf.config.list_logical_devices("CPU")[0].name
    return Group((host,), 1).run("sum", host, tf.zeros([1]))


def _abort() -> tf.errors.OpError | None:
    try:
        in_own_thread(fail_if_aborted)
    except _LOST_WORKER as error:
        return error
    return None


def watch_from_now_on() -> None:
    """Keeps the watchdog on for good, since exchanges in a user's own graph may run at any time."""
    _reasons_to_look.add("a user's graph")


def reported(message: str) -> str:
    """Keeps an error's message for `watching`, and returns the text for TensorFlow to raise."""
    _letters[:] = [message]
    if "a user's graph" in _reasons_to_look:  # No `watching` surrounds a user's graph.
        logging.getLogger(__name__).error(message)
    return f"WorkerError: {message}"


def lost_worker(worker: int, timeout: float | None = None) -> str:
    """Returns the error message for a worker that has lost touch with another."""
    restart = "Restart all workers, with `keras.callbacks.BackupAndRestore` to resume"
    if timeout is None:
        return (
            f"Worker {worker} lost touch with another worker, which has died or given up. See the "
            f"other workers' output. {restart}."
        )
    return (
        f"Worker {worker} lost touch with another worker, which has not answered within the "
        f"timeout of {timeout:g} seconds. See the other workers' output. {restart}, and raise "
        "`timeout` in `kxd.Options` or `hvd.init` if a worker is only slow."
    )
