"""Across workers, every row is seen once an epoch, however each of them shuffles."""

import re

import numpy as np
import pytest

from tests import orders, support
from tests.cluster import run_job
from tests.jobs.orders import LENGTHS
from tests.support import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("workers' data")]

SEEDED_HERE = [
    "dataset",
    "in a function",
    "distributed",
    "shuffled before its shard",
    "reshuffling",
]
SENT = ["first batch agrees", "own generator", "generator", "short batch"]
OWN_ENDLESS = ["few", "overlapping", "dataset", "augmented dataset", "PyDataset"]
OWN_ENDLESS += ["long PyDataset", "evaluate", "predict", "without steps", "drawn"]


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("job"), "orders", workers=3)


@pytest.mark.parametrize("kind", SEEDED_HERE + SENT)
def test_every_row_is_seen_once_an_epoch(workers, kind):
    for outcome in (results[kind] for results in workers):
        epochs = np.reshape(outcome["fit"] + outcome["evaluate"], (-1, 32))
        assert len(epochs) == (2 if kind in ("generator", "short batch") else 3)
        assert (np.sort(epochs) == np.sort(orders.Y[:, 0])).all()
        assert kind == "short batch" or (epochs[0] != epochs[1]).any()
        assert bool(outcome["shared"]) == (kind in SENT)


def test_every_row_is_predicted_once(workers):
    for results in workers:
        assert_close(np.sort(results["predict"], 0), np.sort(results["all predictions"], 0))
        assert_close(results["predict"], workers[0]["predict"], 0)


def test_batches_are_not_sent_once_labels_show_that_only_an_augmentation_differs(workers):
    assert [results["augmented"] for results in workers] == [2] * 3


@pytest.mark.parametrize("kind", ["dataset", "reshuffling"])
def test_a_resumed_epoch_has_the_rows_that_were_left(workers, kind):
    for steady, resumed in (results[f"resumed {kind}"] for results in workers):
        assert len(steady) == 64 and resumed == steady[48:]


@pytest.mark.parametrize("kind", ["few", "many", "late", "augmented", "PyDataset"])
def test_endless_data_that_all_workers_have_is_read_in_the_chiefs_order(workers, kind):
    for fitted, evaluated in (results[f"endless {kind}"] for results in workers):
        assert [fitted, evaluated] == workers[0][f"endless {kind}"]
        if kind == "many":
            assert len(set(fitted)) == 320 and len(set(evaluated)) == 160
        elif kind == "late":
            assert fitted + evaluated == [*range(64), *range(32)]
        elif kind == "PyDataset":  # Keras has taken some batches from it to learn their shapes.
            assert set(fitted) == set(range(32))
        else:
            assert (np.sort(np.reshape(fitted + evaluated, (3, 32))) == np.arange(32)).all()


@pytest.mark.parametrize(
    "kind", ["arrays", "shard", "generator", "batch", *(f"endless {name}" for name in OWN_ENDLESS)]
)
def test_workers_with_data_of_their_own_are_refused_before_a_step(workers, kind):
    for outcome, seen in (results[f"own {kind} refused"] for results in workers):
        assert re.match("WorkerError: .*data differ.*distribute_datasets_from_function", outcome)
        assert seen == []


@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_a_py_dataset_may_change_its_length(workers):
    expected = orders.fit_resizing(support.pair()[1], LENGTHS)
    for results in workers:
        assert_close(results["resized"], expected)
