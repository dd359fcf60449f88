"""Keeps the worker processes of a job in step, outside the steps themselves."""

import contextlib
import dataclasses
import math
import signal
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from keras_xla_dist.core.running.transport import Transport
from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.training import seeds
from keras_xla_dist.training.backups import SharedBackup
from keras_xla_dist.training.feed import Feed
from keras_xla_dist.training.optimizers import optimizers_of

if TYPE_CHECKING:
    from keras_xla_dist.training.engine import Engine

_CHIEF_ONLY = (
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.TensorBoard,
)


@contextlib.contextmanager
def meeting(engine: "Engine") -> Iterator[None]:
    """Checks that the workers run the same job, and has them leave together."""
    is_single_batch = engine.activity == "batch"
    if not is_single_batch or not engine.has_met_workers:
        engine.team.require_same(_facts(engine))
        engine.has_met_workers = engine.must_align_workers = engine.must_compare_workers = True
    with engine.team.watching():
        yield
    if not is_single_batch:
        engine.team.any([False], "end")  # So that the chief's files exist when any worker goes on.


def align_variables(engine: "Engine") -> None:
    """Gives every worker the chief's weights, optimizer state and seeds."""
    model, replicas = engine.model, engine.replicas
    variables = [
        *model.weights,
        *(variable for optimizer in optimizers_of(model) for variable in optimizer.variables),
        *(g.state for g in (engine.step_generator, *seeds.generators_of(model))),
    ]
    mirrored = [v.value for v in variables if isinstance(v.value, tf_private.DistributedVariable)]
    checksums = [zlib.crc32(variable.values[0].numpy().tobytes()) for variable in mirrored]
    everyones = engine.team.gather_json(checksums, "checksums")
    engine.team.require_same({"numbers of variables": len(checksums)})
    transport = Transport(replicas, engine.options)
    for variable, sums in zip(mirrored, zip(*everyones, strict=True), strict=True):
        if len(set(sums)) == 1:
            continue
        # The chief's first replica adds its value, and all the others add zero.
        wire = tf.float64 if variable.dtype == tf.float64 else tf.float32
        value = tf.cast(variable.values[0], wire if variable.dtype.is_floating else tf.int64)
        parts = [tf.zeros_like(value)] * len(replicas.devices)
        if engine.team.is_chief:
            parts[0] = value
        for copy, total in zip(variable.values, transport.sum(parts), strict=True):
            copy.assign(tf.cast(total, variable.dtype))


def read_metric(engine: "Engine", original: Callable[[Any], Any], variable: Any) -> Any:
    """Sums a metric's copies on the host: quicker than a collective, and within the timeout."""
    is_ours = variable.distribute_strategy is engine.replicas.strategy and tf.executing_eagerly()
    if not is_ours or variable.aggregation != tf.VariableAggregation.SUM:
        return original(variable)
    total = local_metric(original, variable)
    if engine.replicas.worker_count == 1:
        return total
    return tf.add_n([part for (part,) in engine.team.gather_tensors([total], "metric")])


def local_metric(original: Callable[[Any], Any], variable: Any) -> tf.Tensor:
    """Sums this worker's copies. The chief's hold the whole of a metric's state."""
    return tf.constant(sum(copy.numpy() for copy in variable.values), variable.dtype)


def arrange_callbacks(
    engine: "Engine", callbacks: list[Any], cleanup: contextlib.ExitStack
) -> list[Any]:
    if not engine.team.is_chief:
        callbacks = [callback for callback in callbacks if not isinstance(callback, _CHIEF_ONLY)]
    if not engine.is_training:
        return callbacks
    progress = _Progress(engine)
    backups = [
        cleanup.enter_context(SharedBackup(engine, callback, progress.position).active())
        for callback in callbacks
        if isinstance(callback, keras.callbacks.BackupAndRestore)
    ]
    stop = _StopTogether(engine, backups)
    if threading.current_thread() is threading.main_thread():
        previous = signal.signal(signal.SIGTERM, stop.on_sigterm)
        cleanup.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)
    return [progress, *callbacks, stop]


class _Progress(keras.callbacks.Callback):
    """Knows where training would go on from."""

    def __init__(self, engine: "Engine") -> None:
        super().__init__()
        self._engine = engine
        self._position = 0, 0

    def position(self) -> tuple[int, int]:
        """Returns the epoch, and how many of its steps are done."""
        return self._position

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._engine.epoch = epoch
        self._steps_before_epoch = self._engine.activity_log.steps - self._engine.steps_to_skip

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._position = (
            self._engine.epoch,
            self._engine.activity_log.steps - self._steps_before_epoch,
        )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._position = epoch + 1, 0


class _StopTogether(keras.callbacks.Callback):
    """Stops all workers after the same step, when a callback or SIGTERM stops one."""

    def __init__(self, engine: "Engine", backups: list[SharedBackup]) -> None:
        super().__init__()
        self._engine = engine
        self._backups = backups
        self._is_terminated = False

    def on_sigterm(self, number: int, frame: Any) -> None:
        self._is_terminated = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        has_next = batch + 1 < (self.params["steps"] or math.inf)
        self._agree(self._engine.feed if has_next else None)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._agree(None)

    def _agree(self, feed: Feed | None) -> None:
        team, model = self._engine.team, self._engine.model
        flags = [bool(model.stop_training), self._is_terminated]
        stops, is_terminated = feed.announce_next(flags) if feed else team.any(flags, "stop")
        if stops:
            model.stop_training = True
        if is_terminated:
            for backup in self._backups:
                backup.save()
            team.any([False], "backup written")
            raise SystemExit(128 + signal.SIGTERM)


def _facts(engine: "Engine") -> dict[str, Any]:
    model = engine.model
    options = dataclasses.asdict(engine.options)
    del options["timeout"]
    return {
        "calls": engine.activity,
        "options": options,
        "models' weights": [
            f"{w.dtype}{list(w.shape)}, trainable={w.trainable}" for w in model.weights
        ],
        "models' layers": [
            _without_names([type(layer).__name__, getattr(layer, "activation", None)])
            for layer in model._flatten_layers(include_self=False)
        ],
        "models' optimizers": [
            _without_names({"class": type(optimizer).__name__, **optimizer.get_config()})
            for optimizer in optimizers_of(model)
        ],
        "values of steps_per_execution": model.steps_per_execution,
    }


def _without_names(value: Any) -> Any:
    """Drops what differs between equal models: generated names and addresses."""
    if isinstance(value, dict):
        return {
            k: _without_names(v) for k, v in value.items() if k not in ("name", "shared_object_id")
        }
    if isinstance(value, list):
        return [_without_names(item) for item in value]
    return getattr(value, "__name__", type(value).__name__) if callable(value) else value
