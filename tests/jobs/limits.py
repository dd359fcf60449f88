"""Two workers meet limits on memory, or are refused. Each compares itself with one device."""

import sys
from pathlib import Path

import pytest
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()

import keras_xla_dist as kxd  # noqa: E402
from keras_xla_dist.integration.state import sharding  # noqa: E402
from tests import matrix, models, support, test_picks  # noqa: E402
from tests.cluster import save_result  # noqa: E402
from tests.test_memory_limit import FEW, many_wide  # noqa: E402


def limited(limit, build, **settings):
    options = kxd.Options(memory_limit=limit)
    return support.pair(build, strategy=strategy, distribute_options=options, **settings)


def trains_alike(model, oracle, data, rows):
    with support.dense_gradients():
        oracle.jit_compile = False
        histories = [support.train(one, data, batch_size=rows) for one in (model, oracle)]
    support.assert_close(*histories)
    support.assert_close(support.state_of(model), support.state_of(oracle))
    return kxd.explain(model, *data, batch_size=rows).memory


def picks():
    tagger = lambda: test_picks.Tagger(test_picks.before_the_head, 4000)  # noqa: E731
    data = test_picks.tagged(7, 256, 4000)
    assert trains_alike(*limited(test_picks.LIMIT, tagger, loss=None), data, 4).plan.tiles


def towers():
    x = models.Towers.data()
    memory = trains_alike(*limited(3 * 10**6, models.Towers, loss=None), [x], 120)
    assert memory.plan.micro_batches > 1


def refusal():
    model, oracle = limited(10**6, many_wide, optimizer=matrix.adam())
    with pytest.raises(kxd.MemoryLimitError) as error:
        support.train(model, FEW)
    assert not sharding.sharded_state(model)
    least = error.value.least_limit
    assert kxd.explain(model, *FEW, batch_size=8, memory_limit=least).memory.fits
    kxd.accelerate(model, distribute_options=kxd.Options(memory_limit=least))
    assert trains_alike(model, oracle, FEW, 8).plan.shards_weights


if __name__ == "__main__":
    picks(), towers(), refusal()
    save_result(Path(sys.argv[1]), strategy.cluster_resolver.task_id, "done")
