"""Times fine-tuning on real text that is padded to a preset's length, beside the peers.

python benchmarks/text.py                               # needs torch and transformers
python benchmarks/text.py --jobs llama-documents --whole

The text is the documentation in Python's standard library. A steady step is the mean over a few
batches of a job of 120 steps, which the contenders repeat in turns. With `--whole`, each contender
runs that job from start to end, compilations included.
"""

import argparse
import ast
import dataclasses
import functools
import json
import os
import re
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import results
from contender import say, tensorflow_strategy
from language_models import median
from run import Entrant, take_turns

CONTENDERS = {
    "kxd": "This package",
    "kxd-full": "This package, `skip_padding=False`",
    "kxd-by-hand": "This package, all rows cut to the longest by hand",
    "stock": "Stock Keras",
    "jax": "Keras on JAX",
    "torch": "`transformers`, padded to a batch's longest row",
    "torch-grouped": "`transformers`, batches grouped by length",
}
AT_FULL_LENGTH = "kxd-full", "stock", "jax"  # Their time does not depend on the batch.
PRESETS = {
    "distilbert": "distilbert/distilbert-base-uncased",
    "distilgpt2": "distilbert/distilgpt2",
}
JOB_STEPS, CLASSES, RATE = 120, 4, 1e-4
WORDS, LAYERS, HEADS, WIDTH = 30_522, 4, 4, 256
Tick = Callable[[], bool]  # Follows each step, and returns whether to stop.


@dataclasses.dataclass(frozen=True)
class Job:
    model: str
    text: str
    rows: int
    length: int
    steps: int  # In a round.

    @property
    def is_causal(self) -> bool:
        return self.model in ("llama", "distilgpt2")

    def tokens(self) -> list[list[int]]:
        """Returns the rows of the whole job, without padding."""
        from tokenizers import Tokenizer

        found = list(dict.fromkeys(texts(self.text)))
        picks = np.random.default_rng(0).integers(0, len(found), JOB_STEPS * self.rows)
        tokenizer = Tokenizer.from_pretrained(PRESETS.get(self.model, PRESETS["distilbert"]))
        encoded = tokenizer.encode_batch([found[index] for index in picks])
        return [row.ids[: self.length] for row in encoded]


JOBS = {
    f"{model}-{text}": Job(model, text, *sizes)
    for model, sizes in {
        "bert": (32, 512, 3),
        "llama": (8, 512, 6),
        "distilbert": (8, 512, 3),
        "distilgpt2": (4, 1024, 3),
    }.items()
    for text in ("documents", "sentences")
}


def texts(kind: str) -> list[str]:
    """Returns the docstrings of 40 words or more, or their sentences of 4 to 30 words."""
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                found.append(" ".join((ast.get_docstring(node) or "").split()))
    if kind == "documents":
        return [text for text in found if len(text.split()) >= 40]
    sentences = (s for text in found for s in re.split(r"(?<=\.) ", text.partition(">>>")[0]))
    return [s for s in sentences if 4 <= len(s.split()) <= 30 and re.fullmatch(r"[\w ,.']+", s)]


