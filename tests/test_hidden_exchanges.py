"""Gradients that travel during the backward pass, once for each update, or in fewer bytes."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_xla_dist as kxd
from keras_xla_dist.core.comm import collectives
from tests import matrix, support
from tests.support import assert_close, mirrored, pair, state_of, train
from tests.test_cut_properties import seeded

X, Y = support.regression_data(24)
ACCUMULATING = matrix.adam(gradient_accumulation_steps=4)


def ring(**options):
    return kxd.Options(collective="ring", **{"overlap": True, **options})


def stack(*widths):
    return lambda: support.sequential(*(keras.layers.Dense(width, "tanh") for width in widths))


@pytest.fixture
def summed():
    """Holds the dtype and the length of each vector that the first replica gives to a sum."""
    calls, sealed = [], collectives._collective

    def spy(group, kind, device, dtype):
        def run(flat, key):
            if kind == "sum" and device == group.devices[0]:
                note = lambda key, size: calls.append((dtype.name, int(size))) or key  # noqa: E731
                key = tf.numpy_function(note, [key, tf.size(flat)], "int32")
            return sealed(group, kind, device, dtype)(flat, key)

        return run

    with mock.patch.object(collectives, "_collective", spy):
        yield calls


@pytest.mark.versions
def test_the_last_layers_gradients_leave_before_the_first_layers_are_computed():
    model, oracle = pair(stack(40, 40, 40), distribute_options=ring(bucket_bytes=6000))
    report = kxd.explain(model, X, Y, analyze_memory=False)
    assert [part.kind for part in report.parts] == ["xla", "exchange"] * 2 + ["xla"]
    assert "while the backward pass goes on" in report.parts[1].summary
    assert report.parts[2].operations["MatMul"] >= 2
    assert_close([train(model), state_of(model)], [train(oracle), state_of(oracle)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ring(bucket_bytes=0, overlap=False),
        ring(bucket_bytes=0, overlap="auto"),
        kxd.Options(bucket_bytes=0, overlap=True),
    ],
)
def test_nothing_is_cut_where_overlap_is_off_or_does_not_pay_or_memory_is_shared(options):
    model, _ = pair(stack(40, 40, 40), distribute_options=options)
    assert len(kxd.explain(model, X, Y, analyze_memory=False).to_dict()["regions"]) == 2


@seeded(3)
@given(st.lists(st.integers(1, 30), min_size=2, max_size=6), st.integers(0, 2000))
def test_any_cuts_train_as_one_device(widths, bucket_bytes):
    settings = {"jit_compile": False, "distribute_options": ring(bucket_bytes=bucket_bytes)}
    model, oracle = pair(stack(*widths), strategy=mirrored(3), metrics=["mae"], **settings)
    assert_close([train(model), state_of(model)], [train(oracle), state_of(oracle)])


@pytest.mark.slow
@pytest.mark.filterwarnings("error::keras_xla_dist.FallbackWarning")
def test_no_cut_takes_a_recurrent_layer_out_of_xla():
    def build():
        middle = keras.layers.Reshape((2, 2)), keras.layers.GRU(3), keras.layers.Dense(9)
        return support.sequential(keras.layers.Dense(4), *middle)

    model, oracle = pair(build, distribute_options=ring(bucket_bytes=0))
    assert_close([train(model), state_of(model)], [train(oracle), state_of(oracle)])


@pytest.mark.versions
def test_four_micro_steps_sum_their_gradients_once(summed):
    model, oracle = pair(stack(50), ACCUMULATING, strategy=mirrored(3), distribute_options=ring())
    history = train(model, batch_size=3, epochs=1, callbacks=[kxd.callbacks.XLAMonitor()])
    assert_close(history["loss"], train(oracle, batch_size=3, epochs=1)["loss"])
    assert_close(state_of(model), state_of(oracle))
    size = model.count_params()
    # Two updates in eight steps, and the accumulators once more when `fit` ends.
    assert 3 * size <= sum(length for _, length in summed) < 3.2 * size
    assert history["bytes_exchanged"][0] == pytest.approx(size * 4 * 2 * (2 / 3) / 4, 0.1)


@pytest.mark.slow
@pytest.mark.versions
def test_a_loss_scale_skips_the_steps_of_one_device_without_summing_every_gradient(summed):
    def scaled():
        return keras.optimizers.LossScaleOptimizer(ACCUMULATING(), dynamic_growth_steps=3)

    y = Y.copy()
    y[5], y[16, 0] = 1e36, np.nan  # Each reaches one replica, and the first overflows when scaled.
    model, oracle = pair(stack(50), scaled, strategy=mirrored(3), distribute_options=ring())
    for one in (model, oracle):
        train(one, (X, y), batch_size=3, shuffle=False)
    assert_close(state_of(model), state_of(oracle))
    support.assert_replicas_identical(model)
    assert model.optimizer.inner_optimizer.iterations.numpy() == 3  # 4 of 16 steps were skipped.
    assert sum(length for _, length in summed) < 4.5 * model.count_params()


@pytest.mark.slow
def test_a_checkpoint_between_updates_holds_one_devices_state_and_resumes_exactly(tmp_path):
    def make():
        return pair(stack(5), ACCUMULATING, strategy=mirrored(3), distribute_options=ring())

    def save(batch, logs):
        if batch == 1:
            model.save_weights(tmp_path / "two.weights.h5")

    (model, oracle), (resumed, _) = make(), make()
    saver = keras.callbacks.LambdaCallback(on_train_batch_end=save)
    train(model, batch_size=4, epochs=1, callbacks=[saver])
    resumed.load_weights(tmp_path / "two.weights.h5")
    train(oracle, (X[:8], Y[:8]), batch_size=4, epochs=1)
    assert_close(state_of(resumed), state_of(oracle))
    for one in (resumed, oracle):
        train(one, (X[8:], Y[8:]), batch_size=4, epochs=1)
    assert_close(state_of(resumed), state_of(model), 0)
    assert_close(state_of(model), state_of(oracle))
    support.assert_replicas_identical(model)


@pytest.mark.slow
def test_a_step_that_defers_nothing_may_come_between_two_that_do():
    model, oracle = pair(stack(5), ACCUMULATING, distribute_options=ring())
    shards = next(
        iter(mirrored().experimental_distribute_dataset(tf.data.Dataset.from_tensors((X, Y))))
    )
    for one, step in (
        (model, lambda: mirrored().run(model.train_step, (shards,))),
        (oracle, lambda: oracle.train_step((tf.constant(X), tf.constant(Y)))),
    ):
        between = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs, step=step: step()
        )
        train(one, epochs=1, callbacks=[between])
    assert_close(state_of(model), state_of(oracle))
    support.assert_replicas_identical(model)


def test_bfloat16_travels_as_such(summed):
    settings = {"jit_compile": False, "distribute_options": ring(compression="bfloat16")}
    model, oracle = pair(**settings)
    start = model.get_weights()
    for one in (model, oracle):
        one.train_on_batch(X, Y)
    assert ("bfloat16", model.count_params()) in summed
    for ours, theirs, first in zip(model.get_weights(), oracle.get_weights(), start, strict=True):
        assert 0 < np.abs(ours - theirs).max() < 2**-6 * np.abs(theirs - first).max()
    with pytest.raises(ValueError, match="cannot sum bfloat16 between GPUs"):
        kxd.Options(compression="bfloat16", collective="nccl")
