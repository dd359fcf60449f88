"""Implements `explain`, which plans a model's step for one batch and reports on it."""

import math
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from keras_xla_dist.integration import checks
from keras_xla_dist.integration.data import batches, declared
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.state import room, sharding
from keras_xla_dist.integration.state.memory import memory_of
from keras_xla_dist.integration.steps.rehearsals import rehearsed
from keras_xla_dist.model import engine_of
from keras_xla_dist.options import Options
from keras_xla_dist.report import Report, report_on

_DEFAULT_BATCH_SIZE = 32


def explain(
    model: keras.Model,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    batch_size: int | None = None,
    step: Literal["train", "test", "predict"] = "train",
    analyze_memory: bool | None = None,
    memory_limit: int | str | None = None,
) -> Report:
    """Traces and plans a step for the first batch of the data, without running it.

    No weight, optimizer state or metric changes, and neither does how later steps run. Whatever
    the step builds on its first call, such as the optimizer's slots, is built.

    Args:
        model: A `DistributedXLAModel`, or a model given to `accelerate`.
        x, y, sample_weight, batch_size: As in `fit`. A generator loses its first batches.
        step: The step of `fit`, of `evaluate` or of `predict`.
        analyze_memory: Whether to have XLA size the temporaries, which takes a compilation. By
            default it does so, unless the step has already run on such a batch.
        memory_limit: The memory of each device to plan for, as in `Options`, in place of the
            model's own limit. The report's `memory.fits` says whether the step would fit.
    """
    limit = Options(memory_limit=memory_limit).memory_limit
    if step not in ("train", "test", "predict"):
        raise ValueError(f'`step` must be "train", "test" or "predict". Received: step={step!r}')
    engine = engine_of(model)
    if engine is None:
        raise ValueError(
            "`explain` needs a model that this package runs, on the TensorFlow backend. Use "
            "`kxd.explain(kxd.accelerate(model), x, y)`."
        )
    if step != "predict" and not model.compiled:
        raise ValueError('Call `model.compile(...)` first, or use `step="predict"`.')
    checks.check_trainable_setup(model)
    sharding.arrange(engine)
    data, declare, steps = _first_batch(model, x, y, sample_weight, batch_size)
    batch = batches.make_batch(data, engine.replicas)
    batch = batch if step == "predict" else declare(batch)
    trains = step == "train"
    if trains and model.built and engine.has_stock_train_step:
        room.build_optimizer(engine, engine.notices)
    asks_xla = analyze_memory is not False
    with rehearsed(engine, step, batch, None, None, limit, asks_xla, steps) as found:
        view, fitted, padding = found
        memory = memory_of(view, trains, fitted, analyze_memory)
        return report_on(fitted.program, f"{step} step of '{model.name}'", memory, padding)


def _first_batch(
    model: keras.Model, x: Any, y: Any, sample_weight: Any, batch_size: int | None
) -> tuple[Any, declared.Declare, int]:
    """Returns the first batch, and the number of batches, or 1 if that is unknown."""
    preprocess = getattr(model, "preprocess_samples", None)  # keras-hub's tasks have it.
    if preprocess is None or isinstance(x, tf.data.Dataset):
        adapter = keras_private.data_adapter(x, y, sample_weight, batch_size)
        dataset, declare = adapter.get_tf_dataset(), declared.by_adapter(adapter)
        count = adapter.num_batches
    else:
        size = batch_size or _DEFAULT_BATCH_SIZE
        data = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
        dataset = tf.data.Dataset.from_tensor_slices(_first_rows(data, size)).batch(size)
        count = math.ceil(_count_rows(x) / size)
    if preprocess is not None:
        dataset = dataset.map(preprocess)
        declare = declared.by_specs(dataset.element_spec)
    for data in dataset:
        return data, declare, count or 1
    raise ValueError("`explain` needs at least one batch, but the data is empty.")


def _count_rows(data: Any) -> int:
    if isinstance(data, tuple | dict):
        return _count_rows(next(iter(data.values() if isinstance(data, dict) else data)))
    return data.shape[0] if tf.is_tensor(data) else len(data)


def _first_rows(data: Any, count: int) -> Any:
    """Takes lists as rows, as keras-hub does."""
    if isinstance(data, tuple):
        return tuple(_first_rows(part, count) for part in data)
    if isinstance(data, dict):
        return {name: _first_rows(part, count) for name, part in data.items()}
    if data is None:
        return None
    return data[:count] if tf.is_tensor(data) else tf.constant(np.asarray(data[:count]))
