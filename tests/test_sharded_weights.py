"""`Options(shard="weights")` and `kxd.sharded` against one device, in training and in files."""

import contextlib
import functools
import gc
import tracemalloc
import weakref
import zipfile
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_xla_dist as kxd
from keras_xla_dist.core.comm.transport import Transport
from keras_xla_dist.core.passes import units
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.run.functions import RegionFunction
from keras_xla_dist.core.variables.sharded import ShardedVariable
from keras_xla_dist.model import engine_of
from tests import dry_run, lean, matrix, support, test_sharding
from tests.support import assert_close, mirrored, state_of, train
from tests.test_cut_properties import seeded

pytestmark = pytest.mark.filterwarnings("error::keras_xla_dist.FallbackWarning")
WEIGHTS = kxd.Options(shard="weights")
X, Y = support.regression_data()
Dense = keras.layers.Dense


@pytest.fixture(autouse=True)
def _finely_sharded():
    with lean.finely_sharded():
        yield


def deep(widths=(13, 13, 7), **settings):
    return support.sequential(*(Dense(width, "tanh", **settings) for width in widths))


def born(build=deep, optimizer=matrix.OPTIMIZERS["adam"], replicas=3, **settings):
    """Returns a model that was made sharded, and its stock twin on one device."""
    models = []
    for scope, wrap in (kxd.sharded(mirrored(replicas)), kxd.accelerate), (None, None):
        with scope or contextlib.nullcontext():
            keras.utils.set_random_seed(0)
            models.append(wrap(build()) if wrap else build())
            models[-1].compile(optimizer(), "mse", **(settings if wrap else {}))
    return models


def assert_trains_alike(model, oracle, data=None, tolerance=support.TOLERANCE, **arguments):
    with support.dense_gradients():
        expected = train(oracle, data, **arguments)
    assert_close(train(model, data, **arguments), expected, tolerance)
    assert_close(state_of(model), state_of(oracle), tolerance)
    assert any(isinstance(weight.value, ShardedVariable) for weight in model.weights)


@contextlib.contextmanager
def traffic():
    """Gives a list of the shapes and dtypes that the first replica hands to eager exchanges."""
    sent, exchange = [], Transport.exchange

    def watched(transport, loads, *rest):
        if tf.executing_eagerly():
            sent.extend((tuple(t.shape), t.dtype) for t in tf.nest.flatten(loads[0]))
        return exchange(transport, loads, *rest)

    with mock.patch.object(Transport, "exchange", watched):
        yield sent


def bytes_in(sent):
    return sum(int(np.prod(shape)) * dtype.size for shape, dtype in sent)


@pytest.mark.versions
def test_variables_are_born_in_blocks_with_the_values_of_the_same_seed():
    model, oracle = born()
    assert_close(model.get_weights(), oracle.get_weights(), 0)
    blocks = model.layers[1].kernel.value.values
    assert [block.numpy().shape for block in blocks] == [(5, 13), (5, 13), (3, 13)]
    assert [block.device[-1] for block in blocks] == ["1", "2", "3"]
    assert engine_of(model).options.shard == "weights"
    assert_trains_alike(model, oracle, epochs=1)
    assert isinstance(model.optimizer.variables[2].value, ShardedVariable)
    assert_close(model(X), oracle(X))


@pytest.mark.slow
@pytest.mark.parametrize("name", test_sharding.OPTIMIZERS)
def test_every_optimizer_trains_sharded_weights_as_on_one_device(name):
    replicas, gpu_like = [(3, True), (5, False), (2, False)][
        list(test_sharding.OPTIMIZERS).index(name) % 3
    ]
    with dry_run.gpus() if gpu_like else contextlib.nullcontext():
        optimizer = test_sharding.OPTIMIZERS[name]
        model, oracle = born(test_sharding.uneven, optimizer, replicas, jit_compile=False)
        oracle.optimizer.build(oracle.trainable_weights)
        assert_trains_alike(model, oracle)


