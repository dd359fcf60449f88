"""Trains keras-hub tasks on arrays and strings, and saves their orders and weights."""

import sys
import warnings
from pathlib import Path

import keras
import tensorflow as tf

from tests import tasks
from tests.cluster import outcome_of, save_result
from tests.tasks import FEATURES, NUMBERS, TEXTS

FIT = {"batch_size": 8, "epochs": 2, "verbose": 0}


def main(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index, results = strategy.cluster_resolver.task_id, {}
    task, seen = tasks.regressor(strategy)
    task.fit(FEATURES, NUMBERS, **FIT)
    results["seeded"] = list(seen), task.get_weights()
    model = tasks.masked_lm(strategy)
    model.fit(TEXTS, **FIT)
    results["masked"] = model.get_weights()

    keras.utils.set_random_seed(index)
    tf.random.set_seed(None)
    seen.clear()
    task.fit(FEATURES, NUMBERS, **FIT)
    results["unseeded"] = list(seen)
    results["refused"] = [
        outcome_of(lambda: task.fit(FEATURES + index, NUMBERS, **FIT)),
        outcome_of(lambda: task.fit(FEATURES, NUMBERS, shuffle=bool(index), **FIT)),
    ]
    save_result(folder, index, results)


if __name__ == "__main__":
    warnings.filterwarnings("error", "The workers read their data in different orders")
    main(Path(sys.argv[1]))
