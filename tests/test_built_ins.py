"""Every layer, loss and metric of Keras goes through `fit` on two replicas.

They are found by listing Keras's modules. Arguments are chosen by their names, so a new class
joins by itself, or fails until the tables below know how to feed it.
"""

import functools
import inspect
import re
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_xla_dist as kxd
from tests import support
from tests.support import assert_close, state_of

pytestmark = pytest.mark.slow

ROWS, BATCH, CLASSES = 10, 5, 4  # The replicas' shares are uneven.
ABSTRACT = {"Layer", "InputLayer", "Wrapper", "Loss", "Metric"}
FOREIGN = {"FlaxLayer", "JaxLayer", "TorchModuleWrapper"}  # They need another backend.
# These warn that some of their arithmetic runs outside XLA. No other may warn of anything.
FALL_BACK = set(
    """
    AugMix CategoryEncoding RandAugment RandomElasticTransform RandomPerspective RandomRotation
    RandomShear RandomTranslation RandomZoom
    """.split()
)

REQUIRED = {
    **dict.fromkeys("filters kernel_size units n num_heads key_dim head_dim".split(), 2),
    **dict.fromkeys("num_query_heads num_key_value_heads pool_size output_size".split(), 2),
    **dict.fromkeys("height width num_bins input_dim output_dim num_classes".split(), CLASSES),
    **dict.fromkeys("factor height_factor width_factor rate stddev scale".split(), 0.3),
    **dict.fromkeys("recall precision specificity sensitivity".split(), 0.5),
    "activation": "tanh",
    "axes": 1,
    "dims": (2, 1),
    "equation": "abc,cd->abd",
    "fn": keras.losses.mean_absolute_error,
    "function": keras.ops.sin,
    "max_number": 3,
    "output_shape": (4, 2),
    "target_class_ids": [0, 2],
    "target_shape": (-1, 2),
}
WORDS = ["a", "b", "c"]
ARGUMENTS = {
    "ActivityRegularization": lambda: {"l1": 0.1, "l2": 0.1},
    "BatchNormalization": lambda: {"synchronized": True},
    "Bidirectional": lambda: {"layer": layers.SimpleRNN(2)},
    "CategoryEncoding": lambda: {"num_tokens": CLASSES},
    "ContrastLimitedAdaptiveHistogramEqualization": lambda: {"tile_grid_size": (2, 2)},
    "Discretization": lambda: {"bin_boundaries": [-0.5, 0.5]},
    "GroupNormalization": lambda: {"groups": 1},
    "IntegerLookup": lambda: {"vocabulary": [1, 2]},
    "MaxNumBoundingBoxes": lambda: {"bounding_box_format": "xyxy"},
    "MelSpectrogram": lambda: {"fft_length": 16, "sequence_stride": 8, "num_mel_bins": 3},
    "Normalization": lambda: {"mean": 0.5, "variance": 2.0},
    "Pipeline": lambda: {"layers": [layers.Rescaling(0.5), layers.CenterCrop(4, 4)]},
    "RNN": lambda: {"cell": layers.SimpleRNNCell(2)},
    "RandomColorJitter": lambda: {f"{kind}_factor": 0.3 for kind in ("brightness", "hue")},
    "RandomPosterization": lambda: {"factor": 4},
    "RandomShear": lambda: {"x_factor": 0.3},
    "STFTSpectrogram": lambda: {"frame_length": 16, "frame_step": 8},
    "Solarization": lambda: {"threshold_factor": 0.3},
    "SpectralNormalization": lambda: {"layer": layers.Dense(2)},
    "StackedRNNCells": lambda: {"cells": [layers.SimpleRNNCell(2), layers.GRUCell(2)]},
    "StringLookup": lambda: {"vocabulary": WORDS},
    "TextVectorization": lambda: {"vocabulary": WORDS, "output_sequence_length": 3},
    "TimeDistributed": lambda: {"layer": layers.Dense(2)},
}


def listed(module, base):
    classes = [c for c in vars(module).values() if inspect.isclass(c) and issubclass(c, base)]
    for cls in dict.fromkeys(classes):
        if cls.__name__ not in ABSTRACT | FOREIGN:
            name = f"{module.__name__.split('.')[-1]}.{cls.__name__}"
            yield pytest.param(cls, id=name)


