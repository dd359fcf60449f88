"""Measures what checking labels and indices adds to a step on two replicas."""

import argparse
import contextlib
import itertools
import statistics
import time
from unittest import mock

import keras
import tensorflow as tf

import keras_xla_dist as kxd
from benchmarks.suites.workloads import WORKLOADS, Workload
from keras_xla_dist.core.graph import indices


def without_checks():
    """There is no option for this: the checks are always on."""
    return mock.patch.object(indices, "place_of_indices", return_value=None)


def stopwatch(workload: Workload, strategy: tf.distribute.Strategy, setting):
    """Returns a function that trains for an epoch, and returns its median step in ms."""
    with strategy.scope():
        model = kxd.accelerate(workload.model(keras))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(workload.make_optimizer(keras), loss)
    data = workload.data()

    def epoch() -> float:
        starts = []
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: starts.append(time.perf_counter())
        )
        with setting():
            model.fit(*data, batch_size=workload.batch, callbacks=[clock], verbose=0)
        return 1000 * statistics.median(b - a for a, b in itertools.pairwise(starts))

    epoch()  # Compiles.
    return epoch


def compare(name: str, strategy: tf.distribute.Strategy, rounds: int) -> None:
    checked = stopwatch(WORKLOADS[name], strategy, contextlib.nullcontext)
    unchecked = stopwatch(WORKLOADS[name], strategy, without_checks)
    pairs = []
    for index in range(rounds):  # Each goes first in turn, so that a drift in speed cancels.
        pairs.append((checked(), unchecked()) if index % 2 else (unchecked(), checked())[::-1])
    on, off = map(statistics.median, zip(*pairs, strict=True))
    low, middle, high = statistics.quantiles([a / b - 1 for a, b in pairs])
    print(f"| {name} | {off:.2f} | {on:.2f} | {middle:+.1%} ({low:+.1%} to {high:+.1%}) |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["tiny", "mlp", "rec-sgd", "bert"]
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=names)
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    gpus = tf.config.list_logical_devices("GPU")
    strategy = tf.distribute.MirroredStrategy(gpus[:2] if len(gpus) > 1 else ["CPU:0", "CPU:1"])
    print("| Workload | Unchecked, ms | Checked, ms | Cost (quartiles) |\n|---|---|---|---|")
    for name in arguments.workloads:
        compare(name, strategy, arguments.rounds)
