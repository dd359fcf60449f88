"""Reads data that each worker shuffles for itself, and saves the rows that the steps saw."""

import gc
import itertools
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from keras_xla_dist.integration.data.reconciler import BatchReconciler
from tests import models, orders, support
from tests.cluster import outcome_of, save_result
from tests.orders import Dataset, X, Y

QUIET = {"shuffle": False, "verbose": 0}
LENGTHS = 3, 3, 2, 4, 1


def generator(order):
    return ((X[rows], Y[rows]) for rows in np.reshape(order, (4, 8)))


def ragged_batches(order):
    """The short batch comes at another step on each worker."""
    return ((X[rows], Y[rows]) for rows in np.split(order[0], np.cumsum(order[1])[:-1]))


def kinds(strategy, index, folder):
    own, distribute = np.random.default_rng(index), strategy.experimental_distribute_dataset

    def shard(context):
        rows = orders.shuffled().shard(context.num_input_pipelines, context.input_pipeline_id)
        return rows.batch(3).map(orders.rows_at)

    return {
        "dataset": lambda: orders.batched(orders.files(folder).shuffle(8)),
        "in a function": lambda: orders.batched(orders.shuffled_in_parts()),
        "distributed": lambda: distribute(orders.batched(orders.shuffled())),
        "shuffled before its shard": lambda: strategy.distribute_datasets_from_function(shard),
        "reshuffling": orders.Reshuffling,
        "first batch agrees": lambda: orders.batched(
            Dataset.range(8).concatenate(Dataset.range(8, 32).shuffle(24, seed=index))
        ),
        "own generator": lambda: orders.Reshuffling(own.shuffle),
        "generator": lambda: generator(own.permutation(32)),
        "short batch": lambda: ragged_batches((np.arange(32), np.roll([8, 8, 8, 5, 3], index))),
    }


def own_data(index):
    x, y = support.regression_data(32, seed=index + 1)
    return {
        "arrays": {"x": x, "y": y, "batch_size": 8},
        "shard": {"x": orders.batched(Dataset.range(32).shard(3, index).repeat())},
        "generator": {"x": ((x[i : i + 8], y[i : i + 8]) for i in range(0, 32, 8))},
    }


