"""Writes a backup's weights file, with what Keras's own save would lose.

That goes into a group which stock Keras does not look at, so it is replaced with the weights.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import h5py
import keras
import numpy as np

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import layers_of, optimizers_of
from keras_xla_dist.integration.saving import files

_GROUP = "keras_xla_dist"


def write(model: keras.Model, path: str, arrays: list[np.ndarray], is_swapped: bool) -> None:
    """Saves the weights that train, even while their averages have been swapped in."""
    pairs = _with_averages(model) if is_swapped else []
    others = {id(one): other for pair in pairs for one, other in (pair, pair[::-1])}

    def value(original: Any, variable: keras.Variable) -> Any:
        return original(others.get(id(variable), variable))

    with hooked(keras.Variable, "value", value):
        extras: dict[str, Any] = {f"callbacks/{index}": one for index, one in enumerate(arrays)}
        extras |= _unmerged(model)
        if not extras:
            model.save_weights(path)
            return
        with files.appearing_whole(path) as local:
            model.save_weights(local)
            with h5py.File(local, "a") as file:
                for name, extra in extras.items():
                    array = extra.numpy() if isinstance(extra, keras.Variable) else extra
                    # HDF5 has no bfloat16 or float8.
                    is_plain = array.dtype.isbuiltin == 1
                    file[f"{_GROUP}/{name}"] = array if is_plain else array.astype("float32")
                    file[f"{_GROUP}/{name}"].attrs["dtype"] = array.dtype.name


def read(model: keras.Model, path: str) -> list[np.ndarray]:
    """Follows Keras's load of the file. Returns the arrays that `write` was given."""
    with _local(path) as local, h5py.File(local) as file:

        def array(name: str) -> np.ndarray:
            stored = file[f"{_GROUP}/{name}"]
            return np.asarray(stored).astype(stored.attrs["dtype"])

        weights = _unmerged(model)
        if all(
            getattr(file.get(f"{_GROUP}/{n}"), "shape", 0) == w.shape for n, w in weights.items()
        ):
            for name, weight in weights.items():
                weight.assign(array(name))
        return [array(f"callbacks/{i}") for i in range(len(file.get(f"{_GROUP}/callbacks", ())))]


def is_swapped(callbacks: list[Any]) -> bool:
    return any(map(keras_private.is_swapped.of, _swappers(callbacks)))


def swap_again(model: keras.Model, callbacks: list[Any]) -> None:
    """Swaps the averages in, without the rounding of the callback's own sums."""
    for callback in _swappers(callbacks)[:1]:
        for weight, average in _with_averages(model):
            trained = weight.numpy()
            weight.assign(average.numpy())
            average.assign(trained)
        keras_private.is_swapped.set(callback, True)


def _swappers(callbacks: list[Any]) -> list[Any]:
    return [c for c in callbacks if isinstance(c, keras.callbacks.SwapEMAWeights)]


def _with_averages(holder: Any) -> list[tuple[keras.Variable, keras.Variable]]:
    weights = keras_private.optimized_variables.of(holder, ())
    own = zip(weights, keras_private.averages.of(holder, ()), strict=False)
    inner = (pair for optimizer in optimizers_of(holder) for pair in _with_averages(optimizer))
    return [*(pair for pair in own if pair[1] is not None), *inner]


def _unmerged(model: keras.Model) -> dict[str, keras.Variable]:
    """Keras saves a LoRA layer merged, and loads it with both factors zero, which stalls them."""
    layers = [layer for layer in layers_of(model) if getattr(layer, "lora_enabled", False)]
    return {
        f"lora/{number}/{index}": weight
        for number, layer in enumerate(layers)
        for index, weight in enumerate(layer.weights)
    }


@contextlib.contextmanager
def _local(path: str) -> Iterator[str]:
    if not files.is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        keras_private.file_utils.copy(path, local := os.path.join(folder, "latest.weights.h5"))
        yield local
