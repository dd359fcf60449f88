"""One round of sums and gathers between replicas, in one process or in several."""

import concurrent.futures
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import tensorflow as tf

from keras_xla_dist.core.comm import nccl
from keras_xla_dist.core.comm.collectives import HOST, Group
from keras_xla_dist.core.comm.roll_call import RollCall
from keras_xla_dist.options import NO_BFLOAT16

T = TypeVar("T")
# Gathered tensors travel as one buffer of this dtype. It holds any byte's value, and its size
# divides that of all larger dtypes.
_UNIT = tf.float16
_UNITS_OF_ID = tf.int64.size // _UNIT.size
# The lengths that buffers have. Each takes a key, so lengths which keep changing must need few.
_LENGTHS = sorted({1024 * int(1.0625**power) for power in range(240)})
_lanes = itertools.count(1)


class Load(NamedTuple):
    """What one replica sends or receives in a round."""

    sums: Sequence[tf.Tensor] = ()
    gathers: Sequence[tf.Tensor] = ()  # Joined along their first axis, in the replicas' order.
    # Matrices with a row for each replica, which receives the sum of those rows.
    scatters: Sequence[tf.Tensor] = ()
    stacks: Sequence[tf.Tensor] = ()  # Matrices of one row. Each replica receives all those rows.


