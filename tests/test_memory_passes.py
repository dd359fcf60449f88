"""Tiling, recomputing and micro-batches: each gives what the step as written gives."""

import ctypes
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

import keras_xla_dist as kxd
from keras_xla_dist.core.memory.choices import Choice
from tests import dry_run, lean, support
from tests.support import assert_close, mirrored, train
from tests.test_cut_properties import seeded

WIDTH, WORDS, LENGTH = 4, 40, 5


def attention(x, kernel):
    return tf.nn.softmax(tf.einsum("rqd,rkd->rqk", x @ kernel, x)) @ x


def two_views(x, kernel):
    first, second = tf.split(tf.tanh(tf.concat([x, 1 - x], 0) @ kernel), 2)
    return first * second


BLOCKS = {
    "dense": lambda x, kernel: x + tf.nn.gelu(x @ kernel),
    "norm": lambda x, kernel: x @ kernel * tf.math.rsqrt(tf.reduce_mean(x**2, -1, True) + 1),
    "attention": attention,
    "time-major": lambda x, kernel: tf.transpose(
        tf.cumsum(tf.transpose(x, [1, 0, 2]) @ kernel), [1, 0, 2]
    ),
    "shift": lambda x, kernel: x + tf.pad(x[:, 1:], [[0, 0], [1, 0], [0, 0]]) @ kernel,
    "maximum": lambda x, kernel: x - tf.reduce_max(tf.sin(x @ kernel), 1, keepdims=True),
    "top 2": lambda x, kernel: (
        tf.where((y := tf.sin(x @ kernel)) >= tf.math.top_k(y, 2)[0][..., 1:], y, 0) + x
    ),
    "adapter": lambda x, kernel: tf.tanh(x @ (tf.eye(WIDTH) + kernel[:, :1] @ kernel[:1])),
    "two views": two_views,
    "rows meet": lambda x, kernel: tf.tanh((x - tf.reduce_mean(x, 0)) @ kernel),
    "recompute_grad": lambda x, kernel: tf.recompute_grad(lambda x, k: tf.sin(x @ k))(x, kernel),
}


def log_likelihoods(logits, labels):
    return tf.gather(tf.nn.log_softmax(logits), labels, batch_dims=2)


def cross_entropy(head, x, labels):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, head(x)))


def by_hand(head, x, labels):
    logits = 3 * tf.tanh(head(x) / 3)
    weights = tf.cast(labels > 5, tf.float32)[..., None]
    smooth = tf.one_hot(labels, WORDS) * 0.9 + 0.1 / WORDS
    scores = (logits - tf.reduce_logsumexp(logits, -1, keepdims=True)) * smooth * weights
    return -tf.reduce_sum(scores) / (tf.reduce_sum(weights) + 1)


def preference(head, x, labels):
    scores = log_likelihoods(head(tf.concat([x, -x], 0))[:, :-1], tf.tile(labels[:, 1:], [2, 1]))
    chosen, rejected = tf.split(tf.reduce_sum(scores, 1), 2)
    return -tf.reduce_mean(tf.math.log_sigmoid(0.1 * (chosen - rejected)))


HEADS = {
    "cross-entropy": cross_entropy,
    "by hand": by_hand,
    "distillation": lambda head, x, _: tf.reduce_mean(
        (head(x) - tf.stop_gradient(head(x**2))) ** 2
    ),
    "preference": preference,
    "a root of the mean": lambda head, x, y: tf.sqrt(-tf.reduce_mean(log_likelihoods(head(x), y))),
    "the largest logit": lambda head, x, y: cross_entropy(head, x, y) + tf.reduce_max(head(x)) / 9,
}


class Program(keras.Model):
    def __init__(self, blocks, head, width=WIDTH, words=WORDS):
        super().__init__()
        self.blocks, self.head = tuple(blocks), head
        self.table = self.add_weight(shape=(words, width), initializer="he_normal")
        self.kernels = [self.add_weight(shape=(width, width)) for _ in blocks]
        self.built = True

    def call(self, ids):
        x = tf.gather(self.table, ids) + tf.range(ids.shape[1], dtype=tf.float32)[:, None] / 9
        for name, kernel in zip(self.blocks, self.kernels, strict=True):
            x = BLOCKS[name](x, tf.convert_to_tensor(kernel))
        return x

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return HEADS[self.head](lambda x: tf.matmul(x, self.table, transpose_b=True), y_pred, y)


def data_of(rows, length=LENGTH, words=WORDS):
    return tuple(np.random.default_rng(rows).integers(0, words, (2, rows, length), "int32"))


def trains_as_written(choice, blocks, head, rows=7, replicas=2, **settings):
    """Ends with a batch of fewer rows, which is padded. Returns what the plan does."""
    data, arguments = data_of(2 * rows - 2), {"batch_size": rows, "epochs": 1}
    with lean.planned(choice) as plans:
        model, oracle = support.pair(
            lambda: Program(blocks, head), loss=None, strategy=mirrored(replicas), **settings
        )
        history = train(model, data, **arguments)
    oracle.run_eagerly = True
    with support.dense_gradients():
        assert_close(history, train(oracle, data, **arguments))
    assert_close(model.get_weights(), oracle.get_weights())
    return plans[0]


blocks = st.lists(st.sampled_from(sorted(BLOCKS)), min_size=2, max_size=4)
apart = st.lists(
    st.sampled_from(sorted(BLOCKS.keys() - {"rows meet", "maximum", "top 2"})),
    min_size=1,
    max_size=3,
)
heads, replicas = (
    st.sampled_from(sorted(HEADS.keys() - {"the largest logit"})),
    st.sampled_from([1, 2, 3]),
)
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "head", [pytest.param(h, marks=[] if h == "by hand" else slow) for h in HEADS]
)
@pytest.mark.versions
def test_the_logits_of_each_loss_are_tiled(head):
    assert trains_as_written(lean.TILED, ["dense"], head).tiles or head == "the largest logit"


