"""Measures what must not grow: memory over steps and fits, and planning time with the model."""

import functools
import gc
import time
from statistics import median
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

import keras_xla_dist as kxd
from benchmarks.frameworks import megabytes
from benchmarks.suites.workloads import WORKLOADS, Workload, mlp
from keras_xla_dist.core import pipeline
from keras_xla_dist.core.run import program


def compiled(workload: Workload, replicas: int) -> keras.Model:
    # Strategies of different sizes in one process must not share their collective keys.
    tf.distribute.MirroredStrategy._collective_key_base += 1000
    with tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(replicas)]).scope():
        model = kxd.accelerate(workload.model(keras))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(workload.make_optimizer(keras), loss)
        model.optimizer.build(model.trainable_weights)
    return model


def memory() -> None:
    workload = WORKLOADS["tiny"]
    model, readings = compiled(workload, 2), []
    for _ in range(21):
        model.fit(*workload.data(), batch_size=workload.batch, verbose=0)
        readings.append(megabytes("VmRSS"))
    steps = 20 * workload.steps
    print(
        f"Resident: {readings[0]:.0f} MB, and {readings[-1]:.0f} MB after 20 fits of {steps} steps"
    )


def working_memory() -> None:
    """Prints what a step needs beyond the variables, which a dense gradient would add to."""
    cases = [(name, "gather") for name in ("rec-sgd", "rec-sgd-x10", "rec", "rec-x10")]
    for name, route in [*cases, ("rec-sgd", "dense")]:
        workload = WORKLOADS[name]
        model = kxd.accelerate(compiled(workload, 2), "auto", kxd.Options(sparse=route))
        x, y = (column[: workload.batch] for column in workload.data())
        model.train_on_batch(x, y)
        tf.config.experimental.reset_memory_stats("CPU:0")
        model.train_on_batch(x, y)
        used = tf.config.experimental.get_memory_info("CPU:0")
        print(f"A step of {name} on the {route} route: {(used['peak'] - used['current']) >> 20} MB")
        del model
        gc.collect()


def planning() -> None:
    """Times the way from a recording to a plan, without the recording and without XLA."""
    seconds = []

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = pipeline.plan_step(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    for blocks, replicas in ((6, 2), (60, 2), (6, 8)):
        workload = Workload(functools.partial(mlp, blocks=blocks), (64,), 64, 1)
        model = compiled(workload, replicas)
        with mock.patch.object(program, "plan_step", timed):
            for _ in range(3):
                x, y = workload.data()
                kxd.explain(model, x, y, batch_size=workload.batch, analyze_memory=False)
        print(f"Planning {blocks} blocks on {replicas} replicas: {median(seconds[-3:]):.2f} s")


def monitor_cost() -> None:
    workload, monitor = WORKLOADS["tiny"], kxd.callbacks.XLAMonitor()
    compiled(workload, 2).fit(*workload.data(), callbacks=[monitor], verbose=0)
    callbacks, logs = keras.callbacks.CallbackList([monitor]), {"loss": tf.constant(1.0)}
    start = time.perf_counter()
    for step in range(1000):
        callbacks.on_train_batch_begin(step)
        callbacks.on_train_batch_end(step, logs)
    print(f"XLAMonitor takes {time.perf_counter() - start:.3f} ms a step")


if __name__ == "__main__":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 8)
    memory()
    monitor_cost()
    planning()
    working_memory()
