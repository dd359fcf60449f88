"""Trains on a Ray cluster, which starts the workers and sets their `TF_CONFIG`.

pip install "ray[train]"
python examples/ray_train.py  # Set RAY_ADDRESS to use a cluster that is already running.
"""

import argparse
import tempfile

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.tensorflow import TensorflowTrainer


def train_on_worker() -> None:
    import keras
    import numpy as np
    import tensorflow as tf

    import keras_xla_dist as kxd

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        layers = [keras.Input((8,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1)]
        model = kxd.accelerate(keras.Sequential(layers))
        model.compile(keras.optimizers.Adam(0.01), "mse", jit_compile="auto")

    # Every worker passes the same arrays, and trains on its share of each batch.
    x = np.random.default_rng(0).normal(size=(512, 8)).astype("float32")
    history = model.fit(x, x.sum(axis=1), batch_size=64, epochs=5, verbose=0).history
    first, *_, last = history["loss"]
    print(
        f"{strategy.num_replicas_in_sync} replicas: loss went from {first:.4f} to {last:.4f}",
        flush=True,
    )
    ray.train.report({"loss": last})


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--storage", help="a folder that all nodes share, if there are several")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        TensorflowTrainer(
            train_on_worker,
            scaling_config=ScalingConfig(num_workers=arguments.workers, use_gpu=arguments.gpu),
            run_config=RunConfig(storage_path=arguments.storage or scratch),
        ).fit()
