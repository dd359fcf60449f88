"""Trains with backups, and has one worker send itself a signal on the way."""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_xla_dist as kxd
from keras_xla_dist.core.variables import blocks


def main(folder, signal_name="", when="step"):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    folder, index = Path(folder), strategy.cluster_resolver.task_id
    keras.utils.set_random_seed(0)
    is_sharded, when = "sharded" in when, when.removeprefix("sharded ")
    blocks.FEWEST_ELEMENTS = 2
    with kxd.sharded(strategy) if is_sharded else strategy.scope():
        layers = [
            keras.Input((4,)),
            keras.layers.Dense(6),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(2),
        ]
        model = kxd.accelerate(keras.Sequential(layers))
        timeout = 25 if signal_name == "SIGSTOP" else kxd.Options.timeout
        model.compile("adam", "mse", distribute_options=kxd.Options(timeout=timeout))

    def interrupt():
        if signal_name and not (folder / "interrupted").exists():
            (folder / "interrupted").touch()
            os.kill(os.getpid(), getattr(signal, signal_name))

    def after_step(batch, logs):
        step = model.optimizer.iterations.numpy()
        print("step", step, flush=True)
        if when == "step" and index == 1 and step == 6:
            interrupt()

    def interrupt_a_save(optimizer, store):
        if optimizer.iterations.numpy() == 8:
            interrupt()
        save_optimizer(optimizer, store)

    if when in ("backup", "checkpoint"):
        save_optimizer = keras.optimizers.Adam.save_own_variables
        keras.optimizers.Adam.save_own_variables = interrupt_a_save
    savers = [
        keras.callbacks.BackupAndRestore(folder / "backup"),
        keras.callbacks.ModelCheckpoint(folder / "model.keras"),
    ]
    data = np.random.default_rng(0).normal(size=(32, 6)).astype("float32")
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_step)]
    callbacks += savers[::-1] if when == "checkpoint" else savers
    model.fit(data[:, :4], data[:, 4:], batch_size=8, epochs=3, callbacks=callbacks, verbose=0)
    np.savez(folder / f"weights{index}.npz", *model.get_weights())


if __name__ == "__main__":
    main(*sys.argv[1:])
