"""`Options(memory_limit=...)`: the planner's choices, its errors, and running out after all."""

import pickle
import re
import warnings
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from keras_xla_dist.core.run import trials
from keras_xla_dist.integration.parts import resident_bytes
from keras_xla_dist.integration.state import sharding
from tests import dry_run, matrix, models, support
from tests.support import assert_close, mirrored, state_of, train
from tests.test_sharding import Own

slow = pytest.mark.slow
MANY = support.regression_data(2048)
FEW = support.regression_data(8)


def deep():
    """On `MANY`, its activations take 2 MB on each of two replicas, and all else very little."""
    return support.sequential(*(keras.layers.Dense(64, "tanh") for _ in range(8)))


def wide():
    """On `FEW`, its weights take 1 MB, and its activations very little."""
    return support.sequential(*(keras.layers.Dense(512, "tanh") for _ in range(2)))


def deep_and_wide():
    return support.sequential(*(keras.layers.Dense(300, "tanh") for _ in range(6)))


def limited(limit, build=deep, optimizer=matrix.sgd(), replicas=2, **options):  # noqa: B008
    options = kxd.Options(memory_limit=limit, **options)
    return support.pair(build, optimizer, strategy=mirrored(replicas), distribute_options=options)


def memory_of(model, data, **arguments):
    return kxd.explain(model, *data, batch_size=len(data[0]), **arguments).memory


def trains_alike(model, oracle, data=MANY, epochs=2):
    arguments = {"batch_size": len(data[0]), "epochs": epochs}
    assert_close(train(model, data, **arguments), train(oracle, data, **arguments))
    assert_close(state_of(model), state_of(oracle))


@pytest.mark.parametrize("value", [0, -1, 24, 0.8, True, "8", float("nan"), float("inf"), [2**30]])
def test_a_bad_limit_is_refused_with_an_example(value):
    with pytest.raises(ValueError, match=r'number of bytes.*memory_limit="24GB"'):
        kxd.Options(memory_limit=value)
    with pytest.raises(ValueError, match="number of bytes"):
        kxd.explain(None, *FEW, memory_limit=value)


def test_a_limit_may_be_any_kind_of_number():
    assert {kxd.Options(memory_limit=n).memory_limit for n in (2e9, np.int64(2e9))} == {2 * 10**9}


def test_a_job_that_fits_pays_nothing():
    model, oracle = limited(2**30, support.mlp)
    with mock.patch.object(trials.Trial, "scratch_bytes", side_effect=AssertionError):
        trains_alike(model, oracle, FEW)
    memory = memory_of(model, FEW)
    assert memory.fits and str(memory.plan).startswith("The step uses no tiles, micro-batches")


@pytest.mark.versions
def test_a_tight_limit_is_met_with_one_devices_result():
    model, oracle = limited(10**6)
    trains_alike(model, oracle)
    memory, free = memory_of(model, MANY), memory_of(model, MANY, memory_limit=2**30)
    assert memory.total <= 10**6 < free.total / 2 and memory.plan.cost > free.plan.cost == 1
    assert "fits the limit of 1 MB" in " ".join(memory.lines())


@slow
def test_a_limit_that_the_plain_step_just_meets_changes_nothing():
    model, _ = limited(None)
    plain = memory_of(model, MANY)
    assert memory_of(model, MANY, memory_limit=plain.total).plan == plain.plan
    assert memory_of(model, MANY, memory_limit=plain.total - 1).plan != plain.plan


@slow
def test_a_larger_batch_later_gets_a_plan_of_its_own():
    model, oracle = limited(10**6)
    for data in FEW, MANY, FEW, MANY:
        assert_close(model.train_on_batch(*data), oracle.train_on_batch(*data))
    assert memory_of(model, FEW).plan.cost == 1 < memory_of(model, MANY).plan.cost
    assert_close(state_of(model), state_of(oracle))


