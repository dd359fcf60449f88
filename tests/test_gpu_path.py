"""The dry run of every option, and proof that each of its assertions can fail."""

import functools
import importlib
from unittest import mock

import keras
import pytest
import tensorflow as tf
from keras import layers

import keras_xla_dist as kxd
from keras_xla_dist.core.comm import channel, transport
from keras_xla_dist.core.comm.collectives import Group
from keras_xla_dist.core.plan import repeats
from keras_xla_dist.core.plan.plan import Region
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.run.program import Program
from tests import dry_run, matrix, support
from tests.support import assert_close, mirrored, pair, state_of, train

pytestmark = pytest.mark.gpu_path
DATA = support.token_data(24, vocabulary=40)


def tables_and_attention():
    ids = keras.Input((5,), dtype="int32")
    x = layers.Embedding(400, 8)(ids)
    x = layers.LayerNormalization(epsilon=0.1)(x + layers.MultiHeadAttention(2, 4)(x, x))
    x = layers.BatchNormalization(epsilon=0.1)(layers.Dense(64, "tanh")(layers.Flatten()(x)))
    return keras.Model(ids, layers.Dense(2, dtype="float32")(layers.Dense(64, "tanh")(x)))


def run(collective, build=tables_and_attention, optimizer=None, data=DATA, **options):
    with dry_run.gpus(collective), dry_run.steady_steps() as steps:
        settings = {"metrics": ["mae"], "distribute_options": kxd.Options(**options)}
        optimizer = optimizer or matrix.sgd(learning_rate=0.02, momentum=0.5)
        model, oracle = pair(build, optimizer, strategy=mirrored(3), **settings)
        history = train(model, data, batch_size=9, epochs=1)
    return model, oracle, history, steps


def scaled():
    return keras.optimizers.LossScaleOptimizer(matrix.sgd(learning_rate=0.02)(), 64.0)


# Those that round give a tolerance of four times their precision.
OPTIONS = {
    "defaults": {},
    "sparse, dense": {"sparse": "dense"},
    "sparse, gather": {"sparse": "gather"},
    "float16 compression": {"compression": "float16", "tolerance": 2**-9},
    "clip before the sum": {"clip": "before_sum"},
    "batch norm by replica": {"batch_norm": "replica", "tolerance": None},
    "no buckets": {"bucket_bytes": 0},
    "overlap": {"overlap": True, "bucket_bytes": 4000, "batch_norm": "replica", "tolerance": None},
    "sharded": {"shard": "optimizer"},
    "sharded, compressed": {"shard": "optimizer", "compression": "float16", "tolerance": 2**-9},
    "mixed float16": {"policy": "mixed_float16", "optimizer": scaled, "tolerance": 2**-9},
    "mixed bfloat16": {"policy": "mixed_bfloat16", "tolerance": 2**-6},
}


ON_BOTH_COLLECTIVES = "defaults", "sparse, gather", "float16 compression", "overlap", "sharded"


def option_runs():
    for name in OPTIONS:
        for collective in ("nccl", "ring") if name in ON_BOTH_COLLECTIVES else ("nccl",):
            is_quick = (name, collective) in [("sharded", "nccl"), ("overlap", "ring")]
            yield pytest.param(name, collective, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "collective"), list(option_runs()))
def test_every_option_suits_gpus(name, collective):
    settings = dict(OPTIONS[name])
    tolerance = settings.pop("tolerance", support.TOLERANCE)
    keras.config.set_dtype_policy(settings.pop("policy", "float32"))
    model, oracle, history, steps = run(collective, **settings)
    dry_run.assert_fit_for_gpus(f"option {name}, {collective}", steps)
    support.assert_replicas_identical(model)
    if tolerance:  # Each replica's own statistics are not those of one device.
        with support.dense_gradients():
            assert_close(history, train(oracle, DATA, batch_size=9, epochs=1), tolerance)
        assert_close(state_of(model), state_of(oracle), tolerance)


@pytest.mark.parametrize("collective", ["nccl", "ring"])
def test_bfloat16_compression_is_refused_before_a_step_with_advice_that_works(collective):
    with dry_run.gpus(collective):
        options = kxd.Options(compression="bfloat16")
        model, oracle = pair(strategy=mirrored(3), distribute_options=options)
        with pytest.raises(ValueError, match=r'Use `Options\(compression="float16"\)`'):
            train(model)
    assert_close(model.get_weights(), oracle.get_weights(), 0)


def test_a_strategys_own_route_is_given_no_bfloat16():
    route = tf.distribute.ReductionToOneDevice()
    strategy = tf.distribute.MirroredStrategy(mirrored().extended.worker_devices, route)
    assert not Replicas.of(strategy).use_collectives
    spy = mock.patch.object(strategy.extended, "reduce_to", wraps=strategy.extended.reduce_to)
    with dry_run.gpus(), spy as reduce:
        between = transport.Transport(Replicas.of(strategy), kxd.Options())
        totals = between.sum([tf.constant([1.5], tf.bfloat16)] * 2)
    assert reduce.call_args.args[1].values[0].dtype == tf.float32
    assert [(total.dtype, float(total[0])) for total in totals] == [(tf.bfloat16, 3.0)] * 2


def test_overlap_is_off_unless_it_is_asked_for():
    def exchanges(**options):
        options = kxd.Options(bucket_bytes=0, **options)
        model, _ = pair(strategy=mirrored(3), distribute_options=options)
        report = kxd.explain(model, *support.regression_data(), analyze_memory=False)
        return len(report.to_dict()["exchanges"])

    with dry_run.gpus("nccl"):
        assert exchanges() == 1 < exchanges(overlap=True)


