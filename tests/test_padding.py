"""A step that skips its padding gives the results of the full-length step on one device."""

import contextlib
import functools
import json
import warnings
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_xla_dist as kxd
from keras_xla_dist.core.memory.choices import Choice
from keras_xla_dist.core.padding import ladder
from keras_xla_dist.core.run.driver import Driver
from keras_xla_dist.integration.steps import padding
from tests import dry_run, lean, padded, support
from tests.cluster import run_job
from tests.padded import ENTROPY, IDS, LABELS, LENGTH, MASK, TAGS
from tests.support import assert_close, mirrored

pytestmark = [
    pytest.mark.filterwarnings("error::keras_xla_dist.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:Layer .* does not support masking"),
]
slow = pytest.mark.slow
FIT = {"batch_size": 6, "verbose": 0}
WEIGHTS = MASK.astype("float32")


def compiled(build, strategy=None, loss=ENTROPY, jit_compile="auto", optimizer=None, **options):
    """Returns stock Keras's model if there are no options."""
    with (strategy or tf.distribute.get_strategy()).scope():
        keras.utils.set_random_seed(0)
        model = build()
        if options:
            kxd.accelerate(model, distribute_options=kxd.Options(**options))
        model.compile(
            optimizer() if optimizer else keras.optimizers.SGD(0.3, momentum=0.5),
            loss,
            weighted_metrics=[keras.metrics.SparseCategoricalCrossentropy(from_logits=True)],
            jit_compile=bool(options) and jit_compile,
        )
    return model


def outcome(model, data, steps=("fit",)):
    found = {
        "fit": model.fit(**data, **FIT, shuffle=False).history,
        "state": support.state_of(model),
    }
    if "evaluate" in steps:
        found["evaluate"] = model.evaluate(**data, **FIT)
    if "predict" in steps:
        found["predict"] = model.predict(data["x"], **FIT)
    return found


def assert_as_stock(build, data, steps=("fit",), replicas=2, common=None, **options):
    """Returns the lengths of the pieces that ran."""
    common, strategy = common or {}, mirrored(replicas) if replicas else None
    with lean.in_pieces() as lengths:
        model = compiled(build, strategy, **common, **{"skip_padding": True} | options)
        actual = outcome(model, data, steps)
    with support.dense_gradients():
        assert_close(actual, outcome(compiled(build, **common), data, steps))
    support.assert_replicas_identical(model)
    return {own[0] for own in lengths}


def pooled():
    return padded.with_own_mask(padded.masked_mean)


@pytest.mark.versions
def test_a_masked_mean_is_the_same_in_fit_evaluate_and_predict():
    ids = np.where(MASK, IDS, TAGS + 7)  # Ids in the tail may be anything.
    data = {"x": (ids, MASK), "y": LABELS}
    assert assert_as_stock(pooled, data, ("evaluate", "predict")) == {5, 10, 20}


def test_the_tail_is_not_computed():
    def loss(skip):
        with lean.in_pieces():
            model = compiled(padded.with_mask_zero, mirrored(), skip_padding=skip)
            table = model.layers[2].table
            table.assign(np.where(np.arange(LENGTH)[:, None] < 10, table.numpy(), np.nan))
            return model.evaluate(IDS[6:12], LABELS[6:12], verbose=0)[0]

    assert np.isfinite(loss(True)) and np.isnan(loss(False))


@slow
def test_xla_knows_the_constants_that_a_piece_computes_with(tmp_path):
    script = """
import tests.conftest
from tests import padded, test_padding as t
def cubed(x, flags):
    return padded.masked_mean(t.ops.power(x, 3.0), flags)
t.assert_as_stock(lambda: padded.with_own_mask(cubed), {"x": (t.IDS, t.MASK), "y": t.LABELS})
"""
    support.run_python("-c", script, XLA_FLAGS=f"--xla_dump_to={tmp_path}", TF_XLA_FLAGS="")
    programs = [path.read_text() for path in tmp_path.glob("*after_optimizations.txt")]
    assert programs and not any(" power(" in program for program in programs)


def test_a_loss_on_the_answers_needs_no_mask_and_counts_a_weight_far_out_in_the_tail():
    answers = WEIGHTS * (np.arange(LENGTH) > 0)
    answers[6:12] = answers[0]
    answers[7, 17] = 0.5
    data = {"x": IDS[6:], "y": TAGS[6:], "sample_weight": answers[6:]}
    assert assert_as_stock(padded.causal, data) == {5, 10, 20}


def odd_masks():
    mask = MASK.copy()
    mask[0] = mask[0, ::-1]  # Padded on the left.
    mask[1, :3] = 0  # On both sides.
    mask[6, 2:5] = 0
    mask[7] = 0
    mask[8, 8] = 1
    return mask


