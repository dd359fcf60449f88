"""A suite's data file, which has a row for each run, and the table and the chart made from it."""

import csv
import re
import statistics
from pathlib import Path
from typing import Any

from benchmarks.suite import Suite

PAGE = Path(__file__).parent.parent / "docs" / "speed.md"
PUBLISHED = PAGE.with_name("figures")
HEADINGS = {
    "step_ms": "Step, ms",
    "whole_s": "Whole job, s",
    "start_s": "First two steps, s",
    "further_length_s": "A further length, s",
    "peak_mb": "Peak, MB",
    "saved_peak_mb": "With a save, MB",
    "loss": "Last loss",
}
Run = dict[str, Any]


def read(path: Path) -> list[Run]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write(path: Path, runs: list[Run]) -> None:
    with path.open("w", newline="") as file:
        columns = "job", "contender", "round", *HEADINGS, "error"
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(runs)


def by_round(runs: list[Run], job: str, contender: str, figure: str) -> dict[int, float]:
    return {
        int(run["round"]): float(run[figure])
        for run in runs
        if (run["job"], run["contender"]) == (job, contender) and run.get(figure)
    }


def median(runs: list[Run], job: str, contender: str, figure: str) -> float | None:
    values = by_round(runs, job, contender, figure).values()
    return statistics.median(values) if values else None


def ratios(runs: list[Run], job: str, above: str, below: str, figure: str) -> list[float]:
    """Compares two contenders in each round that both finished, since a machine's speed drifts."""
    tops, bottoms = (by_round(runs, job, name, figure) for name in (above, below))
    return [tops[number] / bottoms[number] for number in tops if number in bottoms]


def entries(suite: Suite, runs: list[Run]) -> dict[str, list[str]]:
    """Returns the contenders that ran each job, in the suite's order."""
    ran = {(run["job"], run["contender"]) for run in runs}
    found = {job: [name for name in suite.contenders if (job, name) in ran] for job in suite.jobs}
    return {job: names for job, names in found.items() if names}


def table(suite: Suite, runs: list[Run]) -> str:
    rows = []
    for job, names in entries(suite, runs).items():
        for name in names:
            main, *rest = (_rounded(median(runs, job, name, figure)) for figure in suite.figures)
            ratio = spread(ratios(runs, job, name, names[0], suite.figures[0]))
            label = job if name == names[0] else ""
            rows.append([label, suite.contenders[name], main or "failed", ratio, *rest])
    main, *rest = (HEADINGS[figure] for figure in suite.figures)
    return markdown(["Job", "Contender", main, "Over the first (range)", *rest], rows)


def chart(suite: Suite, runs: list[Run], path: Path) -> None:
    """Draws a row of panels for each job, with a panel for each of the first two figures."""
    from matplotlib.figure import Figure

    jobs, shown = entries(suite, runs), suite.figures[:2]
    heights = [0.24 * len(names) + 0.7 for names in jobs.values()]
    figure = Figure((9, sum(heights)), layout="constrained")
    grid = figure.subplots(
        len(jobs), len(shown), squeeze=False, sharey="row", height_ratios=heights
    )
    for panels, (job, names) in zip(grid, jobs.items(), strict=True):
        titles = [suite.contenders[name].replace("`", "") for name in reversed(names)]
        colours = ["#2a7f3f" if name.startswith("kxd") else "#a8a8a8" for name in reversed(names)]
        for axes, column in zip(panels, shown, strict=True):
            values = [median(runs, job, name, column) or 0 for name in reversed(names)]
            axes.bar_label(
                axes.barh(titles, values, color=colours), map(_rounded, values), padding=2
            )
            axes.margins(x=0.15)
            axes.set(title=f"{job}: {HEADINGS[column]}", xticks=[])
    figure.savefig(path, dpi=80)


def publish(name: str, suite: Suite, runs: list[Run]) -> None:
    """Puts the runs in the manual, in place of the table after the comment `<!-- name -->`."""
    write(PUBLISHED / f"{name}.csv", runs)
    page, marker = PAGE.read_text(), f"<!-- {name} -->\n"
    if f"figures/{name}.png" in page:
        chart(suite, runs, PUBLISHED / f"{name}.png")
    PAGE.write_text(re.sub(rf"{marker}(\|.*\n)*", marker + table(suite, runs), page))


def _rounded(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def spread(values: list[float]) -> str:
    if not values:
        return ""
    extent = f" ({min(values):.2f}-{max(values):.2f})" if min(values) < max(values) else ""
    return f"{statistics.median(values):.2f}{extent}"


def markdown(head: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))
