"""Saves the parts of a model's training set-up that Keras's configs leave out.

These are the options that change a step's result, which weights are frozen, and the LoRA settings
of a keras-hub model. They are stored beside the weights, so that no class's `get_config` or
`compile` has to handle them.
"""

import dataclasses
import json
import traceback
import weakref
from typing import Any

import keras
import numpy as np

from keras_xla_dist.integration import checks
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import layers_of
from keras_xla_dist.integration.saving import lora
from keras_xla_dist.integration.saving.exact_weights import Extras
from keras_xla_dist.integration.saving.hub_private import hub_private
from keras_xla_dist.options import Options

# The other options only tune a step for a machine, and do not change its result.
_OPTIONS = "loss_is_scaled", "clip", "batch_norm", "compression"
_SETUP = "setup"
_unbuilt: weakref.WeakSet[keras.Model] = weakref.WeakSet()  # Their optimizers wait for `load`.


def build_optimizer(model: keras.Model) -> None:
    """Builds the optimizer, or leaves that until `load_model` knows which weights train."""
    if checks.is_supported() and _is_loading_a_model():
        _unbuilt.add(model)
    elif model.optimizer is not None and model.built:
        model.optimizer.build(model.trainable_variables)


def save(engine: Engine, extras: Extras) -> None:
    """Adds the set-up to the file, if Keras is saving a whole model and not only its weights."""
    if not _is_inside(keras_private.save_archive.name, keras_private.save_folder.name):
        return
    model, options = engine.model, engine.given_options
    changed = [name for name in _OPTIONS if getattr(options, name) != getattr(Options, name)]
    setup: dict[str, Any] = {"options": {name: getattr(options, name) for name in changed}}
    if model.non_trainable_weights:
        setup["layers"] = list(map(_describe, _weighted_layers(model)))
        setup["trainable"] = [bool(weight.trainable) for weight in model.weights]
    if any(setup.values()):
        extras.put(_SETUP, np.frombuffer(json.dumps(setup).encode(), np.uint8))


def load(model: keras.Model, engine: Engine | None, extras: Extras) -> None:
    """Restores the set-up of a model that `load_model` has made. `load_weights` leaves it alone."""
    if not _is_loading_a_model():
        return
    if (text := extras.get(_SETUP)) is not None:
        setup, layers = json.loads(text.tobytes()), _weighted_layers(model)
        if engine and setup["options"]:
            options = dataclasses.replace(engine.given_options, **setup["options"])
            engine.configure(engine.mode, options)
        if len(setup.get("layers", ())) == len(layers) > 0:
            _restore(layers, setup["layers"])
        if len(setup.get("trainable", ())) == len(model.weights) > 0:
            for weight, is_trainable in zip(model.weights, setup["trainable"], strict=True):
                weight.trainable = is_trainable
    if model in _unbuilt and model.optimizer is not None and model.built:
        model.optimizer.build(model.trainable_variables)
    _unbuilt.discard(model)


def _describe(layer: keras.Layer) -> dict[str, Any]:
    described: dict[str, Any] = {"trainable": bool(layer.trainable)}
    if settings := lora.settings(layer):
        described["lora"] = settings
    if places := hub_private.lora_layers.of(layer, None):
        described["adapters"] = {"rank": int(hub_private.lora_rank.of(layer)), "layers": [*places]}
    return described


def _restore(layers: list[keras.Layer], descriptions: list[dict[str, Any]]) -> None:
    # Setting a layer's `trainable` sets that of the layers inside it, so those come later.
    pairs = sorted(zip(layers, descriptions, strict=True), key=lambda p: -len(layers_of(p[0])))
    for layer, described in pairs:
        layer.trainable = described["trainable"]
        if settings := described.get("lora"):
            if not lora.is_enabled(layer):
                layer.enable_lora(settings["rank"])
            layer.lora_alpha = settings["lora_alpha"]  # Keras resets this when it builds a layer.
        if adapters := described.get("adapters"):
            hub_private.lora_rank.set(layer, adapters["rank"])
            hub_private.lora_layers.set(layer, adapters["layers"])


def _weighted_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in layers_of(model) if layer.weights]


def _is_loading_a_model() -> bool:
    return _is_inside(keras_private.load_archive.name, keras_private.load_folder.name)


def _is_inside(*functions: str) -> bool:
    """Returns whether one of `functions` is on the call stack, as Keras gives no other sign."""
    return any(frame.f_code.co_name in functions for frame, _ in traceback.walk_stack(None))
