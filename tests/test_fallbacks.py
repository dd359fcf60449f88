"""What XLA cannot run runs outside it, and never silently."""

import contextlib
import importlib
import inspect
import re
import warnings
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.run.functions import RegionFunction
from tests import dry_run, models, support
from tests.support import assert_close, mirrored, pair, regression_data, state_of, train

X, Y = regression_data()


class CallsPython(keras.layers.Layer):
    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return tf.ensure_shape(tf.py_function(tf.tanh, [x], x.dtype), x.shape)


class FailsLate(keras.layers.Layer):
    """XLA has kernels for a loop's gradient, but finds that it needs a bound on the iterations."""

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return tf.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, tf.tanh(v)), (0, x))[1]


class LateConstraint(keras.constraints.Constraint):
    """Fails in the optimizer's region, after the first region has written."""

    def __call__(self, weight):
        return 0.5 * tf.cumsum(weight, tf.cast(weight[0, 0] > 1e9, tf.int32))


def with_layer(layer_class):
    return lambda: support.sequential(keras.layers.Dense(3), layer_class(name="odd_one"))


def with_late_constraint():
    middle = models.CountsRows(), keras.layers.Dense(3, kernel_constraint=LateConstraint())
    return support.sequential(keras.layers.BatchNormalization(synchronized=True), *middle)


