"""Trains one workload in one way, in this process, and prints the measurements as JSON."""

import argparse
import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from workloads import SCALED, WORKLOADS, Workload

STEPS_PER_EXECUTION = 16
CONTENDERS = {
    "kxd": "This package",
    "kxd-spe": f"This package, steps_per_execution={STEPS_PER_EXECUTION}",
    "kxd-sharded": 'This package, shard="optimizer"',
    "kxd-overlap": "This package, overlap=True",
    "kxd-cache": "This package, with an empty cache of compiled code",
    "kxd-warm": "This package, with the cache that kxd-cache has filled",
    "kxd-function": "`kxd.function` in a custom loop",
    "stock": "Stock Keras 3",
    "autocluster": "Stock Keras 3 with XLA auto-clustering",
    "tf-keras": "tf-keras",
    "tf-keras-xla": "tf-keras with XLA and dense gradients, which needs GPUs or one replica",
    "hand-split": "Custom loop, forward and backward compiled",
    "jax": "Keras on JAX, DataParallel",
    "jax-spe": f"Keras on JAX, steps_per_execution={STEPS_PER_EXECUTION}",
    "torch": "PyTorch, DDP on two processes",
    "torch-compile": "The same with `torch.compile`",
    "one-device": "One device with XLA, the whole batch",
}
WORKER_CONTENDERS = {
    "kxd-workers": "This package, two workers",
    "tf-keras-workers": "tf-keras, two workers",
}
OPTIONS = {"kxd-sharded": {"shard": "optimizer"}, "kxd-overlap": {"overlap": True}}
# Called with the number of steps that have just ended.
Tick = Callable[[int], None]


def tensorflow_strategy(name: str, replicas: int) -> Any:
    import tensorflow as tf

    if name.endswith("workers"):
        return tf.distribute.MultiWorkerMirroredStrategy()
    if name == "one-device":
        return tf.distribute.get_strategy()
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus and os.environ.get("KXD_BENCHMARK_GPUS"):  # Or CPUs would pass for them.
        raise SystemExit('TensorFlow sees no GPU. Install it with `pip install ".[cuda]"`.')
    if len(gpus) > 1:
        return tf.distribute.MirroredStrategy()
    device = (gpus or tf.config.list_physical_devices("CPU"))[0]
    part = tf.config.LogicalDeviceConfiguration(memory_limit=4096 if gpus else None)
    tf.config.set_logical_device_configuration(device, [part] * replicas)
    return tf.distribute.MirroredStrategy([f"{device.device_type}:{i}" for i in range(replicas)])


def fit(
    keras: Any, model: Any, workload: Workload, tick: Tick, steps_per_call: int, epochs: int
) -> Callable[[], float]:
    x, y = workload.data()
    settings = {"batch_size": workload.batch, "epochs": epochs, "shuffle": False, "verbose": 0}

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            tick(min(steps_per_call, workload.steps))

    return lambda: model.fit(x, y, callbacks=[Clock()], **settings).history["loss"][-1]


