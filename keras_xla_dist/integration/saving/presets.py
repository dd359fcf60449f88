"""Lets a class with the mixin read and write the presets of the keras-hub class that it extends.

keras-hub finds a preset's class by its registered name, and treats any subclass as a different
model. So a preset is saved under the stock class where that class computes the same, and a load
substitutes the subclass for the stock class.
"""

import contextlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import layers_of, trainer_class
from keras_xla_dist.integration.saving import models
from keras_xla_dist.integration.saving.hub_private import hub_private

_SUBCLASS = "subclass"  # The key for a subclass's config. Keras reads only the stock one beside it.
# keras-hub prefers one file of weights to shards, and loads any head that it finds.
_BACKBONE_WEIGHTS = "model.weights.h5", "model.weights.json"
_TASK_WEIGHTS = *_BACKBONE_WEIGHTS, "task.weights.h5"


def stock_class(cls: type) -> Any:
    """Returns the keras-hub class that `cls` extends."""
    for base in cls.__mro__:
        # The classes of `saved_as_stock` have their stock class's module.
        if base.__module__.startswith("keras_hub.") and "__class__" not in vars(base):
            return base
    return None


def compile_as_saved(model: keras.Model, arguments: dict[str, Any]) -> None:
    """Calls `compile` with the saved arguments, even if a keras-hub task does not take `loss`.

    An object detector makes its `loss` from other arguments, so the saved loss replaces that.
    """
    stock = stock_class(type(model))
    if stock is None or "loss" in inspect.signature(stock.compile).parameters:
        model.compile(**arguments)
        return

    def with_saved_loss(original: Any, model: keras.Model, **given: Any) -> None:
        original(model, **given | {"loss": arguments["loss"]})

    with hooked(trainer_class(), "compile", with_saved_loss):
        model.compile(**{name: value for name, value in arguments.items() if name != "loss"})


class BackboneClass:
    """Acts as a task's `backbone_cls`, and hides a registered subclass from keras-hub's search.

    `TextClassifier.from_preset` picks an arbitrary registered class that has the preset's backbone,
    and drops the head if that is not the saved class.
    """

    def __set_name__(self, mixin: Any, name: str) -> None:
        self._mixin = mixin

    def __get__(self, model: Any, cls: Any) -> Any:
        backbone = super(self._mixin, cls).backbone_cls  # type: ignore[misc]
        caller = getattr(inspect.currentframe(), "f_back", None)
        is_search = caller and caller.f_code.co_qualname.startswith(hub_private.find_task.name)
        return None if is_search and stock_class(cls).backbone_cls is backbone else backbone


def load(cls: Any, from_preset: Callable[[], Any], preset: str) -> Any:
    """Calls keras-hub's `from_preset`, and makes it build `cls` in place of the stock class."""
    if stock_class(cls) is None:
        return from_preset()
    wanted = [cls]
    if (backbone := getattr(cls, "backbone_cls", None)) and stock_class(backbone):
        wanted += [backbone] if stock_class(backbone) is not backbone else []
    # A class that is not registered was saved under its bare name.
    named = {
        keras.saving.get_registered_name(base): base
        for own in wanted
        for base in reversed(own.__mro__)
        if issubclass(base, stock_class(own))
    }

    def in_place_of(saved: Any) -> Any:
        for own in wanted:
            if stock_class(own) in getattr(saved, "__mro__", ()):
                if issubclass(own, saved):
                    return own
                return saved if issubclass(saved, own) else models.saved_as_stock(own, saved)
        return saved

    def look_up(original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        return in_place_of(original(name, *args, **kwargs) or named.get(name))

    def find_task(original: Any, preset: str, _: type, backbone: type) -> Any:
        for task in keras.saving.get_custom_objects().values():
            if cls in getattr(task, "__mro__", ()) and task.backbone_cls is backbone:
                return task
        return in_place_of(original(preset, stock_class(cls), backbone))

    def with_own_config(saved: dict[str, Any]) -> dict[str, Any]:
        own = saved.get(_SUBCLASS) if "registered_name" in saved else None
        return saved | {"config": own["config"]} if own and own["name"] in named else saved

    def read_config(original: Any, *args: Any, **kwargs: Any) -> Any:
        return json.loads(json.dumps(original(*args, **kwargs)), object_hook=with_own_config)

    loader = type(hub_private.preset_loader(preset))
    with (
        hooked(keras.saving, "get_registered_object", look_up),
        keras_private.registered_object.hooked(look_up),
        hooked(loader, "check_backbone_class", lambda check, self: in_place_of(check(self))),
        hub_private.find_task.hooked(find_task),
        hub_private.read_config.hooked(read_config),
    ):
        return from_preset()


def save(
    mixin: type, model: keras.Model, stock: Any, preset_dir: Any, *args: Any, **kwargs: Any
) -> Any:
    """Calls keras-hub's `save_to_preset` so that the last good preset outlives a failure."""
    subclassed = {
        keras.saving.get_registered_name(part.__class__): part
        for part in layers_of(model)
        if _is_stock_model_with(mixin, part)
    }

    def as_stock(saved: dict[str, Any]) -> dict[str, Any]:
        part = subclassed.get(saved.get("registered_name", ""))
        return saved if part is None or _SUBCLASS in saved else _as_stock(part, saved)

    def write(folder: Any) -> Any:
        result = stock(folder, *args, **kwargs)
        for name in ("config.json", "task.json") if subclassed else ():
            # A task without the mixin has written its own file before it saves its backbone.
            source = Path(folder, name) if Path(folder, name).exists() else Path(preset_dir, name)
            with contextlib.suppress(FileNotFoundError):
                config = json.loads(source.read_text(), object_hook=as_stock)
                Path(folder, name).write_text(json.dumps(config, indent=4))
        return result

    obsolete = _TASK_WEIGHTS if hasattr(model, "save_task_weights") else _BACKBONE_WEIGHTS
    return models.whole(write, preset_dir, obsolete if stock_class(type(model)) else ())


def _is_stock_model_with(mixin: Any, model: keras.Layer) -> bool:
    """Returns whether the stock class would load all of `model`, and compute the same."""
    cls, stock = type(model), stock_class(type(model))
    is_accelerated = cls is not model.__class__ and cls.__bases__[0] is mixin
    if stock is None or not isinstance(model, mixin) or is_accelerated:
        return False
    is_abstract = stock is hub_private.Backbone or not getattr(stock, "backbone_cls", True)
    if is_abstract or cls.call is not stock.call:
        return False
    if not hasattr(model, "operations"):
        return cls.__init__ is stock.__init__ and cls.build is stock.build
    used = {id(weight) for op in model.operations for weight in getattr(op, "weights", ())}
    return all(id(weight) in used for weight in model.weights)


def _as_stock(model: keras.Model, saved: dict[str, Any]) -> dict[str, Any]:
    stock, own = stock_class(type(model)), saved["config"]
    saved = saved | {
        "module": stock.__module__,
        "class_name": stock.__name__,
        "registered_name": keras.saving.get_registered_name(stock),
    }
    author = next(base for base in type(model).__mro__ if "get_config" in vars(base))
    if author in stock.__mro__:
        return saved
    config = {
        name: own[name] if name in own else keras.saving.serialize_keras_object(value)
        for name, value in stock.get_config(model).items()
    }
    name = keras.saving.get_registered_name(author)
    return saved | {"config": config, _SUBCLASS: {"name": name, "config": own}}
