"""Draws are the same on any number of replicas, and are good random numbers."""

import contextlib
import functools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import keras_xla_dist as kxd
from keras_xla_dist.core.config import Layout, StepConfig, WrittenFor
from keras_xla_dist.core.graph import random_numbers
from keras_xla_dist.core.record.record import record_until_built
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.run.program import Program
from tests import models, support, watching
from tests.support import assert_close, mirrored, regression_data, state_of, train

X, Y = regression_data()
FLOATS = tf.bfloat16, tf.float16, tf.float32, tf.float64
SAMPLERS = {
    "bits": lambda stream: random_numbers.bits(stream, tf.int64),
    "uniform": lambda stream: random_numbers.uniform(stream, tf.float32),
    "normal": lambda stream: random_numbers.normal(stream, tf.float64),
    "gamma": lambda stream: random_numbers.gamma(stream, tf.float64, tf.constant(0.5)),
}


def stream(rows, columns, seed=(1, 0)):
    rows, columns = (tf.constant(np.array(part), tf.int32) for part in (rows, columns))
    return random_numbers.Stream(
        tf.constant(seed, tf.int32), tf.constant([len(rows), len(columns)]), rows, columns
    )


def uniform(rows, columns, seed=(1, 0)):
    return SAMPLERS["uniform"](stream(rows, columns, seed)).numpy().astype("float64")


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(SAMPLERS)),
    st.tuples(*[st.integers(-(2**31), 2**31 - 1)] * 2),
    *[st.lists(st.integers(0, 11), min_size=1, max_size=5)] * 2,
)
def test_any_block_of_a_draw_is_that_slice_of_the_whole(name, seed, rows, columns):
    whole = SAMPLERS[name](stream(range(12), range(12), seed)).numpy()
    block = SAMPLERS[name](stream(rows, columns, seed))
    np.testing.assert_allclose(block, whole[np.ix_(rows, columns)], 1e-12)


def assert_follows(samples, cdf):
    """Kolmogorov's test, which a true sample fails once in 100,000 times."""
    samples = np.sort(np.asarray(samples, "float64").ravel())
    steps = np.linspace(0, 1, len(samples))
    assert np.abs(cdf(samples) - steps).max() < 2.5 / math.sqrt(len(samples))


def normal_cdf(x):
    return (1 + tf.math.erf(x / math.sqrt(2)).numpy()) / 2


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_draws_have_their_distributions(dtype):
    many = stream(range(200), range(500))
    assert_follows(random_numbers.uniform(many, dtype), lambda x: x)
    assert_follows(random_numbers.normal(many, dtype), normal_cdf)
    truncated = random_numbers.truncated_normal(many, dtype).numpy()
    low, high = normal_cdf(np.array([-2.0, 2.0]))
    assert_follows(truncated, lambda x: (normal_cdf(x) - low) / (high - low))
    assert np.abs(truncated).max() <= 2
    for alpha in np.array([0.2, 1.0, 3.5, 1e4]):
        samples = random_numbers.gamma(many, dtype, tf.constant(alpha, dtype))
        assert_follows(samples, lambda x, alpha=alpha: tf.math.igamma(alpha, x).numpy())


def assert_frequencies(samples, expected):
    found = np.bincount(np.ravel(samples), minlength=len(expected)) / np.size(samples)
    assert (np.abs(found - expected) <= 5 * np.sqrt(np.array(expected) / np.size(samples))).all()


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
def test_whole_numbers_have_their_frequencies(dtype):
    many, ends = stream(range(200), range(500)), tf.constant([-3, 4, dtype.min, dtype.max], dtype)
    assert_frequencies(random_numbers.integers(many, dtype, *ends[:2]) + 3, [1 / 7] * 7)
    wide = random_numbers.integers(many, dtype, *ends[2:])
    assert_follows(wide, lambda x: x / 2 / dtype.max + 0.5)
    chances = [0.6, 0, 0.39, 0.01]
    logits = tf.math.log([chances] * 200) + 50
    assert_frequencies(random_numbers.categorical(many, dtype, logits), chances)


