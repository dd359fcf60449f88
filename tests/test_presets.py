"""Presets and adapters: what is saved loads whole, through the mixin and the stock class."""

import json
import pickle
import warnings

import keras
import numpy as np
import pytest
from keras.src.saving import object_registration

import keras_xla_dist as kxd
from keras_xla_dist.integration.saving.hub_private import hub_private
from tests.kills import kill_everywhere
from tests.support import assert_close, mirrored, state_of
from tests.test_keras_nlp import SMALL, classifier, fit, masked_lm, nlp
from tests.test_private import assert_in_place
from tests.watching import arrays_in

pytestmark = pytest.mark.slow

Stock, Backbone = nlp.models.BertTextClassifier, nlp.models.BertBackbone
IDS = np.arange(8).reshape(2, 4)
TOKENS = {"token_ids": IDS, "padding_mask": np.ones_like(IDS)}, IDS + 1


class Mine(kxd.DistributedXLAModel, Stock):
    pass


class Grandchild(Mine):
    pass


class AnyClassifier(kxd.DistributedXLAModel, nlp.models.TextClassifier):
    pass


class MyMaskedLM(kxd.DistributedXLAModel, nlp.models.BertMaskedLM):
    pass


class MyBackbone(kxd.DistributedXLAModel, Backbone):
    pass


class AnyBackbone(kxd.DistributedXLAModel, nlp.models.Backbone):
    pass


