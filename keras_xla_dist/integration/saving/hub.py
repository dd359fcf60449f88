"""Routes keras-hub's methods for saving and loading through this package's versions.

The mixin offers such a method only on models that inherit it from keras-hub. Backbones without the
mixin get the methods as instance attributes.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_xla_dist.integration import checks
from keras_xla_dist.integration.parts import layers_of
from keras_xla_dist.integration.saving import adapters, exact_weights, models, presets


class IfInherited:
    """Decorates a method of the mixin so that it exists only if a later base class has it too.

    keras-hub tests for the presence of these methods.
    """

    def __init__(self, method: Any) -> None:
        self._method = method

    def __set_name__(self, mixin: Any, name: str) -> None:
        self._mixin, self._name = mixin, name

    def __get__(self, model: Any, cls: Any) -> Any:
        if cls is not self._mixin:
            getattr(super(self._mixin, cls), self._name)
        return self._method.__get__(model, cls)


def cover_backbones(mixin: type, model: keras.Model) -> None:
    """Gives this package's methods for saving and loading to the backbones inside `model`.

    Users save a task's backbone through the backbone's own methods, and it does not have the mixin.
    """
    methods: dict[str, Callable[..., Any]] = {
        "save_to_preset": functools.partial(presets.save, mixin),
        "save_lora_weights": adapters.save,
        "load_lora_weights": adapters.load,
        "load_weights": _load_weights,
        "export_to_transformers": lambda _, stock, path: models.whole(stock, path),
    }
    for part in layers_of(model):
        if hasattr(part, "save_lora_weights") and not isinstance(part, mixin):
            exact_weights.cover(part, adapters.save_with_weights, adapters.load_with_weights)
            for name, method in methods.items():
                if hasattr(part, name):
                    vars(part).setdefault(name, _in_front(method, part, getattr(part, name)))


def _load_weights(backbone: keras.Model, stock: Any, *args: Any, **kwargs: Any) -> Any:
    with models.through_the_disk() if checks.is_supported() else contextlib.nullcontext():
        return stock(*args, **kwargs)


def _in_front(method: Callable[..., Any], part: keras.Model, stock: Any) -> Any:
    return functools.update_wrapper(functools.partial(method, part, stock), stock)
