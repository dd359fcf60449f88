"""Times every contender on every workload, each in a process of its own.

python benchmarks/run.py                # everything: data, table and chart in benchmarks/results
python benchmarks/run.py --workloads mlp --contenders kxd stock --repeats 1
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import results
from contender import CONTENDERS, WORKER_CONTENDERS
from workloads import SCALED, WORKLOADS

HERE = Path(__file__).parent


def applies(contender: str, workload: str) -> bool:
    if contender in WORKER_CONTENDERS:
        return workload in ("bert", "rec-sgd", "mlp-wide")
    if contender.endswith("-spe"):
        return workload in ("mlp", "rec-sgd", "tiny")  # Elsewhere a call's cost is negligible.
    return (workload, contender) != ("distilbert", "tf-keras")


def run_one(contender: str, workload: str, extra: list[str]) -> dict[str, Any]:
    launcher = (
        ["-m", "keras_xla_dist", "launch", "-n", "2"] if contender in WORKER_CONTENDERS else []
    )
    command = [sys.executable, *launcher, str(HERE / "contender.py"), contender, workload, *extra]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    for line in result.stdout.splitlines():
        if "RESULT" in line:
            figures = json.loads(line.partition("RESULT")[2])
            quartiles = np.percentile(figures["step_ms"], [50, 25, 75])
            figures |= dict(zip(results.FIGURES[:3], quartiles, strict=True))
            return {name: f"{value:.5g}" for name, value in figures.items()}
    return {"error": result.stderr.strip()[-2000:] or f"Exit status {result.returncode}"}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    everyone = [*CONTENDERS, *WORKER_CONTENDERS]
    parser.add_argument(
        "--workloads", nargs="+", choices=[*WORKLOADS, *SCALED], default=list(WORKLOADS)
    )
    parser.add_argument("--contenders", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=HERE / "results")
    parser.add_argument("--append", action="store_true", help="add rounds to those in --output")
    parser.add_argument("--publish", action="store_true", help="put the results in the manual")
    arguments, extra = parser.parse_known_args()  # The rest goes to contender.py.

    arguments.output.mkdir(parents=True, exist_ok=True)
    saved = arguments.output / "runs.csv"
    runs = results.read(saved) if arguments.append else []
    for workload in arguments.workloads:
        done = max((int(run["round"]) for run in runs if run["workload"] == workload), default=0)
        # Interleaved, so that a slow spell of the machine falls on all contenders alike.
        for number in range(done + 1, done + 1 + arguments.repeats):
            for contender in (name for name in arguments.contenders if applies(name, workload)):
                print(workload, contender, file=sys.stderr, flush=True)
                run = run_one(contender, workload, extra)
                runs.append({"workload": workload, "contender": contender, "round": number, **run})
                results.write(saved, runs)
    (arguments.output / "table.md").write_text(results.full_table(runs))
    print(results.full_table(runs))
    results.chart(runs, arguments.output / "chart.png")
    if arguments.publish:
        results.publish(saved)


if __name__ == "__main__":
    main()
