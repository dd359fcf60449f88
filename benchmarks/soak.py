"""Checks that faults do not change a job's weights, or that a long job does not grow.

python benchmarks/soak.py faults
python benchmarks/soak.py growth fit

Each trains on two workers, and exits with status 1 if its check fails. It needs Linux.
"""

import argparse
import dataclasses
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORKER = Path(__file__).with_name("soak_worker.py")
LOOPS = ("fit", "kxd.function", "kxd.horovod")
# The signals of each fault. The launcher restarts the job after all but a pause.
FAULTS = {
    "killed": [signal.SIGKILL],
    "terminated": [signal.SIGTERM],
    "stopped": [signal.SIGSTOP],
    "paused": [signal.SIGSTOP, signal.SIGCONT],
}
SECONDS_OF_PAUSE = 3
# What a worker may gain after the first tenth of its steps.
MOST_GROWTH = {"threads": 8, "files": 4, "megabytes": 16}


@dataclasses.dataclass(frozen=True)
class Fault:
    step: int
    worker: int
    kind: str
    delay: float  # So that it falls anywhere in a step, or in a backup.

    def strike(self, pid: int) -> None:
        time.sleep(self.delay)
        for index, number in enumerate(FAULTS[self.kind]):
            time.sleep(index * SECONDS_OF_PAUSE)
            os.kill(pid, number)


@dataclasses.dataclass
class Run:
    reports: tuple[list[dict], list[dict]] = dataclasses.field(default_factory=lambda: ([], []))
    weights: set[str] = dataclasses.field(default_factory=set)  # The workers' checksums.
    restarts: int = 0


def random_faults(count: int, steps: int, seed: int) -> list[Fault]:
    """Returns faults of every kind, each somewhere in a stretch of the job of its own."""
    generator, stretch = random.Random(seed), steps // (count + 1)
    kinds = generator.sample((list(FAULTS) * count)[:count], count)
    return [
        Fault(
            step=index * stretch + generator.randrange(stretch // 2, stretch),
            worker=generator.randrange(2),
            kind=kind,
            delay=generator.uniform(0, 0.2),
        )
        for index, kind in enumerate(kinds)
    ]


def run(loop: str, steps: int, faults: list[Fault]) -> Run:
    result, pending, output = Run(), list(faults), []
    launch = ["-m", "keras_xla_dist", "launch", "-n", "2", "--max-restarts", str(len(faults))]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [sys.executable, *launch, WORKER, loop, str(steps), f"{folder}/backup"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as launcher,
    ):
        for line in launcher.stdout:
            if not (match := re.match(r"\[(\d)\] soak (.*)", line)):
                output.append(line)
                result.restarts += line.startswith("[launch] restarting")
                continue
            worker, facts = int(match[1]), json.loads(match[2])
            if "weights" in facts:
                result.weights.add(facts["weights"])
                continue
            result.reports[worker].append(facts)
            if pending and worker == pending[0].worker and facts["step"] >= pending[0].step:
                print(f"Worker {worker} is {pending[0].kind} at step {facts['step']}", flush=True)
                pending.pop(0).strike(facts["pid"])
    if launcher.returncode or pending:
        sys.exit(f"{''.join(output[-60:])}\nThe job with {loop} failed.")
    return result


def survives_faults(steps: int, count: int, seed: int) -> bool:
    calm, disturbed = run("fit", steps, []), run("fit", steps, random_faults(count, steps, seed))
    is_same = len(calm.weights) == 1 and disturbed.weights == calm.weights
    print(
        f"After {count} faults and {disturbed.restarts} restarts in {steps} steps, the weights "
        f"{'are, bit for bit,' if is_same else 'are NOT'} those of the undisturbed job."
    )
    return is_same


def stays_flat(loop: str, steps: int) -> bool:
    result = run(loop, steps, [])
    is_flat = len(result.weights) == 1
    print(f"The workers end with {'equal' if is_flat else 'DIFFERENT'} weights.")
    for worker, reports in enumerate(result.reports):
        early, late = reports[len(reports) // 10 - 1], reports[-1]
        changes = ", ".join(f"{name} {early[name]:.0f} → {late[name]:.0f}" for name in MOST_GROWTH)
        print(f"Worker {worker}, from step {early['step']} to {late['step']}: {changes}")
        is_flat &= all(late[name] - early[name] <= most for name, most in MOST_GROWTH.items())
    return is_flat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    checks = parser.add_subparsers(dest="check", required=True)
    faults = checks.add_parser("faults", help="kill, stop and restart workers at random")
    faults.add_argument("--thousands", type=int, default=2, help="of steps")
    faults.add_argument("--count", type=int, default=4)
    faults.add_argument("--seed", type=int, default=0)
    growth = checks.add_parser("growth", help="count threads, open files and memory")
    growth.add_argument("loop", choices=LOOPS)
    growth.add_argument("--thousands", type=int, default=20, help="of steps")
    arguments = parser.parse_args()
    steps, start = 1000 * arguments.thousands, time.monotonic()
    if arguments.check == "faults":
        has_passed = survives_faults(steps, arguments.count, arguments.seed)
    else:
        has_passed = stays_flat(arguments.loop, steps)
    print(f"{'Passed' if has_passed else 'FAILED'}, in {time.monotonic() - start:.0f} s.")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