@slow
@pytest.mark.parametrize("is_causal", [False, True])
def test_left_padding_holes_and_an_empty_row_are_right(is_causal):
    build = functools.partial(padded.with_own_mask, lambda x, _: x, use_causal_mask=is_causal)
    # A query without a key attends to all positions, and these weights make that count.
    data = {"x": (IDS, odd_masks()), "y": TAGS, "sample_weight": WEIGHTS}
    assert assert_as_stock(build, data) >= {5, 20}


def test_a_query_without_a_key_makes_its_row_live_to_the_end():
    def attend(x, flags):
        scores = ops.where(ops.transpose(flags, (0, 2, 1)) > 0, x[..., :1], -1e9)
        return (ops.softmax(scores) @ x)[:, 0]

    build, mask = functools.partial(padded.with_own_mask, attend), MASK[6:12].copy()
    mask[1] = 0
    assert assert_as_stock(build, {"x": (IDS[6:12], mask), "y": LABELS[6:12]}) >= {20}


@slow
def test_labels_that_are_ignored_mark_the_padding():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-100)
    data, results = {"x": IDS, "y": np.where(MASK, TAGS, -100)}, []
    for skip in True, False:
        with lean.in_pieces() as lengths:
            with mirrored().scope():
                keras.utils.set_random_seed(0)
                model = kxd.accelerate(padded.causal(), True, kxd.Options(skip_padding=skip))
                model.compile(keras.optimizers.SGD(0.3), loss)
            results.append(outcome(model, data))
        assert bool(lengths) == skip and len(lengths) != 1
    assert_close(*results)


@slow
def test_the_last_token_is_picked_by_an_index_from_the_batch():
    def last(x, flags):
        places = ops.cast(ops.sum(flags, 1, keepdims=True), "int32")  # One after the mask's end.
        return ops.take_along_axis(x, ops.minimum(places, LENGTH - 1), 1)[:, 0]

    build = functools.partial(padded.with_own_mask, last)
    assert assert_as_stock(build, {"x": (IDS, MASK), "y": LABELS}) == {5, 10, 20}


@slow
def test_rows_that_meet_in_the_loss_are_right():
    def in_batch(labels, vectors):
        return ENTROPY(ops.arange(ops.shape(vectors)[0]), vectors @ ops.transpose(vectors))

    data = {"x": (IDS, MASK), "y": LABELS}
    assert assert_as_stock(pooled, data, common={"loss": in_batch}) == {5, 10, 20}


@slow
def test_rows_that_meet_position_by_position_do_not_use_each_others_lengths():
    def pairs(x, flags):
        return ops.einsum("atd,btd->ab", x, x * flags) @ x[:, 0]

    model = compiled(functools.partial(padded.with_own_mask, pairs), skip_padding=True)
    with pytest.raises(ValueError, match="may read the padding"):
        model.fit((IDS, MASK), LABELS, **FIT)


SETUPS = {
    "no strategy": {"replicas": 0},
    "three replicas, one of them idle": {"replicas": 3, "rows": 8},
    "no XLA": {"common": {"jit_compile": False}},
    "gathered slices, clipped": {
        "sparse": "gather",
        "common": {"optimizer": lambda: keras.optimizers.SGD(0.3, global_clipnorm=0.1)},
    },
    "loss scaling, accumulated": {
        "common": {
            "optimizer": lambda: keras.optimizers.LossScaleOptimizer(
                keras.optimizers.SGD(0.3, gradient_accumulation_steps=2), 64.0
            )
        }
    },
    "overlap": {"overlap": True, "collective": "ring", "bucket_bytes": 0},
    "tiles, recomputed": {"inside": lambda: lean.planned(Choice(1, 4, 1))},
    "in parts": {"inside": lean.in_parts, "blocks": 3},
    "sharded optimizer": {"shard": "optimizer"},
    "sharded weights": {"shard": "weights", "inside": lean.finely_sharded},
}


@slow
@pytest.mark.parametrize("name", SETUPS)
def test_it_works_with_the_other_options(name):
    settings = dict(SETUPS[name])
    rows, blocks = settings.pop("rows", 17), settings.pop("blocks", 1)
    build = functools.partial(padded.with_mask_zero, layers.Identity, blocks=blocks)
    with settings.pop("inside", contextlib.nullcontext)() as plans:
        lengths = assert_as_stock(build, {"x": IDS[:rows], "y": TAGS[:rows]}, **settings)
    assert lengths >= {5, 20}
    assert not isinstance(plans, list) or (plans[0].tiles and plans[0].recomputed)