@pytest.mark.parametrize("dtype", FLOATS)
def test_uniform_draws_never_reach_one(dtype):
    samples = tf.cast(random_numbers.uniform(stream(range(200), range(500)), dtype), tf.float64)
    assert 0 <= np.min(samples) < 0.001 and 0.99 < np.max(samples) < 1


def test_rows_columns_steps_and_neighbouring_seeds_are_independent():
    count = 20_000
    seeds = [(layer, step * 1_000_003 + call) for layer, step, call in np.ndindex(3, 3, 2)]
    series = [
        *(row for seed in seeds for row in uniform(range(3), range(count), seed)),
        *uniform(range(3, count + 3), [0, 1, 2, 64, 4096]).T,
        *(uniform([5], range(shift, count + shift))[0] for shift in (0, 1, 2, 64, 256, 4096)),
        # Their flat positions in rows of 2**20 differ by 2**32 or twice that.
        *uniform([7, 7 + 2**12, 7 + 2**13], range(count)),
    ]
    for values in np.array(series), np.array(series) < 0.1, np.array(series) * 2**24 % 2:
        assert np.abs(np.corrcoef(values) - np.eye(len(series))).max() < 5 / math.sqrt(count)


def test_the_corners_of_a_rectangle_are_independent():
    """A number mixes one word for its row with one for its column."""
    bits = random_numbers.bits(stream(range(400), range(400)), tf.uint32).numpy()
    corners = bits[::2, ::2] ^ bits[1::2, ::2] ^ bits[::2, 1::2] ^ bits[1::2, 1::2]
    for bit in range(32):
        assert_frequencies((corners >> bit & 1).astype(int), [0.5, 0.5])


class Draws(keras.Model):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw
        self.generator = tf.random.Generator.from_seed(5)
        self.seeds = keras.random.SeedGenerator(5)

    def call(self, x):
        return self.draw(self, x)


def predictions(draw, replicas, jit_compile="auto", x=X[:16], batch_size=7, seed=1):
    keras.utils.set_random_seed(seed)
    with mirrored(replicas).scope() if replicas else contextlib.nullcontext():
        model = kxd.accelerate(Draws(draw), jit_compile)
    return model.predict(x, batch_size, verbose=0)


def common_draws(self, x):
    rows, shape, seeds = tf.shape(x)[0], ops.shape(x), self.seeds
    return {
        "dropout": keras.random.dropout(x, 0.5, seed=seeds),
        "no generator": keras.random.normal(shape),
        "stateful": tf.random.uniform(shape),
        "tf.random.Generator": self.generator.normal(shape),
        "one for each row": keras.random.randint((rows,), -5, 1000, seed=seeds),
        "rows in the middle": tf.transpose(tf.random.uniform((2, 3, rows, 2)), (2, 0, 1, 3)),
        "rows flattened": tf.reshape(tf.random.uniform((rows * 3, 2)), (rows, 6)),
        "no rows": x * keras.random.uniform((4,), seed=seeds) + tf.random.uniform(()),
        "categorical": keras.random.categorical(x, 3, seed=seeds),
    }


def rare_draws(self, x):
    rows, shape, seeds = tf.shape(x)[0], ops.shape(x), self.seeds
    add_noise = lambda i, total: (i + 1, total + tf.random.normal(shape))  # noqa: E731
    chosen = tf.where(x[:, 0] > 0)
    return {
        **{d.name: tf.cast(tf.random.uniform(shape, dtype=d), tf.float64) for d in FLOATS},
        "truncated": keras.random.truncated_normal(shape, seed=seeds),
        "64 bits": self.generator.uniform(shape, 0, 2**40, tf.int64) % 1000,
        "full range": self.generator.uniform_full_int(shape, tf.int32) % 1000,
        "philox": tf.random.stateless_uniform(shape, seeds.next(), alg="philox"),
        "stateful categorical": tf.random.categorical(x, 2),
        "shuffle": keras.random.shuffle(x, seed=seeds),
        "stateful shuffle": tf.random.shuffle(x),
        "gamma": keras.random.gamma(shape, 0.7, seed=seeds),
        "stateful gamma": tf.random.gamma([rows], [0.5, 2.0]),
        "beta": keras.random.beta((rows,), 0.4, 0.4, seed=seeds),
        "binomial": keras.random.binomial(shape, 9.0, 0.4, seed=seeds),
        "poisson": tf.random.poisson([rows], [3.0, 20.0]),
        "two batches": tf.split(keras.random.dropout(tf.concat([x, x], 0), 0.5), 2),
        "in a loop": tf.while_loop(lambda i, _: i < 2, add_noise, (0, x))[1],
        "in a branch": tf.cond(x[0, 0] > 0, lambda: x, lambda: tf.random.uniform(shape)),
        "chosen rows": tf.scatter_nd(
            chosen, tf.random.uniform(tf.shape(chosen)[:1]), tf.shape(x, tf.int64)[:1]
        ),
    }