def make(cls, **given):
    parameters = inspect.signature(cls).parameters
    arguments = {
        name: REQUIRED[name]
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty and name in REQUIRED
    }
    if "value_range" in parameters:
        arguments["value_range"] = (0, 1)
    return cls(**arguments | ARGUMENTS.get(cls.__name__, dict)() | given)


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.05, 0.95, (ROWS, *shape)).astype("float32")


def ids(*shape, seed=1):
    return (uniform(*shape, seed=seed) * CLASSES).astype("int32")


def input_for(cls):
    name = cls.__name__
    if axes := re.search(r"(\d)D", name):
        return uniform(*[2] * ("ConvLSTM" in name), *[4] * int(axes[1]), 3) - 0.5
    if "image" in cls.__module__ or name == "Pipeline":
        return uniform(8, 8, 3)
    if "Spectrogram" in name:
        return uniform(32) if name == "MelSpectrogram" else uniform(32, 1)
    if name in ("StringLookup", "TextVectorization"):
        return tf.gather([*WORDS, "a c d"], ids(1))
    if re.search("Embedding|Lookup|Hash|Encoding", name):
        return ids(1 if name == "HashedCrossing" else 3)
    return (uniform(3) if name == "RepeatVector" else uniform(4, 3)) - 0.5


class Gain(keras.Layer):
    """Weights before a layer, which only its gradient can move."""

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[1:], initializer="he_uniform")

    def call(self, x):
        return x * (1 + self.gain)