class Channel:
    def __init__(
        self, devices: tuple[str, ...], roll_call: RollCall, wish: str, compresses: bool = False
    ) -> None:
        self._devices = devices
        self._roll_call = roll_call
        self._wish = wish
        self._compresses = compresses  # Whether bfloat16 is meant to be summed as such.
        # Within a process, models may train in several threads at once.
        self._lane = next(_lanes) if roll_call.workers == 1 else 0

    @functools.cached_property
    def group(self) -> Group:
        group = nccl.group_for(self._devices, self._roll_call, self._wish)
        if self._compresses and group.implementation == "nccl":
            warnings.warn(f"{NO_BFLOAT16}. Until then, gradients travel as float32.", stacklevel=1)
        return group

    def exchange(self, loads: Sequence[Load], remark: str | tf.Tensor = "") -> list[Load]:
        """Takes and returns a load for each local device.

        Args:
            loads: Sums must have the same shape on all replicas, and gathers the same rows.
            remark: Anything else that must be the same on all workers, in whole lines.
        """
        group, is_alone = self.group, self._roll_call.workers == 1
        # Only a worker that is ready to send may start the clock, or be waited for.
        with tf.control_dependencies([] if is_alone else tf.nest.flatten(loads)):
            rows = self._agree(loads, remark)
        with tf.control_dependencies([] if rows is None else [rows]):
            layout = _Layout.of(loads[0].gathers, rows) if loads[0].gathers else None
            received = self._on_each_device(functools.partial(self._send, layout), loads)
        if is_alone:
            return received
        with tf.control_dependencies(tf.nest.flatten(received)):
            # After an abort, NCCL reports success with whatever its buffer holds.
            ended = self._roll_call.end(checks_for_abort=group.implementation == "nccl")
        with tf.control_dependencies([ended]):
            return self._on_each_device(
                lambda _, load: tf.nest.map_structure(tf.identity, load), received
            )

    def _agree(self, loads: Sequence[Load], remark: str | tf.Tensor) -> tf.Tensor | None:
        """Compares the loads. Returns the rows of each replica's gathers, if it had to ask."""
        subjects, rows = [], []
        for device, load in zip(self._devices, loads, strict=True):
            with tf.device(device):
                subjects.append(_subject(load, self.group.implementation, remark))
                rows += [tf.shape(tensor)[0] for tensor in load.gathers]
        is_settled = all(isinstance(s, str) for s in subjects) and len(set(subjects)) == 1
        with tf.device(HOST):
            table = tf.stack(rows) if rows else None
            if self._roll_call.workers > 1 or not is_settled:
                values = tf.cast(table, tf.int64) if rows else tf.zeros([0], tf.int64)
                table = tf.cast(self._roll_call.begin(tf.stack(subjects), values), tf.int32)
            shape = [self.group.size, len(loads[0].gathers)]
            return None if table is None else tf.reshape(table, shape)

    def _send(self, layout: "_Layout | None", index: int, load: Load) -> Load:
        device = self._devices[index]
        sums = [self._sum(device, tensor) for tensor in load.sums]
        gathers = self._gather(index, load.gathers, layout) if layout else []
        if not load.scatters and not load.stacks:
            return Load(sums, gathers, [], [])
        replica = self._roll_call.worker * len(self._devices) + index
        ring = self.group.run("gather", device, tf.constant([replica], tf.int64), self._lane)
        places = tf.argmax(ring == tf.range(self.group.size, dtype=tf.int64)[:, None], axis=1)
        scatters = [self._scatter(device, table, replica, ring) for table in load.scatters]
        stacks = [tf.gather(self._stack(device, row), places) for row in load.stacks]
        return Load(sums, gathers, scatters, stacks)

    def _scatter(self, device: str, table: tf.Tensor, replica: int, ring: tf.Tensor) -> tf.Tensor:
        if not self.group.can_scatter:
            return self._sum(device, table)[replica : replica + 1]
        flat = tf.reshape(tf.gather(tf.cast(table, self._summed_as(table.dtype)), ring), [-1])
        own = self.group.run("scatter", device, flat, self._lane)
        return tf.reshape(tf.cast(own, table.dtype), [1, table.shape[1]])

    def _stack(self, device: str, row: tf.Tensor) -> tf.Tensor:
        """Returns all replicas' rows, in the order of the ring."""
        rows = self.group.run("gather", device, tf.reshape(row, [-1]), self._lane)
        return tf.reshape(rows, [self.group.size, row.shape[1]])

    def _summed_as(self, dtype: tf.DType) -> tf.DType:
        is_carried = (
            dtype == tf.bfloat16 and self._compresses and self.group.implementation == "ring"
        )
        return dtype if is_carried else summed_as(dtype)

    def _sum(self, device: str, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.dtype.is_complex:
            return tf.bitcast(
                self._sum(device, tf.bitcast(tensor, tensor.dtype.real_dtype)), tensor.dtype
            )
        flat = tf.reshape(tf.cast(tensor, self._summed_as(tensor.dtype)), [-1])
        if tensor.shape.num_elements():
            flat = self.group.run("sum", device, flat, self._lane)
        else:  # It may be empty, which can crash the collective. Padding by nothing is no copy.
            size = tf.size(flat)
            padded = tf.pad(flat, [[0, 1 - tf.minimum(size, 1)]])
            flat = self.group.run("sum", device, padded, self._lane)[:size]
        total = tf.reshape(tf.cast(flat, tensor.dtype), tf.shape(tensor))
        total.set_shape(tensor.shape)
        return total

    def _gather(
        self, index: int, tensors: Sequence[tf.Tensor], layout: "_Layout"
    ) -> list[tf.Tensor]:
        count, replica = self.group.size, self._roll_call.worker * len(self._devices) + index
        signature = tf.bitcast(tf.constant(replica, tf.int64), _UNIT)
        pieces = [tf.reshape(_as_units(tensor), [-1]) for tensor in tensors]
        padding = tf.zeros(layout.sizes[replica, -1:], _UNIT)
        block = tf.concat([signature, *pieces, padding], 0)
        blocks = self.group.run("gather", self._devices[index], block, self._lane)

        # They come in the order of the ring, which follows the tasks' names and the GPUs' links.
        blocks = tf.reshape(blocks, [count, -1])
        senders = tf.bitcast(blocks[:, :_UNITS_OF_ID], tf.int64)
        is_from = senders == tf.range(count, dtype=tf.int64)[:, None]
        in_order = tf.gather(blocks, tf.argmax(is_from, axis=1))

        stride = len(tensors) + 2
        sizes = tf.reshape(layout.sizes, [count * stride])
        received = tf.split(tf.reshape(in_order, [-1]), sizes, num=count * stride)
        return [
            _restored(tf.concat(received[i + 1 :: stride], 0), tensor, layout.rows[i : i + 1])
            for i, tensor in enumerate(tensors)
        ]

    def _on_each_device(self, work: Callable[[int, Load], T], loads: Sequence[Load]) -> list[T]:
        def run(index: int) -> T:
            with tf.device(self._devices[index]):
                return work(index, loads[index])

        if not tf.executing_eagerly() or len(loads) == 1:
            return list(map(run, range(len(loads))))
        with concurrent.futures.ThreadPoolExecutor(len(loads)) as pool:  # Each waits for all.
            return list(pool.map(run, range(len(loads))))


class _Layout(NamedTuple):
    sizes: tf.Tensor  # For each replica, the units of its id, of each tensor, and of its padding.
    rows: tf.Tensor  # Of each tensor, over all replicas.

    @classmethod
    def of(cls, tensors: Sequence[tf.Tensor], rows: tf.Tensor) -> "_Layout":
        shapes = [tf.shape(tensor) for tensor in tensors]
        with tf.device(HOST):
            units = [
                tf.reduce_prod(shape[1:]) * _units_in(tensor.dtype)
                for shape, tensor in zip(shapes, tensors, strict=True)
            ]
            sizes = tf.pad(rows * units, [[0, 0], [1, 0]], constant_values=_UNITS_OF_ID)
            used = tf.reduce_sum(sizes, 1, keepdims=True)
            length = tf.gather(_LENGTHS, tf.searchsorted(_LENGTHS, tf.reduce_max(used, 0)))
            return cls(tf.concat([sizes, length - used], 1), tf.reduce_sum(rows, 0))


def _subject(load: Load, implementation: str, remark: str | tf.Tensor) -> str | tf.Tensor:
    """Describes a load, in the same words whether or not its shapes are known while tracing."""
    text, unknown = "", []
    kinds = (
        ("a sum of", 0, load.sums),
        ("a gather of rows of", 1, load.gathers),
        ("a scatter of rows of", 1, load.scatters),
        ("a stack of rows of", 1, load.stacks),
    )
    for words, first_axis, tensors in kinds:
        for tensor in tensors:
            shape = tensor.shape[first_axis:]
            if not shape.is_fully_defined():
                unknown.append(tf.shape(tensor)[first_axis:])
            text += f"{words} {tensor.dtype.name}{_in_words(shape)}\n"
    with tf.device(HOST):
        described = tf.strings.format(text, unknown, summarize=-1) if unknown else text
        return f"an exchange of tensors by {implementation}\n" + remark + described


def packed(tensors: Sequence[tf.Tensor]) -> str:
    """Returns a remark about tensors that share a buffer, whose size alone does not tell them."""
    return "".join(f"a sum of {t.dtype.name}{_in_words(t.shape)} among others\n" for t in tensors)


def _in_words(shape: tf.TensorShape) -> str:
    """Spells a shape as `tf.strings.format` does, or leaves a gap for that to fill."""
    return f"[{' '.join(map(str, shape))}]" if shape.is_fully_defined() else "{}"


def summed_as(dtype: tf.DType) -> tf.DType:
    """NCCL takes neither bfloat16 nor booleans, and int32 lives on the host."""
    if dtype == tf.bfloat16:
        return tf.float32
    return tf.int64 if dtype.is_integer or dtype.is_bool else dtype


def _units_in(dtype: tf.DType) -> int:
    return max(dtype.size // _UNIT.size, 1)


def _as_units(tensor: tf.Tensor) -> tf.Tensor:
    return (tf.cast if tensor.dtype.size < _UNIT.size else tf.bitcast)(tensor, _UNIT)


def _restored(units: tf.Tensor, like: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    if _units_in(like.dtype) > 1:
        units = tf.reshape(units, [-1, _units_in(like.dtype)])
    units = (tf.cast if like.dtype.size < _UNIT.size else tf.bitcast)(units, like.dtype)
    result = tf.reshape(units, tf.concat([rows, tf.shape(like)[1:]], 0))
    result.set_shape(tf.TensorShape([None]).concatenate(like.shape[1:]))
    return result
