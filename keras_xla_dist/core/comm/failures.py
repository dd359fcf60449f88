"""Keeps replicas from waiting in a collective for a replica that has failed.

If a step fails on only some devices or workers, the collectives are aborted with that error's
message, so that the others raise too.
"""

import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.errors import WorkerError

T = TypeVar("T")
# An abort is permanent, so the others first get these seconds to finish, or to fail too.
_PATIENCE_FOR_DEVICES, _PATIENCE_FOR_WORKERS = 2, 5
_LONGEST_QUOTE = 2000
_failed_steps = itertools.count()


def side_by_side(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Runs each device's eager call in a thread, since a collective waits for all of them."""
    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        attempts = [pool.submit(call) for call in calls]
        ended, _ = concurrent.futures.wait(attempts, None, concurrent.futures.FIRST_EXCEPTION)
        errors = (attempt.exception() for attempt in attempts if attempt in ended)
        if error := next(filter(None, errors), None):
            if concurrent.futures.wait(attempts, _PATIENCE_FOR_DEVICES).not_done:
                obituary = _obituary("A replica", error, "the process")
                tf_private.context().abort_collective_ops(tf.errors.ABORTED, obituary)
            raise error
    return [attempt.result() for attempt in attempts]


@contextlib.contextmanager
def on_all_workers(replicas: Replicas) -> Iterator[None]:
    """Surrounds a step. If it fails on some workers only, the others fail with that error."""
    try:
        yield
    except WorkerError:  # Every worker has this error already.
        raise
    except Exception as error:
        if replicas.worker_count > 1 and not _fails_everywhere():
            _tell_workers(replicas, error)
        raise


@contextlib.contextmanager
def around_a_graph(replicas: Replicas) -> Iterator[None]:
    """Surrounds a graph's call, and aborts all workers' collectives if the graph fails.

    An error cancels the graph's collectives halfway, and the next step might receive what they left
    behind.
    """
    try:
        yield
    except tf.errors.OpError as error:
        # `OutOfRangeError` is the end of the data, which comes before any exchange.
        if replicas.worker_count > 1 and not isinstance(error, tf.errors.OutOfRangeError):
            _tell_workers(replicas, error)
        raise


def _tell_workers(replicas: Replicas, error: Exception) -> None:
    """Aborts the collectives of all workers."""
    obituary = _obituary(f"Worker {replicas.worker_index}", error, "all workers")
    with contextlib.suppress(tf.errors.OpError):  # Another worker may have been first.
        tf_private.context().report_error_to_cluster(tf.errors.ABORTED, obituary)
    tf_private.context().abort_collective_ops(tf.errors.ABORTED, obituary)


def _fails_everywhere() -> bool:
    meeting = f"kxd failed step {next(_failed_steps)}"
    try:
        tf_private.context().wait_at_barrier(meeting, 1000 * _PATIENCE_FOR_WORKERS)
    except tf.errors.OpError:
        return False
    return True


def _obituary(subject: str, error: BaseException, what_to_restart: str) -> str:
    return (
        f"{subject} failed in the middle of a step, so no exchange works any more. Restart "
        f"{what_to_restart}. Its error was {type(error).__name__}: {str(error)[:_LONGEST_QUOTE]}"
    )
