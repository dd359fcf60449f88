"""The benchmarks' runner, and the arithmetic behind the manual's tables."""

import pytest

from benchmarks import results
from benchmarks.suites import SUITES
from tests.support import run_python


def run(contender, number, step_ms=None):
    figures = {"step_ms": step_ms} if step_ms else {"error": "It died,\nloudly"}
    return {"job": "mlp", "contender": contender, "round": number, **figures}


def test_a_failed_run_does_not_shift_the_rounds(tmp_path):
    runs = [run("kxd", 1), run("stock", 1, 100), run("kxd", 2, 2), run("stock", 2, 6)]
    runs += [run("kxd", 3, 5), run("stock", 3), run("jax", 3)]
    results.write(tmp_path / "runs.csv", runs)
    table = results.table(SUITES["steps"], results.read(tmp_path / "runs.csv"))
    assert "| Stock Keras | 53 | 3.00 |" in table and "| Keras on JAX | failed |" in table


@pytest.mark.parametrize("name", SUITES)
def test_the_manual_shows_what_its_data_file_holds(name):
    table = results.table(SUITES[name], results.read(results.PUBLISHED / f"{name}.csv"))
    assert "| Stock Keras |" in table or "| No sharding |" in table
    assert table in results.PAGE.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SUITES if name != "jobs"])
def test_a_suite_runs_at_a_tiny_size(name, tmp_path):
    contenders = ["kxd", "stock"] if name == "steps" else list(SUITES[name].contenders)[:1]
    arguments = "--jobs", "tiny", "--rounds", 2, "--output", tmp_path, "--contenders", *contenders
    output = run_python("-m", "benchmarks", name, *arguments)
    runs = results.read(tmp_path / f"{name}.csv")
    assert [run["contender"] for run in runs] == contenders * 2
    assert all(float(runs[0][figure]) > 0 for figure in SUITES[name].figures)
    assert results.table(SUITES[name], runs) in output
    results.chart(SUITES[name], runs, tmp_path / "chart.png")
