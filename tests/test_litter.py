"""A process that is killed leaves no weights in a temporary file or folder."""

import gc
import os
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest

from keras_xla_dist.core.variables import whole_values
from tests.support import ROOT

KILLED = """
import os, signal, sys
import keras, numpy as np
import keras_xla_dist as kxd
from keras_xla_dist.core.variables import whole_values

folder = sys.argv[1]
model = kxd.accelerate(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]))
model.save_weights(f"{folder}/old.weights.h5")
kept = whole_values.Assignment(np.ones(1000), keeps=True)

def die():
    if not os.fork():  # As a data loader's process would, it outlives its parent.
        os.setsid()
        sys.stdin.read()
        os._exit(0)
    print(len(os.listdir(os.environ["TMPDIR"])), len(os.listdir(folder)), flush=True)
    os.killpg(0, signal.SIGKILL)

# Each of these is under way when the next begins, so that one kill meets them all.
actions = [
    lambda: model.save_weights(f"{folder}/local.weights.h5"),
    lambda: model.save(f"file://{folder}/remote.keras"),
    lambda: model.load_weights(f"file://{folder}/old.weights.h5"),
    die,
]
keras.layers.Dense.save_own_variables = lambda *_: actions.pop(0)()
keras.layers.Dense.load_own_variables = lambda *_: actions.pop(0)()
actions.pop(0)()
"""


@pytest.mark.slow
def test_sigkill_to_the_process_group_leaves_only_the_finished_files(tmp_path):
    temporary, home = tmp_path / "temporary", tmp_path / "home"
    temporary.mkdir(), home.mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", KILLED, home],
        env={**os.environ, "TMPDIR": str(temporary)},
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        assert process.wait(200) == -signal.SIGKILL
        # The remote save's stage, Keras's two folders, and the local stage beside the old file.
        assert process.stdout.readline().split() == [b"3", b"2"]
        deadline = time.monotonic() + 20
        while len(left := [*temporary.iterdir(), *home.iterdir()]) > 1:
            assert time.monotonic() < deadline, left
            time.sleep(0.05)
    assert left == [home / "old.weights.h5"]


def test_the_chiefs_values_share_one_file_that_has_no_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    kept = [whole_values.Assignment(np.full(size, size), keeps=True) for size in range(50)]
    for _ in range(20):  # As repeated loads would.
        kept[7] = whole_values.Assignment(np.full(7, 7), keeps=True)
    assert [list(one.read().view("int64")) for one in kept] == [[n] * n for n in range(50)]
    assert os.listdir(tmp_path) == [] and len(os.listdir("/proc/self/fd")) <= before + 1
    assert os.fstat(kept[0]._spool._file.fileno()).st_size == 8 * (sum(range(50)) + 7)
    del kept
    assert len(os.listdir("/proc/self/fd")) <= before
