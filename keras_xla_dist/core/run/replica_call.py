"""Runs a function that every replica calls from `strategy.run`, as one program.

A `merge_call` collects the arguments of all local replicas, and one driver then runs the step for
all of them. `kxd.function` and a direct call of `train_step` come this way.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm import failures
from keras_xla_dist.core.comm.channel import Load
from keras_xla_dist.core.config import Layout, StepConfig, WrittenFor
from keras_xla_dist.core.graph.structures import flat_tensors, replace_tensors, spec_like
from keras_xla_dist.core.partition.recording import Recording
from keras_xla_dist.core.partition.trace import Trace
from keras_xla_dist.core.private.hooks import without_autograph
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.run.cache import ProgramCache
from keras_xla_dist.core.run.driver import Driver
from keras_xla_dist.core.run.notices import Notices
from keras_xla_dist.core.run.program import Program
from keras_xla_dist.core.variables import creation
from keras_xla_dist.options import JitCompile

_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)
Rows = tuple[int, ...] | None  # The rows of every replica of the job, if they are known.
# Takes the replicas, the specs of the arguments, their rows, and whether the trace is for XLA.
Record = Callable[[Replicas, Any, Rows, bool], tuple[Recording, StepConfig]]


class ReplicaCall:
    """Calls one function on all replicas, with a trace for each strategy and kind of arguments.

    Args:
        count_rows: Turns the local replicas' static rows into those of all replicas. Only a
            function of the global batch has it.
    """

    def __init__(
        self,
        record: Record,
        notices: Notices,
        max_shapes: int,
        count_rows: Callable[[Rows], Rows] | None = None,
        before_first_run: Callable[[Trace], None] | None = None,
    ) -> None:
        self._before_first_run = before_first_run
        self._record = record
        self._notices = notices
        self._count_rows = count_rows
        self._cache = ProgramCache(max_shapes)
        self._replacements = creation.replacements()

    @without_autograph
    def __call__(self, arguments: Any, jit_compile: JitCompile) -> Any:
        context = tf.distribute.get_replica_context()
        if context is None:
            raise RuntimeError(
                "This step runs on replicas. Inside `strategy.scope()`, call it as "
                "`strategy.run(step, args=(...))`."
            )
        if not tf.distribute.has_strategy():
            return self._run_all(jit_compile, context.strategy, arguments)
        run_all = without_autograph(functools.partial(self._run_all, jit_compile))
        return context.merge_call(run_all, args=(arguments,))

    def program(
        self, strategy: tf.distribute.Strategy, arguments: Any, mode: JitCompile
    ) -> Program:
        """Returns the program for arguments that may hold one value for each replica."""
        replicas = Replicas.of(strategy)
        return self._driver(replicas, _by_replica(replicas, arguments), mode).program

    def _run_all(self, mode: JitCompile, strategy: tf.distribute.Strategy, arguments: Any) -> Any:
        replicas = Replicas.of(strategy)
        parts = _by_replica(replicas, arguments)
        tensors = flat_tensors(parts)
        shapes = tuple(str(tensor.shape) for tensor in tensors)
        if is_loose := bool(mode) and not self._cache.admits(shapes):
            self._cache.give_up(mode, self._notices, "The step's input")
            mode = False
        if len(self._cache.drivers) > 2 * self._cache.limit:
            self._notices.warn(
                "The step has been traced and compiled for many different arguments. Pass numbers "
                "that change as tensors, with `tf.constant`.",
                UserWarning,
            )
        driver = self._driver(replicas, parts, mode, is_loose)
        trace = driver.program.trace
        if self._before_first_run and not driver.proven:
            self._before_first_run(trace)
        with failures.on_all_workers(replicas):
            outputs = driver.run(shapes, tensors, self._notices)
        width = len(trace.outputs)
        results = [trace.pack(outputs[i * width : (i + 1) * width]) for i in range(len(parts))]
        return tf_private.regroup(results) if len(results) > 1 else results[0]

    def _driver(
        self, replicas: Replicas, parts: list[Any], mode: JitCompile, is_loose: bool = False
    ) -> Driver:
        specs = tf.nest.map_structure(functools.partial(self._spec, is_loose), *parts)
        structure = repr(tf.nest.map_structure(lambda _: 0, specs))
        rows = self._count_rows(_static_rows(parts)) if self._count_rows else None
        key = replicas.strategy, mode, structure, rows, tuple(map(_Leaf, tf.nest.flatten(specs)))
        if self._replacements != creation.replacements():
            self._cache, self._replacements = (
                ProgramCache(self._cache.limit),
                creation.replacements(),
            )

        def make() -> Driver:
            recording, config = self._record(replicas, specs, rows, bool(mode))
            program = Program(recording, specs, config, mode)
            return Driver(program, functools.partial(_spread, program, specs), flat_tensors)

        return self._cache.driver(key, sum(rows or ()), make)

    def _spec(self, is_loose: bool, first: Any, *others: Any) -> Any:
        if not isinstance(first, _TENSORS):
            if any(_Leaf(other) != _Leaf(first) for other in others):
                raise ValueError(
                    "The replicas were given different Python values, but all run the same "
                    f"graph. Pass tensors instead. Received: {[first, *others]!r}"
                )
            return first
        spec = tf.type_spec_from_value(first)
        spec = spec.most_specific_common_supertype([tf.type_spec_from_value(o) for o in others])
        if isinstance(first, tf.IndexedSlices) or not spec.shape.rank:
            return spec
        shape = [None] * spec.shape.rank if is_loose else spec.shape.as_list()
        if (is_loose and len(shape) > 2) or (
            is_loose and spec.dtype.is_floating and len(shape) > 1
        ):
            shape[-1] = spec.shape[-1]  # Layers need to know their features.
        return spec_like(first, [None, *shape[1:]] if self._count_rows else shape)


@dataclasses.dataclass(frozen=True, eq=False)
class _Leaf:
    """Wraps an argument as a cache key: by value if it has a plain one, else by identity."""

    value: Any

    def identity(self) -> tuple[Any, Any]:
        is_plain = isinstance(self.value, tf.TypeSpec | str | bytes | int | float | None)
        return type(self.value), self.value if is_plain else id(self.value)

    def __hash__(self) -> int:
        return hash(self.identity())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Leaf) and self.identity() == other.identity()


def _static_rows(parts: list[Any]) -> Rows:
    """Returns each part's rows, if all its tensors have the same known number."""
    tensors = ([leaf for leaf in tf.nest.flatten(p) if isinstance(leaf, _TENSORS)] for p in parts)
    counts = [{leaf.shape[0] for leaf in own if leaf.shape.rank} for own in tensors]
    is_known = all(len(own) == 1 and None not in own for own in counts)
    return tuple(own.pop() for own in counts) if is_known else None


