"""Keeps what was trained beside LoRA's adapters, such as biases, which keras-hub's file drops."""

import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from keras_xla_dist.integration.parts import layers_of
from keras_xla_dist.integration.saving import lora, models, scratch
from keras_xla_dist.integration.saving.exact_weights import Extras

_ADAPTERS = "lora_kernel_a", "lora_kernel_b"
_RANK, _OTHERS = "lora/vars/rank", "trained"
# keras-hub would load the adapters alone, in silence. Its error for a bad rank quotes this.
_REFUSAL = (
    "This file also holds trained biases or other weights, which keras-hub would drop. "
    "Call keras_xla_dist.accelerate(model) before load_lora_weights."
)

# The ids of the weights that have changed, which may have been frozen since.
_trained: weakref.WeakKeyDictionary[keras.Model, set[int]] = weakref.WeakKeyDictionary()


def note_training(model: keras.Model) -> None:
    for part in filter(_has_adapters, layers_of(model)):
        _trained.setdefault(part, set()).update(map(id, part.trainable_weights))


def save_with_weights(model: keras.Model, extras: Extras) -> None:
    """Has a weights file hold the LoRA factors, and say which other weights have been trained."""
    lora.cover(model, extras)
    if _has_adapters(model):
        others = _others(model)
        extras.put(_OTHERS, np.packbits([key in others for key in sorted(_weights(model))]))


def load_with_weights(model: keras.Model, extras: Extras, stock: Callable[[], None]) -> None:
    stock()
    lora.cover(model, extras)
    if _has_adapters(model) and (bits := extras.get(_OTHERS)) is not None:
        weights = _weights(model)
        flags = zip(sorted(weights), np.unpackbits(bits), strict=False)
        _trained.setdefault(model, set()).update(id(weights[key]) for key, bit in flags if bit)


def save(backbone: keras.Model, stock: Any, filepath: Any) -> None:
    """Writes keras-hub's own file if the adapters are all that can have changed."""
    lora.require_factors(backbone)
    others = _others(backbone)

    def write(path: Any) -> None:
        stock(path)
        if others:
            with h5py.File(path, "r+") as file:
                file.create_group(_OTHERS).attrs["rank"] = file[_RANK][()]
                del file[_RANK]
                file[_RANK] = _REFUSAL
                for key, weight in others.items():
                    file[_OTHERS][key] = keras.ops.cast(weight, _stored_as(weight)).numpy()

    models.whole(write, filepath)


def load(backbone: keras.Model, stock: Any, filepath: Any) -> None:
    with h5py.File(filepath, "r") as file:
        others = {key: value[()] for key, value in file.get(_OTHERS, {}).items()}
        count = sum(name.isdigit() for name in file["lora"])
    weights = _weights(backbone)
    for key, value in others.items():
        if key not in weights or tuple(weights[key].shape) != value.shape:
            raise ValueError(
                f"{filepath} has a weight `{key}` of shape {value.shape}, and this model has none. "
                "Load the adapters into the preset that they were trained on."
            )
    with scratch.folder() as folder:
        readable = shutil.copyfile(filepath, Path(folder, Path(filepath).name))
        with h5py.File(readable, "r+") as file:
            if others:
                del file[_RANK]
                file[_RANK] = file[_OTHERS].attrs["rank"]
        stock(readable)
    if (loaded := sum(weight.name == _ADAPTERS[0] for weight in backbone.weights)) != count:
        raise ValueError(
            f"{filepath} has adapters for {count} layers, and this model for {loaded}. On a fresh "
            "model, call `enable_lora` with the `target_layer_names` of training, and then load."
        )
    for key, value in others.items():
        weights[key].assign(value)
        _trained.setdefault(backbone, set()).add(id(weights[key]))


def _has_adapters(part: keras.Layer) -> bool:
    return hasattr(part, "save_lora_weights") and any(w.name in _ADAPTERS for w in part.weights)


def _others(backbone: keras.Model) -> dict[str, keras.Variable]:
    """Returns the weights beside the adapters that training can have changed."""
    changed = _trained.get(backbone, set()) | set(map(id, backbone.trainable_weights))
    return {key: weight for key, weight in _weights(backbone).items() if id(weight) in changed}


def _weights(backbone: keras.Model) -> dict[str, keras.Variable]:
    """Names all weights but the adapters by their layer's place, since layers' names repeat."""
    layers = [layer for layer in layers_of(backbone) if layer.weights]
    # A weight's own layer comes after those that hold that layer.
    places = {id(weight): index for index, layer in enumerate(layers) for weight in layer.weights}
    return {f"{places[id(w)]}.{w.name}": w for w in backbone.weights if w.name not in _ADAPTERS}


def _stored_as(weight: keras.Variable) -> str:
    return "float32" if weight.dtype == "bfloat16" else weight.dtype  # HDF5 has no such type.
