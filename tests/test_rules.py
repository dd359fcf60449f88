"""Every rule, forward and backward, against the unsplit operation, for every placement.

The operands are cubes whose side is the number of rows, so that any axis can be the split one.
"""

import itertools
import string
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from keras_xla_dist.core.config import Layout, StepConfig, WrittenFor
from keras_xla_dist.core.partition import picks
from keras_xla_dist.core.partition.rules import RULES, arithmetic
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.record.record import record_until_built
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.run import gathers
from keras_xla_dist.core.run.program import Program
from keras_xla_dist.options import Options
from tests import support

SHARDS = (3, 0, 1)
N = sum(SHARDS)
DATA = np.random.default_rng(0).uniform(0.1, 0.9, (2, N, N, N)).astype("float32")
raw = tf.raw_ops

PLACEMENTS = {
    "rows": lambda x: x,
    "second": lambda x: tf.transpose(x, (1, 0, 2)),
    "third": lambda x: tf.transpose(x, (1, 2, 0)),
    "whole": lambda x: tf.reverse(x, [0]),
    "terms": lambda x: tf.einsum("bij,bk->ijk", x, x[:, 0]) / N,
}
PAIRS = [
    *itertools.product(PLACEMENTS, ["rows"]),
    *((name, name) for name in ("second", "third", "terms")),
    ("rows", "whole"),
]


def ids(x, count=N):
    return tf.cast(x * count, tf.int32)


def size(x, axis=0):
    return tf.shape(x)[axis]


def image(x, channels=1):
    return tf.tile(x[..., None], [1, 1, 1, channels])


def volume(x):
    return image(x, 2)[..., None]


def square(x):
    return x @ tf.linalg.matrix_transpose(x) + 2 * tf.eye(size(x, 1))


def twice(a, b):
    return tf.concat([a, b], 0)


def complex_of(a, b):
    return tf.complex(a, b)


def second_order(function):
    def differentiated(a, b):
        with tf.GradientTape() as tape:
            tape.watch(a)
            result = function(a, b) ** 2
        return tape.gradient(result, a)

    return differentiated


def array_of(x):
    """Lists `x` along its second axis."""
    return tf.TensorArray(x.dtype, size(x, 1)).unstack(tf.transpose(x, (1, 0, 2)))


def looped(a, b):
    def step(index, state, outputs):
        state = tf.tanh(state * steps.read(index) + b[:, index])
        return index + 1, state, outputs.write(index, state)

    steps, start = array_of(a), (0, tf.zeros_like(a[:, 0]), tf.TensorArray(a.dtype, 3))
    outputs = tf.while_loop(lambda i, *_: i < 3, step, start, maximum_iterations=3)[2]
    return tf.transpose(outputs.stack(), (1, 0, 2))


def resized_list(a, b):
    stack, order = tf.transpose(a, (1, 0, 2)), tf.range(size(a, 1))[::-1]
    items = raw.TensorListScatterV2(tensor=stack, indices=order, element_shape=-1, num_elements=-1)
    items = raw.TensorListResize(input_handle=items, size=2)
    length = tf.cast(raw.TensorListLength(input_handle=items), a.dtype)
    return (
        raw.TensorListGetItem(input_handle=items, index=1, element_shape=-1, element_dtype=a.dtype)
        * length
    )


def frozen_norm(a, b):
    one = tf.ones([1])
    return tf.compat.v1.nn.fused_batch_norm(image(a), 2 * one, one, one, one, is_training=False)[0]


def checked(a, b):
    tf.debugging.Assert(tf.reduce_all(tf.ones([2]) > 0), [a])
    return tf.ensure_shape(a, [None, None, None])


def sparse(a):
    chosen = tf.where(a[:, 0] > 0.4)
    return tf.SparseTensor(chosen, tf.gather_nd(a[:, 0], chosen), tf.shape(a[:, 0], tf.int64))