def padded(rows: list[list[int]], length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the ids, their mask, and a class for each row that follows from its first word."""
    ids = np.array([row + [0] * (length - len(row)) for row in rows], "int32")
    mask = np.arange(length) < np.array([[len(row)] for row in rows])
    return ids, mask.astype("int32"), ids[:, 1] % CLASSES


def keras_model(job: Job) -> Any:
    from keras_hub import models

    if job.model in PRESETS:
        task = models.CausalLM if job.is_causal else models.TextClassifier
        classes = {} if job.is_causal else {"num_classes": CLASSES}
        return task.from_preset(f"hf://{PRESETS[job.model]}", preprocessor=None, **classes)
    if job.is_causal:
        return models.LlamaCausalLM(models.LlamaBackbone(WORDS, LAYERS, HEADS, WIDTH, 704, 2), None)
    backbone = models.BertBackbone(WORDS, LAYERS, HEADS, WIDTH, 4 * WIDTH)
    return models.BertTextClassifier(backbone, CLASSES, preprocessor=None)


def keras_trainer(
    name: str, job: Job, rows: list[list[int]], longest: int
) -> Callable[[Tick], Any]:
    os.environ["KERAS_BACKEND"] = "jax" if name == "jax" else "tensorflow"
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"
    strategy = None if name == "jax" else tensorflow_strategy(name, 2)
    import keras

    import keras_xla_dist as kxd

    keras.utils.set_random_seed(0)
    if strategy is None:
        keras.distribution.set_distribution(keras.distribution.DataParallel())
    with (strategy or keras.distribution.distribution()).scope():
        model = keras_model(job)
        if name.startswith("kxd"):
            options = kxd.Options(skip_padding="auto" if name == "kxd" else False)
            kxd.accelerate(model, distribute_options=options)
        model.compile(keras.optimizers.AdamW(RATE))
    ids, mask, classes = padded(rows, longest if name == "kxd-by-hand" else job.length)
    x = {"token_ids": ids, "padding_mask": mask, "segment_ids": 0 * ids}
    data = {"x": {key: x[key] for key in model.input}, "y": classes}
    if job.is_causal:
        next_mask = np.pad(mask[:, 1:], [(0, 0), (0, 1)]).astype("float32")
        data |= {"y": np.roll(ids, -1, 1), "sample_weight": next_mask}

    def train(tick: Tick) -> None:
        def note(batch: int, logs: Any) -> None:
            float(logs["loss"])
            model.stop_training = tick()

        clock = keras.callbacks.LambdaCallback(on_train_batch_end=note)
        clock.async_safe = False
        epochs = JOB_STEPS * job.rows // len(rows)
        settings = {"batch_size": job.rows, "shuffle": False, "verbose": 0}
        model.fit(**data, **settings, epochs=epochs, callbacks=[clock])

    return train


def torch_model(job: Job) -> Any:
    import transformers as hf

    task = hf.AutoModelForCausalLM if job.is_causal else hf.AutoModelForSequenceClassification
    classes = {} if job.is_causal else {"num_labels": CLASSES}
    if job.model in PRESETS:
        return task.from_pretrained(PRESETS[job.model], **classes)
    sizes = {"vocab_size": WORDS, "hidden_size": WIDTH, "num_hidden_layers": LAYERS}
    sizes |= {"num_attention_heads": HEADS, **classes}
    if job.is_causal:
        return task.from_config(
            hf.LlamaConfig(**sizes, intermediate_size=704, num_key_value_heads=2)
        )
    return task.from_config(hf.BertConfig(**sizes, intermediate_size=4 * WIDTH))


def torch_trainer(job: Job, rows: list[list[int]]) -> Callable[[Tick], Any]:
    import torch

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    network = torch_model(job).train()
    model = torch.nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=1e-7, fused=True)
    batches, rank = [], torch.distributed.get_rank()
    for start in range(0, len(rows), job.rows):  # As in Trainer, each process pads its own rows.
        own = rows[start + rank : start + job.rows : 2]
        ids, mask, classes = (torch.from_numpy(x).long() for x in padded(own, max(map(len, own))))
        labels = ids.masked_fill(mask == 0, -100) if job.is_causal else classes
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": labels})

    def train(tick: Tick) -> None:
        for step in range(JOB_STEPS):
            optimizer.zero_grad()
            model(**batches[step % len(batches)]).loss.backward()
            optimizer.step()
            if tick():
                break

    return train


def measure(name: str, job: Job, rounds: int, turns: Path | None) -> list[dict[str, float]]:
    """Returns each round's figures. Without rounds, it runs the whole job."""
    rows = job.tokens()
    longest, mean = max(map(len, rows)), float(np.mean([len(row) for row in rows]))
    steps = JOB_STEPS if not rounds else 1 if name in AT_FULL_LENGTH else job.steps
    if name == "torch-grouped":  # Its best case: the job is sorted, and a round spans all lengths.
        rows.sort(key=len)
        firsts = (job.rows * int((n + 0.5) * JOB_STEPS / steps) for n in range(steps))
        rows = [row for first in firsts for row in rows[first : first + job.rows]]
    rows = rows[: steps * job.rows]
    is_torch = name.startswith("torch")
    train = torch_trainer(job, rows) if is_torch else keras_trainer(name, job, rows, longest)
    # The second step of a process may still build a graph, so a lone batch warms up twice.
    warm_up, seconds = max(steps, 2), []

    def tick() -> bool:
        nonlocal start
        seconds.append(time.perf_counter() - start)
        done, rest = divmod(len(seconds) - warm_up, steps)
        if turns and 0 <= done < rounds and not rest:
            say("WAITING")
            while not (turns / str(done + 1)).exists():
                time.sleep(0.05)
        start = time.perf_counter()
        return done == rounds and not rest

    start = time.perf_counter()
    train(tick)
    means = np.reshape(seconds[warm_up:], (rounds, steps)).mean(1)
    figures = [{"step_ms": 1000 * mean_step} for mean_step in means] or [{}]
    figures[0] |= {"first_round_s": sum(seconds[:warm_up]), "tokens": mean}
    return figures


def race(job: str, names: list[str], rounds: int) -> list[list[str]]:
    names = [name for name in names if name != "kxd-by-hand" or job.endswith("sentences")]
    with tempfile.TemporaryDirectory() as folder:
        extra = [f"--rounds={rounds}"]
        start = functools.partial(Entrant, workload=job, folder=Path(folder), extra=extra)
        entrant = functools.partial(start, script=Path(__file__))
        # Several copies of a preset do not fit in memory, so those contenders cannot take turns.
        heats = [[name] for name in names] if JOBS[job].model in PRESETS else [names]
        runs = [run for heat in heats for run in take_turns(job, heat, max(rounds, 1), entrant)]
    if errors := [run["error"] for run in runs if run.get("error")]:
        raise SystemExit(errors[0])
    figure, unit = ("step_ms", 1000) if rounds else ("first_round_s", 1)
    return [
        [
            f"{job} ({median(runs, job, name, 'tokens'):.0f} tokens)",
            CONTENDERS[name],
            f"{median(runs, job, name, figure) / unit:.3g}",
            results.spread(results.ratios(runs, job, name, names[0], figure)),
        ]
        for name in names
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("contender", nargs="?", choices=CONTENDERS, help="run only this one")
    parser.add_argument("job", nargs="?", choices=JOBS, default="bert-documents")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--whole", action="store_const", const=0, dest="rounds")
    parser.add_argument("--turns", type=Path, help="a folder in which file N lets round N begin")
    given = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if given.contender:
        say(
            "RESULT",
            json.dumps(measure(given.contender, JOBS[given.job], given.rounds, given.turns)),
        )
    for own in () if given.contender else given.jobs:
        head = ["Job", "Contender", "Seconds", "Over the first (range)"]
        print(results.markdown(head, race(own, given.contenders, given.rounds)), flush=True)