def _by_replica(replicas: Replicas, arguments: Any) -> list[Any]:
    def convert(leaf: Any) -> Any:
        return tf.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf

    def select(index: int, leaf: Any) -> Any:
        is_variable = isinstance(leaf, tf.Variable)
        return leaf if is_variable else convert(tf_private.select_replica(index, leaf))

    return [
        tf.nest.map_structure(functools.partial(select, index), arguments)
        for index in range(len(replicas.devices))
    ]


def _spread(
    program: Program, specs: Any, tensors: Sequence[tf.Tensor]
) -> tuple[list[Layout], list[list[Any]]]:
    replicas, trace = program.replicas, program.trace
    width = len(tensors) // len(replicas.devices)
    inputs = [list(tensors[i * width : (i + 1) * width]) for i in range(len(replicas.devices))]
    ids = range(replicas.first_id, replicas.first_id + len(inputs))
    if not any(part.consumers() for part in trace.inputs[1 : len(Layout._fields)]):
        unread = [(index, index, 1, replicas.count, replicas.count, 1) for index in ids]
        return [Layout(*map(tf.constant, layout)) for layout in unread], inputs

    own_rows = [_count_rows(replace_tensors(specs, own)) for own in inputs]
    sent = [
        tf.one_hot(i, replicas.count, dtype=tf.int64) * n
        for i, n in zip(ids, own_rows, strict=True)
    ]
    # Each worker has traced its own lengths as constants, so the workers must check that they
    # agree.
    lengths = "".join(
        f"rows of shape {spec.shape[1:]}\n" for spec in flat_tensors(specs) if spec.shape.rank
    )
    remark = lengths if trace.config.written_for is WrittenFor.ONE_DEVICE else ""
    received = program.transport.exchange([Load([part]) for part in sent], remark)
    layouts = []
    for index, load in zip(ids, received, strict=True):
        counts = tf.cast(load.sums[0], tf.int32)
        first = tf.reduce_sum(counts[:index]) * tf.sign(counts[index])
        totals = tf.reduce_sum(counts), tf.reduce_sum(tf.sign(counts))
        held = tf.maximum(counts[index], int(trace.config.some_idle))
        layouts.append(Layout(tf.constant(index), first, counts[index], *totals, held))
    if trace.config.some_idle:
        inputs = [
            flat_tensors(tf.nest.map_structure(_with_a_row, replace_tensors(specs, own)))
            for own in inputs
        ]
    return layouts, inputs


def _count_rows(arguments: Any) -> tf.Tensor:
    for leaf in tf.nest.flatten(arguments):
        if isinstance(leaf, _TENSORS) and leaf.shape.rank:
            is_ragged = isinstance(leaf, tf.RaggedTensor)
            return leaf.nrows(tf.int64) if is_ragged else tf.shape(leaf, tf.int64)[0]
    return tf.constant(1, tf.int64)


def _with_a_row(leaf: Any) -> Any:
    """Gives an empty shard the filler row that an idle replica runs on."""
    if not isinstance(leaf, tf.Tensor) or not leaf.shape.rank or leaf.shape[0]:
        return leaf
    margins = [[0, tf.maximum(1 - tf.shape(leaf)[0], 0)]] + [[0, 0]] * (leaf.shape.rank - 1)
    return tf.pad(leaf, margins, constant_values=tf.zeros((), leaf.dtype))
