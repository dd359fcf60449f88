"""Measures sharding across worker processes, on Linux.

python -m benchmarks.sharded_workers tables     # one large table, on more and more workers
python -m benchmarks.sharded_workers capped     # four workers, each too small for the whole job
"""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import results
from benchmarks.frameworks import forget_peak, megabytes
from benchmarks.race import environment
from benchmarks.suites.sharding import JOBS, REPLICAS

WIDTH, ROWS, IDS, WARM_UP, STEPS = 16, 256, 16, 3, 10
# Rows of the table, workers, and how the ids are drawn.
TABLES = [
    (10**7, 1, "uniform"),
    (10**7, 2, "uniform"),
    (10**7, 4, "uniform"),
    (10**6, 4, "uniform"),
    (10**7, 4, "skewed"),
]
LLAMA = JOBS["llama-100m"]
CAP = 2_500_000_000  # On each worker, beside its imports.


def on_workers(count: int, *arguments: object) -> list[dict[str, float]] | None:
    """Returns each worker's figures, or None if the job has failed."""
    command = [sys.executable, "-m", "keras_xla_dist", "launch", "-n", count, __file__, *arguments]
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=environment()
    )
    lines = [line.partition("RESULT")[2] for line in done.stdout.splitlines() if "RESULT" in line]
    if done.returncode:
        errors = re.findall(r".*(?:Error|alloc|memory).*", done.stdout + done.stderr)
        print(f"{arguments} failed:", *errors[:5], sep="\n", file=sys.stderr)
    return None if done.returncode else list(map(json.loads, lines))


def tables() -> None:
    rows = []
    for length, count, draw in TABLES:
        workers = on_workers(count, "table", length, draw)
        assert workers
        memory, times = ([own[name] for own in workers] for name in ("peak_mb", "cpu_ms"))
        cells = (
            f"{max(memory):.0f}",
            "-".join(dict.fromkeys(f"{ms:.0f}" for ms in (min(times), max(times)))),
        )
        rows.append(
            [f"{length:,}", str(count), draw, *cells, f"{workers[0]['sent_kb'] / count:.0f}"]
        )
    head = ["Rows", "Workers", "Ids", "Peak while training, MB", "CPU time of a step, ms"]
    print(results.markdown([*head, "Sent in a step, kB"], rows))


def capped() -> None:
    with tempfile.TemporaryDirectory() as folder:
        whole, first, second = (
            on_workers(REPLICAS, "llama", mode, folder) for mode in ("whole", "saves", "resumes")
        )
    print(f"The cap is {CAP / 1e6:.0f} MB. The unsharded job {'ran' if whole else 'failed'}.")
    assert first and second
    print(f"Sharded, a worker's peak is {max(own['peak_mb'] for own in first + second):.0f} MB.")
    print(f"The next loss is {first[0]['loss']:.6f}, and {second[0]['loss']:.6f} after resuming.")


def loopback_kilobytes() -> float:
    (line,) = (one for one in Path("/proc/net/dev").read_text().splitlines() if "lo:" in one)
    return int(line.partition(":")[2].split()[0]) / 1000


def table(strategy: Any, length: str, draw: str) -> dict[str, float]:
    import keras

    import keras_xla_dist as kxd

    sharded, imports_mb = kxd.sharded, megabytes("VmRSS")
    with sharded(strategy):
        layers = keras.layers.Embedding(int(length), WIDTH), keras.layers.Flatten()
        model = keras.Sequential(
            [keras.Input((IDS,), dtype="int32"), *layers, keras.layers.Dense(1)]
        )
        kxd.accelerate(model).compile("adam", "mse")
    generator, shape = np.random.default_rng(0), ((WARM_UP + STEPS) * ROWS, IDS)
    ids = generator.zipf(1.2, shape) if draw == "skewed" else generator.integers(0, 2**40, shape)
    ids, marks = (ids % int(length)).astype("int32"), []
    forget_peak()  # The table is drawn whole, before it is split.

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            marks.append((float(logs["loss"]), 1000 * time.process_time(), loopback_kilobytes()))

    model.fit(ids, np.ones(len(ids)), ROWS, shuffle=False, verbose=0, callbacks=[Clock()])
    _, cpu_ms, sent_kb = np.subtract(marks[-1], marks[WARM_UP - 1]) / STEPS
    return {"peak_mb": megabytes("VmHWM") - imports_mb, "cpu_ms": cpu_ms, "sent_kb": sent_kb}


def llama(strategy: Any, mode: str, folder: str) -> dict[str, float]:
    import keras
    import keras_hub  # noqa: F401

    import keras_xla_dist as kxd

    sharded, imports_mb, path = kxd.sharded, megabytes("VmRSS"), Path(folder, "state.weights.h5")
    most = int(1e6 * megabytes("VmData")) + CAP
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    model, data = (
        LLAMA.compiled(strategy.scope() if mode == "whole" else sharded(strategy)),
        LLAMA.data(),
    )
    if mode == "resumes":
        model.load_weights(path)
    else:
        saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
        model.fit(*data, len(data[1]), verbose=0, callbacks=[saver])
    losses = model.fit(*data, len(data[1]), epochs=2, shuffle=False, verbose=0).history["loss"]
    return {"peak_mb": megabytes("VmHWM") - imports_mb, "loss": losses[-1]}


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # Its allocator never gives memory back.
    if "TF_CONFIG" in os.environ:
        import tensorflow as tf

        work = {"table": table, "llama": llama}[sys.argv[1]]
        figures = work(tf.distribute.MultiWorkerMirroredStrategy(), *sys.argv[2:])
        print("RESULT", json.dumps(figures), flush=True)
    elif sys.argv[1:] in (["tables"], ["capped"]):
        tables() if sys.argv[1] == "tables" else capped()
    else:
        sys.exit(__doc__)
