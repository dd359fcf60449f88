"""`explain` and the callbacks."""

import csv
import json
import time
import warnings
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from keras_xla_dist.core.run.driver import Driver
from keras_xla_dist.core.run.program import Program
from keras_xla_dist.core.run.trials import Trial
from keras_xla_dist.integration.auto_steps import choose_steps
from tests import matrix, models, support
from tests.support import assert_close, pair, regression_data, state_of, train
from tests.test_fallbacks import CallsPython

X, Y = regression_data()
IDS, _ = support.token_data()


def kinds(report):
    return [part.kind for part in report.parts]


def test_explain_changes_no_state():
    def build():
        return support.sequential(keras.layers.BatchNormalization(), keras.layers.Dropout(0.5))

    model, _ = pair(build, keras.optimizers.Adam, metrics=["mae"])
    train(model)
    variables = model.variables + model.optimizer.variables + model.metrics_variables
    before = [variable.numpy() for variable in variables]
    for step in ("train", "test", "predict"):
        json.dumps(kxd.explain(model, X, Y, batch_size=5, step=step).to_dict())
    assert_close([variable.numpy() for variable in variables], before, 0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("adam, dense", ["xla", "exchange", "xla"]),
        ("loss scaling, gathered", ["xla", "exchange", "xla"]),
        ("add_loss of a sum", ["xla", "exchange", "xla"]),
        ("GAN", ["xla", "exchange", "xla", "exchange", "xla"]),
    ],
)
def test_a_step_has_no_more_cuts_than_it_needs(name, expected):
    from tests.test_conformance import compiled

    case = matrix.CASES[name]
    with support.mirrored().scope():
        model = compiled(case, kxd.accelerate, distribute_options=kxd.Options(**case.options))
    assert kinds(kxd.explain(model, **case.data())) == expected


def test_a_masks_count_is_exchanged_before_the_forward_pass():
    case = matrix.CASES["mask"]
    model, _ = pair(case.model, loss=case.loss)
    regions = kxd.explain(model, **case.data()).to_dict()["regions"]
    assert (
        sum("MatMul" in r["operations"] or "BatchMatMulV2" in r["operations"] for r in regions) == 1
    )


@pytest.mark.parametrize(("rows", "route"), [(12, "dense"), (10_000, "gather")])
def test_the_route_that_moves_fewer_bytes_is_taken(rows, route):
    model, _ = pair(lambda: support.embedding_model(rows))
    report = kxd.explain(model, IDS, Y, batch_size=8)
    table = report.gradients[0]
    assert (table.route, table.dense_bytes, table.gather_bytes) == (route, rows * 12, 20 * 20)
    assert f"sparse, route '{route}'" in str(report)


def test_explain_names_the_cuts_and_gives_advice():
    model, _ = pair(matrix.text_model, distribute_options=kxd.Options(sparse="gather"))
    report = kxd.explain(model, tf.constant(matrix.WORDS), matrix.Y)
    assert kinds(report)[0] == "host" and report.fallbacks == ()
    assert "StringSplitV2" in {cut["operation"] for cut in report.to_dict()["cuts"]}
    assert 'Options(sparse="auto")' in report.advice[0]
    assert max(map(len, str(report).splitlines())) <= 100


def test_layer_names_are_escaped_in_a_notebook():
    model, _ = pair()
    model.name = model.layers[0].name = "<script>"
    with (
        mock.patch.object(model.layers[0], "_open_name_scope", lambda: tf.name_scope("plain")),
        mock.patch.object(model, "_open_name_scope", lambda: tf.name_scope("model")),
    ):
        page = kxd.explain(model, X, Y)._repr_html_()
    assert "<script>" not in page and page.count("&lt;script&gt;") >= 2


def test_explain_says_what_it_needs():
    with pytest.raises(ValueError, match=r"kxd\.accelerate"):
        kxd.explain(support.mlp(), X, Y)
    with pytest.raises(ValueError, match="compile"):
        kxd.explain(kxd.accelerate(support.mlp()), X, Y)


