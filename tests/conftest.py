"""Six logical CPUs. `CPU:0` is the host, so a misplaced resource fails as it does on GPUs.

With `KXD_TEST_DEVICE=GPU`, the replicas are logical devices on the first GPU instead.
"""

import gc
import os

# The tests compile hundreds of tiny steps, and run each a few times.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import keras
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

# Collectives of three replicas run in another order than the replicas', as on partly linked GPUs.
context.context()._config = tf.compat.v1.ConfigProto()
context.context()._config.gpu_options.experimental.collective_ring_order = "1,3,2"

if os.environ.setdefault("KXD_TEST_DEVICE", "CPU") == "GPU":
    gpu = tf.config.list_physical_devices("GPU")[0]
    tf.config.set_visible_devices(gpu, "GPU")
    part = tf.config.LogicalDeviceConfiguration(memory_limit=256)
    tf.config.set_logical_device_configuration(gpu, [part] * 6)
    tf.config.experimental.enable_tensor_float_32_execution(False)
else:
    tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 6
)


@pytest.fixture(autouse=True)
def _default_policy():
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=True, scope="module")
def _free_graphs():
    yield
    gc.collect()
