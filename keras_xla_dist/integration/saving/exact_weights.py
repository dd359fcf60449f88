"""Adds to a weights file what Keras's own save would lose.

That goes into a group which stock Keras does not look at, so it is replaced with the weights.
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
    """The arrays that one layer keeps beside Keras's, in a file that Keras is writing or reading.

    They pass through Keras's own store, so they reach every kind of file, and count towards the
    size of a shard. Each is an entry of its own, since Keras 3.10 loses one that spans two shards.
    """

    def __init__(self, store: Any, path: str) -> None:
        self._store, self._path = store, path
        self.is_outermost = not path  # Whether the file is of this layer, and not of its holder.

    def put(self, name: str, array: Any) -> None:
        self._store.make(self._entry(name))["0"] = array

    def get(self, name: str) -> np.ndarray | None:
        entry = self._store.get(self._entry(name))
        return np.asarray(entry["0"]) if "0" in entry else None

    def get_numbered(self, layer: int, weight: int) -> np.ndarray | None:
        """Reads a LoRA layer's weight from a backup of version 0.2 or 0.3, which numbered both."""
        stored = self._store.h5_file.get(f"{_GROUP}/lora/{layer}/{weight}")
        return None if stored is None else _array(stored)

    def _entry(self, name: str) -> str:
        return "/".join(filter(None, (_GROUP, "model", self._path, name)))


def cover(
    layer: Any,
    save: Callable[[Any, Extras], None],
    load: Callable[[Any, Extras, Callable[[], None]], None],
) -> None:
    """Has `save` follow each save of a layer's own variables, and `load` surround each load.

    The methods go on the object, so they run whichever of Keras's functions handles the file,
    and whatever the layer's class overrides. A model's run before those of its layers.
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
    """Saves a backup: the weights that train, even while their averages have been swapped in."""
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
