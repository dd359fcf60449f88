"""keras-nlp tasks on raw strings."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from tests import support
from tests.support import assert_close, mirrored

nlp = pytest.importorskip("keras_nlp")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::keras_xla_dist.FallbackWarning")]

TEXTS = ["the quick brown fox", "the fox", "brown fox the quick", "quick", "fox fox the"] * 2
LABELS = [0, 1, 0, 1, 1] * 2
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "quick", "brown", "fox"]
SMALL = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 16, "dropout": 0.0}
BERT_TINY = {"num_layers": 2, "num_heads": 2, "hidden_dim": 128, "intermediate_dim": 512}


def classifier(task=nlp.models.BertTextClassifier):
    tokenizer = nlp.models.BertTokenizer(WORDS)
    preprocessor = nlp.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=8)
    backbone = nlp.models.BertBackbone(len(WORDS), max_sequence_length=8, **SMALL)
    return task(backbone=backbone, num_classes=2, preprocessor=preprocessor, dropout=0.0)


def masked_lm(task=nlp.models.BertMaskedLM, vocabulary=None, sizes=SMALL):
    preprocessor = nlp.models.BertMaskedLMPreprocessor(
        nlp.models.BertTokenizer(WORDS),
        sequence_length=8,
        mask_selection_rate=0.5,
        mask_selection_length=3,
    )
    backbone = nlp.models.BertBackbone(vocabulary or len(WORDS), max_sequence_length=8, **sizes)
    return task(backbone=backbone, preprocessor=preprocessor)


def causal_lm(task=nlp.models.GPT2CausalLM):
    tokens = ["<|endoftext|>", *"Ġabcdefghijklmnopqrstuvwxyz", "th", "the"]
    tokenizer = nlp.models.GPT2Tokenizer(
        {token: index for index, token in enumerate(tokens)}, ["t h", "th e"]
    )
    preprocessor = nlp.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=16)
    backbone = nlp.models.GPT2Backbone(len(tokens), max_sequence_length=16, **SMALL)
    return task(backbone=backbone, preprocessor=preprocessor)


def on_replicas(build, stock, how):
    with mirrored().scope():
        keras.utils.set_random_seed(0)
        if how == "accelerate":
            return kxd.accelerate(build())
        return build(type(f"Mixed{stock.__name__}", (kxd.DistributedXLAModel, stock), {}))


def fit(model, *data, epochs=2, batch_size=5):
    return model.fit(*data, batch_size=batch_size, epochs=epochs, shuffle=False, verbose=0).history


@pytest.mark.parametrize(
    ("build", "stock", "data", "how"),
    [
        (classifier, nlp.models.BertTextClassifier, (TEXTS, LABELS), "mixin"),
        (causal_lm, nlp.models.GPT2CausalLM, (TEXTS,), "accelerate"),
    ],
    ids=["classifier", "causal LM"],
)
def test_tasks_train_on_strings_as_on_one_device(build, stock, data, how):
    model = on_replicas(build, stock, how)
    keras.utils.set_random_seed(0)
    oracle = build()
    for each in (model, oracle):
        with each.distribute_strategy.scope():
            each.compile(optimizer=keras.optimizers.SGD(0.1), jit_compile="auto")
    assert_close(fit(model, *data), fit(oracle, *data))
    assert_close(model.get_weights(), oracle.get_weights())
    assert len(kxd.explain(model, *data, batch_size=5).to_dict()["regions"]) >= 2
    if build is causal_lm:
        for each in (model, oracle):
            each.compile(sampler="greedy", jit_compile="auto")
        assert model.generate("the", max_length=8) == oracle.generate("the", max_length=8)


def test_qlora_with_remat_and_accumulation_trains_as_on_one_device():
    def build():
        with keras.RematScope(mode="activations"):
            task = causal_lm()
        task.backbone.quantize("int8")
        task.backbone.enable_lora(rank=2)
        return task

    model = on_replicas(build, None, "accelerate")
    keras.utils.set_random_seed(0)
    oracle = build()
    for each in (model, oracle):
        with each.distribute_strategy.scope():
            each.compile(optimizer=keras.optimizers.SGD(1.0, gradient_accumulation_steps=2))
    start = model.get_weights()
    assert_close(fit(model, TEXTS), fit(oracle, TEXTS))
    assert_close(model.get_weights(), oracle.get_weights())
    for weight, before in zip(model.weights, start, strict=True):
        if not weight.trainable or weight.name == "lora_kernel_b":
            assert np.array_equal(weight, before) != weight.trainable, weight.path


def test_a_bert_tiny_masked_lm_learns_in_float16():
    def build(task=nlp.models.BertMaskedLM):
        return masked_lm(task, 30_522, BERT_TINY)

    keras.config.set_dtype_policy("mixed_float16")
    model = on_replicas(build, nlp.models.BertMaskedLM, "mixin")
    with mirrored().scope():
        model.compile(optimizer=keras.optimizers.Adam(2e-3), jit_compile=True)
    losses = fit(model, TEXTS, epochs=12, batch_size=10)["loss"]
    assert np.isfinite(losses).all() and losses[-1] < 0.75 * losses[0]
    support.assert_replicas_identical(model)


def test_a_task_saves_in_every_way_under_the_strategy(tmp_path):
    model = on_replicas(classifier, None, "accelerate")
    fit(model, TEXTS, LABELS, epochs=1, batch_size=10)
    expected = model.predict(TEXTS, verbose=0)
    with mirrored().scope():
        model.save(tmp_path / "task.keras")
        model.save_weights(tmp_path / "task.weights.h5")
        model.save_to_preset(str(tmp_path / "preset"))
        model.export(tmp_path / "served", verbose=False)
    rebuilt = classifier()
    rebuilt.load_weights(tmp_path / "task.weights.h5")
    from_preset = nlp.models.TextClassifier.from_preset(str(tmp_path / "preset"))
    for loaded in (keras.saving.load_model(tmp_path / "task.keras"), rebuilt, from_preset):
        assert type(loaded) is nlp.models.BertTextClassifier
        assert_close(loaded.predict(TEXTS, verbose=0), expected)
    assert (tmp_path / "served" / "saved_model.pb").exists()


def test_generate_is_compiled_under_a_strategy_and_draws_as_one_device():
    model = on_replicas(causal_lm, None, "accelerate")
    oracle = causal_lm()
    oracle.set_weights(model.get_weights())
    in_xla, stock_step = [], model.generate_step

    def generate_step(*args, **kwargs):
        in_xla.append(tf.__internal__.get_enclosing_xla_context() is not None)
        return stock_step(*args, **kwargs)

    def draw(task):
        return task.generate("the", max_length=16, stop_token_ids=None)

    model.generate_step = generate_step
    for jit_compile in (False, True):
        with mirrored().scope():
            model.compile(sampler=nlp.samplers.RandomSampler(seed=1), jit_compile=jit_compile)
        oracle.compile(sampler=nlp.samplers.RandomSampler(seed=1), jit_compile=jit_compile)
        first = draw(model)
        with mirrored().scope():
            second = draw(model)
        assert [first, second] == [draw(oracle), draw(oracle)]
        assert first != second
        assert set(in_xla) == {jit_compile}
        in_xla.clear()


def test_a_generate_that_xla_cannot_compile_says_so():
    model = on_replicas(causal_lm, None, "accelerate")
    model.generate_step = lambda inputs, stop_token_ids: {
        name: tf.numpy_function(np.copy, [value], value.dtype) for name, value in inputs.items()
    }
    with pytest.warns(kxd.FallbackWarning, match="cannot compile `generate`"):
        assert model.generate("the", max_length=8) == "the"
    model.jit_compile = True
    with pytest.raises(kxd.NotCompilableError, match="cannot compile `generate`"):
        model.generate("the", max_length=8)
