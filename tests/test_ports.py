"""Other machines cannot reach the workers' ports. Network namespaces play the machines."""

import contextlib
import errno
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest

from keras_xla_dist import __main__ as main
from keras_xla_dist.cli import loopback
from tests.support import ROOT

# The workers' machine has these addresses, and its neighbour the same ones with a last digit of 2.
EARLY = ["192.0.2.1/24", "2001:db8:1::1/64", "fe80::1/64"]
LATE = ["198.51.100.1/24", "2001:db8:2::1/64"]
NO_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]

# Prints those of the given addresses at which any of several connections is answered.
KNOCK = """
import json, select, socket, sys, time
sockets = {}
for host, port in json.loads(sys.argv[1]) * 12:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    client = socket.socket(family)
    client.setblocking(False)
    client.connect_ex(address)
    sockets[client] = host, port
time.sleep(0.3)
ended = select.select([], list(sockets), [], 0)[1]
answered = {sockets[s] for s in ended if not s.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)}
print(json.dumps(sorted(answered)))
"""

# The first worker also starts a server on an unguarded port, which shows that knocking works.
WORKER = """
import json, os, time
from pathlib import Path

def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.05)

config = json.loads(os.environ["TF_CONFIG"])
index = config["task"]["index"]
Path(f"ports{index}").write_text(" ".join(a.split(":")[1] for a in config["cluster"]["worker"]))
import tensorflow as tf

time.sleep(0 if index else 1)  # The other worker calls before this one's server is up.
strategy = tf.distribute.MultiWorkerMirroredStrategy()
total = strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), None)
if index == 0:
    unguarded = tf.distribute.Server({"local": ["127.0.0.1:2222"]})
Path(f"total{index}").write_text(f"{float(total)} {os.environ['NCCL_SOCKET_IFNAME']}")
wait_for("end")
"""


