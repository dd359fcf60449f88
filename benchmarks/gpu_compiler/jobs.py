"""The models that go through the GPU compiler, each with a batch for one replica."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

ENTROPY = keras.losses.SparseCategoricalCrossentropy


@dataclasses.dataclass(frozen=True)
class Job:
    rows: int  # On each replica.
    policy: str = "mixed_bfloat16"
    optimizer: Callable[[], keras.Optimizer] = keras.optimizers.AdamW

    def model(self) -> keras.Model:
        raise NotImplementedError

    def data(self, replicas: int) -> tuple[Any, np.ndarray]:
        raise NotImplementedError

    def build(self) -> keras.Model:
        before = keras.config.dtype_policy()
        keras.config.set_dtype_policy(self.policy)
        try:
            model = self.model()
            model.compile(self.optimizer(), ENTROPY(from_logits=True), weighted_metrics=None)
        finally:
            keras.config.set_dtype_policy(before)
        return model


@dataclasses.dataclass(frozen=True)
class Llama(Job):
    words: int = 32_000
    layers: int = 2
    width: int = 2048
    heads: int = 32
    inner_width: int = 8192
    length: int = 2048
    adapters: str | None = None  # "lora" or "qlora"

    def model(self) -> keras.Model:
        import keras_hub

        sizes = self.words, self.layers, self.heads, self.width, self.inner_width, 8
        model = keras_hub.models.LlamaCausalLM(keras_hub.models.LlamaBackbone(*sizes), None)
        if self.adapters == "qlora":
            model.backbone.quantize("int8")
        if self.adapters:
            model.backbone.enable_lora(8)
        return model

    def data(self, replicas: int) -> tuple[Any, np.ndarray]:
        ids = np.ones((self.rows * replicas, self.length), "int32")
        return {"token_ids": ids, "padding_mask": ids}, ids


@dataclasses.dataclass(frozen=True)
class PaddedLlama(Llama):
    length: int = 1024
    real: tuple[int, ...] = ()  # The tokens of each row of the global batch.

    def data(self, replicas: int) -> tuple[Any, ...]:
        mask = (np.arange(self.length) < np.array(self.real)[:, None]).astype("int32")
        return {"token_ids": mask, "padding_mask": mask}, mask, mask.astype("float32")


@dataclasses.dataclass(frozen=True)
class Bert(Job):
    layers: int = 2
    length: int = 512

    def model(self) -> keras.Model:
        import keras_hub

        backbone = keras_hub.models.BertBackbone(30_522, self.layers, 12, 768, 3072, dropout=0.1)
        return keras_hub.models.BertTextClassifier(backbone, num_classes=4, preprocessor=None)

    def data(self, replicas: int) -> tuple[Any, np.ndarray]:
        ids = np.ones((self.rows * replicas, self.length), "int32")
        return dict.fromkeys(("token_ids", "segment_ids", "padding_mask"), ids), ids[:, 0]


@dataclasses.dataclass(frozen=True)
class Cnn(Job):
    def model(self) -> keras.Model:
        layers = [keras.Input((112, 112, 3))]
        for width in 64, 128, 256:
            layers += [keras.layers.Conv2D(width, 3, padding="same", use_bias=False)]
            layers += [keras.layers.BatchNormalization(), keras.layers.ReLU()]
            layers += [keras.layers.MaxPooling2D()]
        return keras.Sequential(
            [*layers, keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1000)]
        )

    def data(self, replicas: int) -> tuple[Any, np.ndarray]:
        rows = self.rows * replicas
        return np.ones((rows, 112, 112, 3), "float32"), np.ones(rows, "int32")


@dataclasses.dataclass(frozen=True)
class Table(Job):
    """A recommender, whose table of four million rows takes 2 GB."""

    def model(self) -> keras.Model:
        layers = keras.layers.Embedding(4 * 10**6, 128), keras.layers.Flatten()
        dense = keras.layers.Dense(512, "relu"), keras.layers.Dense(2)
        return keras.Sequential([keras.Input((16,), dtype="int32"), *layers, *dense])

    def data(self, replicas: int) -> tuple[Any, np.ndarray]:
        ids = np.ones((self.rows * replicas, 16), "int32")
        return ids, ids[:, 0]
