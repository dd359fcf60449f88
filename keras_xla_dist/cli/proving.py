"""Runs the trials of `check`, on this machine's devices or as one worker of a job.

Each trial trains a small model with this package and with stock Keras on one device. It compares
the weights, inspects XLA's dump and times the step. `check` starts this file as a script, and reads
the results from its output as lines of JSON.
"""

import dataclasses
import faulthandler
import functools
import json
import os
import platform
import re
import statistics
import sys
import tempfile
import time
import traceback
import warnings
import zlib
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from keras_xla_dist.cli.trials import RESULT, TRIALS, Trial
from keras_xla_dist.core.comm.team import Team
from keras_xla_dist.core.devices import cards_of
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.explaining import explain
from keras_xla_dist.integration.checks import version_problem
from keras_xla_dist.integration.state.sharding import is_sharded, sharded_state
from keras_xla_dist.model import accelerate
from keras_xla_dist.options import Options
from keras_xla_dist.version import __version__

_ROWS_PER_REPLICA, _FEATURES, _CLASSES, _VOCABULARY = 16, 16, 4, 100_000
_ROUNDS, _TIMED_STEPS = 3, 10


class Bench:
    """Runs trials on this process's replicas, and keeps the baseline models for their timings."""

    def __init__(self, dump: Path, timeout: float) -> None:
        self._dump = dump
        self.strategy, self.hardware = _strategy()
        self.replicas = replicas = Replicas.of(self.strategy)
        self._team = Team(replicas.worker_count, replicas.worker_index, timeout)
        self._batch = _ROWS_PER_REPLICA * replicas.count
        self._settings = {"batch_size": self._batch, "shuffle": False, "verbose": 0}
        self._defaults: dict[Trial, keras.Model] = {}

    def why_not(self, trial: Trial) -> str | None:
        """Returns why this hardware cannot run `trial`, or None if it can."""
        if trial.options.compression == "bfloat16" and self.replicas.have_own_memory:
            return "GPUs cannot sum bfloat16"
        if trial.options.collective == "nccl":
            own = cards_of(self.replicas.devices)
            cards = {card for cards in self._team.gather_json(own, "GPUs") for card in cards}
            if len(cards) < self.replicas.count:
                return "NCCL needs a GPU for each replica"
        return None

    def run(self, trial: Trial) -> dict[str, Any]:
        """Runs a trial, and returns its problems, difference from one device and timings."""
        if trial.options.overlap is True and self.replicas.read_each_other("auto"):
            trial = dataclasses.replace(trial, options=Options(overlap=True, collective="ring"))
        x, y = self._data(trial)
        few = slice(3 * self._batch + trial.last_rows % self._batch)
        # SGD with momentum is linear in the gradient, so stock Keras is right even with slices.
        one_device = self._model(trial, None)
        with self.strategy.scope():
            ours = self._model(trial, trial.options)
        if trial.is_long:
            # A batch that the replicas cannot share evenly has a program of its own.
            sizes = self._batch, trial.last_rows % self._batch
            found = (explain(ours, x, y, batch_size=n, memory_limit=1024).memory for n in sizes)
            accelerate(ours, True, Options(memory_limit=max(m.total or 0 for m in found if m)))
        ours.set_weights(start := one_device.get_weights())
        one_device.fit(x[few], y[few], **self._settings)
        earlier = set(self._dump.iterdir())
        ours.fit(x[few], y[few], **self._settings)

        dumped = set(self._dump.glob("*before_optimizations.txt")) - earlier
        expected, actual = one_device.get_weights(), ours.get_weights()
        difference = _distance(actual, expected) / _distance(start, expected)
        problems = _flaws_in([path.read_text() for path in dumped])
        if not difference <= trial.tolerance:
            problems.append("The weights differ from one device's.")
        if trial.options.shard and not sharded_state(ours):
            problems.append("No optimizer state is sharded.")
        if trial.options.shard == "weights" and not any(map(is_sharded, ours.weights)):
            problems.append("No weight is sharded.")
        if trial.options.overlap is True and not self._overlaps(ours, x, y):
            problems.append("No gradient leaves during the backward pass.")
        if trial.is_long and not self._saves_memory(ours, x, y):
            problems.append("The step is not divided or recomputed to fit its limit.")
        if trial.is_padded and not self._skips_padding(ours, x, y):
            problems.append("The step runs at the full length of its rows.")
        reports = self._team.gather_json([problems, self._checksums(ours)], "trial")
        problems = [*dict.fromkeys(problem for own, _ in reports for problem in own)]
        if len({checksum for _, own in reports for checksum in own}) > 1:
            problems.append("The replicas' weights differ from each other.")
        figures = {
            "xla_modules": len(dumped),
            "difference": difference,
            "tolerance": trial.tolerance,
        }
        return {"problems": problems, **figures, **self._times(trial, ours)}

    def _data(self, trial: Trial) -> tuple[np.ndarray, np.ndarray]:
        generator, shape = np.random.default_rng(0), (self._batch * _TIMED_STEPS, _FEATURES)
        x = generator.normal(size=shape).astype("float32")
        if trial.has_table:
            x = generator.integers(0, 200, shape, dtype="int32") * (_VOCABULARY // 200)
        if trial.is_padded:
            x *= np.arange(_FEATURES) < generator.integers(2, _FEATURES // 4, (len(x), 1))
            x[:, 0] += 1  # No row is empty.
        return x, generator.integers(0, _CLASSES, len(x), dtype="int32")

    def _model(self, trial: Trial, options: Options | None) -> keras.Model:
        """Builds and compiles the trial's model, with stock Keras if `options` is None."""
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(trial.policy)
        width = 1024 if self.replicas.have_own_memory else 512  # Enough to be sent in stages.
        body = [layers.Dense(width, "tanh") for _ in range(5)]
        if trial.has_table:
            body = [layers.Embedding(_VOCABULARY, 16), layers.Flatten(), layers.Dense(32, "tanh")]
        if trial.is_padded:
            body = [layers.Embedding(_VOCABULARY, 16, mask_zero=True), *body[-1:]]
            body.append(layers.GlobalAveragePooling1D())
        if trial.is_long:
            blocks = [layers.Dense(units, "tanh") for units in (64, 64, 64, 16, 1024)]
            body = [layers.RepeatVector(128), *blocks, layers.Dense(8), layers.Flatten()]
        features = keras.Input((_FEATURES,), dtype="int32" if trial.has_table else "float32")
        head = layers.Dense(_CLASSES, "softmax", dtype="float32")
        # XLA dumps only what it compiles, and equal names would let trials share code.
        model = keras.Sequential([features, *body, head], name=trial.name)
        if options:
            accelerate(model, True, options)
        steps = 2 if trial.accumulates else None
        optimizer = keras.optimizers.SGD(0.02, momentum=0.9, gradient_accumulation_steps=steps)
        if trial.policy == "mixed_float16":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=256.0)
        model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=bool(options))
        return model

    def _overlaps(self, model: keras.Model, x: np.ndarray, y: np.ndarray) -> bool:
        report = explain(model, x, y, batch_size=self._batch, analyze_memory=False)
        return sum(part.kind == "exchange" for part in report.parts) > 1

    def _saves_memory(self, model: keras.Model, x: np.ndarray, y: np.ndarray) -> bool:
        memory = explain(model, x, y, batch_size=self._batch).memory
        return bool(memory and memory.fits and memory.plan and memory.plan.cost > 1)

    def _skips_padding(self, model: keras.Model, x: np.ndarray, y: np.ndarray) -> bool:
        padding = explain(model, x, y, batch_size=self._batch, analyze_memory=False).padding
        return bool(padding and padding.pieces and max(n for _, n in padding.pieces) < _FEATURES)

    def _checksums(self, model: keras.Model) -> list[int]:
        whole = (weight.value for weight in model.weights if not is_sharded(weight))
        copies = map(self.strategy.experimental_local_results, whole)
        by_replica = zip(*copies, strict=True)
        return [zlib.crc32(b"".join(w.numpy().tobytes() for w in own)) for own in by_replica]

    def _times(self, trial: Trial, ours: keras.Model) -> dict[str, Any]:
        """Times the model and its baseline in turns, so that a slow spell affects both."""
        models = [ours]
        plain = Trial("default", Options(), trial.has_table, trial.is_long, trial.is_padded)
        with self.strategy.scope():
            if trial.rival == "stock Keras":
                self._defaults[plain] = ours
                # Stock Keras cannot train across workers.
                models += [self._model(plain, None)] if self.replicas.worker_count == 1 else []
            else:
                if plain not in self._defaults:
                    self._defaults[plain] = self._model(plain, plain.options)
                models.append(self._defaults[plain])
        time_step = functools.partial(self._step_ms, *self._data(trial))
        rounds = [list(map(time_step, models)) for _ in range(_ROUNDS)]
        own, *rivals = map(statistics.median, zip(*rounds, strict=True))
        return {"step_ms": own, **({"rival": trial.rival, "rival_ms": rivals[0]} if rivals else {})}

    def _step_ms(self, x: np.ndarray, y: np.ndarray, model: keras.Model) -> float:
        """Returns milliseconds per step.

        It times the second of two epochs, since an epoch's end waits for the devices and a step
        does not.
        """
        ends = []
        clock = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: ends.append(time.perf_counter())
        )
        with warnings.catch_warnings(action="ignore"):
            model.fit(x, y, epochs=2, callbacks=[clock], **self._settings)
        return 1000 * (ends[1] - ends[0]) / _TIMED_STEPS


