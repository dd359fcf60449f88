"""Saves and restores the state of callbacks, such as the best score of `EarlyStopping`.

The state is encoded as JSON and a list of arrays, so that a backup can hold it.
"""

import collections
import numbers
import zlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_xla_dist.integration.keras_private import keras_private

KINDS = (
    keras.callbacks.CSVLogger,
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)
# These look like state, since Keras gives `min_delta` its sign when it first finds `monitor_op`.
_DERIVED = "min_delta", "monitor_op"
_COLLECTIONS = list, tuple, collections.deque


class CallbackState:
    """Reads and restores the plain attributes of callbacks that changed since training began.

    So a subclass's own counters are kept, while settings such as `patience` come from the script.
    """

    def __init__(self, callbacks: list[Any]) -> None:
        self.callbacks: dict[str, Any] = {}  # Keyed by names that are the same in the next run.
        counts: collections.Counter[str] = collections.Counter()
        for callback in callbacks:
            if kind := next((k.__name__ for k in KINDS if isinstance(callback, k)), None):
                name = f"{kind} {getattr(callback, 'monitor', '')}".strip()
                name += " best" * bool(getattr(callback, "save_best_only", False))
                counts[name] += 1
                self.callbacks[f"{name} {counts[name]}"] = callback
        self._at_first: dict[str, dict[str, Any]] = {}

    def begin(self) -> None:
        """Records the initial attributes, after callbacks reset themselves in `on_train_begin`."""
        for name, callback in self.callbacks.items():
            self._at_first[name] = _attributes(callback)
            # A checkpoint carries these over from an earlier `fit`, which the next run may skip.
            for key in (
                "best",
                keras_private.batches_since_save.name,
                keras_private.last_batch.name,
            ):
                self._at_first[name].pop(key, None)

    def read(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        """Returns the state as JSON, and the arrays that it refers to, such as `best_weights`."""
        arrays: list[np.ndarray] = []

        def keep(array: np.ndarray) -> int:
            arrays.append(array)
            return len(arrays) - 1

        states = {}
        for name, callback in self.callbacks.items():
            first = self._at_first.get(name, {})
            states[name] = {
                key: encoded(getattr(callback, key), keep)
                for key, now in _attributes(callback).items()
                if key not in first or now != first[key]
            }
        return states, arrays

    def restore(self, states: dict[str, Any], arrays: list[np.ndarray]) -> None:
        for name, callback in self.callbacks.items():
            for key, saved in states.get(name, {}).items():
                value, old = _decoded(saved, arrays), getattr(callback, key, None)
                if isinstance(value, list) and isinstance(old, collections.deque):
                    value = collections.deque(value, old.maxlen)
                setattr(callback, key, value)


def encoded(value: Any, keep: Callable[[np.ndarray], int] | None = None) -> Any:
    """Returns numbers, strings, arrays and their collections as JSON, or raises `TypeError`.

    `keep` stores an array, and returns the number that stands for it in the JSON.
    """
    if isinstance(value, np.generic | np.ndarray | tf.Tensor) and np.ndim(value) == 0:
        value = np.asarray(value).item()
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufV" and keep:
        return {"array": keep(value)}
    if type(value) in _COLLECTIONS:
        items = [encoded(item, keep) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    if type(value) is dict:
        return {"dict": [[encoded(key), encoded(item, keep)] for key, item in value.items()]}
    raise TypeError(type(value))


def _decoded(saved: Any, arrays: list[np.ndarray]) -> Any:
    match saved:
        case {"array": index}:
            return arrays[index]
        case {"tuple": items}:
            return tuple(_decoded(items, arrays))
        case {"dict": pairs}:
            return dict(_decoded(pairs, arrays))
        case list():
            return [_decoded(item, arrays) for item in saved]
    return saved


def _attributes(callback: Any) -> dict[str, Any]:
    found = {}
    for key, value in vars(callback).items():
        if key not in _DERIVED and key != "params":
            try:
                found[key] = encoded(value, _fingerprint)
            except (TypeError, RecursionError):
                continue
    return found


def _fingerprint(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())