def endless(rows, shuffle=None, size=8, noise=lambda: 0.0):
    """Yields the rows with these numbers for ever. A row's labels are its number."""
    for _ in itertools.count():
        order = np.asarray(rows if shuffle is None else shuffle(rows), "float32")
        for batch in np.split(order[:, None], len(order) // size):
            yield np.tile(np.sin(batch), 4) + np.float32(noise()), np.tile(batch, 2)


class Drawing(keras.utils.PyDataset):
    """Draws each batch from the rows at random. Without a length, it has no end."""

    def __init__(self, rows, length=None):
        super().__init__()
        self.batches, self.length = endless(rows, np.random.default_rng().permutation), length

    @property
    def num_batches(self):
        return self.length

    def __getitem__(self, index):
        return next(self.batches)


class Stop(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = True


def noisy_batch(number):
    labels = tf.fill([4096, 2], tf.cast(number, "float32"))
    return tf.random.uniform([4096, 4]) + tf.sin(labels[:, :1]), labels


def endless_data(index):
    """Returns data that the workers share, and data of which each has rows of its own."""
    shuffle, noise = np.random.default_rng().permutation, np.random.default_rng().random
    few, own = np.arange(32), np.arange(32) + 32 * index
    many = np.arange(20_000)  # The 256 batches that are read ahead show nothing twice.
    # One worker reaches the rows that the chief has read ahead only after 400 batches.
    late = np.roll(np.arange(8000), 3200 * (index == 1))
    repeated = Dataset.range(32).skip(8 * index).take(8).repeat()
    shared = {
        "few": lambda: endless(few, shuffle),
        "many": lambda: endless(many, shuffle),
        "late": lambda: endless(late),
        "augmented": lambda: endless(few, noise=noise),
        "PyDataset": lambda: Drawing(few),
    }
    return shared, {
        "few": lambda: endless(own, shuffle),
        "overlapping": lambda: endless(few + 8 * (index == 2), shuffle),
        "dataset": lambda: orders.batched(repeated),
        "augmented dataset": lambda: Dataset.range(index, 3000, 3).map(noisy_batch).repeat(),
        "PyDataset": lambda: Drawing(own),
        "long PyDataset": lambda: Drawing(own, 1000),
    }


def main(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index, seen = strategy.cluster_resolver.task_id, []
    own_folder = folder / f"worker{index}"
    own_folder.mkdir()

    def loss(y, y_pred):
        tf.numpy_function(lambda rows: seen.extend(rows[:, 0].tolist()), [y], [])
        return models.mean_error(y, y_pred)

    model, _ = support.pair(lambda: models.with_loss(loss), strategy=strategy)
    resized = orders.fit_resizing(support.pair(strategy=strategy)[0], LENGTHS)
    tf.random.set_seed(None)
    np.random.set_bit_generator(np.random.MT19937())
    shares = mock.patch.object(
        BatchReconciler, "_chiefs", autospec=True, side_effect=BatchReconciler._chiefs
    )
    shared = shares.start()

    def rows_of(call, *arguments, **settings):
        seen.clear()
        shared.reset_mock()
        call(*arguments, **settings)
        return list(seen)

    results = {"resized": resized}
    for name, make in kinds(strategy, index, own_folder).items():
        print("running", name, flush=True)
        epochs = 1 if name in ("generator", "short batch") else 2
        results[name] = {
            "fit": rows_of(model.fit, make(), epochs=epochs, **QUIET),
            "shared": shared.call_count,
            "evaluate": rows_of(model.evaluate, make(), verbose=0),
        }
    results["predict"] = model.predict(kinds(strategy, index, own_folder)["generator"](), verbose=0)
    results["all predictions"] = model(X).numpy()
    rows_of(model.evaluate, orders.Noisy(Y), verbose=0)
    results["augmented"] = shared.call_count

    for name in ("dataset", "reshuffling"):
        make, first, kept = kinds(strategy, index, own_folder)[name], folder / name, folder / "kept"

        def keep(batch, logs, first=first, kept=kept):
            if index == 0 and len(seen) == 48:
                shutil.copytree(first, kept)

        callbacks = [
            keras.callbacks.BackupAndRestore(first, save_freq=6),
            keras.callbacks.LambdaCallback(on_train_batch_end=keep),
        ]
        results[f"resumed {name}"] = [
            rows_of(model.fit, make(), epochs=2, callbacks=chosen, **QUIET)
            for chosen in (callbacks, [keras.callbacks.BackupAndRestore(kept)])
        ]

    for name, data in own_data(index).items():
        seen.clear()
        outcome = outcome_of(lambda data=data: model.fit(**data, steps_per_epoch=4, **QUIET))
        results[f"own {name} refused"] = outcome, list(seen)
    shared_data, own_endless = endless_data(index)
    for name, make in shared_data.items():
        steps = 20 if name == "many" else 4
        results[f"endless {name}"] = [
            rows_of(model.fit, make(), epochs=2, steps_per_epoch=steps, **QUIET),
            rows_of(model.evaluate, make(), steps=steps, verbose=0),
        ]
    for name, make in own_endless.items():
        seen.clear()
        outcome = outcome_of(lambda make=make: model.fit(make(), steps_per_epoch=2, **QUIET))
        results[f"own endless {name} refused"] = outcome, list(seen)
    for name, call in {
        "evaluate": lambda: model.evaluate(own_endless["few"](), steps=2, verbose=0),
        "predict": lambda: model.predict(own_endless["few"](), steps=2, verbose=0),
        "without steps": lambda: model.fit(own_endless["few"](), callbacks=[Stop()], **QUIET),
        "drawn": lambda: model.fit(Drawing(np.arange(32) + 32 * index, 16), **QUIET),
    }.items():
        seen.clear()
        results[f"own endless {name} refused"] = outcome_of(call), list(seen)
    arrays = own_data(index)["arrays"]
    seen.clear()
    outcome = outcome_of(lambda: model.train_on_batch(arrays["x"], arrays["y"]))
    results["own batch refused"] = outcome, list(seen)
    save_result(folder, index, results)
    shared.reset_mock()
    gc.collect()  # An endless dataset that is left to the interpreter's exit delays that.


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]))
