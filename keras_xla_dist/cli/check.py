"""Proves on this machine's devices that a step is compiled and matches one device."""

import dataclasses
import json
import os
import platform
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from keras_xla_dist.errors import NotCompilableError, WorkerError
from keras_xla_dist.integration.checks import version_problem
from keras_xla_dist.integration.state.sharding import sharded_state
from keras_xla_dist.model import accelerate
from keras_xla_dist.options import Options
from keras_xla_dist.version import __version__

_ROWS_PER_REPLICA = 16
_CLASSES = 4
_TIMED_STEPS = 60


@dataclasses.dataclass(frozen=True)
class _Trial:
    name: str
    body: Callable[[], list[keras.Layer]]
    vocabulary: int = 0  # 0 for float inputs.
    policy: str = "float32"
    # The largest difference in a weight that passes, as a fraction of the largest change that
    # training made. A replica's gradient lost or counted twice gives 0.1 or more.
    tolerance: float = 1e-3
    options: Options = dataclasses.field(default_factory=Options)


def _dense_layers() -> list[keras.Layer]:
    return [layers.Dense(128, "tanh") for _ in range(4)]


def _sparse_layers() -> list[keras.Layer]:
    return [layers.Embedding(100_000, 16), layers.Flatten(), layers.Dense(32, "tanh")]


_TRIALS = (
    _Trial("dense", _dense_layers),
    _Trial("sparse", _sparse_layers, vocabulary=100_000),
    _Trial("mixed precision", _dense_layers, policy="mixed_float16", tolerance=3e-2),
    _Trial("sharded", _dense_layers, options=Options(shard="optimizer")),
)