@pytest.mark.versions
def test_the_monitor_reports_once_and_names_the_input_that_changed(capsys):
    model, _ = pair(steps_per_execution=2)
    train(model, (X[:3], Y[:3]), epochs=1)
    history = train(model, batch_size=7, epochs=3, callbacks=[kxd.callbacks.XLAMonitor()])
    output = capsys.readouterr().out
    assert output.count("2 XLA regions, 1 exchange, 0 fallbacks") == 1
    assert "input x changed from float32[3, 4] to float32[7, 4]" in output
    assert history["compilations"] == [2, 2, 2]
    assert history["bytes_exchanged"][0] == 4 * (model.count_params() + 3)
    assert_close(history["examples_per_second"][2] * history["step_time_ms"][2], 6000)


def test_the_monitor_shows_that_a_compilation_is_under_way(capsys):
    run = Program.run
    with mock.patch.object(Program, "run", lambda *args: time.sleep(0.2) or run(*args)):
        train(pair()[0], epochs=1, callbacks=[kxd.callbacks.XLAMonitor(patience=0.05)])
    assert "still compiling" in capsys.readouterr().out


def test_the_callbacks_numbers_reach_files_whatever_their_order(tmp_path):
    from tensorflow.python.summary.summary_iterator import summary_iterator

    writers = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path),
    ]
    ours = [kxd.callbacks.XLAMonitor(), kxd.callbacks.ReplicaCheck(), kxd.callbacks.GradientNorms()]
    history = train(pair()[0], callbacks=writers + ours)
    names = {"step_time_ms", "replicas_ok", "gradient_norm", "skipped_steps"}
    (events,) = (tmp_path / "train").glob("events*")
    tags = {value.tag for event in summary_iterator(str(events)) for value in event.summary.value}
    assert names <= set(history)
    assert names <= set(next(csv.DictReader((tmp_path / "log.csv").read_text().splitlines())))
    assert {f"epoch_{name}" for name in names} <= tags


def test_gradient_norms_are_those_of_the_summed_unscaled_gradient():
    def optimizer():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, clipnorm=0.01), 64.0)

    options = kxd.Options(sparse="gather")
    model, oracle = pair(
        support.embedding_model, optimizer, distribute_options=options, steps_per_execution=2
    )
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((oracle(IDS) - Y) ** 2)
    gradients = [tf.convert_to_tensor(g) for g in tape.gradient(loss, oracle.weights)]
    history = train(
        model, (IDS, Y), batch_size=24, epochs=1, callbacks=[kxd.callbacks.GradientNorms()]
    )
    assert_close(history["gradient_norm"], [tf.linalg.global_norm(gradients)])
    assert_close(history["weight_norm"], [tf.linalg.global_norm(oracle.get_weights())])


@pytest.mark.parametrize(
    ("damage", "words"), [(1.0, "differs on replica 1"), (np.inf, "not finite on replica 1")]
)
def test_replica_check_stops_and_names_the_variable_and_replica(damage, words):
    model, _ = pair(models.Unused)
    model.spare.value.values[1].assign_add([damage, 0.0, 0.0])
    check = kxd.callbacks.ReplicaCheck(every=2)
    history = train(model, callbacks=[check])
    assert model.spare.path in check.problem and words in check.problem
    assert history["replicas_ok"] == [0.0] and model.optimizer.iterations.numpy() == 2


def test_steps_per_execution_runs_several_steps_in_one_call():
    model, _ = pair(steps_per_execution=4)
    with mock.patch.object(Driver, "run_many", autospec=True, side_effect=Driver.run_many) as spy:
        train(model, batch_size=3)
    assert [len(call.args[2]) for call in spy.call_args_list] == [3, 4, 4, 4]


@pytest.mark.versions
def test_steps_per_execution_auto_groups_steps_when_callbacks_are_slow():
    model, oracle = pair(steps_per_execution="auto")
    ends = []
    slow = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: (ends.append(batch), time.sleep(0.02))
    )
    data = regression_data(62)
    assert_close(
        train(model, data, batch_size=2, callbacks=[slow]), train(oracle, data, batch_size=2)
    )
    assert_close(state_of(model), state_of(oracle))
    assert len(ends) < 62


def test_long_steps_are_not_grouped():
    assert [choose_steps(seconds, 0.001) for seconds in (1.0, 0.01, 0.0001)] == [1, 5, 64]


def any_length():
    return support.sequential(keras.layers.GlobalAveragePooling1D(), shape=(None, 1))


def of_length(length):
    return np.ones((2, length, 1), "float32"), Y[:2]


def limited_to(shapes, **settings):
    options = kxd.Options(max_shapes=shapes)
    return pair(any_length, strategy=support.mirrored(1), distribute_options=options, **settings)[0]


