"""The arithmetic behind the manual's table of speeds."""

from benchmarks import results


def run(contender, number, step_ms=None):
    figures = dict.fromkeys(results.FIGURES, step_ms) if step_ms else {"error": "It died,\nloudly"}
    return {"workload": "mlp", "contender": contender, "round": number, **figures}


def test_a_failed_run_does_not_shift_the_rounds(tmp_path):
    runs = [run("kxd", 1), run("stock", 1, 100), run("kxd", 2, 2), run("stock", 2, 6)]
    runs += [run("kxd", 3, 5), run("stock", 3), run("jax", 3)]
    results.write(tmp_path / "runs.csv", runs)
    runs = results.read(tmp_path / "runs.csv")
    assert results.speed_ups(runs, "mlp", "kxd") == [3]
    assert "| mlp | jax | failed |" in results.full_table(runs)


def test_the_manual_shows_what_its_data_file_holds():
    table = results.short_table(results.read(results.DOCS / "speed.csv"))
    assert "| bert |" in table and table in (results.DOCS / "speed.md").read_text()
