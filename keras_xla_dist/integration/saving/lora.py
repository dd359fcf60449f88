"""Keeps the two factors of LoRA layers, and their base kernels, through every save and load.

Keras writes a layer's merged kernel, and loads it with both factors zero. Neither factor then has
a gradient, so they stay zero, and that is how this module recognises a merged layer.
"""

import collections
import contextlib
import functools
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import layers_of
from keras_xla_dist.integration.saving import exact_weights
from keras_xla_dist.integration.saving.exact_weights import Extras

_FACTORS = "lora_kernel_a", "lora_kernel_b", "lora_embeddings_a", "lora_embeddings_b"
_ALPHA = "lora_alpha"
_CAUSE = (
    "Both LoRA factors of a layer are zero, because it was loaded from a file that has only merged "
    "kernels or other LoRA settings, or was loaded before `kxd.accelerate`."
)
_CURE = (
    "If keras_xla_dist wrote the file, enable LoRA with the rank and `lora_alpha` of training, and "
    "call `load_weights` on the accelerated model. Files of stock Keras and of this package's "
    "early releases have no factors. To train new adapters on a file's weights, load the file "
    "before `enable_lora`."
)


def is_enabled(layer: keras.Layer) -> bool:
    return getattr(layer, "lora_enabled", False) and not isinstance(layer, keras.Model)


def settings(layer: keras.Layer) -> dict[str, Any] | None:
    """Returns the arguments of `enable_lora`, if the layer has Keras's own kind of LoRA."""
    if is_enabled(layer) and any(hasattr(layer, name) for name in _FACTORS):
        return {"rank": int(layer.lora_rank), _ALPHA: _alpha(layer)}
    return None


def _is_factor(weight: keras.Variable) -> bool:
    return weight.name in _FACTORS


def layers(model: keras.Model) -> list[keras.Layer]:
    return list(filter(is_enabled, layers_of(model)))


def cover(model: keras.Model, extras: Extras) -> None:
    """Hooks a model's LoRA layers for the save or the load that has just reached the model."""
    for number, layer in enumerate(layers(model)):
        if extras.is_outermost or not exact_weights.is_covered(layer):
            exact_weights.cover(layer, _save, functools.partial(_load, number))


def require_factors(model: keras.Model) -> None:
    """Raises if a load has merged the adapters into the kernels, which leaves them empty."""
    if any(_is_merged(layer, np.asarray) for layer in layers(model)):
        raise ValueError(
            f"The adapters would be empty. {_CAUSE} What they had learned is in the kernels, "
            f"which `save_weights` and `save_to_preset` keep. {_CURE}"
        )


def warn_if_merged(model: keras.Model) -> None:
    """Warns if a LoRA layer has only zero factors, which training cannot change."""
    if any(_is_merged(layer, _own_part) for layer in layers(model)):
        warnings.warn(f"{_CAUSE} They would stay zero in training. {_CURE}", stacklevel=1)


def _is_merged(layer: keras.Layer, read: Callable[[keras.Variable], np.ndarray]) -> bool:
    factors = list(filter(_is_factor, layer.weights))
    return bool(factors) and not any(read(factor).any() for factor in factors)


def _own_part(weight: keras.Variable) -> np.ndarray:
    """Reads the first replica's copy or block of a weight, which needs no other worker."""
    value = keras_private.variable_value.of(weight)
    return getattr(value, "values", [value])[0].numpy()


def _save(layer: keras.Layer, extras: Extras) -> None:
    extras.put(_ALPHA, np.float64(_alpha(layer)))
    for name, weight in zip(_names(layer), layer.weights, strict=True):
        extras.put(name, weight.numpy())


def _load(number: int, layer: keras.Layer, extras: Extras, stock: Callable[[], None]) -> None:
    with _unless_the_base_changes(layer):
        stock()
    weights = layer.weights
    if (alpha := extras.get(_ALPHA)) is None:
        values = [extras.get_numbered(number, index) for index in range(len(weights))]
    else:
        values = list(map(extras.get, _names(layer)))
    fits = (v is not None and v.shape == w.shape for w, v in zip(weights, values, strict=True))
    if alpha in (None, _alpha(layer)) and all(fits):
        for weight, value in zip(weights, values, strict=True):
            weight.assign(value)
    warn_if_merged(layer)


def _names(layer: keras.Layer) -> Iterator[str]:
    """Yields a name for each weight, since their order depends on quantising and freezing."""
    seen: collections.Counter[str] = collections.Counter()
    for weight in layer.weights:
        yield f"{weight.name}.{seen[weight.name]}" if seen[weight.name] else weight.name
        seen[weight.name] += 1


def _alpha(layer: keras.Layer) -> float:
    return float(getattr(layer, _ALPHA, None) or 0)


@contextlib.contextmanager
def _unless_the_base_changes(layer: keras.Layer) -> Iterator[None]:
    """Lets Keras zero the first factor only if the load changes the layer's other weights.

    Otherwise the file holds the base model itself, on which LoRA can start again.
    """
    first = next(filter(_is_factor, layer.weights), None)
    held_back = []

    def assign(original: Any, variable: keras.Variable, value: Any) -> Any:
        return held_back.append(value) if variable is first else original(variable, value)

    def checksums() -> list[int]:
        return [zlib.crc32(_own_part(w).tobytes()) for w in layer.weights if not _is_factor(w)]

    before = checksums()
    with hooked(keras.Variable, "assign", assign):
        yield
    if first is not None and held_back and checksums() != before:
        first.assign(held_back[-1])
