"""Whenever the proof succeeds for a random step, no value in the tail changes a result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import keras_xla_dist as kxd
from keras_xla_dist.core.padding.ladder import Costs, Ladder
from tests import lean
from tests.support import assert_close, mirrored

ROWS, LENGTH, WIDTH = 5, 8, 8  # The length equals the width, so a mix-up of axes would go unseen.
CAUSAL = np.tri(LENGTH, dtype=bool)


def attend(x, masked):
    return x + tf.nn.softmax(masked(tf.matmul(x, x, transpose_b=True) / 4)) @ x


def mean(x, mask):
    return tf.reduce_sum(x * mask, 1, keepdims=True) / (1 + tf.reduce_sum(mask, 1, keepdims=True))


def keys(mask):
    return tf.transpose(mask, [0, 2, 1])


# Each takes states, a mask of shape (rows, length, 1), and a square matrix of weights.
BLIND = {
    "dense": lambda x, m, w: tf.tanh(tf.tensordot(x, w, 1)),
    "positions": lambda x, m, w: x + w,
    "norm": lambda x, m, w: x * tf.math.rsqrt(1 + tf.reduce_mean(x * x, -1, keepdims=True)),
    "masked": lambda x, m, w: x * m,
    "selected": lambda x, m, w: tf.where(m > 0, x, 0.5),
    "key mask": lambda x, m, w: attend(x, lambda s: tf.where(keys(m) > 0, s, -1e9)),
    "added mask": lambda x, m, w: attend(x, lambda s: s - 1e9 * (1 - keys(m))),
    "both masks": lambda x, m, w: attend(x, lambda s: tf.where(m * keys(m) > 0, s, -1e9)),
    "causal": lambda x, m, w: attend(x, lambda s: tf.where(CAUSAL, s, -1e9)),
    "masked mean": lambda x, m, w: x - mean(x, m),
    "masked total": lambda x, m, w: x + tf.reduce_mean(x * m, 1, keepdims=True),
    "second token": lambda x, m, w: x + x[:, 1:2],
    "covariance": lambda x, m, w: x @ tf.einsum("rtd,rte->rde", x * m, x) / 8,
    "time first": lambda x, m, w: tf.transpose(tf.sin(tf.transpose(x, [1, 0, 2])), [1, 0, 2]),
    "flattened": lambda x, m, w: tf.reshape(tf.tanh(tf.reshape(x, [-1, 64])), tf.shape(x)),
    "halves": lambda x, m, w: tf.concat(tf.split(x, 2, -1)[::-1], -1),
    "across rows": lambda x, m, w: x - tf.reduce_mean(mean(x, m), 0),
}
SEEING = {
    "mean": lambda x, m, w: x - tf.reduce_mean(x, 1, keepdims=True),
    "mean of the tail": lambda x, m, w: x - mean(x, 1 - m),
    "largest": lambda x, m, w: x + tf.reduce_max(x * m, 1, keepdims=True),
    "no mask": lambda x, m, w: attend(x, lambda s: s),
    "weak mask": lambda x, m, w: attend(x, lambda s: s - 3 * (1 - keys(m))),
    "query mask": lambda x, m, w: attend(x, lambda s: tf.where(m > 0, s, -1e9)),
    "anticausal": lambda x, m, w: attend(x, lambda s: tf.where(CAUSAL.T, s, -1e9)),
    "zeroed scores": lambda x, m, w: attend(x, lambda s: s * keys(m)),
    "reversed": lambda x, m, w: x[:, ::-1],
    "shifted": lambda x, m, w: tf.pad(x[:, 1:], [[0, 0], [0, 1], [0, 0]]),
    "swapped": lambda x, m, w: tf.transpose(x, [0, 2, 1]),
    "summed backwards": lambda x, m, w: tf.cumsum(x, 1, reverse=True) / 4,
    "exponent of masked": lambda x, m, w: x * tf.reduce_mean(tf.exp(x * m / 4), 1, keepdims=True),
}
HEADS = {
    "weighted": lambda x, m: tf.reduce_mean(x * x * m),
    "pooled": lambda x, m: tf.reduce_mean(mean(x, m) ** 2),
    "first": lambda x, m: tf.reduce_mean(x[:, 0] ** 2),
    "all": lambda x, m: tf.reduce_mean(x * x),
}
OPERATIONS = BLIND | SEEING


class Random(keras.Model):
    def __init__(self, names, head):
        super().__init__()
        self.names, self.head, self.built = tuple(names), head, True
        start = keras.initializers.RandomNormal(stddev=0.4, seed=1)
        self.matrix = self.add_weight((WIDTH, WIDTH), start)

    def call(self, inputs):
        x, mask = inputs
        for name in "dense", *self.names:
            x = OPERATIONS[name](x, mask[..., None], self.matrix)
        return x

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return HEADS[self.head](y_pred, x[1][..., None])


def check(names, head, ends, seed):
    """Returns whether the proof has succeeded, and a piece was shorter than the batch."""
    generator = np.random.default_rng(seed)
    is_live = np.arange(LENGTH) < np.array(ends)[:, None]
    mask = (is_live * (generator.random(is_live.shape) > 0.15)).astype("float32")
    x = generator.normal(size=(ROWS, LENGTH, WIDTH)).astype("float32")
    with mirrored().scope():
        model = kxd.accelerate(
            Random(names, head), distribute_options=kxd.Options(skip_padding=True)
        )
        model.compile(keras.optimizers.SGD(1.0), jit_compile=False)
    with lean.in_pieces() as lengths:
        try:
            loss = model.train_on_batch((x, mask))
        except ValueError as error:
            assert "skip_padding=True" in str(error)
            return False
    oracle = Random(names, head)
    # The step has not seen the rows' tails beyond the longest piece, so they must not matter.
    unseen = np.arange(LENGTH)[:, None] >= max(own[0] for own in lengths)
    for values in x, np.where(unseen, 3 * generator.normal(size=x.shape), x).astype("float32"):
        with tf.GradientTape() as tape:
            inputs = tf.constant(values), tf.constant(mask)
            expected = oracle.compute_loss(inputs, y_pred=oracle(inputs))
        gradient = tape.gradient(expected, oracle.matrix)
        assert_close([loss, model.matrix.numpy()], [expected, oracle.matrix - gradient])
    return min(lengths)[0] < LENGTH


@pytest.mark.parametrize("examples", [12, pytest.param(50, marks=pytest.mark.slow)])
def test_a_proved_step_ignores_its_tail(examples):
    verdicts = []
    names = st.one_of(*[st.sampled_from(list(table)) for table in (BLIND, BLIND, OPERATIONS)])

    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.lists(names, min_size=2, max_size=4),
        st.sampled_from(list(HEADS)),
        st.lists(st.sampled_from([2, 4, 1, 3, 0, 8]), min_size=ROWS, max_size=ROWS),
        st.integers(0, 99),
    )
    def run(names, head, ends, seed):
        verdicts.append(check(names, head, ends, seed))

    run()
    assert sum(verdicts) >= examples / 6


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_is_proved_only_if_it_is_blind_to_the_tail(name):
    assert check([name], "pooled", [2, 4, 2, 3, 4], seed=3) == (name in BLIND)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(1, 40)), min_size=1, max_size=12),
    st.integers(0, 2),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([1.0, 300.0, 1e5]),
)
def test_the_pieces_cover_each_row_once_at_its_length_or_more(rows, fineness, most_rows, fixed):
    lengths = np.array(rows)
    costs = Costs(fixed, {(0,): 10.0, (1,): 20.0, (0, 1): 0.1}, 0.0, (300, 40), 0.01)
    order, pieces = Ladder(costs, lengths, fineness, len(rows)).pieces(lengths, most_rows)
    given_lengths = [rung.lengths for rung, count in pieces for _ in range(count)]
    assert sorted(order) == list(range(len(rows)))
    assert (lengths[order] <= given_lengths).all() and (np.max(given_lengths, 0) <= (300, 40)).all()
    assert all(0 < count <= rung.rows <= len(rows) for rung, count in pieces)
