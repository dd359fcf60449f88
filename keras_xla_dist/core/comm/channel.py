"""Runs one round of collectives between replicas, in one process or in several.

A round may mix all-reduces, all-gathers and reduce-scatters. Between workers, a roll call first
checks that all are about to send the same thing, unless the round was forecast. Tensors whose rows
differ by replica are gathered in one `GatherBuffer`, along with any small sums.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm import failures, forecast, gather_buffers, nccl, watchdog
from keras_xla_dist.core.comm.collectives import HOST, Group, Kind, in_own_thread
from keras_xla_dist.core.comm.gather_buffers import GatherBuffer
from keras_xla_dist.core.comm.roll_call import RollCall
from keras_xla_dist.core.devices import identity
from keras_xla_dist.core.graph.buckets import in_order
from keras_xla_dist.core.graph.op_facts import wire_dtype
from keras_xla_dist.core.graph.slices import with_zeros

T = TypeVar("T")
_lanes = itertools.count(1)
_rings: dict[Any, tuple[int, ...]] = {}


class Expendable(list[tf.Tensor]):
    """Holds terms that an eager exchange may replace with their sums, to free each one early."""


class Load(NamedTuple):
    """A load holds the tensors that one replica sends or receives in a round."""

    sums: Sequence[tf.Tensor] = ()
    gathers: Sequence[tf.Tensor] = ()  # Joined along their first axis, in the replicas' order.
    # Matrices with a row for each replica, which receives the sum of those rows.
    scatters: Sequence[tf.Tensor] = ()
    stacks: Sequence[tf.Tensor] = ()  # Matrices of one row. Each replica receives all those rows.


class Channel:
    """A channel exchanges loads between replicas by TensorFlow's collectives.

    `wish` asks for an implementation: "auto", "nccl" or "ring".
    """

    def __init__(
        self, devices: tuple[str, ...], roll_call: RollCall, wish: str, compresses: bool = False
    ) -> None:
        self._devices = devices
        self._roll_call = roll_call
        self._wish = wish
        self._compresses = compresses  # Whether bfloat16 is meant to be summed as such.
        # Within a process, models may train in several threads at once.
        self._lane = next(_lanes) if roll_call.workers == 1 else 0
        self._identity = identity(devices), roll_call.workers, wish

    @functools.cached_property
    def group(self) -> Group:
        return nccl.group_for(self._devices, self._roll_call, self._wish)

    @property
    def knows_ring(self) -> bool:
        """Returns whether `ring` can answer without talking to the other workers."""
        return self._roll_call.workers == 1 or self._identity in _rings

    def ring(self) -> tuple[int, ...]:
        """Returns the replicas in the collectives' order, which follows names and GPUs' links."""

        def gather(index: int, group: Group) -> tf.Tensor:
            own = tf.constant([self._replica(index)], tf.int64)
            return group.run("gather", self._devices[index], own, self._lane)

        def learn() -> tuple[int, ...]:
            groups = [self.group] * len(self._devices)
            self._roll_call.gather("a question for the order of the ring", np.zeros(0, np.int64))
            with watchdog.watching():
                return tuple(self._on_each_device(gather, groups)[0].numpy().tolist())

        if self._identity not in _rings:
            _rings[self._identity] = in_own_thread(learn)
        return _rings[self._identity]

    def exchange(
        self, loads: Sequence[Load], remark: str | tf.Tensor = "", in_ring_order: bool = False
    ) -> list[Load]:
        """Sends a load from each local device, and returns the load that each one receives.

        Args:
            loads: Sums must have the same shape on all replicas, and gathers the same rows.
            remark: Anything else that must be the same on all workers, in whole lines.
            in_ring_order: Whether the rows of scatters and stacks are in the order of `ring`, which
                saves copying them.
        """
        is_alone, first = self._roll_call.workers == 1, loads[0]
        if first.scatters or first.stacks or (first.gathers and is_alone):
            self.ring()
        # Only a worker that is ready to send may start the clock, or be waited for.
        with tf.control_dependencies([] if is_alone else tf.nest.flatten(loads)):
            received = self._exchange(loads, remark, in_ring_order)
        if is_alone:
            return received
        with tf.control_dependencies(tf.nest.flatten(received)):
            # After an abort, NCCL reports success with whatever its buffer holds.
            ended = self._roll_call.end(checks_for_abort=self.group.implementation == "nccl")
        with tf.control_dependencies([ended]):
            return self._on_each_device(
                lambda _, load: tf.nest.map_structure(tf.identity, load), received
            )

    def _first_collective(self, load: Load) -> forecast.Collective | None:
        """Returns the round's first collective, or None if that is a gather of `GatherBuffer`s."""
        collective: forecast.Collective
        if load.gathers or not any(load):
            return None
        if load.sums:
            collective = "sum", self._summed_as(load.sums[0].dtype)
        elif load.stacks:
            collective = "gather", load.stacks[0].dtype
        else:
            collective = "scatter", load.scatters[0].dtype
        # Between workers, the first collective must be one that can be forecast.
        return (
            collective
            if self._roll_call.workers == 1 or collective in forecast.FORESEEABLE
            else None
        )

    def _exchange(
        self, loads: Sequence[Load], remark: str | tf.Tensor, in_ring_order: bool
    ) -> list[Load]:
        call, group, collective = self._roll_call, self.group, self._first_collective(loads[0])
        has_buffers, (kind, dtype) = collective is None, collective or gather_buffers.COLLECTIVE
        head = f"an exchange of tensors by {group.implementation}\n"
        foot = f"nothing more in its {kind} of {dtype.name} in group {group.key}\n"
        subjects = self._on_each_device(lambda _, load: _subject(load, head, remark, foot), loads)
        is_settled = all(isinstance(s, str) for s in subjects) and len(set(subjects)) == 1

        def first_to_send(_: int, load: Load) -> tf.Tensor:
            if kind == "scatter":
                return self._table(load.scatters[0], in_ring_order)
            return self._flat(load.sums[0]) if load.sums else tf.reshape(load.stacks[0], [-1])

        sent = self._on_each_device(self._gather_buffer if has_buffers else first_to_send, loads)
        lengths = self._on_each_device(
            lambda _, own: own.length if has_buffers else tf.size(own, tf.int64), sent
        )
        with tf.device(HOST):
            texts, length = tf.stack(subjects), tf.cast(tf.reduce_max(lengths), tf.int64)
            if call.workers > 1:
                terms = call.begin(texts, forecast.code_of(group, (kind, dtype)), length)
                length, before = terms[2], [terms]
            else:
                before = [] if is_settled else [call.compare(texts)]

        def send(length: tf.Tensor, index: int, own: Any) -> tf.Tensor:
            return self._run(kind, index, own.packed(length) if has_buffers else own)

        def send_what_did_not_fit(index: int, own: Any) -> tf.Tensor:
            return tf.cond(fits, lambda: first[index], lambda: send(longest, index, own))

        with tf.control_dependencies(before):
            got = first = self._on_each_device(functools.partial(send, length), sent)
        if call.workers > 1:
            with tf.device(self._devices[0]):
                if has_buffers:
                    marks = sent[0].heads(first[0], group.size)
                else:
                    marks = tf.reshape(first[0], [1 if kind == "sum" else group.size, -1])[:, 0]
            with tf.device(HOST):
                marks, needs = gather_buffers.needs(marks) if has_buffers else (marks, length[None])
                longest = call.confirm(texts, terms, marks, needs)
                before, fits = [longest], longest <= length
            if has_buffers:
                got = self._on_each_device(send_what_did_not_fit, sent)

        def finish(index: int, load: Load) -> Load:
            columns = self._unpacked(sent, index, got[index]) if has_buffers else []
            arrived = {} if has_buffers else {(kind, 0): got[index]}
            return self._finish(index, load, columns, arrived, in_ring_order)

        with tf.control_dependencies(before):
            return self._on_each_device(finish, loads)

    def _gather_buffer(self, index: int, load: Load) -> GatherBuffer:
        """Packs the gathers, and the sums that are too small for a collective of their own."""
        riders = []
        for tensor in load.sums if self._roll_call.workers > 1 else ():
            none = functools.partial(tf.zeros, [0], self._summed_as(tensor.dtype))
            riders.append(self._by_size(tensor, functools.partial(self._flat, tensor), none))
        return GatherBuffer(self._replica(index), self.group.size, [*load.gathers, *riders])

    def _by_size(self, tensor: tf.Tensor, if_small: Callable[[], T], if_not: Callable[[], T]) -> T:
        """Returns `if_small()` if `tensor` is small enough to sum by a gather, else `if_not()`.

        All workers choose alike, even if only some know the size while tracing.
        """
        # Between two replicas, a gather moves no more bytes than a sum.
        most = (2**21 if self.group.size == 2 else 2**15) // tensor.dtype.size
        if (size := tensor.shape.num_elements()) is None:
            return tf.cond(tf.size(tensor, tf.int64) <= most, if_small, if_not)
        return if_small() if size <= most else if_not()

    def _unpacked(
        self, sent: list[GatherBuffer], index: int, got: tf.Tensor
    ) -> list[list[tf.Tensor]]:
        if self._roll_call.workers > 1:
            return sent[index].unpacked(got, *sent[index].contents(got, self.group.size))
        # The host knows all sizes, and need not wait for the device to read them.
        return sent[index].unpacked(got, np.argsort(self.ring()), [one.rows for one in sent])

    def _finish(
        self,
        index: int,
        load: Load,
        columns: list[list[tf.Tensor]],
        arrived: dict[tuple[Kind, int], tf.Tensor],
        in_ring_order: bool,
    ) -> Load:
        """Runs the round's remaining collectives, and returns the load that a replica receives.

        `arrived` has the first collective's result, by its kind and its place in the load.
        """

        def moved(kind: Kind, place: int, flatten: Callable[[], tf.Tensor]) -> tf.Tensor:
            got = arrived.get((kind, place))
            return self._run(kind, index, flatten()) if got is None else got

        def total(place: int, tensor: tf.Tensor) -> tf.Tensor:
            def apart() -> tf.Tensor:
                return _shaped(moved("sum", place, lambda: self._flat(tensor)), tensor)

            if not (terms := columns[len(load.gathers) + place :]):
                return apart()
            return self._by_size(tensor, lambda: _shaped(tf.add_n(terms[0]), tensor), apart)

        def scatter(place: int, table: tf.Tensor) -> tf.Tensor:
            own = moved("scatter", place, lambda: self._table(table, in_ring_order))
            return tf.reshape(tf.cast(own, table.dtype), [1, table.shape[1]])

        def stack(place: int, row: tf.Tensor) -> tf.Tensor:
            rows = moved("gather", place, lambda: tf.reshape(row, [-1]))
            rows = tf.reshape(rows, [self.group.size, row.shape[1]])
            return rows if in_ring_order else in_order(rows, np.argsort(self.ring()))

        totals = load.sums if isinstance(load.sums, Expendable) else list(load.sums)
        for place in range(len(totals)):
            totals[place] = total(place, totals[place])
        return Load(
            list(totals),
            [tf.concat(blocks, 0) for blocks in columns[: len(load.gathers)]],
            list(itertools.starmap(scatter, enumerate(load.scatters))),
            list(itertools.starmap(stack, enumerate(load.stacks))),
        )

    def _replica(self, index: int) -> int:
        return self._roll_call.worker * len(self._devices) + index

    def _run(self, kind: Kind, index: int, flat: tf.Tensor) -> tf.Tensor:
        if kind != "scatter" or self.group.can_scatter:
            return self.group.run(kind, self._devices[index], flat, self._lane)
        totals = tf.reshape(self._run("sum", index, flat), [self.group.size, -1])
        return totals[self.ring().index(self._replica(index))]

    def _table(self, table: tf.Tensor, in_ring_order: bool) -> tf.Tensor:
        rows = table if in_ring_order else in_order(table, self.ring())
        return tf.reshape(tf.cast(rows, self._summed_as(table.dtype)), [-1])

    def _summed_as(self, dtype: tf.DType) -> tf.DType:
        is_carried = dtype == tf.bfloat16 and self._compresses
        return dtype if is_carried else wire_dtype(dtype.real_dtype)

    def _flat(self, tensor: tf.Tensor) -> tf.Tensor:
        real = tf.bitcast(tensor, tensor.dtype.real_dtype) if tensor.dtype.is_complex else tensor
        flat = tf.reshape(tf.cast(real, self._summed_as(tensor.dtype)), [-1])
        if tensor.shape.num_elements():
            return flat
        # An empty tensor can crash the collective, so it gets one zero. Padding by zero elements
        # makes no copy.
        missing = 1 - tf.minimum(tf.size(flat), 1)
        if flat.dtype.is_integer:
            return with_zeros(flat, after=missing)
        return tf.pad(flat, [[0, missing]])

    def _on_each_device(self, work: Callable[[int, Any], T], loads: Sequence[Any]) -> list[T]:
        def run(index: int) -> T:
            with tf.device(self._devices[index]):
                return work(index, loads[index])

        if not tf.executing_eagerly() or len(loads) == 1:
            return list(map(run, range(len(loads))))
        return failures.side_by_side([functools.partial(run, i) for i in range(len(loads))])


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
    """Describes tensors that share a buffer, since its size alone does not identify them."""
    return "".join(f"a sum of {t.dtype.name}{_in_words(t.shape)} among others\n" for t in tensors)


def _in_words(shape: tf.TensorShape) -> str:
    """Spells a shape as `tf.strings.format` does, or leaves a gap for that to fill."""
    return f"[{' '.join(map(str, shape))}]" if shape.is_fully_defined() else "{}"