@functools.cache
def on_one_device(draw):
    return predictions(draw, 0, False)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.filterwarnings("ignore::keras_xla_dist.FallbackWarning")
@pytest.mark.parametrize(
    ("draw", "replicas", "jit_compile"),
    [
        pytest.param(common_draws, 2, True, marks=pytest.mark.versions),
        slow(common_draws, 0, True),
        slow(common_draws, 5, False),
        slow(rare_draws, 3, "auto"),
    ],
)
def test_draws_are_those_of_one_device_with_xla_or_without(draw, replicas, jit_compile):
    actual = predictions(draw, replicas, jit_compile)
    for name, expected in on_one_device(draw).items():
        np.testing.assert_allclose(actual[name], expected, 1e-5, 1e-5, err_msg=name)


def test_the_seed_decides_the_draws():
    def draw(self, x):
        return tf.random.uniform(tf.shape(x))

    first, again, other = (predictions(draw, 0, False, seed=seed) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()


def test_draws_differ_by_row_by_step_and_by_operation():
    drawn = on_one_device(common_draws)
    numbers = [drawn[name].ravel() for name in ("stateful", "rows flattened", "rows in the middle")]
    numbers += [drawn[name].ravel() for name in ("no generator", "tf.random.Generator")]
    assert len(np.unique(np.concatenate(numbers))) == sum(map(len, numbers))


@pytest.mark.slow
def test_a_step_that_is_shown_the_batch_size_draws_the_same():
    def shown(self, x):
        return tf.random.normal(x.shape), tf.transpose(tf.random.uniform((3, x.shape[0])))

    def hidden(self, x):
        return tf.random.normal(tf.shape(x)), tf.transpose(tf.random.uniform((3, tf.shape(x)[0])))

    dataset = tf.data.Dataset.from_tensor_slices(X[:14]).batch(7)
    assert_close(predictions(shown, 3, x=X[:14]), predictions(hidden, 0, False, dataset, None))


def test_a_fixed_seed_gives_the_numbers_of_stock_keras():
    def draw(self, x):
        return keras.random.uniform(ops.shape(x), seed=3), x * keras.random.uniform((4,), seed=4)

    stock = tf.function(draw, jit_compile=True)(None, X[:7])
    assert_close(predictions(draw, 2, x=X[:7]), stock)


def test_a_step_written_for_replicas_draws_differently_on_each():
    strategy = mirrored()
    step = kxd.function(lambda: tf.stack([tf.random.uniform(()), keras.random.normal(())]))
    drawn = [strategy.experimental_local_results(strategy.run(step)) for _ in range(2)]
    assert len(np.unique(drawn)) == 8


@pytest.mark.slow
def test_a_step_that_scales_its_loss_draws_for_each_row_under_its_tape_and_outside():
    def draws(x):
        rows, shape = tf.shape(x)[0], tf.shape(x)
        fixed = keras.random.uniform(shape, seed=3)
        return [tf.random.uniform(shape), fixed, tf.random.gamma([rows], [1.0, 2.0, 3.0, 4.0])]

    class Scaled(keras.Model):
        def predict_step(self, x):
            with tf.GradientTape():
                inside = draws(x)
            return inside, draws(x)

    with mirrored().scope():
        model = kxd.accelerate(Scaled(), distribute_options=kxd.Options(loss_is_scaled=True))
    for drawn in tf.nest.flatten(model.predict(X[:7], verbose=0)):
        assert drawn.shape == (7, 4) and len(np.unique(drawn)) == drawn.size


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_replicas_whose_lengths_differ_repeat_no_number():
    def draw(self, x):
        rows, length = tf.shape(x)[0], tf.shape(x)[1]
        flat = tf.reshape(tf.random.uniform([rows * length]), (rows, length))
        return tf.stack([tf.random.uniform(tf.shape(x)), flat], -1)

    strategy, shards = mirrored(), [np.ones((2, length), "float32") for length in (9, 5)]
    spec = tf.TensorSpec((None, None))
    dataset = strategy.distribute_datasets_from_function(
        lambda _: tf.data.Dataset.from_generator(lambda: shards, output_signature=spec)
    )
    drawn = predictions(draw, 2, x=dataset, batch_size=None).flat_values
    assert len(np.unique(drawn)) == 2 * 2 * (9 + 5)


def test_filler_draws_what_the_row_that_it_copies_draws():
    seed = tf.Variable([1, 2], dtype="int64")
    config = StepConfig(
        Replicas.of(mirrored(3)),
        kxd.Options(),
        WrittenFor.ONE_DEVICE,
        None,
        False,
        may_pad_rows=True,
        returns_rows=True,
    )

    def step(_, x):
        rows = tf.shape(x)[0]
        turned = tf.random.stateless_uniform((2, rows, 3), seed)
        return tf.random.stateless_uniform((rows, 3), seed), tf.transpose(turned, (1, 0, 2))

    spec = tf.TensorSpec([None])
    program = Program(record_until_built(step, spec, config), spec, config, False)
    assert program.trace.pads_rows
    blocks = (0, 0, 2), (1, 2, 3), (2, 0, 0)  # A replica, its first row and its real rows.
    layouts = [Layout(*map(tf.constant, (*block, 5, 2, 4))) for block in blocks]
    outputs = program.run(layouts, [[tf.zeros(4)]] * 3).outputs
    for first, second, idle in zip(*outputs, strict=True):
        real = np.concatenate([first[:2], second[:3]])
        assert len(np.unique(real)) == real.size
        copied = [0, 1, 1, 1, 2, 3, 4, 4, 0, 0, 0, 0]
        np.testing.assert_array_equal(np.concatenate([first, second, idle]), real[copied])


def fitted(strategy, **settings):
    """Each epoch ends with a batch of two rows, which leaves some replicas idle."""
    model, _ = support.pair(models.noisy, strategy=strategy, **settings)
    history = train(model, batch_size=11)
    support.assert_replicas_identical(model)
    return history, state_of(model)


@functools.cache
def fitted_alone():
    return fitted(tf.distribute.get_strategy(), jit_compile=False)


@pytest.mark.slow
@pytest.mark.xdist_group("fitted alone")
@pytest.mark.parametrize("replicas", [1, 2, 3, 5])
def test_a_noisy_model_gets_the_same_weights_on_any_number_of_replicas(replicas):
    assert_close(fitted(mirrored(replicas)), fitted_alone())


@pytest.mark.slow
@pytest.mark.xdist_group("fitted alone")
def test_a_noisy_model_resumes_on_another_number_of_replicas(tmp_path):
    def resumable(replicas):
        model, _ = support.pair(models.noisy, strategy=mirrored(replicas), jit_compile=False)
        return model, keras.callbacks.BackupAndRestore(tmp_path, save_freq=1)

    model, backup = resumable(2)
    with pytest.raises(watching.Stopped):
        train(model, batch_size=11, callbacks=[backup, watching.stop_before(model, 4)])
    model, backup = resumable(3)
    train(model, batch_size=11, callbacks=[backup])
    assert_close(state_of(model), fitted_alone()[1])


def test_draws_add_no_exchange():
    def exchanges(rate):
        def build():
            middle = layers.Dense(8), layers.Dropout(rate), layers.GaussianNoise(rate)
            return support.sequential(*middle)

        model, _ = support.pair(build, jit_compile=False)
        report = kxd.explain(model, X, Y, batch_size=11)
        return [part for part in report.parts if part.kind == "exchange"]

    assert exchanges(0.5) == exchanges(0.0) != []