def apply(layer, x):
    name, module = type(layer).__name__, type(layer).__module__
    if "preprocessing" not in module and x.dtype == "float32":
        x = Gain()(x)
    if name == "MaxNumBoundingBoxes":
        boxes = {"boxes": keras.ops.reshape(x, (-1, 48, 4))[:, :8], "labels": x[:, 0, :, 0]}
        return layer({"images": x, "bounding_boxes": boxes})["bounding_boxes"]["boxes"]
    if name == "RandomCrop":  # It does not crop in inference.
        return layers.GlobalAveragePooling2D()(layer(x))
    if name == "HashedCrossing":
        return layer((x, x // 2))
    if "Cell" in name:
        return layers.RNN(layer)(x)
    if "merging" in module or name in ("Attention", "AdditiveAttention"):
        return layer([x, Gain()(x)])
    return layer(x, Gain()(x)) if "attention" in module else layer(x)


def model_around(layer, x):
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    features = layers.Flatten()(keras.ops.cast(apply(layer, inputs), "float32"))
    return keras.Model(inputs, layers.Dense(2)(features))


def seeds_of(model):
    generators = [g for layer in model._flatten_layers() for g in layer._seed_generators]
    return [generator.state.numpy().tolist() for generator in generators]


def check(name, build, x, y, loss=lambda: "mse", metrics=lambda: None, **arguments):
    """Compares with one device: with stock Keras, or in what is drawn with this package."""

    def compiled(wrap, **settings):
        keras.utils.set_random_seed(0)
        model = wrap(build())
        model.compile(keras.optimizers.SGD(0.01), loss(), weighted_metrics=metrics(), **settings)
        return model

    def train(model):
        return support.train(model, (x, y), batch_size=BATCH, epochs=1, **arguments)

    with support.dense_gradients(), warnings.catch_warnings(action="ignore"):
        oracle = compiled(lambda model: model, run_eagerly=True)
        seeds, expected = seeds_of(oracle), train(oracle)
        stock, has_drawn = oracle, seeds != seeds_of(oracle)
        if has_drawn:
            with support.mirrored(1).scope():
                oracle = compiled(kxd.accelerate, jit_compile=False)
            expected = train(oracle)
    with warnings.catch_warnings(record=True, action="always") as caught:
        with support.mirrored().scope():
            model = compiled(kxd.accelerate)
        history = train(model)
    support.assert_replicas_identical(model)
    assert_close(history, expected)
    assert_close(state_of(model), state_of(oracle))
    if has_drawn:
        stock.set_weights(model.get_weights())
        assert_close(model.predict(x, BATCH, verbose=0), stock(x, training=False))
    ours = [w for w in caught if "keras_xla_dist" in w.filename]
    allowed = {kxd.FallbackWarning} if name in FALL_BACK else set()
    assert {w.category for w in ours} == allowed, [str(w.message) for w in ours]


@pytest.mark.parametrize("cls", list(listed(layers, keras.Layer)))
def test_a_layer_trains_as_on_one_device(cls, tmp_path):
    x, given = input_for(cls), {}
    if cls is layers.TFSMLayer:
        given["filepath"] = str(tmp_path)
        support.sequential(shape=x.shape[1:]).export(str(tmp_path), verbose=False)
    check(cls.__name__, lambda: model_around(make(cls, **given), x), x, uniform(2, seed=2))


class Augmenting(keras.Model):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def call(self, x, training=False):
        return self.parts[2](self.parts[1](self.parts[0](x, training=training)))


@pytest.mark.parametrize("kind", [keras.Sequential, Augmenting])
def test_rand_augment_trains_in_the_other_kinds_of_model(kind):
    def build():
        model = kind([layers.RandAugment((0, 1), num_ops=1), layers.Flatten(), layers.Dense(2)])
        model(keras.Input((8, 8, 3)))
        return model

    check("RandAugment", build, uniform(8, 8, 3), uniform(2, seed=2))


def classifier(*shape):
    return lambda: keras.Sequential([keras.Input((*shape, 3)), layers.Dense(CLASSES, "softmax")])


def targets_for(name):
    if re.match("Sparse|Circle|IoU|MeanIoU|CategoricalGeneralized", name):
        return ids()
    if re.search("Error|Correlation|Cosine|Huber|LogCosh|R2", name):
        return uniform(CLASSES, seed=1)
    return np.eye(CLASSES, dtype="float32")[ids()]


@pytest.mark.parametrize("cls", list(listed(keras.losses, keras.Loss)))
def test_a_loss_is_that_of_one_device(cls):
    name = cls.__name__
    time, y = ((5,), np.maximum(ids(2), 1)) if name == "CTC" else ((), targets_for(name))
    # These two reduce the batch to one number, which rows cannot weight.
    weights = None if name in ("Dice", "Tversky") else uniform(seed=3)
    check(name, classifier(*time), uniform(*time, 3), y, lambda: make(cls), sample_weight=weights)


def make_metric(cls):
    options = inspect.signature(cls).parameters
    given = {"k": 2, "sparse_y_pred": False, "thresholds": 0.25, "threshold": 0.25}
    given = {key: value for key, value in given.items() if key in options}
    if "num_thresholds" in options:
        given.pop("thresholds", None)
    return make(cls, name=cls.__name__, **given)


class Tracking(keras.Sequential):
    """`Mean` and `Sum` take values, not targets and predictions."""

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        self.tracker.update_state(y_pred[:, 0], sample_weight)
        return self.get_metrics_result()


def check_metrics(classes):
    def tracking():
        model = Tracking([keras.Input((3,)), layers.Dense(CLASSES)])
        model.tracker = make_metric(classes[0])
        return model

    def metrics():
        return [make_metric(cls) for cls in classes]

    name = classes[0].__name__
    x, y = 4 * uniform(3) - 2, targets_for(name)
    loss = "sparse_categorical_crossentropy" if y.ndim == 1 else "mse"
    weights = None if name == "BinaryIoU" else uniform(seed=3)  # It wants one for each output.
    if name in ("Mean", "Sum"):
        check(name, tracking, x, y, sample_weight=weights)
    else:
        check(name, classifier(), x, y, lambda: loss, metrics, sample_weight=weights)


def kind_of_fit(cls):
    name = cls.__name__
    return name if name in ("Mean", "Sum", "BinaryIoU") else targets_for(name).tobytes()


METRICS = list(listed(keras.metrics, keras.Metric))


@functools.cache
def pass_together(kind):
    """One `fit` serves many metrics. Each needs its own only to show which is at fault."""
    try:
        check_metrics([case.values[0] for case in METRICS if kind_of_fit(*case.values) == kind])
    except Exception:
        return False
    return True


@pytest.mark.xdist_group("built-in metrics")
@pytest.mark.parametrize("cls", METRICS)
def test_a_metric_is_that_of_one_device(cls):
    if not pass_together(kind_of_fit(cls)):
        check_metrics([cls])
