"""Every file gives a LoRA layer back its factors and its base, and stock Keras the merged layer."""

import copy
import pickle
import warnings

import h5py
import keras
import numpy as np
import pytest
from keras import layers

import keras_xla_dist as kxd
from tests import lean, support
from tests.cluster import run_job
from tests.support import assert_close, mirrored, pair, state_of, train

pytestmark = [pytest.mark.versions, pytest.mark.filterwarnings("error:Both LoRA factors")]

DATA = support.token_data()
MERGED = "Both LoRA factors of a layer are zero"


@keras.saving.register_keras_serializable("tests")
class Tuned(kxd.DistributedXLAModel, keras.Sequential):
    pass


def base(cls=keras.Sequential):
    return cls(
        [
            keras.Input((5,), dtype="int32"),
            layers.Embedding(12, 6),
            layers.EinsumDense("abc,cd->abd", (5, 6), "tanh", bias_axes="d"),
            layers.Flatten(),
            layers.Dense(2),
        ]
    )


def with_lora(model=None, rank=2, alpha=3):
    model = model or base()
    for layer in model.layers:
        if hasattr(layer, "enable_lora"):
            layer.enable_lora(rank, alpha)
    return model


def at_random(model, seed=0):
    """Stands for training, which would take a compilation."""
    generator = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign(generator.normal(size=weight.shape))
    return model


def adam():
    return keras.optimizers.Adam(0.05, epsilon=0.01)


def assert_same_weights(model, other):
    assert_close(model.get_weights(), other.get_weights(), 0)


def assert_stock_keras_merges(model, path):
    stock = base()
    stock.load_weights(path)
    assert_close(stock(DATA[0]), model(DATA[0]))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("a.weights.h5", {}), ("a.weights.json", {"max_shard_size": 4e-7}), ("a.keras", None)],
)
@pytest.mark.parametrize("is_sharded", [False, True], ids=["two whole", "three sharded"])
def test_load_weights_gives_back_the_factors_and_the_base(tmp_path, name, settings, is_sharded):
    with lean.finely_sharded(), kxd.sharded(mirrored(3)) if is_sharded else mirrored().scope():
        model, fresh = (kxd.accelerate(with_lora()) for _ in range(2))
    at_random(model)
    path = tmp_path / name
    model.save(path) if settings is None else model.save_weights(path, **settings)
    fresh.load_weights(path)
    assert_same_weights(fresh, model)
    assert_stock_keras_merges(model, path)
    assert not settings or len(list(tmp_path.glob("*.h5"))) > 3


@pytest.mark.parametrize("kind", ["int8", "bfloat16", "convolution"])
def test_quantised_and_other_layers_come_back_bit_for_bit(tmp_path, kind):
    def build():
        if kind == "convolution":
            return support.sequential(layers.Conv1D(3, 2, lora_rank=2), shape=(5, 4))
        keras.config.set_dtype_policy("bfloat16" if kind == "bfloat16" else "float32")
        model = base()
        if kind == "int8":
            model.quantize("int8")
        return with_lora(model)

    with mirrored().scope():
        model, fresh = (kxd.accelerate(build()) for _ in range(2))
    at_random(model).save_weights(path := tmp_path / "a.weights.h5")
    fresh.load_weights(path)
    assert_same_weights(fresh, model)


def test_the_functions_of_keras_saving_keep_the_factors_too(tmp_path):
    model, fresh = at_random(with_lora(base(Tuned))), with_lora(base(Tuned))
    keras.saving.save_weights(model, path := tmp_path / "a.weights.h5")
    keras.saving.load_weights(fresh, path)
    assert_same_weights(fresh, model)
    keras.saving.save_model(model, path := tmp_path / "a.keras")
    assert_same_weights(keras.saving.load_model(path), model)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("cls", [keras.Sequential, Tuned])
def test_a_copy_has_the_factors_and_what_is_frozen(cls, is_compiled):
    with mirrored().scope():
        model = at_random(kxd.accelerate(with_lora(base(cls))))
        model.layers[-1].bias.trainable = False
        if is_compiled:
            model.compile(adam(), "mse")
            model.optimizer.build(model.trainable_weights)
            model.optimizer.variables[-1].assign_add(np.ones(model.optimizer.variables[-1].shape))
        twins = pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    for twin in twins:
        assert_close(state_of(twin), state_of(model), 0)
        assert [w.trainable for w in twin.weights] == [w.trainable for w in model.weights]


@pytest.mark.slow
def test_training_goes_on_from_a_checkpoint_as_on_one_device(tmp_path):
    model, oracle = pair(with_lora, adam, strategy=mirrored(3))
    path = tmp_path / "best.weights.h5"
    train(model, DATA, callbacks=[keras.callbacks.ModelCheckpoint(path, save_weights_only=True)])
    train(model, DATA)
    undisturbed = state_of(model)
    model.load_weights(path)
    train(model, DATA)
    assert_close(state_of(model), undisturbed, 0)
    with support.dense_gradients():
        train(oracle, DATA, epochs=4)
    assert_close(state_of(model), state_of(oracle))


def test_a_backup_of_the_last_release_gives_its_factors_back(tmp_path):
    old, model = at_random(with_lora()), kxd.accelerate(with_lora())
    old.save_weights(path := tmp_path / "latest.weights.h5")
    with h5py.File(path, "a") as file:
        for number, layer in enumerate(layer for layer in old.layers if layer.weights):
            for index, weight in enumerate(layer.weights):
                name = f"keras_xla_dist/lora/{number}/{index}"
                file.create_dataset(name, data=weight.numpy()).attrs["dtype"] = "float32"
    model.load_weights(path)
    assert_same_weights(model, old)


@pytest.mark.parametrize("settings", [None, {"rank": 3}, {"alpha": 1}], ids=str)
def test_a_file_without_fitting_factors_loads_merged_and_says_so(tmp_path, settings):
    saved = at_random(kxd.accelerate(with_lora(**settings)) if settings else with_lora())
    saved.save_weights(path := tmp_path / "a.weights.h5")
    model = kxd.accelerate(with_lora())
    with pytest.warns(UserWarning, match=MERGED):
        model.load_weights(path)
    assert_close(model(DATA[0]), saved(DATA[0]))


def test_an_accelerated_model_that_stock_keras_has_loaded_is_told_the_cure(tmp_path):
    model = at_random(kxd.accelerate(with_lora(alpha=None)))
    model.save(path := tmp_path / "a.keras")
    with pytest.warns(UserWarning, match=f"{MERGED}.*call `load_weights` on the accelerated"):
        loaded = kxd.accelerate(keras.saving.load_model(path))
    loaded.load_weights(path)
    assert_same_weights(loaded, model)


def test_loading_the_base_again_starts_lora_again(tmp_path):
    model = kxd.accelerate(base())
    model.save_weights(path := tmp_path / "base.weights.h5")
    with h5py.File(path) as file:
        assert "keras_xla_dist" not in file
    start = with_lora(model).get_weights()
    model.layers[-1].lora_kernel_b.assign(np.ones((2, 2)))
    with warnings.catch_warnings(action="error"):
        model.load_weights(path)
    assert_close(model.get_weights(), start, 0)


@pytest.mark.slow
def test_workers_go_on_from_the_factors_that_the_chief_alone_has_loaded(tmp_path):
    keras.utils.set_random_seed(0)
    oracle = with_lora()
    oracle.compile(adam(), "mse")
    with support.dense_gradients():
        train(oracle, DATA, epochs=2)
    for state, named_files in run_job(tmp_path, "saving"):
        assert_close(state, state_of(oracle))
        assert named_files == []