class Wired(keras.Model):
    """Uses its matrices in any order, some twice, and with links that skip others."""

    def __init__(self, wiring, width):
        super().__init__()
        self.wiring, self.first, self.last = wiring, Dense(width), Dense(2)
        penalties = None, keras.regularizers.L2(0.1), None
        self.inner = [Dense(width, kernel_regularizer=penalty) for penalty in penalties]
        self.inner[2].trainable = False
        for layer in self.inner:
            layer.build((None, width))

    def call(self, x):
        values = [self.first(x)]
        for layer, source in self.wiring:
            values.append(tf.tanh(self.inner[layer](values[-1])) + values[source % len(values)])
        return self.last(values[-1] + 0 * sum(tf.reduce_mean(one.weights[0]) for one in self.inner))


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
@seeded(4)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5)), min_size=2, max_size=5),
    st.sampled_from([5, 9, 10, 13]),  # Each leaves a block for every replica.
    st.sampled_from([2, 3, 5]),
    st.sampled_from([None, lean.RECOMPUTED]),
)
def test_any_wiring_trains_in_stages_as_on_one_device(jit_compile, wiring, width, replicas, plan):
    def build():
        model = Wired(tuple(wiring), width)
        model(X[:1])
        return model

    model, oracle = born(build, matrix.sgd(global_clipnorm=0.5), replicas, jit_compile=jit_compile)
    with lean.planned(plan) if plan else contextlib.nullcontext():
        assert_trains_alike(model, oracle, (X[:11], Y[:11]), epochs=1)


@seeded(200)
@given(
    st.lists(st.integers(1, 99), max_size=3),
    st.lists(st.integers(100, 999), min_size=1, max_size=7, unique=True),
    st.integers(20, 40),
)
def test_units_are_small_and_repeat_with_the_layers(start, layer, count):
    sizes = start + layer * count
    found = units.units_of(sizes, 2**26)
    assert found == sorted(found) and len(found) == len(sizes)
    contents = [
        tuple(size for size, own in zip(sizes, found, strict=True) if own == unit)
        for unit in range(found[-1] + 1)
    ]
    assert max(map(sum, contents)) <= sum(sizes) / 8
    assert len(set(contents)) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("plan", [None, lean.RECOMPUTED], ids=["plain", "recomputed"])
def test_few_weights_are_whole_at_a_time_and_like_stages_compile_once(plan):
    model, oracle = born(lambda: deep([64, 32, 16] * 11), matrix.sgd(), 2)
    gathered, most, compiled = [], 0, []
    exchange, call = Transport.exchange, RegionFunction.__call__

    def watched(transport, loads, *rest):
        received = exchange(transport, loads, *rest)
        gathered.extend(map(weakref.ref, received[0].stacks))
        return received

    def counted(function, arguments):
        nonlocal most
        gc.collect(0)
        most = max(most, sum(one() is not None for one in gathered))
        compiled.extend([function.name] if function._region.lane is Lane.XLA else [])
        return call(function, arguments)

    with (
        mock.patch.object(Transport, "exchange", watched),
        mock.patch.object(RegionFunction, "__call__", counted),
        # Or so small an update would stay whole.
        mock.patch.multiple(lean.repeated, _CPU_LAUNCH=1, _FEWEST_KERNELS=6),
        lean.planned(plan) if plan else contextlib.nullcontext([]) as plans,
    ):
        assert_trains_alike(model, oracle, (X[:8], Y[:8]), epochs=1)
    assert all(one.recomputed > 0.3 for one in plans)
    assert len(gathered) >= 22  # For the forward pass, and again for the backward pass.
    assert most == 2  # The one in use, and the next.
    assert len(compiled) >= 2 * 3 * 11 and len(set(compiled)) <= len(compiled) / 5


