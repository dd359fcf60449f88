"""Positions that a step picks by their values: the results, what is compiled, and the memory."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

import keras_xla_dist as kxd
from tests import support
from tests.cluster import run_job
from tests.support import assert_close, mirrored, state_of, train
from tests.test_cut_properties import seeded

slow = pytest.mark.slow
ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
LIMIT = 4 * 10**6


def flat(x):
    return tf.reshape(x, [-1, *x.shape[2:]])


# Each takes a tensor of rows and positions, and a mask of those two axes.
PICKERS = {
    "boolean_mask": tf.boolean_mask,
    "indexing": lambda x, mask: x[mask],
    "gather_nd": lambda x, mask: tf.gather_nd(x, tf.where(mask)),
    "gather": lambda x, mask: tf.gather(flat(x), tf.where(flat(mask))[:, 0]),
    "keras": lambda x, mask: ops.take(flat(x), ops.nonzero(flat(mask))[0], axis=0),
    "whole rows": lambda x, mask: flat(tf.boolean_mask(x, tf.reduce_all(mask, 1))),
}
# The first of each kind can be masked. The others depend on the picks' order or number.
CHANGES = {
    "logarithm": lambda x: tf.math.log(x * x + 1),
    "softmax": tf.nn.softmax,
    "centred": lambda x: x - tf.reduce_mean(x, 0),
    "by its largest": lambda x: x / (1 + tf.reduce_max(tf.abs(x), 1, keepdims=True)),
    "over the count": lambda x: x / tf.cast(tf.shape(x)[0], x.dtype),
    "turned": lambda x: tf.transpose(tf.sin(tf.transpose(x))),
    "columns": lambda x: tf.concat([x[:, 1:], tf.ones_like(x[:, :1])], 1),
    "doubled": lambda x: tf.reduce_sum(tf.stack([x, x**2], 1), 1),
}
CHANGES_IN_ORDER = {
    "running sum": tf.cumsum,
    "reversed": lambda x: x[::-1],
    "by place": lambda x: x * tf.cast(tf.range(tf.shape(x)[0]), x.dtype)[:, None] / 9,
    "shifted": lambda x: tf.concat([x[1:], x[:1]], 0),
    "over the picks": lambda x: tf.nn.softmax(x, 0),
    "refolded": lambda x: tf.reshape(tf.transpose(x), [-1, 3]),
}
LOSSES = {
    "keras": lambda x, y: ENTROPY(y, x),
    "mean": lambda x, y: tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, x)),
    "gathered": lambda x, y: -tf.reduce_sum(tf.gather(tf.nn.log_softmax(x), y, batch_dims=1)) / 9,
    "shifted labels": lambda x, y: tf.reduce_sum(tf.gather([1.0, 2.0, 3.0], 2 - y) * x[:, 0]) / 9,
}


class Tagger(keras.Model):
    def __init__(self, loss, words=3):
        super().__init__()
        self.loss_of = loss
        self.body, self.head = keras.layers.Dense(4, "tanh"), keras.layers.Dense(words)
        self.body.build((None, 2))
        self.head.build((None, 4))
        self.built = True

    def call(self, x):
        return self.body(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return self.loss_of(self.head, y_pred, y)


def tagged(rows, length, words=3):
    """A label of -100 marks the positions to leave out. Every other row has none of those."""
    generator = np.random.default_rng(rows)
    y = generator.integers(0, words, (rows, length), "int32")
    y[1::2][generator.random((rows // 2, length)) < 0.6] = -100
    return generator.normal(size=(rows, length, 2)).astype("float32"), y


def trains_alike(loss, data, replicas, rows, words=3, **options):
    """Ends with a short batch. Returns the report on a full one."""
    model, oracle = support.pair(
        lambda: Tagger(loss, words),
        loss=None,
        strategy=mirrored(replicas),
        distribute_options=kxd.Options(**options),
    )
    oracle.run_eagerly = True
    with warnings.catch_warnings(action="ignore", category=kxd.FallbackWarning):
        history = train(model, data, batch_size=rows, epochs=1)
    assert_close(history, train(oracle, data, batch_size=rows, epochs=1))
    assert_close(state_of(model), state_of(oracle))
    return kxd.explain(model, *data, batch_size=rows, analyze_memory=bool(options))


def still_picks(report):
    return any("Where" in part.operations for part in report.parts)


def check_picks(picker, changes, loss, replicas):
    def loss_of(head, states, y):
        # What is not picked is NaN, and must reach neither the loss nor a gradient.
        logits = head(states) + tf.where(y >= 0, 0.0, np.nan)[..., None]
        logits, labels = (PICKERS[picker](part, y >= 0) for part in (logits, y))
        for name in changes:
            logits = (CHANGES | CHANGES_IN_ORDER)[name](logits)
        return LOSSES[loss](logits, labels)

    report = trains_alike(loss_of, tagged(11, 5), replicas, 8)
    assert still_picks(report) == any(name in CHANGES_IN_ORDER for name in changes)
    assert still_picks(report) or not report.fallbacks


@pytest.mark.versions
def test_a_loss_over_a_boolean_mask_is_compiled():
    check_picks("boolean_mask", [], "keras", 2)


@slow
@pytest.mark.parametrize("picker", list(PICKERS)[1:])
def test_each_way_to_pick_is_compiled(picker):
    check_picks(picker, [], "mean", 3)


@slow
@pytest.mark.parametrize("change", CHANGES_IN_ORDER)
def test_picks_whose_order_matters_stay_as_they_are(change):
    check_picks("boolean_mask", [change], "mean", 2)


@slow
@pytest.mark.optimised
@seeded(20)
@given(
    st.sampled_from(list(PICKERS)),
    st.lists(st.sampled_from(list(CHANGES)), min_size=1, max_size=3),
    st.sampled_from(list(LOSSES)),
    st.sampled_from([1, 2, 3]),
)
def test_masks_give_what_any_picks_give(picker, changes, loss, replicas):
    check_picks(picker, changes, loss, replicas)


@slow
def test_a_batch_without_picks_changes_no_weight_and_a_bad_picked_label_raises():
    model, _ = support.pair(lambda: Tagger(after_the_head), loss=None)
    (x, y), before = tagged(8, 5), model.get_weights()
    assert model.train_on_batch(x, np.full_like(y, -100)) == 0
    with pytest.raises(tf.errors.InvalidArgumentError, match="label 7"):
        model.train_on_batch(x, np.where(y == 2, 7, y))
    assert_close(model.get_weights(), before, 0)


def after_the_head(head, states, y):
    return ENTROPY(tf.boolean_mask(y, y >= 0), tf.boolean_mask(head(states), y >= 0))


def before_the_head(head, states, y):
    at = tf.where(y >= 0)
    return ENTROPY(tf.gather_nd(y, at), head(tf.gather_nd(states, at)))


@slow
@pytest.mark.parametrize("replicas", [2, 3])
@pytest.mark.parametrize("loss", [after_the_head, before_the_head])
def test_a_loss_over_picks_fits_a_limit_in_tiles(loss, replicas):
    """Whole logits would take 8 MB on each replica."""
    data = tagged(4 * replicas - 1, 256, 4000)
    report = trains_alike(loss, data, replicas, 2 * replicas, 4000, memory_limit=LIMIT)
    assert report.memory.total <= LIMIT and report.memory.plan.tiles and not report.fallbacks


@slow
def test_picks_spare_the_head_its_work_while_there_is_room():
    report = trains_alike(before_the_head, tagged(4, 256, 4000), 2, 4, 4000, memory_limit=2**30)
    assert still_picks(report) and report.memory.total > 2 * 256 * 4000 * 4


def up_to_a_count(states, y):
    return flat(states)[: tf.reduce_sum(tf.cast(y >= 0, tf.int32))]


BOUNDED = {
    "where": lambda states, y: tf.gather_nd(states, tf.where(y >= 0)),
    "unique": lambda states, y: tf.gather(flat(states), tf.unique(flat(y)).y % 9),
    "partition": lambda states, y: tf.dynamic_partition(states, tf.cast(y < 0, tf.int32), 2)[0],
    "a counted slice": up_to_a_count,
    "a counted range": lambda states, y: tf.gather(
        flat(states), tf.range(tf.reduce_sum(tf.cast(y >= 0, tf.int32)))
    ),
}


def memory_of_logits(select, limit=None, replicas=1):
    model, _ = support.pair(
        lambda: Tagger(lambda head, *rest: tf.reduce_sum(head(select(*rest)) ** 2), 4000),
        loss=None,
        strategy=mirrored(replicas),
        distribute_options=kxd.Options(memory_limit=limit),
    )
    return model, kxd.explain(model, *tagged(2 * replicas, 256), analyze_memory=False).memory


@pytest.mark.parametrize("name", [pytest.param(n, marks=[slow] * (n != "where")) for n in BOUNDED])
def test_a_size_that_depends_on_the_data_counts_as_the_most_that_it_can_be(name):
    for replicas in 1, 3:
        logits, (_, memory) = 2 * 256 * 4000 * 4, memory_of_logits(BOUNDED[name], None, replicas)
        assert logits < memory.total < 6 * logits and not memory.unbounded


@slow
@pytest.mark.filterwarnings("ignore::keras_xla_dist.FallbackWarning")
def test_a_size_without_a_bound_is_reported():
    def as_many_as_a_label(states, y):
        return tf.gather(flat(states), tf.range(tf.reduce_max(y)))

    model, memory = memory_of_logits(as_many_as_a_label, 2**30)
    assert memory.unbounded[0].startswith(f"Range at {__file__}")
    assert not any("At most" in line for line in memory.lines())
    with pytest.warns(kxd.MemoryPlanWarning, match="Range at .* has no known bound"):
        model.train_on_batch(*tagged(2, 256))


@slow
def test_workers_fit_their_limits_alike(tmp_path):
    assert run_job(tmp_path, "limits") == ["done"] * 2
