"""Models with their own losses and steps, written for one device as the Keras guides do."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import keras_xla_dist as kxd
from tests.support import mlp, sequential


class Wrapped(keras.Model):
    def __init__(self, body=None, **kwargs):
        super().__init__(**kwargs)
        self.body = body or mlp()

    def call(self, x, training=None):
        return self.body(x, training=training)


class Lazy(keras.Model):
    """Has no weights until its first batch."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden = layers.Dense(5, "tanh", kernel_initializer=keras.initializers.HeNormal(1))
        self.head = layers.Dense(2, kernel_initializer=keras.initializers.HeNormal(2))

    def call(self, x):
        return self.head(self.hidden(x))


@keras.saving.register_keras_serializable("tests")
class Mixed(kxd.DistributedXLAModel, Lazy):
    pass


def with_loss(function):
    """Returns a model whose `compute_loss` is `function(y, y_pred)`."""

    class OwnLoss(Wrapped):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return function(y, y_pred)

    return OwnLoss()


class AddsLoss(layers.Layer):
    def __init__(self, penalty):
        super().__init__()
        self.penalty = penalty

    def call(self, x):
        self.add_loss(0.1 * self.penalty(x))
        return x


def with_step(loss_of, edit=lambda gradients: gradients, body=mlp):
    """Returns a model that minimises `loss_of(y, y_pred)`, and passes gradients through `edit`."""

    class OwnStep(Wrapped):
        def __init__(self):
            super().__init__(body())
            self.tracker = keras.metrics.Mean(name="loss")
            self.build(self.body.input_shape)

        @property
        def metrics(self):
            return [self.tracker]

        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                loss = loss_of(y, self(x, training=True))
            gradients = edit(tape.gradient(loss, self.trainable_weights))
            self.optimizer.apply(gradients, self.trainable_weights)
            self.tracker.update_state(loss)
            return {"loss": self.tracker.result()}

    return OwnStep()


def squared_errors(y, y_pred):
    return tf.reduce_sum(tf.square(y - y_pred), axis=1)


def mean_error(y, y_pred):
    return tf.reduce_mean(squared_errors(y, y_pred))


def replica():
    return tf.distribute.get_replica_context()


def contrastive(y, y_pred):
    """Every replica scores all pairs of the global batch."""
    logits = replica().all_gather(y_pred, 0) @ tf.transpose(replica().all_gather(y, 0))
    labels = tf.range(tf.shape(logits)[0])
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def local_contrastive(y, y_pred):
    """Every replica scores its own rows against those of all."""
    logits = y_pred @ tf.transpose(replica().all_gather(y_pred, 0))
    return tf.reduce_mean(tf.reduce_logsumexp(logits, 1) - tf.reduce_sum(y * y_pred, 1))


def over_reduced_count(y, y_pred):
    count = replica().all_reduce("SUM", tf.reduce_sum(tf.cast(y > 0, tf.float32)))
    return tf.reduce_sum(squared_errors(y, y_pred)) / tf.maximum(count, 1.0)


def reads_the_id(y, y_pred):
    weight = 1 + tf.cast(replica().replica_id_in_sync_group, tf.float32)
    scores = tf.nn.softmax(y_pred @ tf.transpose(tf.roll(y_pred, 1, 0)))
    kinds = tf.size(tf.unique(tf.cast(y[:, 0], tf.int32))[0])
    return weight * mean_error(y[:2], (scores @ y_pred)[:2]) / tf.cast(kinds, tf.float32)


def two_views(x):
    both, rows = ops.concatenate([x, ops.tanh(x)]), x.shape[0]
    return ops.mean(ops.square(both[:rows] - both[rows:]))


def over_replica_count(y, y_pred):
    return mean_error(y, y_pred) / tf.distribute.get_strategy().num_replicas_in_sync


class TracksComputeLoss(Wrapped):
    def __init__(self):
        super().__init__()
        self.tracker = keras.metrics.Mean(name="tracked")

    @tf.function
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=y_pred)
        gradients = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        self.tracker.update_state(loss)
        return {"tracked": self.tracker.result(), "raw": loss, "rows": tf.shape(x)[0]}


class ManualUpdate(Wrapped):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = mean_error(y, self(x))
        weights = self.trainable_weights
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.1 * gradient)
        return {"loss": loss}


class GAN(keras.Model):
    """Its noise comes with the data, so that runs can be compared."""

    def __init__(self, critic_steps=1, penalty=0.0):
        super().__init__()
        self.generator = sequential(layers.Dense(5, "tanh"), shape=(2,), outputs=4)
        self.critic = sequential(layers.Dense(5, "tanh"), outputs=1)
        self.critic_steps, self.penalty = critic_steps, penalty
        self.d_loss = keras.metrics.Mean(name="d_loss")
        self.g_loss = keras.metrics.Mean(name="g_loss")
        self.built = True

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer
        d_optimizer.build(self.critic.trainable_weights)
        self.loss_fn = keras.losses.BinaryCrossentropy(from_logits=True)

    @property
    def metrics(self):
        return [self.d_loss, self.g_loss]

    def train_critic(self, real, noise):
        rows, fake = ops.shape(real)[0], self.generator(noise)
        labels = ops.concatenate([ops.ones((rows, 1)), ops.zeros((rows, 1))])
        with tf.GradientTape() as tape:
            loss = self.loss_fn(labels, self.critic(ops.concatenate([fake, real])))
            if self.penalty:
                between = (real + fake) / 2
                with tf.GradientTape() as inner:
                    inner.watch(between)
                    score = self.critic(between)
                slopes = tf.norm(inner.gradient(score, between), axis=1)
                loss += self.penalty * tf.reduce_mean((slopes - 1) ** 2)
        weights = self.critic.trainable_weights
        self.d_optimizer.apply(tape.gradient(loss, weights), weights)
        self.d_loss.update_state(loss)

    def train_step(self, data):
        real, noise = data
        if self.critic_steps == 1:
            self.train_critic(real, noise)
        else:
            tf.while_loop(
                lambda index: index < self.critic_steps,
                lambda index: (self.train_critic(real, noise), [index + 1])[1],
                [0],
            )
        with tf.GradientTape() as tape:
            scores = self.critic(self.generator(noise))
            loss = self.loss_fn(ops.zeros_like(scores), scores)
        weights = self.generator.trainable_weights
        self.g_optimizer.apply(tape.gradient(loss, weights), weights)
        self.g_loss.update_state(loss)
        return {metric.name: metric.result() for metric in self.metrics}