def test_explain_does_not_count_against_the_limit_on_shapes():
    model = limited_to(2, jit_compile=True)
    for length in (1, 2, 3):
        kxd.explain(model, *of_length(length))
    history = train(model, of_length(4), callbacks=[kxd.callbacks.XLAMonitor()])
    assert history["compilations"] == [1, 1]


@pytest.mark.parametrize("is_function", [False, True])
def test_what_explain_finds_does_not_reach_the_steps_that_run(is_function):
    model, _ = pair(strategy=tf.distribute.get_strategy())
    train(model, epochs=1, sample_weight=np.ones(24))  # Another trace than the one explained.
    step = kxd.function(lambda x: model(x))
    with mock.patch.object(Trial, "_lowering_error", return_value="Unsupported"):
        assert (step.explain(X) if is_function else kxd.explain(model, X, Y)).fallbacks
    with warnings.catch_warnings(action="error", category=kxd.FallbackWarning):
        step(X) if is_function else train(model, batch_size=24)


@pytest.mark.versions
def test_explain_reports_no_fallback_that_a_guessed_size_would_cause():
    def build():
        convolutions = keras.layers.Conv2D(2, 2), keras.layers.Conv2D(3, 2)
        middle = *convolutions, CallsPython(), keras.layers.Flatten()
        return support.sequential(*middle, shape=(4, 4, 1))

    images = regression_data(features=16)[0].reshape(-1, 4, 4, 1)
    fallbacks = kxd.explain(pair(build)[0], images, Y).fallbacks
    assert {fallback.operation for fallback in fallbacks} == {"EagerPyFunc"}


def past_the_limit():
    model = limited_to(1)
    with pytest.warns(kxd.FallbackWarning, match="shapes"):
        for length in (1, 2):
            train(model, of_length(length))
    return model


@pytest.mark.filterwarnings("ignore::keras_xla_dist.FallbackWarning")
def test_past_the_limit_on_shapes_reports_count_the_step_as_a_fallback(capsys):
    model = past_the_limit()
    train(model, of_length(3), callbacks=[kxd.callbacks.XLAMonitor()])
    assert "0 XLA regions, 0 exchanges, 1 fallback" in capsys.readouterr().out
    report = kxd.explain(model, *of_length(4))
    assert "shapes" in report.fallbacks[0].reason and "FALLBACK" in str(report)
    assert "XLA is off. Use" not in str(report)
    assert kxd.explain(model, *of_length(1)).fallbacks == ()


def test_past_the_limit_on_shapes_every_fit_warns_once():
    model = past_the_limit()
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(3):
            train(model, of_length(3))
    assert [warning.category for warning in caught].count(kxd.FallbackWarning) == 3


def test_the_terminal_gets_sentences_where_history_gets_numbers(capsys):
    ours = [kxd.callbacks.XLAMonitor(), kxd.callbacks.ReplicaCheck(), kxd.callbacks.GradientNorms()]
    with mock.patch.object(tf.config.experimental, "get_memory_info", lambda _: {"peak": 2.5e9}):
        history = train(pair()[0], epochs=1, verbose=1, callbacks=ours)
    output = capsys.readouterr().out
    assert "1 compilation so far, at most 2.5 GB of tensors" in output and "loss: " in output
    for key in "peak_memory_0", "compilations", "skipped_steps", "replicas_ok", "step_time_ms":
        assert key in history and f"{key}:" not in output


def test_explain_leads_with_its_verdict():
    model, _ = pair()
    first = str(kxd.explain(model, X, Y, memory_limit="2 GB")).splitlines()[0]
    assert first.startswith("All arithmetic is compiled. ") and first.endswith("and fits 2 GB.")


@pytest.mark.parametrize(
    ("size", "count"), [("40GB", 40 * 10**9), ("1.5 GiB", 3 * 2**29), ("800mb", 8 * 10**8)]
)
def test_a_limit_may_be_a_size_with_its_unit(size, count):
    assert kxd.Options(memory_limit=size) == kxd.Options(memory_limit=count)


@pytest.mark.parametrize("size", ["40", "40 G", "-1GB", "3B", "lots"])
def test_other_text_is_no_limit(size):
    with pytest.raises(ValueError, match='memory_limit="24GB"'):
        kxd.Options(memory_limit=size)