class Machine:
    """A network namespace, which ends with the last process in it."""

    def __init__(self, stack):
        command = ["unshare", "--net", "sh", "-c", "echo; read _"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(subprocess.Popen(command, **pipes))
        if not holder.stdout.readline():
            lack("the right to make network namespaces")
        self.pid = str(holder.pid)
        self.enter = ["nsenter", "--target", self.pid, "--net"]
        self.ip("link set lo up")

    def run(self, *command):
        return subprocess.check_output([*self.enter, *command], text=True, timeout=60)

    def ip(self, words):
        self.run("ip", *words.split())

    def knock(self, addresses, ports):
        hosts = [a.split("/")[0] + "%wire" * a.startswith("fe80") for a in addresses]
        targets = json.dumps([(host, port) for host in hosts for port in ports])
        return json.loads(self.run(sys.executable, "-I", "-c", KNOCK, targets))


def lack(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"This test needs {what}.")


@pytest.fixture
def machines():
    if not all(map(shutil.which, ["ip", "unshare", "nsenter", "setpriv"])):
        lack("iproute2 and util-linux")
    with contextlib.ExitStack() as stack:
        home, neighbour = Machine(stack), Machine(stack)
        home.ip(f"link add wire type veth peer name wire netns {neighbour.pid}")
        for machine in (home, neighbour):
            machine.ip("link set wire up")
        yield home, neighbour


def connect(machines, addresses):
    for machine, digit in zip(machines, "12", strict=True):
        for address in addresses:
            at_once = " nodad" * (":" in address)
            machine.ip(f"address add {address.replace('1/', digit + '/')} dev wire{at_once}")


@pytest.mark.parametrize(
    "ipv6",
    [
        pytest.param(True, marks=pytest.mark.versions),
        pytest.param(False, marks=pytest.mark.slow),  # gRPC then opens another kind of socket.
    ],
)
def test_no_other_machine_reaches_a_worker_at_any_time(machines, tmp_path, ipv6):
    home, neighbour = machines
    early, late = ([a for a in group if ipv6 or ":" not in a] for group in (EARLY, LATE))
    if not ipv6:
        home.run("sh", "-c", "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6")
    connect(machines, early)
    (tmp_path / "worker.py").write_text(WORKER)
    launch = [sys.executable, "-m", "keras_xla_dist", "launch", "-n", "2", "worker.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    command = [*home.enter, *NO_CAPABILITIES, *launch]
    deadline = time.monotonic() + 300

    def read(name):
        assert launcher.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
        return (tmp_path / name).read_text() if (tmp_path / name).exists() else ""

    with subprocess.Popen(command, cwd=tmp_path, env=environment) as launcher:
        try:
            while not (ports := read("ports0").split()):
                pass
            while not (read("total0") and read("total1")):
                assert neighbour.knock(early, ports) == []
            assert read("total0") == read("total1") == "2.0 lo"
            connect(machines, late)
            assert len(neighbour.knock(early + late, ["2222"])) == len(early + late)
            assert neighbour.knock(early + late, ports) == []
            assert len(home.knock(["127.0.0.1"], ports)) == 2
        except BaseException:
            launcher.kill()
            raise
        (tmp_path / "end").touch()
    assert launcher.returncode == 0


def test_a_port_stays_closed_if_the_launcher_is_gone_and_ipv6_is_turned_on(machines):
    home, neighbour = machines
    switch = "echo {} >/proc/sys/net/ipv6/conf/all/disable_ipv6"
    home.run("sh", "-c", switch.format(1))
    script = f"""
import os, runpy, socket
import encodings.idna
closed_ports = runpy.run_path({loopback.__file__!r})["closed_ports"]
os.seteuid(65534)  # Linux lets only one user's sockets share a port, and that need not be root.
with closed_ports(1) as (port,):
    inherited = [os.dup(guard) for guard in port.guards]
os.seteuid(0)
os.system({switch.format(0)!r})
os.seteuid(65534)
settings = dict(family=socket.AF_INET6, dualstack_ipv6=True, reuse_port=True)
servers = [socket.create_server(("", number), **settings) for number in (port.number, 2222)]
print(port.number, flush=True)
os.read(0, 1)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*home.enter, sys.executable, "-I", "-c", script], **pipes) as worker:
        port = int(worker.stdout.readline())
        connect(machines, EARLY)
        assert len(neighbour.knock(EARLY, [2222])) == len(EARLY)
        assert neighbour.knock(EARLY, [port]) == []


def without_steering(error):
    """Plays a system that refuses the guard's program or, without an error, ignores it."""

    def set_option(own, level, name, value):
        if (level, name) != (socket.SOL_SOCKET, loopback._SO_ATTACH_REUSEPORT_CBPF):
            return stock(own, level, name, value)
        if error:
            raise error

    stock = socket.socket.setsockopt
    return mock.patch.object(socket.socket, "setsockopt", set_option)


SYSTEMS = {
    "needs Linux": lambda: mock.patch.object(sys, "platform", "darwin"),
    "refuses": lambda: without_steering(OSError(errno.ENOPROTOOPT, "Protocol not available")),
    "ignores": lambda: without_steering(None),
}


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("command", ["launch", "check"])
def test_workers_do_not_start_if_their_ports_cannot_be_closed(system, command, capsys):
    arguments = ["kxd", command, "-n", "2", *[__file__] * (command == "launch")]
    with (
        SYSTEMS[system](),
        mock.patch.object(sys, "argv", arguments),
        mock.patch("keras_xla_dist.cli.launch.visible_gpus", return_value=[]),
        mock.patch.object(subprocess, "Popen", side_effect=AssertionError),
        pytest.raises(SystemExit, match="2"),
    ):
        main.main()
    errors = capsys.readouterr().err
    assert system in errors and "then pass `--allow-open-ports`" in errors


def test_the_flag_starts_workers_all_the_same(tmp_path, capfd, monkeypatch):
    (script := tmp_path / "worker.py").write_text("print('started')")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "argv", ["kxd", "launch", "-n2", "--allow-open-ports", str(script)])
    with SYSTEMS["refuses"](), mock.patch("signal.signal"):
        assert main.main() == 0
    output, errors = capfd.readouterr()
    assert output.count("started") == 2 and "can run code as you" in errors
