"""The benchmark's data file, a row for each run, and the tables and the chart made from it."""

import csv
import re
import shutil
import statistics
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent.parent / "docs"
FIGURES = "step_ms", "step_low_ms", "step_high_ms", "epoch_ms", "first_step_s", "peak_mb", "loss"
COLUMNS = "workload", "contender", "round", *FIGURES, "error"
# Dropout, per-replica batch norm and stock Keras's squared repeats keep losses from being equal.
LOSS_TOLERANCE = 0.1
Run = dict[str, Any]


def read(path: Path) -> list[Run]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write(path: Path, runs: list[Run], columns: tuple[str, ...] = COLUMNS) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(runs)


def by_round(runs: list[Run], workload: str, contender: str, figure: str) -> dict[int, float]:
    return {
        int(run["round"]): float(run[figure])
        for run in runs
        if (run["workload"], run["contender"]) == (workload, contender) and run.get(figure)
    }


def ratios(runs: list[Run], workload: str, above: str, below: str, figure: str) -> list[float]:
    """Compares two contenders in each round that both finished, since a machine's speed drifts."""
    tops, bottoms = (by_round(runs, workload, name, figure) for name in (above, below))
    return [tops[number] / bottoms[number] for number in tops if number in bottoms]


def speed_ups(runs: list[Run], workload: str, contender: str) -> list[float]:
    baseline = "tf-keras-workers" if contender.endswith("-workers") else "stock"
    return ratios(runs, workload, baseline, contender, "step_ms")


def full_table(runs: list[Run]) -> str:
    rows = []
    for workload in _distinct(runs, "workload"):
        first_loss = None
        for contender in _distinct(runs, "contender", workload):
            own = [by_round(runs, workload, contender, figure).values() for figure in FIGURES]
            if not own[0]:
                rows.append([workload, contender, "failed", *[""] * len(FIGURES)])
                continue
            medians = list(map(statistics.median, own))
            first_loss = medians[-1] if first_loss is None else first_loss
            cells = [f"{median:.4g}" for median in medians]
            cells[-1] += " (differs)" if abs(medians[-1] - first_loss) > LOSS_TOLERANCE else ""
            rows.append([workload, contender, spread(speed_ups(runs, workload, contender)), *cells])
    return markdown(["workload", "contender", "speed-up", *FIGURES], rows)


def short_table(runs: list[Run]) -> str:
    """Sets this package beside stock Keras, and beside the fastest other way."""
    rows = []
    for workload in _distinct(runs, "workload"):
        gains = speed_ups(runs, workload, "kxd")
        if not gains:
            continue
        leads = {
            name: statistics.median(each)
            for name in _distinct(runs, "contender", workload)
            if not name.startswith("kxd") and not name.endswith("-workers") and name != "stock"
            if (each := ratios(runs, workload, name, "kxd", "step_ms"))
        }
        best = min(leads, key=leads.__getitem__, default=None)
        step = statistics.median(by_round(runs, workload, "kxd", "step_ms").values())
        costs = [ratios(runs, workload, "kxd", "stock", f) for f in ("first_step_s", "peak_mb")]
        rows.append(
            [workload, str(len(gains)), f"{step:.1f}", spread(gains)]
            + [f"{leads[best]:.2f} ({best})" if best else ""]
            + [f"{statistics.median(cost):.2f}" for cost in costs]
        )
    head = ["Workload", "Rounds", "Step, ms", "Speed-up over stock (range)"]
    return markdown(
        [*head, "Over the best other peer", "First two steps / stock's", "Memory / stock's"], rows
    )


def chart(runs: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    workloads = _distinct(runs, "workload")
    columns = min(len(workloads), 3)
    rows = -(-len(workloads) // columns)
    figure = Figure((4.2 * columns, 2.2 * rows), layout="constrained")
    for index, workload in enumerate(workloads, start=1):
        axes = figure.add_subplot(rows, columns, index)
        gains = {
            name: statistics.median(each)
            for name in reversed(_distinct(runs, "contender", workload))
            if not name.endswith("-workers") and (each := speed_ups(runs, workload, name))
        }
        colours = ["#2a7f3f" if name.startswith("kxd") else "#a8a8a8" for name in gains]
        bars = axes.barh(list(gains), list(gains.values()), color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.margins(x=0.12)
        axes.set_title(workload)
    figure.supxlabel("Speed-up of a step over stock Keras 3")
    figure.savefig(path, dpi=80)


def publish(data: Path) -> None:
    """Makes a run the one that the manual shows."""
    runs, page = read(data), DOCS / "speed.md"
    shutil.copy(data, DOCS / "speed.csv")
    chart(runs, DOCS / "speed.png")
    table = r"^\| Workload \| Rounds \|.*\n(\|.*\n)*"
    page.write_text(re.sub(table, short_table(runs), page.read_text(), count=1, flags=re.MULTILINE))


def _distinct(runs: list[Run], column: str, workload: str | None = None) -> list[str]:
    return list(dict.fromkeys(run[column] for run in runs if workload in (None, run["workload"])))


def spread(values: list[float]) -> str:
    if not values:
        return ""
    extent = f" ({min(values):.2f}-{max(values):.2f})" if min(values) < max(values) else ""
    return f"{statistics.median(values):.2f}{extent}"


def markdown(head: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))
