"""`kxd.function` under `ParameterServerStrategy`, with real servers."""

import re

import keras
import pytest
import tensorflow as tf

from tests import support
from tests.cluster import Cluster
from tests.jobs import parameter_server as job
from tests.support import assert_close


@pytest.mark.slow
def test_sharded_embeddings_train_compiled_without_fetching_the_tables(tmp_path):
    with Cluster(tmp_path, "parameter_server", tasks=["chief", "worker", "ps", "ps"]) as cluster:
        (result,) = cluster.results(1)
    variables = job.make_variables()
    step = job.make_step(variables, keras.optimizers.SGD(0.5))
    with support.dense_gradients():
        assert_close(result["losses"], [step(tf.constant(ids)) for ids in job.IDS])
    assert_close(result["values"], [variable.numpy() for variable in variables])
    assert result["shards"] == 7 and result["warnings"] == []

    host = [part["operations"] for part in result["report"]["parts"] if part["kind"] == "host"]
    assert sum(operations.get("ResourceGather", 0) for operations in host) == 6
    assert sum(operations.get("ResourceScatterSub", 0) for operations in host) == 6
    dump = "".join(path.read_text() for path in tmp_path.glob("worker/*before_optimizations.txt"))
    assert re.search(r'dot\(.*op_name="gradient_tape', dump)
    assert "f32[20,4]" not in dump and "f32[40,4]" not in dump
    assert "kxd.function" in result["refusal"]
