"""Saves and loads the weights that were trained beside LoRA's adapters, such as biases.

keras-hub's `save_lora_weights` drops them. This module tracks which weights have been trained, and
adds them to the adapters' file.
"""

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
# keras-hub would silently load only the adapters. This text is stored in place of the rank, so that
# keras-hub fails with an error that quotes it.
_REFUSAL = (
    "This file also holds trained biases or other weights, which keras-hub would drop. "
    "Call keras_xla_dist.accelerate(model) before load_lora_weights."
)

# The ids of the weights that have changed, which may have been frozen since.
_trained: weakref.WeakKeyDictionary[keras.Model, set[int]] = weakref.WeakKeyDictionary()


def note_training(model: keras.Model) -> None:
    """Remembers which weights of the backbones with adapters are trainable now."""
    for part in filter(_has_adapters, layers_of(model)):
        _trained.setdefault(part, set()).update(map(id, part.trainable_weights))


def save_with_weights(model: keras.Model, extras: Extras) -> None:
    """Adds the LoRA factors to a weights file, and notes which other weights were trained."""
    lora.cover(model, extras)
    if _has_adapters(model):
        others = _others(model)
        extras.put(_OTHERS, np.packbits([key in others for key in sorted(_weights(model))]))


def load_with_weights(model: keras.Model, extras: Extras, stock: Callable[[], None]) -> None:
    """Calls the stock load, and restores what `save_with_weights` added to the file."""
    stock()
    lora.cover(model, extras)
    if _has_adapters(model) and (bits := extras.get(_OTHERS)) is not None:
        weights = _weights(model)
        flags = zip(sorted(weights), np.unpackbits(bits), strict=False)
        _trained.setdefault(model, set()).update(id(weights[key]) for key, bit in flags if bit)


def save(backbone: keras.Model, stock: Any, filepath: Any) -> None:
    """Saves the adapters and any other trained weights. Without those, the file is keras-hub's."""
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
    """Loads the adapters and any other trained weights, and raises if they do not fit the model."""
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
    """Returns all weights but the adapters, keyed by their layer's index, since names repeat."""
    layers = [layer for layer in layers_of(backbone) if layer.weights]
    # A weight's own layer comes after those that hold that layer.
    places = {id(weight): index for index, layer in enumerate(layers) for weight in layer.weights}
    return {f"{places[id(w)]}.{w.name}": w for w in backbone.weights if w.name not in _ADAPTERS}


def _stored_as(weight: keras.Variable) -> str:
    return "float32" if weight.dtype == "bfloat16" else weight.dtype  # HDF5 has no such type.
