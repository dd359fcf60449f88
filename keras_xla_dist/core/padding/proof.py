"""Proves that the trailing positions of a step's sequences reach no weight, state, log or output.

The proof assumes that some inputs end in a constant, such as a mask of 0. It follows those
constants through the forward and the backward pass, and shows for each operation that the live
region of its result depends only on the live regions of its inputs. The operation can then run at
any length that covers the live positions.

An operation for which that cannot be shown runs at full length. It may read a shortened tensor
only if that tensor's tail is known to be zero. Otherwise the proof fails for that sequence, so a
missing rule costs speed and never a weight.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.memory.cuts import Cut
from keras_xla_dist.core.memory.micro_batches import MicroBatches
from keras_xla_dist.core.memory.tasks import Item, Task
from keras_xla_dist.core.padding import sequences, spans, tails
from keras_xla_dist.core.padding.early import Early
from keras_xla_dist.core.padding.sequences import INDEXED, Link, Sequences, Use
from keras_xla_dist.core.padding.spans import Span
from keras_xla_dist.core.padding.tails import Known
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.partition.values import NoRule

Region = frozenset[Span]  # The spans that are dead in it.
# Gives the value that an item is assumed to end in, or None to assume nothing of it.
Guess = Callable[[Item], Any]


class ReadsPadding(Exception):
    """A task needs the tail of a sequence. Without a task, the step's own result does."""

    def __init__(self, task: Task | None, sequence: int) -> None:
        self.task, self.sequence = task, sequence


class Step:
    """A step's tasks, with their rows and their sequences."""

    def __init__(self, divided: MicroBatches, inputs: Sequence[Item]) -> None:
        self.divided, self.graph, self.rows = divided, divided.graph, divided.rows
        self.on_rows = set(filter(sequences.has_exact_sizes, _before_the_update(divided)))
        self.row_cuts = {item: Cut(0) for item in inputs if item.dims[:1] == (self.rows,)}
        for task in (task for task in self.graph.tasks if task in self.on_rows):
            division = divided.divisions[task]
            forms = zip((*task.inputs, *task.outputs), (*division[0], *division[1]), strict=True)
            self.row_cuts |= {item: form for item, form in forms if isinstance(form, Cut)}
        with_rows = {item for item in self.row_cuts if item.from_batch or item.from_variables}
        self.sequences = Sequences(self.graph, inputs, self.on_rows, with_rows)
        self.early = Early(self.graph, inputs, self.rows)


def _before_the_update(divided: MicroBatches) -> Iterable[Task]:
    """Yields the tasks that divide by rows, except those that only use finished gradients."""
    gradients: set[Item] = set()
    for task in divided.graph.tasks:
        is_late = not (task.is_backward or task.is_recomputed) and not gradients.isdisjoint(
            task.inputs
        )
        if task.is_backward or (is_late and task.type != "Token"):
            gradients.update(task.outputs)
        if (division := divided.divisions.get(task)) and not is_late:
            cuts = (form for form in (*division.inputs, *division.outputs) if isinstance(form, Cut))
            if all(cut.span == 1 for cut in cuts):
                yield task


@dataclasses.dataclass
class Conditions:
    """What the host must test in each row, to find how many of its positions are live."""

    reach: list[int]  # For each sequence, the positions that are live in any case.
    assumed: set[Item] = dataclasses.field(default_factory=set)  # These end in their guess.
    indices: list[tuple[Task, int]] = dataclasses.field(default_factory=list)  # With a sequence.
    softmaxes: list[Task] = dataclasses.field(default_factory=list)  # Each needs a live key.


