"""Sharded weights on four replicas, from building a Llama to saving it."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import frameworks
from benchmarks.suite import Entry, Suite, Trainer
from benchmarks.suites.memory import keras_on_one_batch, torch_on_one_batch

REPLICAS, ROWS, LENGTH, RATE = 4, 8, 64, 1e-4
CONTENDERS = {
    "kxd-weights": "Sharded weights",
    "kxd": "No sharding",
    "torch-fsdp": "PyTorch, FSDP2",
}


@dataclasses.dataclass(frozen=True)
class Llama:
    words: int
    layers: int
    heads: int
    width: int
    inner_width: int
    steps: int  # In a round.

    @property
    def parameters(self) -> int:
        layer = 3 * self.width**2 + 3 * self.width * self.inner_width + 2 * self.width
        return 2 * self.words * self.width + self.layers * layer + self.width

    def data(self, rows: int = ROWS) -> tuple[dict[str, np.ndarray], np.ndarray]:
        ids = np.random.default_rng(0).integers(0, self.words, (rows, LENGTH + 1), "int32")
        return {"token_ids": ids[:, :-1], "padding_mask": np.ones_like(ids[:, 1:])}, ids[:, 1:]

    def model(self, **settings: Any) -> Any:
        import keras
        import keras_hub

        keras.utils.set_random_seed(0)
        sizes = self.words, self.layers, self.heads, self.width, self.inner_width, self.heads // 2
        backbone = keras_hub.models.LlamaBackbone(*sizes, **settings)
        return keras_hub.models.LlamaCausalLM(backbone, preprocessor=None)

    def compiled(self, scope: Any, **settings: Any) -> Any:
        import keras

        import keras_xla_dist as kxd

        with scope:
            model = kxd.accelerate(self.model(**settings))
            model.compile(keras.optimizers.Adam(RATE), weighted_metrics=None)
        return model


JOBS = {
    "llama-100m": Llama(32_000, 13, 10, 640, 1728, steps=1),
    "llama-10m": Llama(8_000, 8, 4, 256, 704, steps=4),
    "tiny": Llama(64, 1, 2, 16, 32, steps=1),
}


def write_first_weights(job: Llama, folder: Path) -> None:
    job.model().backbone.save_weights(folder / "start.weights.h5")


def with_keras(name: str, job: Llama, folder: Path) -> Trainer:
    keras, strategy = frameworks.start_keras(name, REPLICAS)
    import keras_xla_dist as kxd

    model = job.compiled(kxd.sharded(strategy) if name == "kxd-weights" else strategy.scope())
    assert model.count_params() == job.parameters
    model.backbone.load_weights(folder / "start.weights.h5")

    def save() -> dict[str, float]:
        model.save(folder / f"{name}.keras")
        return {"saved_peak_mb": frameworks.peak_mb()}

    return dataclasses.replace(keras_on_one_batch(keras, model, job), more_figures=save)


def with_torch(job: Llama) -> Trainer:
    """Follows PyTorch's recipe for a model that is never whole. It neither loads nor saves."""
    import torch
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    rank, count = frameworks.start_torch()
    mesh = torch.distributed.init_device_mesh("cpu", (REPLICAS,))
    config = LlamaConfig(
        vocab_size=job.words,
        hidden_size=job.width,
        intermediate_size=job.inner_width,
        num_hidden_layers=job.layers,
        num_attention_heads=job.heads,
        num_key_value_heads=job.heads // 2,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).train()
    for part in (*model.model.layers, model.model.embed_tokens, model):
        fully_shard(part, mesh=mesh)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for weight in model.parameters():
        own = weight.data.to_local()
        own.normal_(0, 0.02) if weight.ndim > 1 else own.fill_(1)
    optimizer = torch.optim.Adam(model.parameters(), RATE, eps=1e-7, fused=True)
    return torch_on_one_batch(model, optimizer, job, rank, count)


def trainer(entry: Entry) -> Trainer:
    if entry.name.startswith("torch"):
        return with_torch(entry.job)
    return with_keras(entry.name, entry.job, entry.folder)


SUITE = Suite(
    summary="sharded weights on four replicas, beside no sharding and PyTorch's FSDP2",
    jobs=JOBS,
    contenders=CONTENDERS,
    trainer=trainer,
    figures=("peak_mb", "saved_peak_mb", "step_ms", "start_s"),
    usual_jobs=("llama-100m", "llama-10m"),
    rounds=5,
    replicas=REPLICAS,
    prepare=write_first_weights,
    counts_loading=True,
)