def _strategy() -> tuple[tf.distribute.Strategy, str]:
    """Returns a strategy with at least two replicas, and a description of the hardware.

    If there is only one device, it is split into two logical ones.
    """
    gpus = tf.config.list_physical_devices("GPU")
    details = map(tf.config.experimental.get_device_details, gpus)
    hardware = ", ".join(one.get("device_name", "GPU") for one in details) or "CPU"
    if "TF_CONFIG" in os.environ:
        return tf.distribute.MultiWorkerMirroredStrategy(), hardware
    if len(gpus) > 1:
        return tf.distribute.MirroredStrategy(), hardware
    part = tf.config.LogicalDeviceConfiguration(memory_limit=1024 if gpus else None)
    device = (gpus or tf.config.list_physical_devices("CPU"))[0]
    tf.config.set_logical_device_configuration(device, [part, part])
    devices = [f"{device.device_type}:{index}" for index in range(2)]
    return tf.distribute.MirroredStrategy(devices), f"logical devices on one {hardware}"


def _flaws_in(modules: list[str]) -> list[str]:
    flaws = []
    if not any(re.search(r"\bdot\(", module) for module in modules):
        flaws.append("XLA's dump holds no matrix product.")
    if not any("AssignAddVariableOp" in module or "SGD" in module for module in modules):
        flaws.append("XLA's dump holds no weight update.")
    if any(re.search(r"all-(reduce|gather)\(", module) for module in modules):
        flaws.append("XLA's dump holds a collective.")
    return flaws


