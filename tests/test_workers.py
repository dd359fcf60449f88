"""`fit` across worker processes."""

import itertools
import json
import re
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import (
    matrix,
    support,
    test_batch_norm,
    test_conformance,
    test_data,
    test_random_draws,
    test_sharded_weights,
    test_uneven,
)
from tests.cluster import Cluster, run_job
from tests.jobs import scenarios
from tests.support import assert_close, state_of, train

# One process must run them all, because they share the jobs' results.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("workers")]

CASES = [
    "one row, gathered",
    "ragged",
    "validation_split",
    "simclr",
    "in_a_loop",
    "stateful RNN",
    "the replica's id, read and not used",
]
CALLS_AND_FILES = [
    "mismatches",
    "reading",
    "edge_data",
    "folders",
    "two_threads",
    "load_after_an_error",
]
CHANGES = ["changes_on_the_chief", "changes_elsewhere", "direct_steps", "resuming"]
# Workers, replicas in each, and what they run.
JOBS = {
    "2 workers": (
        2,
        1,
        [
            *CASES,
            *["overflow", "lone_fallback_and_retrace", "callbacks", "text", "rounds", "drawing"],
            *CALLS_AND_FILES,
            *CHANGES,
        ],
    ),
    "3 workers": (
        3,
        1,
        [
            "unequal_shards",
            "uneven_lengths",
            "stray_id",
            "normalising",
            "shuffling",
            "accumulating",
            "sharded",
            "within_a_limit",
            "sharded_loop",
            "frozen_on_the_chief",
            "sharded_weights",
        ],
    ),
    "2 workers of 2": (
        2,
        2,
        ["synchronised batch norm", "steps_per_execution, gathered", "gathering", "sharded"],
    ),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folders, results = {}, {}

    def outcomes(name, scenario):
        if name not in folders:
            folders[name] = tmp_path_factory.mktemp("job")
            workers, replicas, names = JOBS[name]
            results[name] = run_job(folders[name], "scenarios", replicas, *names, workers=workers)
        return [result[scenario] for result in results[name]]

    outcomes.folders = folders
    return outcomes


@pytest.mark.parametrize(
    ("name", "case"),
    [(name, case) for name in JOBS for case in JOBS[name][2] if case in matrix.CASES],
)
def test_every_worker_ends_with_the_weights_and_logs_of_one_device(job, name, case):
    outcomes = job(name, case)
    for outcome in outcomes:
        assert_close(outcome, test_conformance.oracle(case))
        assert_close(outcome, outcomes[0], 0)


def test_workers_agree_on_the_weights_and_the_shuffle(job):
    outcomes = job("3 workers", "shuffling")
    epochs = np.reshape(outcomes[0]["seen"], (4, 24))  # Gathered from all workers' shards.
    assert (np.sort(epochs) == np.arange(24)).all()
    assert (epochs[0] != epochs[1]).any() and (epochs[2] != epochs[3]).any()
    for outcome in outcomes:
        assert_close(outcome["state"], outcomes[0]["state"], 0)


def test_workers_draw_what_one_device_draws(job):
    for outcome in job("2 workers", "drawing"):
        assert_close(outcome, test_random_draws.fitted_alone())


def test_shards_of_unequal_length_are_all_trained_on(job):
    ends = scenarios.SHARD_ENDS
    shards = [np.arange(start, end) for start, end in itertools.pairwise(ends)]
    steps = [np.concatenate([shard[i : i + 2] for shard in shards]) for i in range(0, 11, 2)]
    _, oracle = support.pair()
    for rows in steps * 2:
        oracle.train_on_batch(matrix.X[rows], matrix.Y[rows])
    for outcome in job("3 workers", "unequal_shards"):
        assert_close(outcome["state"], state_of(oracle))


def test_workers_train_on_their_own_lengths_and_an_idle_one_adds_nothing(job):
    _, oracle = support.pair(test_uneven.MODELS["transformer"], loss=test_uneven.LOSS)
    workers = [test_uneven.shards(*shapes) for shapes in scenarios.UNEVEN]
    test_uneven.step_by_hand(oracle, [own[0] for own in workers])
    test_uneven.step_by_hand(oracle, workers[0][1:])
    for state in job("3 workers", "uneven_lengths"):
        assert_close(state, state_of(oracle))


def test_an_id_out_of_range_on_one_worker_stops_all_and_changes_no_weight(job):
    (_, oracle), (ids, y) = support.pair(support.embedding_model), support.token_data()
    train(oracle, (ids[:8], y[:8]))
    for outcome in job("3 workers", "stray_id"):
        for error in outcome["errors"]:
            assert re.match("InvalidArgumentError: .* was given the index 12,", error)
        assert_close(outcome["state"], state_of(oracle))


def test_workers_have_one_devices_moving_statistics(job):
    _, oracle = support.pair(test_batch_norm.normalising, lambda: keras.optimizers.SGD(0.0))
    for rows in (50, 3):
        oracle.train_on_batch(test_batch_norm.X[:rows], test_batch_norm.Y[:rows])
    for state in job("3 workers", "normalising"):
        assert_close(state, state_of(oracle))


def test_the_chiefs_load_replaces_the_sums_that_an_error_left_with_each_worker(job):
    for was_unsettled, saved, state in job("2 workers", "load_after_an_error"):
        assert was_unsettled
        assert_close(state, saved, 0)


def test_tensors_that_are_gathered_together_arrive_bit_for_bit(job):
    for outcome in job("2 workers of 2", "gathering"):
        for step, devices in enumerate(outcome):
            sent = zip(
                *(scenarios.mixed_tensors(replica, step) for replica in range(4)), strict=True
            )
            expected = [(a.shape, a.dtype, a.tobytes()) for a in map(np.concatenate, sent)]
            assert [[(a.shape, a.dtype, a.tobytes()) for a in got] for got in devices] == [
                expected
            ] * 2


def test_an_overflow_on_one_worker_skips_the_step_on_all(job):
    for outcome in job("2 workers", "overflow"):
        assert_close(outcome["after"], outcome["before"], 0)
        assert outcome["scale"] == 2**14


def test_one_worker_may_fall_back_or_trace_again(job):
    _, oracle = support.pair(lambda: scenarios.doubling_model(pinned=False))
    expected = {"history": train(oracle, (matrix.X, matrix.Y)), "state": state_of(oracle)}
    for outcome in job("2 workers", "lone_fallback_and_retrace"):
        assert_close(outcome, expected)
    assert list(map(len, job("2 workers", "warnings of lone_fallback_and_retrace"))) == [0, 1]


def test_only_the_chief_writes_and_all_decide_alike(job):
    chief, other = job("2 workers", "callbacks")
    assert (chief["files"], other["files"]) == (["board", "log.csv", "model.keras"], [])
    assert chief["history"] == other["history"]
    assert_close(chief["history"]["learning_rate"], [0.1, 0.1, 0.05, 0.025])
    assert chief["history"]["replicas_ok"] == [1.0] * 4
    folder = job.folders["2 workers"]
    assert ["Epoch 1/9" in (folder / f"{i}.log").read_text() for i in (0, 1)] == [True, False]
    model = keras.saving.load_model(folder / "worker0" / "model.keras")
    assert model.optimizer.iterations.numpy() == 11
    model.load_weights(folder / "shared.weights.h5")
    assert_close(state_of(model), other["state"], 0)


@pytest.mark.parametrize("name", ["3 workers", "2 workers of 2"])
def test_sharded_state_trains_saves_and_resumes_across_workers(job, name):
    _, oracle = support.pair(scenarios.wide, matrix.adam(clipnorm=1.0))
    train(oracle, epochs=1)
    forget = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: scenarios.forget_momentum(oracle)
    )
    train(oracle, epochs=1, callbacks=[forget])
    for index, outcome in enumerate(job(name, "sharded")):
        assert_close(outcome["state"], state_of(oracle))
        saved = keras.saving.load_model(job.folders[name] / f"sharded{index}.keras")
        assert_close(state_of(saved), outcome["state"], 0)
        assert re.match("WorkerError: .*sharded variable", outcome["lone"])
        assert outcome["files"] == []


