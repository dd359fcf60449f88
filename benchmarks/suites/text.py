"""Fine-tuning on real text that is padded to a preset's length.

The text is the documentation in Python's standard library. One suite runs a job of 120 steps from
start to end, compilations included. The other repeats a few of its batches, for the steady step.
"""

import ast
import dataclasses
import functools
import itertools
import re
import statistics
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import frameworks
from benchmarks.suite import Entry, Suite, Tick, Trainer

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
} | {"tiny": Job("bert", "sentences", 2, 16, 1)}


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


def with_keras(entry: Entry, rows: list[list[int]], longest: int) -> Callable[[int, Tick], None]:
    name, job = entry.name, entry.job
    keras, strategy = frameworks.start_keras(name)
    import keras_xla_dist as kxd

    with strategy.scope():
        model = keras_model(job)
        if name.startswith("kxd"):
            options = {"skip_padding": "auto" if name == "kxd" else False} | entry.options
            kxd.accelerate(model, distribute_options=kxd.Options(**options))
        model.compile(keras.optimizers.AdamW(RATE))
    ids, mask, classes = padded(rows, longest if name == "kxd-by-hand" else job.length)
    x = {"token_ids": ids, "padding_mask": mask, "segment_ids": 0 * ids}
    data = {"x": {key: x[key] for key in model.input}, "y": classes}
    if job.is_causal:
        next_mask = np.pad(mask[:, 1:], [(0, 0), (0, 1)]).astype("float32")
        data |= {"y": np.roll(ids, -1, 1), "sample_weight": next_mask}
    # The job always announces its 120 steps, since this package plans its compilations by them.
    data |= {"batch_size": job.rows, "epochs": JOB_STEPS * job.rows // len(rows)}
    return lambda calls, tick: frameworks.fit(keras, model, tick, **data)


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


def with_torch(job: Job, rows: list[list[int]]) -> Callable[[int, Tick], None]:
    import torch
    import transformers.modeling_utils  # noqa: F401

    (rank, count), batches = frameworks.start_torch(), []
    model = frameworks.data_parallel(torch_model(job), "torch")
    optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=1e-7, fused=True)
    for start in range(0, len(rows), job.rows):  # As in Trainer, each process pads its own rows.
        own = rows[start + rank : start + job.rows : count]
        ids, mask, classes = (torch.from_numpy(x).long() for x in padded(own, max(map(len, own))))
        labels = ids.masked_fill(mask == 0, -100) if job.is_causal else classes
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": labels})
    losses = (model(**batch).loss for batch in itertools.cycle(batches))
    return lambda calls, tick: frameworks.torch_loop(optimizer, losses, tick)


def trainer(entry: Entry, is_whole: bool) -> Trainer:
    name, job, rows = entry.name, entry.job, entry.job.tokens()
    longest = max(map(len, rows))
    steps = JOB_STEPS if is_whole else 1 if name in AT_FULL_LENGTH else job.steps
    if name == "torch-grouped":  # Its best case: the job is sorted, and a round spans all lengths.
        rows.sort(key=len)
        firsts = (job.rows * int((n + 0.5) * JOB_STEPS / steps) for n in range(steps))
        rows = [row for first in firsts for row in rows[first : first + job.rows]]
    rows = rows[: steps * job.rows]
    train = with_torch(job, rows) if "torch" in name else with_keras(entry, rows, longest)
    if is_whole:
        return Trainer(train, JOB_STEPS - 2, average=statistics.mean)
    # The second step of a process may still build a graph, so a lone batch warms up twice.
    return Trainer(train, steps, warm_up=max(steps, 2), average=statistics.mean)


STEADY_STEPS = Suite(
    summary="the steady step of classifiers and language models on padded text",
    jobs=JOBS,
    contenders=CONTENDERS,
    trainer=functools.partial(trainer, is_whole=False),
    figures=("step_ms", "peak_mb"),
    usual_jobs=list(JOBS)[:-1],
    rounds=2,
    applies=lambda contender, job: contender != "kxd-by-hand" or job.endswith("sentences"),
    takes_turns=lambda job: False,
)
WHOLE_JOBS = dataclasses.replace(
    STEADY_STEPS,
    summary=f"whole jobs of {JOB_STEPS} steps on padded text, compilations included",
    trainer=functools.partial(trainer, is_whole=True),
    figures=("whole_s", "peak_mb"),
    usual_jobs=("bert-documents", "llama-documents"),
    usual_contenders=("kxd", "stock", "jax", "torch", "torch-grouped"),
    rounds=1,
)