@pytest.mark.slow
def test_a_steady_step_gathers_one_unit_ahead_and_suits_gpus():
    with dry_run.gpus("nccl"), dry_run.steady_steps() as steps:
        model, oracle = born(lambda: deep([12] * 5))
        assert_trains_alike(model, oracle, batch_size=6, epochs=1)
    dry_run.assert_fit_for_gpus("sharded weights", steps)
    nodes = {node.name: node for node in steps[0].graph.node if node.device.endswith(":1")}

    def compiled_before(node, known={}):  # noqa: B006
        if node.name not in known:
            names = (name.lstrip("^").partition(":")[0] for name in node.input)
            known[node.name] = set().union(
                *(compiled_before(nodes[n]) for n in names if n in nodes)
            )
            known[node.name] |= {node.name} if dry_run.is_compiled(node) else set()
        return known[node.name]

    waits = sorted(len(compiled_before(n)) for n in nodes.values() if dry_run.is_collective(n))
    assert len(set(waits)) >= 8  # They do not all start with the step.


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "size"), [("mixed_bfloat16", 2), ("int8", 1)])
def test_weights_travel_in_few_bytes(kind, size):
    def build():
        model = deep([60, 60], dtype=None if kind == "int8" else kind)
        if kind == "int8":
            model.layers[1].quantize(kind)
            model.layers[1].enable_lora(2)
        return model

    with dry_run.gpus("nccl"):
        model, oracle = born(build, matrix.sgd())
        with traffic() as sent:
            assert_close(
                model.predict(X[:6], verbose=0), oracle(X[:6]), 2e-2 if size == 2 else 1e-5
            )
        assert bytes_in(s for s in sent if s[1] == tf.int64) == pytest.approx(3600 * size / 3, 0.1)
        assert_trains_alike(model, oracle, tolerance=2e-2 if size == 2 else 1e-5, epochs=1)
    assert isinstance(model.layers[1]._kernel.value, ShardedVariable)


def packed_int4():
    model = deep([16, 16])
    model.layers[1].quantize("int4")
    return model


def with_a_constraint():
    middle = keras.layers.Conv1D(7, 2), Dense(6, kernel_constraint="max_norm")
    return support.sequential(keras.layers.Reshape((4, 1)), *middle, keras.layers.Flatten())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "options", "tolerance"),
    [
        (packed_int4, {}, 1e-5),
        (with_a_constraint, {"clip": "before_sum"}, 1e-5),
        (deep, {"compression": "float16", "collective": "ring"}, 2e-2),
    ],
    ids=["int4", "constraint", "compression"],
)
def test_other_weights_and_options_train_as_on_one_device(build, options, tolerance):
    options = kxd.Options(**options)
    model, oracle = born(build, matrix.sgd(clipnorm=1e3), distribute_options=options)
    assert_trains_alike(model, oracle, tolerance=tolerance, epochs=1)


class LazyAdagrad(keras.optimizers.Optimizer):
    """Takes slices, and touches only their rows."""

    def build(self, variables):
        super().build(variables)
        self.sums = [self.add_variable_from_reference(one, "sum") for one in variables]

    def update_step(self, gradient, variable, learning_rate):
        total = self.sums[self._get_variable_index(variable)]
        if not isinstance(gradient, tf.IndexedSlices):
            gradient = tf.IndexedSlices(gradient, tf.range(variable.shape[0]))
        rows = tf.gather(total, gradient.indices) + gradient.values**2
        self.assign(total, tf.IndexedSlices(rows, gradient.indices))
        change = learning_rate * gradient.values / tf.sqrt(rows + 1)
        self.assign_sub(variable, tf.IndexedSlices(change, gradient.indices))


@pytest.mark.parametrize(
    ("optimizer", "replicas"),
    [
        (matrix.adam(), 3),
        pytest.param(matrix.sgd(), 2, marks=pytest.mark.slow),
        pytest.param(lambda: LazyAdagrad(0.1), 5, marks=pytest.mark.slow),
    ],
    ids=["adam", "sgd", "lazy"],
)
def test_a_table_sends_only_its_distinct_rows(optimizer, replicas):
    ids, y = support.token_data(11)
    ids = np.where(ids > 8, 10_000 - ids, ids)  # Most are the first replica's.
    jit_compile = replicas != 5 and "auto"  # Slices of any number are updated outside XLA.
    model, oracle = born(
        lambda: support.embedding_model(10_001), optimizer, replicas, jit_compile=jit_compile
    )
    with traffic() as sent:
        assert_trains_alike(model, oracle, (ids, y))
    assert ((len(np.unique(ids[:8])), 3), tf.float32) in sent
    assert bytes_in(sent) < 10_001 * 3 * 4 / 20
    assert_close(model.predict(ids, verbose=0), oracle(ids))
    before = model.get_weights()
    with pytest.raises(tf.errors.InvalidArgumentError, match="10001"):
        model.train_on_batch(np.maximum(ids, 10_001 * np.eye(11, 5, -9, "int32"))[3:], y[3:])
    assert_close(model.get_weights(), before, 0)