def test_sharded_weights_start_as_the_chiefs_and_train_save_and_resume_across_workers(job):
    _, oracle = support.pair(scenarios.with_a_table, matrix.adam(global_clipnorm=1.0))
    born, data = oracle.get_weights(), support.token_data(23, 5, 2001)
    with support.dense_gradients():
        train(oracle, data)
    for index, outcome in enumerate(job("3 workers", "sharded_weights")):
        assert_close(outcome["born"], born, 0)
        assert_close([outcome["state"], outcome["call"]], [state_of(oracle), oracle(data[0])])
        saved = keras.saving.load_model(job.folders["3 workers"] / f"weights{index}.keras")
        assert_close(state_of(saved), outcome["state"], 0)
        assert re.match("(?s)WorkerError: .*sharded variable", outcome["lone"])


def test_a_custom_loop_shards_across_workers_and_an_addition_reaches_every_block(job):
    for outcome in job("3 workers", "sharded_loop"):
        assert_close(outcome["loop"], test_sharded_weights.loop_on_one_device())
        assert_close(outcome["table"], np.full((7, 2), 3.0), 0)


def test_a_custom_loop_refuses_frozen_weights_that_only_the_chief_has_loaded(job):
    for outcome in job("3 workers", "frozen_on_the_chief"):
        assert outcome["steps"][1::2] == ["returned 1.0"] * 2
        assert all(re.match("WorkerError: .*differ before", one) for one in outcome["steps"][::2])


