"""Prints what Llamas of common shapes would need of an H100, by its compiler. Nothing runs.

benchmarks/gpu_compiler/install
python -m benchmarks.gpu_compiler [TABLE ...]
"""

import argparse
import dataclasses
import gc
from collections.abc import Iterator

import tensorflow as tf

from benchmarks.gpu_compiler import steps
from benchmarks.gpu_compiler.jobs import Llama, PaddedLlama
from benchmarks.suites import text
from keras_xla_dist.core.memory.choices import Choice
from keras_xla_dist.integration.engine import Sharding

MOST_GPUS = 8
SHAPES = {
    "1b": Llama(1, words=128_256, layers=16),
    "3b": Llama(1, words=128_256, layers=28, width=3072, heads=24),
    "8b": Llama(1, words=128_256, layers=32, width=4096, inner_width=14_336),
}
HEAD = "| Words, layers, width | Rows of tokens | Job | Plan | Our estimate, GB | XLA, GB | Roofline, ms | Launches |"  # noqa: E501


def line(job: Llama, what: str, plan: str, estimate: str, figures: steps.Figures) -> str:
    shape = f"{job.words:,}, {job.layers}, {job.width:,}", f"{job.rows} of {job.length:,}"
    costs = f"{figures.memory / 1e9:.1f}", f"{figures.total('seconds') * 1e3:.1f}"
    return f"| {' | '.join([*shape, what, plan, estimate, *costs, f'{figures.launches:,}'])} |"


def ours(job: Llama, gpus: int = 1, sharding: Sharding = Sharding.NONE, limit: int = 0) -> str:
    """Takes the default plan, or else the planner's for `limit`: the leanest, if none fits."""
    strategy = tf.distribute.MirroredStrategy([f"CPU:{index + 1}" for index in range(gpus)])
    what = f"{'LoRA' if job.adapters else 'Full'}, {gpus} GPU{'s' * (gpus > 1)}"
    what += f", sharded {sharding.name.lower()}" if sharding else ""
    gc.collect()
    with steps.planned(job.build, job.data(gpus), strategy, sharding) as step:
        choice = step.chosen(limit) if limit else Choice()
        plan = step.describe(choice)
        levers = [f"{max(plan.tiles.values())} tiles"] if plan.tiles else []
        levers += [f"{plan.micro_batches} micro-batches"] if plan.micro_batches > 1 else []
        levers += [f"{plan.recomputed:.0%} recomputed"] if plan.recomputed else []
        estimate = f"{step.estimated(choice) / 1e9:.1f}"
        return line(job, what, ", ".join(levers) or "As written", estimate, step.figures(choice))


def stock(job: Llama) -> str:
    return line(job, "Full, 1 GPU", "Stock Keras", "", steps.of_stock_keras(job.build, job.data(1)))


def batches() -> Iterator[str]:
    for job in Llama(2, words=128_256), Llama(8, words=128_256):
        yield from (stock(job), ours(job))


def limits() -> Iterator[str]:
    job = Llama(2, layers=4)
    yield from (stock(job), ours(job), ours(job, limit=10**10), ours(job, limit=8 * 10**9))


def attention() -> Iterator[str]:
    """All have the same number of tokens, so they differ by what attention costs."""
    for length in 128, 2048, 8192:
        yield ours(Llama(8192 // length, length=length))


def padding() -> Iterator[str]:
    """Takes the lengths of the documents in the suite `text`, 16 for each of two GPUs."""
    documents = text.Job("llama", "documents", 32, 1024, 1).tokens()
    job = PaddedLlama(16, words=128_256, layers=16, real=tuple(map(len, documents[:32])))
    strategy = tf.distribute.MirroredStrategy(["CPU:1", "CPU:2"])
    for job_steps in None, 10_000:
        with steps.planned(job.build, job.data(2), strategy, job_steps=job_steps) as step:
            figures = step.in_pieces() if job_steps else step.figures(Choice())
            yield line(job, "Full, 2 GPUs", str(step.padding or "At full length"), "", figures)


def what_fits(job: Llama) -> Iterator[str]:
    yield ours(dataclasses.replace(job, adapters="lora"), limit=1)
    yield ours(job, limit=1)
    yield ours(job, MOST_GPUS, Sharding.OPTIMIZER, limit=1)
    yield ours(job, MOST_GPUS, Sharding.WEIGHTS, limit=1)


def main() -> None:
    tables = {"batches": batches(), "limits": limits(), "attention": attention()}
    tables["padding"] = padding()
    tables |= {name: what_fits(job) for name, job in SHAPES.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(tables)}; all by default")
    wanted = [tables[name] for name in parser.parse_args().tables or tables]
    (cpu,), part = tf.config.list_physical_devices("CPU"), tf.config.LogicalDeviceConfiguration()
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(cpu, [part] * (MOST_GPUS + 1))
    print(HEAD, "|---" * 8 + "|", sep="\n")
    for table in wanted:
        for row in table:
            print(row, flush=True)


if __name__ == "__main__":
    main()