@pytest.mark.slow
def test_a_sharded_table_suits_gpus():
    with dry_run.gpus("nccl"), dry_run.steady_steps() as steps:
        model, oracle = born(lambda: support.embedding_model(999))
        assert_trains_alike(model, oracle, support.token_data(), batch_size=6, epochs=1)
    dry_run.assert_fit_for_gpus("sharded table", steps, may_wait=True)  # For the distinct ids.


@pytest.mark.slow
@pytest.mark.parametrize("width", [4, 3])
def test_a_sharded_table_of_int8_stays_on_its_gpu(width):
    def build():
        table = keras.layers.Embedding(999, width)
        model = support.sequential(table, keras.layers.Flatten(), shape=(5,), dtype="int32")
        table.quantize("int8")
        return model

    with dry_run.gpus("nccl"), dry_run.steady_steps() as steps:
        model, oracle = born(build)
        assert_trains_alike(model, oracle, support.token_data(vocabulary=999), batch_size=6)
    assert isinstance(model.layers[0]._embeddings.value, ShardedVariable)
    dry_run.assert_fit_for_gpus(f"sharded table of int8, {width} wide", steps, may_wait=True)


def test_files_are_keras_own_and_resume_on_other_replicas(tmp_path):
    model, oracle = born(jit_compile=False)
    assert_trains_alike(model, oracle, epochs=1)
    model.save(tmp_path / "model.keras")
    assert_close(state_of(keras.saving.load_model(tmp_path / "model.keras")), state_of(model), 0)
    with kxd.sharded(mirrored(2)):
        model = kxd.accelerate(keras.saving.load_model(tmp_path / "model.keras"), False)
    assert_trains_alike(model, oracle, epochs=1)
    model.save_weights(tmp_path / "state.weights.h5")
    model, _ = support.pair(deep, matrix.OPTIMIZERS["adam"], jit_compile=False)
    model.load_weights(tmp_path / "state.weights.h5")
    assert_close(state_of(model), state_of(oracle))


