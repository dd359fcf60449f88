"""`python -m keras_xla_dist launch`, mostly with scripts that do not need TensorFlow."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

PREAMBLE = """
import json, os, sys, time
config = json.loads(os.environ["TF_CONFIG"])
index = config["task"]["index"]
"""


def start(tmp_path, body, *options, arguments=(), gpus=""):
    script = tmp_path / "a script.py"
    script.write_text(PREAMBLE + body)
    return subprocess.Popen(
        [sys.executable, "-m", "keras_xla_dist", "launch", "-n", "2", *options, script, *arguments],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": gpus},
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_workers_get_addresses_gpus_arguments_and_a_prefix(tmp_path):
    body = (
        'print(json.dumps([config["cluster"], os.environ["CUDA_VISIBLE_DEVICES"], sys.argv[1:]]))'
    )
    arguments = ["-n", "5", "$(echo x); *"]
    process = start(tmp_path, body, arguments=arguments, gpus="4,5,6,7")
    lines = sorted(process.communicate(timeout=60)[0].splitlines())
    assert process.returncode == 0 and [line[:4] for line in lines] == ["[0] ", "[1] "]
    first, second = (json.loads(line[4:]) for line in lines)
    assert first[0] == second[0] and len(set(first[0]["worker"])) == 2
    assert all(address.startswith("127.0.0.1:") for address in first[0]["worker"])
    assert (first[1], second[1], first[2]) == ("4,5", "6,7", arguments)


@pytest.mark.parametrize(
    ("failure", "status"), [("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)]
)
def test_one_failure_stops_the_others_and_gives_its_status(tmp_path, failure, status):
    body = f"""
if index:
    while not os.path.exists("started"): time.sleep(0.01)
    {failure}
print(os.getpid())
open("started", "w")
time.sleep(600)
"""
    process = start(tmp_path, body)
    output, errors = process.communicate(timeout=60)
    assert process.returncode == status and "worker 1 ended" in errors
    assert not is_running(int(output.split()[1]))


@pytest.mark.parametrize(("restarts", "status"), [(1, 3), (2, 0)])
def test_a_failed_job_is_restarted(tmp_path, restarts, status):
    body = """
if index == 0:
    open("tries", "a").write("x")
    sys.exit(3 if len(open("tries").read()) < 3 else 0)
"""
    process = start(tmp_path, body, "--max-restarts", str(restarts))
    process.communicate(timeout=60)
    assert process.returncode == status and len((tmp_path / "tries").read_text()) == restarts + 1


def test_ctrl_c_stops_every_worker_for_good(tmp_path):
    process = start(tmp_path, "print(os.getpid()); time.sleep(600)", "--max-restarts", "3")
    pids = [int(process.stdout.readline().split()[1]) for _ in range(2)]
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert process.returncode == 130 and not any(map(is_running, pids))


def test_workers_and_their_children_end_with_a_killed_launcher(tmp_path):
    body = "import subprocess\nprint(os.getpid(), subprocess.Popen(['sleep', '90']).pid)\n"
    with start(tmp_path, body + "time.sleep(90)") as process:
        pids = [int(pid) for _ in range(2) for pid in process.stdout.readline().split()[1:]]
        assert len(pids) == 4 and all(map(is_running, pids))
        process.kill()
        deadline = time.monotonic() + 60
        while any(map(is_running, pids)) and time.monotonic() < deadline:
            time.sleep(0.05)
    assert not any(map(is_running, pids))


def test_too_few_gpus_is_refused(tmp_path):
    process = start(tmp_path, "", gpus="0")
    assert "Use `-n 1`" in process.communicate(timeout=60)[1] and process.returncode == 2


def test_workers_and_restarts_share_a_cache_that_ends_with_the_job(tmp_path, monkeypatch):
    body = """
folder = os.environ["TF_XLA_FLAGS"].split('"')[1]
print(json.dumps([os.environ["TF_XLA_FLAGS"], folder, os.stat(folder).st_mode & 0o777]))
if not os.path.exists(f"{folder}/entry"):
    open(f"{folder}/entry", "w")
    sys.exit(1)
"""
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_auto_jit=0")
    process = start(tmp_path, body, "--max-restarts", "1")
    lines = process.communicate(timeout=60)[0].splitlines()
    ((flags, folder, mode),) = {tuple(json.loads(line[4:])) for line in lines}
    assert process.returncode == 0 and len(lines) > 2
    assert flags.endswith(" --tf_xla_auto_jit=0") and mode == 0o700 and not os.path.exists(folder)

    monkeypatch.setenv("TF_XLA_FLAGS", own := "--tf_xla_persistent_cache_directory=mine")
    output = start(tmp_path, 'print(os.environ["TF_XLA_FLAGS"])').communicate(timeout=60)[0]
    assert output.count(f"] {own}\n") == 2
