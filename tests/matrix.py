"""The conformance matrix: each case must train on several replicas as it does on one device."""

import dataclasses
import functools
from collections.abc import Callable

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers, losses, metrics, ops, optimizers

from tests import families, models, padded
from tests.models import mean_error, squared_errors, with_loss, with_step
from tests.support import embedding_model, mlp, regression_data, sequential, token_data

BATCH = 6
# The last batch has five rows: uneven on two replicas and on three.
X, Y = regression_data(17)
IDS, _ = token_data(17)
CLASSES = np.arange(17) % 3
WEIGHTS = np.linspace(0.0, 2.0, 17, dtype="float32")
WORDS = np.array([" ".join("abcdefghijkl"[i] for i in row if i) for row in IDS], object)[:, None]


@dataclasses.dataclass(frozen=True)
class Case:
    """Callables are called once per run, inside the strategy's scope."""

    model: Callable = mlp
    data: Callable = lambda: {"x": X, "y": Y, "batch_size": BATCH}
    optimizer: Callable = lambda: optimizers.SGD(0.1)
    loss: object = "mse"
    compile: Callable = dict
    fit: Callable = dict
    options: dict = dataclasses.field(default_factory=dict)
    infers: bool = True  # Whether to compare `evaluate` and `predict` too.
    warns: str | None = None
    oracle_data: Callable | None = None


def arrays(x=X, y=Y, batch_size=BATCH, **more):
    return lambda: {"x": x, "y": y, "batch_size": batch_size, **more}


def batches_of(*sizes):
    ends = np.cumsum(sizes)
    return [
        (X[end - size : end], Y[end - size : end]) for size, end in zip(sizes, ends, strict=True)
    ]


def dataset(*columns):
    return lambda: {"x": tf.data.Dataset.from_tensor_slices(columns).batch(BATCH)}


class Batches(keras.utils.PyDataset):
    def __init__(self, *sizes, **kwargs):
        super().__init__(**kwargs)
        self.batches = batches_of(*sizes)

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def generated(*sizes, **kwargs):
    """Stock Keras counts a step for the batch that a generator fails to give, so it gets none."""
    return Case(
        data=lambda: {"x": (batch for batch in batches_of(*sizes))},
        oracle_data=lambda: {"x": Batches(*sizes)},
        fit=lambda: {"epochs": 1},
        **kwargs,
    )


def adam(**kwargs):
    return lambda: optimizers.Adam(0.05, epsilon=1e-2, **kwargs)


def sgd(**kwargs):
    return lambda: optimizers.SGD(**{"learning_rate": 0.1, **kwargs})


def sparse(optimizer, route="gather", **embedding):
    model = functools.partial(embedding_model, **embedding)
    return Case(model, arrays(IDS), optimizer, options={"sparse": route})


def classifier(loss="sparse_categorical_crossentropy", y=CLASSES, activation="softmax", **kwargs):
    def model():
        return keras.Sequential([keras.Input((4,)), layers.Dense(3, activation)])

    return Case(model, arrays(y=y), loss=loss, **kwargs)


def tagger(*middle, reduction="sum_over_batch_size", **data):
    """Predicts a class for each token that is not padding."""

    def model():
        embedding = layers.Embedding(12, 3, mask_zero=True)
        return sequential(
            embedding, *(make() for make in middle), shape=(5,), dtype="int32", outputs=3
        )

    loss = losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction)
    return Case(
        model, arrays(IDS, IDS % 3, **data), loss=loss, compile=lambda: {"metrics": ["accuracy"]}
    )


def around(*makers):
    return lambda: sequential(layers.Dense(5), *(make() for make in makers))


def stepping(*args, **kwargs):
    return Case(lambda: with_step(*args), loss=None, infers=False, **kwargs)


