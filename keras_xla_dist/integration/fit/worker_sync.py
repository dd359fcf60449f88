"""Keeps the workers in step during one call of `fit`, `evaluate` or `predict`.

It covers what happens outside the steps: comparing the workers' set-ups at the start, sharing flags
such as a request to stop, and leaving the call together.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from keras_xla_dist.core.comm import link, watchdog
from keras_xla_dist.integration.data.feed import Feed
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.workers import agreement, alignment

# Workers match their messages by order, which concurrent threads would mix up.
_one_thread = threading.RLock()


class WorkerSync:
    """Exchanges this worker's messages with the other workers during one call."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._uncompared: set[str] = set()
        self.feed: Feed | None = None  # The feed of the last training step.

    @contextlib.contextmanager
    def held(self, method: str, arguments: dict[str, Any]) -> Iterator[None]:
        """Checks on entry that the workers run the same job, and has them end a loop together."""
        engine, is_loop = self._engine, method != "batch"
        with contextlib.nullcontext() if method == "fit" else _alone():
            if is_loop or not engine.has_met_workers:
                alignment.share_learning_rates(engine)
                agreement.require_same_setup(engine, method, arguments)
                link.measure(engine.replicas, engine.options)
                if not engine.has_met_workers:
                    engine.agree_on_memory()
                engine.note_meeting()
                engine.changes.doubts_all, self._uncompared = True, {"train", "test", "predict"}
            engine.changes.survey(engine.model)
            with watchdog.watching():
                yield
            if is_loop:  # So that the chief's files exist when any worker goes on.
                alignment.ride_with(engine, functools.partial(engine.team.any, topic="end"))
            engine.changes.is_due = True

    def must_compare(self, kind: str) -> bool:
        """Returns True, only once, if the workers have yet to compare this kind of step."""
        must = kind in self._uncompared
        self._uncompared.discard(kind)
        return must

    def any(self, flags: Sequence[bool], before_a_step: bool) -> list[bool]:
        """Returns whether any worker has set each flag, and makes the workers' variables equal."""
        engine = self._engine
        if before_a_step and self.feed:
            return alignment.ride_with(engine, self.feed.announce_next, flags)
        return alignment.ride_with(engine, functools.partial(engine.team.any, topic="stop"), flags)

    def announced(self, feed: Feed) -> Feed:
        """Announces a new feed's first batch, and makes the workers' variables equal on the way."""
        if self._engine.has_peers:
            alignment.ride_with(self._engine, feed.announce_next)
        return feed


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    if not _one_thread.acquire(blocking=False):
        raise RuntimeError(
            "Another thread is running a model across the workers, and they could not tell the two "
            "calls apart. Call `fit`, `evaluate` and `predict` from one thread."
        )
    try:
        yield
    finally:
        _one_thread.release()
