"""Prepares one step, at one size of batch, to run without its padding."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.config import Layout, WrittenFor
from keras_xla_dist.core.diagnostics import findings
from keras_xla_dist.core.memory import fusion
from keras_xla_dist.core.memory.footprint import kernels_of
from keras_xla_dist.core.memory.micro_batches import MicroBatches
from keras_xla_dist.core.memory.reading import Draft
from keras_xla_dist.core.memory.tasks import Graph, Item, Task
from keras_xla_dist.core.padding.ladder import Costs
from keras_xla_dist.core.padding.lengths import Lengths
from keras_xla_dist.core.padding.pieces import Piece, Tables
from keras_xla_dist.core.padding.proof import Guess, Proof, ReadsPadding, Step
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.partition.trace import Trace

# What XLA takes to compile one kernel, in the units of `fusion`. Repeated blocks compile once, so
# a deep model counts no more kernels than the most.
_CPU_COMPILING, _GPU_COMPILING, _MOST_KERNELS = 1e9, 2e13, 800
_FRESH_MEMORY = 5  # A CPU's sums are in memory that no cache holds, whose bytes cost so much more.
_PASSING = "Cast", "ExpandDims", "Reshape", "Squeeze"


class CannotSkip(Exception):
    """The step must run at full length. The argument says why, to follow the word "because"."""


class Skipping:
    """A step that is proved to ignore its padding, with what the host and the planner need for it.

    Args:
        draft: The step, with the lengths of its inputs as numbers.
        tensors: One batch's inputs. They only suggest which values are padding.
    """

    def __init__(self, draft: Draft, trace: Trace, tensors: Sequence[tf.Tensor]) -> None:
        self._trace, self._inputs = trace, draft.inputs[: len(tensors)]
        self.may_deal_rows = _may_deal_rows(draft, trace)
        self._tables = tables = _placeholders(draft)
        self.draft = draft = _with_inputs(draft, tables, len(Layout._fields) + len(tensors))
        self._whole = self._with_row_numbers(draft) if self.may_deal_rows else list(draft.tasks)
        step = Step(MicroBatches(draft, self._whole), self._inputs)
        if not step.sequences.lengths:
            raise CannotSkip("no input is a sequence")
        tables.pieces.set_shape([None, 3 + len(step.sequences.lengths)])
        self._held = sizes.estimate(step.rows)
        self._proof, piece, looped = self._proved(step, tensors)
        self.lengths = Lengths(self._proof, self._inputs, draft.target.config.for_xla)
        self.costs = self._costs(piece, looped)
        self.rows = self.costs.rows_for(np.array(self.costs.full), self._held)

    def of(self, rows: int | None) -> Sequence[Task] | None:
        """Returns the step for pieces of at most so many full rows, or else as it is written."""
        return self._whole if rows is None else self._looped(self._proof, rows)[1]

    def _proved(self, step: Step, tensors: Sequence[tf.Tensor]) -> tuple[Proof, Piece, list[Task]]:
        """Gives up on one sequence after another, but not on the largest."""
        found, failures = step.sequences, []
        main, tried = found.sizes.index(max(found.sizes)), []
        for guess in self._guesses(step, tensors):
            if (values := list(map(guess, self._inputs))) in tried:
                continue
            tried.append(values)
            among = frozenset(range(len(found.sizes)))
            while main in among:
                try:
                    proof = Proof(step, among, guess)
                    piece, looped = self._looped(proof, 1)
                except ReadsPadding as failure:
                    among -= {failure.sequence}
                    failures += [failure] if failure.sequence == main else []
                    continue
                if looped is None:
                    raise CannotSkip("the step cannot be divided into groups of rows")
                return proof, piece, looped
        raise CannotSkip(self._reader(failures[0].task))

    def _reader(self, task: Task | None) -> str:
        if task is None or task.node is None:
            return "the step returns a value for each position, padding included"
        op = self._trace.recorded_at(task.node.position) or task.node.op
        where = findings.place_of([op], self._trace.recording.layer_scopes)
        return f"{op.type}{where} may read the padding"

    def _guesses(self, step: Step, tensors: Sequence[tf.Tensor]) -> Iterator[Guess]:
        """Yields ways to guess the padding: what the step compares with, zero, and the batch's."""
        given = dict(zip(self._inputs, tensors, strict=True))

        def compared(item: Item) -> Any:
            for user in (users := list(step.graph.users.get(item, ()))):
                if user.type in _PASSING:
                    users += step.graph.users.get(user.outputs[0], ())
                others = (one for one in user.inputs if not one.from_batch and one.count == 1)
                if user.type in ("Equal", "NotEqual") and (other := next(others, None)):
                    twin = step.early.twin(other)
                    if twin and (value := step.early.value(twin)) is not None:
                        return value.item()
            return 0

        def ends(item: Item) -> np.ndarray | None:
            is_sequence = item in given and step.sequences.spans(item, range(len(given)))
            return (
                np.asarray(given[item])[:, -1] if is_sequence and item.dtype != tf.string else None
            )

        def confirmed(item: Item) -> Any:
            value, seen = compared(item), ends(item)
            return value if seen is None or (seen == value).any() else None

        def commonest(item: Item) -> Any:
            values, counts = np.unique(
                0 if (seen := ends(item)) is None else seen, return_counts=True
            )
            return values[counts.argmax()].item()

        # The first assumes nothing that this batch contradicts. A full batch contradicts all.
        yield from (confirmed, compared, lambda item: 0, commonest)

    def _looped(self, proof: Proof, rows: int) -> tuple[Piece, list[Task] | None]:
        piece, divided = Piece(proof, self._tables, rows), proof.step.divided
        listed = divided.of(rows, piece.loop_of, proof.barred)
        graph = Graph(listed or (), self.draft.results)
        leaving = (item for task in graph.tasks if task.loop for item in task.outputs)
        for item in filter(proof.spans, leaving):
            for reader in (user for user in graph.users.get(item, ()) if not user.loop):
                proof.require_zero_tail(item, reader)
        return piece, listed

    def _with_row_numbers(self, draft: Draft) -> list[Task]:
        """Lets random draws follow a row to whichever replica it is dealt to."""

        def make(task: Task, inputs: list[tf.Tensor], sizer: Any) -> list[tf.Tensor]:
            return [tf.gather(self._tables.numbers, inputs[0])]

        numbering = self._trace.row_numberings
        return [
            Task("GatherV2", task.inputs[:1], task.outputs, task.group, make=make)
            if task.node and task.node.op in numbering
            else task
            for task in draft.tasks
        ]

    def _costs(self, piece: Piece, looped: Sequence[Task]) -> Costs:
        """Sorts the cost of each kernel in the loops by the sizes that it grows with."""
        lanes, full = self.draft.lanes, tuple(self._proof.step.sequences.lengths)
        device = fusion.Gpu if lanes.are_on_gpus else fusion.Cpu
        per_byte = device.per_byte * (1 if lanes.are_on_gpus else _FRESH_MEMORY)
        numbers = {
            one: n for n, length in enumerate(piece.lengths) for one in sizes.unknowns(length)
        }
        (rows,) = sizes.unknowns(piece.rows)

        def growth(item: Item) -> tuple[int, ...] | None:
            factors = sizes.factors(sizes.product(item.dims))
            return tuple(numbers[f] for f in factors if f in numbers) if rows in factors else None

        fixed, kernels = 0.0, 0
        of_a_row, memory = collections.defaultdict[tuple[int, ...], float](float), [0, 0]
        for task in (task for task in looped if task.loop):
            assert task.loop is not None
            # Each trip reads and writes all that the loop carries.
            fixed += 2 * per_byte * sum(item.bytes for item in task.outputs)
            for kernel, cost in kernels_of(task.loop.body, task.loop.results, lanes).items():
                items = {item: growth(item) for item in (*kernel.inputs, *kernel.outputs)}
                is_part = kernel.type in fusion.PARTS
                steady = 0 if is_part else sum(i.bytes for i, own in items.items() if own is None)
                fixed, kernels = fixed + device.per_kernel + per_byte * steady, kernels + 1
                if growing := [own for own in items.values() if own is not None]:
                    own = max(growing, key=len)
                    rest = kernel.operations + device.per_byte * sum(
                        item.bytes for item, grows in items.items() if grows is not None
                    )
                    of_a_row[own] += min(rest, cost) / np.prod([full[n] for n in own], dtype=float)
                    memory[bool(own)] += sum(
                        i.bytes for i in kernel.outputs if items[i] is not None
                    )
        compiling = _GPU_COMPILING if lanes.are_on_gpus else _CPU_COMPILING
        compiling *= min(kernels, _MOST_KERNELS) * self.draft.target.config.for_xla
        return Costs(
            fixed,
            {own: float(cost) for own, cost in of_a_row.items()},
            compiling,
            full,
            memory[0] / max(sum(memory), 1),
        )


