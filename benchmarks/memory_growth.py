"""Plans the small Llama with LoRA under one limit, at ten times the layers and the rows."""

import dataclasses
import time
from typing import Any
from unittest import mock

import keras

import keras_xla_dist as kxd
from benchmarks.frameworks import tensorflow_strategy
from benchmarks.suites.memory import JOBS, TIGHT_BYTES
from keras_xla_dist.core.run.fitting import Fitting
from keras_xla_dist.core.run.trials import Trial


def timed(owner: type, name: str, calls: list[Any]) -> Any:
    original = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        start, result = time.perf_counter(), original(*args, **kwargs)
        calls.append((time.perf_counter() - start, result))
        return result

    return mock.patch.object(owner, name, call)


def measure(strategy: Any, **sizes: int) -> None:
    job = dataclasses.replace(JOBS["llama-lora"], **sizes)
    with strategy.scope():
        model = kxd.accelerate(job.model())
        model.compile(keras.optimizers.AdamW(), weighted_metrics=None)
    limit, whole, compiles = 4 * model.count_params() + TIGHT_BYTES, [], []
    with timed(Fitting, "preview", whole), timed(Trial, "scratch_bytes", compiles):
        memory = kxd.explain(model, *job.data(), batch_size=job.rows, memory_limit=limit).memory
    seconds, in_xla = (sum(seconds for seconds, _ in calls) for calls in (whole, compiles))
    fitted = whole[-1][1]  # A step that needs sharding is planned again.
    estimate = fitted.room.resident + fitted.planner.estimated(fitted.decision.choice).peak
    print(
        f"{job.layers} layers, {job.rows} rows: limit {limit / 1e6:.0f} MB, XLA's total "
        f"{memory.total / 1e6:.0f} MB, estimate {estimate / 1e6:.0f} MB. Planning "
        f"{seconds - in_xla:.1f} s, and {in_xla:.0f} s in {len(compiles)} compilations.",
        memory.plan,
        flush=True,
    )


if __name__ == "__main__":
    two_cpus = tensorflow_strategy("kxd", 2)
    for sizes in ({}, {"rows": 80}, {"layers": 60}):
        measure(two_cpus, **sizes)
