"""Adds to a weights file what Keras's own save would lose.

Examples are LoRA factors and the arrays in callbacks' state. They go into an HDF5 group that stock
Keras ignores. Since they are in the same file, they are replaced together with the weights.
"""

import functools
from collections.abc import Callable
from typing import Any

import h5py
import keras
import numpy as np

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.integration import checks
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import optimizers_of
from keras_xla_dist.integration.saving import files

_GROUP = "keras_xla_dist"


class Extras:
    """Stores one layer's extra arrays in a file that Keras is writing or reading.

    The arrays pass through Keras's own store, so they reach every kind of file, and count towards
    the size of a shard. Each is an entry of its own, since Keras 3.10 loses one that spans two
    shards.
    """

    def __init__(self, store: Any, path: str) -> None:
        self._store, self._path = store, path
        self.is_outermost = not path  # Whether this layer is the file's top-level object.

    def put(self, name: str, array: Any) -> None:
        self._store.make(self._entry(name))["0"] = array

    def get(self, name: str) -> np.ndarray | None:
        entry = self._store.get(self._entry(name))
        return np.asarray(entry["0"]) if "0" in entry else None

    def get_numbered(self, layer: int, weight: int) -> np.ndarray | None:
        """Reads a LoRA weight by layer and weight number, as backups of 0.2 and 0.3 stored it."""
        stored = self._store.h5_file.get(f"{_GROUP}/lora/{layer}/{weight}")
        return None if stored is None else _array(stored)

    def _entry(self, name: str) -> str:
        return "/".join(filter(None, (_GROUP, "model", self._path, name)))


def cover(
    layer: Any,
    save: Callable[[Any, Extras], None],
    load: Callable[[Any, Extras, Callable[[], None]], None],
) -> None:
    """Hooks a layer so that `save` runs after it saves its variables, and `load` wraps its load.

    The hooks are set on the instance, so they run whichever of Keras's functions handles the file,
    and whatever the layer's class overrides. A model's hooks run before those of its layers.
    """
    vars(layer)["save_own_variables"] = functools.partial(_save_own, layer, save)
    vars(layer)["load_own_variables"] = functools.partial(_load_own, layer, load)


def is_covered(layer: keras.Layer) -> bool:
    return "load_own_variables" in vars(layer)


def _save_own(layer: keras.Layer, save: Callable[..., None], store: Any) -> None:
    extras = _extras_in(store)
    type(layer).save_own_variables(layer, store)
    if extras:
        save(layer, extras)


def _load_own(layer: keras.Layer, load: Callable[..., None], store: Any) -> None:
    stock = functools.partial(type(layer).load_own_variables, layer, store)
    if extras := _extras_in(store):
        load(layer, extras, stock)
    else:
        stock()


def _extras_in(store: Any) -> Extras | None:
    path = keras_private.entry_path.of(store, None)  # A user may pass a plain dict.
    return Extras(store, path) if path is not None and checks.is_supported() else None


def write(model: keras.Model, path: str, arrays: list[np.ndarray], is_swapped: bool) -> None:
    """Saves a backup's weights and `arrays`.

    It saves the trained weights as such, even while `SwapEMAWeights` has swapped in their averages.
    """
    pairs = _with_averages(model) if is_swapped else []
    others = {id(one): other for pair in pairs for one, other in (pair, pair[::-1])}

    def value(original: Any, variable: keras.Variable) -> Any:
        return original(others.get(id(variable), variable))

    with hooked(keras.Variable, "value", value):
        if not arrays:
            model.save_weights(path)
            return
        with files.appearing_whole(path) as local:
            model.save_weights(local)
            with h5py.File(local, "a") as file:
                for index, array in enumerate(arrays):
                    name = f"{_GROUP}/callbacks/{index}"
                    # HDF5 has no bfloat16 or float8.
                    file[name] = array if array.dtype.isbuiltin == 1 else array.astype("float32")
                    file[name].attrs["dtype"] = array.dtype.name


def read(path: str) -> list[np.ndarray]:
    """Returns the arrays that `write` was given."""
    with keras_private.file_utils.File(path, "rb") as stream, h5py.File(stream) as file:
        stored = file.get(f"{_GROUP}/callbacks", {})
        return [_array(stored[str(index)]) for index in range(len(stored))]


def _array(stored: h5py.Dataset) -> np.ndarray:
    return np.asarray(stored).astype(stored.attrs["dtype"])


def is_swapped(callbacks: list[Any]) -> bool:
    """Returns whether a `SwapEMAWeights` callback has swapped the averages into the model."""
    return any(map(keras_private.is_swapped.of, _swappers(callbacks)))


def swap_again(model: keras.Model, callbacks: list[Any]) -> None:
    """Swaps the moving averages into the model, without the rounding of the callback's own swap."""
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