def test_workers_take_one_plan_to_fit_a_limit_and_say_that_it_shards(job):
    _, oracle = support.pair(scenarios.wide, matrix.adam())
    history = train(oracle, support.regression_data(2 * 1025), batch_size=1025, epochs=1)
    outcomes = job("3 workers", "within_a_limit")
    for outcome, warned in zip(
        outcomes, job("3 workers", "warnings of within_a_limit"), strict=True
    ):
        assert_close([outcome["history"], outcome["state"]], [history, state_of(oracle)])
        memory = outcome["memory"]
        assert memory == outcomes[0]["memory"] and memory.total <= memory.limit
        assert memory.plan.shards_optimizer and memory.plan.micro_batches > 1
        assert "Every worker must now join a save" in " ".join(warned)


def test_workers_accumulate_alone_and_any_one_reads_or_saves_one_devices_state(job):
    def make():
        return support.pair(optimizer=matrix.adam(gradient_accumulation_steps=4))[1]

    outcomes, oracle, saved = job("3 workers", "accumulating"), make(), make()
    x, y = support.regression_data()
    train(oracle, (x[:20], y[:20]), batch_size=4, epochs=1)
    saved.optimizer.build(saved.trainable_weights)
    saved.load_weights(job.folders["3 workers"] / "step5.weights.h5")
    assert_close(state_of(saved), state_of(oracle))
    oracle.train_on_batch(x[20:], y[20:])
    train(oracle, epochs=1)
    for outcome in outcomes:
        assert_close(outcome["state"], state_of(oracle))
        assert outcome["bytes"][2] == outcome["bytes"][0] < 0.4 * outcome["bytes"][1]
    states = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: states.append(state_of(oracle))
    )
    train(oracle, batch_size=4, epochs=1, callbacks=[note])
    saved.load_weights(job.folders["3 workers"] / "by a callback.weights.h5")
    assert_close([outcomes[1]["seen"], state_of(saved)], [states[:1], states[4]])
    assert_close([outcome["last state"] for outcome in outcomes], [states[-1]] * 3)


def test_a_steady_step_runs_one_collective_besides_one_for_each_exchange(job):
    for outcome in job("2 workers", "rounds"):
        assert len(outcome["fit"]) == 1 + outcome["exchanges"] > 3
        assert sorted(outcome["evaluate"]) == ["CollectiveGatherV2", "CollectiveReduceV2"]


@pytest.mark.parametrize("build", [support.mlp, scenarios.own_step])
def test_what_the_chief_alone_loads_or_assigns_reaches_all_before_a_step(job, build, tmp_path):
    oracle = scenarios.trained_file(build, path := tmp_path / "start.weights.h5")
    expected = scenarios.change_and_train(oracle, path, is_changer=True)
    chief, other = (outcome[build.__name__] for outcome in job("2 workers", "changes_on_the_chief"))
    assert_close(chief, expected)
    assert_close(other, chief, 0)
    assert job("2 workers", "warnings of changes_on_the_chief") == [[], []]