def gan(**kwargs):
    def two_optimizers():
        return {"d_optimizer": adam()(), "g_optimizer": sgd(momentum=0.5)()}

    return Case(
        lambda: models.GAN(**kwargs),
        optimizer=None,
        loss=None,
        compile=two_optimizers,
        infers=False,
    )


def family(objective, rows):
    model = functools.partial(families.Family, objective)
    return Case(model, arrays(X[:rows], Y[:rows]), loss=None, infers=False)


def text_model():
    vectorizer = layers.TextVectorization(vocabulary=list("abcdefghijkl"), output_sequence_length=5)
    middle = vectorizer, layers.Embedding(14, 3, mask_zero=True), models.MaskedSum()
    return sequential(*middle, shape=(1,), dtype="string")


def text_rnn():
    vectorizer = layers.TextVectorization(vocabulary=list("abcdefghijkl"))
    middle = vectorizer, layers.Embedding(14, 3, mask_zero=True), layers.SimpleRNN(2)
    return sequential(*middle, shape=(1,), dtype="string")


def convnet(**depthwise):
    def model():
        middle = (
            layers.DepthwiseConv2D(**depthwise),
            layers.ReLU(),
            layers.MaxPooling2D(),
            layers.Flatten(),
        )
        return sequential(layers.Conv2D(2, 1), *middle, shape=(8, 8, 1))

    return Case(
        model,
        arrays(regression_data(17, 64)[0].reshape(17, 8, 8, 1).round()),
        sgd(learning_rate=0.02),
    )


def frozen():
    model = mlp()
    model.layers[0].trainable = False
    return model


def stateful():
    inputs = keras.Input(batch_shape=(BATCH, 2, 2))
    return keras.Model(inputs, layers.SimpleRNN(2, stateful=True)(inputs))


def masked_mean(y, y_pred):
    mask = ops.cast(y > -0.5, "float32")
    return ops.sum(ops.square(y - y_pred) * mask) / ops.sum(mask)


def first_columns(y, y_pred):
    count = ops.cast(ops.max(ops.cast(y > 1.5, "float32")), "int32")
    return ops.mean(
        ops.sum(ops.square(y - y_pred)[:, : count + 1], axis=1, keepdims=True) * y[:, :1] ** 2
    )


def python_tanh(x):
    return tf.ensure_shape(tf.py_function(tf.tanh, [x], x.dtype), x.shape)


def schedule():
    return optimizers.schedules.ExponentialDecay(0.2, 2, 0.5)


# Adam-like optimizers amplify rounding near a zero gradient, so they get a large epsilon.
OPTIMIZERS = {
    "sgd": sgd(),
    "sgd nesterov": sgd(momentum=0.9, nesterov=True),
    "adam": adam(),
    "amsgrad": adam(amsgrad=True),
    "adamw": lambda: optimizers.AdamW(0.05, 0.1, epsilon=1e-2),
    "adadelta": lambda: optimizers.Adadelta(0.5, epsilon=1e-2),
    "adafactor": lambda: optimizers.Adafactor(0.05, epsilon_1=1e-2),
    "adagrad": lambda: optimizers.Adagrad(0.1),
    "adamax": lambda: optimizers.Adamax(0.05, epsilon=1e-2),
    "ftrl": lambda: optimizers.Ftrl(0.1, l2_shrinkage_regularization_strength=0.1),
    "lamb": lambda: optimizers.Lamb(0.05, epsilon=1e-2),
    "lion": lambda: optimizers.Lion(0.01),
    "muon": lambda: optimizers.Muon(0.01, epsilon=1e-2),
    "nadam": lambda: optimizers.Nadam(0.05, epsilon=1e-2),
    "rmsprop": lambda: optimizers.RMSprop(0.02, momentum=0.5, centered=True, epsilon=1e-2),
    "clipnorm": sgd(clipnorm=0.05),
    "clipvalue": sgd(clipvalue=0.01),
    "global_clipnorm": adam(global_clipnorm=0.1),
    "weight decay": sgd(weight_decay=0.1),
    "ema": sgd(use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2),
    "accumulation": adam(gradient_accumulation_steps=2, clipnorm=0.1),
    "schedule": lambda: optimizers.SGD(schedule()),
    "loss_scale_factor": sgd(loss_scale_factor=128.0),
    "loss scaling": lambda: optimizers.LossScaleOptimizer(adam(clipnorm=0.1)(), 64.0, 2),
}
if hasattr(optimizers, "ScheduleFreeAdamW"):
    OPTIMIZERS["schedule free"] = lambda: optimizers.ScheduleFreeAdamW(0.05, epsilon=1e-2)

