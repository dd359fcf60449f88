"""`kxd.function`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from tests import models, support, test_fallbacks
from tests.support import assert_close, mirrored, pair, state_of

X, Y = support.regression_data(21)
BATCH = 8


def batches(x=X):
    return tf.data.Dataset.from_tensor_slices((x, Y)).batch(BATCH)


def shards(x=X):
    return mirrored().experimental_distribute_dataset(batches(x))


def make_step(model, metric=None, decay=0.0):
    def step(x, y):
        replica = tf.distribute.get_replica_context()
        with tf.GradientTape() as tape:
            errors = keras.losses.mean_squared_error(y, model(x, training=True))
            loss = tf.nn.compute_average_loss(errors, global_batch_size=BATCH)
            scaled = model.optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled, model.trainable_weights)
        if decay:
            share = decay / replica.num_replicas_in_sync
            gradients = [
                g + share * w for g, w in zip(gradients, model.trainable_weights, strict=True)
            ]
        model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        if metric:
            metric.update_state(errors)
        return replica.all_reduce("SUM", loss), replica.all_gather(errors, 0)

    return step


def run_both(model, oracle, x=X, wrap=tf.function, metrics=(None, None), **kwargs):
    step = kxd.function(
        make_step(model, metrics[0], **kwargs), distribute_options=kxd.Options(sparse="gather")
    )
    run = wrap(lambda batch: mirrored().run(step, batch))
    with support.dense_gradients():
        expected = [make_step(oracle, metrics[1], **kwargs)(*batch) for batch in batches(x)]
    for batch, results in zip(shards(x), expected, strict=True):
        for own in mirrored().experimental_local_results(run(batch)):
            assert_close(own, results)
    assert_close(state_of(model), state_of(oracle))
    support.assert_replicas_identical(model)


@pytest.mark.parametrize("wrap", [tf.function, lambda function: function], ids=["graph", "eager"])
def test_a_step_with_weight_decay_and_metrics_matches_one_device(wrap):
    model, oracle = pair(optimizer=lambda: keras.optimizers.Adam(0.05, epsilon=0.01, clipnorm=0.1))
    with mirrored().scope():
        metric = keras.metrics.Mean()
    metrics = metric, keras.metrics.Mean()
    run_both(model, oracle, wrap=wrap, metrics=metrics, decay=0.1)
    assert_close(*(each.result() for each in metrics))


@pytest.mark.versions
def test_slices_accumulation_and_loss_scaling_behave_as_in_fit():
    def optimizer():
        inner = keras.optimizers.Adam(0.05, epsilon=0.01, gradient_accumulation_steps=2)
        return keras.optimizers.LossScaleOptimizer(inner, 64.0)

    run_both(*pair(support.embedding_model, optimizer), support.token_data(21)[0])


def test_a_failure_at_compile_time_is_survived_inside_tf_function():
    with pytest.warns(kxd.FallbackWarning, match="While"):
        run_both(*pair(test_fallbacks.with_layer(test_fallbacks.FailsLate)))


def test_a_method_in_a_range_loop_makes_its_variables_on_the_first_call():
    class Trainer:
        def __init__(self):
            self.model = models.Lazy()
            self.model.compile(keras.optimizers.SGD(0.1, momentum=0.5))
            self.steps = None

        @kxd.function(jit_compile=True)
        def step(self, x, y):
            if self.steps is None:
                self.steps = tf.Variable(tf.zeros([]) + 10)
            self.steps.assign_add(1.0)
            return make_step(self.model)(x, y)[0]

    with mirrored().scope():
        trainer = Trainer()

    @tf.function
    def epoch(iterator):
        for _ in tf.range(3):
            mirrored().run(trainer.step, next(iterator))

    epoch(iter(shards()))
    oracle = Trainer()
    for batch in batches():
        make_step(oracle.model)(*batch)
    assert_close(state_of(trainer.model), state_of(oracle.model))
    assert trainer.steps.numpy() == 13


@pytest.mark.parametrize("wrap", [tf.function, lambda function: function], ids=["graph", "eager"])
@pytest.mark.slow
def test_branches_and_loops_around_the_optimizer_are_compiled_inside(wrap):
    model, oracle = pair()

    def body(model):
        def step(x, y):
            for index in tf.range(3):
                if index != 1:
                    make_step(model)(x, y)

        return step

    step = kxd.function(body(model), jit_compile=True)
    run = wrap(lambda batch: mirrored().run(step, batch))
    for batch, whole in zip(shards(), batches(), strict=True):
        run(batch)
        tf.function(body(oracle))(*whole)
    assert_close(state_of(model), state_of(oracle))
    parts = step.explain(*batch).parts
    assert any(
        part.kind == "xla" and part.depth == 2 and "MatMul" in part.operations for part in parts
    )


def test_explain_works_before_the_first_call_and_runs_nothing():
    model, _ = pair()
    before = model.get_weights()
    report = kxd.function(make_step(model)).explain(*next(iter(shards())))
    assert report.replicas == 2 and len(report.to_dict()["exchanges"]) == 1
    assert_close(model.get_weights(), before, 0)


def test_python_arguments_and_no_strategy():
    @kxd.function
    def scale(x, factor, *, name="plain"):
        return {name: x * factor}

    assert_close(scale(np.ones(2), 2), {"plain": np.full(2, 2)})
    assert_close(scale(np.ones(2), 3, name="other"), {"other": np.full(2, 3)})
    with mirrored().scope(), pytest.raises(RuntimeError, match=r"strategy\.run"):
        scale(np.ones(2), 2)


@pytest.mark.versions
@pytest.mark.parametrize("jit_compile", [False, "auto"])
def test_a_write_after_an_exchange_waits_for_a_slow_read_before_it(jit_compile):
    """Weight decay is such a write: it needs nothing that the exchange brings."""
    strategy = support.mirrored()
    with strategy.scope():
        table = tf.Variable([0.0, 0.0])

    @kxd.function(jit_compile=jit_compile)
    def step(x):
        for _ in range(20):
            x = tf.tanh(x @ x)
        index = tf.cast(x[0, 0] > 2, tf.int32)
        row = tf.raw_ops.ResourceGather(resource=table.handle, indices=index, dtype=tf.float32)
        total = tf.distribute.get_replica_context().all_reduce("SUM", row)
        table.assign_add([1.0, 1.0])
        return total

    totals = [strategy.run(step, (tf.ones((200, 200)),)).values[0].numpy() for _ in range(4)]
    assert totals == [0, 2, 4, 6]


def test_tf_function_can_wrap_the_step_itself():
    step = tf.function(kxd.function(lambda x, y: x - y))
    assert [float(step(tf.constant(x), tf.constant(1.0))) for x in (3.0, 5.0)] == [2, 4]
    assert not [name for name in vars(step) if "__" not in name and hasattr(type(step), name)]
