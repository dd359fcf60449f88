"""Measures the memory and the speed of fine-tuning language models, beside the peers.

python benchmarks/language_models.py      # needs torch, transformers and peft
python benchmarks/language_models.py --jobs llama-lora --contenders kxd stock
python benchmarks/language_models.py --before DIR     # DIR is a clone of version 0.2.0
"""

import argparse
import os
import re
import shutil
import statistics
import tempfile
from pathlib import Path

import results
from language_contender import CONTENDERS, JOBS
from run import HERE, Entrant, take_turns

COLUMNS = (*results.COLUMNS[:3], "step_ms", "first_step_s", "peak_mb", "temporaries_mb", "loss")
PICTURED = {"llama-lora": "Small Llama, LoRA", "llama-full": "Small Llama, full tuning"}
PICTURED |= {"smollm-lora": "SmolLM2-135M, LoRA", "smollm-full": "SmolLM2-135M, full tuning"}


def race(job: str, contenders: list[str], rounds: int, before: Path | None) -> list[results.Run]:
    with tempfile.TemporaryDirectory() as folder:

        def entrant(name: str) -> Entrant:
            older = {"PYTHONPATH": str(before)} if name == "kxd-before" else {}
            script = HERE / "language_contender.py"
            return Entrant(name, job, Path(folder), [f"--rounds={rounds}"], script, older)

        # Several copies of a preset do not fit in memory, so those contenders cannot take turns.
        heats = [[name] for name in contenders] if JOBS[job].is_preset else [contenders]
        return [run for heat in heats for run in take_turns(job, heat, rounds, entrant)]


def applies(name: str, job: str, before: Path | None) -> bool:
    if job.endswith("tokens"):
        return name in ("kxd", "stock")
    if name == "kxd-before":
        return before is not None
    return name != "kxd-tight" or job == "llama-lora"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--before", type=Path)
    parser.add_argument("--output", type=Path, default=HERE / "results")
    parser.add_argument("--publish", action="store_true", help="put the results in the manual")
    given = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    given.output.mkdir(parents=True, exist_ok=True)
    saved = given.output / "memory.csv"
    runs = results.read(saved) if saved.exists() else []
    for job in given.jobs:
        names = [name for name in given.contenders if applies(name, job, given.before)]
        runs = [run for run in runs if run["workload"] != job or run["contender"] not in names]
        runs += race(job, names, given.rounds, given.before)
        results.write(saved, runs, (*COLUMNS, "error"))
    print(table(runs))
    chart(runs, given.output / "memory.png")
    if given.publish:
        for name in ("memory.csv", "memory.png"):
            shutil.copy(given.output / name, results.DOCS)
        page, old = results.DOCS / "memory.md", r"^\| Job \| Contender \|.*\n(\|.*\n)*"
        page.write_text(re.sub(old, table(runs), page.read_text(), count=1, flags=re.MULTILINE))


def median(runs: list[results.Run], job: str, name: str, figure: str) -> float | None:
    values = results.by_round(runs, job, name, figure).values()
    return statistics.median(values) if values else None


def table(runs: list[results.Run]) -> str:
    rows = []
    for job in JOBS:
        for name, title in CONTENDERS.items():
            if (step := median(runs, job, name, "step_ms")) is not None:
                peak, temporaries = (median(runs, job, name, f) for f in COLUMNS[5:7])
                times = results.spread(results.ratios(runs, job, name, "kxd", "step_ms"))
                first = median(runs, job, name, "first_step_s")
                cells = f"{peak:.0f}", f"{temporaries:.0f}" if temporaries else ""
                rows.append([job, title, *cells, f"{step / 1000:.2f}", times, f"{first:.0f}"])
    head = ["Job", "Contender", "Peak, MB", "Temporaries, MB", "Step, s", "Over ours (range)"]
    return results.markdown([*head, "First two steps, s"], rows)


def chart(runs: list[results.Run], path: Path) -> None:
    from matplotlib.figure import Figure

    jobs = [job for job in PICTURED if median(runs, job, "kxd", "step_ms")]
    figure = Figure((3.1 * len(jobs), 3.9), layout="constrained")
    colours = ["#1b7837", "#7fbf7b", "#c9c9c9", "#b2182b", "#2166ac", *["#e08214"] * 3]
    marks = {}
    for index, job in enumerate(jobs, start=1):
        axes = figure.add_subplot(1, len(jobs), index, title=PICTURED[job], xlabel="Peak, GB")
        for (name, title), colour, marker in zip(
            CONTENDERS.items(), colours, "**osDo^v", strict=True
        ):
            peak, step = (median(runs, job, name, f) for f in ("peak_mb", "step_ms"))
            if peak and step:
                size = 220 if marker == "*" else 60
                marks[title] = axes.scatter(peak / 1000, step / 1000, size, colour, marker=marker)
        right, top = 1.1 * axes.dataLim.max
        axes.set(xlim=(0, right), ylim=(0, top), ylabel="Step, s" if index == 1 else "")
    figure.legend(marks.values(), marks, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main()
