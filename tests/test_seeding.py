"""A dataset's copy with seeds differs from the dataset only in being repeatable."""

import numpy as np
import pytest
import tensorflow as tf

from keras_xla_dist.integration.data.pipelines import Pipeline
from keras_xla_dist.integration.data.seeding import Seeded
from tests import orders
from tests.orders import Dataset

pytestmark = pytest.mark.versions


@pytest.fixture(autouse=True)
def _no_global_seed():
    tf.random.set_seed(None)


def passes(dataset, seed=1, worker=0, count=2):
    pipeline = Pipeline(dataset)
    assert pipeline.needs_seeds and pipeline.can_be_copied
    seeded = Seeded(dataset, pipeline.functions, seed, worker, False)
    return [np.array(list(seeded.next_pass().as_numpy_iterator())).tolist() for _ in range(count)]


def drawn_in_parts():
    def part(_):
        return Dataset.range(16).map(lambda i: tf.random.uniform([], 0, 2**40, tf.int64))

    return Dataset.range(2).flat_map(part)


def sampled():
    halves = [Dataset.range(16), Dataset.range(16, 32)]
    return Dataset.sample_from_datasets(halves, rerandomize_each_iteration=True)


@pytest.mark.parametrize(
    "make", [orders.shuffled, orders.shuffled_in_parts, orders.permuted, drawn_in_parts, sampled]
)
def test_passes_follow_from_the_seed_and_nothing_repeats(make):
    first, second = passes(make())
    assert [first, second] == passes(make())
    assert first != second and first != passes(make(), seed=2, count=1)[0]
    assert len(set(first)) == 32
    assert np.argsort(first[:16]).tolist() != np.argsort(first[16:]).tolist()


def test_the_iterations_of_a_loop_do_not_race_for_seeded_draws():
    def draw(size):
        return tf.random.shuffle(tf.range(size), seed=1)[0]

    sizes = tf.constant([2000, 2, 500, 3] * 8)
    dataset = Dataset.from_tensors(sizes).map(lambda sizes: tf.map_fn(draw, sizes))
    first, *others = passes(dataset, count=10)
    assert all(other == first for other in others)


def test_the_copy_shares_variables_and_tables():
    counter = tf.Variable(0, dtype=tf.int64)
    keys = tf.range(32, dtype=tf.int64)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, keys * 2), -1)
    dataset = orders.shuffled_in_parts().map(lambda i: (table.lookup(i), counter.assign_add(1)))
    doubled, counts = np.transpose(passes(dataset)[1])
    assert sorted(doubled) == list(range(0, 64, 2))
    assert counts.tolist() == list(range(33, 65)) and counter.numpy() == 64


def test_a_cache_that_was_filled_without_a_seed_is_not_used():
    filled = orders.shuffled().cache()
    list(filled)
    first, second = passes(filled)
    assert first == second == passes(orders.shuffled().cache())[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Dataset.range(32).shuffle(32, reshuffle_each_iteration=False),
        lambda: orders.shuffled().cache(),
    ],
    ids=["fixed shuffle", "cache"],
)
def test_no_row_crosses_a_split(make):
    rows = make()
    validation = list(rows.as_numpy_iterator())[:8]
    for training in passes(rows.skip(8).shuffle(24)):
        assert sorted(training + validation) == list(range(32))


def test_workers_with_their_own_data_draw_alike_only_before_a_shard():
    shards = [passes(orders.shuffled().shard(2, i), worker=i)[0] for i in (0, 1)]
    assert sorted(shards[0] + shards[1]) == list(range(32))
    assert passes(orders.shuffled(), worker=0) != passes(orders.shuffled(), worker=1)