def train_and_catch(model, **arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        history = train(model, **arguments)
    return history, [str(w.message) for w in caught if w.category is kxd.FallbackWarning]


@pytest.mark.versions
def test_one_warning_names_the_operation_the_layer_and_the_line():
    model, oracle = pair(with_layer(CallsPython))
    history, (message,) = train_and_catch(model, batch_size=7, validation_data=(X, Y))
    line = inspect.getsourcelines(CallsPython.call)[1] + 1
    assert f"EagerPyFunc in layer 'odd_one' at {__file__}:{line}: it calls Python" in message
    assert_close(history, train(oracle, batch_size=7, validation_data=(X, Y)))
    compiled = [region["operations"] for region in kxd.explain(model, X, Y).to_dict()["regions"]]
    assert sum(operations.get("MatMul", 0) for operations in compiled) == 5


@pytest.mark.parametrize("build", [with_layer(FailsLate), with_late_constraint])
@pytest.mark.versions
def test_a_failure_at_compile_time_loses_no_batch_and_repeats_no_write(build):
    model, oracle = pair(build)
    history, (message,) = train_and_catch(model, batch_size=7)
    assert re.search("Cumsum|While in layer .odd_one", message)
    assert "XLA failed to compile" in message and __file__ in message
    assert_close(history, train(oracle, batch_size=7))
    assert_close(state_of(model), state_of(oracle))


@pytest.mark.parametrize(
    "build", [with_layer(CallsPython), with_layer(FailsLate), with_late_constraint]
)
def test_true_raises_with_the_same_facts_and_changes_no_weight(build):
    model, _ = pair(build, jit_compile=True)
    before = model.get_weights()
    with pytest.raises(kxd.NotCompilableError, match=rf'(?s){__file__}.*jit_compile="auto"'):
        train(model)
    assert_close(model.get_weights(), before, 0)
    assert model.optimizer.iterations.numpy() == 0


@pytest.mark.parametrize("build", [with_layer(FailsLate), with_late_constraint])
def test_explain_foresees_a_failure_at_compile_time(build):
    fallbacks = kxd.explain(pair(build)[0], X, Y).fallbacks
    assert any("XLA failed to compile" in fallback.reason for fallback in fallbacks)


@pytest.mark.versions
def test_only_the_operation_to_blame_leaves_xla_and_finding_it_changes_no_variable():
    calls = tf.Variable(0.0)

    def late(x):
        images = tf.sin(x * calls.assign_add(1.0))[:, None, :, None]
        return tf.tanh(tf.nn.max_pool2d(images, 1, 1, padding=[[0, 0]] * 4)[:, 0, :, 0])

    model = kxd.accelerate(support.sequential(keras.layers.Lambda(late, (4,))))
    fallbacks = kxd.explain(model, X, batch_size=7, step="predict").fallbacks
    assert [fallback.operation for fallback in fallbacks] == ["MaxPool"]
    assert calls.numpy() == 0
    with pytest.warns(kxd.FallbackWarning) as caught:
        model.predict(X, batch_size=7, verbose=0)
    assert re.findall(r"- (\w+) in layer", str(caught[0].message)) == ["MaxPool"]
    assert calls.numpy() == 4


def test_a_guess_that_does_not_fit_is_no_refusal():
    step = kxd.function(lambda x, shape: tf.tanh(tf.reshape(tf.sin(x), shape)))
    with mirrored().scope():
        report = step.explain(tf.ones((3, 4)), tf.constant([2, 6]))
    assert [part.kind for part in report.parts] == ["xla"]


def test_a_region_may_fail_to_compile_on_one_replica_only():
    run, refused = RegionFunction.__call__, []

    def refuse_once(function, arguments):
        if any(node.op.type == "MatMul" for node in function._region.nodes) and not refused:
            refused.append(function)
            raise tf.errors.InternalError(None, None, "No kernel was fast enough. Sorry.")
        return run(function, arguments)

    model, oracle = pair()
    with mock.patch.object(RegionFunction, "__call__", refuse_once):
        history, (message,) = train_and_catch(model)
    assert "MatMul" in message and "(No kernel was fast enough)" in message
    assert_close(history, train(oracle))
    assert_close(state_of(model), state_of(oracle))


def test_false_is_quiet():
    assert train_and_catch(pair(with_layer(CallsPython), jit_compile=False)[0])[1] == []


def test_a_frozen_layer_on_another_device_is_read_on_the_host():
    def build():
        return keras.Sequential([keras.Input((4,)), frozen, keras.layers.Dense(2)])

    frozen = keras.layers.Dense(3, trainable=False)
    frozen.build((None, 4))
    model, oracle = pair(build, jit_compile=True)
    assert_close(train(model), train(oracle))
    assert "variable on another device" in " ".join(str(kxd.explain(model, X, Y)).split())


@pytest.mark.parametrize(
    "check",
    [
        lambda x: (tf.debugging.assert_less(x, 100.0, message="too large"), x)[1],
        lambda x: tf.debugging.check_numerics(x * 1e37, "too large") / 1e37,
    ],
)
def test_checks_stay_alive_and_stop_the_step_before_its_writes(check):
    def build():
        return support.sequential(keras.layers.Dense(3), keras.layers.Lambda(check, (3,)))

    model, _ = pair(build, jit_compile=True)
    train(model)
    assert len(kxd.explain(model, X, Y).to_dict()["regions"]) == 2
    before = state_of(model)
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        train(model, (X * 1e4, Y))
    assert_close(state_of(model), before, 0)


def test_prints_stay_alive(capfd):
    def loss(y, y_pred):
        tf.print("rows:", tf.shape(y)[0])
        return models.mean_error(y, y_pred)

    train(pair(lambda: models.with_loss(loss), jit_compile=True)[0], epochs=1)
    assert capfd.readouterr().err.count("rows: 8") == 3


def test_op_determinism_turns_xla_off_and_says_so():
    with mock.patch.object(tf_private, "is_op_determinism_enabled", return_value=True):
        model, _ = pair()
        (message,) = train_and_catch(model)[1]
        assert "enable_op_determinism" in message
        assert kxd.explain(model, X, Y).to_dict()["regions"] == []
        with pytest.raises(kxd.NotCompilableError, match="enable_op_determinism"):
            train(pair(jit_compile=True)[0])


def test_ever_changing_lengths_are_not_compiled_for_ever():
    def build():
        return support.sequential(keras.layers.GlobalAveragePooling1D(), shape=(None, 1))

    model, oracle = pair(build, strategy=mirrored(1), distribute_options=kxd.Options(max_shapes=3))
    batches = [(np.full((2, length, 1), length / 9, "float32"), Y[:2]) for length in range(1, 9)]
    monitor = kxd.callbacks.XLAMonitor()
    with (
        pytest.warns(kxd.FallbackWarning, match="Pad the data to one length"),
    ):
        history = model.fit(
            (batch for batch in batches),
            steps_per_epoch=8,
            callbacks=[monitor],
            shuffle=False,
            verbose=0,
        ).history
    for batch in batches:
        oracle.train_on_batch(*batch)
    assert history["compilations"] == [3]
    assert_close(state_of(model), state_of(oracle))


def test_a_plain_mean_under_loss_is_scaled_gets_a_warning():
    options = kxd.Options(loss_is_scaled=True)
    model, _ = pair(lambda: models.with_step(models.mean_error), distribute_options=options)
    with pytest.warns(UserWarning, match="Remove the option"):
        train(model)


@pytest.mark.parametrize(
    ("device_type", "layer", "arguments", "uses_cudnn"),
    [
        ("GPU", "LSTM", {}, True),
        ("GPU", "LSTM", {"recurrent_dropout": 0.5}, False),
        ("GPU", "GRU", {"activation": "relu"}, False),
        ("CPU", "LSTM", {}, False),
        ("CPU", "GRU", {}, False),
        ("CPU", "GRU", {"use_cudnn": True}, True),
    ],
)
@pytest.mark.versions
def test_only_an_rnn_that_needs_cudnn_is_reported_for_it(device_type, layer, arguments, uses_cudnn):
    def build():
        return support.sequential(getattr(keras.layers, layer)(2, **arguments), shape=(2, 2))

    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
    with (
        mock.patch.object(rnn, "_is_gpu_available", return_value=True),
        dry_run.gpus() if device_type == "GPU" else contextlib.nullcontext(),
    ):
        with mirrored().scope():
            model = kxd.accelerate(build())
            custom = kxd.function(lambda x: model(x)).explain(tf.ones((3, 2, 2)))
        for report in custom, kxd.explain(model, X.reshape(-1, 2, 2), step="predict"):
            assert bool(report.fallbacks) == ("cuDNN" in str(report)) == uses_cudnn
