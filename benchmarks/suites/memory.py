"""The memory and the speed of fine-tuning language models on rows without padding."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from benchmarks import frameworks
from benchmarks.suite import Entry, Suite, Tick, Trainer

PRESET = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, RATE = 8, 1e-4
TIGHT_BYTES = 64 * 10**6  # What a tight limit leaves beside the variables and their gradients.
CONTENDERS = {
    "kxd": "This package",
    "kxd-tight": "This package, tight limit",
    "stock": "Stock Keras",
    "jax": "Keras on JAX",
    "torch": "PyTorch",
    "torch-compile": "PyTorch, compiled",
    "torch-checkpoint": "PyTorch, checkpointing",
}


@dataclasses.dataclass(frozen=True)
class Job:
    is_preset: bool
    has_lora: bool
    rows: int = 8
    length: int = 256
    layers: int = 6
    steps: int = 2  # In a round.

    def data(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        ids = np.random.default_rng(0).integers(0, 32_000, (self.rows, self.length + 1), "int32")
        # Stock Keras cannot distribute a boolean mask.
        return {"token_ids": ids[:, :-1], "padding_mask": np.ones_like(ids[:, 1:])}, ids[:, 1:]

    def model(self) -> Any:
        import keras_hub

        if self.is_preset:
            model = keras_hub.models.CausalLM.from_preset(f"hf://{PRESET}", preprocessor=None)
        else:
            backbone = keras_hub.models.LlamaBackbone(32_000, self.layers, 4, 256, 704, 2)
            model = keras_hub.models.LlamaCausalLM(backbone, preprocessor=None)
        if self.has_lora:
            model.backbone.enable_lora(RANK)
        return model


JOBS = {
    "llama-lora": Job(False, True),
    "llama-full": Job(False, False),
    "smollm-lora": Job(True, True, 4, 128, steps=1),
    "smollm-full": Job(True, False, 4, 128, steps=1),
    "tiny": Job(False, True, rows=2, length=4, layers=1),
}


def keras_on_one_batch(keras: Any, model: Any, job: Any) -> Trainer:
    """Returns a trainer that takes the job's batch in every step."""
    x, y = job.data()

    def train(calls: int, tick: Tick) -> None:
        inputs, labels = keras.tree.map_structure(lambda rows: np.tile(rows, [calls, 1]), (x, y))
        frameworks.fit(keras, model, tick, x=inputs, y=labels, batch_size=len(y))

    return Trainer(train, job.steps)


def torch_on_one_batch(model: Any, optimizer: Any, job: Any, rank: int, count: int) -> Trainer:
    import torch

    x, y = job.data()
    own = (np.split(part, count)[rank] for part in (x["token_ids"], y))
    ids, labels = (torch.from_numpy(part.astype("int64")) for part in own)
    losses = (
        model(ids, labels=labels, shift_labels=labels, use_cache=False).loss
        for _ in itertools.count()
    )
    return Trainer(lambda calls, tick: frameworks.torch_loop(optimizer, losses, tick), job.steps)


def tight_limit(model: Any, job: Job) -> int:
    """Has room for the weights, AdamW's state, sharded in full tuning, and the dense gradients."""
    sizes = {w.path: 4 * int(np.prod(w.shape)) for w in model.trainable_weights}
    dense = sum(size for path, size in sizes.items() if not path.endswith("/embeddings"))
    state = (2 if job.has_lora else 1) * sum(sizes.values())
    return 4 * model.count_params() + state + dense + TIGHT_BYTES


def with_keras(entry: Entry) -> Trainer:
    keras, strategy = frameworks.start_keras(entry.name)
    import keras_xla_dist as kxd

    with strategy.scope():
        model, options = entry.job.model(), entry.options
        if entry.name == "kxd-tight":
            options = options | {"memory_limit": tight_limit(model, entry.job)}
        if entry.name.startswith("kxd"):
            kxd.accelerate(model, distribute_options=kxd.Options(**options))
        model.compile(keras.optimizers.AdamW(RATE), weighted_metrics=None)
    return keras_on_one_batch(keras, model, entry.job)


def with_torch(name: str, job: Job) -> Trainer:
    import peft
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    rank, count = frameworks.start_torch()
    if job.is_preset:
        network = LlamaForCausalLM.from_pretrained(PRESET, dtype=torch.float32, use_kernels=False)
    else:
        sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": job.layers}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        network = LlamaForCausalLM(LlamaConfig(vocab_size=32_000, **sizes, **heads))
    if name == "torch-checkpoint":
        network.gradient_checkpointing_enable({"use_reentrant": False})
    if job.has_lora:
        adapters = peft.LoraConfig(r=RANK, target_modules=["q_proj", "v_proj"])
        network = peft.get_peft_model(network, adapters)
    model = frameworks.data_parallel(network, name)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, eps=1e-7, fused=True)
    return torch_on_one_batch(model, optimizer, job, rank, count)


def trainer(entry: Entry) -> Trainer:
    return with_torch(entry.name, entry.job) if "torch" in entry.name else with_keras(entry)


def applies(contender: str, job: str) -> bool:
    if contender == "kxd-tight":
        return job == "llama-lora"
    return not JOBS[job].is_preset or contender not in ("stock", "torch-compile")


SUITE = Suite(
    summary="the peak memory and the step of language models, with LoRA and in full",
    jobs=JOBS,
    contenders=CONTENDERS,
    trainer=trainer,
    figures=("peak_mb", "step_ms", "start_s"),
    usual_jobs=("llama-lora", "llama-full", "smollm-lora", "smollm-full"),
    applies=applies,
    takes_turns=lambda job: not job.is_preset,
)
