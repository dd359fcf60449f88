"""How tensors travel between the devices of one process."""

import threading
import weakref
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from keras_xla_dist.core import devices
from keras_xla_dist.core.comm import channel, collectives, gather_buffers, watchdog
from keras_xla_dist.core.comm.transport import Transport
from keras_xla_dist.core.graph import buckets
from keras_xla_dist.core.replicas import Replicas
from tests import dry_run, support

RING = kxd.Options(collective="ring")
DTYPES = [
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
]


def ring_of(count):
    return Transport(Replicas.of(support.mirrored(count)), RING)


def any_bits(dtype, shape, seed):
    """Includes every kind of NaN, which only an exact copy keeps."""
    dtype = tf.as_dtype(dtype)
    bits = np.random.default_rng(seed).integers(0, 2 if dtype.is_bool else 256, 4096, "uint8")
    return bits.view(dtype.as_numpy_dtype)[: np.prod(shape)].reshape(shape)


def test_the_ring_of_three_replicas_is_out_of_order():
    group = collectives.Group(Replicas.of(support.mirrored(3)).devices, 1)

    @tf.function
    def gather():
        return [group.run("gather", d, tf.fill([1], 1.0 * i)) for i, d in enumerate(group.devices)]

    assert gather()[0].numpy().tolist() == [0, 2, 1]


@pytest.mark.versions
@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, pytest.param(tf.function, marks=pytest.mark.slow)],
    ids=["eagerly", "in a graph"],
)
def test_gathers_keep_the_replicas_order_and_every_bit(wrap):
    gather = wrap(ring_of(3).gather)
    for lengths, row in [((2, 1, 5), (3,)), ((0, 2, 0), ()), ((0, 0, 0), (2,)), ((1, 2, 3), (0,))]:
        parts = [[any_bits(d, (n, *row), n) for d in DTYPES] for n in lengths]
        for received in gather(tf.nest.map_structure(tf.constant, parts)):
            for whole, blocks in zip(received, zip(*parts, strict=True), strict=True):
                expected = np.concatenate(blocks)
                assert (whole.dtype, whole.shape) == (expected.dtype, expected.shape)
                assert whole.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 2)])
def test_sums_take_every_numeric_dtype(shape):
    transport = ring_of(3)
    for dtype in DTYPES[1:]:
        for total in transport.sum([tf.cast(tf.fill(shape, n), dtype) for n in (1, 2, 4)]):
            assert (total.dtype, total.shape) == (dtype, shape) and np.all(total.numpy() == 7)


def test_one_graph_sums_tensors_of_changing_size():
    transport = ring_of(2)
    add = tf.function(lambda x: transport.sum([x, 2 * x]), [tf.TensorSpec([None])])
    for size in (2, 5, 0, 2):
        assert [total.numpy().tolist() for total in add(tf.ones(size))] == [[3.0] * size] * 2


def test_loops_and_branches_gather_blocks_of_changing_length():
    @kxd.function(distribute_options=RING)
    def step(x):
        context, total = tf.distribute.get_replica_context(), tf.constant(0.0)
        for turn in tf.range(4):
            if turn != 2:
                rows = context.all_gather(x[: (turn * (1 + tf.cast(x[0], "int32"))) % 3], 0)
                total += tf.reduce_sum(rows * tf.cast(tf.range(tf.size(rows)), "float32"))
        return total

    strategy = support.mirrored(3)
    x = strategy.experimental_distribute_values_from_function(
        lambda context: tf.fill([3], float(context.replica_id_in_sync_group))
    )
    for _ in range(2):  # Only turn 1 has rows: [0, 1, 1].
        assert [float(total) for total in strategy.run(step, (x,)).values] == [3.0] * 3


@pytest.mark.versions
@pytest.mark.slow
def test_several_steps_in_a_call_gather_changing_lengths():
    class Picky(keras.layers.Layer):
        """Looks up only the ids that are not padding, so its gradient's length changes."""

        def build(self, shape):
            self.table = self.add_weight((12, 2))

        def call(self, ids):
            places = tf.where(ids > 0)
            rows = tf.gather(self.table.value, tf.gather_nd(ids, places))
            return tf.math.unsorted_segment_sum(rows, places[:, 0], tf.shape(ids)[0]) / 400

    options = kxd.Options(collective="ring", sparse="gather")
    with dry_run.gpus(), mock.patch("warnings.warn"):
        model, oracle = support.pair(
            lambda: support.sequential(Picky(), shape=(400,), dtype="int32"),
            lambda: keras.optimizers.SGD(0.1),
            steps_per_execution=3,
            distribute_options=options,
        )
        data = support.token_data(48, 400)
        history = support.train(model, data)
    oracle.jit_compile = False
    support.assert_close(history, support.train(oracle, data))
    support.assert_close(support.state_of(model), support.state_of(oracle))


