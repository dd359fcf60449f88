"""Runs each contender in a process of its own, and lets the processes take turns."""

import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.results import Run
from benchmarks.suites import SUITES

ROOT = Path(__file__).parent.parent
CONTENDER = ROOT / "benchmarks" / "contender.py"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def environment() -> dict[str, str]:
    """Returns an environment in which a script can import the benchmarks."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


class Entrant:
    """A contender's process, which trains for one round whenever it is given a turn."""

    def __init__(self, name: str, folder: Path, arguments: list[str], processes: int) -> None:
        self._turns = folder / name
        self._turns.mkdir()
        self._rounds: list[dict[str, float]] = []
        launcher, variables = [], environment()
        if name.endswith("workers"):
            launcher = ["-m", "keras_xla_dist", "launch", "-n", str(processes)]
        elif name.startswith("torch"):
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
            launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
            variables["GLOO_SOCKET_IFNAME"] = "lo"
        elif name in ("kxd-cache", "kxd-warm"):
            variables["TF_XLA_FLAGS"] = f"--tf_xla_persistent_cache_directory={folder}/cache"
        with (self._turns / "errors").open("w") as errors:
            self._process = subprocess.Popen(
                [sys.executable, *launcher, CONTENDER, *arguments, name],
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=variables,
            )

    def take_turn(self, number: int) -> None:
        (self._turns / str(number)).touch()
        for line in self._process.stdout:
            if "WAITING" in line:
                return
            if "RESULT" in line:
                self._rounds = json.loads(line.partition("RESULT")[2])
        self._process.wait()

    def figures(self, index: int) -> dict[str, str]:
        if not self._rounds:
            return {"error": (self._turns / "errors").read_text()[-2000:] or "It gave no result."}
        return {name: f"{value:.5g}" for name, value in self._rounds[index].items()}


def race(suite_name: str, job: str, names: list[str], rounds: int, options: str) -> list[Run]:
    """Returns a run for each contender and round. Turns make a slow spell fall on all alike."""
    suite, entrants = SUITES[suite_name], {}
    with tempfile.TemporaryDirectory() as folder:
        arguments = [suite_name, job, folder, str(rounds), options]
        if suite.prepare:
            subprocess.run([sys.executable, CONTENDER, *arguments], check=True, env=environment())
        for heat in [names] if suite.takes_turns(suite.jobs[job]) else [[name] for name in names]:
            for name in heat:
                print(job, name, file=sys.stderr, flush=True)
                entrants[name] = Entrant(name, Path(folder), arguments, suite.replicas)
                entrants[name].take_turn(0)
            for number, name in itertools.product(range(1, rounds + 1), heat):
                entrants[name].take_turn(number)
        return [
            {"job": job, "contender": name, "round": index + 1, **entrant.figures(index)}
            for index in range(rounds)
            for name, entrant in entrants.items()
        ]
