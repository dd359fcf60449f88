"""Builds, loads, trains and saves one Llama in one way, and prints the measurements."""

import argparse
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
from contender import say, tensorflow_strategy
from language_contender import Trainer, fit, megabytes, timed, torch_loop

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
}


def with_keras(name: str, job: Llama, folder: Path, *timing: Any) -> list[dict[str, float]]:
    strategy = tensorflow_strategy(name, REPLICAS)
    import keras_hub  # noqa: F401

    import keras_xla_dist as kxd

    sharded, imports_mb = kxd.sharded, megabytes("VmRSS")
    model = job.compiled(sharded(strategy) if name == "kxd-weights" else strategy.scope())
    assert model.count_params() == job.parameters
    model.backbone.load_weights(folder / "start.weights.h5")
    figures = timed(Trainer(functools.partial(fit, model, *job.data()), imports_mb), *timing)
    figures[0]["before_saving_mb"] = megabytes("VmHWM") - imports_mb
    model.save(folder / f"{name}.keras")
    figures[0]["peak_mb"] = megabytes("VmHWM") - imports_mb
    return figures


def with_torch(name: str, job: Llama, folder: Path, *timing: Any) -> list[dict[str, float]]:
    """Follows PyTorch's recipe for a model that is never whole. It neither loads nor saves."""
    import torch
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    imports_mb = megabytes("VmRSS")
    torch.distributed.init_process_group("gloo")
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
    trainer = torch_loop(model, optimizer, *job.data(), imports_mb)
    figures = timed(trainer, *timing)
    figures[0]["peak_mb"] = trainer.add_up(megabytes("VmHWM") - imports_mb)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=[*CONTENDERS, "start"])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--folder", type=Path, required=True, help="has the weights to start from")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turns", type=Path, help="a folder in which file N lets round N begin")
    given = parser.parse_args()
    llama = JOBS[given.job]
    if given.contender == "start":
        llama.model().backbone.save_weights(given.folder / "start.weights.h5")
    else:
        measure = with_torch if given.contender.startswith("torch") else with_keras
        timing = llama.steps, given.rounds, given.turns
        say("RESULT", json.dumps(measure(given.contender, llama, given.folder, *timing)))
