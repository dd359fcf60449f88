"""Callbacks that watch a scripted score, and what a `fit` with them leaves behind."""

import h5py
import keras
import numpy as np

from tests.support import state_of

# The second epoch is best. The rate halves after the fourth and the sixth, which is the last.
SCORES = [5.0, 1.0, 3.0, 2.0, 4.0, 1.5, 0.5, 0.4, 0.3]


class Stopped(Exception):
    pass


def stop(*_, **__):
    raise Stopped


def stop_before(model, steps):
    """Ends `fit` when the optimizer has made so many steps, and another would begin."""
    return keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: model.optimizer.iterations.numpy() == steps and stop()
    )


def score(scores=SCORES):
    return keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(score=np.float32(scores[epoch]))
    )


def checkpoint(folder, monitor="score", **settings):
    return keras.callbacks.ModelCheckpoint(
        folder / "best.weights.h5",
        monitor,
        mode="min",
        save_best_only=True,
        save_weights_only=True,
        **settings,
    )


def callbacks(folder):
    return [
        score(),
        checkpoint(folder),
        keras.callbacks.ReduceLROnPlateau("score", 0.5, patience=2, mode="min", min_delta=0.1),
        keras.callbacks.EarlyStopping(
            "score", min_delta=0.6, patience=4, mode="min", restore_best_weights=True
        ),
        keras.callbacks.CSVLogger(folder / "log.csv"),
    ]


def arrays_in(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda name, item: found.update({name: item[()]} if hasattr(item, "shape") else {})
        )
    return found


def outcome(model, folder):
    """Returns the model's state, the weights files, and the log as bytes."""
    saved = {path.name: arrays_in(path) for path in folder.glob("*.h5")}
    logs = [np.frombuffer(path.read_bytes(), "uint8") for path in folder.glob("*.csv")]
    return state_of(model), saved, logs
