"""An error on one replica ends the call everywhere, and a later call works or says why not."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from keras_xla_dist.core.run.functions import RegionFunction
from keras_xla_dist.integration.state.sharding import sharded_state
from tests import dry_run, matrix, support
from tests.cluster import run_job
from tests.support import assert_close, mirrored, pair, state_of, train

pytestmark = pytest.mark.gpu_path
X, Y = support.regression_data(9)
# Far less than the timeout between workers, and far more than a slow machine needs.
SECONDS = 60


def fragile():
    def check(x):
        tf.debugging.assert_less(x, 100.0, "the card is full")
        return x

    return support.sequential(keras.layers.Lambda(check), keras.layers.Dense(3))


@pytest.mark.parametrize("collective", ["ring", pytest.param("nccl", marks=pytest.mark.slow)])
def test_a_replica_that_fails_before_a_collective_ends_the_step_and_the_next_works(collective):
    poisoned = np.concatenate([X[:8], X[8:] + 1e3])
    with dry_run.gpus(collective):
        model, oracle = pair(fragile, strategy=mirrored(3))
        for _ in range(3):  # The first step runs part by part, and the later ones as a graph.
            with pytest.raises(tf.errors.InvalidArgumentError, match="the card is full"):
                model.train_on_batch(poisoned, Y)
            assert_close(model.train_on_batch(X, Y), oracle.train_on_batch(X, Y))
    assert_close(state_of(model), state_of(oracle))


def fail_on_the_last_replica(model, monkeypatch, writes=True):
    call = RegionFunction.__call__

    def faulty(function, arguments):
        is_last = any(tensor.device.endswith(":3") for tensor in arguments)
        if is_last and writes == any(n.writes for n in function._region.nodes):
            raise tf.errors.ResourceExhaustedError(None, None, "the card is full")
        return call(function, arguments)

    with monkeypatch.context() as patch:
        patch.setattr(RegionFunction, "__call__", faulty)
        with pytest.raises(tf.errors.ResourceExhaustedError, match=r"(?s)Each holds.*card is full"):
            model.train_on_batch(X, Y)


@pytest.mark.parametrize(("width", "updates"), [(6, 1), (2**14, 2)], ids=["undone", "too large"])
def test_a_failed_update_is_undone_or_else_all_get_the_first_replicas(width, updates, monkeypatch):
    build = matrix.around(lambda: keras.layers.Dense(width))
    with dry_run.gpus():
        model, oracle = pair(build, matrix.sgd(momentum=0.5), strategy=mirrored(3))
        fail_on_the_last_replica(model, monkeypatch)
        model.train_on_batch(X, Y)
    train(oracle, (X, Y), batch_size=9, epochs=updates)
    assert_close(state_of(model), state_of(oracle))
    support.assert_replicas_identical(model)


@pytest.mark.slow
def test_sharded_state_that_a_failure_has_torn_is_refused(monkeypatch):
    with dry_run.gpus():
        options = kxd.Options(shard="optimizer")
        build, optimizer = matrix.around(lambda: keras.layers.Dense(999)), matrix.sgd(momentum=0.5)
        model, _ = pair(build, optimizer, strategy=mirrored(3), distribute_options=options)
        fail_on_the_last_replica(model, monkeypatch, writes=False)
        assert sharded_state(model)
        fail_on_the_last_replica(model, monkeypatch)  # The first came before any write.
        for _ in range(2):
            with pytest.raises(RuntimeError, match="Load the weights again"):
                model.train_on_batch(X, Y)


@pytest.mark.slow
def test_a_failure_inside_a_first_exchange_shows_its_error_and_then_asks_for_a_restart(tmp_path):
    support.run_python("-m", "tests.jobs.failing", tmp_path, "in_a_first_exchange", timeout=200)
    (first, seconds), (later, _) = pickle.loads((tmp_path / "0.pickle").read_bytes())
    assert first.startswith("ResourceExhaustedError: A device has run out of memory")
    assert "the card is full" in first and seconds < SECONDS
    assert "Restart the process" in later and "the card is full" in later


@pytest.mark.slow
@pytest.mark.versions
def test_one_workers_error_reaches_the_others_while_it_lives(tmp_path):
    for index, worker in enumerate(run_job(tmp_path, "failing", "on_one_worker")):
        on_both, after_both, *_, on_one, after_one = (outcome for outcome, _ in worker)
        assert on_both.startswith("InvalidArgumentError") and after_both.startswith("returned")
        assert on_one.startswith(["WorkerError", "InvalidArgumentError"][index])
        assert "the card is full" in on_one and worker[4][1] < SECONDS
        assert after_one.startswith("WorkerError") and "Restart all workers" in after_one
