"""A label or an index out of range raises, and its step changes nothing."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st

import keras_xla_dist as kxd
from tests import dry_run, matrix, models, support
from tests.support import assert_close, mirrored, pair, state_of, train
from tests.test_cut_properties import seeded

X = support.regression_data()[0]
LABELS = np.arange(24) % 3


def with_one(label, at=7, values=LABELS):
    changed = values.copy()
    changed.flat[at] = label
    return changed


def classifiers(*middle, shape=(4,), ignore_class=None, **settings):
    def build():
        return support.sequential(*(make() for make in middle), shape=shape, outputs=3)

    loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class)
    return pair(build, keras.optimizers.Adam, loss, **settings)


def refusing(number, size=3, place=""):
    text = rf"{place}.* was given the \w+ {number}, .* range of \[0, {size}\)"
    return pytest.raises(tf.errors.InvalidArgumentError, match=text)


def synchronised_norm():
    return keras.layers.BatchNormalization(synchronized=True)


SETUPS = {
    "two replicas": lambda: classifiers(synchronised_norm),
    "one replica": lambda: classifiers(synchronised_norm, strategy=mirrored(1)),
    "no XLA": lambda: classifiers(jit_compile=False),
    "collectives": lambda: classifiers(
        strategy=mirrored(3), distribute_options=kxd.Options(collective="ring")
    ),
}


@pytest.mark.parametrize(
    "setup", [pytest.param(s, marks=[pytest.mark.versions] * (s == "two replicas")) for s in SETUPS]
)
def test_a_bad_label_is_named_and_training_can_go_on_as_if_it_had_not_been_seen(setup):
    model, oracle = SETUPS[setup]()
    # The first step of a shape runs region by region, and the later ones as a graph.
    for label, row in (3, 7), (-1, 0), (2**40, 5):
        before = model.get_weights()
        with refusing(label):
            train(model, (X, with_one(label, row)))
        assert_close(model.get_weights(), before, 0)
        assert_close(train(model, (X, LABELS), epochs=1), train(oracle, (X, LABELS), epochs=1))
    assert_close(state_of(model), state_of(oracle))
    support.assert_replicas_identical(model)


def test_a_call_of_several_steps_stops_at_the_bad_one_and_evaluate_raises_too():
    model, oracle = classifiers(steps_per_execution=6)
    with refusing(5):
        train(model, (X, with_one(5, at=13)), batch_size=4)
    train(oracle, (X[:12], LABELS[:12]), batch_size=4, epochs=1)
    assert_close(state_of(model), state_of(oracle))
    with refusing(4):
        model.evaluate(X, with_one(4), verbose=0)


def test_a_sequence_may_hold_the_ignored_class_and_no_other():
    model, oracle = classifiers(shape=(2, 2), ignore_class=-1)
    x, labels = X.reshape(-1, 2, 2), np.arange(48).reshape(24, 2) % 4 - 1
    assert_close(train(model, (x, labels)), train(oracle, (x, labels)))
    with refusing(-2):
        train(model, (x, with_one(-2, values=labels)))
    assert_close(state_of(model), state_of(oracle))


@pytest.mark.parametrize(("replicas", "parts"), [(1, (1, 0)), (2, (2, 1))])
def test_the_check_costs_no_region_and_no_exchange(replicas, parts):
    report = kxd.explain(classifiers(strategy=mirrored(replicas))[0], X, LABELS).to_dict()
    assert (len(report["regions"]), len(report["exchanges"])) == parts
    assert not report["fallbacks"]


@seeded(8)
@example(["loss", "sum", "write", "sum", "loss", "sum", "write"], 0)
@given(st.lists(st.sampled_from(["loss", "sum", "write"]), max_size=5), st.integers(0, 1))
def test_no_replica_writes_what_follows_from_a_bad_label(program, culprit):
    with mirrored().scope():
        total = tf.Variable(
            0.0,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )

    @kxd.function
    def step(labels):
        value = tf.constant(1.0)
        for instruction in ("loss", *program, "write"):
            if instruction == "loss":
                logits = value * tf.one_hot([0, 1], 3)
                value = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)[0]
            elif instruction == "sum":
                value = tf.distribute.get_replica_context().all_reduce("SUM", value)
            else:
                total.assign_add(value)

    for label in 3, 2, 3:
        labels = mirrored().experimental_distribute_values_from_function(
            lambda c, bad=label: tf.constant([0, bad * (c.replica_id_in_sync_group == culprit)])
        )
        before = total.numpy()
        with refusing(3) if label == 3 else contextlib.nullcontext():
            mirrored().run(step, (labels,))
        assert (total.numpy() == before) == (label == 3)


IDS, Y = support.token_data()
TABLE = np.random.default_rng(0).normal(size=(12, 3)).astype("float32")


class Looks(keras.layers.Layer):
    def __init__(self, look_up):
        super().__init__(name="looks")
        self.look_up, self.table = look_up, self.add_weight((12, 3))

    def compute_output_shape(self, shape):
        return (*shape, 3)

    def call(self, ids):
        found = self.look_up(tf.convert_to_tensor(self.table), ids)
        return tf.reshape(found, (-1, 5, 3)) + 0.1 * self.table[0]


def per_row(table, ids):
    return tf.tile(table[None], [tf.shape(ids)[0], 1, 1])


def in_a_loop(table, ids):
    def step(index, total):
        return index + 1, total + tf.gather(table, ids)

    start = 0, tf.zeros_like(ids, "float32")[..., None] * table[0]
    return tf.while_loop(lambda i, _: i < 2, step, start, maximum_iterations=2)[1]


def in_a_condition(table, ids):
    def goes_on(count):
        return tf.reduce_sum(tf.abs(tf.gather(TABLE, ids))) * 0 + count < 2

    (count,) = tf.nest.flatten(tf.while_loop(goes_on, lambda count: [count + 1], [0.0]))
    return tf.one_hot(ids, 12) @ table * count


def counted(table, ids):
    counts = tf.math.unsorted_segment_sum(tf.ones_like(ids, "float32"), ids, 12)
    return tf.one_hot(ids, 12) @ (table * counts[:, None] / 40)


def scattered(table, ids):
    points = tf.reshape(ids, (-1, 1))
    counts = tf.scatter_nd(points, tf.ones_like(points[:, 0], "float32"), [12])
    return tf.one_hot(ids, 12) @ (table * counts[:, None] / 40)


LOOKUPS = {
    "in a branch": lambda table, ids: tf.cond(
        tf.reduce_max(ids) > 0, lambda: tf.gather(table, ids), lambda: tf.gather(table, 0 * ids)
    ),
    "in a loop": in_a_loop,
    "in a loop's condition": in_a_condition,
    "a derived table": lambda table, ids: tf.gather(tf.tanh(table), ids),
    "a constant table": lambda table, ids: tf.gather(TABLE, ids),
    "batch_dims": lambda table, ids: tf.gather(per_row(table, ids), ids, batch_dims=1),
    "another axis": lambda t, ids: tf.transpose(tf.gather(tf.transpose(t), ids, axis=1), (1, 2, 0)),
    "points": lambda table, ids: tf.gather_nd(table, ids[..., None]),
    "one item": lambda table, ids: (
        tf.one_hot(ids, 12) @ table
        + tf.stop_gradient(
            tf.map_fn(lambda row: table[tf.reduce_max(row)], ids, fn_output_signature="float32")
        )[:, None]
    ),
    "segments": counted,
    "a scatter": scattered,
}


def looking(name):
    return lambda: support.sequential(
        Looks(LOOKUPS[name]), keras.layers.Flatten(), shape=(5,), dtype="int32"
    )


def assert_refuses_and_goes_on(model, oracle, stray, place):
    bad = with_one(stray, at=5 * 15, values=IDS)  # In the second step, on the last replica.
    with support.dense_gradients():
        for _ in range(2):
            with refusing(stray, 12, place):
                train(model, (bad, Y))
            train(oracle, (IDS[:8], Y[:8]), epochs=1)
            assert_close(state_of(model), state_of(oracle))
    support.assert_replicas_identical(model)
    return bad


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::keras_xla_dist.FallbackWarning")
@pytest.mark.parametrize("name", LOOKUPS)
def test_every_kind_of_lookup_raises_and_changes_no_weight(name):
    model, oracle = pair(looking(name), strategy=mirrored(3))
    assert_refuses_and_goes_on(model, oracle, 12, rf"in layer 'looks' at {__file__}:\d+")


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_a_lookup_within_rows_keeps_padding_and_stray_ids_in_their_own_rows(jit_compile):
    model, oracle = pair(looking("batch_dims"), jit_compile=jit_compile)
    short = IDS[:21], Y[:21]
    with support.dense_gradients():
        assert_close(train(model, short), train(oracle, short))
    with refusing(40, 12):
        train(model, (with_one(40, at=5 * 3, values=IDS), Y))  # In the first replica's last row.
    assert_close(state_of(model), state_of(oracle))


def words(**embedding):
    def build():
        model = support.embedding_model(name="words", **embedding)
        model.name = "gradient_model"
        return model

    return build


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("stray", "embedding", "optimizer", "settings"),
    [
        pytest.param(12, {}, "adam", {}, marks=pytest.mark.versions),
        slow(-13, {}, "sgd", {"distribute_options": kxd.Options(sparse="gather")}),
        slow(12, {}, "adam", {"distribute_options": kxd.Options(sparse="gather")}),
        slow(2**31 - 1, {"lora_rank": 2}, "loss scaling", {}),
        slow(12, {}, "accumulation", {"distribute_options": kxd.Options(collective="ring")}),
        slow(12, {}, "sgd", {"jit_compile": False}),
        slow(12, {}, "sgd", {"strategy": tf.distribute.get_strategy()}),
    ],
)
def test_an_id_out_of_range_raises_in_every_kind_of_call(stray, embedding, optimizer, settings):
    model, oracle = pair(words(**embedding), matrix.OPTIMIZERS[optimizer], **settings)
    bad = assert_refuses_and_goes_on(model, oracle, stray, "in layer 'words'")
    if settings.get("distribute_options"):
        return
    for call in (
        lambda: model.evaluate(bad, Y, verbose=0),
        lambda: model.predict(bad, verbose=0),
        lambda: model.train_on_batch(bad, Y),
    ):
        with refusing(stray, 12, "in layer 'words'"):
            call()
    assert_close(state_of(model), state_of(oracle))
    from_the_end = with_one(-12, values=IDS)
    assert_close(*(one.predict(from_the_end, verbose=0) for one in (model, oracle)))


@pytest.mark.slow
def test_state_that_is_written_before_the_fault_is_known_is_put_back():
    def build():
        middle = keras.layers.Embedding(12, 3), models.CountsRows(), keras.layers.Flatten()
        return support.sequential(*middle, shape=(5,), dtype="int32")

    class Early(models.Wrapped):
        def __init__(self):
            super().__init__(build())
            self.shift = self.add_weight((), "zeros", "int32", trainable=False)

        def call(self, ids, training=None):
            self.shift.assign_add(1)
            return self.body(ids + tf.minimum(self.shift, 0), training=training)

    model, oracle = pair(Early)
    oracle.build((None, 5))
    oracle.shift.assign(0)
    model.build((None, 5))
    model.shift.assign(0)
    assert_refuses_and_goes_on(model, oracle, 12, "")


def test_a_device_with_its_own_memory_is_not_asked_after_each_step():
    with dry_run.gpus():
        model, oracle = pair(words(), strategy=mirrored(3))
        bad, steps = with_one(12, at=5 * 15, values=IDS), []
        counter = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: steps.append(batch),
            on_epoch_end=lambda epoch, logs: pytest.fail("An epoch ended on skipped steps."),
        )
        for repeats, expected in (1, 3), (30, 63):
            with refusing(12, 12):
                train(
                    model,
                    (np.tile(bad, (repeats, 1)), np.tile(Y, (repeats, 1))),
                    callbacks=[counter],
                )
            train(oracle, (IDS[:8], Y[:8]), epochs=1)
            assert len(steps) == expected
            assert_close(state_of(model), state_of(oracle))
            steps.clear()


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_a_custom_step_raises_too(wrap):
    table = tf.Variable(tf.ones((5, 2)))

    @wrap
    @kxd.function
    def step(ids):
        table.assign_add(tf.ones((5, 2)))
        return 2 * tf.nn.embedding_lookup(table, ids)

    assert_close(step(tf.constant([0, 4])), np.full((2, 2), 4))
    with refusing(-1, 5, rf"at {__file__}:\d+"):
        step(tf.constant([-1, 4]))
    assert_close(step(tf.constant([0, 4])), np.full((2, 2), 6))


@pytest.mark.slow
def test_generate_raises_for_a_prompt_with_an_unknown_id():
    from tests import test_keras_nlp as nlp

    model = nlp.on_replicas(nlp.causal_lm, None, "accelerate")
    model.preprocessor = None
    prompt = {
        "token_ids": np.array([[1, 30, 0, 0]]),
        "padding_mask": np.array([[1, 1, 0, 0]], bool),
    }
    with refusing(30, 30, "token_embedding"):
        model.generate(prompt, stop_token_ids=None)
