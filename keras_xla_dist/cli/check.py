"""Implements `check`, which tests that training here is compiled and matches one device.

The trials run in a child process. If a trial hangs, crashes or aborts the collectives, the report
survives, and a new process runs the remaining trials.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_xla_dist.cli import xla_cache
from keras_xla_dist.cli.trials import RESULT

_SETTINGS = "NCCL_", "CUDA_VISIBLE_DEVICES", "TF_GPU_", "TF_FORCE_GPU_", "TF_XLA_FLAGS", "XLA_FLAGS"
_LINES_OF_OUTPUT = 60


def check(
    names: Sequence[str], workers: int | None, timeout: float, as_json: bool, allow_open_ports: bool
) -> int:
    """Runs the named trials, prints the report, and returns the exit status."""
    launcher = ["-m", "keras_xla_dist", "launch", "-n", str(workers)] if workers else []
    if allow_open_ports and workers:
        launcher.append("--allow-open-ports")
    settings = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    report: dict[str, Any] = {"system": platform.platform(), "environment": settings}
    results: dict[str, dict[str, Any]] = {}

    def note(name: str, **result: Any) -> None:
        if name not in results:  # Every worker reports the same result.
            results[name] = {"name": name, **result, "passed": not result["problems"]}
            print(_line(results[name]), file=sys.stderr, flush=True)

    xla_cache.turn_off()  # XLA dumps only what it compiles.
    while left := [name for name in names if name not in results]:
        has_started = False
        with tempfile.TemporaryDirectory(prefix="kxd-check-") as folder:
            output = Path(folder, "output")
            for facts in _run(left, launcher, timeout, output):
                has_started |= "devices" in facts
                note(**facts) if "name" in facts else report.update(facts)
            last_words = output.read_text(errors="replace").splitlines()[-_LINES_OF_OUTPUT:]
        if left := [name for name in left if name not in results]:
            problem = f"It failed, or took over {timeout:g} seconds. Its output ends:"
            note(left[0], problems=[problem, *last_words])
            # Processes on other machines cannot be restarted together with this one.
            if not has_started or (workers is None and "TF_CONFIG" in os.environ):
                for name in left[1:]:
                    note(name, problems=[], skipped="after that failure")
    report |= {"checks": [*results.values()], "passed": all(r["passed"] for r in results.values())}
    print(json.dumps(report, indent=2) if as_json else _in_words(report))
    return 0 if report["passed"] else 1


def _run(
    names: list[str], launcher: list[str], timeout: float, output: Path
) -> Iterator[dict[str, Any]]:
    script = [str(Path(__file__).with_name("proving.py")), str(output.parent), str(timeout), *names]
    with (
        output.open("w") as errors,
        subprocess.Popen(
            [sys.executable, *launcher, *script],
            env=os.environ | {"KERAS_BACKEND": "tensorflow"},
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            errors="replace",
        ) as process,
    ):
        for line in process.stdout or ():
            if RESULT in line:
                yield json.loads(line.partition(RESULT)[2])
            else:  # NCCL prints its own errors to stdout.
                print(line, end="", file=errors, flush=True)


def _line(result: dict[str, Any]) -> str:
    if "skipped" in result:
        return f"skip {result['name']:<21}{result['skipped']}"
    line = f"{'ok  ' if result['passed'] else 'FAIL'} {result['name']:<21}"
    if "step_ms" in result:
        line += f"off by {result['difference']:.0e}  {result['step_ms']:7.1f} ms"
    if "rival" in result:
        ratio = result["step_ms"] / result["rival_ms"]
        line += f"  {ratio:5.2f} times that of {result['rival']} ({result['rival_ms']:.1f} ms)"
    return line


def _in_words(report: dict[str, Any]) -> str:
    lines = [", ".join(map(" ".join, report.get("versions", {}).items())), report["system"]]
    if "devices" in report:
        workers = f", in each of {report['workers']} workers" if report["workers"] > 1 else ""
        lines.append(f"Replicas: {', '.join(report['devices'])}{workers} ({report['hardware']})")
    lines += [*map("=".join, report["environment"].items()), ""]
    for result in report["checks"]:
        lines += [_line(result), *(f"     {problem}" for problem in result["problems"])]
    lines += ["", "All checks passed." if report["passed"] else "FAILED."]
    # Markdown shows indented text verbatim, whatever characters the errors contain.
    return "Report, to be pasted into a bug:\n\n" + textwrap.indent("\n".join(lines), "    ")
