"""Starts real worker processes on loopback."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import time

from keras_xla_dist.cli import loopback
from tests.support import ROOT

_DUMPING = ("horovod_script", "parameter_server")


class Cluster:
    """Runs `python -m tests.jobs.<job> <folder> <arguments>` once for each task."""

    def __init__(self, folder, job, *arguments, tasks=("worker", "worker")):
        self.folder = folder
        self.processes = []
        assert loopback.obstacle() is None, "Other machines could reach the tests' workers."
        # Only the workers keep the guards, so a port refuses connections once its worker is dead.
        with loopback.closed_ports(len(tasks)) as ports:
            self._start(job, arguments, tasks, ports)

    def _start(self, job, arguments, tasks, ports):
        folder, addresses, places = self.folder, {}, []
        for task, port in zip(tasks, ports, strict=True):
            places.append({"type": task, "index": len(addresses.setdefault(task, []))})
            addresses[task].append(f"127.0.0.1:{port.number}")
        for index, place in enumerate(places):
            with (folder / f"{index}.log").open("w") as log:
                process = subprocess.Popen(
                    [sys.executable, "-m", f"tests.jobs.{job}", folder, *map(str, arguments)],
                    env={
                        **os.environ,
                        **ports[index].environment,
                        # XLA dumps only what it compiles, and these jobs read their dumps.
                        **({"TF_XLA_FLAGS": ""} if job in _DUMPING else {}),
                        "TF_CONFIG": json.dumps({"cluster": addresses, "task": place}),
                    },
                    pass_fds=ports[index].guards,
                    cwd=ROOT,
                    stdout=log,
                    stderr=log,
                )
            self.processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
            process.wait()

    def output(self, index):
        return (self.folder / f"{index}.log").read_text()

    def wait(self, index, timeout=400):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.processes[index].wait(timeout)
        raise AssertionError(f"Process {index} hangs:\n{self.output(index)[-3000:]}")

    def results(self, count=None):
        """Waits for the first `count` processes to succeed, and returns what they saved."""
        indices = range(count or len(self.processes))
        deadline = time.monotonic() + 600
        while not any(p.poll() for p in self.processes) and time.monotonic() < deadline:
            if all(self.processes[index].poll() == 0 for index in indices):
                return [pickle.loads((self.folder / f"{i}.pickle").read_bytes()) for i in indices]
            time.sleep(0.1)
        raise AssertionError(
            "\n\n".join(self.output(i)[-2500:] for i in range(len(self.processes)))
        )


def run_job(folder, job, *arguments, workers=2):
    with Cluster(folder, job, *arguments, tasks=["worker"] * workers) as cluster:
        return cluster.results()


def save_result(folder, index, result):
    (folder / f"{index}.pickle").write_bytes(pickle.dumps(result))


def outcome_of(function, *arguments):
    """Returns what a call raised, in words that can be pickled and compared."""
    try:
        return f"returned {function(*arguments)}"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def thread_count():
    return len(os.listdir("/proc/self/task"))
