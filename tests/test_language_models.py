"""By default, the logits of keras-hub's language models are never whole."""

import inspect
import os

import keras
import numpy as np
import pytest

import keras_xla_dist as kxd
from tests import support
from tests.support import assert_close, mirrored

hub = pytest.importorskip("keras_hub")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::keras_xla_dist.FallbackWarning")]

WORDS, ROWS, LENGTH, WIDTH = 8192, 4, 80, 16  # A replica's logits take 5 MB.
BASES = hub.models.CausalLM, hub.models.MaskedLM, hub.models.Seq2SeqLM
# Their inputs or arguments are more than tokens and sizes.
SPECIAL = "Gemma4AssistantCausalLM", "MoonshineAudioToText", "PaliGemmaCausalLM"
TASKS = {
    name: task
    for name, task in vars(hub.models).items()
    if inspect.isclass(task)
    and issubclass(task, BASES)
    and task.backbone_cls
    and name not in SPECIAL
}
# By the end of an argument's name, the longest first.
SIZES = {
    "vocabulary_size": WORDS,
    "sequence_length": LENGTH,
    "value_heads": 1,
    "heads": 2,
    "head_dim": 8,
    "head_size": 8,
    "layers": 1,
    "experts": 2,
    "top_k": 1,
    "groups": 1,
    "_dim": WIDTH,
    "_size": WIDTH,
    "dropout": 0.0,
}


def built(name, **more):
    """Returns None for a backbone that needs more than sizes, such as a vision encoder."""
    arguments = {}
    for own in list(inspect.signature(TASKS[name].backbone_cls.__init__).parameters.values())[1:]:
        size = next((size for end, size in SIZES.items() if own.name.endswith(end)), None)
        is_needed = own.default is own.empty and own.kind is own.POSITIONAL_OR_KEYWORD
        if is_needed and size is None:
            return None
        if is_needed or own.name in ("dropout", "vocabulary_size", "top_k"):
            arguments[own.name] = size
    return TASKS[name](backbone=TASKS[name].backbone_cls(**arguments | more), preprocessor=None)


def data_for(model):
    generator = np.random.default_rng(0)
    limits = {"token_ids": WORDS, "positions": LENGTH}
    x = {
        name: generator.integers(0, limit, (ROWS, LENGTH), "int32")
        if (limit := next((n for end, n in limits.items() if name.endswith(end)), 0))
        else np.ones((ROWS, LENGTH), "int32")
        for name in model.input
    }
    labels = generator.integers(0, WORDS, (ROWS, LENGTH), "int32")
    return x, labels * (labels % 5 > 0), generator.random((ROWS, LENGTH), "float32")


def tiles_of(model, data, step):
    return kxd.explain(model, *data, ROWS, step, analyze_memory=False).memory.plan.tiles


IN_CI = "BertMaskedLM", "BartSeq2SeqLM", "MixtralCausalLM"


@pytest.mark.parametrize("name", TASKS if os.environ.get("KXD_TEST_SETUPS") == "all" else IN_CI)
def test_a_task_is_tiled_with_its_default_loss_and_metrics(name):
    with mirrored().scope():
        if (model := built(name)) is None:
            pytest.skip("Its backbone needs more than sizes.")
        kxd.accelerate(model)
    assert tiles_of(model, data_for(model), "train") and tiles_of(model, data_for(model), "test")


def with_adapters(model, quantised=False):
    if quantised:
        model.backbone.quantize("int8")
    model.backbone.enable_lora(2)
    return model


def smoothed(labels, logits):
    one_hot = keras.ops.one_hot(keras.ops.cast(labels, "int32"), WORDS)
    return keras.losses.categorical_crossentropy(one_hot, logits, True, label_smoothing=0.1)


IGNORING = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
VARIANTS = {
    "untied, ignore_class": (lambda: built("LlamaCausalLM"), IGNORING),
    "tied, capped, smoothed": (lambda: built("GemmaCausalLM", final_logit_soft_cap=3.0), smoothed),
    "quantised, LoRA": (lambda: with_adapters(built("GPT2CausalLM"), quantised=True), "auto"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_tiles_give_one_devices_weights_and_logs_under_a_loss_scale(name):
    def optimizer():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5), 64.0)

    model, oracle = support.pair(VARIANTS[name][0], optimizer, VARIANTS[name][1])
    data, oracle.run_eagerly = data_for(model), True
    with support.dense_gradients():
        histories = [
            one.fit(*data[:2], ROWS, data[2], epochs=2, verbose=0) for one in (model, oracle)
        ]
    assert_close(*(one.history for one in histories))
    assert_close(model.get_weights(), oracle.get_weights())
    assert tiles_of(model, data, "train")


def test_tiles_make_no_copy_of_a_tied_table():
    with mirrored().scope():
        model = kxd.accelerate(with_adapters(built("GPT2CausalLM", hidden_dim=512)))
        model.compile()
    memory = kxd.explain(model, *data_for(model), ROWS, "test").memory
    assert memory.plan.tiles and memory.temporaries < 4 * WORDS * 512 / 2


def test_keras_own_remat_works_on_whole_blocks_and_gathers_nothing():
    def report(mode):
        with mirrored().scope(), keras.RematScope(mode):
            model = kxd.accelerate(with_adapters(built("LlamaCausalLM")))
            model.compile()
        return kxd.explain(model, *data_for(model), ROWS, analyze_memory=False)

    plain, recomputed = report(None), report("full")
    assert recomputed.memory.plan.recomputed and not plain.memory.plan.recomputed
    assert recomputed.bytes_per_step == plain.bytes_per_step