def scattered(scatter):
    def function(a, b):
        chosen = tf.where(a > 0.5)
        return scatter(a, chosen, tf.gather_nd(b, chosen))

    return function


def looked_up(a, b):
    with tf.init_scope():
        pairs = tf.lookup.KeyValueTensorInitializer([0, 1, 2], [0.5, 0.25, 2.0])
        KEPT.append(tf.lookup.StaticHashTable(pairs, -1.0))
        KEPT.append(tf.Variable(DATA[0, 0]))
    rows = raw.ResourceGather(resource=KEPT[-1].handle, indices=ids(b), dtype=b.dtype)
    return KEPT[-2].lookup(ids(a)), rows


KEPT = []
KERNEL = np.linspace(-1, 1, 8, dtype="float32")
WINDOW, STEPS = [1, 2, 2, 1], [1, 1, 1, 1]

# These gather nothing, if both operands are split by rows.
# fmt: off
BY_ROW = {
    "broadcasts": lambda a, b: (a * b[:, :1] + b[:, 0, :1, None], tf.add_n([a, b, a]), tf.where(a > b, a, 2 * b)),
    "select": lambda a, b: tf.compat.v1.where(a[:, 0, 0] > 0.5, a, b),
    "bitcast": lambda a, b: tf.bitcast(tf.round(a), tf.int32) // 2**20,
    "sum": lambda a, b: [tf.reduce_sum(a, axis) for axis in (0, 1, (0, 2), None)],
    "mean": lambda a, b: [tf.reduce_mean(a, axis, True) for axis in (0, 1, (0, 2))] + [tf.reduce_mean(ids(b, 50), 0)],
    "extremes": lambda a, b: (tf.reduce_max(a, 0), tf.reduce_min(b, (0, 1)), tf.reduce_max(a, 2)),
    "votes": lambda a, b: (tf.reduce_any(a > 0.7, 0), tf.reduce_all(b > 0.3, 0), tf.stop_gradient(tf.reduce_prod(a, 0))),
    "within rows": lambda a, b: (tf.math.reduce_euclidean_norm(a, 1), tf.argmax(a, 2), tf.argmin(b, 1), tf.nn.l2_loss(a)),
    "along axes": lambda a, b: (tf.cumsum(a, 1), tf.math.cumprod(a, 2), tf.math.cumulative_logsumexp(b, 1), tf.reverse(a, [1]), tf.roll(b, 1, 2)),
    "one hot": lambda a, b: (tf.one_hot(ids(a), 3), tf.one_hot(ids(b), 3, axis=0)),
    "stacked products": lambda a, b: (a @ b, raw.BatchMatMul(x=a, y=b, adj_x=True), raw.BatchMatMulV3(x=a, y=b, Tout=a.dtype, adj_y=True)),
    "contraction": lambda a, b: (tf.matmul(a[:, 0], b[:, 1], transpose_a=True), tf.einsum("bij,bjk->ik", a, b), tf.einsum("...i,...i->...", a, b)),
    "convolutions": lambda a, b: (tf.nn.conv2d(image(a), KERNEL.reshape(2, 2, 1, 2) * tf.reduce_mean(b), 1, "SAME"), tf.nn.depthwise_conv2d(image(a, 2), KERNEL.reshape(2, 2, 2, 1) * tf.reduce_mean(b), STEPS, "VALID")),
    "dilations": lambda a, b: (tf.nn.atrous_conv2d(image(a), KERNEL.reshape(2, 2, 1, 2), 2, "SAME"), tf.nn.dilation2d(image(a, 2), KERNEL.reshape(2, 2, 2) * tf.reduce_mean(b), STEPS, "SAME", "NHWC", STEPS)),
    "volumes": lambda a, b: (tf.nn.conv3d(volume(a), KERNEL.reshape(2, 2, 2, 1, 1) * tf.reduce_mean(b), [1] * 5, "SAME"), tf.nn.max_pool3d(volume(a), [2, 2, 1], 1, "VALID"), tf.nn.avg_pool3d(volume(b), 2, 1, "VALID")),
    "pooling": lambda a, b: (tf.nn.avg_pool2d(image(a), 2, 2, "VALID"), raw.MaxPoolV2(input=image(a), ksize=WINDOW, strides=STEPS, padding="SAME"), tf.nn.local_response_normalization(image(b, 3))),
    "pooling twice": second_order(lambda a, b: tf.nn.max_pool2d(image(a), 2, 2, "VALID")),
    "patches": lambda a, b: tf.nest.map_structure(tf.stop_gradient, (tf.image.extract_patches(image(a), WINDOW, STEPS, STEPS, "VALID"), tf.extract_volume_patches(volume(b), [1, 2, 2, 1, 1], [1] * 5, "VALID"), tf.image.resize(image(a), (2, 3), "area"))),
    "depth": lambda a, b: tf.nn.depth_to_space(tf.nn.space_to_depth(image(a), 2), 2),
    "resizing": lambda a, b: [tf.image.resize(image(a), (3, 5), method) for method in ("bilinear", "bicubic", "nearest", "lanczos3")],
    "colours": lambda a, b: tf.nest.map_structure(tf.stop_gradient, (tf.image.hsv_to_rgb(tf.image.rgb_to_hsv(tf.stack([a, b, a * b], -1))), tf.image.adjust_contrast(image(a), 2.0), tf.image.adjust_hue(image(a, 3), 0.1), tf.image.adjust_saturation(image(b, 3), 0.5))),
    "warps": lambda a, b: [tf.stop_gradient(warp(images=image(a), transforms=tf.pad(b[:, 0, :3] + 0.5, [[0, 0], [0, 5]]), output_shape=[3, 3], interpolation="BILINEAR", **more)) for warp, more in ((raw.ImageProjectiveTransformV2, {}), (raw.ImageProjectiveTransformV3, {"fill_value": 0.0}))],
    "searches": lambda a, b: (tf.math.in_top_k(ids(b[:, 0, 0]), a[:, 0], 2), *(tf.searchsorted(tf.cumsum(a[:, 0], 1), b[:, 0], side) for side in ("left", "right"))),
    "entropies": lambda a, b: (tf.nn.softmax_cross_entropy_with_logits(a, b), tf.nn.sparse_softmax_cross_entropy_with_logits(ids(a[..., 0], 3), b), tf.nn.softmax(a), tf.nn.log_softmax(b)),
    "top k": lambda a, b: tuple(tf.math.top_k(a, 2)),
    "spectra": lambda a, b: [tf.stop_gradient(tf.abs(t)) for t in (*(f(complex_of(image(a, 2), image(b, 2))) for f in (tf.signal.fft, tf.signal.ifft, tf.signal.fft2d, tf.signal.ifft2d, tf.signal.fft3d, tf.signal.ifft3d)), tf.signal.irfft(tf.signal.rfft(a)), tf.signal.irfft2d(tf.signal.rfft2d(a)), tf.signal.irfft3d(tf.signal.rfft3d(image(a, 2))))],
    "matrices": lambda a, b: [tf.stop_gradient(t) for t in (*(f(square(a)) for f in (tf.linalg.cholesky, tf.linalg.inv, tf.linalg.sqrtm, tf.linalg.det)), *tf.linalg.slogdet(square(b)), *tf.linalg.qr(square(a)))],
    "diagonals": lambda a, b: (tf.linalg.band_part(a, 1, 0), raw.MatrixDiag(diagonal=a), raw.MatrixDiagPart(input=b)),
    "solving": lambda a, b: (tf.linalg.solve(square(a), b), tf.linalg.triangular_solve(square(a), b)),
    "bias": lambda a, b: tf.nn.bias_add(a, tf.reduce_mean(b, (0, 1))),
    "sequences": lambda a, b: tf.reverse_sequence(a, ids(b[:, 0, 0]), 1, 0),
    "reshape": lambda a, b: (tf.reshape(a, [-1]), tf.reshape(tf.reshape(a, [-1, size(a, 2)]), tf.shape(a)), tf.reshape(tf.stack([a, b]), [-1, 2])),
    "axes": lambda a, b: (tf.squeeze(a[:, None], 1), tf.expand_dims(b, 0), tf.unstack(tf.stack([a, b], 2), axis=2), tf.math.real(raw.ConjugateTranspose(x=complex_of(a, b), perm=[2, 0, 1]))),
    "from shapes": lambda a, b: (a + tf.fill(tf.shape(a), 2.0), tf.broadcast_to(b[:, :1], tf.shape(a)), a * tf.cast(tf.range(size(a)), a.dtype)[:, None, None]),
    "tile": lambda a, b: (tf.tile(a, [2, 1, 2]), tf.tile(tf.reduce_sum(b, 0, True), [size(a), 1, 1]) * a),
    "whole batches": lambda a, b: (*tf.split(twice(a, b), 2), twice(a, b)[size(a) :], tf.split(twice(a, b), [size(a), -1], num=2), tf.slice(twice(a, b), [size(a), 1, 0], [size(a), 2, -1])),
    "slices": lambda a, b: (a[:, 1:3, ::2], b[..., None, -1], tf.concat([a, b], 2), tf.split(b, [1, -1], 1, 2)),
    "padding": lambda a, b: [tf.pad(a, [[0, 0], [1, 2], [0, 1]], *how) for how in ((), ("CONSTANT", 3.0), ("REFLECT",))] + [tf.pad(b, [[size(b), 0], [0, 0], [0, 0]])],
    "gather in rows": lambda a, b: (tf.gather(a, [2, 0], axis=1), tf.gather(a, ids(b[:, 0]), batch_dims=1), tf.gather_nd(tf.reduce_sum(a, 0), ids(b[..., :2]))),
    "own rows by index": lambda a, b: tf.gather(a, tf.range(size(a))),
    "segments": lambda a, b: [f(a, ids(b[:, 0, 0], 2), 3) for f in (tf.math.unsorted_segment_sum, lambda *xs: tf.stop_gradient(tf.math.unsorted_segment_prod(*xs)), tf.math.unsorted_segment_max, tf.math.unsorted_segment_min)],
    "counts": lambda a, b: (tf.scatter_nd(ids(b[..., :2]), a[..., 0], [N, N]), raw.Bincount(arr=ids(a[:, 0, 0]), size=N, weights=tf.zeros([0])), raw.DenseBincount(input=ids(a[:, 0]), size=N, weights=tf.zeros([0]), binary_output=True)),
    "masks": lambda a, b: tf.reduce_mean(tf.boolean_mask(a, b > 0.5) * tf.boolean_mask(b, b > 0.5)),
    "masked rows": lambda a, b: tf.reduce_sum(tf.boolean_mask(a, b[:, 0, 0] > 0.5), 0),
    "masked updates": lambda a, b: [scattered(f)(a, b) for f in (tf.tensor_scatter_nd_update, tf.tensor_scatter_nd_add, tf.tensor_scatter_nd_sub, *(lambda *xs, f=f: tf.stop_gradient(f(*xs)) for f in (tf.tensor_scatter_nd_max, tf.tensor_scatter_nd_min)))],
    "sparse": lambda a, b: [tf.stop_gradient(t) for t in (tf.sparse.to_dense(sparse(a)), tf.sparse.sparse_dense_matmul(sparse(a), tf.reduce_sum(b, 0)), tf.sparse.sparse_dense_matmul(sparse(a), b[:, 0], adjoint_a=True))],
    "loop": looped,
    "lists": lambda a, b: (array_of(a).gather([2, 0]), array_of(a).scatter([1], b[None, :, 0]).stack(), resized_list(tf.stop_gradient(a), b)),
    "branch": lambda a, b: tf.cond(tf.reduce_mean(a) > 0.3, lambda: tf.tanh(a) * b, lambda: tf.zeros_like(a)),
    "frozen batch norm": frozen_norm,
    "checks": checked,
    "tables": looked_up,
}
ACROSS_ROWS = {
    "pairs": lambda a, b: (a[:, 0] @ tf.transpose(b[:, 1]), a[:, None] - b[None], tf.einsum("iij->j", a)),
    "order": lambda a, b: (tf.cumsum(a), tf.roll(b, 1, 0), tf.sort(a, 0), tf.argmax(b, 0), tf.reduce_prod(a, 0)),
    "some rows": lambda a, b: (a[0], a[1:], b[::2], b[-1:], tf.pad(a, [[1, 0], [0, 0], [0, 0]]), tf.split(b, 2), tf.concat([a[:1], b], 0)),
    "rows by index": lambda a, b: (tf.gather(a, ids(b[:, 0, 0])), tf.gather_nd(a, ids(b[:, 0, :2])), tf.tensor_scatter_nd_add(a, ids(b[:, 0, :1]), b)),
    "rows twice by index": lambda a, b: tf.gather(a, tf.tile(tf.range(size(a)), [2])),
    "constant sizes": lambda a, b: (tf.reshape(a, [N, -1]), tf.reshape(b, [2, -1, N]), a + DATA[0], tf.squeeze(a[:, :1])),
    "selected rows": lambda a, b: (tf.boolean_mask(a, b > 0.5), tf.where(a > 0.5), tf.unique(ids(tf.reshape(b, [-1]))).y),
    "loop over rows": lambda a, b: tf.scan(lambda total, row: total * 0.5 + row, a),
    "growing loop": lambda a, b: tf.while_loop(lambda x: tf.size(x) < 200, lambda x: [twice(x, x * 0.5)], [tf.stop_gradient(a)], [tf.TensorShape([None] * 3)])[0],
    "unlike branches": lambda a, b: tf.switch_case(ids(tf.reduce_mean(a), 3), [lambda: a[1:], lambda: b * a, lambda: tf.cumsum(b)]),
    "strings": lambda a, b: tf.strings.length(tf.roll(tf.strings.as_string(ids(a, 3000)), 1, 0)),
    "words": lambda a, b: tf.strings.length(tf.strings.split(tf.strings.as_string(a[:, 0, 0]), "2")).to_tensor(),
    "complex rows": lambda a, b: tf.abs(tf.roll(complex_of(a, b), 1, 0) + tf.reduce_sum(complex_of(b, a), 0)),
}
# fmt: on
# No CPU has their kernels.
NEED_A_GPU = {"CudnnRNN", "CudnnRNNV3", "CudnnRNNBackprop", "CudnnRNNBackpropV3"}
ARGUMENTS = {
    "AddN": lambda a, b: {"inputs": [a, b]},
    "StringJoin": lambda a, b: {"inputs": [a, b]},
    "Bucketize": lambda a, b: {"input": a, "boundaries": [0.5]},
    "Cast": lambda a, b: {"x": a * 9, "DstT": tf.int32},
    "CheckNumerics": lambda a, b: {"tensor": a, "message": ""},
    "CheckNumericsV2": lambda a, b: {"tensor": a, "message": ""},
    "FakeQuantWithMinMaxVars": lambda a, b: {"inputs": a, "min": 0.0, "max": 0.7},
    "RegexFullMatch": lambda a, b: {"input": a, "pattern": "1."},
    "StaticRegexFullMatch": lambda a, b: {"input": a, "pattern": "1."},
    "StaticRegexReplace": lambda a, b: {"input": a, "pattern": "1", "rewrite": ""},
    "SelectV2": lambda a, b: {"condition": a > b, "t": a, "e": b},
    "StringToHashBucket": lambda a, b: {"string_tensor": a, "num_buckets": 9},
    "StringToHashBucketFast": lambda a, b: {"input": a, "num_buckets": 9},
    "StringToHashBucketStrong": lambda a, b: {"input": a, "num_buckets": 9, "key": [1, 2]},
    "Acosh": lambda a, b: {"x": a + 1},
    "Polygamma": lambda a, b: {"a": tf.round(a), "x": b},
    "Zeta": lambda a, b: {"x": a + 2, "q": b},
}