@slow
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_dropout_draws_what_one_device_draws_at_full_length(policy):
    keras.config.set_dtype_policy(policy)
    build, data = functools.partial(padded.with_mask_zero, dropout=0.3), {"x": IDS, "y": LABELS}
    with lean.in_pieces(), mock.patch.object(ladder, "dealt", wraps=ladder.dealt) as dealt:
        actual = outcome(compiled(build, mirrored(), skip_padding=True), data)
    assert dealt.called
    tolerance = support.TOLERANCE if policy == "float32" else 2**-6
    assert_close(actual, outcome(compiled(build, skip_padding=False), data), tolerance)


@slow
def test_replicas_own_shards_are_skipped_where_they_are():
    def shards(context):
        own = tf.data.Dataset.from_tensor_slices((IDS[:12], LABELS[:12]))
        return own.batch(context.get_per_replica_batch_size(6))

    build = functools.partial(padded.with_mask_zero, dropout=0.3)
    with lean.in_pieces() as lengths:
        model = compiled(build, mirrored(), skip_padding=True)
        model.fit(mirrored().distribute_datasets_from_function(shards), verbose=0)
    whole = compiled(build, skip_padding=False)
    whole.fit(IDS[:12], LABELS[:12], **FIT, shuffle=False)
    assert_close(model.get_weights(), whole.get_weights())
    assert len(lengths) == 3


@slow
def test_workers_deal_their_rows_and_keep_the_order_of_predictions(tmp_path):
    build = functools.partial(padded.with_mask_zero, dropout=0.3)
    expected = outcome(compiled(build, skip_padding=False), {"x": IDS, "y": LABELS}, ["predict"])
    for actual, lengths in run_job(tmp_path, "padding"):
        assert_close(actual, expected)
        assert (5,) in lengths


@slow
@pytest.mark.gpu_path
def test_pieces_suit_gpus():
    with dry_run.gpus("nccl"), dry_run.steady_steps() as steps:
        assert assert_as_stock(pooled, {"x": (IDS, MASK), "y": LABELS}, replicas=3) >= {5}
    dry_run.assert_fit_for_gpus("a masked mean in pieces", steps, may_wait=True)


FAMILIES = """
    BertTextClassifier BertMaskedLM DistilBertTextClassifier RobertaTextClassifier
    DebertaV3TextClassifier GPT2CausalLM LlamaCausalLM GemmaCausalLM QwenCausalLM MistralCausalLM
    Phi3CausalLM BartSeq2SeqLM T5
""".split()


def task(name, strategy=None, **options):
    with (strategy or tf.distribute.get_strategy()).scope():
        keras.utils.set_random_seed(0)
        model = padded.of_keras_hub(name)
        if name.startswith("Llama"):
            model.backbone.enable_lora(2)
        if options:
            kxd.accelerate(model, distribute_options=kxd.Options(**options))
        own = {"loss": ENTROPY, "weighted_metrics": ["accuracy"]} if name == "T5" else {}
        model.compile(keras.optimizers.SGD(0.5), jit_compile=bool(options) and "auto", **own)
    return model


def on_one_batch(model, name):
    data = keras.tree.map_structure(lambda rows: rows[:8], padded.data_for(model, name))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return model.train_on_batch(**data), model.get_weights()


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_keras_hubs_tasks_are_proved_with_their_own_loss_and_metrics(name):
    with lean.in_pieces(ladders=[(1, 1 / 4)]) as lengths:
        actual = on_one_batch(task(name, mirrored(), skip_padding=True), name)
    oracle = task(name)
    oracle.run_eagerly = True
    with support.dense_gradients():
        assert_close(actual, on_one_batch(oracle, name))
    assert min(map(max, lengths)) == 5


@slow
@pytest.mark.parametrize("name", ["FNetTextClassifier", "QwenMoeCausalLM"])
def test_tasks_that_read_their_padding_are_refused(name):
    with pytest.raises(ValueError, match="may read the padding"):
        on_one_batch(task(name, mirrored(), skip_padding=True), name)


def convolved(x, flags):
    return padded.masked_mean(layers.Conv1D(4, 3, padding="same", name="reader")(x), flags)


def normalised_over_time(x, flags):
    return padded.masked_mean(layers.LayerNormalization(1, name="reader")(x), flags)


READERS = {
    "a mean without a mask": lambda x, _: layers.GlobalAveragePooling1D(name="reader")(x),
    "a convolution": convolved,
    "a norm over time": normalised_over_time,
    "the last position": lambda x, _: layers.Lambda(lambda x: x[:, -1], name="reader")(x),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if "last" in name else [slow]) for name in READERS]
)
def test_a_step_that_reads_padding_is_refused_with_its_layer_and_line(name):
    build = functools.partial(padded.with_own_mask, READERS[name])
    model = compiled(build, mirrored(), skip_padding=True)
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"layer 'reader' at .*test_padding.py:\d+ may read the"):
        model.fit((IDS, MASK), LABELS, **FIT)
    assert_close(model.get_weights(), before, 0)


