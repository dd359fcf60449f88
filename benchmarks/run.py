"""Times every contender on every workload, each in a process of its own.

python benchmarks/run.py                # everything: table, chart and JSON in benchmarks/results
python benchmarks/run.py --workloads mlp --contenders kxd stock --repeats 1
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from contender import CONTENDERS, WORKER_CONTENDERS
from workloads import SCALED, WORKLOADS

HERE = Path(__file__).parent
# Dropout, per-replica batch norm and stock Keras's squared repeats keep losses from being equal.
LOSS_TOLERANCE = 0.1
Runs = dict[str, dict[str, list[dict[str, Any]]]]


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
            return json.loads(line.partition("RESULT")[2])
    return {"error": result.stderr.strip()[-2000:]}


def summarize(runs: list[dict[str, Any]]) -> dict[str, Any] | None:
    runs = [run for run in runs if "error" not in run]
    if not runs:
        return None
    low, median, high = np.percentile(
        np.concatenate([run["step_ms"] for run in runs]), [25, 50, 75]
    )
    others = {
        name: float(np.median([run[name] for run in runs])) for name in runs[0] if name != "step_ms"
    }
    medians = [np.median(run["step_ms"]) for run in runs]
    return {"step_ms": median, "low": low, "high": high, "medians": medians, **others}


def baseline_of(contender: str) -> str:
    return "tf-keras-workers" if contender in WORKER_CONTENDERS else "stock"


def speed_ups(results: dict[str, Any], contender: str) -> list[float]:
    """Compares each run with the baseline's of the same round, since a machine's speed drifts."""
    own, baseline = results.get(contender), results.get(baseline_of(contender))
    if not own or not baseline:
        return []
    return [
        theirs / ours for ours, theirs in zip(own["medians"], baseline["medians"], strict=False)
    ]


def describe(ratios: list[float]) -> str:
    if not ratios:
        return ""
    spread = f" ({min(ratios):.2f}-{max(ratios):.2f})" if min(ratios) < max(ratios) else ""
    return f"{np.median(ratios):.2f}{spread}"


def table(summaries: dict[str, dict[str, Any]]) -> str:
    lines = [
        "| Workload | Contender | Step, ms (quartiles) | Speed-up (range) "
        "| Epoch, ms | First step, s | Peak, MB | Loss |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for workload, results in summaries.items():
        losses = [own["loss"] for own in results.values() if own]
        for contender, own in results.items():
            if own is None:
                lines.append(f"| {workload} | {contender} | failed | | | | | |")
                continue
            flag = " (differs)" if abs(own["loss"] - losses[0]) > LOSS_TOLERANCE else ""
            lines.append(
                f"| {workload} | {contender} | {own['step_ms']:.1f} "
                f"({own['low']:.1f}-{own['high']:.1f}) "
                f"| {describe(speed_ups(results, contender))} | {max(own['epoch_ms'], 0):.0f} "
                f"| {own['first_step_s']:.1f} "
                f"| {own['peak_mb']:.0f} | {own['loss']:.3f}{flag} |"
            )
    return "\n".join(lines) + "\n"


def chart(summaries: dict[str, dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(len(summaries), 3)
    rows = -(-len(summaries) // columns)
    figure = Figure((4.2 * columns, 2.7 * rows), layout="constrained")
    for index, (workload, results) in enumerate(summaries.items(), start=1):
        axes = figure.add_subplot(rows, columns, index)
        ratios = {name: speed_ups(results, name) for name in results if name in CONTENDERS}
        ratios = {name: np.median(each) for name, each in reversed(ratios.items()) if each}
        colours = ["#2a7f3f" if name.startswith("kxd") else "#a8a8a8" for name in ratios]
        axes.bar_label(
            axes.barh(list(ratios), list(ratios.values()), color=colours), fmt="%.1f", padding=2
        )
        axes.axvline(1, color="black", linewidth=0.6)
        axes.margins(x=0.12)
        axes.set_title(workload)
    figure.supxlabel("Speed-up of a step over stock Keras 3")
    figure.savefig(path, dpi=80)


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
    parser.add_argument("--append", action="store_true", help="add to the runs in --output")
    arguments, extra = parser.parse_known_args()  # The rest goes to contender.py.

    arguments.output.mkdir(parents=True, exist_ok=True)
    saved = arguments.output / "runs.json"
    runs: Runs = json.loads(saved.read_text()) if arguments.append else {}
    for workload in arguments.workloads:
        # Interleaved, so that a slow spell of the machine falls on all contenders alike.
        for contender in arguments.contenders * arguments.repeats:
            if applies(contender, workload):
                print(workload, contender, file=sys.stderr, flush=True)
                run = run_one(contender, workload, extra)
                runs.setdefault(workload, {}).setdefault(contender, []).append(run)
                saved.write_text(json.dumps(runs))
    summaries = {
        workload: {name: summarize(results[name]) for name in everyone if name in results}
        for workload, results in runs.items()
    }
    (arguments.output / "table.md").write_text(table(summaries))
    print(table(summaries))
    chart(summaries, arguments.output / "chart.png")


if __name__ == "__main__":
    main()