def elementwise(op_type, a, b):
    """Calls an operation with operands of a type that it takes."""
    definition = tf_private.op_def(op_type)
    first = definition.input_arg[op_type == "SelectV2"]
    allowed = [
        attr.allowed_values.list.type for attr in definition.attr if attr.name == first.type_attr
    ]
    dtypes = list(map(tf.as_dtype, allowed[0] if allowed else [first.type])) or [tf.float32]
    if tf.float32 not in dtypes:
        if tf.complex64 in dtypes:
            a, b = complex_of(a, b), complex_of(b, a)
        elif tf.string in dtypes:
            a, b = (tf.strings.as_string(ids(x, 30)) for x in (a, b))
        else:
            a, b = (x > 0.5 if tf.bool in dtypes else ids(x, 9) for x in (a, b))
    names = [argument.name for argument in definition.input_arg]
    arguments = dict(zip(names, (a, b, b), strict=False))
    result = getattr(raw, op_type)(
        **(ARGUMENTS[op_type](a, b) if op_type in ARGUMENTS else arguments)
    )
    if result.dtype == tf.string:
        return tf.strings.to_hash_bucket_fast(result, 99)
    return tf.stop_gradient(tf.math.imag(result) if result.dtype.is_complex else result)


ELEMENTWISE = {
    f"elementwise, {letters}": lambda a, b, letters=letters: [
        elementwise(op_type, a, b)
        for op_type in arithmetic._ELEMENTWISE.split()
        if op_type[0] in letters
    ]
    for letters in (string.ascii_uppercase[start : start + 7] for start in range(0, 26, 7))
}
CASES = BY_ROW | ELEMENTWISE | ACROSS_ROWS
QUICK = {"contraction", "masks"}