@slow
@pytest.mark.parametrize("head", ["cross-entropy", "the largest logit"])
def test_a_maximum_still_finds_its_place_whatever_is_computed_again(head):
    plan = trains_as_written(lean.MICRO_BATCHES, ["dense", "maximum", "top 2", "dense"], head)
    assert plan.recomputed and plan.micro_batches == (2 if head == "cross-entropy" else 1)


@pytest.mark.optimised
@seeded(3)
@given(blocks, heads, st.integers(3, 11), replicas)
def test_tiles_of_any_step_give_its_result(blocks, head, rows, replicas):
    assert trains_as_written(lean.TILED, blocks, head, rows, replicas).tiles


@pytest.mark.optimised
@seeded(3)
@given(blocks, heads, st.integers(3, 11), replicas)
def test_recomputing_any_step_gives_its_result(blocks, head, rows, replicas):
    assert trains_as_written(Choice(share=1), blocks, head, rows, replicas).recomputed


@pytest.mark.optimised
@seeded(3)
@given(apart, heads, st.integers(7, 11), replicas, st.integers(1, 2))
def test_micro_batches_of_any_step_give_its_result(blocks, head, rows, replicas, most):
    assert trains_as_written(Choice(most), blocks, head, rows, replicas).micro_batches > 1


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"jit_compile": False},
        {"distribute_options": kxd.Options(collective="ring", overlap=True, bucket_bytes=0)},
    ],
    ids=["no XLA", "gradients in stages"],
)
def test_the_passes_combine(settings):
    plan = trains_as_written(lean.MICRO_BATCHES, ["attention", "adapter"], "by hand", **settings)
    assert plan.tiles and plan.recomputed and plan.micro_batches == 2


@slow
@pytest.mark.gpu_path
def test_a_lean_step_is_fit_for_gpus():
    with dry_run.gpus("nccl"), dry_run.steady_steps() as steps:
        plan = trains_as_written(lean.MICRO_BATCHES, ["attention", "dense"], "cross-entropy", 9, 3)
    assert plan.tiles and plan.recomputed and plan.micro_batches == 2
    dry_run.assert_fit_for_gpus("a lean step", steps)


def noisy(calls, wrap=lambda block: block):
    def count(x):
        calls.append(len(x))
        return x

    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.parts = [layers.Dense(16, "tanh"), layers.Dropout(0.5)]
            self.parts += [layers.BatchNormalization(momentum=0.5), layers.Dense(4)]

        def build(self, shape):
            for part in self.parts:
                part.build(shape)
                shape = part.compute_output_shape(shape)

        def call(self, x):
            def block(x, training):
                for part in self.parts:
                    x = part(x, training=training)
                return x

            return wrap(block)(x, training=True)

        def compute_output_shape(self, shape):
            return shape

    python = layers.Lambda(
        lambda x: x + tf.ensure_shape(tf.numpy_function(count, [x], x.dtype), x.shape) * 0, (4,)
    )
    return lambda: support.sequential(layers.Dense(4), python, Block(), Block())


@slow
@pytest.mark.filterwarnings("ignore::keras_xla_dist.FallbackWarning")
@pytest.mark.parametrize("way", ["planned", "keras.remat"])
def test_no_draw_update_exchange_or_python_call_happens_twice(way):
    def outcome(choice, *wrap):
        calls = []
        with lean.planned(choice) as plans:
            model, _ = support.pair(noisy(calls, *wrap))
            history = train(model, epochs=1)
        report = kxd.explain(model, *support.regression_data(), batch_size=8, analyze_memory=False)
        exchanges = [part.bytes for part in report.parts if part.kind == "exchange"]
        return plans[0], [history, model.get_weights(), calls, exchanges, report.bytes_per_step]

    plan, actual = outcome(lean.RECOMPUTED) if way == "planned" else outcome(Choice(), keras.remat)
    assert plan.recomputed
    assert_close(actual, outcome(Choice())[1])


def megabytes_of_a_step(run):
    """By the operating system's count, of the pages that it touches."""

    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    run(), run()
    ctypes.CDLL(None).malloc_trim(0)  # Or a step would reuse, unseen, what the last one freed.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    run()
    return resident("VmHWM") - before


@slow
@pytest.mark.optimised
def test_by_default_the_logits_are_never_whole_in_fit_or_evaluate():
    words, data = 2**15, data_of(2, 1000, 2**15)  # 131 MB for the one row of each replica.
    model, _ = support.pair(lambda: Program(["dense"], "cross-entropy", words=words), loss=None)
    assert megabytes_of_a_step(lambda: model.train_on_batch(*data)) < 65
    assert megabytes_of_a_step(lambda: model.test_on_batch(*data)) < 65


@slow
@pytest.mark.optimised
def test_the_steps_own_recomputing_saves_memory():
    def step_with(wrap):
        kernel = tf.Variable(tf.eye(8))

        @kxd.function
        def step(x):
            with tf.GradientTape() as tape:
                for _ in range(10):
                    x = wrap(lambda x: tf.sin(tf.sin(tf.sin(x @ kernel) @ kernel) @ kernel))(x)
            return tape.gradient(x, kernel)

        rows = tf.ones([2**17, 8])
        return megabytes_of_a_step(lambda: step(rows))

    assert step_with(tf.recompute_grad) < step_with(lambda block: block) / 2
