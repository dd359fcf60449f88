"""`kxd.horovod`."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_xla_dist.horovod as hvd
from tests import support
from tests.cluster import run_job
from tests.jobs import horovod_script as script
from tests.support import assert_close

pytestmark = pytest.mark.xdist_group("horovod")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("horovod"), "horovod_script")


def test_ranks_know_their_places(ranks):
    assert [rank["places"] for rank in ranks] == [[0, 2, 0, 2], [1, 2, 1, 2]]


def test_collectives_have_horovods_meanings(ranks):
    thirds = np.array([[1, 2], [2, 4]], "float32") / 3
    for index, rank in enumerate(ranks):
        expected = {
            "average": [1.5, 3.0],
            "sum": [3.0, 6.0],
            "old sum": [3.0, 6.0],
            "sagemaker": [3.0, 6.0],
            "fp16": thirds.astype("float16").sum(0) / 2,
            "integers": 3,
            "gathered": [[1, 1], [1, 1], [2, 2]],
            "broadcast": [True, False],
            "allreduce gradient": [3.0, 6.0],
            "allgather gradient": [[[1.5, 1.5], [3, 3]], [[4.5, 4.5]]][index],
        }
        assert_close(
            rank["collectives"], {name: np.array(value) for name, value in expected.items()}
        )


@pytest.mark.parametrize("how", ["eager", "tf.function", "kxd.function", "kxd.function, optimizer"])
def test_training_matches_one_device(ranks, how):
    _, oracle = support.pair(support.embedding_model, script.make_optimizer)
    with support.dense_gradients():
        losses = [
            oracle.train_on_batch(script.IDS[i : i + 8], script.Y[i : i + 8]) for i in (0, 8, 16)
        ]
    for rank in ranks:
        assert_close(rank[how], {"losses": losses, "weights": oracle.get_weights()})
        assert_close(rank[how], ranks[0][how], 0)


def test_xla_compiled_the_step_but_not_its_collectives(ranks):
    dump = ranks[0]["compiled"]
    assert re.search(r'dot\(.*op_name="gradient_tape', dump) and re.search(
        r'sqrt\(.*op_name="adam', dump
    )
    assert "Collective" not in dump


def test_one_process_needs_no_job():
    hvd.init()
    value, variable = tf.constant([1.0, 2.0]), tf.Variable(3.0)
    hvd.broadcast_variables([variable], root_rank=0)
    assert (hvd.rank(), hvd.size(), variable.numpy()) == (0, 1, 3.0)
    for result in (hvd.allreduce(value), hvd.allgather(value), hvd.broadcast(value, 0)):
        assert_close(result, value, 0)


def test_what_is_not_supported_says_so():
    with pytest.raises(AttributeError, match="`alltoall` is not supported"):
        _ = hvd.alltoall
    with pytest.raises(ValueError, match="gradient_accumulation_steps=4"):
        hvd.DistributedOptimizer(keras.optimizers.SGD(), backward_passes_per_step=4)