@pytest.fixture(autouse=True)
def _selections_as_written(monkeypatch):
    """Or most would be replaced by masks, and never reach their rules."""
    monkeypatch.setattr(picks, "masked_selections", lambda recording: [])


def in_all_placements(function, x, y, pairs=PAIRS):
    results = {}
    for names in pairs:
        a, b = PLACEMENTS[names[0]](x), PLACEMENTS[names[1]](y)
        with tf.name_scope("_".join(names)):
            with tf.GradientTape() as tape:
                tape.watch([a, b])
                outputs = tf.nest.flatten(function(a, b))
                scores = [tf.sin(tf.minimum(t, 9.0)) for t in outputs if t.dtype == tf.float32]
            gradients = (
                tape.gradient(scores, [a, b], unconnected_gradients="zero") if scores else []
            )
            results["_".join(names)] = [*outputs, *map(tf.convert_to_tensor, gradients)]
    return results


def traced(function, may_fix_rows, pairs=PAIRS, mode=False):
    replicas = Replicas.of(support.mirrored(len(SHARDS)))
    config = StepConfig(
        replicas,
        Options(),
        WrittenFor.ONE_DEVICE,
        None,
        bool(mode),
        N,
        may_fix_rows,
        some_idle=True,
    )
    specs = [tf.TensorSpec([None, N, N])] * 2
    step = lambda recorder, data: in_all_placements(function, *data, pairs)  # noqa: E731
    return Program(record_until_built(step, specs, config), specs, config, mode)


