"""The mixin and `accelerate` as users meet them."""

import contextlib
import gc
import inspect
import pickle
import pkgutil
import types
import weakref
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from keras_xla_dist.core.private.names import Member
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration import checks
from keras_xla_dist.integration.keras_private import keras_private
from tests import models, support
from tests.support import assert_close, mirrored, pair, regression_data, state_of, train

X, Y = regression_data()


class MixedSequential(kxd.DistributedXLAModel, keras.Sequential):
    pass


class MixedFunctional(kxd.DistributedXLAModel, keras.Model):
    def __init__(self, **kwargs):
        body = support.mlp()
        super().__init__(body.inputs[0], body.outputs[0], **kwargs)


@pytest.mark.parametrize(
    ("mixed", "stock"),
    [
        (models.Mixed, models.Lazy),
        (MixedFunctional, support.mlp),
        (lambda: MixedSequential([keras.Input((4,)), *support.mlp().layers]), support.mlp),
    ],
)
def test_every_kind_of_mixin_model_trains_as_one_device(mixed, stock):
    keras.utils.set_random_seed(0)
    oracle = stock()
    oracle.compile("sgd", "mse")
    with mirrored().scope():
        keras.utils.set_random_seed(0)
        model = mixed()
        model.compile("sgd", "mse", jit_compile=True)
    assert_close(train(model), train(oracle))
    assert_close(state_of(model), state_of(oracle))


@pytest.mark.parametrize("settings", [{}, {"jit_compile": False}, {"run_eagerly": True}])
def test_single_batches_match_one_device(settings):
    model, oracle = pair(
        support.embedding_model, lambda: keras.optimizers.Adam(0.1, epsilon=0.01), **settings
    )
    ids, y = support.token_data(7)
    with support.dense_gradients():
        for _ in range(3):
            assert_close(model.train_on_batch(ids, y), oracle.train_on_batch(ids, y))
    assert_close(model.test_on_batch(ids, y), oracle.test_on_batch(ids, y))
    assert_close(model.predict_on_batch(ids), oracle.predict_on_batch(ids))
    assert_close(state_of(model), state_of(oracle))
    support.assert_replicas_identical(model)


def test_run_eagerly_gives_the_step_real_values():
    seen = []

    def loss(y, y_pred):
        seen.append(y.numpy())
        return models.mean_error(y, y_pred)

    with mirrored().scope():
        model = kxd.accelerate(models.with_loss(loss))
        model.compile("sgd", run_eagerly=True)
    train(model, epochs=1)
    np.testing.assert_array_equal(np.concatenate(seen), Y)


@pytest.mark.versions
def test_train_step_can_be_given_to_strategy_run():
    model, oracle = pair()
    strategy = mirrored()
    dataset = tf.data.Dataset.from_tensor_slices((X[:13], Y[:13])).batch(8)
    step = tf.function(lambda batch: strategy.run(model.train_step, (batch,)))
    for batch in strategy.experimental_distribute_dataset(dataset):
        logs = step(batch)
    history = oracle.fit(dataset, shuffle=False, verbose=0).history
    assert_close(state_of(model), state_of(oracle))
    assert_close(strategy.experimental_local_results(logs["loss"]), (history["loss"][0],) * 2)


@pytest.mark.parametrize("from_function", [False, True])
@pytest.mark.slow
def test_distributed_datasets_match_one_device(from_function):
    model, oracle = pair()
    rows = tf.data.Dataset.from_tensor_slices((X[:17], Y[:17]))
    if from_function:
        distributed = mirrored().distribute_datasets_from_function(lambda _: rows.batch(4))
    else:
        distributed = mirrored().experimental_distribute_dataset(rows.batch(8))
    settings = {"epochs": 2, "shuffle": False, "verbose": 0}
    assert_close(
        model.fit(distributed, **settings).history, oracle.fit(rows.batch(8), **settings).history
    )
    assert_close(model.predict(distributed, verbose=0), oracle.predict(X[:17], verbose=0))


