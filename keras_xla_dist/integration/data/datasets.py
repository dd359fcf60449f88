"""Reads a `tf.data.Dataset`, distributed or not, in an order that another process can repeat.

Other workers and resumed runs need that order. If the dataset has unseeded shuffles or random
operations, a seeded copy from `seeding.py` is read in its place.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration.data.pipelines import Pipeline
from keras_xla_dist.integration.data.progress import Progress
from keras_xla_dist.integration.data.reconciler import Origin
from keras_xla_dist.integration.data.seeding import Seeded
from keras_xla_dist.integration.data.sources import Source
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private

_Policy = tf.data.experimental.AutoShardPolicy


class DatasetSource(Source):
    """Reads a dataset's global batches or, if the dataset is sharded, this worker's shards.

    Args:
        class_weight: The class weights for a distributed dataset, to which Keras cannot apply them.
    """

    def __init__(
        self, engine: Engine, adapter: Any, progress: Progress, class_weight: Any, predicts: bool
    ) -> None:
        super().__init__(engine, adapter, progress)
        self._predicts = predicts
        self._weigh = None if class_weight is None else keras_private.class_weigher(class_weight)
        self._seeded: dict[int, list[Seeded]] = {}
        given = self._dataset
        original = tf_private.original_dataset.of(given, None)
        self._options = None if original is None else tf_private.input_options.of(given)
        plain = given if isinstance(given, tf.data.Dataset) else original
        if engine.has_peers and plain is not None:
            if _policy(plain) in (_Policy.FILE, _Policy.OFF):
                self._dataset = self._distributed(plain) if original is None else given
            elif original is not None and not self._is_divided_by_file(original):
                self._dataset = original  # TensorFlow would take every n-th batch of each order.
        self.is_sharded = isinstance(self._dataset, tf.distribute.DistributedDataset)
        self._is_divided_here = self.is_sharded and given is plain
        self._is_from_function = plain is None
        self._plain = tf_private.own_datasets.of(given, []) if plain is None else [plain]
        if self._is_from_function:  # A dataset function makes per-replica batches.
            self.batches_in_a_step = len(engine.replicas.devices)

    @property
    def length(self) -> int | None:
        return None if self._is_divided_here else super().length

    @property
    def origin(self) -> Origin:
        def draws() -> bool | None:
            return self._pipelines[0].draws()

        return Origin(draws, draws, lambda: self._pipelines[0].contents)

    @functools.cached_property
    def has_memory(self) -> bool:
        of_draws = tf_private.global_seed() is not None
        return not self._plain or any(p.has_memory(of_draws) for p in self._pipelines)

    @functools.cached_property
    def _pipelines(self) -> list[Pipeline]:
        return [Pipeline(dataset) for dataset in self._plain]

    def _seed(self) -> int | None:
        """Returns the seed for the dataset's unseeded stages, if its order must be repeatable."""
        if not self._needs_order or not any(p.needs_seeds for p in self._pipelines):
            return None
        seed = self.progress.shuffle_seed
        return tf_private.global_seed() if seed is None else seed

    def _iterator(self) -> Iterator[Any]:
        return iter(self._next_dataset())

    def _next_dataset(self) -> Any:
        """Returns the dataset for the next pass, which is a copy if it had to be given seeds."""
        seed = self._seed()
        if seed is not None and seed not in self._seeded:
            self._seeded = {seed: self._with_seeds(seed)}
        if seed is None or not self._seeded[seed]:
            return self._dataset
        copies = [seeded.next_pass() for seeded in self._seeded[seed]]
        if not self._is_from_function:
            return self._distributed(copies[0]) if self.is_sharded else copies[0]
        distributed = copy.copy(self._dataset)
        tf_private.own_datasets.set(distributed, copies)
        return distributed

    def _with_seeds(self, seed: int) -> list[Seeded]:
        """Returns seeded copies of the datasets, or [] if TensorFlow cannot copy them.

        The batches are compared in either case.
        """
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
        """Returns whether TensorFlow would shard by file, which its `AUTO` policy tries first."""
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