class VAE(keras.Model):
    """Has a step and no `call`."""

    def __init__(self):
        super().__init__()
        self.encoder = sequential(outputs=4)
        self.decoder = sequential(shape=(2,), outputs=4)
        self.trackers = [keras.metrics.Mean(name=name) for name in ("total", "kl")]

    @property
    def metrics(self):
        return list(self.trackers)

    def train_step(self, data):
        x, noise = data
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
            decoded = self.decoder(mean + ops.exp(0.5 * log_variance) * noise)
            kl = -0.5 * (1 + log_variance - ops.square(mean) - ops.exp(log_variance))
            kl = ops.mean(ops.sum(kl, axis=1))
            total = mean_error(x, decoded) + kl
        self.optimizer.apply(tape.gradient(total, self.trainable_weights), self.trainable_weights)
        for tracker, value in zip(self.trackers, (total, kl), strict=True):
            tracker.update_state(value)
        return {tracker.name: tracker.result() for tracker in self.trackers}


class Distiller(Wrapped):
    def __init__(self):
        super().__init__()
        self.teacher = mlp()
        self.teacher.trainable = False

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        soft = keras.losses.KLDivergence()(ops.softmax(self.teacher(x)), ops.softmax(y_pred))
        return 0.3 * keras.losses.MeanSquaredError()(y, y_pred) + 0.7 * soft


class Tied(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(12, 3)
        self.embedding.build()
        self.built = True

    def call(self, ids):
        hidden = ops.mean(self.embedding(ids) + self.embedding(ids[:, ::-1]) ** 2, axis=1)
        return (hidden @ ops.transpose(self.embedding.embeddings))[:, :2]


class Unused(Wrapped):
    def __init__(self):
        super().__init__()
        self.spare = self.add_weight(shape=(3,))


class CountsRows(layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight(shape=(), initializer="zeros", dtype="int64", trainable=False)
        self.top = self.add_weight(shape=shape[1:], initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.seen.assign_add(ops.cast(ops.shape(x)[0], "int64"))
            self.top.assign(ops.maximum(self.top, ops.max(x, axis=0)))
        return x


class MaskedSum(layers.Layer):
    def compute_mask(self, x, mask=None):
        return None

    def call(self, x, mask=None):
        return ops.sum(x * ops.cast(mask, x.dtype)[..., None], axis=1)


class RaggedBag(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=(12, 3))

    def compute_output_shape(self, shape):
        return shape[0], 3

    def call(self, ids):
        return tf.reduce_sum(tf.gather(self.table.value, ids), axis=1)


def two_heads():
    inputs = {"a": keras.Input((4,), name="a"), "b": keras.Input((2,), dtype="bool", name="b")}
    hidden = layers.Dense(5, "tanh")(
        ops.concatenate([inputs["a"], ops.cast(inputs["b"], "float32")], 1)
    )
    return keras.Model(inputs, {"u": layers.Dense(2)(hidden), "v": layers.Dense(1)(hidden)})


def noisy():
    """Draws for rows, for attention's heads, for a loop, and without a generator."""
    layers, inputs = keras.layers, keras.Input((4,))
    x = layers.RepeatVector(3)(layers.GaussianNoise(0.1)(inputs))
    x = layers.SpatialDropout1D(0.2)(layers.Dense(4)(x))
    x = layers.MultiHeadAttention(2, 2, dropout=0.3)(x, x)
    x = layers.SimpleRNN(4, dropout=0.2, recurrent_dropout=0.3)(x)
    x = layers.Lambda(lambda mean: mean + 0.1 * keras.random.normal(ops.shape(mean)), (4,))(x)
    return keras.Model(inputs, layers.Dense(2)(x))


class Towers(keras.Model):
    """One encoder for queries and passages, with the batch's other passages as negatives."""

    def __init__(self):
        super().__init__()
        blocks = [keras.layers.Dense(64, "tanh") for _ in range(4)]
        self.tower = keras.Sequential([keras.layers.Embedding(30, 64), *blocks])
        self.tower.build((None, None))

    @staticmethod
    def data():
        generator = np.random.default_rng(0)
        return tuple(generator.integers(0, 30, (120, length), "int32") for length in (16, 128))

    def call(self, x):
        return [keras.ops.mean(self.tower(ids), axis=1) for ids in x]

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        scores = 100 * tf.matmul(*y_pred, transpose_b=True)
        labels = tf.range(tf.shape(scores)[0])
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, scores))
