"""Random steps, forward and backward through `fit`, against one device."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_xla_dist as kxd
from tests import families, support
from tests.test_cut_properties import seeded

X, Y = support.regression_data(11)


def rows(x):
    return tf.shape(x)[0]


def count(x):
    return tf.cast(rows(x), x.dtype)


def remember(model, a, b):
    model.memory.assign(tf.concat([a, model.memory.value], 0)[:8])
    return a + tf.reduce_mean(model.memory.value, 0)


def looping(body):
    def run(model, a, b):
        step = lambda i, x: (i + 1, tf.ensure_shape(tf.tanh(body(x, b)), a.shape))  # noqa: E731
        return tf.while_loop(lambda i, x: i < 2, step, (0, a), maximum_iterations=2)[1]

    return run


@tf.custom_gradient
def centred_on_the_way_back(x):
    return x, lambda upstream: upstream - tf.reduce_mean(upstream, 0)


# Each makes a matrix of the batch's shape from two others.
# fmt: off
MOVES = {
    "product": lambda m, a, b: a * b,
    "layer": lambda m, a, b: m.encoder(a),
    "softmax of rows": lambda m, a, b: tf.nn.softmax(a),
    "softmax of columns": lambda m, a, b: tf.nn.softmax(a, axis=0),
    "centre": lambda m, a, b: a - tf.reduce_mean(b, 0),
    "sum": lambda m, a, b: a * tf.reduce_sum(b) / count(a),
    "maximum": lambda m, a, b: a - tf.reduce_max(b, 0, keepdims=True),
    "product of all": lambda m, a, b: a * tf.reduce_prod(1 + 0.1 * b, 0),
    "norm": lambda m, a, b: a / (1 + tf.math.reduce_euclidean_norm(2 + b, 0)),
    "batch norm": lambda m, a, b: m.norm(a, training=True),
    "attention": lambda m, a, b: tf.nn.softmax(a @ tf.transpose(b)) @ a,
    "covariance": lambda m, a, b: a @ tf.einsum("bi,bj->ij", a, b) / count(a),
    "pairs": lambda m, a, b: tf.reduce_mean(a[:, None] * tf.sin(b[None] + a[:, None]), 1),
    "diagonal": lambda m, a, b: a * tf.linalg.diag_part(a @ tf.transpose(b))[:, None],
    "identity": lambda m, a, b: (tf.eye(rows(a)) + 0.1) @ a,
    "two batches": lambda m, a, b: tf.add_n(tf.split(m.encoder(tf.concat([a, b], 0)), 2)),
    "interleaved": lambda m, a, b: tf.reshape(tf.stack([a, b], 1), [-1, 4])[: rows(a)],
    "flattened": lambda m, a, b: tf.reshape(tf.transpose(a), [-1, 4]),
    "time major": lambda m, a, b: tf.cumsum(tf.stack([a, b]), 0)[1],
    "tiled": lambda m, a, b: tf.tile(a, [2, 1])[1 : rows(a) + 1],
    "positions": lambda m, a, b: a + tf.cast(tf.range(rows(a)), a.dtype)[:, None] / count(a),
    "first row": lambda m, a, b: a * b[0],
    "shifted": lambda m, a, b: tf.pad(a, [[1, 0], [0, 0]])[:-1] + b,
    "rolled": lambda m, a, b: tf.roll(a, 1, 0),
    "reversed": lambda m, a, b: a[::-1] * b,
    "running sum": lambda m, a, b: tf.cumsum(a) / 2,
    "shuffled": lambda m, a, b: tf.gather(a, (tf.range(rows(a)) * 2 + 1) % rows(a)),
    "columns": lambda m, a, b: tf.gather(a, tf.tile([[3, 0, 0, 1]], [rows(a), 1]), batch_dims=1),
    "segments": lambda m, a, b: tf.gather(tf.math.unsorted_segment_mean(a, tf.range(rows(a)) % 2, 2), tf.range(rows(a)) // 4),
    "masked": lambda m, a, b: a + tf.reduce_sum(tf.boolean_mask(b, tf.range(rows(b)) % 3 > 0), 0),
    "masked in place": lambda m, a, b: tf.tensor_scatter_nd_add(a, (at := tf.where(tf.ones_like(a) * [1, 0, 1, 1])), tf.gather_nd(b, at)),
    "inverse": lambda m, a, b: a @ tf.linalg.inv(tf.transpose(b) @ b + tf.eye(4)),
    "spectrum": lambda m, a, b: tf.transpose(tf.math.real(tf.signal.fft(tf.transpose(tf.complex(a, b))))) / 3,
    "stitched": lambda m, a, b: tf.reshape(tf.dynamic_stitch([tf.range(rows(a))[::-1]], [a]), [-1, 4]),
    "python": lambda m, a, b: a + tf.reshape(tf.numpy_function(lambda x: np.cumsum(x, 0), [tf.stop_gradient(b)], b.dtype), tf.shape(a)),
    "loop": looping(lambda x, b: x * b + 0.3),
    "loop with a mean": looping(lambda x, b: x - tf.reduce_mean(x * b, 0)),
    "mapped": lambda m, a, b: tf.map_fn(lambda row: row * tf.reduce_sum(row), a),
    "branch": lambda m, a, b: tf.cond(rows(a) > 4, lambda: a * tf.reduce_mean(b), lambda: tf.cumsum(b)),
    "own gradient": lambda m, a, b: centred_on_the_way_back(a),
    "remat": lambda m, a, b: tf.recompute_grad(lambda x: x * tf.reduce_mean(x))(a),
    "state": remember,
}
# fmt: on
moves = st.tuples(st.sampled_from(sorted(MOVES)), st.integers(0, 5))


def trained(program, **settings):
    def objective(model, x, y):
        values = [model.other(y), model.encoder(x)]
        for name, other in program:
            result = MOVES[name](model, values[-1], values[other % len(values)])
            values.append(tf.tanh(tf.ensure_shape(result, x.shape)))
        return tf.reduce_mean((values[-1] - x) ** 2)

    keras.utils.set_random_seed(0)
    model = families.Family(objective)
    model = kxd.accelerate(model) if "jit_compile" in settings else model
    model.compile(keras.optimizers.SGD(0.2), **settings)
    history = model.fit(X, Y, batch_size=7, shuffle=False, verbose=0).history
    return model, (history, support.state_of(model))


def check(program, replicas, jit_compile):
    with warnings.catch_warnings(action="ignore"):
        _, expected = trained(program, run_eagerly=True)
        with support.mirrored(replicas).scope():
            model, actual = trained(program, jit_compile=jit_compile)
    support.assert_close(actual, expected)
    support.assert_replicas_identical(model)


@seeded(3)
@given(st.lists(moves, min_size=3, max_size=5))
def test_a_random_step_trains_as_on_one_device(program):
    check(program, 3, False)


@pytest.mark.slow
@seeded(4)
@given(
    st.lists(moves, min_size=4, max_size=8),
    st.sampled_from([2, 3, 5]),
    st.sampled_from(["auto", False]),
)
def test_longer_random_steps_train_as_on_one_device(program, replicas, jit_compile):
    check(program, replicas, jit_compile)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(7))
def test_every_move_trains_as_on_one_device(first):
    check([(name, index) for index, name in enumerate(list(MOVES)[first::7])], 5, "auto")