class Proof:
    """Holds for the sequences `among`. Raises `ReadsPadding` for the first that it fails for."""

    def __init__(self, step: Step, among: frozenset[int], guess: Guess) -> None:
        self.step, self.among = step, among
        self.links: dict[Task, list[Link]] = {}  # Of the tasks that can run at a shorter length.
        self.barred = step.divided.divisions.keys() - step.on_rows  # These stay out of the loops.
        self.conditions = Conditions([1] * len(step.sequences.lengths))
        self.guesses: dict[Item, Any] = {}
        self._guess = guess
        self._known: dict[Item, dict[Region, Known | None]] = {}
        self._flags: set[Item] = set()
        self._shortened: set[Item] = set()
        for task in step.graph.tasks:
            self._visit(task)
        for item in step.graph.results & self._shortened:
            self.require_zero_tail(item, None)

    def spans(self, item: Item) -> tuple[Span, ...]:
        return self.step.sequences.spans(item, self.among)

    def require_zero_tail(self, item: Item, reader: Task | None) -> None:
        """Lets a task at full length read a shortened item, which is then padded with zeros."""
        if reader and reader.type == "Token":  # It waits for the item, and ignores its values.
            return
        for region, known in self._known[item].items():
            if region and not tails.is_exactly(known, 0):
                raise ReadsPadding(reader, min(span.sequence for span in region))
            self.conditions.assumed |= known.because if region and known else set()

    def _visit(self, task: Task) -> None:
        self._note_flags(task)
        if not (found := self.step.sequences.links(task, self.among)):
            return
        links = list(dict.fromkeys(link for link in found.values() if link))
        try:
            if not all(found.values()):
                raise NoRule
            self._follow(task, links)
        except NoRule:
            self.barred.add(task)
            for item in (item for item in task.inputs if item in self._shortened):
                self._refuse(item, task, found)
        else:
            self.links[task] = links
            if task.outputs[0].from_variables:
                self._shortened.update(item for item in task.outputs if self.spans(item))

    def _refuse(self, item: Item, task: Task, found: dict[tuple[int, Span], Link | None]) -> None:
        try:
            self.require_zero_tail(item, task)
        except ReadsPadding as failure:  # Blames the sequence that the task does not just keep.
            odd = (s for (_, s), link in found.items() if not link or link.use is not Use.KEEPS)
            failure.sequence = next((span.sequence for span in odd), failure.sequence)
            raise

    def _follow(self, task: Task, links: list[Link]) -> None:
        """Works out each region of the task's results, or raises `NoRule`."""
        first, items = len(task.inputs), (*task.inputs, *task.outputs)
        division = self.step.divided.divisions[task]
        forms = *division.inputs, *division.outputs
        for slot, item in enumerate(items):
            own = [span for link in links if (span := link.slots[slot])]
            # A tail starts at its own row's length, which says nothing to the rows that it meets.
            if self.spans(item) and forms[slot] != self.step.row_cuts[item]:
                raise NoRule
            if slot >= first and set(own) != set(self.spans(item)):
                raise NoRule
            if len(own) > 1:
                spans.unfolded(item.dims, own)
        kept = [link for link in links if link.slots[first]]
        reduced = [link for link in links if link.use is Use.REDUCES]
        picked = [link for link in links if link.use is Use.PICKS]
        keys = [link for link in links if link.use is Use.NORMALISES]
        # Without weights it is cheap at full length, where it needs no assumption.
        if not task.outputs[0].from_variables and (reduced or picked or keys):
            raise NoRule
        indices = task.inputs[INDEXED[task.type][1]] if picked and task.type in INDEXED else None
        if indices and not self.step.early.twin(indices):
            raise NoRule

        def given(dead: frozenset[Link]) -> Callable[[int], Known | None]:
            def of(slot: int) -> Known | None:
                own = {s: link in dead for link in links if (s := link.slots[slot])}
                return self._in_region(task.inputs[slot], own)

            return of

        neutral = task.outputs[0].dtype.as_numpy_dtype(task.type == "All")
        needed: list[Known | None] = []
        regions: dict[frozenset[Link], Known | None] = {}
        for dead in tails.subsets(kept):
            if keys:
                score = given(dead)(0)
                is_masked = dead == frozenset(keys)
                if is_masked and not (score and score.is_low):
                    raise NoRule
                regions[dead] = Known(neutral, tails.reasons([score])) if is_masked else None
                needed += [regions[dead]]
            elif not dead.isdisjoint(picked):
                regions[dead] = Known(neutral)
            else:
                terms = [
                    tails.result(task, given(dead | more), self._is_flag)
                    for more in tails.subsets(reduced)
                ]
                are_neutral = [tails.is_exactly(term, neutral) for term in terms]
                if not dead and not all(are_neutral[1:]):
                    raise NoRule
                needed += [] if dead else terms[1:]
                regions[dead] = tails.common(terms) if all(are_neutral) or not reduced else None

        conditions = self.conditions
        conditions.assumed |= tails.reasons(needed)
        conditions.softmaxes += [task] if keys else []
        for link in picked:
            sequence = link.span.sequence
            conditions.reach[sequence] = max(conditions.reach[sequence], link.reach)
            conditions.indices += [(task, sequence)] if indices else []
        for slot, item in enumerate(task.outputs, first):
            self._known[item] = {
                frozenset(filter(None, (link.slots[slot] for link in dead))): known
                for dead, known in regions.items()
            }
            if item.dtype.is_bool and not all(k for r, k in self._known[item].items() if r):
                self._known[item] = self._assumed(item) or self._known[item]

    def _in_region(self, item: Item, is_dead: dict[Span, bool]) -> Known | None:
        if item not in self._known and self.spans(item):
            self._known[item] = self._assumed(item)
        if item in self._known:
            return self._known[item].get(frozenset(s for s, dead in is_dead.items() if dead))
        return self._of_constant(item, is_dead)

    def _assumed(self, item: Item) -> dict[Region, Known | None]:
        """Takes an item to end in one value, if the host can test that."""
        own, twin = self.spans(item), self.step.early.twin(item)
        is_number = item.dtype.is_bool or item.dtype.is_integer or item.dtype.is_floating
        if len(own) != 1 or twin is None or not is_number or self.spans(twin) != own:
            return {}
        if twin not in self.guesses:
            if (value := self._guess(twin)) is None:
                return {}
            self.guesses[twin] = np.asarray(value).astype(item.dtype.as_numpy_dtype)[()]
        return {frozenset(): None, frozenset(own): Known(self.guesses[twin], frozenset([twin]))}

    def _of_constant(self, item: Item, is_dead: dict[Span, bool]) -> Known | None:
        twin, maker = self.step.early.twin(item), self.step.graph.maker.get(item)
        if twin is None or not _is_constant(twin):
            return None
        is_table = item.dtype.is_floating and item.count > 1 and len(is_dead) < 2
        if is_table and maker and maker.type not in ("Fill", "ZerosLike"):
            return None  # Such as rotary angles, which are not worth computing.
        if (values := self.step.early.value(twin)) is None or not values.size:
            return None
        ordered = spans.in_order(is_dead)
        is_square = len(ordered) == 2 and ordered[0].sequence == ordered[1].sequence
        if is_square and is_dead[ordered[0]] != is_dead[ordered[1]]:
            # Wherever the head ends, a live position comes before a dead one, as in a causal mask.
            factors = spans.unfolded(item.dims, ordered)
            axes = [[f.span for f in factors].index(s) for s in sorted(ordered, key=is_dead.get)]  # type: ignore[arg-type]
            values = np.moveaxis(
                values.reshape([sizes.estimate(f.size) for f in factors]), axes, (0, 1)
            )
            values = values[~np.tri(len(values), dtype=bool)]
        return Known(values.flat[0]) if (values == values.flat[0]).all() else None

    def _is_flag(self, item: Item) -> bool:
        if item.dtype.is_bool or item in self._flags:
            return True
        twin = self.step.early.twin(item)
        values = self.step.early.value(twin) if twin and _is_constant(twin) else None
        return values is not None and bool(((values == 0) | (values == 1)).all())

    def _note_flags(self, task: Task) -> None:
        if not task.outputs or not task.outputs[0].from_batch or task.outputs[0].from_variables:
            return
        if task.type in tails.REARRANGING:
            sources = [task.inputs[index] for index in tails.data_inputs(task)]
        elif task.type in ("Cast", "Maximum", "Minimum", "Mul"):
            sources = list(task.inputs)
        else:
            return
        if all(
            i.dtype == tf.bool or i in self._flags or (i.count > 1 and self._is_flag(i))
            for i in sources
        ):
            self._flags.update(task.outputs)


def _is_constant(item: Item) -> bool:
    has_fixed_entries = item.entries is None or all(isinstance(n, int) for n in item.entries.flat)
    return not item.from_batch and has_fixed_entries and item.dtype != tf.string