@slow
def test_an_unweighted_metric_and_a_prediction_for_each_position_see_the_padding():
    model = compiled(padded.causal, mirrored(), skip_padding=True)
    with pytest.raises(ValueError, match="returns a value for each position"):
        model.predict(IDS, **FIT)
    with mirrored().scope():
        model.compile("sgd", ENTROPY, metrics=["sparse_categorical_accuracy"])
    with pytest.raises(ValueError, match="may read the padding"):
        model.evaluate(IDS, TAGS, sample_weight=WEIGHTS, **FIT)


@slow
@pytest.mark.parametrize("bad", ["id", "label"])
def test_a_value_out_of_range_in_the_tail_still_raises(bad):
    ids, tags = IDS[6:12].copy(), TAGS[6:12].copy()
    (ids if bad == "id" else tags)[2, -1] = 99
    model = compiled(padded.causal, mirrored(), skip_padding=True)
    before = model.get_weights()
    with lean.in_pieces() as lengths, pytest.raises(tf.errors.InvalidArgumentError, match="99"):
        model.fit(ids, tags, sample_weight=WEIGHTS[6:12], **FIT)
    assert_close(model.get_weights(), before, 0)
    assert max(lengths) == (10,)


def test_by_default_only_a_long_padded_job_skips():
    def wide():
        ids = keras.Input((512,), dtype="int32")
        x = layers.Dense(1024, "tanh")(layers.Embedding(30, 1024, mask_zero=True)(ids))
        return keras.Model(ids, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))

    def verdict(length, steps):
        ids = np.tile((np.arange(512) < length).astype("int32"), (8 * steps, 1))
        return kxd.explain(model, ids, ids[:, 0], batch_size=8, analyze_memory=False)

    model = compiled(wide, mirrored(), skip_padding="auto")
    long, short, full = verdict(64, 500), verdict(64, 1), verdict(512, 500)
    assert long.padding.is_skipped and long.padding.real_share == 1 / 8
    assert "12% of the tokens are real" in str(long) and json.dumps(long.to_dict())
    assert "would not pay" in short.padding.reason and not short.padding.is_skipped
    assert "little or none" in full.padding.reason


def test_a_small_job_spends_nothing_on_a_proof():
    model = compiled(padded.with_mask_zero, mirrored(), skip_padding="auto")
    with mock.patch.object(padding.Skipper, "_proved", side_effect=AssertionError):
        model.evaluate(IDS[:6], LABELS[:6], verbose=0)


@slow
def test_under_a_limit_pieces_hold_fewer_rows():
    def build():
        ids = keras.Input((64,), dtype="int32")
        x = layers.Embedding(30, 64, mask_zero=True)(ids)
        x = layers.Dense(64, "tanh")(layers.Dense(64, "tanh")(x))
        return keras.Model(ids, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))

    ids = (np.arange(64) < np.array([64, 60, 9, 3] * 6)[:, None]).astype("int32")
    free = compiled(build, mirrored(), skip_padding=True)
    roomy = kxd.explain(free, ids, ids[:, 9], batch_size=24).memory
    least = kxd.explain(free, ids, ids[:, 9], batch_size=24, memory_limit=1024).memory.total
    limit = (least + roomy.total) // 2
    model = compiled(build, mirrored(), skip_padding=True, memory_limit=limit)
    oracle = compiled(build)
    with support.dense_gradients():
        for one in model, oracle:
            one.fit(ids, ids[:, 9], batch_size=24, verbose=0)
    assert_close(model.get_weights(), oracle.get_weights())
    with mock.patch.object(Driver, "without_padding", side_effect=AssertionError("Proved again.")):
        report = kxd.explain(model, ids, ids[:, 9], batch_size=24)
    assert report.padding.is_skipped and report.memory.total <= limit < roomy.total
    assert not roomy.is_estimate


def test_rows_are_dealt_so_that_the_replicas_finish_together():
    costs = np.array([9.0, 8, 7, 1, 1, 2])
    hands = ladder.dealt(costs, [3, 3])
    assert sorted(np.concatenate(hands)) == list(range(6))
    assert sorted(costs[hand].sum() for hand in hands) == [12, 16]


@pytest.mark.parametrize("value", [1, "yes", None])
def test_any_other_value_is_refused(value):
    with pytest.raises(ValueError, match=r"Options\(skip_padding='auto'\)"):
        kxd.Options(skip_padding=value)


@slow
def test_the_monitor_counts_real_tokens(capsys):
    model, monitor = compiled(pooled, mirrored(), skip_padding=True), kxd.callbacks.XLAMonitor()
    logs = model.fit((IDS[6:12], MASK[6:12]), LABELS[6:12], callbacks=[monitor], verbose=2).history
    assert_close(logs["tokens_per_second"][0] * logs["step_time_ms"][0], 1000 * MASK[6:12].sum())
    assert "real tokens a second" in capsys.readouterr().out