def custom_loop(
    name: str, strategy: Any, model: Any, workload: Workload, tick: Tick, epochs: int
) -> Callable[[], float]:
    import tensorflow as tf

    def gradients(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
            loss = tf.reduce_sum(losses) / workload.batch
        return loss, tape.gradient(loss, model.trainable_weights)

    def step(x: Any, y: Any) -> Any:
        # A compiled function is tied to one device's variables, so each replica needs its own.
        compute = tf.function(gradients, jit_compile=True) if name == "hand-split" else gradients
        loss, grads = compute(x, y)
        model.optimizer.apply(grads, model.trainable_weights)
        return loss

    if name == "kxd-function":
        import keras_xla_dist as kxd

        step = kxd.function(step)
    with strategy.scope():
        model.optimizer.build(model.trainable_weights)
    dataset = tf.data.Dataset.from_tensor_slices(workload.data()).batch(workload.batch, True)
    batches = list(strategy.experimental_distribute_dataset(dataset))
    run = tf.function(
        lambda batch: tf.add_n(strategy.experimental_local_results(strategy.run(step, batch)))
    )

    def train() -> float:
        for _ in range(epochs):
            losses = []
            for batch in batches:
                losses.append(float(run(batch)))
                tick(1)
        return float(np.mean(losses))

    return train


def sum_densely(optimizer: Any) -> None:
    """XLA cannot compile the gather of a sparse gradient."""
    import tensorflow as tf

    aggregate = optimizer.aggregate_gradients
    optimizer.aggregate_gradients = lambda pairs: aggregate(
        [(tf.convert_to_tensor(gradient), variable) for gradient, variable in pairs]
    )


def prepare(
    name: str, workload: Workload, tick: Tick, replicas: int, options: dict[str, Any], epochs: int
) -> Callable[[], float]:
    """Builds a contender. Returns what trains it, and gives the last epoch's loss."""
    if name.startswith("torch"):
        import torch_peer

        return torch_peer.prepare(workload, name == "torch-compile", tick, epochs)
    options = options | OPTIONS.get(name, {})
    steps_per_call = STEPS_PER_EXECUTION if name.endswith("-spe") else 1
    settings: dict[str, Any] = {"steps_per_execution": steps_per_call}
    os.environ["KERAS_BACKEND"] = "jax" if name.startswith("jax") else "tensorflow"
    if name == "autocluster":
        os.environ["TF_XLA_FLAGS"] = "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"
    if name.startswith("jax"):
        os.environ["JAX_NUM_CPU_DEVICES"] = str(replicas)
    keras = __import__("tf_keras" if name.startswith("tf-keras") else "keras")
    keras.utils.set_random_seed(0)

    if name.startswith("jax"):
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        strategy, scope = None, keras.distribution.distribution().scope()
    else:
        strategy = tensorflow_strategy(name, replicas)
        scope = strategy.scope()
    with scope:
        model = workload.model(keras)
        clipping = (
            {"global_clipnorm": options.pop("global_clipnorm")}
            if "global_clipnorm" in options
            else {}
        )
        if name.startswith("kxd") and name != "kxd-function":
            import keras_xla_dist as kxd

            settings["jit_compile"] = options.pop("jit_compile", "auto")
            kxd.accelerate(model, distribute_options=kxd.Options(**options))
        elif name.startswith("tf-keras") or name == "one-device":
            settings["jit_compile"] = name in ("tf-keras-xla", "one-device")
        optimizer = workload.make_optimizer(keras, **clipping)
        if name == "tf-keras-xla":
            sum_densely(optimizer)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer, loss, metrics=[], **settings)
    if name in ("hand-split", "kxd-function"):
        return custom_loop(name, strategy, model, workload, tick, epochs)
    return fit(keras, model, workload, tick, steps_per_call, epochs)


def say(*words: str) -> None:
    task = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {})
    if not task.get("index") and os.environ.get("RANK", "0") == "0":
        print(*words, flush=True)


def measure(
    name: str,
    workload: Workload,
    replicas: int,
    options: dict[str, Any],
    rounds: int,
    turns: Path | None,
) -> list[dict[str, Any]]:
    """Returns each round's figures. The first epoch warms up, and each later one is a round."""
    seconds, counts = [], []

    def tick(steps: int) -> None:
        nonlocal start
        seconds.append(time.perf_counter() - start)
        counts.append(steps)
        epochs, rest = divmod(sum(counts), workload.steps)
        if turns and not rest and epochs <= rounds:
            say("WAITING")
            while not (turns / str(epochs)).exists():
                time.sleep(0.05)
        start = time.perf_counter()

    train = prepare(name, workload, tick, replicas, options, 1 + rounds)
    # Initialising a large table takes more memory than training it, so that peak is forgotten.
    Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    loss = train()
    peak_kb = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    figures = []
    for epoch in np.reshape(seconds, (1 + rounds, -1))[1:]:
        calls = epoch[1:] if len(epoch) > 1 else epoch  # The first has the epoch's fixed cost.
        quartiles = np.percentile(1000 * calls / counts[0], [50, 25, 75])
        figures.append(
            dict(zip(("step_ms", "step_low_ms", "step_high_ms"), quartiles, strict=True))
        )
        figures[-1]["epoch_ms"] = 1000 * float(epoch[0] - np.median(calls))
    figures[0] |= {"first_step_s": sum(seconds[:2]), "peak_mb": int(peak_kb) / 1024, "loss": loss}
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS | WORKER_CONTENDERS)
    parser.add_argument("workload", choices=WORKLOADS | SCALED)
    parser.add_argument(
        "--replicas", type=int, default=2, help="logical devices, without several GPUs"
    )
    parser.add_argument(
        "--options", type=json.loads, default={}, help="arguments of Options, as JSON"
    )
    parser.add_argument("--rounds", type=int, default=2, help="epochs after the first")
    parser.add_argument("--turns", type=Path, help="a folder in which file N lets round N begin")
    arguments = parser.parse_args()
    chosen = (WORKLOADS | SCALED)[arguments.workload]
    settings = arguments.replicas, arguments.options, arguments.rounds, arguments.turns
    say("RESULT", json.dumps(measure(arguments.contender, chosen, *settings)))
