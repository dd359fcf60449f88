"""A class label out of range raises and changes nothing. An embedding id gets one warning."""

import contextlib
import re
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st

import keras_xla_dist as kxd
from tests import support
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


def refusing(label):
    text = rf"range of \[0, 3\).*The label:\] \[{label}\]"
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


def id_warnings(action):
    with warnings.catch_warnings(record=True, action="always") as caught:
        action()
    return [str(w.message) for w in caught if "table's range" in str(w.message)]


@pytest.mark.parametrize(
    ("stray", "embedding"),
    [pytest.param(12, {}, marks=pytest.mark.versions), (-13, {}), (99, {"lora_rank": 2})],
)
def test_an_embedding_id_out_of_range_gets_one_warning(stray, embedding):
    model, _ = pair(lambda: support.embedding_model(name="words", **embedding))
    ids, y = support.token_data()
    valid = with_one(-12, at=3, values=with_one(11, values=ids))
    assert id_warnings(lambda: train(model, (valid, y), epochs=22)) == []
    # In the last row of the last step, long after the steps that are all looked at.
    bad = with_one(stray, at=-1, values=ids)
    (message,) = id_warnings(lambda: train(model, (bad, y), epochs=1))
    assert re.search(rf"Layer 'words' was given the id {stray}, .* \[0, 12\)", message)
    assert id_warnings(lambda: (train(model, (bad, y)), model.predict(bad, verbose=0))) == []


def test_a_custom_step_warns_of_an_id_too():
    table = tf.Variable(tf.ones((5, 2)))
    step = kxd.function(lambda ids: 2 * tf.nn.embedding_lookup(table, ids))
    assert id_warnings(lambda: step(tf.constant([0, 4]))) == []
    (message,) = id_warnings(lambda: step(tf.constant([-1, 4])))
    assert "the id -1" in message