@slow
def test_if_nothing_fits_the_error_names_the_least_limit_and_that_works():
    model, oracle = limited(2000, optimizer=matrix.adam())
    answer = memory_of(model, MANY)
    assert not answer.fits and f"the least limit is {answer.total}" in " ".join(answer.lines())
    with pytest.raises(
        kxd.MemoryLimitError, match=r"(?s)memory_limit=2000.*weights 118 kB"
    ) as error:
        train(model, MANY, batch_size=2048)
    assert_close(model.get_weights(), oracle.get_weights(), 0)
    least = int(re.search(r"Use `Options\(memory_limit=(\d+)\)`", str(error.value))[1])
    assert least == pickle.loads(pickle.dumps(error.value)).least_limit
    assert least == pytest.approx(answer.total, 0.15)
    trains_alike(*limited(least, optimizer=matrix.adam()))


@slow
@pytest.mark.parametrize("limit", [4_300_000, 2_900_000], ids=["when planned", "when built"])
def test_the_optimizer_is_sharded_if_that_is_needed_and_else_not(limit):
    model, oracle = limited(2**30, wide, matrix.adam(), 5)
    assert not memory_of(model, FEW).plan.shards_optimizer
    assert memory_of(model, FEW, memory_limit=4_300_000).plan.shards_optimizer
    assert not sharding.sharded_state(model)
    model, oracle = limited(limit, wide, matrix.adam(), 5)
    built_whole, arrange = [], sharding.arrange

    def watched(engine):
        built_whole.append(not sharding.sharded_state(model))
        arrange(engine)

    with mock.patch.object(sharding, "arrange", watched):
        trains_alike(model, oracle, FEW)
    assert built_whole == [limit > 3 * 4 * model.count_params()]
    assert sharding.sharded_state(model)
    assert pickle.loads(pickle.dumps(model))._xla_engine.options.shard is None


def many_wide():
    return support.sequential(*(keras.layers.Dense(400, "tanh") for _ in range(13)))


@slow
@pytest.mark.parametrize("replicas", [2, 3])
def test_explain_and_fit_agree_on_the_least_limit_and_a_refusal_changes_nothing(replicas):
    model, oracle = limited(10**6, many_wide, matrix.adam(), replicas)
    variables = [weight.value for weight in model.weights]
    with warnings.catch_warnings(action="error", category=kxd.MemoryPlanWarning):
        with pytest.raises(kxd.MemoryLimitError, match="with sharded variables") as error:
            train(model, FEW)
        least = error.value.least_limit
        answers = [memory_of(model, FEW, memory_limit=limit) for limit in (0.9 * least, least)]
    assert [(one.fits, one.total) for one in answers] == [(False, least), (True, least)]
    assert answers[1].plan.shards_weights
    assert not sharding.sharded_state(model)
    assert all(weight.value is old for weight, old in zip(model.weights, variables, strict=True))
    assert_close(model.get_weights(), oracle.get_weights(), 0)
    kxd.accelerate(model, distribute_options=kxd.Options(memory_limit=least))
    with pytest.warns(kxd.MemoryPlanWarning, match="weights are sharded"):
        trains_alike(model, oracle, FEW)
    assert memory_of(model, FEW).total == least


@slow
def test_one_replica_that_is_shown_its_rows_takes_micro_batches():
    model, oracle = limited(10**6, replicas=1)
    assert_close(model.train_on_batch(*MANY), oracle.train_on_batch(*MANY))
    assert_close(state_of(model), state_of(oracle))


@slow
@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_towers_of_two_lengths_take_micro_batches(replicas):
    x = models.Towers.data()
    model, oracle = support.pair(
        models.Towers,
        loss=None,
        strategy=mirrored(replicas),
        distribute_options=kxd.Options(memory_limit=(3 if replicas > 1 else 8) * 10**6),
    )
    report = kxd.explain(model, x, batch_size=120)
    assert report.memory.fits and report.memory.plan.micro_batches > 1
    assert sum(gather["bytes"] for gather in report.to_dict()["gathers"]) < 10**5
    with support.dense_gradients():
        assert_close(*(train(one, [x], batch_size=120) for one in (model, oracle)))
    assert_close(state_of(model), state_of(oracle))


def centred(x):
    return x - tf.reduce_mean(x, 0)  # The line to blame.


def in_a_branch(x):
    return tf.cond(x[0, 0] < 9, lambda: tf.sin(tf.tile(x, [1, 9]))[:, :64], lambda: x)  # To blame.


def sorted_wide(x):
    return tf.reduce_sum(tf.reshape(tf.roll(tf.tile(x, [1, 40]), 1, 0), [-1, 40, 64]), 1)  # Blame.