def check(as_json: bool) -> int:
    """Prints the results, and returns the exit status."""
    with tempfile.TemporaryDirectory() as dump:
        # XLA reads its flags once, when it is first used.
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={dump}"
        # TF32 rounds products to 10 bits, which would hide a real difference on recent GPUs.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        devices, description = _devices()
        report: dict[str, Any] = {
            "versions": {
                "keras_xla_dist": __version__,
                "tensorflow": tf.__version__,
                "keras": keras.__version__,
                "python": platform.python_version(),
            },
            "devices": devices,
            "hardware": description,
            "checks": [],
        }
        say = (lambda text: None) if as_json else lambda text: print(text, flush=True)
        say(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
        say(f"Replicas: {', '.join(devices)} ({description})\n")
        strategy = tf.distribute.MirroredStrategy(devices)
        for trial in _TRIALS:
            result = _attempt(trial, strategy, Path(dump))
            report["checks"].append(result)
            say(_line(result))
    report["passed"] = all(result["passed"] for result in report["checks"])
    say("\nAll checks passed." if report["passed"] else "\nFAILED. Add --json for a bug report.")
    if as_json:
        print(json.dumps(report, indent=2))
    return 0 if report["passed"] else 1


def _devices() -> tuple[list[str], str]:
    """Returns at least two devices, splitting one if it has to."""
    gpus = tf.config.list_physical_devices("GPU")
    names = [
        tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in gpus
    ]
    if len(gpus) > 1:
        return [f"GPU:{index}" for index in range(len(gpus))], ", ".join(names)
    part = tf.config.LogicalDeviceConfiguration(memory_limit=1024 if gpus else None)
    device = (gpus or tf.config.list_physical_devices("CPU"))[0]
    tf.config.set_logical_device_configuration(device, [part, part])
    description = f"logical devices on one {names[0] if gpus else 'CPU'}"
    return [f"{device.device_type}:{index}" for index in range(2)], description


def _attempt(trial: _Trial, strategy: tf.distribute.Strategy, dump: Path) -> dict[str, Any]:
    result: dict[str, Any] = {"name": trial.name, "problems": []}
    if keras.backend.backend() != "tensorflow" or version_problem():
        result["problems"].append(version_problem() or "Set KERAS_BACKEND=tensorflow.")
    else:
        try:
            _run(trial, strategy, dump, result)
        except (tf.errors.OpError, NotCompilableError, WorkerError) as error:  # A device's.
            result["problems"].append(f"{type(error).__name__}: {error}")
    return {**result, "passed": not result["problems"]}


def _run(
    trial: _Trial, strategy: tf.distribute.Strategy, dump: Path, result: dict[str, Any]
) -> None:
    batch = _ROWS_PER_REPLICA * strategy.num_replicas_in_sync
    generator = np.random.default_rng(0)
    shape = batch * _TIMED_STEPS, 16
    x = generator.normal(size=shape).astype("float32")
    if trial.vocabulary:
        x = generator.integers(0, 200, shape, dtype="int32") * (trial.vocabulary // 200)
    y = generator.integers(0, _CLASSES, len(x), dtype="int32")
    few = 3 * batch - 1  # The last batch does not divide evenly.
    settings = {"batch_size": batch, "shuffle": False, "verbose": 0}

    # SGD with momentum is linear in the gradient, so stock Keras is right even with slices.
    one_device = _model(trial, x, lambda model: model, jit_compile=False)
    start = one_device.get_weights()
    with strategy.scope():
        ours, stock = (
            _model(trial, x, lambda model: accelerate(model, True, trial.options), True),
            _model(trial, x, lambda model: model, False),
        )
    ours.set_weights(start)
    one_device.fit(x[:few], y[:few], **settings)
    earlier = set(dump.iterdir())
    ours.fit(x[:few], y[:few], **settings)

    modules = [p.read_text() for p in set(dump.glob("*before_optimizations.txt")) - earlier]
    result["xla_modules"] = len(modules)
    if not any(re.search(r"\bdot\(", module) for module in modules):
        result["problems"].append("XLA's dump holds no matrix product.")
    if not any("AssignAddVariableOp" in module or "SGD" in module for module in modules):
        result["problems"].append("XLA's dump holds no weight update.")
    if any(re.search(r"all-(reduce|gather)\(", module) for module in modules):
        result["problems"].append("XLA's dump holds a collective.")

    expected = one_device.get_weights()
    result["difference"] = _distance(ours.get_weights(), expected) / _distance(start, expected)
    result["tolerance"] = trial.tolerance
    if not result["difference"] <= trial.tolerance:
        result["problems"].append("The weights differ from one device's.")
    copies = (strategy.experimental_local_results(weight.value) for weight in ours.weights)
    if not all(np.array_equal(copy, own[0]) for own in copies for copy in own):
        result["problems"].append("The replicas' weights differ from each other.")

    if trial.options.shard and not sharded_state(ours):
        result["problems"].append("No optimizer state is sharded.")

    result["step_ms"] = _step_ms(ours, x, y, settings)
    with warnings.catch_warnings(action="ignore"):
        result["stock_step_ms"] = _step_ms(stock, x, y, settings)


def _model(
    trial: _Trial, x: np.ndarray, wrap: Callable[[Any], Any], jit_compile: bool
) -> keras.Model:
    keras.config.set_dtype_policy(trial.policy)
    head = layers.Dense(_CLASSES, "softmax", dtype="float32")
    model = wrap(
        keras.Sequential([keras.Input(x.shape[1:], dtype=str(x.dtype)), *trial.body(), head])
    )
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
    if trial.policy == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=256.0)
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=jit_compile)
    return model


def _distance(first: list[np.ndarray], second: list[np.ndarray]) -> float:
    return float(np.max([np.abs(a - b).max() for a, b in zip(first, second, strict=True)]))


def _step_ms(model: keras.Model, x: np.ndarray, y: np.ndarray, settings: dict[str, Any]) -> float:
    times = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: times.append(time.perf_counter())
    )
    model.fit(x, y, callbacks=[clock], **settings)
    return 1000 * statistics.median(np.diff(times).tolist())


def _line(result: dict[str, Any]) -> str:
    line = f"{'ok  ' if result['passed'] else 'FAIL'} {result['name']:<16}"
    if "stock_step_ms" in result:
        ours, stock = result["step_ms"], result["stock_step_ms"]
        line += (
            f"{result['xla_modules']} XLA modules; off one device by {result['difference']:.0e} of "
            f"the update; {ours:.1f} ms a step, stock Keras {stock:.1f} ms ({stock / ours:.1f}x)"
        )
    return "\n     ".join([line, *result["problems"]])
