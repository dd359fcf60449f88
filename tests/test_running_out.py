"""After a device has run out of memory, the process lives and its model can be trained."""

import contextlib
from unittest import mock

import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from keras_xla_dist.core.run.functions import RegionFunction
from tests import dry_run, matrix, support
from tests.support import assert_close, mirrored, state_of
from tests.test_memory_limit import FEW, deep_and_wide, limited, trains_alike

pytestmark = pytest.mark.slow
_NO_ROOM = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1073741824 bytes."
WHILE_TUNING = [
    tf.errors.UnknownError(
        None, None, f"Failed to determine best cudnn convolution algorithm. Error: {_NO_ROOM}"
    ),
    tf.errors.InternalError(None, None, f"Autotuning failed for HLO: %fusion, error: {_NO_ROOM}"),
]
WHILE_LOADING = tf.errors.InternalError(
    None, None, "Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY: out of memory"
)
WHILE_RUNNING = tf.errors.ResourceExhaustedError(None, None, _NO_ROOM)


@contextlib.contextmanager
def failing(error, *numbers):
    """Has these calls of compiled regions raise, counted from 1."""
    calls, original = [], RegionFunction.__call__

    def call(function, arguments):
        calls.extend([function] if function._is_compiled else [])
        if function._is_compiled and len(calls) in numbers:
            raise error
        return original(function, arguments)

    with mock.patch.object(RegionFunction, "__call__", call):
        yield


@pytest.mark.parametrize("job", ["at_the_first_step 1", "at_a_later_step 1 2"])
def test_a_step_really_runs_out_under_a_gpus_allocator(job, tmp_path):
    pool = {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": "300"}
    support.run_python("-m", "tests.jobs.running_out", tmp_path, *job.split(), **pool)


@pytest.mark.parametrize("error", [*WHILE_TUNING, WHILE_LOADING], ids=["2.20", "2.22", "kernel"])
def test_running_out_in_the_compiler_leads_to_a_leaner_plan_and_not_out_of_xla(error):
    model, oracle = limited(None, deep_and_wide, replicas=1 if error is WHILE_TUNING[1] else 3)
    with failing(error, 1), pytest.warns(kxd.MemoryPlanWarning) as caught:
        trains_alike(model, oracle)
    assert not [one for one in caught if one.category is kxd.FallbackWarning]
    assert model._xla_engine.tally.program.fallbacks() == []


def test_running_out_while_tuning_frees_no_variable():
    model, oracle = limited(None, deep_and_wide, replicas=1)
    always = failing(WHILE_TUNING[1], *range(99))
    with always, pytest.raises(tf.errors.ResourceExhaustedError) as caught:
        model.train_on_batch(*FEW)
    assert "Load the weights" not in caught.value.message
    trains_alike(model, oracle, FEW)


@pytest.mark.parametrize("failing_call", [2, 4], ids=["backward", "update"])
def test_a_step_runs_again_only_if_no_weight_has_changed(failing_call):
    """The second replica runs out, after the first has done its part."""
    model, oracle = limited(None, deep_and_wide)
    expected = pytest.warns(kxd.MemoryPlanWarning)
    if failing_call == 4:
        expected = pytest.raises(tf.errors.ResourceExhaustedError, match="Load the weights again")
    with failing(WHILE_RUNNING, failing_call), expected:
        trains_alike(model, oracle)


@pytest.mark.parametrize(
    ("options", "accumulated"),
    [({}, None), ({"shard": "weights"}, None), ({}, 2)],
    ids=["whole", "sharded", "accumulating"],
)
def test_variables_that_an_update_has_lost_can_be_loaded(options, accumulated, tmp_path):
    optimizer, path = (
        matrix.adam(gradient_accumulation_steps=accumulated),
        tmp_path / "a.weights.h5",
    )
    original = RegionFunction.__call__

    def call(function, arguments):
        if function._region.writes and any(one.device.endswith(":3") for one in arguments):
            raise WHILE_RUNNING
        return original(function, arguments)

    with dry_run.gpus():
        settings = {"strategy": mirrored(3), "distribute_options": kxd.Options(**options)}
        model, oracle = support.pair(deep_and_wide, optimizer, **settings)
        oracle.train_on_batch(*FEW)
        oracle.save_weights(path)
        with (
            mock.patch.object(RegionFunction, "__call__", call),
            pytest.raises(tf.errors.ResourceExhaustedError),
        ):
            support.train(model, FEW)
        model.load_weights(path)
        trains_alike(model, oracle, FEW)
    assert_close(state_of(model), state_of(oracle))
