"""Says what kind of device a name stands for, and how much memory a GPU has.

All code that treats CPUs and GPUs differently asks this module, so that tests can replace
`hardware` and have logical CPUs play GPUs.
"""

import functools
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private

# The boot id tells machines apart, unlike host names: all containers on a machine see the same one.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Hardware:
    """Describes this machine's devices. The dry run swaps in a version whose CPUs play GPUs."""

    def kind(self, device: str) -> str:
        """Returns "CPU" or "GPU"."""
        return tf.DeviceSpec.from_string(device).device_type

    def cards(self, gpus: Sequence[str]) -> list[str]:
        """Names the card behind each GPU. Logical devices and MIG slices share their card."""
        descriptions = (_gpus()[_index(gpu)].physical_device_desc for gpu in gpus)
        buses = (re.findall(r"pci bus id: ([^,]*)", text) for text in descriptions)
        return [f"{_BOOT_ID.read_text().strip()} {bus}" for bus in buses]

    def memory(self, gpu: str) -> int:
        """Returns how many bytes of the GPU's memory TensorFlow may use."""
        return _gpus()[_index(gpu)].memory_limit

    def memory_in_use(self, gpu: str) -> int:
        """Returns how many bytes this process's tensors occupy on the GPU."""
        return tf.config.experimental.get_memory_info(f"GPU:{_index(gpu)}")["current"]


hardware = Hardware()


def kind_of(device: str) -> str:
    return hardware.kind(device)


def cards_of(devices: Sequence[str]) -> list[str]:
    """Returns the name of each device's card, or an empty list unless all devices are GPUs."""
    return hardware.cards(devices) if all(kind_of(one) == "GPU" for one in devices) else []


def memory_of(devices: Sequence[str], own_bytes: int) -> int | None:
    """Returns the bytes that a job may use on the fullest GPU, or None unless all are GPUs.

    `own_bytes` is the size of the job's own variables, which count as part of what it may use.
    """
    if not all(kind_of(one) == "GPU" for one in devices):
        return None
    # The rest of the process, such as a teacher or a reference model, keeps what it holds.
    others = {gpu: max(hardware.memory_in_use(gpu) - own_bytes, 0) for gpu in devices}
    return min(hardware.memory(gpu) - taken for gpu, taken in others.items())


def identity(devices: Sequence[str]) -> Hashable:
    """Returns the key under which to keep what has been learned about these devices."""
    return hardware, *devices


@functools.cache
def _gpus() -> dict[int, Any]:
    found = tf_private.list_local_devices(tf_private.context().config)
    return {_index(device.name): device for device in found if device.device_type == "GPU"}


def _index(device: str) -> int:
    return tf.DeviceSpec.from_string(device).device_index