L2, MAX_NORM = keras.regularizers.L2(0.1), keras.constraints.MaxNorm(0.05)
ONE_HOT = np.eye(3, dtype="float32")[CLASSES]
TWO_X, TWO_Y = {"a": X, "b": Y > 0}, {"u": Y, "v": X[:, :1]}
# Batches of 6, 6 and 4 rows: on five replicas, uneven shards and an empty one.
FAMILIES = {
    **{one.__name__: family(one, 16) for one in families.ANY_ROWS},
    **{one.__name__: family(one, 12) for one in families.SIX_ROWS},
    "a saved model": dataclasses.replace(family(None, 16), model=families.with_a_saved_model),
    "global batch norm": Case(
        around(lambda: layers.BatchNormalization(momentum=0.5, epsilon=0.1)),
        arrays(X[:16], Y[:16]),
        options={"batch_norm": "global"},
    ),
}

# fmt: off
CASES = {
    **{f"{name}, dense": Case(optimizer=make, infers=False) for name, make in OPTIMIZERS.items()},
    **{f"{name}, gathered": dataclasses.replace(sparse(make), infers=False) for name, make in OPTIMIZERS.items()},
    "densified slices": sparse(adam(), "dense"),
    "constraint": sparse(sgd(), embeddings_constraint=MAX_NORM),
    "regularized table": sparse(adam(), embeddings_regularizer=L2),
    "tied embedding": Case(models.Tied, arrays(IDS), adam()),
    "None gradient": Case(models.Unused, warns="Gradients do not exist"),
    "frozen layer": Case(frozen),
    "unbuilt subclass": Case(models.Lazy, optimizer=adam()),
    "unpacked tensors": Case(options={"bucket_bytes": 0}),

    "last batch of one row": Case(data=arrays(batch_size=8), compile=lambda: {"metrics": ["mae"]}),
    "one row, gathered": Case(embedding_model, arrays(IDS, batch_size=8), adam(), options={"sparse": "gather"}),
    "uneven throughout": Case(data=lambda: {"x": Batches(5, 1, 7, 2)}),

    "mask": tagger(),
    "mask and sample weights": tagger(sample_weight=(IDS / 10).astype("float32")),
    "mask, weighted mean": tagger(reduction="mean_with_sample_weight"),
    "padding skipped": Case(functools.partial(padded.with_mask_zero, layers.Identity), arrays(padded.IDS, padded.TAGS), adam(), padded.ENTROPY, options={"skip_padding": True}, infers=False),
    "ignore_class": classifier(losses.SparseCategoricalCrossentropy(ignore_class=0)),
    "class weights": classifier(fit=lambda: {"class_weight": {0: 0.2, 1: 3.0, 2: 1.0}}),
    **{
        f"reduction {name}": Case(data=arrays(sample_weight=WEIGHTS), optimizer=sgd(learning_rate=0.02), loss=losses.MeanSquaredError(name))
        for name in ("sum", "mean", "mean_with_sample_weight", None)
    },
    "two outputs": Case(models.two_heads, arrays(TWO_X, TWO_Y), loss={"u": "mse", "v": "mae"}, compile=lambda: {"loss_weights": {"u": 1.0, "v": 0.3}}),
    "regularizers": Case(lambda: sequential(layers.Dense(3, kernel_regularizer=L2, activity_regularizer=L2))),
    "add_loss of a mean": Case(around(lambda: models.AddsLoss(lambda x: ops.mean(x**2)))),
    "add_loss of a sum": Case(around(lambda: models.AddsLoss(lambda x: ops.sum(x**2)))),
    "add_loss of a covariance": Case(around(lambda: models.AddsLoss(lambda x: ops.mean((ops.transpose(x) @ x) ** 2) / 20))),
    "own mean": Case(lambda: with_loss(mean_error), loss=None),
    "own masked mean": Case(lambda: with_loss(masked_mean), loss=None),
    "own root of a mean": Case(lambda: with_loss(lambda *ys: ops.sqrt(mean_error(*ys))), loss=None),
    "own largest error": Case(lambda: with_loss(lambda *ys: 0.1 * ops.max(squared_errors(*ys))), loss=None),
    "own selection": Case(lambda: with_loss(lambda y, p: ops.mean(tf.boolean_mask(y - p, y > -0.5) ** 2)), loss=None),
    "own selection, multiplied": Case(lambda: with_loss(lambda y, p: ops.sum((tf.boolean_mask(y - p, y[:, 0] > -0.5) @ tf.eye(2)) ** 2) / 9), loss=None, warns="size depends on the data"),

    "a size from the data": Case(lambda: with_loss(first_columns), loss=None, warns="size depends on the data"),
    "py_function": Case(around(lambda: layers.Lambda(python_tanh, (5,))), warns="it calls Python"),

    "AUC, F1 and R2": classifier("binary_crossentropy", ONE_HOT, "sigmoid", compile=lambda: {"metrics": [metrics.AUC(name="auc"), metrics.AUC(multi_label=True, name="each"), metrics.F1Score("macro"), metrics.R2Score()]}),
    "counting metrics": classifier("binary_crossentropy", ONE_HOT, "sigmoid", compile=lambda: {"metrics": [metrics.TruePositives(name="tp"), metrics.Precision([0.2, 0.7], name="p"), metrics.OneHotMeanIoU(3, name="iou")]}),

    "GAN": gan(),
    "gradient penalty": gan(penalty=2.0),
    "critic steps in a loop": gan(critic_steps=2),
    "VAE": Case(models.VAE, optimizer=adam(), loss=None, infers=False),
    "distillation": Case(models.Distiller, loss=None),
    "tracker in a tf.function": Case(models.TracksComputeLoss),
    "no optimizer": Case(models.ManualUpdate),
    "own clipping": stepping(mean_error, lambda grads: tf.clip_by_global_norm(grads, 0.1)[0]),
    "contrastive": stepping(models.contrastive),
    "contrastive, local rows": stepping(models.local_contrastive),
    "contrastive, idle replica": stepping(models.contrastive, data=arrays(batch_size=8)),
    "labels from the replica's id": family(families.labels_from_the_replica_id, 12),
    "compute_average_loss": stepping(lambda *ys: tf.nn.compute_average_loss(squared_errors(*ys))),
    "fixed global batch": stepping(lambda *ys: tf.nn.compute_average_loss(squared_errors(*ys), global_batch_size=BATCH)),
    "own all_reduce of a count": stepping(models.over_reduced_count),
    "own all_reduce of gradients": stepping(mean_error, lambda grads: models.replica().all_reduce("SUM", grads)),
    "the replica's id, read and not used": stepping(models.reads_the_id),
    "summed means over the count": stepping(lambda *ys: models.replica().all_reduce("SUM", models.over_replica_count(*ys))),
    "two views, split by static rows": Case(around(lambda: models.AddsLoss(models.two_views)), arrays(X[:12], Y[:12])),
    "loss_is_scaled": stepping(models.over_replica_count, data=arrays(X[:12], Y[:12]), options={"loss_is_scaled": True}),

    "synchronised batch norm": Case(around(lambda: layers.BatchNormalization(synchronized=True, momentum=0.5))),
    "synchronised batch norm, mask": tagger(lambda: layers.BatchNormalization(synchronized=True, epsilon=0.1)),
    "synchronised batch norm, one row": Case(around(lambda: layers.BatchNormalization(synchronized=True, epsilon=0.1)), arrays(batch_size=8)),
    "a maximum before a cut": Case(around(lambda: layers.Reshape((5, 1)), lambda: layers.Dense(3, "gelu"), layers.GlobalMaxPooling1D, lambda: layers.BatchNormalization(synchronized=True, epsilon=0.1))),
    "own state": Case(around(models.CountsRows)),
    "LSTM": tagger(lambda: layers.Bidirectional(layers.LSTM(2, return_sequences=True))),
    "depthwise and pooling": convnet(kernel_size=3, padding="same", strides=2, depth_multiplier=2),
    "depthwise, no padding": convnet(kernel_size=(3, 5)),
    "stateful RNN": Case(stateful, arrays(X[:12].reshape(12, 2, 2), Y[:12])),
    "static batch size": Case(lambda: with_loss(lambda y, p: ops.sum((y - p) ** 2) / y.shape[0]), arrays(X[:12], Y[:12]), loss=None),

    **FAMILIES,

    "lists": Case(data=lambda: {"x": [X], "y": [Y], "batch_size": BATCH}),
    "pandas": Case(data=arrays(pd.DataFrame(X), pd.DataFrame(Y))),
    "tf.data": Case(data=dataset(X, Y, WEIGHTS)),
    "PyDataset with workers": Case(data=lambda: {"x": Batches(6, 6, 5, workers=2)}),
    "generator": generated(2, 2, 3, 2, 2, 3, 3),
    "generator, unbuilt model": generated(3, 3, 3, 3, 3, model=models.Lazy),
    "strings": Case(text_model, dataset(WORDS, Y), adam(), options={"sparse": "gather"}),
    "strings of any length, RNN": Case(text_rnn, dataset(WORDS[:12], Y[:12])),
    "ragged": Case(lambda: keras.Sequential([keras.Input((None,), dtype="int32", ragged=True), models.RaggedBag(), layers.Dense(2)]), lambda: dataset(tf.RaggedTensor.from_tensor(IDS, padding=0), Y)(), adam(), options={"sparse": "gather"}, warns="outside XLA"),
    "sparse": Case(lambda: keras.Sequential([keras.Input((4,), sparse=True), layers.Dense(3), layers.Dense(2)]), lambda: dataset(tf.sparse.from_dense(X * (X > 0)), Y)(), warns="outside XLA"),
    "validation_split": Case(fit=lambda: {"validation_split": 0.3}),
    "steps_per_epoch": Case(data=lambda: {"x": dataset(X, Y)()["x"].repeat()}, fit=lambda: {"steps_per_epoch": 2}, infers=False),

    "steps_per_execution": Case(data=arrays(batch_size=3), compile=lambda: {"steps_per_execution": 4}),
    "steps_per_execution, gathered": Case(embedding_model, arrays(IDS, batch_size=3), adam(gradient_accumulation_steps=2), compile=lambda: {"steps_per_execution": 4}, options={"sparse": "gather"}),
    "learning rate callback": Case(fit=lambda: {"callbacks": [keras.callbacks.LearningRateScheduler(lambda epoch: 0.2 / (1 + 9 * epoch))]}),
    "EMA callback": Case(optimizer=sgd(use_ema=True), fit=lambda: {"validation_data": (X, Y), "callbacks": [keras.callbacks.SwapEMAWeights(True)]}),
    "early stopping": Case(optimizer=sgd(learning_rate=1.5), fit=lambda: {"epochs": 4, "callbacks": [keras.callbacks.EarlyStopping("loss", min_delta=1e3, restore_best_weights=True)]}),
}
# fmt: on