@pytest.mark.slow
def test_saving_and_loading_hold_few_tensors_on_the_host(tmp_path):
    model, _ = born(lambda: deep([512] * 16), replicas=2)
    with kxd.sharded(mirrored(2)):
        model.optimizer.build(model.trainable_weights)
    whole, weights = tmp_path / "model.keras", tmp_path / "state.weights.h5"

    def load_model(path):
        with kxd.sharded(mirrored(2)):
            keras.saving.load_model(path)

    for action, path in (
        (model.save, whole),
        (model.save_weights, weights),
        (model.load_weights, weights),
        (model.load_weights, whole),
        (load_model, whole),
    ):
        tracemalloc.start()  # It sees NumPy's arrays and the files' buffers.
        with mock.patch.object(zipfile.ZipExtFile, "MAX_SEEK_READ", 2**20):  # Else 16 MB at a time.
            action(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 6 * 2**20 < path.stat().st_size / 7, action


@pytest.mark.slow
def test_the_option_shards_and_joins_weights_that_exist_for_all_models_that_share_them(tmp_path):
    model, oracle = support.pair(deep, matrix.OPTIMIZERS["adam"], jit_compile=False)
    with mirrored().scope():
        part = kxd.accelerate(keras.Sequential([keras.Input((4,)), model.layers[0]]), False)
    stale = tf.function(lambda x: model(x))
    stale(X), part.predict(X, verbose=0), train(model), train(oracle)
    kxd.accelerate(model, False, WEIGHTS)
    assert_trains_alike(model, oracle)
    assert_close(part.predict(X, verbose=0), oracle.layers[0](X))
    with pytest.raises(tf.errors.OpError):
        stale(X)
    with pytest.raises(tf.errors.OpError, match=r"is sharded, so a `tf\.function` of your own"):
        tf.function(lambda x: model(x))(X)
    model.set_weights([weight * 0.5 for weight in model.get_weights()])
    oracle.set_weights([weight * 0.5 for weight in oracle.get_weights()])
    model.export(tmp_path / "export", verbose=False)
    exported = tf.saved_model.load(tmp_path / "export")
    assert_close(exported.serve(X), oracle(X))
    model.run_eagerly = True
    assert_trains_alike(model, oracle, epochs=1)
    kxd.accelerate(model, False, kxd.Options()).run_eagerly = False
    assert not any(isinstance(weight.value, ShardedVariable) for weight in model.weights)
    assert_close(train(model), train(oracle))


@pytest.mark.slow
def test_a_model_that_is_built_by_fit_is_never_whole():
    with kxd.sharded(mirrored(3)):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([Dense(13, "tanh"), Dense(2)])
    with mirrored(3).scope():
        kxd.accelerate(model).compile("adam", "mse", jit_compile=False)
    keras.utils.set_random_seed(0)
    oracle = keras.Sequential([Dense(13, "tanh"), Dense(2)])
    oracle.compile("adam", "mse")
    with mock.patch("keras_xla_dist.core.variables.creation.retire", side_effect=AssertionError):
        assert_trains_alike(model, oracle)


def test_a_mixin_that_was_never_compiled_predicts_in_stages():
    class Network(kxd.DistributedXLAModel, keras.Sequential):
        pass

    with kxd.sharded(mirrored()):
        model = Network([keras.Input((4,)), *(Dense(8) for _ in range(4))])
    report = kxd.explain(model, X, step="predict", analyze_memory=False)
    assert sum(part.summary == "weights" for part in report.parts) == 3


def custom_loop(scope, strategy, wrap):
    with scope:
        keras.utils.set_random_seed(0)
        model = support.embedding_model(101)
        optimizer = keras.optimizers.AdamW(0.05, global_clipnorm=0.5)
        mixer = tf.Variable(np.arange(12, dtype="float32").reshape(2, 6) / 12)

    def step(ids, y):
        variables = [*model.trainable_weights, mixer]
        with tf.GradientTape() as tape:
            errors = tf.reduce_mean(((model(ids) - y) @ mixer) ** 2, 1)
            loss = tf.nn.compute_average_loss(errors, global_batch_size=6)
            loss += tf.nn.scale_regularization_loss(0.1 * tf.nn.l2_loss(mixer))
        optimizer.apply(tape.gradient(loss, variables), variables)
        return loss

    dataset = tf.data.Dataset.from_tensor_slices(support.token_data(12)).batch(6).repeat(2)
    step, batches = wrap(step), strategy.experimental_distribute_dataset(dataset)
    losses = [float(strategy.reduce("SUM", strategy.run(step, batch), None)) for batch in batches]
    return [losses, [v.numpy() for v in (*model.weights, mixer, *optimizer.variables)]], optimizer


@functools.cache
def loop_on_one_device():
    with support.dense_gradients():
        return custom_loop(contextlib.nullcontext(), tf.distribute.get_strategy(), lambda f: f)[0]


@pytest.mark.parametrize("replicas", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_a_custom_loop_shards_too(replicas):
    strategy = mirrored(replicas)
    actual, optimizer = custom_loop(kxd.sharded(strategy), strategy, kxd.function)
    assert_close(actual, loop_on_one_device())
    assert isinstance(optimizer.variables[2].value, ShardedVariable)


def test_partial_writes_do_what_they_do_to_a_whole_variable():
    def write(table):
        table.scatter_update(tf.IndexedSlices(tf.range(9.0)[:, None] * [1, 2], [4, 0, 4] * 3))
        table.scatter_sub(tf.IndexedSlices(tf.ones((2, 2)), [1, 1]))
        table.scatter_nd_add([[2, 1]], [7.0])
        table[3:, 0].assign([-1.0, -2.0])

    with kxd.sharded(mirrored(3)):
        eager, stepped = (tf.Variable(tf.ones((5, 2)), trainable=False) for _ in range(2))
    write(whole := tf.Variable(tf.ones((5, 2)))), write(eager)
    mirrored(3).run(kxd.function(lambda: write(stepped)))
    assert_close([eager.numpy(), stepped.numpy()], [whole.numpy()] * 2, 0)


def test_what_cannot_shard_says_why_before_any_weight_changes():
    central = tf.distribute.experimental.CentralStorageStrategy(["CPU:1", "CPU:2"], "CPU:0")
    with pytest.raises(ValueError, match="cannot be sharded under `CentralStorageStrategy`"):
        kxd.sharded(central).__enter__()
    with pytest.raises(TypeError, match="takes a strategy"):
        kxd.sharded("mirrored").__enter__()
    with pytest.raises(ValueError, match=r"no sharded variable.*kxd\.sharded"):
        mirrored().run(kxd.function(lambda x: x * 2, distribute_options=WEIGHTS), (X,))
    with kxd.sharded(mirrored()):
        table = tf.Variable(tf.ones((4, 4)), name="table")
    with pytest.raises(ValueError, match=r"'table:0' cannot be sharded.*differs between replicas"):
        mirrored().run(kxd.function(lambda x: table.assign(x).read_value()), (X[:4],))
    assert_close(table.numpy(), np.ones((4, 4)), 0)


@pytest.mark.slow
def test_a_failed_check_on_one_replica_changes_no_block():
    from tests.test_failures import fragile

    model, oracle = born(fragile)
    poisoned = np.concatenate([X[:8], X[8:9] + 1e3])
    for _ in range(12):
        with pytest.raises(tf.errors.InvalidArgumentError, match="the card is full"):
            model.train_on_batch(poisoned, Y[:9])
        model.train_on_batch(X[:9], Y[:9]), oracle.train_on_batch(X[:9], Y[:9])
    assert_close(state_of(model), state_of(oracle))


@pytest.mark.slow
def test_the_planner_shards_the_weights_when_nothing_else_fits_and_explain_shows_it():
    def build():
        return deep([96] * 16)

    model, oracle = support.pair(build, matrix.OPTIMIZERS["adam"], strategy=mirrored(3))
    whole = 4 * model.count_params()
    roomy = kxd.explain(model, X, Y, batch_size=8, memory_limit=4 * whole, analyze_memory=False)
    assert roomy.memory.plan.shards_optimizer and not roomy.memory.plan.shards_weights
    kxd.accelerate(model, distribute_options=kxd.Options(memory_limit=2 * whole))
    with pytest.warns(kxd.MemoryPlanWarning, match="The weights are sharded"):
        assert_trains_alike(model, oracle, epochs=1)
    report = kxd.explain(model, X, Y, batch_size=8)
    memory = report.memory
    assert memory.fits and memory.plan.shards_weights and len(memory.sharded) == 17
    assert max(memory.weights, memory.gradients, memory.optimizer / 2) < 0.35 * whole
    # Of two gathers and a scatter, each replica receives the others' two thirds.
    assert report.traffic["weights"] == pytest.approx(2 * whole * 2 / 3, 0.1)
    assert report.traffic["blocks of gradients"] == pytest.approx(whole * 2 / 3, 0.1)
    assert "Sharded weights: " in str(report) and "Traffic (" in str(report)
    assert not any("wait for each other" in advice for advice in report.advice)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GPT2", "Mixtral"])
def test_a_language_model_trains_generates_and_saves_a_preset(name, tmp_path):
    """The first ties its table to the output, and the second is a mixture of experts."""
    hub = pytest.importorskip("keras_hub")
    from tests import test_language_models as language

    def build():
        keras.utils.set_random_seed(0)
        model = language.built(f"{name}CausalLM")
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return model, {"optimizer": matrix.sgd()(), "loss": loss, "sampler": "greedy"}

    with mock.patch("keras_xla_dist.core.variables.blocks.FEWEST_ELEMENTS", 200):
        with kxd.sharded(mirrored()):
            model, settings = build()
            kxd.accelerate(model).compile(**settings)
        oracle, settings = build()
        oracle.compile(**settings)
        data = language.data_for(model)
        assert_trains_alike(model, oracle, data[:2], epochs=1, batch_size=language.ROWS)
        report = kxd.explain(model, *data[:2], batch_size=language.ROWS, analyze_memory=False)
        assert report.memory.plan.tiles
        if name != "GPT2":
            return
        prompt = {key: value[:1, :6] for key, value in data[0].items()}
        prompt["padding_mask"] = np.arange(6)[None] < 3
        expected = oracle.generate(prompt, stop_token_ids=None)
        assert_close(model.generate(prompt, stop_token_ids=None), expected, 0)
        kxd.accelerate(model, distribute_options=kxd.Options(memory_limit=2048))
        with pytest.warns(kxd.FallbackWarning, match="gathers each as it is used"):
            assert_close(model.generate(prompt, stop_token_ids=None), expected, 0)
        model.save_to_preset(tmp_path)
        with kxd.sharded(mirrored(3)):
            loaded = hub.models.Backbone.from_preset(str(tmp_path))
    assert isinstance(loaded.token_embedding.embeddings.value, ShardedVariable)
    assert_close(loaded.get_weights(), model.backbone.get_weights(), 0)