@slow
@pytest.mark.parametrize(
    ("function", "saving"),
    [(centred, "Micro-batches"), (in_a_branch, "Micro-batches"), (sorted_wide, "Tiles")],
)
def test_if_nothing_fits_the_error_names_the_saving_and_the_line_that_prevents_it(function, saving):
    def build():
        blocks = [(keras.layers.Dense(64), keras.layers.Lambda(function, (64,))) for _ in range(4)]
        return support.sequential(*(layer for block in blocks for layer in block))

    model, _ = limited(2000, build, replicas=1)
    line = f"{__file__}:{function.__code__.co_firstlineno + 1}"
    blamed = f"{saving} cannot be used.*because .*{re.escape(line)}"
    with pytest.raises(kxd.MemoryLimitError, match=blamed) as error:
        train(model, MANY, batch_size=2048)
    assert "Sharding cannot be used, because there is only one replica" in str(error.value)
    assert re.search(blamed, "\n".join(memory_of(model, MANY).obstacles))


class Scattering(Own):
    def update_step(self, gradient, variable, learning_rate):
        past = self.pasts[self._get_variable_index(variable)].value
        tf.raw_ops.ResourceScatterAdd(resource=past.handle, indices=[0], updates=gradient[:1])
        variable.assign_sub(learning_rate * gradient)


@slow
def test_an_optimizer_that_cannot_be_sharded_is_left_whole_and_the_error_names_its_line():
    model, _ = limited(3_200_000, wide, lambda: Scattering(0.1), 5)
    blamed = f"Sharding cannot be used.*ResourceScatterAdd at {re.escape(__file__)}"
    with pytest.raises(kxd.MemoryLimitError, match=blamed):
        train(model, FEW)
    assert not sharding.sharded_state(model)


@slow
def test_sharded_accumulation_exchanges_once_an_update_wherever_that_fits():
    def outcome(limit):
        optimizer = matrix.adam(gradient_accumulation_steps=4)
        model, oracle = limited(limit, wide, optimizer, 3, shard="optimizer", collective="ring")
        trains_alike(model, oracle, FEW, epochs=5)
        return kxd.explain(model, *FEW)

    roomy = outcome(None)
    tight = outcome(roomy.memory.total - 10**5)
    assert roomy.bytes_per_step < 0.45 * tight.bytes_per_step
    assert roomy.memory.optimizer > 1.5 * tight.memory.optimizer


@slow
def test_a_gpus_own_memory_is_the_default_limit():
    assert memory_of(limited(None)[0], FEW, analyze_memory=False).limit is None
    with dry_run.gpus(), mock.patch.object(dry_run.PlayedGpus, "memory", return_value=10**6):
        model, oracle = limited(None)
        trains_alike(model, oracle)
        memory = memory_of(model, MANY)
    assert memory.total <= memory.limit == 10**6 and memory.plan.cost > 1


@slow
def test_the_default_limit_leaves_room_for_what_else_the_process_holds():
    def in_use(gpu):
        return teacher + resident_bytes(model)

    teacher = 0
    with dry_run.gpus(), mock.patch.object(dry_run.PlayedGpus, "memory", return_value=10**9):
        model, oracle = limited(None)
        with mock.patch.object(dry_run.PlayedGpus, "memory_in_use", side_effect=in_use):
            alone = memory_of(model, MANY)
            teacher = 10**9 - 10**6
            trains_alike(model, oracle)
            beside = memory_of(model, MANY)
    assert (alone.limit, alone.plan.cost) == (10**9, 1)
    assert beside.total <= beside.limit == 10**6 and beside.plan.cost > 1


@slow
def test_a_custom_loop_keeps_to_a_limit():
    kernel, x = tf.Variable(tf.eye(64)), tf.random.stateless_normal([2048, 64], [0, 1])

    def step(x):
        with tf.GradientTape() as tape:
            for _ in range(8):
                x = tf.sin(x @ kernel)
            loss = tf.reduce_mean(x**2)
        return loss, tape.gradient(loss, kernel)

    assert_close(kxd.function(step, True, kxd.Options(memory_limit=10**6))(x), step(x))
    with pytest.raises(kxd.MemoryLimitError):
        kxd.function(step, True, kxd.Options(memory_limit=10**5))(x)
