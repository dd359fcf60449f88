"""Checks that all workers have the same call, model, options and data.

Each worker describes its own as JSON, and all raise a `WorkerError` if the descriptions differ.
"""

import dataclasses
import inspect
import os
import zlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_xla_dist.errors import WorkerError
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import layers_of, optimizers_of

_SAME_CALL = "Make the same call on every worker."
_SAME_DATA = (
    "Each worker takes its rows of the same global batches, so give all the same data. If each has "
    "data of its own, pass `strategy.distribute_datasets_from_function(...)`."
)
_ARGUMENTS = {"epochs": 1, "initial_epoch": 0, "validation_freq": 1, "validation_split": 0.0}
# These may differ between equal models: the chief's weights and seeds replace the others'.
_PERSONAL = ("name", "seed", "shared_object_id")


def require_same_setup(engine: Engine, method: str, arguments: dict[str, Any]) -> None:
    """Raises unless all workers make the same call, with the same model, optimizers and options."""
    model = engine.model
    options = dataclasses.asdict(engine.given_options)
    del options["timeout"]
    call = {
        "method": method,
        **{name: arguments.get(name, default) for name, default in _ARGUMENTS.items()},
        "has validation_data": arguments.get("validation_data") is not None,
        "class_weight": _describe(arguments.get("class_weight")),
    }
    engine.team.require_same({"calls": call}, _SAME_CALL)
    compiled = getattr(keras_private.compile_config.of(model, None), "config", {})
    engine.team.require_same(
        {
            "options": options,
            "models' weights": [
                f"{w.dtype}{list(w.shape)}, trainable={w.trainable}" for w in model.weights
            ],
            "models' layers": [_describe(layer) for layer in layers_of(model)[1:]],
            "models' optimizers": [
                _describe({"class": type(optimizer).__name__, **optimizer.get_config()})
                for optimizer in optimizers_of(model)
            ],
            "losses": _describe(compiled.get("loss")),
            "loss weights": _describe(compiled.get("loss_weights")),
            "metrics": _describe(compiled.get("metrics")),
            "weighted metrics": _describe(compiled.get("weighted_metrics")),
            "values of steps_per_execution": model.steps_per_execution,
        }
    )


def require_same_data(engine: Engine, epochs: Any, is_sharded: bool, by_value: bool) -> None:
    """Raises unless the workers' data agree in all that is known before they are read."""
    adapter = epochs.data_adapter
    facts: dict[str, Any] = {"distributed": is_sharded, "steps": epochs.steps_per_epoch}
    if isinstance(adapter, keras_private.ArrayDataAdapter):
        arrays = [
            a for a in keras.tree.flatten(keras_private.array_inputs.of(adapter)) if a is not None
        ]
        facts["rows"], facts["batch_size"] = (
            keras_private.array_rows.of(adapter),
            adapter.batch_size,
        )
        facts["shapes"] = [list(array.shape[1:]) for array in arrays]
        facts["shuffle"] = bool(keras_private.array_shuffle.of(adapter))
        if by_value:  # Else `predict` would mix the rows of different arrays.
            facts["checksum"] = [_sample_checksum(array) for array in arrays]
    elif hasattr(adapter, "py_dataset"):
        facts["shuffle"] = bool(adapter.shuffle)
    if not is_sharded:
        facts["batches"] = adapter.num_batches
    engine.team.require_same({"data": facts}, _SAME_DATA)


def require_same_rows(engine: Engine, rows: int | None) -> None:
    """Raises unless the workers' next global batches have one size. None means no more data."""
    size = "no more batches" if rows is None else f"a batch of {rows} rows"
    engine.team.require_same({"data": size}, _SAME_DATA)


def require_same_contents(engine: Engine, contents: Any) -> None:
    engine.team.require_same({"data": contents}, _SAME_DATA)


def refuse_own_data(worker: int) -> None:
    """Raises the error for a worker that has rows which the chief lacks."""
    raise WorkerError(
        f"The workers' data differ: worker {worker} has rows that worker 0 lacks. {_SAME_DATA} "
        "If the rows are made or changed at random, use the same seed on every worker."
    )


def require_same_backups(engine: Engine, count: int) -> None:
    engine.team.require_same({"numbers of `BackupAndRestore` callbacks": count}, _SAME_CALL)


def _sample_checksum(array: Any) -> int | None:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
        return None
    return zlib.crc32(array[:: max(len(array) // 16, 1)].tobytes())


def _describe(value: Any) -> Any:
    """Returns a layer's, a loss's or a metric's kind and plain settings, as JSON can hold them."""
    if isinstance(value, Mapping):
        return {str(k): _describe(v) for k, v in value.items() if k not in _PERSONAL}
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    if inspect.isfunction(value):
        code = value.__code__
        # Two lambdas have one name.
        body = code.co_code, code.co_names, [c for c in code.co_consts if type(c) in (int, float)]
        is_keras = str(value.__module__).startswith("keras.")
        return value.__name__ + ("" if is_keras else f" (code {zlib.crc32(repr(body).encode())})")
    if _is_plain(value):
        return value if isinstance(value, str | int | None) else str(value)  # NaN equals nothing.
    kind = type(value)
    settings = {"class": kind.__name__}
    # A user's layer may keep anything under its arguments' names, such as its worker's index.
    if isinstance(value, keras.Loss) or kind.__module__.startswith(("keras.", "keras_hub.")):
        wrapped = keras_private.loss_settings.name
        names = {*inspect.signature(kind.__init__).parameters, "fn", wrapped}
        for name, setting in getattr(value, "__dict__", {}).items():
            is_path = isinstance(setting, str) and os.sep in setting
            is_setting = _is_plain(setting) or inspect.isfunction(setting) or name == wrapped
            is_setting |= isinstance(setting, keras.Regularizer)
            if name in names and name not in _PERSONAL and is_setting and not is_path:
                settings[name] = _describe(setting)
    if isinstance(value, keras.Layer):
        settings["dtype"] = value.dtype_policy.name
    return settings


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | np.number | None)
