"""Small models in which the rows of a batch meet, one for each well-known family.

Their noise is a function of the data, so that runs can be compared.
"""

import functools
import tempfile

import keras
import numpy as np
import tensorflow as tf
from keras import layers, losses, ops

from tests.support import sequential

WIDTH = 4


class Family(keras.Model):
    """Minimises `objective(model, x, y)`, which may use any of these parts."""

    def __init__(self, objective):
        super().__init__()
        self.encoder = sequential(layers.Dense(5, "tanh"), outputs=WIDTH)
        self.other = sequential(shape=(2,), outputs=WIDTH)
        self.norm = layers.BatchNormalization(momentum=0.5, epsilon=0.1, synchronized=True)
        self.norm.build((None, WIDTH))
        start = keras.initializers.RandomNormal(stddev=1.0, seed=3)
        self.memory = self.add_weight((8, WIDTH), start, trainable=False)
        self.scale = self.add_weight((), "ones", trainable=False)
        self.objectives, self.built = (objective,), True

    def call(self, x):
        return self.encoder(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        idle = sum(tf.reduce_sum(weight**2) for weight in self.trainable_weights)
        return self.objectives[0](self, x, y) + 0.01 * idle


def noise(x, frequency=7.0):
    return tf.sin(frequency * x)


def unit(x):
    return tf.math.l2_normalize(x, -1)


def matching_loss(left, right):
    scores = tf.matmul(unit(left), unit(right), transpose_b=True) / 0.5
    labels = tf.range(tf.shape(scores)[0])
    both = scores, tf.transpose(scores)
    return sum(ops.mean(losses.sparse_categorical_crossentropy(labels, s, True)) for s in both) / 2


def simclr(model, x, y):
    rows = tf.shape(x)[0]
    views = unit(model.encoder(tf.concat([x, x + 0.3 * noise(x)], 0)))
    scores = views @ tf.transpose(views) - 1e4 * tf.eye(2 * rows)
    partners = tf.concat([tf.range(rows) + rows, tf.range(rows)], 0)
    return ops.mean(losses.sparse_categorical_crossentropy(partners, scores, True))


def nnclr(model, x, y):
    first, second = unit(model.encoder(x)), unit(model.encoder(x + 0.3 * noise(x)))
    queue = tf.convert_to_tensor(model.memory)
    nearest = tf.gather(queue, tf.argmax(tf.matmul(first, queue, transpose_b=True), 1))
    model.memory.assign(tf.concat([first, queue[: -tf.shape(x)[0]]], 0))
    return matching_loss(first + tf.stop_gradient(nearest - first), second)


def dual_encoder(model, x, y):
    images, texts = model.encoder(x), model.other(y)
    alike = tf.einsum("id,jd->ij", images, images) + tf.einsum("id,jd->ij", texts, texts)
    scores = tf.matmul(texts, images, transpose_b=True)
    return ops.mean(losses.categorical_crossentropy(ops.softmax(alike / 4), scores, True))


def pointnet(model, x, y):
    transforms = tf.reshape(model.encoder(x), (-1, 2, 2))
    products = tf.reshape(tf.tensordot(transforms, transforms, (2, 2)), (-1, 2, 2))
    points = tf.reshape(x, (-1, 2, 2)) @ transforms
    error = ops.mean((ops.max(points, axis=1) - y) ** 2)
    return error + 0.01 * ops.sum((products - tf.eye(2)) ** 2)


def retrieval(model, x, y):
    """In-batch negatives, without accidental hits, of which only the hardest count."""
    scores = tf.matmul(model.encoder(x), model.other(y), transpose_b=True)
    labels, ids = ops.eye(*ops.shape(scores)), tf.cast(2 * y[:, 0], tf.int32)
    scores -= 50 * (tf.cast(ids[:, None] == ids[None], tf.float32) - labels)
    _, hardest = tf.math.top_k(scores + 100 * labels, tf.minimum(4, tf.shape(x)[0]))
    picked = (tf.gather(matrix, hardest, batch_dims=1) for matrix in (labels, scores))
    return 0.2 * ops.sum(losses.categorical_crossentropy(*picked, from_logits=True))


def ddim(model, x, y):
    """Its schedule is sized by the script's constant."""
    times = np.linspace(0.2, 1.2, 6, dtype="float32").reshape(6, 1)
    noisy = tf.cos(times) * x + tf.sin(times) * tf.reshape(noise(x), (6, 4))
    return ops.mean(tf.abs(model.norm(model.encoder(noisy), training=True) - noise(x)))


def gan_ada(model, x, y):
    chosen = tf.reshape(noise(y[:, 0]), (6, 1)) < model.scale - 0.8
    scores = model.encoder(tf.where(chosen, x[:, ::-1], x))[:, 0]
    accuracy = tf.reduce_mean(0.5 * (1 + tf.sign(scores)))
    model.scale.assign(tf.clip_by_value(model.scale + 0.2 * (accuracy - 0.7), 0.0, 2.0))
    return ops.mean(ops.softplus(-scores))


def nerf(model, x, y):
    samples = tf.reshape(x[:, None] * tf.linspace(0.5, 1.5, 3)[:, None], (-1, 4))
    fields = tf.reshape(model.encoder(samples), (6, 3, WIDTH))
    gaps = tf.concat([tf.ones((6, 2)), tf.broadcast_to([5.0], (6, 1))], -1)
    alpha = 1 - tf.exp(-tf.nn.softplus(fields[..., -1]) * gaps)
    weights = alpha * tf.math.cumprod(1 - alpha + 1e-3, -1, exclusive=True)
    return ops.mean((ops.sum(weights[..., None] * fields[..., :2], axis=1) - y) ** 2)


def switch(model, x, y):
    """Experts take tokens in the order of the batch, until they are full."""
    tokens = tf.reshape(x, (12, 2))
    gates = ops.softmax(model.other(tokens))
    chosen = tf.one_hot(tf.argmax(gates, 1), WIDTH)
    places = tf.cast(tf.cumsum(chosen, 0) * chosen, tf.int32) - 1
    dispatch = tf.one_hot(places, 3)
    inputs = tf.einsum("td,tec->ecd", tokens, dispatch)
    results = tf.stack(
        [tf.tanh(part * (index + 1)) for index, part in enumerate(tf.unstack(inputs))]
    )
    mixed = tf.einsum("ecd,tec->td", results, dispatch * gates[..., None])
    balance = ops.sum(ops.mean(chosen, 0) * ops.mean(gates, 0))
    return ops.mean((tf.reshape(mixed, (6, 4)) - x) ** 2) + balance


def metric_learning(model, x, y):
    """Batch-hard triplets."""
    points, is_same = model.encoder(x), (y[:, :1] > 0) == (y[None, :, 0] > 0)
    distances = ops.sum((points[:, None] - points[None]) ** 2, -1)
    farthest = ops.max(tf.where(is_same, distances, 0.0), axis=1)
    closest = ops.min(tf.where(is_same, 9.0, distances), axis=1)
    return ops.mean(ops.softplus(farthest - closest))


def mixup(model, x, y):
    partners = tf.argsort(noise(x[:, 0]))
    x, y = (0.7 * part + 0.3 * tf.gather(part, partners) for part in (x, y))
    return ops.mean((model.encoder(tf.roll(x, 1, 0))[:, :2] - y) ** 2)


def hardest_rows(model, x, y):
    errors = ops.sum((model.encoder(x)[:, :2] - y) ** 2, 1)
    return ops.mean(tf.math.top_k(errors, 4).values)


def in_a_loop(model, x, y):
    def centre(index, hidden):
        return index + 1, tf.tanh(model.encoder(hidden - ops.mean(hidden, 0)))

    _, hidden = tf.while_loop(lambda i, _: i < 3, centre, (0, x), maximum_iterations=3)
    return ops.mean((hidden[:, :2] - y) ** 2)


def in_a_branch(model, x, y):
    hidden = model.encoder(x)
    hidden = tf.cond(
        ops.mean(y) > 0,
        lambda: hidden / ops.max(tf.abs(hidden)),
        lambda: hidden - ops.mean(hidden, 0),
    )
    return ops.mean((hidden[:, :2] - y) ** 2)


def over_rows(model, x, y):
    return ops.mean(tf.scan(lambda total, row: 0.5 * total + tf.tanh(row), model.encoder(x)) ** 2)


def clipped_on_the_way_back(model, x, y):
    @tf.custom_gradient
    def clipped(hidden):
        return hidden, lambda upstream: tf.clip_by_norm(upstream, 0.05)

    return ops.mean((clipped(model.encoder(x))[:, :2] - y) ** 2)


def set_by_the_first_batch(model, x, y):
    hidden = model.encoder(x)
    spread = tf.cond(model.scale == 1, lambda: ops.std(hidden), lambda: model.scale * 1)
    model.scale.assign(spread)
    return ops.mean((hidden[:, :2] / tf.stop_gradient(spread) - y) ** 2)


def rematerialised(model, x, y):
    centred = keras.remat(lambda hidden: tf.tanh(hidden - ops.mean(hidden, 0)))
    return ops.mean((centred(model.encoder(x))[:, :2] - y) ** 2)


@functools.cache
def _saved_centring():
    module, spec = tf.Module(), tf.TensorSpec([None, WIDTH])
    module.centre = tf.function(lambda x: x - tf.reduce_mean(x, 0), input_signature=[spec])
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        return tf.saved_model.load(folder)


def with_a_saved_model():
    saved = _saved_centring()
    return Family(lambda model, x, y: ops.mean((saved.centre(model.encoder(x))[:, :2] - y) ** 2))


def time_major(model, x, y):
    steps = tf.stack([model.encoder(x), model.other(y), x])
    return ops.mean(tf.cumsum(steps - ops.mean(steps, 1, keepdims=True), 0) ** 2)


def ctc(model, x, y):
    logits = tf.stack([model.encoder(x * scale) for scale in (1.0, -1.0, 0.5, 2.0)], 1)
    return 0.2 * losses.CTC()(tf.cast(y > 0, tf.int32) + 1, logits)


def counted_and_stored(model, x, y):
    counts = tf.tensor_scatter_nd_add(model.memory.value, tf.argmax(x, 1)[:, None], tf.ones_like(x))
    model.memory.assign(counts * ops.mean(y[1:]))
    return ops.mean((model.encoder(x)[:, :2] - y[0]) ** 2)


def labels_from_the_replica_id(model, x, y):
    """Written for replicas with equal shards."""
    context, rows = tf.distribute.get_replica_context(), tf.shape(x)[0]
    scores = unit(model.encoder(x)) @ tf.transpose(context.all_gather(unit(model.other(y)), 0))
    labels = tf.range(rows) + rows * context.replica_id_in_sync_group
    return ops.mean(losses.sparse_categorical_crossentropy(labels, scores, True))


ANY_ROWS = (
    simclr,
    nnclr,
    dual_encoder,
    pointnet,
    retrieval,
    metric_learning,
    mixup,
    hardest_rows,
    in_a_loop,
    in_a_branch,
    over_rows,
    clipped_on_the_way_back,
    set_by_the_first_batch,
    rematerialised,
    time_major,
    ctc,
    counted_and_stored,
)
SIX_ROWS = (ddim, gan_ada, nerf, switch)
