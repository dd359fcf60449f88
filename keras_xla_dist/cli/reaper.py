"""Kills the workers of a launcher that was itself killed, and so could not.

It reads the ids of their process groups, one a line, until the launcher's end closes the pipe.
"""

import contextlib
import os
import signal
import sys

if __name__ == "__main__":
    for group in sys.stdin.read().split():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(group), signal.SIGKILL)
