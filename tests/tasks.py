"""Small keras-hub tasks, which note the rows that their steps see."""

import keras
import keras_hub
import numpy as np
import tensorflow as tf

import keras_xla_dist as kxd

ROWS = 22  # In batches of 8, the last is short.
NUMBERS = np.arange(ROWS, dtype="float32")
FEATURES = np.stack([NUMBERS, NUMBERS % 3], axis=1) / ROWS
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuv"]
TEXTS = [" ".join(WORDS[5 + row] * 4) for row in range(ROWS)]


class Regressor(keras_hub.models.Task):
    """Has a preprocessor of any kind, or none."""

    def __init__(self, preprocessor=None):
        inputs = keras.Input((2,))
        super().__init__(inputs, keras.layers.Dense(1)(inputs), compile=False)
        self.preprocessor = preprocessor


def regressor(strategy, preprocessor=None):
    """Returns a task, and a list to which its steps add their rows' labels."""
    seen = []

    def loss(y, y_pred):
        tf.numpy_function(lambda rows: seen.extend(np.ravel(rows).astype(int).tolist()), [y], [])
        return keras.losses.mean_squared_error(y / ROWS, y_pred)

    with strategy.scope():
        keras.utils.set_random_seed(0)
        task = kxd.accelerate(Regressor(preprocessor))
        task.compile(keras.optimizers.SGD(0.1), loss)
    return task, seen


def masked_lm(strategy):
    """Returns a task whose preprocessor masks tokens at random."""
    with strategy.scope():
        keras.utils.set_random_seed(0)
        preprocessor = keras_hub.models.BertMaskedLMPreprocessor(
            keras_hub.models.BertTokenizer(WORDS),
            sequence_length=6,
            mask_selection_rate=0.5,
            mask_selection_length=2,
        )
        backbone = keras_hub.models.BertBackbone(len(WORDS), 0, 1, 4, 4, 0.0, 6)
        task = kxd.accelerate(keras_hub.models.BertMaskedLM(backbone, preprocessor))
        task.compile(keras.optimizers.SGD(0.1), weighted_metrics=None)
    return task


class Stopped(Exception):
    pass


def stop_after(steps):
    counter = iter(range(steps, -1, -1))

    def count(batch, logs):
        if not next(counter):
            raise Stopped

    return keras.callbacks.LambdaCallback(on_train_batch_begin=count)