def test_another_workers_lone_load_is_refused_and_its_assignment_is_replaced(job, tmp_path):
    oracle = scenarios.trained_file(support.mlp, tmp_path / "start.weights.h5")
    for _ in range(2):
        oracle.train_on_batch(matrix.X[:4], matrix.Y[:4])
    for outcome in job("2 workers", "changes_elsewhere"):
        assert re.match("WorkerError: Worker 1 has loaded .* chief alone", outcome["lone load"])
        assert_close(outcome["state"], state_of(oracle))
    warned = job("2 workers", "warnings of changes_elsewhere")
    assert [sum("not on the chief" in text for text in own) for own in warned] == [0, 1]


def test_a_lone_assignment_after_the_last_message_stops_the_step_on_all(job):
    chief, other = job("2 workers", "changes_elsewhere")
    assert re.match("WorkerError: .*only some workers.*on_train_batch_end", chief["late"])
    assert chief["steps"] == other["steps"] == 4


def test_a_steady_step_has_one_message_even_if_all_workers_set_the_rate(job):
    for outcome in job("2 workers", "changes_elsewhere"):
        assert outcome["messages"] == [(1, 1), (1, 1)]


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_direct_train_step_never_starts_from_different_state(job, mode, tmp_path):
    oracle = scenarios.trained_file(support.mlp, tmp_path / "start.weights.h5")
    for rate in (0.02, 0.03, 0.04):
        oracle.optimizer.learning_rate = rate
        oracle.train_on_batch(matrix.X[:8], matrix.Y[:8])
    errors, states = zip(*(own[mode] for own in job("2 workers", "direct_steps")), strict=True)
    # A user's graph on several devices may raise only that it was cancelled.
    assert mode == "graph" or "only some workers have loaded or assigned" in errors[0]
    assert not any(error.startswith("returned") for error in errors)
    assert_close(list(states), [state_of(oracle)] * 2)


def test_every_workers_callbacks_and_metrics_go_on_from_the_chiefs_backup(job):
    for (steady, history), stopped, (resumed, rest) in job("2 workers", "resuming"):
        assert stopped.startswith("Stopped")
        assert_close(resumed, steady, 0)
        assert_close(rest, {name: values[3:] for name, values in history.items()}, 0)


