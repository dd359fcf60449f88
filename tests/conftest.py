"""Six logical CPUs. `CPU:0` is the host, so a misplaced resource fails as it does on GPUs.

With `KXD_TEST_DEVICE=GPU`, the replicas are logical devices on the first GPU instead.
"""

import atexit
import gc
import os
import shutil
import tempfile

# The tests compile hundreds of tiny steps, and run each a few times.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
)
# On some processors oneDNN is on, whose allocator keeps what is freed and hides the tests' peaks.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
# Replicas, workers and tests then share their compiled code. The cache starts empty in each run.
if "TF_XLA_FLAGS" not in os.environ:
    _cache = tempfile.mkdtemp(prefix="kxd-tests-")
    atexit.register(shutil.rmtree, _cache, ignore_errors=True)
    os.environ["TF_XLA_FLAGS"] = f"--tf_xla_persistent_cache_directory={_cache}"

import keras
import pytest
import tensorflow as tf
from keras.src.utils.naming import reset_uids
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


def pytest_addoption(parser):
    parser.addoption("--part", help="run one of equal parts of the selected tests, as in 2/8")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.option.part:
        return
    own, count = map(int, config.option.part.split("/"))
    parts = {}  # Tests that share a launch or an oracle stay together.

    def part_of(index, item):
        group = item.get_closest_marker("xdist_group")
        return parts.setdefault(group.args if group else index, index * count // len(items) + 1)

    items[:] = [item for index, item in enumerate(items) if part_of(index, item) == own]


def pytest_collection_finish():
    gc.freeze()  # Or each collection walks all of TensorFlow's modules.


@pytest.fixture(autouse=True)
def _default_names_and_policy():
    reset_uids()  # Equal models get equal names, and so equal regions.
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=True, scope="module")
def _free_graphs():
    yield
    gc.collect()
