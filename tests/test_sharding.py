"""`Options(shard="optimizer")` against one device, in training and in files."""

import contextlib
import dataclasses
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_xla_dist as kxd
from keras_xla_dist.core.variables import blocks
from keras_xla_dist.core.variables.sharded import ShardedVariable
from keras_xla_dist.integration.state import sharding
from tests import dry_run, matrix, support, test_conformance
from tests.support import assert_close, mirrored, state_of, train
from tests.test_cut_properties import seeded

SHARD = kxd.Options(shard="optimizer")


@pytest.fixture(autouse=True)
def _shard_small_variables(monkeypatch):
    monkeypatch.setattr(blocks, "FEWEST_ELEMENTS", 2)


class Own(keras.optimizers.Optimizer):
    """Has state that starts uneven, and an update that mixes a matrix's rows."""

    def build(self, variables):
        super().build(variables)
        start = keras.initializers.RandomNormal(seed=1)
        self.pasts = [self.add_variable(v.shape, start, name="past") for v in variables]

    def update_step(self, gradient, variable, learning_rate):
        past = self.pasts[self._get_variable_index(variable)]
        past.assign(0.5 * past + tf.cumsum(gradient) - tf.reduce_mean(past, 0))
        variable.assign_sub(learning_rate * past / (1 + tf.reduce_max(tf.abs(past))))


def uneven():
    """Neither 2, 3 nor 5 divides 13, and the first kernel is sharded along its second axis."""
    return support.sequential(keras.layers.Dense(13, "tanh"))


def sharded_pair(optimizer=matrix.OPTIMIZERS["adam"], replicas=3, options=SHARD, build=uneven):
    return support.pair(build, optimizer, strategy=mirrored(replicas), distribute_options=options)


def trains_as_one_device(case, replicas, gpu_like=False, jit_compile="auto", shards=True):
    with support.dense_gradients():
        oracle = test_conformance.compiled(case)
        if oracle.built and case.optimizer:
            oracle.optimizer.build(oracle.trainable_weights)
        expected = test_conformance.outcome(oracle, case)
    options = kxd.Options(shard="optimizer", **case.options)
    with dry_run.gpus() if gpu_like else contextlib.nullcontext():
        with mirrored(replicas).scope():
            model = test_conformance.compiled(
                case, kxd.accelerate, jit_compile=jit_compile, distribute_options=options
            )
        assert_close(test_conformance.outcome(model, case), expected)
    support.assert_replicas_identical(model)
    assert bool(sharding.sharded_state(model)) == shards


OPTIMIZERS = {
    **matrix.OPTIMIZERS,
    "clipnorm": matrix.adam(clipnorm=0.05),
    "clipvalue": matrix.adam(clipvalue=0.01),
    "own": lambda: Own(0.05),
}
for stateless in ("sgd", "weight decay", "schedule", "loss_scale_factor"):
    del OPTIMIZERS[stateless]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::keras_xla_dist.FallbackWarning")
@pytest.mark.parametrize(
    "name", ["adam", "adafactor", "lamb", "accumulation", "loss scaling", "own"]
)
def test_each_kind_of_optimizer_trains_as_on_one_device(name):
    """`test_sharded_weights.py` has every optimizer work on blocks."""
    replicas, gpu_like = [(2, False), (3, True), (5, False)][list(OPTIMIZERS).index(name) % 3]
    case = matrix.Case(uneven, optimizer=OPTIMIZERS[name], infers=False)
    trains_as_one_device(case, replicas, gpu_like)


def table_and_more():
    middle = keras.layers.Embedding(13, 3), keras.layers.Flatten(), keras.layers.Dense(7)
    return support.sequential(*middle, shape=(5,), dtype="int32")


def variant(name, **changes):
    return dataclasses.replace(matrix.CASES[name], infers=False, **changes)


