"""Sets up each framework on several replicas, and runs its training loop."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.suite import Tick

imports_mb = 0.0  # The resident memory once the framework is imported.


def megabytes(field: str) -> float:
    """Returns a figure of this process's memory, such as `VmRSS`."""
    kibibytes = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kibibytes) * 1024 / 1e6


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak_mb() -> float:
    """Returns the peak of resident memory above the imports."""
    return megabytes("VmHWM") - imports_mb


def _note_imports() -> None:
    global imports_mb
    imports_mb = megabytes("VmRSS")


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


def start_keras(name: str, replicas: int = 2) -> tuple[Any, Any]:
    """Returns the contender's Keras, and the strategy or distribution in whose scope to build."""
    is_jax = name.startswith("jax")
    os.environ["KERAS_BACKEND"] = "jax" if is_jax else "tensorflow"
    os.environ["JAX_NUM_CPU_DEVICES"] = str(replicas)
    if name == "autocluster":
        os.environ["TF_XLA_FLAGS"] = "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"
    strategy = None if is_jax else tensorflow_strategy(name, replicas)
    if name.startswith("tf-keras"):
        import tf_keras as keras
    else:
        import keras
        import keras_hub  # noqa: F401
    if is_jax:
        keras.distribution.set_distribution(strategy := keras.distribution.DataParallel())
    keras.utils.set_random_seed(0)
    _note_imports()
    return keras, strategy


def fit(keras: Any, model: Any, tick: Tick, **arguments: Any) -> None:
    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            model.stop_training = tick(float(logs["loss"]))

    model.fit(**arguments, shuffle=False, verbose=0, callbacks=[Clock()])


def start_torch() -> tuple[int, int]:
    """Returns this process's rank, and the number of processes."""
    import torch

    _note_imports()
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def data_parallel(network: Any, name: str) -> Any:
    import torch

    model = torch.nn.parallel.DistributedDataParallel(network.train(), gradient_as_bucket_view=True)
    return torch.compile(model) if name == "torch-compile" else model


def torch_loop(optimizer: Any, losses: Iterable[Any], tick: Tick) -> None:
    """Takes a step for each loss, which `losses` computes when it is asked for the next."""
    for loss in losses:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if tick(loss.item()):
            break


def sum_over_torch_processes(number: float) -> float:
    import torch

    torch.distributed.all_reduce(total := torch.tensor(number))
    return total.item()
