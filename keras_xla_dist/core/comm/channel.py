"""One round of sums and gathers between replicas, in one process or in several."""

import concurrent.futures
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from keras_xla_dist.core.comm import forecast, nccl, parcels
from keras_xla_dist.core.comm.collectives import HOST, Group
from keras_xla_dist.core.comm.parcels import Parcel
from keras_xla_dist.core.comm.roll_call import RollCall
from keras_xla_dist.options import NO_BFLOAT16

T = TypeVar("T")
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
        is_alone, (sums, *others) = self._roll_call.workers == 1, loads[0]
        opening: forecast.Opening = "gather", parcels.UNIT
        if sums and not any(others):
            summed: forecast.Opening = "sum", self._summed_as(sums[0].dtype)
            opening = summed if is_alone or summed in forecast.OPENINGS else opening
        # Only a worker that is ready to send may start the clock, or be waited for.
        with tf.control_dependencies([] if is_alone else tf.nest.flatten(loads)):
            received = self._exchange(loads, opening, remark)
        if is_alone:
            return received
        with tf.control_dependencies(tf.nest.flatten(received)):
            # After an abort, NCCL reports success with whatever its buffer holds.
            ended = self._roll_call.end(checks_for_abort=self.group.implementation == "nccl")
        with tf.control_dependencies([ended]):
            return self._on_each_device(
                lambda _, load: tf.nest.map_structure(tf.identity, load), received
            )

    def _exchange(
        self, loads: Sequence[Load], opening: forecast.Opening, remark: str | tf.Tensor
    ) -> list[Load]:
        call, group, (kind, dtype) = self._roll_call, self.group, opening
        head = f"an exchange of tensors by {group.implementation}\n"
        foot = f"nothing more in its {kind} of {dtype.name} in group {group.key}\n"
        subjects = self._on_each_device(lambda _, load: _subject(load, head, remark, foot), loads)
        is_settled = all(isinstance(s, str) for s in subjects) and len(set(subjects)) == 1
        if kind == "sum":
            sent = self._on_each_device(lambda _, load: self._flat(load.sums[0]), loads)
            lengths = self._on_each_device(lambda _, flat: tf.size(flat), sent)
        else:
            sent = self._on_each_device(self._parcel, loads)
            lengths = [parcel.length for parcel in sent]
        with tf.device(HOST):
            texts, length = tf.stack(subjects), tf.cast(tf.reduce_max(lengths), tf.int64)
            if call.workers > 1:
                terms = call.begin(texts, forecast.code_of(group, opening), length)
                length, before = terms[2], [terms]
            else:
                before = [] if is_settled else [call.compare(texts)]

        def send(length: tf.Tensor, index: int, own: Any) -> tf.Tensor:
            flat = own if kind == "sum" else own.packed(length)
            return group.run(kind, self._devices[index], flat, self._lane)

        def send_what_did_not_fit(index: int, own: Any) -> tf.Tensor:
            return tf.cond(fits, lambda: first[index], lambda: send(longest, index, own))

        with tf.control_dependencies(before):
            got = first = self._on_each_device(functools.partial(send, length), sent)
        if call.workers > 1:
            with tf.device(self._devices[0]):
                marks = first[0][:1] if kind == "sum" else sent[0].heads(first[0], group.size)
            with tf.device(HOST):
                marks, needs = (marks, length[None]) if kind == "sum" else parcels.needs(marks)
                longest = call.confirm(texts, terms, marks, needs)
                before, fits = [longest], longest <= length
            if kind == "gather":
                got = self._on_each_device(send_what_did_not_fit, sent)
        with tf.control_dependencies(before):
            finish = self._finish_sums if kind == "sum" else self._finish
            return self._on_each_device(lambda i, load: finish(i, load, sent[i], got[i]), loads)

    def _finish_sums(self, index: int, load: Load, sent: tf.Tensor, got: tf.Tensor) -> Load:
        rest = [self._sum(self._devices[index], tensor) for tensor in load.sums[1:]]
        return Load([_shaped(got, load.sums[0]), *rest], [], [], [])

    def _parcel(self, index: int, load: Load) -> Parcel:
        """Packs the gathers, and the sums that are too small for a collective of their own."""
        riders = []
        for tensor in load.sums if self._roll_call.workers > 1 else ():
            none = functools.partial(tf.zeros, [0], self._summed_as(tensor.dtype))
            riders.append(self._by_size(tensor, functools.partial(self._flat, tensor), none))
        return Parcel(self._replica(index), [*load.gathers, *riders])

    def _by_size(self, tensor: tf.Tensor, if_small: Callable[[], T], if_not: Callable[[], T]) -> T:
        """Workers choose alike, even if only some know the size while tracing."""
        # Between two replicas, a gather moves no more bytes than a sum.
        most = (2**21 if self.group.size == 2 else 2**15) // tensor.dtype.size
        if (size := tensor.shape.num_elements()) is None:
            return tf.cond(tf.size(tensor, tf.int64) <= most, if_small, if_not)
        return if_small() if size <= most else if_not()

    def _finish(self, index: int, load: Load, sent: Parcel, got: tf.Tensor) -> Load:
        device, count = self._devices[index], self.group.size
        ring, places, columns = sent.unpacked(got, count)

        def total(tensor: tf.Tensor, terms: list[tf.Tensor] | None) -> tf.Tensor:
            apart = functools.partial(self._sum, device, tensor)
            if terms is None:
                return apart()
            return self._by_size(tensor, lambda: _shaped(tf.add_n(terms), tensor), apart)

        sums = itertools.zip_longest(load.sums, columns[len(load.gathers) :])
        return Load(
            list(itertools.starmap(total, sums)),
            [tf.concat(blocks, 0) for blocks in columns[: len(load.gathers)]],
            [self._scatter(device, table, self._replica(index), ring) for table in load.scatters],
            [tf.gather(self._stack(device, row), places) for row in load.stacks],
        )

    def _replica(self, index: int) -> int:
        return self._roll_call.worker * len(self._devices) + index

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
        return dtype if is_carried else summed_as(dtype.real_dtype)

    def _sum(self, device: str, tensor: tf.Tensor) -> tf.Tensor:
        return _shaped(self.group.run("sum", device, self._flat(tensor), self._lane), tensor)

    def _flat(self, tensor: tf.Tensor) -> tf.Tensor:
        real = tf.bitcast(tensor, tensor.dtype.real_dtype) if tensor.dtype.is_complex else tensor
        flat = tf.reshape(tf.cast(real, self._summed_as(tensor.dtype)), [-1])
        if tensor.shape.num_elements():
            return flat
        # It may be empty, which can crash the collective. Padding by nothing is no copy.
        return tf.pad(flat, [[0, 1 - tf.minimum(tf.size(flat), 1)]])

    def _on_each_device(self, work: Callable[[int, Any], T], loads: Sequence[Any]) -> list[T]:
        def run(index: int) -> T:
            with tf.device(self._devices[index]):
                return work(index, loads[index])

        if not tf.executing_eagerly() or len(loads) == 1:
            return list(map(run, range(len(loads))))
        with concurrent.futures.ThreadPoolExecutor(len(loads)) as pool:  # Each waits for all.
            return list(pool.map(run, range(len(loads))))


def _shaped(flat: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Undoes `Channel._flat`."""
    if not like.shape.num_elements():
        flat = flat[: tf.size(like) * (1 + like.dtype.is_complex)]
    if like.dtype.is_complex:
        flat = tf.bitcast(tf.reshape(flat, [-1, 2]), like.dtype)
    total = tf.reshape(tf.cast(flat, like.dtype), tf.shape(like))
    total.set_shape(like.shape)
    return total


def _subject(load: Load, head: str, remark: str | tf.Tensor, foot: str) -> str | tf.Tensor:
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
        return head + remark + described + foot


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
