"""Inspects the stages of a `tf.data.Dataset`, without reading or copying the dataset.

The stages and their functions show whether the order needs seeds, whether rows change at random,
and whether a pass depends on the passes before it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.graph.op_facts import byte_size
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration.data import checksums, seeding

# Stages that begin one pass over their input by their first element, and sources that have no
# state. Any other stage is assumed to carry state between passes, and a wrong guess only costs
# time.
_PLAIN_STAGES = frozenset(
    "Batch Csv Filter FixedLengthRecord FlatMap GroupByWindow Interleave Map Options PaddedBatch "
    "ParallelBatch ParallelInterleave ParallelMap ParseExample Prefetch Random Range Shard Shuffle "
    "Skip SparseTensorSlice Take Tensor TensorSlice TextLine TFRecord Unbatch Zip "
    "AssertCardinality".split()
)
_READERS = ("TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset")
_PYTHON = frozenset({"PyFunc", "EagerPyFunc"})
_STATE = frozenset({"AssignVariableOp", "AssignAddVariableOp", "RngReadAndSkip"})
_LARGEST_GRAPH_BYTES = 2**30  # A graph holds the dataset's tensors, and cannot reach 2 GB.


class Pipeline:
    """Answers questions about a dataset and all the stages that feed it."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.dataset = dataset
        self._stages = _stages(dataset)

    @functools.cached_property
    def functions(self) -> dict[str, Any]:
        wrappers = _attributes(list(map(vars, self._stages)), tf_private.DatasetFunction)
        return {wrapper.function.name.decode(): wrapper.function for wrapper in wrappers}

    @functools.cached_property
    def needs_seeds(self) -> bool:
        """Returns whether processes would read it differently, unless `seeding` rewrites it."""
        return (
            any(map(_is_unseeded, self._stages))
            or any(tf_private.keeps_order.of(stage, None) == "false" for stage in self._stages)
            or self.dataset.options().deterministic is False
            or any(map(seeding.is_loose, self._bodies))
            or (self._has(seeding.is_parallel_loop) and self._has(seeding.is_random))
        )

    @property
    def can_be_copied(self) -> bool:
        # TensorFlow would read a GPU's variable as if it were in the host's memory.
        if any(t.dtype == tf.resource and "CPU" not in t.device for t in self._captures):
            return False
        captured = [t for t in self._captures if t.dtype not in (tf.variant, tf.resource)]
        return sum(map(_bytes_of, [*self._tensors, *captured])) < _LARGEST_GRAPH_BYTES

    @property
    def reads_files(self) -> bool:
        return any(op.startswith(_READERS) for op in self._operations)

    def draws(self) -> bool | None:
        """Returns whether rows may be changed or chosen at random, or None if that is hidden.

        Python code, for example, does not show whether it draws random numbers.
        """
        if self.needs_seeds or self._operations & _STATE or self._has(seeding.is_random):
            return True
        is_opaque = any(_kind(stage) in ("Remote", "Variant") for stage in self._stages)
        return None if is_opaque or self._operations & {*_PYTHON, "PyFuncStateless"} else False

    @functools.cached_property
    def contents(self) -> list[str]:
        """Returns the dataset's shard indices and the checksums of its in-memory tensors."""
        shards = (tf_private.shard_index.of(s) for s in self._stages if _kind(s) == "Shard")
        sums = (checksums.of_contents(tensor) for tensor in self._tensors)
        return [*(f"shard {int(i)}" for i in shards), *(f"rows with checksum {n}" for n in sums)]

    def has_memory(self, of_draws: bool) -> bool:
        """Returns whether a pass depends on earlier passes being read in full, not just begun.

        Args:
            of_draws: Whether the state of a random augmentation counts.
        """
        holds_a_dataset = any(tensor.dtype == tf.variant for tensor in self._captures)
        if "GeneratorDataset" in self._operations or holds_a_dataset:
            return True
        if of_draws and self._operations & (_PYTHON | _STATE):
            return True
        for stage in self._stages:
            if _kind(stage) not in _PLAIN_STAGES:
                earlier = Pipeline(stage)
                if not _inputs(stage) or earlier.shuffles or earlier.needs_seeds:
                    return True
        return False

    @property
    def shuffles(self) -> bool:
        return any(tf_private.stage_seed.of(stage, None) is not None for stage in self._stages)

    def _has(self, test: Callable[[Any], bool]) -> bool:
        return any(test(node) for body in self._bodies for node in body)

    @functools.cached_property
    def _bodies(self) -> list[Any]:
        graphs = [function.graph.as_graph_def() for function in self.functions.values()]
        inner = [function.node_def for graph in graphs for function in graph.library.function]
        return [graph.node for graph in graphs] + inner

    @functools.cached_property
    def _operations(self) -> frozenset[str]:
        return frozenset(node.op for body in self._bodies for node in body)

    @property
    def _captures(self) -> list[tf.Tensor]:
        return [tensor for f in self.functions.values() for tensor in f.captured_inputs]

    @property
    def _tensors(self) -> list[tf.Tensor]:
        held = (t for stage in self._stages for t in tf_private.stage_tensors.of(stage, ()))
        return [tensor for tensor in held if tensor.dtype not in (tf.variant, tf.resource)]


def _bytes_of(tensor: tf.Tensor) -> int:
    if tensor.dtype == tf.string:
        return int(np.sum(tf.strings.length(tensor)))
    return byte_size(tensor)


def _stages(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    found, waiting = {}, [dataset]
    while waiting:
        stage = waiting.pop()
        if id(stage) not in found:
            found[id(stage)] = stage
            waiting.extend(_inputs(stage))
    return list(found.values())


def _inputs(stage: tf.data.Dataset) -> list[tf.data.Dataset]:
    return list(_attributes(vars(stage), tf.data.Dataset))


def _attributes(value: Any, kind: type) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in list(value.values()) if isinstance(value, dict) else value:
            yield from _attributes(item, kind)


def _kind(stage: tf.data.Dataset) -> str:
    return type(stage).__name__.lstrip("_").partition("Dataset")[0]


def _is_unseeded(stage: tf.data.Dataset) -> bool:
    seeds = tf_private.stage_seed.of(stage, 1), tf_private.stage_second_seed.of(stage, 1)
    return all(seed is not None and int(seed) == 0 for seed in seeds)
