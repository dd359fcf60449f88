"""No long wait is silent, and every compilation is counted."""

import os
import pty
import subprocess
import sys

import keras
import pytest

import keras_xla_dist as kxd
from tests import support
from tests.support import assert_close, pair, state_of, train

# Each phase is drawn out, so that the test does not depend on the machine's speed.
SLOW_START = """
import time, keras, numpy as np, tensorflow as tf, keras_xla_dist as kxd
from keras_xla_dist.core import pipeline
from keras_xla_dist.core.run.functions import RegionFunction

def slowly(function):
    return lambda *args: time.sleep(0.8) or function(*args)

pipeline.partition = slowly(pipeline.partition)
pipeline.make_schedule = slowly(pipeline.make_schedule)
RegionFunction.__call__ = slowly(RegionFunction.__call__)
with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
    model = kxd.accelerate(keras.Sequential([keras.layers.Dense(1)]))
model.compile("sgd", slowly(keras.losses.MeanSquaredError()))
model.fit(np.ones((4, 2)), np.ones((4, 1)), batch_size=2, verbose=0)
"""


@pytest.mark.slow
def test_a_terminal_shows_each_phase_and_is_left_clean():
    ours, theirs = pty.openpty()
    environment = os.environ | {"COLUMNS": "100"}
    command = [sys.executable, "-c", SLOW_START]
    with subprocess.Popen(command, stderr=theirs, env=environment, cwd=support.ROOT) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal:
            shown = b""
            with pytest.raises(OSError):  # Linux's way to say that the other end has closed.
                while True:
                    shown += terminal.read(4096)
    assert process.returncode == 0, shown
    phases = ["building the model", "train step: recording", "train step: dividing"]
    phases += ["train step: planning", "train step: compiling part 1", "joining the step's parts"]
    places = [shown.decode().find(f" s] {phase}") for phase in phases]
    assert min(places) > 0 and places == sorted(places), shown
    assert shown.endswith(b"\r\x1b[K")


def test_a_log_gets_no_status_line(capfd):
    train(pair()[0], epochs=1)
    assert "\x1b[K" not in capfd.readouterr().err


@pytest.mark.parametrize("steps_per_execution", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_the_first_update_of_an_accumulation_is_counted(steps_per_execution, capsys):
    model, oracle = pair(
        optimizer=lambda: keras.optimizers.SGD(0.1, gradient_accumulation_steps=4),
        steps_per_execution=steps_per_execution,
        distribute_options=kxd.Options(collective="ring"),
    )
    history = train(model, epochs=3, callbacks=[kxd.callbacks.XLAMonitor()])
    assert history["compilations"] == [1, 2, 2]
    assert "compiled the train step again: it took a branch" in capsys.readouterr().out
    train(oracle, epochs=3)
    assert_close(state_of(model), state_of(oracle))