def _may_deal_rows(draft: Draft, trace: Trace) -> bool:
    """Returns whether the step's results are the same for any order of the batch's rows."""
    config, flow = trace.config, draft.schedule.flow
    if config.replicas.count == 1 or config.written_for is not WrittenFor.ONE_DEVICE:
        return False
    if trace.norm and not trace.norm.is_global:
        return False
    first_row = Layout(*flow.inputs[: len(Layout._fields)]).first_row
    placed = (node for node in flow.nodes if any(tensor is first_row for tensor in node.inputs))
    exchanges = filter(None, (node.exchange for node in flow.all_nodes()))
    gathers_rows = any(mark.cause or "rows" in mark.labels for mark in exchanges)
    return not gathers_rows and all(node.op in trace.row_numberings for node in placed)


def _placeholders(draft: Draft) -> Tables:
    placeholder = functools.partial(tf.compat.v1.placeholder, tf.int32)
    with tf.init_scope(), draft.schedule.flow.graph.as_default():
        return Tables(placeholder([None, None]), placeholder([None]), placeholder([None]))


def _with_inputs(draft: Draft, tables: Tables, place: int) -> Draft:
    flow = draft.schedule.flow
    flow = dataclasses.replace(flow, inputs=(*flow.inputs[:place], *tables, *flow.inputs[place:]))
    return dataclasses.replace(draft, schedule=dataclasses.replace(draft.schedule, flow=flow))
