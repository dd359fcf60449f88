"""A step is cut at its repeated blocks, and XLA compiles each distinct part once."""

import collections
import contextlib
import os
import signal
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_xla_dist as kxd
from keras_xla_dist.core import pipeline
from keras_xla_dist.core.comm.transport import Transport
from keras_xla_dist.core.graph import reuse, runs
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.run import fitting
from keras_xla_dist.core.run.functions import RegionFunction
from keras_xla_dist.core.run.trials import Trial
from tests import dry_run, lean, support
from tests.support import assert_close, pair, regression_data, train
from tests.test_cut_properties import seeded

LAYERS = 8
DATA = regression_data(rows=20)


class Block(keras.layers.Layer):
    """Its attributes change what it computes, and neither its class nor its shapes."""

    def __init__(self, scale=1.0, activation="tanh", order=(0, 1), rate=0.0, **kwargs):
        super().__init__(**kwargs)
        self.scale, self.order, self.activation = scale, order, keras.activations.get(activation)
        self.wide, self.narrow = keras.layers.Dense(6), keras.layers.Dense(4)
        self.dropout = keras.layers.Dropout(rate)

    def build(self, shape):
        self.wide.build(shape)
        self.narrow.build((None, 6))

    def call(self, x, training=False):
        hidden = self.dropout(self.activation(self.wide(x)), training=training)
        terms = x, self.scale * self.narrow(hidden)
        return terms[self.order[0]] - terms[self.order[1]]


def stack(make=lambda index: Block(), layers=LAYERS):
    return lambda: support.sequential(*map(make, range(layers)))


def tied():
    block = Block(0.1)
    x = inputs = keras.Input((4,))
    for _ in range(LAYERS):
        x = block(x)
    return keras.Model(inputs, keras.layers.Dense(2)(x))


STACKS = {
    "alike": stack(),
    "a constant for each layer": stack(lambda index: Block(0.3 + index / 16)),
    "alternating": stack(lambda index: Block(activation=("tanh", "sigmoid")[index % 2]), 12),
    "half frozen": stack(lambda index: Block(trainable=index >= 6), 12),
    "tied": tied,
}


@contextlib.contextmanager
def first_calls():
    """Collects the name of the code of each compiled region that the first replica runs eagerly."""
    names, call = {}, RegionFunction.__call__

    def counted(function, arguments):
        if function._region.lane is Lane.XLA:
            names[function] = function.name
        return call(function, arguments)

    with mock.patch.object(RegionFunction, "__call__", counted), lean.in_parts():
        yield names


def assert_shares_code(names, times=3):
    ((_, count),) = collections.Counter(names.values()).most_common(1)
    assert count >= times and len(set(names.values())) <= 0.75 * len(names)


def assert_trains_alike(model, oracle, **arguments):
    assert_close(train(model, DATA, **arguments), train(oracle, DATA, **arguments))
    assert_close(support.state_of(model), support.state_of(oracle))
    support.assert_replicas_identical(model)


def sgd(**arguments):
    return lambda: keras.optimizers.SGD(0.02, momentum=0.9, weight_decay=0.1, **arguments)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("constant" not in n)) for n in STACKS]
)
def test_a_stack_shares_its_code_and_trains_as_on_one_device(name):
    model, oracle = pair(STACKS[name], sgd())
    with first_calls() as names:
        assert_trains_alike(model, oracle)
    assert_shares_code(names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replicas", "plan", "shard"),
    [
        (1, None, None),
        (3, lean.RECOMPUTED, None),
        (1, lean.Choice(2), None),
        (3, lean.MICRO_BATCHES, None),
        (2, None, "optimizer"),
        (2, lean.Choice(2), "weights"),
    ],
)
def test_parts_work_with_each_way_to_save_memory(replicas, plan, shard):
    with (
        first_calls() as names,
        lean.planned(plan) if plan else contextlib.nullcontext([]) as plans,
        lean.finely_sharded(),
    ):
        model, oracle = pair(
            stack(),
            sgd(global_clipnorm=0.5),
            strategy=support.mirrored(replicas),
            distribute_options=kxd.Options(shard=shard),
        )
        assert_trains_alike(model, oracle, batch_size=10)
    assert_shares_code(names)
    assert all((one.micro_batches > 1) == bool(plan.rows) for one in plans)


@pytest.mark.slow
def test_micro_batches_gather_sharded_weights_no_more_often():
    def gathers(plan):
        with (
            lean.finely_sharded(),
            lean.planned(plan) as plans,
            mock.patch.object(Transport, "exchange", autospec=True) as exchange,
        ):
            exchange.side_effect = original
            model, _ = pair(stack(layers=3), distribute_options=kxd.Options(shard="weights"))
            model.train_on_batch(*regression_data(rows=16))
        return plans[-1].micro_batches, exchange.call_count

    original = Transport.exchange
    (one, whole), (four, divided) = gathers(lean.Choice()), gathers(lean.Choice(2))
    assert (one, four) == (1, 4) and divided == whole


@pytest.mark.slow
def test_dropout_draws_the_same_in_parts():
    build = stack(lambda index: Block(rate=0.3))
    (cut, _), (whole, _) = pair(build, sgd()), pair(build, sgd())
    with first_calls() as names:
        train(cut, DATA)
    train(whole, DATA)
    assert_shares_code(names)
    assert_close(support.state_of(cut), support.state_of(whole))


@pytest.mark.slow
@pytest.mark.gpu_path
def test_parts_suit_gpus():
    with dry_run.gpus("nccl"), dry_run.steady_steps() as steps, first_calls() as names:
        assert_trains_alike(*pair(stack(), sgd(), strategy=support.mirrored(3)), batch_size=6)
    assert_shares_code(names)
    dry_run.assert_fit_for_gpus("a stack in parts", steps)


