"""Kills the workers if their launcher is killed before it can stop them.

This script runs beside the launcher, and reads the ids of the workers' process groups from a pipe,
one on each line. The pipe closes when the launcher dies, and the script then kills those groups.
"""

import contextlib
import os
import signal
import sys

if __name__ == "__main__":
    for group in sys.stdin.read().split():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(group), signal.SIGKILL)
