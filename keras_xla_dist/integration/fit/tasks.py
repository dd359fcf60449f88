"""Lets `fit` shuffle the arrays and strings that are passed to a keras-hub task.

A task turns them into a dataset, with `tf.data` or with `grain`, and Keras ignores `shuffle` for
any dataset. This module gives the task a dataset of `TaskRows` instead.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.integration.data.task_rows import TaskRows
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.parts import layers_of
from keras_xla_dist.integration.saving.hub_private import hub_private

_DEFAULT_BATCH_SIZE = 32


def taking_rows(engine: Engine) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the engine's model, if it is a task, reads `TaskRows`."""
    if "keras_hub" not in sys.modules or not hasattr(engine.model, "preprocess_samples"):
        return contextlib.nullcontext()
    if hub_private.build_dataset.path in hub_private.moved():
        engine.notices.warn(
            "With this release of keras-hub, `fit` cannot shuffle arrays or strings. Install "
            "`keras-xla-dist[nlp]`, or pass a shuffled `tf.data.Dataset`.",
            UserWarning,
        )
        return contextlib.nullcontext()
    return hub_private.build_dataset.hooked(functools.partial(_build_dataset, engine.model))


def _build_dataset(
    task: keras.Model,
    original: Callable[..., Any],
    x: Any,
    y: Any,
    sample_weight: Any,
    batch_size: int | None,
    preprocess: Any,
) -> Any:
    stock = functools.partial(original, x, y, sample_weight, batch_size, preprocess)
    is_dataset = isinstance(x, tf.data.Dataset) or hub_private.is_grain_dataset(x)
    if is_dataset or getattr(preprocess, "__self__", task) is not task:
        return stock()
    inputs = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
    size = batch_size or _DEFAULT_BATCH_SIZE
    # Only a graph's random draws can be repeated by other workers and by a restart. But code of
    # the user's own that was written for `grain` may do in each call what a trace does only once.
    if _has_stock_preprocessing(task):
        with contextlib.suppress(Exception):  # Below, keras-hub reports or avoids the error.
            return TaskRows(_as_tensors(inputs), size).traced(preprocess)
    if isinstance(stock(), tf.data.Dataset):
        return TaskRows(_as_tensors(inputs), size).traced(preprocess)
    rows = TaskRows(hub_private.as_numpy(inputs), size)
    return rows.in_python(functools.partial(hub_private.preprocess_in_python, preprocess))


def _has_stock_preprocessing(task: keras.Model) -> bool:
    preprocessor = getattr(task, "preprocessor", None)
    layers = layers_of(preprocessor) if isinstance(preprocessor, keras.Layer) else [preprocessor]
    parts = [task.preprocess_samples, *(layer for layer in layers if layer is not None)]
    modules = (getattr(part, "__module__", "") for part in parts)
    return all(module.startswith(("keras.", "keras_hub.")) for module in modules)


def _as_tensors(inputs: Any) -> Any:
    """Converts inputs to tensors as keras-hub does, which takes a list for one array."""

    def convert(leaf: Any) -> Any:
        is_foreign = hasattr(leaf, "__array__") and not tf.is_tensor(leaf)
        return keras.ops.convert_to_numpy(leaf) if is_foreign else leaf

    with tf.device("CPU:0"):
        return tf.data.Dataset.from_tensors(
            keras.tree.map_structure(convert, inputs)
        ).get_single_element()
