"""Times the first two steps of a deep, narrow Qwen, and those of a further length, beside peers.

python benchmarks/start_up.py

Each contender has a process of its own, and no cache. It fits a dataset of unknown length, whose
second length comes after the timed rounds. For the steady step, the processes take turns.
"""

import argparse
import contextlib
import functools
import json
import math
import os
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import results
from contender import say, tensorflow_strategy
from language_contender import WARM_UP, Trainer, megabytes, timed
from language_models import median
from run import Entrant, take_turns

CONTENDERS = {
    "kxd": "This package",
    "kxd-whole": "This package, not cut",
    "stock": "Stock Keras",
    "jax": "Keras on JAX",
}
JOBS = {"qwen-4": 4, "qwen-28": 28}
WORDS, WIDTH, ROWS, LENGTHS, STEPS, ROUNDS = 1000, 96, 8, (32, 48), 6, 9


def batches(length: int, steps: int) -> Any:
    import tensorflow as tf

    ids = np.random.default_rng(0).integers(0, WORDS, (ROWS, length + 1), "int32")
    batch = {"token_ids": ids[:, :-1], "padding_mask": np.ones_like(ids[:, 1:])}, ids[:, 1:]
    specs = tf.nest.map_structure(lambda _: tf.TensorSpec([None, None], tf.int32), batch)
    return tf.data.Dataset.from_generator(lambda: [batch] * steps, output_signature=specs)


def compiled_model(name: str, layers: int) -> Any:
    os.environ["KERAS_BACKEND"] = "jax" if name == "jax" else "tensorflow"
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"
    strategy = None if name == "jax" else tensorflow_strategy(name, 2)
    import keras
    import keras_hub

    import keras_xla_dist as kxd

    keras.utils.set_random_seed(0)
    if strategy is None:
        keras.distribution.set_distribution(keras.distribution.DataParallel())
    with (strategy or keras.distribution.distribution()).scope():
        backbone = keras_hub.models.QwenBackbone(WORDS, layers, 4, 2, WIDTH, 4 * WIDTH)
        model = keras_hub.models.QwenCausalLM(backbone, preprocessor=None)
        if name.startswith("kxd"):
            kxd.accelerate(model)
        model.compile(keras.optimizers.AdamW(1e-3), weighted_metrics=None)
    return model


def measure(name: str, layers: int, turns: Path | None) -> list[dict[str, float]]:
    model, ends = compiled_model(name, layers), []
    import keras

    from keras_xla_dist.core.memory import blocks

    def train(steps: int, tick: Any) -> None:
        def note(batch: int, logs: Any) -> None:
            loss = float(logs["loss"])
            if batch < steps:
                tick(loss)
            ends.append((time.perf_counter(), megabytes("VmHWM")))

        data = batches(LENGTHS[0], steps).concatenate(batches(LENGTHS[1], WARM_UP))
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=note)
        model.fit(data, shuffle=False, verbose=0, callbacks=[clock])

    uncut = mock.patch.object(blocks, "_CPU_LAUNCH", math.inf)
    with uncut if name == "kxd-whole" else contextlib.nullcontext():
        figures = timed(Trainer(train, 0), STEPS, ROUNDS, turns)
    (before, peak), (after, _) = ends[-1 - WARM_UP], ends[-1]
    figures[0] |= {"further_length_s": after - before, "peak_mb": peak}
    return figures


def race() -> str:
    rows = []
    for job in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            start = functools.partial(Entrant, workload=job, folder=Path(folder), extra=[])
            entrant = functools.partial(start, script=Path(__file__))
            runs = take_turns(job, list(CONTENDERS), ROUNDS, entrant)
        if errors := [run["error"] for run in runs if run.get("error")]:
            raise SystemExit(errors[0])
        for name, title in CONTENDERS.items():
            figures = "first_step_s", "further_length_s", "peak_mb", "step_ms"
            cells = [f"{median(runs, job, name, figure):.0f}" for figure in figures]
            steady = results.spread(results.ratios(runs, job, name, "kxd", "step_ms"))
            rows.append([str(JOBS[job]), title, *cells, steady])
    head = ["Layers", "Contender", "First two steps, s", "A further length, s", "Peak, MB"]
    return results.markdown([*head, "Step, ms", "Over ours (range)"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", nargs="?", choices=CONTENDERS, help="run only this one")
    parser.add_argument("job", nargs="?", choices=JOBS, default="qwen-28")
    parser.add_argument("--turns", type=Path, help="a folder in which file N lets round N begin")
    given = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if given.contender:
        say("RESULT", json.dumps(measure(given.contender, JOBS[given.job], given.turns)))
    else:
        print(race())