DIFFERENCES = {
    "options": "options differ.*sparse='gather'.*sparse='dense'",
    "layers": "layers differ.*tanh.*relu",
    "loss": "losses differ.*mse.*mae",
    "loss's setting": "losses differ.*1.0.*2.0",
    "epochs": "calls differ.*epochs=1.*epochs=2",
    "batch_size": "data differ.*batch_size=8.*batch_size=9",
    "rows in fit": "data differ.*rows=32.*rows=20",
    "rows in predict": "data differ.*rows=32.*rows=20",
    "values in predict": "data differ.*checksum",
    "rows of a batch": "data differ.*8 rows.*7 rows",
    "length of a stream": "data differ.*no more batches.*8 rows",
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_workers_that_differ_are_told_how(job, difference):
    for outcome in job("2 workers", "mismatches"):
        assert re.match(f"WorkerError: .*{DIFFERENCES[difference]}", outcome[difference])


def test_a_shuffle_keeps_a_datasets_threads_and_copies_no_array(job):
    for outcome in job("2 workers", "reading"):
        assert outcome["on main thread"] == [False] * 6
        assert outcome["memory"] < 0.5  # The order of the rows takes a quarter.


@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_workers_skip_empty_batches_and_weigh_their_shards(job):
    _, oracle = support.pair()
    history = oracle.fit(test_data.stream(8, 16), steps_per_epoch=2, **test_data.QUIET).history
    expected = {"gaps": [history, state_of(oracle)]}
    _, oracle = support.pair(test_data.classifier, loss="sparse_categorical_crossentropy")
    rows = tf.data.Dataset.from_tensor_slices((test_data.X[:17], test_data.LABELS[:17]))
    history = oracle.fit(rows.batch(8), **test_data.WEIGHTED).history
    for outcome in job("2 workers", "edge_data"):
        assert_close(outcome, {**expected, "class_weight": [history, state_of(oracle)]})


def test_all_workers_may_save_to_a_new_folder_that_holds_other_files(job):
    weights, _ = job("2 workers", "folders")
    folder = job.folders["2 workers"] / "new" / "nested"
    assert sorted(path.name for path in folder.glob("notes*")) == ["notes0.txt", "notes1.txt"]
    assert_close(keras.saving.load_model(folder).get_weights(), weights, 0)


def test_a_second_threads_call_is_refused_and_the_first_goes_on(job):
    for (error,), predictions, expected in job("2 workers", "two_threads"):
        assert error.startswith("RuntimeError") and "from one thread" in error
        assert_close(predictions, expected)


def test_a_task_trains_on_raw_text(job):
    from tests import test_keras_nlp as nlp

    keras.utils.set_random_seed(0)
    oracle = nlp.classifier()
    oracle.compile(optimizer=keras.optimizers.SGD(0.1))
    expected = {"history": nlp.fit(oracle, nlp.TEXTS, nlp.LABELS), "state": oracle.get_weights()}
    for outcome in job("2 workers", "text"):
        assert_close(outcome, expected)


def final_weights(folder):
    return [list(np.load(folder / f"weights{index}.npz").values()) for index in (0, 1)]


def run_to_the_end(folder):
    with Cluster(folder, "interrupted") as cluster:
        assert [cluster.wait(0), cluster.wait(1)] == [0, 0], cluster.output(0)
        return cluster.output(0)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steady")
    run_to_the_end(folder)
    return final_weights(folder)


@pytest.mark.parametrize(
    ("signal_name", "when", "survivor", "seconds"),
    [
        ("SIGKILL", "backup", 1, 120),
        ("SIGKILL", "sharded checkpoint", 1, 120),
        ("SIGSTOP", "step", 0, 60),
    ],
)
def test_a_lost_worker_is_noticed_and_a_restart_catches_up(
    tmp_path, uninterrupted, signal_name, when, survivor, seconds
):
    with Cluster(tmp_path, "interrupted", signal_name, when) as cluster:
        assert cluster.wait(survivor) != 0
        assert time.time() - (tmp_path / "interrupted").stat().st_mtime < seconds
        assert "WorkerError: Worker" in cluster.output(survivor), cluster.output(survivor)[-3000:]
    assert keras.saving.load_model(tmp_path / "model.keras").optimizer.iterations.numpy() == 4
    if when == "backup":  # The last case leaves a whole backup, as the launcher's test does.
        assert "step 4\n" not in run_to_the_end(tmp_path)
        assert_close(final_weights(tmp_path), uninterrupted, 0)
    elif "sharded" in when:  # It resumes unsharded, whose sums may round otherwise.
        assert "step 4\n" not in run_to_the_end(tmp_path)
        assert_close(final_weights(tmp_path), uninterrupted)


@pytest.mark.parametrize(("when", "last_step"), [("step", 6), ("backup", 8)])
def test_sigterm_stops_all_at_one_step_and_no_batch_is_applied_twice(
    tmp_path, uninterrupted, when, last_step
):
    with Cluster(tmp_path, "interrupted", "SIGTERM", when) as cluster:
        for index in (0, 1):
            assert cluster.wait(index) == 143, cluster.output(index)[-3000:]
            assert cluster.output(index).rsplit("step ", 1)[1].split()[0] == str(last_step)
    metadata = json.loads((tmp_path / "backup" / "training_metadata.json").read_text())
    assert divmod(last_step, 4) == (metadata["epoch"], metadata["steps_done"])
    if when == "step":  # The test above resumes from an epoch's end.
        output = run_to_the_end(tmp_path)
        assert f"step {last_step}\n" not in output and f"step {last_step + 1}\n" in output
        assert_close(final_weights(tmp_path), uninterrupted, 0)


def test_the_launcher_restarts_a_job_that_lost_a_worker(tmp_path, uninterrupted):
    script = support.ROOT / "tests" / "jobs" / "interrupted.py"
    support.run_python(
        "-m", "keras_xla_dist", "launch", "-n", 2, "--max-restarts", 1, script, tmp_path, "SIGKILL"
    )
    assert (tmp_path / "interrupted").exists()
    assert_close(final_weights(tmp_path), uninterrupted, 0)
