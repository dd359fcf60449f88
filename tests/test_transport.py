"""How sums travel between the devices of one process."""

from unittest import mock

import pytest
import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy, cross_device_utils

import keras_xla_dist as kxd
from keras_xla_dist.core.planning import buckets
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.running.transport import Transport
from tests import support

RING = kxd.Options(collective="ring")


@pytest.fixture(scope="module")
def strategy():
    """Sums with collective operations, which `MirroredStrategy` does on GPUs only."""
    support.fresh_collective_keys()
    with mock.patch.object(
        collective_all_reduce_strategy.CollectiveAllReduceExtended,
        "_initialize_local_devices",
        return_value=(("/device:CPU:1", "/device:CPU:2"), "CPU"),
    ):
        return tf.distribute.MultiWorkerMirroredStrategy()


@pytest.mark.versions
def test_later_steps_take_no_new_collective_keys(strategy):
    keys = cross_device_utils.CollectiveKeys
    model, oracle = support.pair(strategy=strategy, distribute_options=RING)
    with mock.patch.object(
        keys, "get_instance_key", autospec=True, side_effect=keys.get_instance_key
    ) as taken:
        support.train(model)
        at_first = taken.call_count
        history = support.train(model)
    assert 0 < at_first == taken.call_count
    support.train(oracle)
    support.assert_close(history, support.train(oracle))
    support.assert_close(support.state_of(model), support.state_of(oracle))
    support.assert_replicas_identical(model)


def test_one_graph_sums_tensors_of_changing_size(strategy):
    transport = Transport(Replicas.of(strategy), RING)
    add = tf.function(lambda x: transport.sum([x, 2 * x]), [tf.TensorSpec([None])])
    for size in (2, 5, 2):
        assert [total.numpy().tolist() for total in add(tf.ones(size))] == [[3.0] * size] * 2


@pytest.mark.parametrize(
    ("packing", "sizes"),
    [
        (buckets.Packing(2**22), [2**20, 2**18 + 3, 2**19]),
        (buckets.Packing(2**22, shares_memory=True), [2**18] * 5 + [3, 2**19]),
        (buckets.Packing(0), [2**18] * 5 + [1, 2, 2**19]),
    ],
)
def test_tensors_are_packed_only_where_the_copy_pays(packing, sizes):
    parts, moved = [tf.random.normal([size]) for size in [2**18] * 5 + [1, 2, 2**19]], []
    results = buckets.through_buckets(parts, packing, lambda flat: moved.extend(flat) or flat)
    assert list(map(len, moved)) == sizes
    support.assert_close(results, parts, 0)
