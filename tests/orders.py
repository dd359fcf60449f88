"""Data whose order is hard to repeat. Each kind has 4 batches of 8 rows in a pass."""

import random

import keras
import numpy as np
import tensorflow as tf

from tests import support

X, Y = support.regression_data(32)
Dataset = tf.data.Dataset


def rows_at(positions):
    return tf.gather(X, positions), tf.gather(Y, positions)


def batched(positions):
    return positions.batch(8).map(rows_at)


def files(folder, **settings):
    """Returns the positions, as lines of four files."""
    for index, part in enumerate(np.arange(32).reshape(4, 8)):
        (folder / f"part{index}.txt").write_text("\n".join(map(str, part)))
    names = Dataset.list_files(str(folder / "part*.txt"))
    lines = names.interleave(tf.data.TextLineDataset, cycle_length=2, **settings)
    return lines.map(lambda line: tf.strings.to_number(line, tf.int64))


def shuffled():
    return Dataset.range(32).shuffle(32)


def shuffled_in_parts():
    return Dataset.range(0, 32, 16).flat_map(lambda i: Dataset.range(i, i + 16).shuffle(16))


def permuted():
    permutation = Dataset.from_tensors(tf.range(32)).map(tf.random.shuffle)
    return permutation.unbatch()


def counting_generator():
    """Its order is seeded, and depends on how much of it has been read."""
    generator, left = np.random.default_rng(0), []

    def positions():
        left[:] = range(32)
        while left:
            yield left.pop(generator.integers(len(left)))

    return Dataset.from_generator(positions, output_signature=tf.TensorSpec([], tf.int64))


class Reshuffling(keras.utils.PyDataset):
    def __init__(self, shuffle=np.random.shuffle, noise=lambda: 0.0, **settings):
        super().__init__(**settings)
        self.shuffle, self.noise, self.order = shuffle, noise, list(range(32))

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[8 * index : 8 * index + 8]
        return X[rows] + self.noise(), Y[rows]

    def on_epoch_end(self):
        self.shuffle(self.order)


class OwnGenerator(Reshuffling):
    """One generator serves the shuffle and the augmentation."""

    def __init__(self):
        self.generator = np.random.default_rng(0)
        super().__init__(self.generator.shuffle, self.generator.random)


class Noisy(keras.utils.PyDataset):
    def __init__(self, labels):
        super().__init__()
        self.labels = labels

    def __len__(self):
        return len(self.labels) // 8

    def __getitem__(self, index):
        noise = np.random.default_rng().random((8, 4), "float32")
        return noise, self.labels[8 * index : 8 * index + 8]


class Resizing(keras.utils.PyDataset):
    def __init__(self, lengths, **settings):
        super().__init__(**settings)
        self.lengths, self.ends = lengths, 0

    def __len__(self):
        return self.lengths[self.ends % len(self.lengths)]

    def __getitem__(self, index):
        return X[8 * index : 8 * index + 8], Y[8 * index : 8 * index + 8]

    def on_epoch_end(self):
        self.ends += 1


def fit_resizing(model, lengths, workers=1, **arguments):
    train = Resizing(lengths, workers=workers)
    validation = Resizing((2, 2, 3, 3, 4, 1, 2))
    arguments = {"epochs": 4, "shuffle": False, "verbose": 0, **arguments}
    return model.fit(train, validation_data=validation, **arguments).history


KINDS = {
    "files": lambda folder: batched(files(folder).shuffle(8)),
    "files, in any order": lambda folder: batched(
        files(folder, num_parallel_calls=2, deterministic=False)
    ),
    "twice": lambda _: batched(shuffled().shuffle(4)),
    "cached": lambda _: batched(shuffled().cache()),
    "repeated": lambda _: batched(Dataset.range(16).shuffle(16).repeat(2)),
    "in a function": lambda _: batched(shuffled_in_parts()),
    "by an operation": lambda _: batched(permuted()),
    "from a generator": lambda _: batched(counting_generator()),
    "distributed": lambda _: support.mirrored().experimental_distribute_dataset(
        batched(shuffled().shuffle(4))
    ),
    "from a function": lambda _: support.mirrored().distribute_datasets_from_function(
        lambda context: shuffled().shuffle(4).batch(4).map(rows_at)
    ),
    "reshuffling": lambda _: Reshuffling(),
    "reshuffling with `random`": lambda _: Reshuffling(random.shuffle),
    "own generator": lambda _: OwnGenerator(),
}
