"""Reads a `tf.data.Dataset`, distributed or not, in an order that another process can repeat."""

import copy
import functools
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration.data.pipelines import Pipeline
from keras_xla_dist.integration.data.referee import Origin
from keras_xla_dist.integration.data.seeding import Seeded
from keras_xla_dist.integration.engine import Engine

_Policy = tf.data.experimental.AutoShardPolicy


class Datasets:
    """What the user passed as it is read here: as global batches, or as this worker's shards."""

    def __init__(self, engine: Engine, dataset: Any, predicts: bool) -> None:
        self._engine = engine
        self._predicts = predicts
        self._options = None
        self._seeded: dict[int, list[Seeded]] = {}
        original = tf_private.original_dataset.of(dataset, None)
        if original is not None:
            self._options = tf_private.input_options.of(dataset)
        plain = dataset if isinstance(dataset, tf.data.Dataset) else original
        if engine.has_peers and plain is not None:
            if _policy(plain) in (_Policy.FILE, _Policy.OFF):
                dataset = self._distributed(plain) if original is None else dataset
            elif original is not None and not self._is_divided_by_file(original):
                dataset = original  # TensorFlow would take every n-th batch of each one's order.
        self._dataset = dataset
        self.is_sharded = isinstance(dataset, tf.distribute.DistributedDataset)
        self._plain = [plain] if plain is not None else tf_private.own_datasets.of(dataset, [])
        self.is_from_function = plain is None

    @functools.cached_property
    def _pipelines(self) -> list[Pipeline]:
        return [Pipeline(dataset) for dataset in self._plain]

    @property
    def origin(self) -> Origin:
        def draws() -> bool | None:
            return self._pipelines[0].draws()

        return Origin(draws, draws, functools.cache(lambda: self._pipelines[0].contents()))

    @property
    def needs_seeds(self) -> bool:
        return any(pipeline.needs_seeds for pipeline in self._pipelines)

    @property
    def has_memory(self) -> bool:
        of_draws = tf_private.global_seed() is not None
        return not self._plain or any(p.has_memory(of_draws) for p in self._pipelines)

    def next_pass(self, seed: int | None) -> Any:
        """Returns what to iterate over once. With a seed, all that lacks one follows from it."""
        if seed is None or not self.needs_seeds:
            return self._dataset
        if seed not in self._seeded:
            self._seeded = {seed: self._with_seeds(seed)}
        copies = [seeded.next_pass() for seeded in self._seeded[seed]]
        if not copies:
            return self._dataset
        if not self.is_from_function:
            return self._distributed(copies[0]) if self.is_sharded else copies[0]
        distributed = copy.copy(self._dataset)
        tf_private.own_datasets.set(distributed, copies)
        return distributed

    def _with_seeds(self, seed: int) -> list[Seeded]:
        """Returns none if TensorFlow cannot copy the data. Its batches are compared in any case."""
        if not all(pipeline.can_be_copied for pipeline in self._pipelines):
            return []
        first = self._engine.replicas.first_id if self.is_sharded else 0
        try:
            return [
                Seeded(pipeline.dataset, pipeline.functions, seed, index, self._predicts)
                for index, pipeline in enumerate(self._pipelines, first)
            ]
        except tf.errors.OpError:
            return []

    def _distributed(self, dataset: tf.data.Dataset) -> Any:
        strategy = self._engine.replicas.strategy
        return strategy.experimental_distribute_dataset(dataset, self._options)

    def _is_divided_by_file(self, dataset: tf.data.Dataset) -> bool:
        """Asks as TensorFlow does under the `AUTO` policy, which tries `FILE` first."""
        if _policy(dataset) == _Policy.HINT:
            return True
        if _policy(dataset) != _Policy.AUTO or not Pipeline(dataset).reads_files:
            return False
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = _Policy.FILE
        try:
            self._distributed(dataset.with_options(options))
        except tf.errors.OpError:
            return False
        return True


def _policy(dataset: tf.data.Dataset) -> Any:
    return dataset.options().experimental_distribute.auto_shard_policy
