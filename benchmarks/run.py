"""Times the contenders on every workload, each in a process of its own.

python benchmarks/run.py                # data, table and chart in benchmarks/results
python benchmarks/run.py --gpu          # the same on this machine's GPUs
python benchmarks/run.py --workloads mlp --contenders kxd stock --repeats 1
"""

import argparse
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import results
from contender import CONTENDERS, WORKER_CONTENDERS
from workloads import SCALED, WORKLOADS

from keras_xla_dist.cli.gpus import visible_gpus

HERE = Path(__file__).parent
# All wait in memory for their turns, and these fit in 20 GB.
USUAL = ["kxd", "kxd-cache", "kxd-warm", "stock", "autocluster", "tf-keras", "hand-split", "jax"]
USUAL += ["torch", "torch-compile"]
ON_GPUS = ["kxd", "kxd-overlap", "stock", "tf-keras-xla", "hand-split"]
# They share the cards, of which each would otherwise take all the memory.
SHARING = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def applies(contender: str, workload: str) -> bool:
    if workload.startswith("distilbert"):
        return contender in ("kxd", "kxd-sharded", "stock")
    if contender in WORKER_CONTENDERS:
        return workload in ("bert", "rec-sgd", "mlp-wide")
    if contender.endswith("-spe"):
        return workload in ("mlp", "rec-sgd", "tiny")  # Elsewhere a call's cost is negligible.
    return not contender.startswith("torch") or workload in ("bert", "mlp", "cnn")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Entrant:
    """A contender's process, which trains for one epoch whenever it is given a turn."""

    def __init__(
        self,
        contender: str,
        workload: str,
        folder: Path,
        extra: list[str],
        script: Path = HERE / "contender.py",
        more_environment: dict[str, str] | None = None,
        processes: int = 2,
    ) -> None:
        self._turns = folder / contender
        self._turns.mkdir()
        self.rounds: list[dict[str, float]] = []
        launcher, environment = [], os.environ | (more_environment or {})
        if contender.endswith("workers"):
            launcher = ["-m", "keras_xla_dist", "launch", "-n", str(processes)]
        elif contender.startswith("torch"):
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
            launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
            environment |= {"GLOO_SOCKET_IFNAME": "lo"}
        elif contender in ("kxd-cache", "kxd-warm"):
            environment["TF_XLA_FLAGS"] = f"--tf_xla_persistent_cache_directory={folder}/cache"
        command = [script, contender, workload, "--turns", self._turns, *extra]
        with (self._turns / "errors").open("w") as errors:
            self._process = subprocess.Popen(
                [sys.executable, *launcher, *command],
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=environment,
            )

    def take_turn(self, number: int) -> None:
        (self._turns / str(number)).touch()
        for line in self._process.stdout:
            if "WAITING" in line:
                return
            if "RESULT" in line:
                self.rounds = json.loads(line.partition("RESULT")[2])
        self._process.wait()

    def figures(self, index: int) -> dict[str, str]:
        if not self.rounds:
            return {"error": (self._turns / "errors").read_text()[-2000:] or "It gave no result."}
        return {name: f"{value:.5g}" for name, value in self.rounds[index].items()}


def take_turns(
    workload: str, contenders: list[str], rounds: int, start: Callable[[str], Entrant]
) -> list[results.Run]:
    """Lets the contenders take turns, so that a slow spell of the machine falls on all alike."""
    entrants = {}
    for name in contenders:
        print(workload, name, file=sys.stderr, flush=True)
        entrants[name] = start(name)
        entrants[name].take_turn(0)
    for number, entrant in itertools.product(range(1, rounds + 1), entrants.values()):
        entrant.take_turn(number)
    return [
        {"workload": workload, "contender": name, "round": index + 1, **entrant.figures(index)}
        for index in range(rounds)
        for name, entrant in entrants.items()
    ]


def race(workload: str, contenders: list[str], rounds: int, extra: list[str]) -> list[results.Run]:
    names, extra = [n for n in contenders if applies(n, workload)], [f"--rounds={rounds}", *extra]
    with tempfile.TemporaryDirectory() as folder:
        return take_turns(
            workload, names, rounds, lambda name: Entrant(name, workload, Path(folder), extra)
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    everyone = [*CONTENDERS, *WORKER_CONTENDERS]
    parser.add_argument(
        "--workloads", nargs="+", choices=[*WORKLOADS, *SCALED], default=list(WORKLOADS)
    )
    parser.add_argument("--contenders", nargs="+", choices=everyone)
    parser.add_argument("--gpu", action="store_true", help="run on GPUs, beside tf-keras with XLA")
    parser.add_argument("--repeats", type=int, default=5, help="rounds")
    parser.add_argument("--output", type=Path, default=HERE / "results")
    parser.add_argument("--append", action="store_true", help="add rounds to those in --output")
    parser.add_argument("--publish", action="store_true", help="put the results in the manual")
    arguments, extra = parser.parse_known_args()  # The rest goes to contender.py.
    if arguments.gpu and not visible_gpus():
        parser.error("--gpu needs a GPU, and neither nvidia-smi nor CUDA_VISIBLE_DEVICES shows one")
    on_gpus = SHARING | {"KXD_BENCHMARK_GPUS": "1"}
    os.environ |= on_gpus if arguments.gpu else {"CUDA_VISIBLE_DEVICES": ""}
    contenders = arguments.contenders or (ON_GPUS if arguments.gpu else USUAL)

    arguments.output.mkdir(parents=True, exist_ok=True)
    saved = arguments.output / "runs.csv"
    runs = results.read(saved) if arguments.append else []
    for workload in arguments.workloads if arguments.repeats else ():
        done = max((int(run["round"]) for run in runs if run["workload"] == workload), default=0)
        new = race(workload, contenders, arguments.repeats, extra)
        runs += [run | {"round": done + run["round"]} for run in new]
        results.write(saved, runs)
    (arguments.output / "table.md").write_text(results.full_table(runs))
    print(results.full_table(runs))
    results.chart(runs, arguments.output / "chart.png")
    if arguments.publish:
        results.publish(saved)


if __name__ == "__main__":
    main()
