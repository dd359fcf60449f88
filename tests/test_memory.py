"""What users are told about memory."""

import json
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from tests import support
from tests.support import mirrored, pair


def wide():
    return support.sequential(keras.layers.Dense(512, "tanh"), keras.layers.Dense(512, "tanh"))


def test_explain_counts_the_bytes_and_names_what_would_save_most():
    model, _ = pair(wide, keras.optimizers.Adam, strategy=mirrored(3))
    size = 4 * model.count_params()
    small, large = (
        kxd.explain(model, *support.regression_data(rows), batch_size=rows) for rows in (6, 6000)
    )
    memory = json.loads(json.dumps(small.to_dict()))["memory"]
    assert (memory["weights"], memory["gradients"]) == (size, size)
    assert memory["optimizer"] == 2 * size + 12  # The step's count and the learning rate.
    assert 'shard="optimizer"' in str(small) and "memory_limit" not in str(small)

    activations = 2000 * 512 * 4
    assert small.memory.temporaries < activations <= large.memory.temporaries < 8 * activations
    for cure in ("memory_limit", "Mixed precision"):
        assert cure in " ".join(large.advice)
    assert "shard" not in " ".join(large.advice)


@pytest.mark.slow
def test_running_out_of_memory_is_an_error_with_the_breakdown():
    def vast(x):  # More than a process can address.
        return x + tf.reduce_max(tf.cumsum(tf.tile(x[:, None], [1, 2**30, 2**13]), 1))

    def build():
        return support.sequential(keras.layers.Lambda(vast, (4,)))

    model, oracle = pair(build, keras.optimizers.Adam)
    with pytest.raises(tf.errors.ResourceExhaustedError, match=r"(?s)weights 40 B.*memory_limit"):
        support.train(model)
    support.assert_close(model.get_weights(), oracle.get_weights(), 0)


@pytest.mark.slow
def test_the_monitor_logs_the_peaks_that_tensorflow_reports():
    model, _ = pair()
    monitor = [kxd.callbacks.XLAMonitor()]
    if "CPU" in mirrored().extended.worker_devices[0]:
        assert "peak_memory_0" not in support.train(model, callbacks=monitor)
    with mock.patch.object(
        tf.config.experimental, "get_memory_info", lambda device: {"peak": 100 * int(device[-1])}
    ):
        history = support.train(model, callbacks=monitor)
    np.testing.assert_equal([history[f"peak_memory_{i}"] for i in (0, 1)], [[100] * 2, [200] * 2])
