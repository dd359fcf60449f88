"""Large batches reach devices with their own memory ahead of the step."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.integration.data import batches, prefetch
from tests import dry_run, support


def large_batch(number):
    data = np.full((5, 2**16), number, "float32"), np.arange(5, dtype="int32")
    return batches.make_batch(data, Replicas.of(support.mirrored()))


def test_the_next_batch_is_read_and_placed_before_it_is_asked_for():
    replicas, was_read = Replicas.of(support.mirrored()), threading.Event()

    def source():
        yield large_batch(0)
        was_read.set()
        yield large_batch(1)
        raise OSError("no such file")

    ahead = prefetch.prefetched(source(), replicas)
    next(ahead)
    assert was_read.wait(30)
    first_x, first_y, second_x, second_y = next(ahead).placed
    assert (first_x.device, second_x.device) == replicas.devices
    assert first_x.shape == (3, 2**16) and (second_x.numpy() == 1).all()
    assert [first_y.numpy().tolist(), second_y.numpy().tolist()] == [[0, 1, 2], [3, 4]]
    with pytest.raises(OSError, match="no such file"):
        next(ahead)


def test_no_batch_is_lost_between_epochs_that_share_an_iterator():
    dataset = tf.data.Dataset.from_tensor_slices(support.regression_data(rows=23)).batch(4)
    with dry_run.gpus():
        model, oracle = support.pair(optimizer=keras.optimizers.Adam)
        for trained in (model, oracle):
            trained.fit(dataset, epochs=3, steps_per_epoch=2, shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 6
    support.assert_close(support.state_of(model), support.state_of(oracle))