@pytest.mark.slow
@seeded(8)
@given(
    st.lists(
        st.fixed_dictionaries(
            {},
            optional={
                "scale": st.sampled_from([0.5, 1.0, -0.5]),
                "activation": st.sampled_from(["sigmoid", "softsign"]),
                "order": st.just((1, 0)),
                "trainable": st.just(False),
            },
        ),
        min_size=5,
        max_size=5,
    )
)
def test_layers_that_only_look_alike_are_never_merged(kinds):
    model, oracle = pair(stack(lambda index: Block(**kinds[index]), 5), sgd())
    with lean.in_parts():
        assert_trains_alike(model, oracle, batch_size=10, epochs=1)


@seeded(200)
@given(
    st.lists(st.integers(0, 2), max_size=9),
    st.lists(st.integers(3, 6), min_size=1, max_size=9),
    st.integers(6, 20),
)
def test_runs_repeat_and_cover_a_stack(around, layer, times):
    sequence, end = around + layer * times + around, 0
    found = runs.runs_in(sequence)
    for start, length, count in found:
        assert start >= end and count > 1
        end = start + length * count
        assert sequence[start:end] == sequence[start : start + length] * count
    assert any(run.length * run.times == len(layer) * times for run in found)


@pytest.mark.slow
def test_xla_compiles_no_more_for_three_times_the_layers(tmp_path):
    script = """
import os, sys, tests.conftest
from tests import lean, support, test_blocks
for layers in 6, 18:
    with lean.in_parts():
        support.train(support.pair(test_blocks.stack(layers=layers))[0], epochs=1)
    paths = [path for path in os.scandir(sys.argv[1]) if "before_optimizations" in path.name]
    print(sum(open(path).read().count(" dot(") for path in paths))
"""
    flags = {"XLA_FLAGS": f"--xla_dump_to={tmp_path}", "TF_XLA_FLAGS": ""}
    six, both = map(int, support.run_python("-c", script, tmp_path, **flags).split())
    assert 0 < six < 6 * 6 and both - six <= six


def test_explain_describes_a_block_once_and_leaves_a_small_model_whole():
    model, _ = pair(stack())
    assert len(kxd.explain(model, *DATA, analyze_memory=False).to_dict()["regions"]) == 2
    with lean.in_parts():
        report = kxd.explain(model, *DATA, analyze_memory=False)
    repeated = [part for part in report.parts if part.count >= LAYERS - 2]
    assert len(repeated) >= 2 and len(report.parts) < 2 * LAYERS
    assert f"runs {repeated[0].count} times, and is compiled once" in str(report)


def test_explain_compiles_nothing_after_fit_unless_it_is_asked_to():
    model, _ = pair()
    train(model, DATA, epochs=1, batch_size=20)
    with (
        mock.patch.object(fitting, "_measured", {}),
        mock.patch.object(Trial, "lowered", autospec=True, side_effect=Trial.lowered) as lowered,
    ):
        memory = kxd.explain(model, *DATA, batch_size=20).memory
        assert memory.is_estimate and memory.temporaries > 0 and not lowered.called
        assert not kxd.explain(model, *DATA, batch_size=20, analyze_memory=True).memory.is_estimate
        assert lowered.called


@pytest.mark.slow
def test_ctrl_c_does_not_leave_half_an_update():
    (model, oracle), call = pair(stack(), sgd()), RegionFunction.__call__

    def interrupting(function, arguments):
        if function._region.updates:
            os.kill(os.getpid(), signal.SIGINT)
        return call(function, arguments)

    with (
        lean.in_parts(),
        mock.patch.object(RegionFunction, "__call__", interrupting),
        pytest.raises(KeyboardInterrupt),
    ):
        model.train_on_batch(*DATA)
    oracle.train_on_batch(*DATA)
    assert_close(support.state_of(model), support.state_of(oracle))


def test_a_scalar_is_read_again_after_a_write_and_floats_are_shared_in_updates_alone():
    counter = tf.Variable(1.0)

    @tf.function(autograph=False)
    def step(x):
        with reuse.of_constants(), reuse.of_results():
            assert tf.shape(x) is tf.shape(x) and tf.constant(1.0) is not tf.constant(1.0)
            with reuse.of_scalars():
                before = tf.multiply(counter.value(), 2.0)
                assert tf.multiply(counter.value(), 2.0) is before
                counter.assign_add(1.0)
                return before, tf.multiply(counter.value(), 2.0)

    results = step.get_concrete_function(tf.TensorSpec([None]))(tf.ones(2))
    np.testing.assert_array_equal(results, [2.0, 4.0])


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "traces"), [(keras.layers.Dense, 1), (keras.layers.GRU, 4)])
def test_one_trace_serves_all_lengths_unless_that_would_hide_a_size(layer, traces):
    def build():
        middle = layer(3, **({"return_sequences": True} if layer is keras.layers.GRU else {}))
        return support.sequential(middle, keras.layers.GlobalAveragePooling1D(), shape=(None, 2))

    x, y = regression_data(rows=4, features=10)
    specs = tf.TensorSpec([None, None, 2]), tf.TensorSpec([None, 2])
    batches = [(x.reshape(4, 5, 2)[:, :length], y) for length in (4, 3, 5)]
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
    data = data.apply(tf.data.experimental.assert_cardinality(3))
    model, oracle = pair(build)
    with mock.patch.object(pipeline, "partition", side_effect=pipeline.partition) as partition:
        history = model.fit(data, epochs=2, shuffle=False, verbose=0).history
    assert_close(history, oracle.fit(data, epochs=2, shuffle=False, verbose=0).history)
    assert_close(support.state_of(model), support.state_of(oracle))
    assert partition.call_count == traces