def _distance(first: list[np.ndarray], second: list[np.ndarray]) -> float:
    return float(np.max([np.abs(a - b).max() for a, b in zip(first, second, strict=True)]))


def _versions() -> dict[str, str]:
    build = tf.sysconfig.get_build_info()
    return {
        "keras_xla_dist": __version__,
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "python": platform.python_version(),
        **{
            name: build[f"{name}_version"]
            for name in ("cuda", "cudnn")
            if f"{name}_version" in build
        },
    }


def main(folder: str, timeout: float, names: list[str]) -> None:
    def tell(**facts: Any) -> None:
        print(RESULT + json.dumps(facts), flush=True)
        # After the timeout, this prints a traceback and exits, even if Python is blocked.
        faulthandler.dump_traceback_later(timeout, exit=True)

    tell(versions=_versions())
    if problem := version_problem():
        raise RuntimeError(problem)
    dump = tempfile.mkdtemp(dir=folder)
    # XLA reads its flags once, when it is first used.
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={dump}"
    # TF32 rounds products to 10 bits, which would hide a real difference on recent GPUs.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    bench = Bench(Path(dump), 2 * timeout)
    replicas = bench.replicas
    devices = [device.rpartition("device:")[2] for device in replicas.devices]
    tell(devices=devices, workers=replicas.worker_count, hardware=bench.hardware)
    for trial in map(TRIALS.__getitem__, names):
        reason = bench.why_not(trial)
        tell(
            name=trial.name, **({"problems": [], "skipped": reason} if reason else bench.run(trial))
        )


if __name__ == "__main__":
    status = 1
    try:
        main(sys.argv[1], float(sys.argv[2]), sys.argv[3:])
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)  # A worker's orderly exit waits for the others, with no deadline.
