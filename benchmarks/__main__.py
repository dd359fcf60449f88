"""Runs a suite of benchmarks, and prints its table. The method is in docs/speed.md.

python -m benchmarks text
python -m benchmarks steps --jobs mlp --contenders kxd stock --rounds 1
python -m benchmarks steps --gpu
"""

import argparse
import os
from pathlib import Path

from benchmarks import results
from benchmarks.race import race
from benchmarks.suites import SUITES
from keras_xla_dist.cli.gpus import visible_gpus

# The contenders share the cards, of which each would otherwise take all the memory.
ON_GPUS = {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "KXD_BENCHMARK_GPUS": "1",
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="suite", required=True)
    for name, suite in SUITES.items():
        add = commands.add_parser(name, help=suite.summary, description=suite.summary).add_argument
        contenders = suite.usual_contenders or list(suite.contenders)
        add("--jobs", nargs="*", choices=suite.jobs, default=suite.usual_jobs)
        add("--contenders", nargs="+", choices=suite.contenders, default=contenders)
        add("--rounds", type=int, default=suite.rounds)
        add("--options", default="{}", help="arguments of kxd.Options, as JSON")
        add("--gpu", action="store_true", help="run on this machine's GPUs, without PyTorch")
        add("--output", type=Path, default=Path(__file__).with_name("results"), help="a folder")
        add("--publish", action="store_true", help="put all results in that folder in the manual")
    given = parser.parse_args()
    if given.gpu and not visible_gpus():
        parser.error("--gpu needs a GPU, and neither nvidia-smi nor CUDA_VISIBLE_DEVICES shows one")
    return given


def main(given: argparse.Namespace) -> None:
    os.environ |= ON_GPUS if given.gpu else {"CUDA_VISIBLE_DEVICES": ""}
    suite, saved = SUITES[given.suite], given.output / f"{given.suite}.csv"
    given.output.mkdir(parents=True, exist_ok=True)
    runs, errors = results.read(saved) if saved.exists() else [], []
    for job in given.jobs:
        names = [
            name
            for name in given.contenders
            if suite.applies(name, job) and not (given.gpu and name.startswith("torch"))
        ]
        new = race(given.suite, job, names, given.rounds, given.options)
        errors += [run for run in new if run.get("error")]
        # Only contenders that ran together can be compared, so a job's earlier runs are dropped.
        runs = [run for run in runs if run["job"] != job] + new
        results.write(saved, runs)
    print(results.table(suite, runs))
    if errors:
        raise SystemExit("{contender} failed on {job}:\n{error}".format(**errors[0]))
    if given.publish:
        results.publish(given.suite, suite, runs)


main(arguments())