@pytest.mark.slow
def test_with_overlap_no_stage_is_queued_before_the_last_exchange_but_one_has_ended():
    def build():
        return support.sequential(*(layers.Dense(9, use_bias=False) for _ in range(4)))

    data = support.regression_data(18)
    *_, (step,) = run("nccl", build, data=data, overlap=True, bucket_bytes=0)
    nodes = {node.name: node for node in step.graph.node}

    @functools.cache
    def earlier(name):
        found = {source.lstrip("^").partition(":")[0] for source in nodes[name].input}
        return found.union(*map(earlier, found))

    own = [node for node in nodes.values() if node.device.endswith(":1")]
    sums = {node.name for node in own if dry_run.is_collective(node)}
    awaited = sorted(len(earlier(n.name) & sums) for n in own if dry_run.is_compiled(n))
    assert len(awaited) >= 5 and awaited[:2] == [0, 0]
    assert all(count >= stage - 1 for stage, count in enumerate(awaited))


def test_cudnn_is_given_no_lengths_before_its_mask_is_checked():
    def build():
        middle = layers.Embedding(40, 3, mask_zero=True), layers.LSTM(2)
        return support.sequential(*middle, shape=(5,), dtype="int32")

    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
    with (
        dry_run.gpus(),
        mock.patch.object(rnn, "_is_gpu_available", return_value=True),
        mock.patch.object(Program, "rehearse", autospec=True) as rehearse,
    ):
        model, _ = pair(build, strategy=mirrored(3))
        kxd.explain(model, *DATA, analyze_memory=False)
    regions = [step for step in rehearse.call_args.args[0].steps() if isinstance(step, Region)]
    nodes = [node for region in regions for node in region.nodes]
    check = next(node for node in nodes if node.is_check)
    forward = next(node for node in nodes if node.type == "CudnnRNNV3")
    assert nodes.index(check) < nodes.index(forward) and check in forward.after


@pytest.mark.slow
def test_a_steady_step_reads_nothing_from_a_gpu_in_python():
    tensor_type, reads = type(tf.constant(0)).__base__, []
    read = tensor_type._numpy

    def noted(tensor):
        if not tensor.backing_device.endswith(":0") and tensor.dtype != tf.int32:
            reads.append(tensor.dtype)
        return read(tensor)

    with dry_run.gpus("nccl"):
        model, _ = pair(support.embedding_model, strategy=mirrored(3))
        counts = []
        for rows in 48, 48, 240:
            with mock.patch.object(tensor_type, "_numpy", noted):
                train(model, support.token_data(rows), batch_size=6, epochs=1)
            counts.append(len(reads))
            reads.clear()
    assert 0 < counts[1] == counts[2]  # The epoch's logs and its check of the indices.


@pytest.mark.slow
def test_the_dry_run_finds_an_operation_that_gpus_lack():
    def padded(x):
        sizes = tf.pad(tf.cast(x, tf.int64), [[0, 0], [1, 0]])[:, 1:]
        return x + tf.cast(tf.truncatemod(sizes, 2), x.dtype)

    with dry_run.gpus(), dry_run.steady_steps() as steps:
        build = lambda: support.sequential(layers.Lambda(padded))  # noqa: E731
        train(pair(build, strategy=mirrored(3), jit_compile=False)[0])
    with dry_run.fails(r"no kernel for .*TruncateMod\(int64\)"):
        dry_run.assert_fit_for_gpus("option defaults, ring", steps)


@pytest.mark.slow
def test_the_dry_run_finds_a_sum_of_bfloat16():
    with dry_run.fails("GPUs refuse a ReduceV2 of bfloat16"), dry_run.gpus("ring"):
        between = transport.Transport(Replicas.of(mirrored(3)), kxd.Options())
        with mock.patch.object(channel, "wire_dtype", lambda dtype: dtype):
            tf.function(between.sum, autograph=False)([tf.ones(2, tf.bfloat16)] * 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "size", "error"),
    [("ring", 3, "ring has no AllToAllV2"), ("nccl", 0, "of size"), ("nccl", 4, "of size")],
)
def test_the_dry_run_finds_a_scatter_that_gpus_refuse(implementation, size, error):
    group = Group(Replicas.of(mirrored(3)).devices, 1, implementation)
    with (
        dry_run.gpus(implementation),
        pytest.raises((AssertionError, tf.errors.OpError), match=error),
    ):
        group.run("scatter", group.devices[0], tf.ones(size))


@pytest.mark.slow
def test_the_dry_run_finds_a_size_that_one_region_hands_to_the_next():
    settings = {key: value for key, value in OPTIONS["overlap"].items() if key != "tolerance"}
    with mock.patch.object(repeats, "repeat_sizes"):
        *_, steps = run("ring", **settings)
    with dry_run.fails("The host waits for .*XLA -> XLA"):
        dry_run.assert_fit_for_gpus("option overlap, ring", steps)


@pytest.mark.slow
def test_the_dry_run_finds_rows_that_are_put_in_order_outside_xla():
    with mock.patch.object(transport.Transport, "ring", return_value=None):
        model, oracle, history, steps = run("nccl", shard="optimizer")
    with dry_run.fails("Launches, copies and collectives are"):
        dry_run.assert_fit_for_gpus("option sharded, nccl", steps)
    with support.dense_gradients():  # It is slower, and as right.
        assert_close(history, train(oracle, DATA, batch_size=9, epochs=1))
    assert_close(state_of(model), state_of(oracle))