@pytest.mark.versions
def test_the_gpu_like_set_up_sums_with_collectives_and_reuses_their_keys():
    keys, sealed = [], collectives._collective

    def spy(group, kind, device, dtype):
        def run(flat, key):
            note = tf.numpy_function(
                lambda key: keys.append((kind, int(key))) or key, [key], "int32"
            )
            return sealed(group, kind, device, dtype)(flat, note)

        return run

    with dry_run.gpus(), mock.patch.object(collectives, "_collective", spy):
        model, oracle = support.pair()
        support.train(model, epochs=1)
        at_first = list(keys)
        support.train(model, epochs=1)
    assert "sum" in dict(at_first) and len(keys) > len(at_first) and set(keys) == set(at_first)
    support.train(oracle)
    support.assert_close(support.state_of(model), support.state_of(oracle))
    support.assert_replicas_identical(model)


@pytest.mark.parametrize(
    ("packing", "sizes"),
    [
        ((2**22, False), [2**20, 2**18 + 3, 2**19]),
        ((2**22, True), [2**18] * 5 + [3, 2**19]),
        ((0, False), [2**18] * 5 + [1, 2, 2**19]),
    ],
)
def test_tensors_are_packed_only_where_the_copy_pays(packing, sizes):
    parts, moved = [tf.random.normal([size]) for size in [2**18] * 5 + [1, 2, 2**19]], []
    results = buckets.through(
        buckets.fill(parts, *packing), parts, lambda flat: moved.extend(flat) or flat
    )
    assert list(map(len, moved)) == sizes
    support.assert_close(results, parts, 0)


def test_the_watchdog_runs_no_operation_while_no_exchange_can_be_under_way(monkeypatch):
    monkeypatch.setattr(watchdog, "_SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setattr(watchdog, "_reasons_to_look", set())
    looked = threading.Event()
    monkeypatch.setattr(watchdog.Watchdog, "wait_under_way", lambda self: looked.set())
    guard = watchdog.Watchdog(0)
    try:
        assert not looked.wait(0.3)
        with watchdog.watching():
            assert looked.wait(30)
        assert not watchdog._reasons_to_look
    finally:
        guard._stop()


def test_a_sum_of_more_elements_than_32_bits_can_count_keeps_its_size():
    spec = tf.TensorSpec([2**16, 2**15 + 1])
    graph = tf.function(ring_of(2).sum).get_concrete_function([spec, spec]).graph
    assert [total.shape for total in graph.outputs] == [spec.shape] * 2
    constants = (op.outputs[0] for op in graph.get_operations() if op.type == "Const")
    numbers = [tf.get_static_value(one) for one in constants if one.dtype.is_integer]
    assert min(np.min(one, initial=0) for one in numbers) >= -1
    assert any(np.array_equal(one, spec.shape.num_elements()) for one in numbers)


def test_a_gather_past_32_bits_is_refused_before_it_is_packed():
    rows = tf.ones([2**10, 2**8])
    assert int(gather_buffers.GatherBuffer(0, 2**11, [rows]).length) > 2**19
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"4096 replicas.*smaller batch"):
        gather_buffers.GatherBuffer(0, 2**12, [rows])


def test_a_first_step_frees_each_gradient_as_soon_as_it_has_the_sum():
    terms, alive, flatten = [], [], channel.Channel._flat

    def noted(own, tensor):
        is_kernel = tensor.shape.num_elements() == 900
        if is_kernel and tf.executing_eagerly() and tensor.device.endswith(":1"):
            alive.append(sum(term() is not None for term in terms))
            terms.append(weakref.ref(tensor))
        return flatten(own, tensor)

    def build():
        return support.sequential(*(keras.layers.Dense(30, use_bias=False) for _ in range(5)))

    options = kxd.Options(collective="ring", bucket_bytes=0)
    model, _ = support.pair(build, distribute_options=options)
    with mock.patch.object(channel.Channel, "_flat", noted):
        support.train(model, epochs=1)
    assert len(alive) == 4 and max(alive) == 0


def test_machines_with_one_host_name_have_different_cards(tmp_path):
    def cards(boot):
        (tmp_path / "id").write_text(boot)
        gpus = {0: mock.Mock(physical_device_desc="name: H100, pci bus id: 0000:01:00.0")}
        with mock.patch.multiple(devices, _BOOT_ID=tmp_path / "id", _gpus=lambda: gpus):
            return devices.Hardware().cards(["/device:GPU:0"])

    assert cards(devices._BOOT_ID.read_text()) == cards(devices._BOOT_ID.read_text()) != cards("b")
