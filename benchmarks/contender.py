"""Trains one job in one way, in this process, and prints the measurements as JSON.

`python -m benchmarks` starts one such process for each contender.
"""

import argparse
import json
import os
import time
from pathlib import Path

from benchmarks import frameworks
from benchmarks.suite import Entry, Suite, Trainer
from benchmarks.suites import SUITES


def say(*words: str) -> None:
    """Prints on rank 0 alone."""
    task = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {})
    if not task.get("index") and os.environ.get("RANK", "0") == "0":
        print(*words, flush=True)


def timed(trainer: Trainer, rounds: int, turns: Path) -> list[dict[str, float]]:
    """Returns each round's figures. Round N begins when the folder `turns` has a file N."""
    seconds, losses = [], []

    def tick(loss: float) -> bool:
        nonlocal start
        seconds.append(time.perf_counter() - start)
        losses.append(loss)
        done, rest = divmod(len(seconds) - trainer.warm_up, trainer.calls)
        if 0 <= done < rounds and not rest:
            say("WAITING")
            while not (turns / str(done + 1)).exists():
                time.sleep(0.05)
        start = time.perf_counter()
        return done == rounds

    start = time.perf_counter()
    trainer.train(trainer.warm_up + rounds * trainer.calls, tick)
    calls = seconds[trainer.warm_up :]
    figures = [
        {"step_ms": 1000 * trainer.average(calls[first:][: trainer.calls]) / trainer.steps_per_call}
        for first in range(0, rounds * trainer.calls, trainer.calls)
    ]
    figures[0] |= {"start_s": sum(seconds[:2]), "whole_s": sum(seconds), "loss": losses[-1]}
    return figures


def measure(suite: Suite, entry: Entry, rounds: int) -> list[dict[str, float]]:
    trainer = suite.trainer(entry)
    if not suite.counts_loading:
        frameworks.forget_peak()
    figures = timed(trainer, rounds, entry.folder / entry.name)
    peak = frameworks.peak_mb()
    if entry.name.startswith("torch"):
        peak = frameworks.sum_over_torch_processes(peak)
    figures[0] |= {"peak_mb": peak} | trainer.more_figures()
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("job")
    parser.add_argument("folder", type=Path)
    parser.add_argument("rounds", type=int)
    parser.add_argument("options", type=json.loads)
    parser.add_argument("contender", nargs="?", help="without one, the job is only prepared")
    given = parser.parse_args()
    chosen = SUITES[given.suite]
    if given.contender:
        own = Entry(given.contender, chosen.jobs[given.job], given.folder, given.options)
        say("RESULT", json.dumps(measure(chosen, own, given.rounds)))
    else:
        chosen.prepare(chosen.jobs[given.job], given.folder)
