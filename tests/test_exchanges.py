"""What travels between worker processes, and what happens when they differ or one is lost."""

import numpy as np
import pytest

from tests.cluster import Cluster

pytestmark = [pytest.mark.slow, pytest.mark.versions, pytest.mark.xdist_group("exchanges")]

# The last of these leaves the workers unable to talk.
SCENARIOS = [
    *("order", "loops", "threads", "long_step", "choices", "other_errors"),
    *("rounding", "large_messages"),
    *("surprises", "overlapping", "loaded_on_the_chief", "stuck_bootstrap", "aborted_sum"),
]


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("exchanges"), "exchanges", *SCENARIOS) as cluster:
        return cluster.results()


@pytest.fixture(scope="module")
def survivor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("differences")
    with Cluster(folder, "exchanges", "differences", "stopped_peer") as cluster:
        return cluster.results(1)[0]


def test_blocks_of_any_length_come_in_the_workers_order(workers):
    for worker in workers:
        order = worker["order"]
        assert order["uneven"].tolist() == [[0, 0], [1, 1], [1, 1]]
        assert order["one empty"].tolist() == [[1, 1]]
        assert order["all empty"].shape == (0, 2)
        assert order["short message"].tolist() == [[0], [1]]
        np.testing.assert_array_equal(order["long message"], [np.arange(300), np.arange(1, 301)])


def test_gpu_workers_whose_kernels_round_differently_keep_identical_weights(workers):
    (first, first_unaided), (second, second_unaided) = (one["rounding"] for one in workers)
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(first_unaided, second_unaided)
    np.testing.assert_allclose(first, first_unaided, atol=1e-6)


def test_a_long_message_travels_in_parts_and_one_too_long_is_refused_on_all(workers):
    for worker in workers:
        received, refusal = worker["large_messages"]
        np.testing.assert_equal(received, [np.arange(3000), np.arange(5000)])
        assert "over 20 kB for the predictions" in refusal and "batch size" in refusal


def test_a_loop_exchanges_with_a_worker_that_runs_it_for_the_first_time(workers):
    assert [worker["loops"] for worker in workers] == [[18, 21, 24, 18, 18]] * 2


def test_an_exchange_is_right_when_another_was_foreseen(workers):
    expected = {
        "nan": np.nan,
        "other sum": 4,
        "message": [True],
        "more rows": [4, 5000],
        "fewer rows": [4, 1],
        "large sum": [2**21, 1],
    }
    np.testing.assert_equal([worker["surprises"] for worker in workers], [expected] * 2)


def test_cpu_workers_overlap_on_a_slow_link_and_agree_on_its_speed(workers):
    (fast, _), (slow, _) = workers[0]["overlapping"]
    assert (fast, slow) == ([False, False, True, False], [False, True, True, False])
    assert workers[0]["overlapping"] == workers[1]["overlapping"]


def test_a_custom_loop_does_not_start_from_weights_that_only_the_chief_has(workers):
    for attempts in (worker["loaded_on_the_chief"] for worker in workers):
        errors, are_untouched, weights = zip(*attempts, strict=True)
        assert all("WorkerError" in error and "kernel" in error for error in errors)
        assert all(are_untouched)
        assert weights == ([0, 0], [0.5, 0.5])


def test_steps_leave_no_threads_behind(workers):
    assert all(worker["threads"] < 20 for worker in workers)


def test_a_step_may_take_longer_than_the_timeout(workers):
    assert [worker["long_step"] for worker in workers] == [[4, 4]] * 2


def test_nccl_is_used_only_on_separate_cards_and_not_over_the_users_ring(workers):
    for worker in workers:
        choices = dict(worker["choices"])
        assert "ValueError: NCCL needs a GPU for each replica" in choices.pop("nccl on one card")
        assert choices == {
            "own cards": "nccl",
            "one card": "ring",
            "ring on the strategy": "ring",
            "nccl in the options": "nccl",
        }


def test_errors_that_no_worker_caused_keep_their_names(workers):
    names = [error.split(":")[0] for error in workers[0]["other_errors"]]
    assert names == ["InvalidArgumentError", "UnavailableError"]


def test_a_bootstrap_that_never_ends_raises(workers):
    for worker in workers:
        assert worker["stuck_bootstrap"].startswith("WorkerError: Worker")
        assert "while NCCL was connecting" in worker["stuck_bootstrap"]


def test_a_sum_that_was_aborted_is_not_applied(workers):
    error, weight = workers[0]["aborted_sum"]
    assert error.startswith("WorkerError: Worker 0 lost touch")
    assert weight == [2, 2]


@pytest.mark.parametrize(
    ("case", "first", "second"),
    [
        ("size", "a sum of float32[2]", "a sum of float32[3]"),
        ("shape", "a sum of float32[2 3]", "a sum of float32[3 2]"),
        ("dtype", "a sum of float32[2]", "a sum of float64[2]"),
        ("kind", "a sum of float32[2]", "a gather of rows of float32[]"),
        ("rows", "a gather of rows of float32[4]", "a gather of rows of float32[5]"),
        ("packed", "a sum of float32[2] among others", "a sum of float32[3] among others"),
        ("data", "a sum of float32[2]", "a sum of float32[3]"),
        ("foreseen sum", "a sum of float32[2 2]", "a sum of float32[1 4]"),
        ("foreseen gather", "a gather of rows of float32[2]", "a gather of rows of float32[4]"),
        ("steps", "an exchange of tensors by ring", "a message about the end"),
    ],
)
def test_workers_that_exchange_different_things_are_told_which(survivor, case, first, second):
    error = survivor["differences"][case]
    assert error.startswith("WorkerError: The workers are not exchanging the same thing")
    assert f"worker 0 has {first}, where worker 1 has {second}." in error


def test_a_custom_loop_gives_up_on_a_stopped_worker(survivor):
    assert survivor["stopped_peer"].startswith("WorkerError: Worker 0 lost touch")
    assert "timeout of 3 seconds" in survivor["stopped_peer"]