STEPS = {
    "table": matrix.Case(table_and_more, matrix.arrays(matrix.IDS), matrix.adam(), infers=False),
    "GAN": variant("GAN"),
    "unbuilt subclass": variant("unbuilt subclass"),
    "EMA callback": variant("EMA callback"),
    "steps_per_execution": variant("steps_per_execution", optimizer=matrix.adam()),
    **{
        name: variant(name, optimizer=matrix.adam())
        for name in ("own clipping", "loss_is_scaled", "labels from the replica's id")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_other_steps_train_as_on_one_device(name):
    trains_as_one_device(STEPS[name], 2 if name == "EMA callback" else 3, name == "table")


@seeded(3)
@given(st.integers(5, 17), st.sampled_from([2, 3, 5]), st.booleans())
def test_any_size_trains_alike_on_any_number_of_replicas(width, replicas, gpu_like):
    def build():
        return support.sequential(keras.layers.Dense(width, "tanh"))

    case = matrix.Case(build, optimizer=matrix.OPTIMIZERS["global_clipnorm"], infers=False)
    # State stays whole if blocks of one size would leave the last replica nothing on every axis.
    shards = replicas < 5 or width not in (6, 7, 8, 11, 12, 16)
    trains_as_one_device(case, replicas, gpu_like, jit_compile=False, shards=shards)


@pytest.mark.versions
def test_state_is_made_in_blocks_and_files_hold_it_whole(tmp_path):
    model, oracle = sharded_pair()
    shapes = []

    def creator(create, **arguments):
        variable = create(**arguments)
        shapes.append(variable.shape)
        return variable

    with mirrored(3).scope(), tf.variable_creator_scope(creator):
        model.optimizer.build(model.trainable_weights)
    assert shapes == [(2,), (2,)]  # The last bias is too short for three replicas.
    blocks = model.optimizer.variables[2].value.values
    assert [block.numpy().shape for block in blocks] == [(4, 5), (4, 5), (4, 3)]
    assert [block.device[-1] for block in blocks] == ["1", "2", "3"]

    assert_close(train(model), train(oracle))
    report = kxd.explain(model, *support.regression_data(), batch_size=8, analyze_memory=False)
    assert [part.kind for part in report.parts] == ["xla", "exchange"] * 2 + ["xla"]
    model.save(tmp_path / "model.keras")
    stock = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(state_of(stock), state_of(model), 0)
    assert_close(state_of(stock), state_of(oracle))


@pytest.mark.slow
def test_a_run_resumes_on_other_replicas_sharded_or_not(tmp_path):
    path = tmp_path / "state.weights.h5"
    _, oracle = sharded_pair()
    train(oracle, epochs=1)
    oracle.save_weights(path)
    for replicas, options in ((3, SHARD), (2, kxd.Options()), (5, SHARD)):
        model, _ = sharded_pair(replicas=replicas, options=options)
        model.load_weights(path)
        assert bool(sharding.sharded_state(model)) == (options is SHARD)
        assert_close(train(model, epochs=1), train(oracle, epochs=1))
        model.save_weights(path)
    assert_close(state_of(model), state_of(oracle))
    assert_close(state_of(pickle.loads(pickle.dumps(model))), state_of(model), 0)


@pytest.mark.slow
def test_an_option_moves_state_that_exists_and_eager_steps_use_it():
    model, oracle = sharded_pair(options=kxd.Options())
    for options, eagerly in (
        (kxd.Options(), False),
        (SHARD, False),
        (SHARD, True),
        (kxd.Options(), False),
    ):
        kxd.accelerate(model, distribute_options=options).run_eagerly = eagerly
        assert bool(sharding.sharded_state(model)) == (options is SHARD)
        assert_close(train(model, epochs=1), train(oracle, epochs=1))
    assert_close(state_of(model), state_of(oracle))


def test_variables_read_and_assign_whole_values(tmp_path):
    model, _ = sharded_pair()
    with mirrored(3).scope():
        model.optimizer.build(model.trainable_weights)
    variable, whole = model.optimizer.variables[2], np.arange(52.0, dtype="float32").reshape(4, 13)
    variable.assign(whole)
    path = tf.train.Checkpoint(variable=variable).write(tmp_path / "checkpoint")
    variable.assign_add(whole)
    assert_close([variable.numpy(), np.array(variable), variable * 1], [2 * whole] * 3, 0)
    tf.train.Checkpoint(variable=variable).read(path).assert_consumed()
    assert_close(variable.numpy(), whole, 0)
    with pytest.raises(RuntimeError, match="is sharded"):
        tf.function(lambda: variable.assign(whole))()


def test_what_cannot_shard_says_why():
    central = tf.distribute.experimental.CentralStorageStrategy(["CPU:1", "CPU:2"], "CPU:0")
    with pytest.raises(ValueError, match="cannot be sharded under `CentralStorageStrategy`"):
        support.pair(strategy=central, distribute_options=SHARD)
    with pytest.raises(ValueError, match="function` cannot shard only the optimizer"):
        kxd.function(print, distribute_options=SHARD)

    class ByReplica(Own):
        def update_step(self, gradient, variable, learning_rate):
            own = tf.distribute.get_replica_context().replica_id_in_sync_group
            super().update_step(gradient * tf.cast(own, "float32"), variable, learning_rate)

    options = kxd.Options(shard="optimizer", loss_is_scaled=True)
    model, oracle = sharded_pair(lambda: ByReplica(0.1), options=options)
    with pytest.raises(ValueError, match=r"cannot be sharded.*differs between replicas"):
        train(model)
    assert_close(model.get_weights(), oracle.get_weights(), 0)


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "float16", "bfloat16"])
def test_sharding_moves_no_more_bytes(compression):
    def build():
        return support.sequential(keras.layers.Dense(60), keras.layers.Dense(60))

    reports = []
    for shard in (None, "optimizer"):
        options = kxd.Options(shard=shard, collective="ring", compression=compression)
        model, oracle = sharded_pair(options=options, build=build)
        reports.append(kxd.explain(model, matrix.X, matrix.Y, analyze_memory=False))
    whole, sharded = reports
    assert sharded.memory.optimizer < 0.35 * whole.memory.optimizer
    # The updates travel as they are.
    assert sharded.bytes_per_step / whole.bytes_per_step == pytest.approx(
        1.5 if compression else 1, 0.01
    )
    assert_close(train(model, epochs=1), train(oracle, epochs=1), 2e-2 if compression else 1e-5)


def test_a_table_that_outweighs_the_model_stays_whole_and_explain_says_so():
    def build():
        return support.embedding_model(vocabulary=500)

    model, _ = sharded_pair(build=build)
    report = kxd.explain(model, *support.token_data(), analyze_memory=False)
    (names,) = (v for reason, v in report.memory.replicated.items() if "sparse gradient" in reason)
    assert len(names) == 2 and all("embedding" in name for name in names)
    assert "Not sharded, because their table's" in str(report)
    kxd.accelerate(model, distribute_options=dataclasses.replace(SHARD, sparse="dense"))
    assert isinstance(model.optimizer.variables[2].value, ShardedVariable)


@pytest.mark.slow
def test_a_ring_without_a_scatter_sums_and_takes_its_block():
    with dry_run.gpus("ring"):
        trains_as_one_device(
            matrix.Case(uneven, optimizer=matrix.adam(), infers=False), 3, True, False
        )
