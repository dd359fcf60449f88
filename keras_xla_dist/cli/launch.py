"""Implements `launch`, which runs a script as several workers on this machine.

Each worker gets a `TF_CONFIG`, a port and a share of the GPUs, and its output is prefixed with its
index. If one worker fails, the launcher stops the others and may restart the job.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import IO

from keras_xla_dist.cli import loopback, reaper, xla_cache
from keras_xla_dist.cli.gpus import gpu_environments, visible_gpus

# Seconds from SIGTERM to SIGKILL. After a signal, the workers need time to write a backup.
_GRACE_AFTER_FAILURE = 5.0
_GRACE_AFTER_SIGNAL = 60.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DEFAULTS = {"NCCL_SOCKET_IFNAME": "lo"}  # NCCL opens ports of its own.


class _Stopped(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


def can_close_ports(allow_open_ports: bool) -> bool:
    """Returns whether the workers' ports can be closed to other machines.

    Raises:
        ValueError: If they cannot, and `allow_open_ports` is false.
    """
    obstacle = loopback.obstacle()
    if obstacle is None:
        return True
    danger = (
        f"The workers' ports cannot be closed to other machines ({obstacle}), and whoever reaches "
        "them can run code as you."
    )
    if not allow_open_ports:
        raise ValueError(
            f"{danger} Block incoming connections with a firewall, or use a container that "
            "publishes no ports, and then pass `--allow-open-ports`."
        )
    _say(danger)
    return False


def launch(
    command: Sequence[str], workers: int, max_restarts: int = 0, allow_open_ports: bool = False
) -> int:
    """Runs `python *command` in `workers` processes. Returns the first failure's status, or 0."""
    environments = gpu_environments(visible_gpus(), workers)
    new_ports = loopback.closed_ports if can_close_ports(allow_open_ports) else loopback.open_ports

    def stop(number: int, frame: FrameType | None) -> None:
        raise _Stopped(number)

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    try:
        with xla_cache.private_cache() as cache:
            environments = [cache | environment for environment in environments]
            for attempt in range(max_restarts + 1):
                if attempt:
                    _say(f"restarting the job ({attempt} of {max_restarts})")
                with new_ports(workers) as ports, _reaping() as reap_later:
                    status = _run_once(command, environments, ports, reap_later)
                if status == 0:
                    break
    except _Stopped as stopped:
        return 128 + stopped.number
    return status


@contextlib.contextmanager
def _reaping() -> Iterator[Callable[[int], object]]:
    """Yields a function that registers a process group to be killed if the launcher is killed."""
    command = [sys.executable, "-I", reaper.__file__]
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True
    ) as process:
        assert process.stdin is not None
        write = process.stdin.write
        try:
            yield lambda group: write(b"%d\n" % group)
        finally:
            process.kill()  # The workers' groups are gone, and their ids may be reused.


def _run_once(
    command: Sequence[str],
    environments: list[dict[str, str]],
    ports: list[loopback.Port],
    reap_later: Callable[[int], object],
) -> int:
    cluster = {"worker": [f"127.0.0.1:{port.number}" for port in ports]}
    processes: list[subprocess.Popen[bytes]] = []
    relays: list[threading.Thread] = []
    endings: queue.Queue[tuple[int, int]] = queue.Queue()
    grace = _GRACE_AFTER_FAILURE
    try:
        for index, environment in enumerate(environments):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            process = subprocess.Popen(
                [sys.executable, *command],
                env={
                    **_DEFAULTS,
                    **os.environ,
                    **environment,
                    **ports[index].environment,
                    "TF_CONFIG": config,
                    "PYTHONUNBUFFERED": "1",
                },
                pass_fds=ports[index].guards,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # A group of its own, so that stopping a worker stops its children too.
                start_new_session=True,
            )
            processes.append(process)
            reap_later(process.pid)
            for source, target in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
                relays.append(_in_background(_relay, source, target.buffer, index))
            _in_background(lambda p, i: endings.put((i, p.wait())), process, index)
        for _ in processes:
            index, status = endings.get()
            if status:
                how = f"signal {-status}" if status < 0 else f"status {status}"
                _say(f"worker {index} ended with {how}; stopping the others")
                return 128 - status if status < 0 else status
        return 0
    except _Stopped:
        grace = _GRACE_AFTER_SIGNAL
        _say("stopping the workers; interrupt again to kill them")
        raise
    finally:
        _stop_all(processes, grace)
        for relay in relays:
            relay.join(_GRACE_AFTER_FAILURE)


def _stop_all(processes: list[subprocess.Popen[bytes]], grace: float) -> None:
    try:
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + grace
        while time.monotonic() < deadline and any(p.returncode is None for p in processes):
            time.sleep(0.05)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _relay(source: IO[bytes], target: IO[bytes], index: int) -> None:
    for line in source:
        target.write(b"[%d] %s\n" % (index, line.rstrip(b"\n")))
        target.flush()


def _in_background(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _say(text: str) -> None:
    print(f"[launch] {text}", file=sys.stderr, flush=True)
