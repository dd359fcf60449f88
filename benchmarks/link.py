"""Times two workers over a throttled link, with and without overlap and compression.

python benchmarks/link.py

It needs Linux, `unshare`, `ip` and `tc`, and throttles loopback in a network namespace of its own.
The rate makes the exchange take two thirds of an unthrottled step, as the backward pass does.
"""

import os
import statistics
import subprocess
import sys
import time
from typing import Any

ROUNDS, STEPS, BATCH, WIDTH, BLOCKS = 5, 4, 2048, 512, 8
VARIANTS: dict[str, dict[str, Any]] = {
    "no overlap": {"overlap": False},
    "overlap": {},
    "float16": {"compression": "float16"},
    "bfloat16": {"compression": "bfloat16"},
}


def throttle(bytes_per_second: float | None) -> None:
    limits = f"tbf rate {int(bytes_per_second or 0)}bps burst 256kb latency 2s"
    command = f"add dev lo root {limits}" if bytes_per_second else "del dev lo root"
    subprocess.run(["tc", "qdisc", *command.split()], check=True)


def work() -> None:
    import keras
    import numpy as np
    import tensorflow as tf
    from workloads import Workload, mlp

    import keras_xla_dist as kxd

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    is_chief = strategy.cluster_resolver.task_id == 0
    workload = Workload(lambda layers, x: mlp(layers, x, BLOCKS), (WIDTH,), BATCH, 1 + STEPS)
    data, models = workload.data(), {}

    def step_seconds(name: str) -> float:
        ends = []
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
        )
        models[name].fit(*data, batch_size=BATCH, shuffle=False, verbose=0, callbacks=[clock])
        return float(np.mean(np.diff(ends)))

    for name, options in VARIANTS.items():
        with strategy.scope():
            models[name] = kxd.accelerate(
                workload.model(keras), distribute_options=kxd.Options(**options)
            )
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            models[name].compile(workload.make_optimizer(keras), loss)
        step_seconds(name)
    # Both directions share loopback's queue.
    rate = 2 * 4 * models["overlap"].count_params() / (step_seconds("no overlap") * 2 / 3)

    times: dict[str, list[float]] = {}
    for _ in range(ROUNDS):
        for name in ("no overlap", "overlap"):
            times.setdefault(f"{name}, unthrottled", []).append(step_seconds(name))
        if is_chief:
            throttle(rate)
        for name in VARIANTS:
            times.setdefault(name, []).append(step_seconds(name))
        if is_chief:
            throttle(None)
    if is_chief:
        print(f"Link: {rate / 1e6:.0f} MB/s for both directions together")
        for name, own in times.items():
            ratios = [a / b for a, b in zip(own, times["no overlap"], strict=True)]
            print(
                f"| {name} | {1000 * statistics.median(own):.0f} | "
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) |"
            )


if __name__ == "__main__":
    if "TF_CONFIG" in os.environ:
        work()
    else:
        inside = 'ip link set lo up && exec "$@"'
        launch = [sys.executable, "-m", "keras_xla_dist", "launch", "-n", "2", __file__]
        sys.exit(subprocess.call(["unshare", "-rn", "sh", "-c", inside, "sh", *launch]))
