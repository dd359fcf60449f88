"""Loops and branches in which sizes depend on the data stay outside XLA, and say so."""

import keras
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_xla_dist as kxd
from tests.support import assert_close, mirrored, pair, sequential, state_of, token_data, train
from tests.test_cut_properties import seeded
from tests.test_fallbacks import train_and_catch


def count(y):
    return tf.reduce_sum(tf.cast(y > 0, tf.int32))


# Each takes a row of targets and one of predictions.
VARYING = {
    "mask": lambda y, p: tf.boolean_mask(p, y > 0),
    "counted slice": lambda y, p: p[: count(y)],
    "slice up to a position": lambda y, p: p[: tf.argmax(y) + 1],
    "range": lambda y, p: tf.gather(p, tf.range(count(y))),
    "branches of two sizes": lambda y, p: tf.cond(y[0] > 0, lambda: p[:1], lambda: p),
}
FIXED = {
    "select": lambda y, p: tf.where(y > 0, p, 0.0),
    "index": lambda y, p: p[tf.argmax(y)],
    "size from a shape": lambda y, p: p[: tf.shape(y)[0] // 2],
    "moving window": lambda y, p: tf.slice(p, [count(y) // 2], [1]),
}
NESTINGS = {
    "loop": lambda f: lambda y, p: tf.reduce_sum(each_row(f)(y[None], p[None])),
    "branch": lambda f: lambda y, p: tf.cond(y[1] > -1, lambda: f(y, p), lambda: p[0]),
    "case": lambda f: lambda y, p: tf.switch_case(count(y), [lambda: p[0], lambda: f(y, p)]),
    "function": lambda f: lambda y, p: tf.function(f).get_concrete_function(y, p)(y, p),
}


def squares(pick):
    return lambda y, p: tf.reduce_sum(tf.cos(pick(y, p)) ** 2)


def each_row(f):
    return lambda y, p: tf.map_fn(lambda row: f(*row), (y, p), fn_output_signature="float32")


def growing_slices(y, p):
    def add(i, total):
        return i + 1, total + tf.reduce_sum(tf.cos(p[:, :i]) ** 2, 1)

    start = 1, tf.zeros_like(p[:, 0])
    return tf.while_loop(lambda i, _: i < 3, add, start, maximum_iterations=2)[1]


def weighted(factor):
    """Makes a loss from a function of the targets alone, which has no gradient."""
    return lambda y, p: tf.reduce_sum((y - p) ** 2, 1) * each_row(lambda row, _: factor(row))(y, y)


def shrinking(y):
    def drop(i, kept):
        return i + 1, tf.boolean_mask(kept, kept > tf.cast(i, tf.float32) - 1)

    shapes = tf.TensorShape(()), tf.TensorShape([None])
    kept = tf.while_loop(lambda i, _: i < 2, drop, (0, y), shapes, maximum_iterations=2)[1]
    return tf.reduce_sum(tf.cos(kept))


def collected(**arguments):
    def factor(y):
        def write(i, kept):
            return i + 1, kept.write(i, y if "dynamic_size" in arguments else y[: i + 1])

        start = 0, tf.TensorArray(tf.float32, **arguments)
        kept = tf.while_loop(lambda i, _: i < 2, write, start, maximum_iterations=2)[1]
        return tf.reduce_mean(tf.cos(kept.concat()))

    return factor


def branch_on_rows(y, p):
    def choose(i, values):
        return i + 1, tf.cond(i > 0, lambda: tf.cos(values) ** 2, lambda: tf.tanh(values))

    return tf.while_loop(lambda i, _: i < 2, choose, (0, p - y), maximum_iterations=2)[1]


LOSSES = {name: each_row(squares(pick)) for name, pick in VARYING.items()} | {
    "mask in a branch": each_row(NESTINGS["branch"](squares(VARYING["mask"]))),
    "mask in a function": each_row(NESTINGS["function"](squares(VARYING["mask"]))),
    "growing slices": growing_slices,
    "branch on rows": branch_on_rows,
    "carried mask": weighted(shrinking),
    "list of two sizes": weighted(collected(size=2, infer_shape=False)),
    "growing list": weighted(collected(size=1, dynamic_size=True)),
}
MARKS = {"mask": pytest.mark.versions, "growing list": pytest.mark.versions}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, pytest.mark.slow)) for name in LOSSES]
)
def test_the_weights_are_those_of_one_device_and_a_warning_says_why(name):
    model, oracle = pair(loss=LOSSES[name])
    history, messages = train_and_catch(model, epochs=1)
    assert_close(history, train(oracle, epochs=1))
    assert_close(state_of(model), state_of(oracle))
    (message,) = messages
    assert ("dynamic_size" if name == "growing list" else "sizes inside it") in message
    assert __file__ in message and "tensor list" not in message


def rows_branch(sign):
    def loss(y, p):
        return tf.cond(
            sign * tf.exp(y[0, 0]) > 0, lambda: tf.cos(p - y) ** 2, lambda: p * tf.sin(p)
        )

    return loss


def loop_in_a_branch(y, p):
    return tf.cond(y[0, 0] > -9, lambda: LOSSES["mask"](y, p), lambda: p[:, 0] ** 2)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [rows_branch(1), rows_branch(-1), loop_in_a_branch])
def test_a_branch_keeps_what_its_gradient_needs(loss):
    model, oracle = pair(loss=loss, strategy=mirrored(1))
    history, messages = train_and_catch(model, epochs=1)
    assert_close(history, train(oracle, epochs=1))
    assert_close(state_of(model), state_of(oracle))
    assert len(messages) == (loss is loop_in_a_branch)


def test_a_recurrent_layer_and_its_gradient_stay_compiled():
    def build():
        layers = (
            keras.layers.Embedding(12, 3, mask_zero=True),
            keras.layers.LSTM(2, use_cudnn=False),
        )
        return sequential(*layers, shape=(5,), dtype="int32")

    assert kxd.explain(pair(build)[0], *token_data()).fallbacks == ()


def test_the_layers_around_such_a_loop_are_compiled():
    model, _ = pair(loss=LOSSES["mask"])
    regions = kxd.explain(model, tf.ones((8, 4)), tf.ones((8, 2))).to_dict()["regions"]
    assert sum(region["operations"].get("MatMul", 0) for region in regions) == 5
    assert not any("While" in name for region in regions for name in region["operations"])


@pytest.mark.slow
@seeded(20)
@given(st.sampled_from([*VARYING, *FIXED]), st.lists(st.sampled_from(list(NESTINGS)), max_size=2))
def test_a_loop_leaves_xla_just_when_a_size_varies_at_some_depth(name, nestings):
    row_loss = squares((VARYING | FIXED)[name])
    for nesting in nestings:
        row_loss = NESTINGS[nesting](row_loss)

    @kxd.function
    def gradient(y, p):
        with tf.GradientTape() as tape:
            tape.watch(p)
            loss = each_row(row_loss)(y, p)
        return tape.gradient(loss, p)

    with mirrored().scope():
        report = gradient.explain(tf.ones((3, 2)), tf.ones((3, 2)))
    reasons = " ".join(fallback.reason for fallback in report.fallbacks)
    assert "loop inside a branch" in reasons or ("sizes inside it" in reasons) == (name in VARYING)
    if name in VARYING:
        compiled = [op for region in report.to_dict()["regions"] for op in region["operations"]]
        assert not any("While" in op for op in compiled)
