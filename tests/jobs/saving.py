"""Workers that save and load a sharded LoRA model."""

import os
import sys
import tempfile
from pathlib import Path

import keras
import tensorflow as tf

import keras_xla_dist as kxd
from keras_xla_dist.core.variables import blocks
from tests.cluster import save_result
from tests.support import state_of, train
from tests.test_lora import DATA, adam, with_lora


def main(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    folder, index = Path(folder), strategy.cluster_resolver.task_id
    (temporary := folder / f"temporary-{index}").mkdir()
    tempfile.tempdir = str(temporary)
    blocks.FEWEST_ELEMENTS = 2
    keras.utils.set_random_seed(0)
    with kxd.sharded(strategy):
        model = kxd.accelerate(with_lora())
        model.compile(adam(), "mse")
    train(model, DATA, epochs=1)
    model.save_weights(path := folder / f"{index}.weights.h5")
    train(model, DATA, epochs=1)
    if index == 0:
        model.load_weights(path)
    # The chief now holds every weight for the others. A kill would leave what has a name.
    named_files = [name for name in os.listdir(temporary) if not name.startswith("__")]
    train(model, DATA, epochs=1)
    save_result(folder, index, (state_of(model), named_files))


if __name__ == "__main__":
    main(*sys.argv[1:])
