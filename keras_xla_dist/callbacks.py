"""Callbacks that show that XLA is on, and that training is sound.

They need a model that uses `DistributedXLAModel` or `accelerate`. What they log reaches
`History`, `CSVLogger` and `TensorBoard`, wherever those stand in the list of callbacks.
"""

import statistics
import threading
import time
import zlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_xla_dist.core.variables.sharded import ShardedVariable
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.fit import calls
from keras_xla_dist.integration.parts import trained_state
from keras_xla_dist.model import engine_of
from keras_xla_dist.report import bytes_per_step, report_on
from keras_xla_dist.words import counted, size_in_words

__all__ = ["GradientNorms", "ReplicaCheck", "XLAMonitor"]


class _EngineCallback(keras.callbacks.Callback):
    adds_logs = True
    kept_off_the_bar: tuple[str, ...] = ()  # The beginnings of the keys that `in_words` reports.

    def in_words(self, logs: dict[str, Any]) -> str:
        """Returns what the terminal shows of an epoch's logs, below the progress bar."""
        return ""

    @property
    def engine(self) -> Engine:
        engine = engine_of(self.model)
        if engine is None:
            raise ValueError(
                f"`{type(self).__name__}` needs a model that keras_xla_dist runs, on the "
                "TensorFlow backend. Use `model = kxd.accelerate(model)`."
            )
        return engine


class XLAMonitor(_EngineCallback):
    """Says what was compiled, and logs how fast training runs.

    Each epoch's logs get `step_time_ms` (the median, leaving out steps that compile),
    `examples_per_second`, `tokens_per_second` (without the padding, where that is skipped),
    `bytes_exchanged` (received by one replica in a step) and
    `compilations` (so far: one for each kind of step and shape of batch, and for each later step
    that meets a new branch or size). Where TensorFlow reports it, as on GPUs, `peak_memory_0`
    and so on are each replica's most bytes so far.

    Args:
        patience: Seconds between reminders that a compilation is still under way.
    """

    kept_off_the_bar = (
        *("step_time_ms", "examples_per_second", "tokens_per_second", "bytes_exchanged"),
        *("compilations", "peak_memory_"),
    )

    def __init__(self, patience: float = 15.0) -> None:
        super().__init__()
        if not patience > 0:
            raise ValueError(f"`patience` must be positive. Received: patience={patience!r}")
        self._patience = patience
        self._has_reported = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._tally = self.engine.tally
        if call := calls.current(self.engine):
            call.log.compile_listeners.append(self._on_compile)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._timings: list[tuple[float, int, int, bool]] = []
        self._first_steps, self._first_tokens = self._tally.steps, self._tally.tokens

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        tally = self._tally
        self._start = time.perf_counter(), tally.steps, tally.rows, tally.compilations

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        tally, (start, steps, rows, compilations) = self._tally, self._start
        seconds, has_compiled = time.perf_counter() - start, tally.compilations > compilations
        self._timings.append((seconds, tally.steps - steps, tally.rows - rows, has_compiled))
        if not self._has_reported:
            self._has_reported = True
            if tally.program is None:
                self._say("the step runs eagerly, without XLA.")
            else:
                headline = report_on(tally.program, "the train step").headline
                self._say(f"{headline}. It took {seconds:.1f} s the first time.")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        tally = self._tally
        timings = [timing for timing in self._timings if not timing[3]] or self._timings
        if not timings:
            return
        step_time = statistics.median(seconds / steps for seconds, steps, _, _ in timings)
        rows_per_step = sum(t[2] for t in timings) / sum(t[1] for t in timings)
        # All workers log the chief's figures, so that callbacks which read them decide alike.
        peaks = list(map(_peak_memory, self.engine.replicas.devices))
        if self.engine.has_peers:
            workers = self.engine.team.gather_json([step_time, peaks], "step time")
            step_time, peaks = workers[0][0], [peak for _, own in workers for peak in own]
        logs.update({f"peak_memory_{index}": peak for index, peak in enumerate(peaks) if peak})
        logs["step_time_ms"] = 1000 * step_time
        logs["examples_per_second"] = rows_per_step / step_time
        if tokens := tally.tokens - self._first_tokens:
            logs["tokens_per_second"] = tokens / (tally.steps - self._first_steps) / step_time
        logs["bytes_exchanged"] = bytes_per_step(tally.program) if tally.program else 0
        logs["compilations"] = tally.compilations

    def in_words(self, logs: dict[str, Any]) -> str:
        if "step_time_ms" not in logs:
            return ""
        rates = f"{logs['examples_per_second']:,.1f} examples"
        if tokens := logs.get("tokens_per_second"):
            rates += f" and {tokens:,.0f} real tokens"
        facts = [
            f"{logs['step_time_ms']:,.1f} ms a step",
            f"{rates} a second",
            f"{size_in_words(logs['bytes_exchanged'])} exchanged in a step",
            f"{counted(int(logs['compilations']), 'compilation')} so far",
        ]
        if peaks := [value for key, value in logs.items() if key.startswith("peak_memory_")]:
            # All logical CPUs of a process report the peak of the allocator that they share.
            whose = "on a GPU" if self.engine.replicas.have_own_memory else "in a process"
            facts.append(f"at most {size_in_words(max(peaks))} of tensors {whose}")
        return f"XLAMonitor: {', '.join(facts)}."

    def _on_compile(self, kind: str, change: str | None, done: threading.Event) -> None:
        verb = "compiled" if done.is_set() else "compiling"
        self._say(f"{verb} the {kind} step{f' again: {change}' if change else ''}.")

        def remind() -> None:
            start = time.perf_counter()
            while not done.wait(self._patience):
                self._say(f"still compiling, after {time.perf_counter() - start:.0f} s.")

        threading.Thread(target=remind, daemon=True).start()

    def _say(self, text: str) -> None:
        if self.engine.team.is_chief:
            print(f"XLAMonitor: {text}", flush=True)


