"""Fine-tunes one language model in one way, in this process, and prints the measurements."""

import argparse
import dataclasses
import functools
import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from contender import say, tensorflow_strategy

PRESET = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, RATE, WARM_UP = 8, 1e-4, 2
TIGHT_BYTES = 64 * 10**6  # What a tight limit leaves beside the variables and their gradients.
CONTENDERS = {
    "kxd": "This package",
    "kxd-tight": "This package, tight limit",
    "kxd-before": "This package, 0.2.0",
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
    "llama-lora-4-tokens": Job(False, True, length=4),  # What is left without the batch.
    "smollm-lora": Job(True, True, 4, 128, steps=1),
    "smollm-full": Job(True, False, 4, 128, steps=1),
}


@dataclasses.dataclass
class Trainer:
    train: Callable[[int, Callable[[float], None]], object]  # So many steps, each with its loss.
    imports_mb: float
    add_up: Callable[[float], float] = float  # Over the processes.
    temporaries: Callable[[], int | None] = lambda: None


def megabytes(field: str) -> float:
    return (
        int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 976.5625
    )


def fit(model: Any, x: Any, y: np.ndarray, steps: int, tick: Callable[[float], None]) -> None:
    """Trains on the same batch in each step."""
    import keras

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            tick(float(logs["loss"]))

    data = keras.tree.map_structure(lambda rows: np.tile(rows, [steps, 1]), (x, y))
    model.fit(*data, len(y), shuffle=False, verbose=0, callbacks=[Clock()])


def keras_trainer(name: str, job: Job) -> Trainer:
    os.environ["KERAS_BACKEND"] = "jax" if name == "jax" else "tensorflow"
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"
    strategy = None if name == "jax" else tensorflow_strategy(name, 2)
    import keras
    import keras_hub  # noqa: F401

    import keras_xla_dist as kxd

    imports_mb, (x, y) = megabytes("VmRSS"), job.data()
    keras.utils.set_random_seed(0)
    if strategy is None:
        keras.distribution.set_distribution(keras.distribution.DataParallel())
    with (strategy or keras.distribution.distribution()).scope():
        model = job.model()
        if name == "kxd-tight":
            sizes = {w.path: 4 * int(np.prod(w.shape)) for w in model.trainable_weights}
            dense = sum(size for path, size in sizes.items() if not path.endswith("/embeddings"))
            # The weights, AdamW's state, sharded in full tuning, and the dense gradients.
            limit = (
                4 * model.count_params()
                + (2 if job.has_lora else 1) * sum(sizes.values())
                + dense
                + TIGHT_BYTES
            )
            kxd.accelerate(model, distribute_options=kxd.Options(memory_limit=limit))
        elif name.startswith("kxd"):
            kxd.accelerate(model)
        model.compile(keras.optimizers.AdamW(RATE), weighted_metrics=None)

    train = functools.partial(fit, model, x, y)
    if not name.startswith("kxd") or job.is_preset:
        return Trainer(train, imports_mb)
    report = lambda: kxd.explain(model, x, y, batch_size=job.rows)  # noqa: E731
    return Trainer(train, imports_mb, temporaries=lambda: report().memory.temporaries)


def torch_trainer(name: str, job: Job) -> Trainer:
    import peft
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    imports_mb = megabytes("VmRSS")
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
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
    model = torch.nn.parallel.DistributedDataParallel(network.train(), gradient_as_bucket_view=True)
    model = torch.compile(model) if name == "torch-compile" else model
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, eps=1e-7, fused=True)
    return torch_loop(model, optimizer, *job.data(), imports_mb)


def torch_loop(model: Any, optimizer: Any, x: Any, y: np.ndarray, imports_mb: float) -> Trainer:
    import torch

    count, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
    own = (np.split(part, count)[rank] for part in (x["token_ids"], y))
    ids, labels = (torch.from_numpy(part.astype("int64")) for part in own)

    def train(steps: int, tick: Callable[[float], None]) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = model(ids, labels=labels, shift_labels=labels, use_cache=False).loss
            loss.backward()
            optimizer.step()
            tick(loss.item())

    def add_up(number: float) -> float:
        torch.distributed.all_reduce(total := torch.tensor(number))
        return total.item()

    return Trainer(train, imports_mb, add_up)


def timed(trainer: Trainer, steps: int, rounds: int, turns: Path | None) -> list[dict[str, float]]:
    """Trains for rounds of so many steps, each when it is given its turn."""
    seconds, losses = [], []

    def tick(loss: float) -> None:
        nonlocal start
        seconds.append(time.perf_counter() - start)
        losses.append(loss)
        done, rest = divmod(len(seconds) - WARM_UP, steps)
        if turns and 0 <= done < rounds and not rest:
            say("WAITING")
            while not (turns / str(done + 1)).exists():
                time.sleep(0.05)
        start = time.perf_counter()

    start = time.perf_counter()
    trainer.train(WARM_UP + rounds * steps, tick)
    medians = np.median(np.reshape(seconds[WARM_UP:], (rounds, -1)), 1)
    figures, first_steps = [{"step_ms": 1000 * step} for step in medians], sum(seconds[:WARM_UP])
    figures[0] |= {"first_step_s": first_steps, "loss": losses[0]}
    return figures


def measure(name: str, job: Job, rounds: int, turns: Path | None) -> list[dict[str, float]]:
    trainer = (torch_trainer if name.startswith("torch") else keras_trainer)(name, job)
    Path("/proc/self/clear_refs").write_text("5")  # Loading has a peak of its own.
    figures = timed(trainer, job.steps, rounds, turns)
    figures[0]["peak_mb"] = trainer.add_up(megabytes("VmHWM") - trainer.imports_mb)
    if temporaries := trainer.temporaries():
        figures[0]["temporaries_mb"] = temporaries / 1e6
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--turns", type=Path, help="a folder in which file N lets round N begin")
    given = parser.parse_args()
    say("RESULT", json.dumps(measure(given.contender, JOBS[given.job], given.rounds, given.turns)))
