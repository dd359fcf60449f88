"""Measures sharded weights on four replicas, against no sharding and PyTorch's FSDP2.

python benchmarks/sharding.py      # needs torch and transformers
python benchmarks/sharding.py --jobs llama-10m --contenders kxd-weights kxd
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import results
from language_models import median
from run import HERE, Entrant, take_turns
from sharding_contender import CONTENDERS, JOBS, REPLICAS

COLUMNS = (
    *results.COLUMNS[:3],
    "step_ms",
    "first_step_s",
    "peak_mb",
    "before_saving_mb",
    "loss",
    "error",
)
BYTES_PER_PARAMETER = 16  # The weight, its gradient and Adam's two moments, in float32.
SCRIPT = HERE / "sharding_contender.py"


def race(job: str, contenders: list[str], rounds: int) -> list[results.Run]:
    with tempfile.TemporaryDirectory() as folder:
        extra = [f"--rounds={rounds}", f"--folder={folder}"]
        subprocess.run([sys.executable, SCRIPT, "start", job, *extra], check=True)

        def entrant(name: str) -> Entrant:
            return Entrant(name, job, Path(folder), extra, SCRIPT, processes=REPLICAS)

        return take_turns(job, contenders, rounds, entrant)


def saving(runs: list[results.Run], job: str, name: str, figure: str, ideal_mb: float) -> str:
    whole, own = (median(runs, job, one, figure) for one in ("kxd", name))
    return f"{(whole - own) / ideal_mb:.0%}" if whole and own and name == "kxd-weights" else ""


def table(runs: list[results.Run]) -> str:
    rows = []
    for job, llama in JOBS.items():
        ideal_mb = (REPLICAS - 1) * BYTES_PER_PARAMETER * llama.parameters / 1e6
        for name, title in CONTENDERS.items():
            step, first, peak = (median(runs, job, name, figure) for figure in COLUMNS[3:6])
            if step and peak:
                saved = [saving(runs, job, name, figure, ideal_mb) for figure in COLUMNS[5:7]]
                times = results.spread(results.ratios(runs, job, name, "kxd", "step_ms"))
                cells = f"{peak:.0f}", *saved, f"{step / 1000:.2f}", times, f"{first:.0f}"
                rows.append([job, title, *cells])
    head = ["Job", "Contender", "Peak, MB", "Of the ideal saving", "Without the save", "Step, s"]
    return results.markdown([*head, "Over no sharding (range)", "First two steps, s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=HERE / "results")
    given = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    given.output.mkdir(parents=True, exist_ok=True)
    runs = [run for job in given.jobs for run in race(job, given.contenders, given.rounds)]
    results.write(given.output / "sharding.csv", runs, COLUMNS)
    print(table(runs))


if __name__ == "__main__":
    main()
