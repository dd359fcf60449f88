"""What users see of the partitioner: what is gathered, what stays split, and what they are told."""

import functools
import re
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_xla_dist as kxd
from keras_xla_dist.core.plan.plan import Region, Round
from keras_xla_dist.integration.data.batches import make_batch
from keras_xla_dist.integration.steps.runner import runner_for
from tests import families, matrix, support
from tests.models import Wrapped
from tests.support import assert_close, mirrored, pair, state_of, train
from tests.test_conformance import compiled

X, Y = support.regression_data(12)


def accelerated(name):
    with mirrored().scope():
        return compiled(matrix.CASES[name], kxd.accelerate)


def gathers_of(model, x=X, y=Y):
    return kxd.explain(model, x, y, batch_size=6).to_dict()["gathers"]


def test_a_contrastive_model_gathers_only_its_embeddings():
    (gather,) = gathers_of(accelerated("simclr"))
    assert gather["bytes"] == 2 * 6 * families.WIDTH * 4
    path, line = gather["source"].rsplit(":", 1)
    assert path == families.__file__
    with open(path) as source:
        assert "views @ tf.transpose(views)" in source.readlines()[int(line) - 1]


@pytest.mark.parametrize("name", ["static batch size", "ddim", "nerf", "time_major", "in_a_loop"])
def test_knowing_or_reducing_the_rows_gathers_nothing(name):
    assert gathers_of(accelerated(name)) == []


def test_a_stateful_rnn_gathers_only_its_state():
    (gather,) = gathers_of(accelerated("stateful RNN"), X.reshape(12, 2, 2))
    assert (gather["operation"], gather["bytes"]) == ("AssignVariableOp", 6 * 2 * 4)


def test_work_that_every_replica_repeats_gets_one_warning_that_names_the_layer():
    def build():
        mixing = layers.Lambda(lambda x: tf.sort(tf.cumsum(x), 0), name="mixing")
        return support.sequential(layers.Dense(2**17), mixing, layers.Lambda(lambda x: x[:, :3]))

    model, _ = pair(build)
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(model, support.regression_data(15), epochs=1)
    (message,) = [str(w.message) for w in caught if "on every replica" in str(w.message)]
    assert re.search(r"bytes for \w+ in layer 'mixing' at .*test_partitioning.py:\d+", message)


@pytest.mark.parametrize("name", ["simclr", "in_a_loop", "gradient penalty"])
def test_no_marker_is_left_for_a_region_to_run(name):
    """A marker is an `IdentityN`, which would run without complaint and exchange nothing."""
    model = accelerated(name)
    engine = model._xla_engine
    batch = make_batch((X, Y), engine.replicas)
    program = runner_for(engine, "train").traces.preview(batch).program
    nodes = [node for step in program.steps() if isinstance(step, Region) for node in step.nodes]
    assert any(isinstance(step, Round) for step in program.steps())
    for inner in (inner for node in nodes for inner in node.within()):
        assert not inner.exchange and "_kxd_note" not in inner.definition.attr, inner.op.name


class Mixes(Wrapped):
    def call(self, x):
        partners = keras.random.shuffle(ops.arange(ops.shape(x)[0]))
        return ops.take(x, partners, axis=0), ops.ones_like(x) * keras.random.uniform(())


def test_mixup_draws_partners_from_the_global_batch_and_one_factor():
    with mirrored().scope():
        keras.utils.set_random_seed(0)
        model = kxd.accelerate(Mixes())
    rows = np.arange(32, dtype="float32")[:, None]
    partners, factors = model.predict(rows, batch_size=32, verbose=0)
    assert sorted(partners[:, 0]) == list(range(32))
    assert partners[:16].max() >= 16
    assert len(np.unique(factors)) == 1


@pytest.mark.slow
def test_keras_mixup_and_cutmix_mix_across_replicas():
    images = np.ones((8, 8, 8, 1), "float32") * (np.arange(8) >= 4)[:, None, None, None]

    class Augments(Wrapped):
        def call(self, x):
            return self.body(x, training=True)

    for kind in (layers.MixUp, layers.CutMix):
        with mirrored().scope():
            model = kxd.accelerate(Augments(kind(seed=1)))
        mixed = model.predict(images.astype("float32"), batch_size=8, verbose=0)
        assert mixed[:4].max() > 0


@pytest.mark.parametrize("synchronized", [False, True])
def test_train_step_takes_an_empty_shard(synchronized):
    def build():
        return support.sequential(layers.BatchNormalization(epsilon=0.1, synchronized=synchronized))

    model, oracle = pair(build)
    shards = mirrored().experimental_distribute_values_from_function(
        lambda context: (
            tf.constant(X[: 5 * context.replica_id_in_sync_group]),
            tf.constant(Y[: 5 * context.replica_id_in_sync_group]),
        )
    )
    mirrored().run(model.train_step, (shards,))
    oracle.train_on_batch(X[:5], Y[:5])
    assert_close(state_of(model), state_of(oracle))


def test_an_input_with_other_rows_is_given_whole():
    class Compares(Wrapped):
        def call(self, inputs):
            return self.body(inputs[0]) @ inputs[1][:2]

    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(6).map(lambda x, y: ((x, Y[:7]), y))
    model, oracle = pair(Compares)
    assert_close(*(one.fit(batches, verbose=0, shuffle=False).history for one in (model, oracle)))
    assert_close(state_of(model), state_of(oracle))


def test_a_stateful_rnn_built_for_a_shard_keeps_each_replicas_state():
    def build(rows):
        inputs = keras.Input(batch_shape=(rows, 2, 2))
        return keras.Model(inputs, layers.SimpleRNN(2, stateful=True)(inputs))

    sizes = iter((3, 6))
    model, oracle = pair(lambda: build(next(sizes)))
    data = X.reshape(12, 2, 2), Y
    assert_close(train(model, data, batch_size=6), train(oracle, data, batch_size=6))


@pytest.mark.parametrize("name", ["simclr", "switch", "in_a_branch"])
@pytest.mark.slow
def test_evaluate_and_predict_mix_rows_as_one_device(name):
    class Mixing(families.Family):
        def call(self, x):
            return self.encoder(x) * self.objectives[0](self, x, x[:, :2]), tf.cumsum(x)

    model, oracle = pair(lambda: Mixing(getattr(families, name)), loss=None, strategy=mirrored(5))
    for method, data in (("evaluate", (X, Y)), ("predict", (X,))):
        results = (getattr(one, method)(*data, batch_size=6, verbose=0) for one in (model, oracle))
        assert_close(*results)


@pytest.mark.slow
def test_batch_norm_of_own_rows_sees_each_shard_also_under_a_gradient_penalty():
    def objective(shards, model, x, y):
        with tf.GradientTape() as tape:
            tape.watch(x)
            parts = tf.split(model.encoder(x), shards) if shards > 1 else [model.encoder(x)]
            scores = tf.concat([model.norm(part, training=True) for part in parts], 0) ** 3
        return 0.01 * ops.mean(tf.cumsum(tape.gradient(scores, x)) ** 2)

    def build():
        model = families.Family(functools.partial(objective, next(shards)))
        model.norm.synchronized = False
        return model

    shards = iter((1, 2))
    model, oracle = pair(build, loss=None, distribute_options=kxd.Options(batch_norm="replica"))
    assert_close(train(model, (X, Y), batch_size=6), train(oracle, (X, Y), batch_size=6))
    assert_close(*([w.numpy() for w in one.trainable_weights] for one in (model, oracle)))
