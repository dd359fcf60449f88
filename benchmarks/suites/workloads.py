"""The models that are timed. Each is built from `keras` or from `tf_keras`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

CLASSES = 4


@dataclasses.dataclass(frozen=True)
class Workload:
    body: Callable[[Any, Any], Any] | None  # Takes Keras's layers and the input. None: a preset.
    shape: tuple[int, ...]
    batch: int
    steps: int  # In an epoch.
    vocabulary: int = 0  # 0 for float inputs.
    optimizer: str = "Adam"

    def data(self) -> tuple[Any, np.ndarray]:
        """Returns inputs, and labels that can be learned from them."""
        generator = np.random.default_rng(0)
        shape = self.batch * self.steps, *self.shape
        y = generator.integers(0, CLASSES, shape[0], dtype="int32")
        hint = y.reshape(-1, *[1] * len(self.shape))
        if not self.vocabulary:
            return generator.standard_normal(shape, "float32") + (0.2 * hint).astype("float32"), y
        x = generator.integers(1000, self.vocabulary, shape, dtype="int32")
        x[:, :4] = 1000 + hint
        return (x if self.body else {"token_ids": x, "padding_mask": np.ones_like(x)}), y

    def model(self, keras: Any) -> Any:
        """Returns the model, with weights that are the same for every contender."""
        if self.body is None:
            model = _preset() if self.vocabulary == 30_522 else _small_preset(self.vocabulary)
            weights = model.output_dense.weights + model.pooled_dense.weights
        else:
            inputs = keras.Input(self.shape, dtype="int32" if self.vocabulary else "float32")
            model = keras.Model(
                inputs, keras.layers.Dense(CLASSES)(self.body(keras.layers, inputs))
            )
            weights = model.trainable_weights
        for weight in weights:
            if len(weight.shape) > 1:
                values = np.random.default_rng(0).random(tuple(weight.shape), "float32")
                values -= 0.5
                values *= 0.2 if self.body else 0.05
                weight.assign(values)
        return model

    def make_optimizer(self, keras: Any, **arguments: Any) -> Any:
        rate = 0.1 if self.optimizer == "SGD" else 1e-3 if self.body else 1e-5
        return getattr(keras.optimizers, self.optimizer)(rate, **arguments)


def bert(layers: Any, ids: Any) -> Any:
    x = layers.Embedding(30_522, 128)(ids)
    for _ in range(2):
        attended = layers.MultiHeadAttention(2, 64, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        widened = layers.Dense(128)(layers.Dense(512, "gelu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(widened))
    return layers.GlobalAveragePooling1D()(x)


def mlp(layers: Any, x: Any, blocks: int = 12) -> Any:
    for _ in range(blocks):
        x = layers.LayerNormalization()(x + layers.Dense(x.shape[-1], "gelu")(x))
    return x


def _cnn(layers: Any, x: Any, convolution: str = "Conv2D") -> Any:
    for filters in (16, 32, 64):
        x = getattr(layers, convolution)(filters, 3, padding="same")(x)
        x = layers.MaxPooling2D()(layers.ReLU()(layers.BatchNormalization()(x)))
    return layers.Flatten()(x)


def _rec(layers: Any, ids: Any, rows: int = 1_000_000) -> Any:
    return layers.Dense(64, "relu")(layers.Flatten()(layers.Embedding(rows, 32)(ids)))


def _preset() -> Any:
    import keras_hub

    preset = "hf://distilbert/distilbert-base-uncased"
    return keras_hub.models.TextClassifier.from_preset(
        preset, num_classes=CLASSES, preprocessor=None
    )


def _small_preset(vocabulary: int) -> Any:
    import keras_hub

    backbone = keras_hub.models.DistilBertBackbone(vocabulary, 5, 4, 256, 1024)
    return keras_hub.models.DistilBertTextClassifier(backbone, CLASSES, preprocessor=None)


def _table(rows: int, optimizer: str, steps: int) -> Workload:
    return Workload(functools.partial(_rec, rows=rows), (16,), 256, steps, rows, optimizer)


WORKLOADS = {
    "bert": Workload(bert, (64,), 32, 16, 30_522),
    "mlp": Workload(mlp, (64,), 64, 128),
    "cnn": Workload(_cnn, (32, 32, 3), 32, 32),
    "rec": _table(1_000_000, "Adam", 8),
    "rec-sgd": _table(1_000_000, "SGD", 32),
    "distilbert": Workload(None, (32,), 8, 4, 30_522),
    # Where XLA may lose.
    "lstm": Workload(lambda layers, x: layers.LSTM(128)(x), (50, 32), 32, 32),
    "depthwise": Workload(
        functools.partial(_cnn, convolution="SeparableConv2D"), (32, 32, 3), 32, 32
    ),
    "tiny": Workload(lambda layers, x: x, (8,), 8, 256),
    # For checking how costs grow.
    "distilbert-tenth": Workload(None, (32,), 8, 4, 10_000),
    "rec-x10": _table(10_000_000, "Adam", 2),
    "rec-sgd-x10": _table(10_000_000, "SGD", 32),
    "cnn-224": Workload(_cnn, (224, 224, 3), 64, 12),
    "mlp-wide": Workload(mlp, (512,), 64, 32),
    "mlp-x10": Workload(functools.partial(mlp, blocks=120), (64,), 64, 16),
}