def parameters():
    for name in CASES:
        yield pytest.param(name, False, id=name, marks=[] if name in QUICK else [pytest.mark.slow])
        if name in QUICK | {
            "whole batches",
            "some rows",
            "reshape",
            "tile",
            "loop",
            "constant sizes",
            "from shapes",
        }:
            yield pytest.param(name, True, id=f"{name}, fixed rows", marks=pytest.mark.slow)


def run(program, least_held=1):
    layouts, inputs = [], []
    for index, rows in enumerate(SHARDS):
        start, held = sum(SHARDS[:index]) if rows else 0, max(rows, least_held)
        layouts.append(Layout(*map(tf.constant, (index, start, rows, N, 2, held))))
        rows_held = start + np.minimum(np.arange(held), max(rows - 1, 0))
        inputs.append([tf.constant(part[rows_held]) for part in DATA])
    return program.run(layouts, inputs)[0]


@pytest.mark.parametrize(("name", "may_fix_rows"), list(parameters()))
def test_a_rule_gives_what_the_unsplit_operation_gives(name, may_fix_rows):
    compare(name, traced(CASES[name], may_fix_rows), PAIRS)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("name", CASES)
def test_a_rule_holds_in_a_compiled_step(name):
    by_rows = [("rows", "rows")]
    compare(name, traced(CASES[name], False, by_rows, "auto"), by_rows)


