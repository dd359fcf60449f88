"""The first two steps of a deep, narrow Qwen, and the first two at a further length.

Each contender fits a dataset of unknown length, whose second length comes after the timed rounds.
"""

import math
import time
from typing import Any

import numpy as np

from benchmarks import frameworks
from benchmarks.suite import Entry, Suite, Tick, Trainer

CONTENDERS = {
    "kxd": "This package",
    "kxd-cache": "This package, empty cache",
    "kxd-warm": "This package, warm cache",
    "kxd-whole": "This package, not cut at its blocks",
    "stock": "Stock Keras",
    "jax": "Keras on JAX",
}
WORDS, WIDTH, ROWS, LENGTHS, STEPS = 1000, 96, 8, (32, 48), 6


def batches(length: int, steps: int) -> Any:
    import tensorflow as tf

    ids = np.random.default_rng(0).integers(0, WORDS, (ROWS, length + 1), "int32")
    batch = {"token_ids": ids[:, :-1], "padding_mask": np.ones_like(ids[:, 1:])}, ids[:, 1:]
    specs = tf.nest.map_structure(lambda _: tf.TensorSpec([None, None], tf.int32), batch)
    return tf.data.Dataset.from_generator(lambda: [batch] * steps, output_signature=specs)


def trainer(entry: Entry) -> Trainer:
    keras, strategy = frameworks.start_keras(entry.name)
    import keras_hub

    import keras_xla_dist as kxd
    from keras_xla_dist.core.memory import blocks

    if entry.name == "kxd-whole":
        blocks._CPU_LAUNCH = math.inf
    with strategy.scope():
        backbone = keras_hub.models.QwenBackbone(WORDS, entry.job, 4, 2, WIDTH, 4 * WIDTH)
        model = keras_hub.models.QwenCausalLM(backbone, preprocessor=None)
        if entry.name.startswith("kxd"):
            kxd.accelerate(model, distribute_options=kxd.Options(**entry.options))
        model.compile(keras.optimizers.AdamW(1e-3), weighted_metrics=None)
    ends = []

    def train(calls: int, tick: Tick) -> None:
        def go_on(loss: float) -> bool:
            if len(ends) < calls:
                tick(loss)
            ends.append(time.perf_counter())
            return False

        data = batches(LENGTHS[0], calls).concatenate(batches(LENGTHS[1], 2))
        frameworks.fit(keras, model, go_on, x=data)

    return Trainer(train, STEPS, more_figures=lambda: {"further_length_s": ends[-1] - ends[-3]})


SUITE = Suite(
    summary="the time until a deep model has taken two steps, with and without a cache",
    jobs={"qwen-28": 28, "qwen-4": 4, "tiny": 1},
    contenders=CONTENDERS,
    trainer=trainer,
    figures=("start_s", "further_length_s", "step_ms", "peak_mb"),
    usual_jobs=("qwen-28", "qwen-4"),
    rounds=9,
    applies=lambda contender, job: job == "qwen-28" or contender in ("kxd", "stock", "jax"),
)