def test_shards_padded_to_different_lengths_weigh_each_token_alike():
    def build():
        embedding = keras.layers.Embedding(12, 3, mask_zero=True)
        return support.sequential(embedding, shape=(None,), dtype="int32", outputs=3)

    model, oracle = pair(build, loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    ids = np.array([[1, 2, 0, 0], [3, 0, 0, 0], [4, 5, 6, 7], [8, 9, 1, 0]], "int32")
    rows = tf.data.Dataset.from_tensor_slices(tf.RaggedTensor.from_tensor(ids, padding=0))
    shards = rows.map(lambda row: (row, row % 3)).padded_batch(2)
    distributed = mirrored().distribute_datasets_from_function(lambda _: shards)
    ours = model.fit(distributed, steps_per_epoch=1, shuffle=False, verbose=0).history["loss"]
    assert_close(ours, [oracle.train_on_batch(ids, ids % 3)])
    assert_close(state_of(model), state_of(oracle))


def test_shuffled_arrays_come_in_the_order_of_one_device():
    histories = []
    for model in pair():
        keras.utils.set_random_seed(3)
        histories.append(model.fit(X, Y, batch_size=8, epochs=2, verbose=0).history)
    assert_close(*histories)


@pytest.mark.versions
def test_accelerate_after_compile_keeps_the_instance_and_its_optimizer():
    with mirrored().scope():
        model = support.mlp()
        model.compile("adam", "mse", jit_compile="auto")
    optimizer = model.optimizer
    assert kxd.accelerate(model) is model
    assert isinstance(model, kxd.DistributedXLAModel) and model.optimizer is optimizer
    assert len(kxd.explain(model, X, Y).to_dict()["regions"]) == 2
    kxd.accelerate(model, jit_compile=False)
    assert kxd.explain(model, X, Y).to_dict()["regions"] == []
    model.compile("adam", "mse")
    assert len(kxd.explain(model, X, Y).to_dict()["regions"]) == 2


def test_options_outlast_a_compile_that_names_none():
    with mirrored().scope():
        model = kxd.accelerate(
            support.embedding_model(), distribute_options=kxd.Options(sparse="gather")
        )
        model.compile("sgd", "mse")
    assert kxd.explain(model, *support.token_data()).gradients[0].route == "gather"


def test_trainable_and_lora_take_effect_after_compile():
    results = []
    for model in pair():
        train(model)
        with model.distribute_strategy.scope():
            keras.utils.set_random_seed(1)
            model.layers[0].enable_lora(2)
            model.layers[1].trainable = False
            model.compile(keras.optimizers.SGD(0.1), "mse")
        train(model)
        results.append(state_of(model))
    assert_close(*results)


@pytest.mark.parametrize(
    "make_strategy",
    [
        lambda: tf.distribute.OneDeviceStrategy("CPU:2"),
        lambda: mirrored(1),
        lambda: tf.distribute.experimental.CentralStorageStrategy(["CPU:1", "CPU:2"], "CPU:0"),
    ],
    ids=["one device", "one mirrored replica", "central storage"],
)
@pytest.mark.slow
def test_other_strategies_train_as_one_device(make_strategy):
    def build():
        normalization = keras.layers.BatchNormalization(synchronized=True)
        return support.sequential(keras.layers.Dense(5), normalization)

    def optimizer():
        return keras.optimizers.Adam(0.05, epsilon=0.01, gradient_accumulation_steps=2)

    strategy = make_strategy()
    model, oracle = pair(build, optimizer, strategy=strategy, jit_compile=True, metrics=["mae"])
    assert_close(train(model, batch_size=7), train(oracle, batch_size=7))
    assert_close(state_of(model), state_of(oracle))

    with strategy.scope():
        middle = keras.layers.Dropout(0.5), keras.layers.BatchNormalization()
        model = kxd.accelerate(support.sequential(*middle))
        model.compile("sgd", "mse", jit_compile=True)
    assert np.isfinite(train(model)["loss"]).all()
    assert model.layers[1].moving_mean.numpy().any()


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match=r"class Late\(kxd.DistributedXLAModel, Model\)"):

        class Late(keras.Model, kxd.DistributedXLAModel):
            pass


def test_a_model_or_optimizer_from_outside_the_scope_is_refused():
    outside, optimizer = kxd.accelerate(support.mlp()), keras.optimizers.SGD()
    body = support.mlp()
    with mirrored().scope():
        with pytest.raises(ValueError, match=r"(?s)Model .* outside .*with strategy.scope"):
            outside.compile("sgd", "mse")
        inside = kxd.accelerate(support.mlp())
        with pytest.raises(ValueError, match=r"(?s)Optimizer .*with strategy.scope"):
            inside.compile(optimizer, "mse")
        wrapper = kxd.accelerate(models.Wrapped(body))
        wrapper.compile("sgd", "mse")
    assert not outside.compiled and not inside.compiled
    with pytest.raises(ValueError, match=r"(?s)Weight .* outside .*with strategy.scope"):
        train(wrapper)


@pytest.mark.parametrize(
    "bad",
    [
        {"sparse": "sparse"},
        {"compression": "fp16"},
        {"clip": True},
        {"loss_is_scaled": 1},
        {"bucket_bytes": -1},
        {"collective": "mpi"},
        {"timeout": float("nan")},
    ],
)
def test_a_bad_option_says_what_to_type(bad):
    with pytest.raises(ValueError, match=rf"`Options\({next(iter(bad))}="):
        kxd.Options(**bad)


def test_bad_arguments_say_what_to_type():
    model, _ = pair()
    with pytest.raises(ValueError, match='jit_compile="auto"'):
        model.compile("sgd", "mse", jit_compile="yes")
    with pytest.raises(TypeError, match=r"kxd\.Options"):
        model.compile("sgd", "mse", distribute_options={"sparse": "dense"})
    with pytest.raises(TypeError, match="class MyModel"):
        kxd.accelerate(keras.Model)
    model.compile("sgd", "mse", distribute_options=kxd.Options(collective="nccl"))
    with pytest.raises(ValueError, match="needs GPUs"):
        train(model)


