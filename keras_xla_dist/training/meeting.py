"""Keeps the worker processes of a job in step during one call, outside the steps themselves."""

import contextlib
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.communication import watchdog
from keras_xla_dist.core.communication.transport import Transport
from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.training import agreement, sharding
from keras_xla_dist.training.data.feed import Feed
from keras_xla_dist.training.engine import Engine
from keras_xla_dist.training.parts import generators_of, trained_state

# Workers match their messages by order, which threads would shuffle.
_one_thread = threading.RLock()


class Meeting:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._must_align = False
        self._uncompared: set[str] = set()
        self.feed: Feed | None = None  # Of the last training step.

    @contextlib.contextmanager
    def held(self, method: str, arguments: dict[str, Any]) -> Iterator[None]:
        """Checks that the workers run the same job, and has them leave together."""
        engine, is_loop = self._engine, method != "batch"
        with contextlib.nullcontext() if method == "fit" else _alone():
            if is_loop or not engine.has_met_workers:
                agreement.require_same_setup(engine, method, arguments)
                engine.note_meeting()
                self._must_align, self._uncompared = True, {"train", "test", "predict"}
            with watchdog.watching():
                yield
            if is_loop:  # So that the chief's files exist when any worker goes on.
                engine.team.any([False], "end")

    def must_compare(self, kind: str) -> bool:
        """Whether a kind of step has yet to be compared with the others'. Says yes only once."""
        must = kind in self._uncompared
        self._uncompared.discard(kind)
        return must

    def any(self, flags: Sequence[bool], before_a_step: bool) -> list[bool]:
        """Returns whether any worker has each flag."""
        if before_a_step and self.feed:
            return self.feed.announce_next(flags)
        return self._engine.team.any(flags, "stop")

    def align(self, again: bool = False) -> None:
        """Gives every worker the chief's weights, optimizer state and seeds."""
        if not self._must_align and not again:
            return
        self._must_align, engine = False, self._engine
        seeds = [g.state for g in (engine.step_generator, *generators_of(engine.model))]
        values = [variable.value for variable in trained_state(engine.model) + seeds]
        mirrored = [value for value in values if isinstance(value, tf_private.DistributedVariable)]
        checksums = [zlib.crc32(variable.values[0].numpy().tobytes()) for variable in mirrored]
        everyones = engine.team.gather_json(checksums, "checksums")
        engine.team.require_same({"numbers of variables": len(values)})
        for sharded in sharding.sharded_state(engine.model):
            sharded.align()
        transport = Transport(engine.replicas, engine.options)
        for variable, sums in zip(mirrored, zip(*everyones, strict=True), strict=True):
            if len(set(sums)) == 1:
                continue
            # The chief's first replica adds its value, and all the others add zero.
            wire = tf.float64 if variable.dtype == tf.float64 else tf.float32
            value = tf.cast(variable.values[0], wire if variable.dtype.is_floating else tf.int64)
            parts = [tf.zeros_like(value)] * len(engine.replicas.devices)
            if engine.team.is_chief:
                parts[0] = value
            for copy, total in zip(variable.values, transport.sum(parts), strict=True):
                copy.assign(tf.cast(total, variable.dtype))


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    if not _one_thread.acquire(blocking=False):
        raise RuntimeError(
            "Another thread is running a model across the workers, and they could not tell the two "
            "calls apart. Call `evaluate`, `predict` and their kin from one thread."
        )
    try:
        yield
    finally:
        _one_thread.release()