def compare(name, program, pairs):
    expected = in_all_placements(CASES[name], *map(tf.constant, DATA), pairs)
    for outputs in run(program):
        for placements, tensors in program.trace.pack(outputs).items():
            for index, pair in enumerate(zip(tensors, expected[placements], strict=True)):
                assert pair[0].shape == pair[1].shape, (placements, index)
                np.testing.assert_allclose(*pair, 1e-5, 1e-5, err_msg=f"{placements}, {index}")


def summed_over_rows(function, a, b):
    """Leaves nothing with rows, which returning would gather."""
    (results,) = in_all_placements(function, a, b, [("rows", "rows")]).values()
    return [tf.reduce_sum(tf.sin(tf.minimum(tf.cast(t, tf.float32), 9.0))) for t in results]


# They count without weights, add up a sparse product, or number the batch's rows in strides.
NEED_OWN_SHAPE = {"counts", "sparse", "top k"}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*BY_ROW, "pairs", "order"])
def test_padding_changes_no_result_or_is_refused(name):
    replicas = Replicas.of(support.mirrored(len(SHARDS)))
    config = StepConfig(
        replicas, Options(), WrittenFor.ONE_DEVICE, None, False, N, may_pad_rows=True
    )
    specs = [tf.TensorSpec([None, N, N])] * 2
    recording = record_until_built(
        lambda _, data: summed_over_rows(CASES[name], *data), specs, config
    )
    trace = (program := Program(recording, specs, config, False)).trace
    assert trace.pads_rows == (name in BY_ROW and name not in NEED_OWN_SHAPE)
    if trace.pads_rows:
        expected = summed_over_rows(CASES[name], *map(tf.constant, DATA))
        for outputs in run(program, least_held=5):
            np.testing.assert_allclose(outputs, expected, 1e-5, 1e-5)


@pytest.mark.slow
def test_every_rule_is_tested_and_keeps_rows_apart():
    used, gathering = set(), {}

    def counted(rule):
        def apply(builder, op, inputs):
            results = rule(builder, op, inputs)
            used.add(op.type)
            return results

        return apply

    with mock.patch.dict(RULES, {op_type: counted(rule) for op_type, rule in RULES.items()}):
        for name, function in CASES.items():
            program = traced(function, False, [("rows", "rows")])
            gathering[name] = [
                g.operation for g in gathers.gathers_in(program.steps(), program.trace)
            ]

    assert {
        name: causes for name, causes in gathering.items() if causes and name not in ACROSS_ROWS
    } == {}
    assert set(RULES) - used == NEED_A_GPU
