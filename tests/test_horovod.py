"""`kxd.horovod`."""

import inspect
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

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("horovod")]

# Those of `horovod.tensorflow`, at its commit 2626dc87.
PARAMETERS = {
    "init": "comm process_sets",
    "allreduce": """tensor average device_dense device_sparse compression op prescale_factor
        postscale_factor name process_set ignore_name_scope""",
    "allgather": "tensor name ignore_name_scope process_set",
    "broadcast": "tensor root_rank name ignore_name_scope process_set",
    "broadcast_variables": "variables root_rank process_set inplace",
    "DistributedGradientTape": """gradtape device_dense device_sparse compression sparse_as_dense op
        gradient_predivide_factor num_groups groups process_set scale_local_gradients""",
    "DistributedOptimizer": """optimizer name use_locking device_dense device_sparse compression
        sparse_as_dense backward_passes_per_step op gradient_predivide_factor
        average_aggregated_gradients num_groups groups process_set scale_local_gradients""",
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("horovod"), "horovod_script")


def test_ranks_know_their_places(ranks):
    assert [rank["places"] for rank in ranks] == [[0, 2, 0, 2], [1, 2, 1, 2]]


def test_devices_can_be_chosen_after_init(ranks):
    assert [rank["devices"] for rank in ranks] == [2, 3]


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_have_horovods_names_and_order(name):
    parameters = inspect.signature(getattr(hvd, name)).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == PARAMETERS[name].split()


@pytest.mark.parametrize(
    ("case", "first", "second"),
    [
        ("shape", "a sum of float32[2 3]", "a sum of float32[3 2]"),
        ("op", "an allreduce with op=Average", "an allreduce with op=Sum"),
        ("root", "a broadcast from rank 0", "a broadcast from rank 1"),
        ("rows", "a gather of rows of float32[4]", "a gather of rows of float32[5]"),
        ("compiled", "a sum of float32[2]", "a sum of float32[3]"),
    ],
)
def test_ranks_that_exchange_different_things_are_told_which(ranks, case, first, second):
    for rank in ranks:
        assert rank["differences"][case].startswith("WorkerError")
        assert f"worker 0 has {first}, where worker 1 has {second}." in rank["differences"][case]


def test_collectives_leave_no_threads_behind(ranks):
    assert all(rank["new threads"] < 20 for rank in ranks)


def test_a_rank_that_has_ended_is_noticed(ranks):
    assert ranks[0]["loss of a peer"].startswith("WorkerError: Worker 0 lost touch")


def test_collectives_have_horovods_meanings(ranks):
    thirds = np.array([[1, 2], [2, 4]], "float32") / 3
    for index, rank in enumerate(ranks):
        expected = {
            "average": [1.5, 3.0],
            "sum": [3.0, 6.0],
            "old sum": [3.0, 6.0],
            "sum on a device": [3.0, 6.0],
            "named devices": [1.5, 3.0],
            "all by position": [18.0, 36.0],
            "sagemaker's first": [1.5, 3.0],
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
    with pytest.raises(ValueError, match="Process sets are not supported"):
        hvd.allreduce(1.0, process_set=[0])
    with pytest.raises(ValueError, match="`comm` and `process_sets` are not supported"):
        hvd.init([0, 1])
    with pytest.raises(ValueError, match="gradient_accumulation_steps=4"):
        hvd.DistributedOptimizer(keras.optimizers.SGD(), backward_passes_per_step=4)
