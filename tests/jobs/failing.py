"""A replica runs out of memory at some point of a step, in one process or on one of two workers."""

import os
import sys
import time
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm.channel import Channel
from tests import support
from tests.cluster import outcome_of, save_result


def exhaust(*_):
    raise tf.errors.ResourceExhaustedError(None, None, "the card is full")


def timed(function, *arguments):
    start = time.monotonic()
    return outcome_of(function, *arguments), time.monotonic() - start


def in_a_first_exchange(folder):
    """The second replica fails when the first is already in their collective."""
    import tests.conftest  # noqa: F401
    from tests import dry_run

    send = Channel._run
    with dry_run.gpus():
        model, _ = support.pair()
        with mock.patch.object(Channel, "_run", lambda *a: exhaust() if a[2] else send(*a)):
            first = timed(support.train, model)
        save_result(folder, 0, [first, timed(support.train, model)])


def on_one_worker(folder):
    """Both fail in their first step, and go on. Then one fails in a steady step, and lives."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = strategy.cluster_resolver.task_id

    def fragile(x):
        tf.debugging.assert_less(x, 100.0, "the card is full")
        return x

    def build():
        return support.sequential(keras.layers.Lambda(fragile))

    model, _ = support.pair(build, strategy=strategy)
    x, y = support.regression_data(8)
    results = []
    for rows in [0, 7], [], [], [], [7], []:
        poisoned = np.where(np.isin(np.arange(8), rows)[:, None], 1e3, x)
        results.append(timed(model.train_on_batch, poisoned.astype("float32"), y))
    save_result(folder, index, results)
    while not all((folder / f"{i}.pickle").exists() for i in range(2)):
        time.sleep(0.1)


if __name__ == "__main__":
    globals()[sys.argv[2]](Path(sys.argv[1]))
    os._exit(0)
