"""Proof from XLA's own dump that the arithmetic is compiled and the collectives are not."""

import json
import os
import re

import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from tests import dry_run, support

pytestmark = pytest.mark.xdist_group("dump")

SCRIPT = """
import json, os, sys, tests.conftest
import keras, tensorflow as tf, keras_xla_dist as kxd
from tests import support
from tests.test_custom_loops import make_step, shards

IDS_AND_Y = support.token_data()

def fit(strategy, **settings):
    build, optimizer = support.embedding_model, keras.optimizers.Adam
    model, _ = support.pair(build, optimizer, strategy=strategy, **settings)
    return lambda: support.train(model, support.token_data(), epochs=2)

def loop():
    model, _ = support.pair(optimizer=keras.optimizers.Adam)
    step = kxd.function(make_step(model))
    run = tf.function(lambda batch: support.mirrored().run(step, batch))
    return lambda: [run(batch) for batch in shards()]

def through(make_layer, x):
    def build():
        middle = make_layer(), keras.layers.Flatten()
        return support.sequential(*middle, shape=x.shape[1:], dtype=x.dtype.name)

    model, _ = support.pair(build, strategy=support.mirrored(1))
    return lambda rows: lambda: support.train(model, (x[rows], IDS_AND_Y[1][rows]), epochs=1)

def ring(route):
    return fit(support.mirrored(), distribute_options=kxd.Options(sparse=route, collective="ring"))

central = tf.distribute.experimental.CentralStorageStrategy(["CPU:1", "CPU:2"], "CPU:0")
runs = {
    "dense": ring("dense"), "gather": ring("gather"), "custom loop": loop(),
    "shared memory": fit(support.mirrored()),
    "central storage": fit(central), "one device": fit(tf.distribute.OneDeviceStrategy("CPU:3")),
    "no strategy": fit(tf.distribute.get_strategy()),
    "off": fit(support.mirrored(), jit_compile=False),
}
runs["again"] = runs["gather"]
images = support.regression_data(features=64)[0].reshape(-1, 8, 8, 1)
for name, steps in {
    "random offsets": through(lambda: keras.layers.RandomCrop(4, 4), images),
    "sizes from ids": through(lambda: keras.layers.CategoryEncoding(12), IDS_AND_Y[0]),
}.items():
    runs[name], runs[f"{name}, later"] = steps(slice(8)), steps(slice(8, None))
seen, new = set(), {}
for name, run in runs.items():
    run()
    now = {file for file in os.listdir(sys.argv[1]) if file.endswith("before_optimizations.txt")}
    new[name], seen = sorted(now - seen), now
print(json.dumps(new))
"""


def dumping_to(folder):
    return f"{os.environ['XLA_FLAGS']} --xla_dump_to={folder}"


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    """Returns the text of the modules that XLA compiled during each run."""
    dump = tmp_path_factory.mktemp("dump")
    output = support.run_python("-c", SCRIPT, dump, XLA_FLAGS=dumping_to(dump), TF_XLA_FLAGS="")
    names = json.loads(output.splitlines()[-1])
    return {run: [(dump / name).read_text() for name in names[run]] for run in names}


@pytest.mark.parametrize(
    "run", ["dense", "gather", "custom loop", "central storage", "one device", "no strategy"]
)
@pytest.mark.slow
def test_products_and_the_optimizer_are_compiled_and_collectives_are_not(modules, run):
    text = "".join(modules[run])
    assert re.search(r'dot\(.*op_name="(?!gradient_tape)', text)
    assert re.search(r'dot\(.*op_name="gradient_tape', text)
    assert re.search(r'sqrt\(.*op_name="adam', text)
    assert not re.search(r'all-reduce|all-gather|op_type="Collective', text)


@pytest.mark.slow
def test_only_the_update_is_compiled_for_each_logical_cpu(modules):
    assert (len(modules["shared memory"]), len(modules["gather"])) == (3, 4)
    assert modules["again"] == []


@pytest.mark.parametrize("run", ["random offsets", "sizes from ids"])
@pytest.mark.slow
def test_values_that_xla_would_take_for_constants_cause_no_compilation(modules, run):
    assert modules[run] and modules[f"{run}, later"] == []


@pytest.mark.slow
def test_nothing_is_compiled_when_xla_is_off(modules):
    assert modules["off"] == []


@pytest.mark.parametrize("route", ["dense", "gather"])
@pytest.mark.versions
def test_the_model_on_which_stock_keras_fails_trains(route):
    def compile_in_scope(wrap):
        support.fresh_collective_keys()
        with tf.distribute.MultiWorkerMirroredStrategy().scope():
            model = wrap(support.embedding_model())
            model.compile("adam", "mse", jit_compile=True)
        return model

    data = support.token_data()
    with dry_run.gpus():
        stock = compile_in_scope(lambda model: model)
        stock.jit_compile = True
        with pytest.raises(tf.errors.InvalidArgumentError, match="CollectiveGatherV2"):
            support.train(stock, data)
        options = kxd.Options(sparse=route)
        model = compile_in_scope(lambda model: kxd.accelerate(model, distribute_options=options))
        first, second = support.train(model, data)["loss"]
    assert second < first


CACHED = """
import json, os, sys, warnings, tests.conftest, keras
from tests import support

results = []
for rate in sys.argv[2:]:
    keras.backend.clear_session()
    model, oracle = support.pair(optimizer=lambda: keras.optimizers.SGD(0.1, float(rate)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        support.assert_close(support.train(model), support.train(oracle))
    support.assert_close(support.state_of(model), support.state_of(oracle))
    compiled = [f for f in os.listdir(sys.argv[1]) if f.endswith("before_optimizations.txt")]
    results.append([len(compiled), [str(w.message) for w in caught if "XLA" in str(w.message)]])
print(json.dumps(results))
"""


@pytest.mark.slow
def test_a_cache_serves_all_replicas_and_the_next_process_but_no_other_step(tmp_path):
    cache = tmp_path / "a cache"

    def run(name, *momenta):
        (dump := tmp_path / name).mkdir()
        flags = {
            "XLA_FLAGS": dumping_to(dump),
            "TF_XLA_FLAGS": f'--tf_xla_persistent_cache_directory="{cache}"',
        }
        output = support.run_python("-c", CACHED, dump, *momenta, **flags)
        return json.loads(output.splitlines()[-1])

    assert run("cold", 0.5) == [[2, []]]  # Two regions, on two replicas.
    assert run("warm", 0.5, 0.6) == [[0, []], [1, []]]  # Only the update differs.
    for entry in cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:1000])
    ((_, (warning,)),) = run("damaged", 0.5)
    assert "runs outside XLA" in warning and "cache on disk is damaged" in warning
