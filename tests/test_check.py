"""`python -m keras_xla_dist check`, on a sound machine and on a broken one."""

import json
import os
import subprocess
import sys

import pytest

from keras_xla_dist.cli.trials import TRIALS
from tests.support import ROOT

pytestmark = pytest.mark.slow

# In the trials' process, one trial hangs, one crashes, and one loses the other replica's gradients.
BROKEN = """
import os, sys, threading
if any("proving" in word for word in sys.orig_argv):
    from keras_xla_dist.core.passes import packing
    def sums(parts, labels, target):
        options = target.config.options
        if options.collective == "ring":
            threading.Event().wait()
        if options.compression:
            print("```the card fell off the bus", file=sys.stderr, flush=True)
            os.abort()
        return [part * 1 for part in parts]
    packing._sums = sums
"""


def check(*arguments, **environment):
    command = [sys.executable, "-m", "keras_xla_dist", "check", *arguments]
    environment = os.environ | environment
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)


def passed(*arguments):
    result = check("--json", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    return report, {one["name"]: one for one in report["checks"]}


def test_every_path_passes_and_is_timed_against_its_rival():
    report, results = passed()
    assert report["passed"] and len(report["devices"]) == 2 and list(results) == list(TRIALS)
    assert results.pop("nccl")["skipped"] == "NCCL needs a GPU for each replica"
    for name, result in results.items():
        assert result["xla_modules"] >= 3 and result["difference"] < result["tolerance"]
        assert result["rival"] == TRIALS[name].rival and result["rival_ms"] > 0


def test_it_runs_across_workers():
    report, results = passed("--workers", "2", "--only", "dense", "nccl", "overlap", "sharded")
    assert report["workers"] == 2 and "skipped" in results["nccl"]
    assert results["overlap"]["rival_ms"] > 0 and results["sharded"]["rival_ms"] > 0


def test_a_hang_a_crash_and_a_wrong_weight_are_each_reported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BROKEN)
    only = "--only", "sparse-ring", "float16-compression", "sparse"
    result = check(*only, "--timeout", "25", PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")
    hang, crash, wrong = result.stdout.split("FAIL ")[1:]
    assert "took over 25 seconds" in hang and "in sums" in hang
    assert "the card fell off the bus" in crash
    assert "The weights differ from one device's" in wrong and "differ from each other" in wrong
    assert result.returncode == 1
    assert all(line.startswith("    ") for line in result.stdout.splitlines()[1:] if line)
