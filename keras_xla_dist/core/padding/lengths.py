"""Tests on the host what a proof has assumed of a batch, which gives each row its live lengths."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm.collectives import HOST
from keras_xla_dist.core.memory.tasks import Item, Task
from keras_xla_dist.core.padding import spans, tails
from keras_xla_dist.core.padding.proof import Proof
from keras_xla_dist.core.padding.sequences import INDEXED
from keras_xla_dist.core.padding.spans import ROWS, Factor, Span
from keras_xla_dist.core.partition.values import Shape

_SUMS = {"Add": 1, "AddN": 1, "AddV2": 1, "Sub": -1}  # With the sign of all terms but the first.


class Term(NamedTuple):
    """Says how masks change a softmax's scores: an operation, and its operands.

    An operand is an early item, another term, or None for activations, which count as zero.
    """

    kind: str
    operands: tuple["Term | Item | None", ...]
    dims: tuple[Shape, ...] = ()  # Of the operand and the result, if it rearranges the elements.
    order: tuple[int, ...] = ()  # Of a transposition.


class Lengths:
    """Finds how many leading positions of each row are live, in each sequence."""

    def __init__(self, proof: Proof, inputs: Sequence[Item], may_compile: bool) -> None:
        self._proof, self._early, conditions = proof, proof.step.early, proof.conditions
        self._full = proof.step.sequences.lengths
        self._assumed = sorted(conditions.assumed, key=list(proof.guesses).index)
        picks = ((task.inputs[INDEXED[task.type][1]], n) for task, n in conditions.indices)
        self._indices = {(self._early.twin(item), n): item for item, n in picks}
        self._softmaxes: dict[Hashable, tuple[Term | Item | None, Item]] = {}
        for scores in (task.inputs[0] for task in conditions.softmaxes):
            term = self._term(scores)
            self._softmaxes[term, scores.dims, self._spans(scores)] = term, scores
        leaves = (leaf for term, _ in self._softmaxes.values() for leaf in _leaves(term))
        self._needed = list(dict.fromkeys([*self._assumed, *self._indices.values(), *leaves]))
        tasks = self._early.tasks_for(self._needed)
        read = {self._early.twin(i) for i in (*self._needed, *(i for t in tasks for i in t.inputs))}
        self._inputs = {place: item for place, item in enumerate(inputs) if item in read}
        lanes = proof.step.divided.lanes
        compiles = may_compile and all(lanes.is_open(task.group) for task in tasks)
        self._function = tf.function(self._measure, autograph=False, jit_compile=compiles)
        self._traces: dict[Hashable, Callable[..., tf.Tensor]] = {}

    def of(self, tensors: Sequence[tf.Tensor], rows: int) -> np.ndarray:
        """Takes the step's inputs for some rows, and returns their lengths as (rows, sequences)."""
        given = [tensors[place] for place in self._inputs]
        key = rows, *(tuple(tensor.shape) for tensor in given)
        with tf.device(HOST):
            if key not in self._traces:  # A plain call would add to TensorFlow's retracing warning.
                self._traces[key] = self._function.get_concrete_function(given, rows)
            return self._traces[key](given, rows).numpy()

    def _measure(self, tensors: list[tf.Tensor], rows: int) -> tf.Tensor:
        given = dict(zip(self._inputs.values(), tensors, strict=True))
        values = self._early.computed(self._needed, given, rows)
        found, proof = dict(zip(self._needed, values, strict=True)), self._proof
        lengths = [
            tf.fill([rows], reach if sequence in proof.among else self._full[sequence])
            for sequence, reach in enumerate(proof.conditions.reach)
        ]
        for item in self._assumed:
            factors, (span,) = self._factors(item), proof.spans(item)
            is_real = self._unfold(found[item], factors, rows) != proof.guesses[item]
            ends = tf.where(is_real, _along(tf.range(span.length) + 1, factors, span), 0)
            lengths[span.sequence] = tf.maximum(lengths[span.sequence], _of_rows(ends, factors))
        for (_, sequence), item in self._indices.items():
            factors, full = self._factors(item), self._full[sequence]
            indices = self._unfold(found[item], factors, rows)
            ends = tf.where((indices < 0) | (indices >= full), full, tf.cast(indices, tf.int32) + 1)
            lengths[sequence] = tf.maximum(lengths[sequence], _of_rows(ends, factors))
        sees_tail = tf.zeros([rows], tf.int32)
        for term, scores in self._softmaxes.values():
            offsets = self._offsets(term, found, rows)
            sees_tail = tf.maximum(sees_tail, self._sees_tail(offsets, scores, lengths, rows))
        return tf.where(sees_tail[:, None] > 0, self._full, tf.stack(lengths, 1))

    def _sees_tail(
        self, offsets: tf.Tensor, scores: Item, lengths: list[tf.Tensor], rows: int
    ) -> tf.Tensor:
        """Returns 1 for the rows in which a live query gives some weight to a dead key."""
        factors, (*queries, keys) = self._factors(scores), self._proof.spans(scores)
        row_span = self._spans(scores)[-1]

        def is_live(span: Span) -> tf.Tensor:
            limit = _along(lengths[span.sequence], factors, row_span)
            return _along(tf.range(span.length), factors, span) < limit

        offsets, live = self._unfold(offsets, factors, rows), is_live(keys)
        best, best_dead = (
            tf.reduce_max(tf.where(flags, offsets, -np.inf), -1, keepdims=True)
            for flags in (live, ~live)
        )
        sees = ~(best - best_dead >= tails.HUGE)
        for span in queries:
            sees &= is_live(span)
        return _of_rows(tf.cast(sees, tf.int32), factors)

    def _term(self, item: Item) -> Term | Item | None:
        """Traces an item back through the sums and selections by which masks reach it."""
        if twin := self._early.twin(item):
            return twin
        if (task := self._proof.step.graph.maker.get(item)) is None or not task.is_free:
            return None
        kind, is_early = task.type, [bool(self._early.twin(one)) for one in task.inputs]
        if kind in ("Cast", "Mask"):
            return self._term(task.inputs[-1])
        if kind in ("ExpandDims", "Reshape", "Squeeze", "Transpose"):
            operand, dims = self._term(task.inputs[0]), (task.inputs[0].dims, item.dims)
            return operand and Term("Rearrange", (operand,), dims, _order(task))
        is_scaled = (kind == "Mul" and any(is_early)) or (kind == "RealDiv" and is_early[1])
        if not (kind in _SUMS or is_scaled or (kind == "SelectV2" and is_early[0])):
            return None
        operands = tuple(map(self._term, task.inputs))
        return Term(kind, operands) if (all if is_scaled else any)(operands) else None

    def _offsets(
        self, term: Term | Item | None, found: dict[Item, tf.Tensor], rows: int
    ) -> tf.Tensor:
        """Computes a term. Its axes stay of size 1 wherever the masks are only broadcast."""
        if term is None:
            return tf.constant(0.0)
        if isinstance(term, Item):
            return found[term] if term.dtype.is_bool else tf.cast(found[term], tf.float32)
        first, *others = (self._offsets(operand, found, rows) for operand in term.operands)
        if term.kind == "Rearrange":
            old, new = ([self._early.number(size, rows) for size in dims] for dims in term.dims)
            if not first.shape.rank:
                return first
            first = tf.broadcast_to(first, old)
            return tf.transpose(first, term.order) if term.order else tf.reshape(first, new)
        if term.kind in _SUMS:
            return first + _SUMS[term.kind] * sum(others)
        if term.kind == "SelectV2":
            return tf.where(first, *others)
        return first * others[0] if term.kind == "Mul" else first / others[0]

    def _spans(self, item: Item) -> tuple[Span, ...]:
        """Returns the spans of an item's positions, and last that of its rows, if it has any."""
        step = self._proof.step
        cut = step.row_cuts.get(item)
        return *self._proof.spans(item), *(
            [spans.rows_of(item.dims, cut, step.rows)] if cut else []
        )

    def _factors(self, item: Item) -> list[Factor]:
        factors = spans.unfolded(item.dims, self._spans(item))
        # Counted from the end, as in broadcasting.
        return [factor._replace(axis=factor.axis - len(item.dims)) for factor in factors]

    def _unfold(self, tensor: tf.Tensor, factors: list[Factor], rows: int) -> tf.Tensor:
        def size(factor: Factor) -> int:
            is_broadcast = -factor.axis > tensor.shape.rank or tensor.shape[factor.axis] == 1
            return 1 if is_broadcast else self._early.number(factor.size, rows)

        return tf.reshape(tensor, list(map(size, factors)))


def _order(task: Task) -> tuple[int, ...]:
    entries = task.inputs[1].entries if task.type == "Transpose" else None
    return () if entries is None else tuple(entries.flat)


def _leaves(term: Term | Item | None) -> Iterator[Item]:
    if isinstance(term, Item):
        yield term
    for operand in term.operands if isinstance(term, Term) else ():
        yield from _leaves(operand)


def _along(vector: tf.Tensor, factors: list[Factor], span: Span) -> tf.Tensor:
    return tf.reshape(vector, [-1 if factor.span == span else 1 for factor in factors])


def _of_rows(tensor: tf.Tensor, factors: list[Factor]) -> tf.Tensor:
    """Returns the largest entry for each row, or one for all rows."""
    axes = [
        i for i, factor in enumerate(factors) if not factor.span or factor.span.sequence != ROWS
    ]
    return tf.reduce_max(tensor, axes)