class ReplicaCheck(_EngineCallback):
    """Stops training when replicas' copies of a variable differ, or are not finite.

    It prints the variable and the replica, and keeps that sentence in `problem`. Each epoch's
    logs get `replicas_ok`. A check copies the weights and the optimizer's state to the host.

    Args:
        every: The number of steps between checks. There is also one after each epoch.
    """

    kept_off_the_bar = ("replicas_ok",)

    def __init__(self, every: int = 100) -> None:
        super().__init__()
        if type(every) is not int or every < 1:
            raise ValueError(f"`every` must be an integer of 1 or more. Received: every={every!r}")
        self._every = every
        self.problem: str | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self.problem = None
        self._last_checked = self.engine.tally.steps

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.engine.tally.steps - self._last_checked >= self._every:
            self._check()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.problem is None:
            self._check()
        logs["replicas_ok"] = float(self.problem is None)

    def _check(self) -> None:
        engine = self.engine
        self._last_checked = engine.tally.steps
        variables = trained_state(self.model)
        # For each variable, each replica's checksum, or None if its copy is not finite.
        table = [_checksums(variable.value) for variable in variables]
        if engine.has_peers:
            workers = engine.team.gather_json(table, "replica check")
            table = [[value for own in row for value in own] for row in zip(*workers, strict=True)]
        for variable, sums in zip(variables, table, strict=True):
            if None in sums:
                self.problem = f"'{variable.path}' is not finite on replica {sums.index(None)}."
            elif len(set(sums)) > 1 and not isinstance(variable.value, ShardedVariable):
                replica = next(index for index, value in enumerate(sums) if value != sums[0])
                self.problem = f"'{variable.path}' differs on replica {replica} from replica 0."
            if self.problem:
                if engine.team.is_chief:
                    print(f"ReplicaCheck: {self.problem} Stopping training.", flush=True)
                self.model.stop_training = True
                return


class GradientNorms(_EngineCallback):
    """Logs norms that are computed inside the compiled step.

    `gradient_norm` is the global norm of the summed gradient, before clipping and without the
    loss scale. `weight_norm` is that of the weights that the step updates, before the update.
    `skipped_steps` counts the epoch's steps that loss scaling skipped. An epoch's norms are those
    of its last step that was not skipped.
    """

    kept_off_the_bar = ("skipped_steps",)

    def in_words(self, logs: dict[str, Any]) -> str:
        skipped = int(logs.get("skipped_steps", 0))
        return f"GradientNorms: loss scaling skipped {counted(skipped, 'step')}." if skipped else ""

    def on_train_begin(self, logs: Any = None) -> None:
        if self.engine.runs_eagerly:
            raise ValueError("`GradientNorms` measures the traced step. Turn `run_eagerly` off.")
        call = calls.current(self.engine)
        if call is None:
            raise ValueError(
                "`GradientNorms` works only in `fit`. Pass it in `fit(callbacks=...)`."
            )
        self._norms: list[Any] = []
        call.log.norms = self._norms

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._logs = {"gradient_norm": np.nan, "weight_norm": np.nan, "skipped_steps": 0.0}

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        while self._norms:
            norms = self._norms.pop(0)
            if norms["skipped"]:
                self._logs["skipped_steps"] += 1
            else:
                self._logs.update(
                    {name: float(norms[name]) for name in ("gradient_norm", "weight_norm")}
                )
        logs.update(self._logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs.update(self._logs)


def _peak_memory(device: str) -> int:
    try:
        return tf.config.experimental.get_memory_info(device)["peak"]
    except ValueError:  # The CPU's usual allocator keeps no statistics.
        return 0


def _checksums(variable: tf.Variable) -> list[int | None]:
    copies = [copy.numpy() for copy in getattr(variable, "values", [variable])]
    is_float = variable.dtype.is_floating
    return [
        None if is_float and not np.isfinite(copy).all() else zlib.crc32(copy.tobytes())
        for copy in copies
    ]