def test_data_of_the_wrong_shape_leaves_the_weights_alone():
    model, _ = pair()
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"incompatible|Invalid input shape"):
        model.fit(X[:, :3], Y, verbose=0)
    assert_close(model.get_weights(), before, 0)


def test_tpu_strategy_is_left_to_keras(monkeypatch):
    monkeypatch.setattr(tf.distribute, "TPUStrategy", tf.distribute.OneDeviceStrategy)
    with tf.distribute.TPUStrategy("CPU:0").scope():
        model = models.Mixed()
        model.compile("sgd", "mse", distribute_options=kxd.Options())
    train(model)
    assert model.train_function.__module__.startswith("keras.src")


@pytest.mark.slow
def test_the_mixin_steps_aside_on_jax():
    pytest.importorskip("jax")
    script = """
import keras, numpy as np, keras_xla_dist as kxd
class Model(kxd.DistributedXLAModel, keras.Sequential): pass
model = Model([keras.layers.Dense(1)])
model.compile("sgd", "mse", jit_compile="auto", distribute_options=kxd.Options())
losses = model.fit(np.ones((8, 2)), np.full(8, 9.0), epochs=2, verbose=0).history["loss"]
print(keras.backend.backend(), model.jit_compile, losses[1] < losses[0])
"""
    assert support.run_python("-c", script, KERAS_BACKEND="jax").split() == ["jax", "True", "True"]


def test_training_leaves_tensorflow_and_keras_as_they_were():
    owners = [tf.GradientTape, keras.Operation, keras.callbacks.CallbackList, mirrored().extended]
    owners += keras.Model.__mro__
    for entry in [*tf_private.names.values(), *keras_private.names.values()]:
        owners.append(pkgutil.resolve_name(getattr(entry, "owner_path", entry)))
    owners = [owner for owner in owners if not inspect.isfunction(owner)]

    def snapshot():
        kinds = property | types.ModuleType
        return [
            {k: v for k, v in vars(o).items() if callable(v) or isinstance(v, kinds)}
            for o in owners
        ]

    before = snapshot()
    train(pair()[0])
    assert snapshot() == before


def test_a_dropped_model_is_freed():
    model, _ = pair()
    train(model)
    reference = weakref.ref(model.weights[0].value)
    del model
    gc.collect()
    assert reference() is None


@contextlib.contextmanager
def a_moved_name():
    checks.version_problem.cache_clear()
    try:
        with mock.patch.dict(keras_private.names, gone=Member("keras:Model._gone")):
            yield
    finally:
        checks.version_problem.cache_clear()


@pytest.mark.versions
def test_a_moved_private_name_falls_back_to_stock_keras_on_one_device():
    with a_moved_name():
        model = models.Mixed()
        with pytest.raises(kxd.NotCompilableError, match=r"Model\._gone"):
            model.compile("sgd", "mse", jit_compile=True)
        with pytest.warns(kxd.FallbackWarning, match=r"Model\._gone"):
            model.compile("sgd", "mse", jit_compile="auto")
        oracle = models.Lazy()
        oracle.compile("sgd", "mse")
        ours, expected = train(model), train(oracle)
    assert_close(ours, expected)


@pytest.mark.parametrize("mode", ["auto", False, True])
@pytest.mark.parametrize("count", [2, 3])
def test_a_moved_private_name_stops_every_way_to_several_replicas(tmp_path, count, mode):
    strategy, path = mirrored(count), tmp_path / "model.keras"
    with strategy.scope():
        model, stock = models.Mixed(), support.mlp()
        model(X)
        model.compile("sgd", "mse", jit_compile=mode)
    model.save(path)
    before, pickled = state_of(model), pickle.dumps(model)
    step = kxd.function(lambda: model.head.bias.assign_add([1.0, 1.0]), jit_compile=mode)
    outside_the_scope = [
        lambda: model.compile("adam", "mse", jit_compile=mode),
        lambda: kxd.accelerate(stock, mode),
        lambda: strategy.run(step),
        lambda: strategy.run(model.train_step, ((X, Y),)),
        step.explain,
        model.make_train_function,
        *(lambda name=name: getattr(model, name)(X, Y) for name in ("fit", "evaluate")),
        *(lambda name=name: getattr(model, f"{name}_on_batch")(X, Y) for name in ("train", "test")),
        lambda: model.predict(X),
        lambda: model.predict_on_batch(X),
    ]
    inside_the_scope = [
        lambda: keras.saving.load_model(path),
        lambda: keras.saving.load_model(path, compile=False).predict(X),
        lambda: pickle.loads(pickled),
    ]
    with a_moved_name():
        for call in (*outside_the_scope, *inside_the_scope):
            scope = strategy.scope() if call in inside_the_scope else contextlib.nullcontext()
            with scope, pytest.raises(kxd.NotCompilableError, match=r"Model\._gone. Install"):
                call()
    assert not isinstance(stock, kxd.DistributedXLAModel)
    assert_close(state_of(model), before, 0)