class WithSetting(Mine):
    def __init__(self, *args, temperature=1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.temperature = temperature

    def get_config(self):
        return super().get_config() | {"temperature": self.temperature}


class WithWeight(Mine):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.extra = keras.layers.Dense(1)
        self.extra.build((1, 3))


def backbone(cls=Backbone):
    return cls(9, max_sequence_length=8, **SMALL)


def shift(model):
    model.set_weights([weight + 1 for weight in model.get_weights()])
    return model


def assert_loads(cls, preset, model):
    loaded = cls.from_preset(str(preset))
    assert isinstance(loaded, cls)
    assert_close(loaded.get_weights(), model.get_weights(), 0)
    return loaded


def test_every_private_name_of_keras_hub_is_where_we_look_for_it():
    assert_in_place(hub_private)


@pytest.mark.parametrize(
    ("cls", "build"),
    [
        (Mine, classifier),
        (Grandchild, classifier),
        (AnyClassifier, classifier),
        (MyMaskedLM, masked_lm),
        (MyBackbone, backbone),
        (AnyBackbone, backbone),
    ],
)
def test_a_class_with_the_mixin_shares_the_stock_presets(tmp_path, cls, build):
    stock = shift(build())
    stock.save_to_preset(tmp_path / "stock")
    with mirrored().scope():
        model = assert_loads(cls, tmp_path / "stock", stock)
    assert model.get_config().keys() == stock.get_config().keys()
    shift(model).save_to_preset(tmp_path / "own")
    assert type(assert_loads(type(stock), tmp_path / "own", model)) is type(stock)
    assert_loads(cls, tmp_path / "own", model)


def test_with_num_classes_the_mixin_loads_what_the_stock_class_loads(tmp_path):
    shift(classifier()).save_to_preset(tmp_path)
    loaded = []
    for cls in (Mine, Stock):
        keras.utils.set_random_seed(0)
        loaded.append(cls.from_preset(str(tmp_path), num_classes=2))
    assert_close(*(model.get_weights() for model in loaded), 0)
    assert type(loaded[0]) is Mine and loaded[0].dropout == loaded[1].dropout == 0


def test_a_registered_class_shares_them_too_and_is_never_picked_by_chance(tmp_path, monkeypatch):
    monkeypatch.setitem(object_registration.GLOBAL_CUSTOM_OBJECTS, "tests>Mine", Mine)
    monkeypatch.setitem(object_registration.GLOBAL_CUSTOM_NAMES, Mine, "tests>Mine")
    model = shift(classifier(Mine))
    model.save_to_preset(tmp_path)
    assert_loads(Mine, tmp_path, model)
    assert Mine.backbone_cls is Backbone and Mine.presets == Stock.presets
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("keras_hub.src.utils.preset_utils.list_subclasses", lambda _: [Mine, Stock])
        assert type(assert_loads(nlp.models.TextClassifier, tmp_path, model)) is Stock


def test_a_preset_of_the_first_release_loads_through_its_class(tmp_path):
    model = shift(classifier(Mine))
    Stock.save_to_preset(model, tmp_path)
    assert json.loads((tmp_path / "task.json").read_text())["registered_name"] == "Mine"
    assert_loads(Grandchild, tmp_path, model)


def test_a_subclass_keeps_its_settings_and_its_weights(tmp_path):
    model = shift(classifier(WithSetting))
    model.temperature = 3.0
    model.save_to_preset(tmp_path)
    assert assert_loads(WithSetting, tmp_path, model).temperature == 3.0
    assert_loads(Stock, tmp_path, model)
    model = shift(classifier(WithWeight))
    model.save_to_preset(tmp_path)
    assert_loads(WithWeight, tmp_path, model)
    with pytest.raises(ValueError, match="no class registered"):  # It would drop a weight.
        Stock.from_preset(str(tmp_path))


def test_a_stock_task_saves_a_backbone_that_has_the_mixin(tmp_path):
    model = Stock(backbone(MyBackbone), num_classes=2)
    model.save_to_preset(tmp_path)
    assert_loads(Stock, tmp_path, model)


@pytest.mark.parametrize("part", ["task", "backbone"])
def test_a_kill_at_any_moment_leaves_the_old_preset_or_the_new(tmp_path, part):
    old, new, home = classifier(), kxd.accelerate(shift(classifier())), tmp_path / "home"
    if part == "backbone":
        old, new = old.backbone, new.backbone
    old.save_to_preset(home)
    # The one file of old weights would be loaded in place of the new shards.
    left = kill_everywhere(home, lambda: new.save_to_preset(home, max_shard_size=2e-6))
    assert len(list(home.glob("model_*.weights.h5"))) > 1
    for folder, model in zip(left, (old, new), strict=True):
        assert_loads(old.__class__, folder, model)


def trained_with_lora(freezes_biases):
    with mirrored().scope():
        model = kxd.accelerate(seeded_lm())
        model.backbone.enable_lora(rank=2)
        for weight in model.backbone.trainable_weights if freezes_biases else ():
            weight.trainable = weight.name.startswith("lora_")
        model.compile(optimizer=keras.optimizers.SGD(1.0), jit_compile=False)
    fit(model, *TOKENS)
    return model


def seeded_lm(cls=nlp.models.GPT2CausalLM):
    keras.utils.set_random_seed(0)
    return cls(nlp.models.GPT2Backbone(9, max_sequence_length=4, **SMALL))


def test_adapters_with_frozen_biases_give_stock_keras_the_trained_model(tmp_path):
    model, stock, path = trained_with_lora(True), seeded_lm(), tmp_path / "a.lora.h5"
    model.backbone.save_lora_weights(path)
    stock.backbone.load_lora_weights(path)
    assert_close(stock.get_weights(), model.get_weights(), 0)
    before = path.read_bytes()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("keras.src.saving.saving_lib.H5IOStore.make", lambda *_: 1 / 0)
        model.backbone.save_lora_weights(path)
    assert path.read_bytes() == before


def test_trained_biases_are_saved_with_the_adapters_and_never_dropped(tmp_path):
    model, path = trained_with_lora(False), tmp_path / "a.lora.h5"
    assert any(weight.name == "bias" and np.any(weight) for weight in model.trainable_weights)
    model.trainable = False
    model.backbone.save_lora_weights(path)
    loaded = kxd.accelerate(seeded_lm())
    loaded.backbone.load_lora_weights(path)
    assert_close(loaded.get_weights(), model.get_weights(), 0)
    with pytest.raises(ValueError, match=r"accelerate\(model\) before load_lora_weights"):
        seeded_lm().backbone.load_lora_weights(path)


def test_adapters_for_more_layers_than_the_model_has_are_not_dropped(tmp_path):
    model, path = kxd.accelerate(backbone()), tmp_path / "a.lora.h5"
    model.enable_lora(2, ["query", "key", "value"])
    model.save_lora_weights(path)
    with pytest.raises(ValueError, match="target_layer_names"):
        backbone(MyBackbone).load_lora_weights(path)


@keras.saving.register_keras_serializable("tests")
class TunedLM(kxd.DistributedXLAModel, nlp.models.GPT2CausalLM):
    pass


@keras.saving.register_keras_serializable("tests")
class TunedClassifier(kxd.DistributedXLAModel, Stock):
    pass


def with_adapters(model):
    model.backbone.enable_lora(rank=2)
    return model


def as_if_trained(model):
    with model.distribute_strategy.scope():
        model.compile(optimizer=keras.optimizers.Adam(0.25))
        model.optimizer.build(model.trainable_weights)
    for variable in (*model.trainable_weights, *model.optimizer.variables):
        variable.assign_add(np.ones(variable.shape, variable.dtype))
    return model


def assert_same_adapters(model, other, folder):
    paths = folder / "one.lora.h5", folder / "other.lora.h5"
    for each, path in zip((model, other), paths, strict=True):
        each.backbone.save_lora_weights(path)
    np.testing.assert_equal(*map(arrays_in, paths))


@pytest.mark.parametrize("saver", ["task", "backbone", "preset", "sharded preset"])
def test_adapters_that_are_saved_after_a_checkpoint_is_loaded_are_the_trained_ones(tmp_path, saver):
    with mirrored().scope():
        model, fresh = (with_adapters(kxd.accelerate(classifier())) for _ in range(2))
    model.backbone.pooled_dense.trainable = True  # The script that loads does not know of this.
    with mirrored().scope():
        for each in (model, fresh):
            each.get_layer("logits").enable_lora(1)
    as_if_trained(model)
    if "preset" in saver:
        model.save_to_preset(tmp_path, max_shard_size=2e-6 if "sharded" in saver else 10)
        fresh.backbone.load_weights(next(tmp_path.glob("model.weights.*")))
        fresh.load_task_weights(tmp_path / "task.weights.h5")
        assert_close(*(m.predict(["the fox"]) for m in (Stock.from_preset(str(tmp_path)), fresh)))
    elif saver == "backbone":
        model.backbone.save_weights(tmp_path / "a.weights.h5")
        model.save_task_weights(tmp_path / "head.weights.h5")
        fresh.backbone.load_weights(tmp_path / "a.weights.h5")
        fresh.load_task_weights(tmp_path / "head.weights.h5")
    else:
        model.save_weights(tmp_path / "a.weights.h5")
        fresh.load_weights(tmp_path / "a.weights.h5")
    assert_close(fresh.get_weights(), model.get_weights(), 0)
    assert_same_adapters(model, fresh, tmp_path)


@pytest.mark.parametrize("kind", ["partly frozen", "LoRA", "QLoRA", "accelerated"])
def test_a_loaded_task_has_its_optimizer_and_its_adapters(tmp_path, kind):
    with mirrored(3).scope():
        model = kxd.accelerate(classifier(Stock if kind == "accelerated" else TunedClassifier))
        if kind == "QLoRA":
            model.backbone.quantize("int8")
        model.backbone.token_embedding.trainable = False
        as_if_trained(model if kind == "partly frozen" else with_adapters(model))
        if kind == "accelerated":
            loaded = pickle.loads(pickle.dumps(model))
        else:
            model.save(tmp_path / "model.keras")
            loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(state_of(loaded), state_of(model), 0)
    assert [w.trainable for w in loaded.weights] == [w.trainable for w in model.weights]
    if kind != "partly frozen":
        assert_same_adapters(model, loaded, tmp_path)


@keras.saving.register_keras_serializable("tests")
class Detector(kxd.DistributedXLAModel, nlp.models.ObjectDetector):
    def __init__(self, **kwargs):
        x = keras.Input((3,))
        outputs = {name: keras.layers.Dense(4)(x) for name in ("bbox_regression", "cls_logits")}
        super().__init__(inputs=x, outputs=outputs, **kwargs)

    def get_config(self):
        return {}


def test_a_task_whose_compile_takes_no_loss_gets_its_loss_and_its_optimizer_back(tmp_path):
    model = Detector()
    model.compile(keras.optimizers.SGD(0.25, 0.9), box_loss="mae")
    model.optimizer.build(model.trainable_weights)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.loss["bbox_regression"] == "mae"
    assert_close(state_of(loaded), state_of(model), 0)


def test_a_loaded_lora_task_trains_on_as_one_device_that_never_stopped(tmp_path):
    def started(cls):
        model = with_adapters(seeded_lm(cls))
        model.compile(optimizer=keras.optimizers.SGD(0.5, 0.9), jit_compile=False)
        fit(model, *TOKENS)
        return model

    oracle = started(nlp.models.GPT2CausalLM)
    with mirrored().scope():
        started(TunedLM).save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(fit(loaded, *TOKENS), fit(oracle, *TOKENS))
    assert_close(state_of(loaded), state_of(oracle))


def test_adapters_are_refused_after_a_load_of_merged_kernels(tmp_path):
    merged, path = tmp_path / "merged.weights.h5", tmp_path / "a.lora.h5"
    as_if_trained(with_adapters(seeded_lm())).save_weights(merged)  # By stock Keras.
    model = trained_with_lora(False)
    model.backbone.save_lora_weights(path)
    before = path.read_bytes()
    with warnings.catch_warnings(action="ignore"):
        model.load_weights(merged)
        early = with_adapters(seeded_lm())
        early.load_weights(merged)
        fit(model, *TOKENS)
        model.save_weights(again := tmp_path / "again.weights.h5")
        later = kxd.accelerate(with_adapters(seeded_lm()))
        later.load_weights(again)
        for each in (model, kxd.accelerate(early), later):
            with pytest.raises(ValueError, match=r"would be empty.*before `enable_lora`"):
                each.backbone.save_lora_weights(path)
    assert path.read_bytes() == before
    on_the_merged = kxd.accelerate(seeded_lm())
    with warnings.catch_warnings(action="ignore"):  # Of the optimizer's state.
        on_the_merged.load_weights(merged)
    with_adapters(on_the_merged).backbone.save_lora_weights(path)
