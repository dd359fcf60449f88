"""One worker of `soak.py`. It trains a small embedding model, and reports on itself as it goes."""

import hashlib
import json
import os
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_xla_dist as kxd
import keras_xla_dist.horovod as hvd

BATCH, STEPS_PER_EPOCH, STEPS_PER_BACKUP, STEPS_PER_REPORT = 16, 1000, 70, 25
TIMEOUT = 15
OPTIONS = kxd.Options(sparse="gather", timeout=TIMEOUT)

generator = np.random.default_rng(0)
IDS = generator.integers(0, 1000, (BATCH * STEPS_PER_EPOCH, 5), "int32")
Y = np.sin(IDS).sum(1, keepdims=True).astype("float32")


def make_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    layers = keras.layers
    hidden = layers.Embedding(1000, 8), layers.Flatten(), layers.Dropout(0.1)
    return keras.Sequential([keras.Input((5,), dtype="int32"), *hidden, layers.Dense(1)])


def say(**facts: object) -> None:
    print("soak", json.dumps(facts), flush=True)


def report(step: int) -> None:
    if step % STEPS_PER_REPORT == 0:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        say(
            step=step,
            pid=os.getpid(),
            threads=len(os.listdir("/proc/self/task")),
            files=len(os.listdir("/proc/self/fd")),
            megabytes=pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        )


def with_fit(steps: int, folder: str) -> keras.Model:
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        model = kxd.accelerate(make_model())
        model.compile("adam", "mse", distribute_options=OPTIONS)
    callbacks = [
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: report(int(model.optimizer.iterations.numpy()))
        ),
        keras.callbacks.BackupAndRestore(folder, save_freq=STEPS_PER_BACKUP),
    ]
    model.fit(IDS, Y, BATCH, steps // STEPS_PER_EPOCH, verbose=0, callbacks=callbacks)
    return model


def with_function(steps: int, folder: str) -> keras.Model:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model, optimizer = make_model(), keras.optimizers.Adam()
    step = kxd.function(custom_step(model, optimizer, tf.GradientTape), distribute_options=OPTIONS)
    loop(lambda *batch: strategy.run(step, batch), steps, strategy.cluster_resolver.task_id)
    return model


def with_horovod(steps: int, folder: str) -> keras.Model:
    hvd.init(timeout=TIMEOUT)
    model, optimizer = make_model(), keras.optimizers.Adam()
    step = custom_step(model, optimizer, lambda: hvd.DistributedGradientTape(tf.GradientTape()))
    loop(kxd.function(step), steps, hvd.rank())
    return model


def custom_step(model, optimizer, make_tape):
    def step(ids, y):
        with make_tape() as tape:
            loss = tf.reduce_mean((model(ids, training=True) - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return step


def loop(step, steps: int, worker: int) -> None:
    rows = tf.data.Dataset.from_tensor_slices((IDS, Y)).shard(2, worker)
    step = tf.function(step)
    for index, batch in enumerate(rows.batch(BATCH // 2, True).repeat().take(steps), start=1):
        step(*batch)
        report(index)


LOOPS = {"fit": with_fit, "kxd.function": with_function, "kxd.horovod": with_horovod}

if __name__ == "__main__":
    name, steps, folder = sys.argv[1:]
    trained = LOOPS[name](int(steps), folder)
    say(weights=hashlib.sha256(b"".join(w.tobytes() for w in trained.get_weights())).hexdigest())
