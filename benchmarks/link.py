"""Times two workers over a free and a throttled link, by their overlap and compression.

python -m benchmarks.link

It needs Linux, `unshare`, `ip` and `tc`, and throttles loopback in a network namespace of its own.
The rate makes the exchange take two thirds of an unthrottled step, as the backward pass does. Each
link gets a job of its own, since `overlap="auto"` measures it once in a process.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.race import environment

ROUNDS, STEPS, BATCH, WIDTH, BLOCKS = 5, 4, 2048, 512, 8
VARIANTS: dict[str, dict[str, Any]] = {
    "overlap=False": {"overlap": False},
    "overlap=True": {"overlap": True},
    'overlap="auto"': {},
    'compression="float16"': {"compression": "float16"},
    'compression="bfloat16"': {"compression": "bfloat16"},
}


def work(link: str, rate_file: Path) -> None:
    import keras
    import numpy as np
    import tensorflow as tf

    import keras_xla_dist as kxd
    from benchmarks.suites.workloads import Workload, mlp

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
        if link == "Free" and "compression" in options:
            continue
        with strategy.scope():
            models[name] = kxd.accelerate(
                workload.model(keras), distribute_options=kxd.Options(**options)
            )
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            models[name].compile(workload.make_optimizer(keras), loss)
        step_seconds(name)
    times: dict[str, list[float]] = {name: [] for name in models}
    for _, name in itertools.product(range(ROUNDS), models):
        times[name].append(step_seconds(name))
    if not is_chief:
        return
    plain = times["overlap=False"]
    for name, own in times.items():
        ratios = [a / b for a, b in zip(own, plain, strict=True)]
        print(
            f"| {link} | `{name}` | {1000 * statistics.median(own):.0f} | "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) |"
        )
    # Both directions share loopback's queue.
    rate = 2 * 4 * models["overlap=False"].count_params() / (statistics.median(plain) * 2 / 3)
    rate_file.write_text(str(int(rate)))


def on_both_links() -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        launch = [sys.executable, "-m", "keras_xla_dist", "launch", "-n", "2", __file__]
        rate_file = Path(folder, "rate")
        subprocess.run([*launch, "Free", str(rate_file)], check=True)
        rate = int(rate_file.read_text())
        print(f"Throttled to {rate / 1e6:.0f} MB/s for both directions together", flush=True)
        limits = f"tc qdisc add dev lo root tbf rate {rate}bps burst 256kb latency 2s"
        subprocess.run(limits.split(), check=True)
        subprocess.run([*launch, "Throttled", str(rate_file)], check=True)


if __name__ == "__main__":
    if "TF_CONFIG" in os.environ:
        work(sys.argv[1], Path(sys.argv[2]))
    else:
        inside = "from benchmarks import link; link.on_both_links()"
        sys.exit(
            subprocess.call(["unshare", "-rn", sys.executable, "-c", inside], env=environment())
        )
