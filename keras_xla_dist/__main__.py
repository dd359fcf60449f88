"""Parses the command line of `python -m keras_xla_dist`, and runs `check` or `launch`."""

import argparse
import os
import sys
from collections.abc import Callable

from keras_xla_dist.cli.check import check
from keras_xla_dist.cli.launch import can_close_ports, launch
from keras_xla_dist.cli.trials import TRIALS


def _at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be {minimum} or more")
        return int(text)

    return integer


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m keras_xla_dist")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser(
        "check", help="prove on this machine that training is compiled and right"
    )
    checking.add_argument("--json", action="store_true", help="print the results as JSON")
    checking.add_argument(
        "-n", "--workers", type=_at_least(2), help="run as so many workers on this machine"
    )
    checking.add_argument(
        "--only", nargs="+", choices=TRIALS, default=TRIALS, metavar="TRIAL", help="%(choices)s"
    )
    checking.add_argument(
        "--timeout", type=_at_least(1), default=300, help="seconds after which a trial has failed"
    )
    launching = commands.add_parser(
        "launch", help="run a script as several workers on this machine"
    )
    launching.add_argument(
        "-n", "--workers", type=_at_least(1), required=True, help="number of workers"
    )
    launching.add_argument(
        "--max-restarts", type=_at_least(0), default=0, help="times to restart a failed job"
    )
    for command in (checking, launching):
        command.add_argument(
            "--allow-open-ports",
            action="store_true",
            help="start the workers even if this system cannot close their ports to other machines",
        )
    launching.add_argument("script", help="the Python file that every worker runs")
    launching.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    arguments = parser.parse_args()

    workers, allow_open_ports = arguments.workers, arguments.allow_open_ports
    if arguments.command == "check":
        try:
            if workers:
                # Otherwise a refusal would look like a failed trial.
                can_close_ports(allow_open_ports)
        except ValueError as error:
            checking.error(str(error))
        names = [*arguments.only]
        return check(names, workers, arguments.timeout, arguments.json, allow_open_ports)
    if not os.path.exists(arguments.script):
        launching.error(f"no such script: {arguments.script}")
    try:
        script = [arguments.script, *arguments.arguments]
        return launch(script, workers, arguments.max_restarts, allow_open_ports)
    except ValueError as error:
        launching.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
