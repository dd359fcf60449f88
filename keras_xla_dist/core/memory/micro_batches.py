"""Runs the forward and the backward pass on a few rows at a time, within one step.

With sharded weights, each stage has a loop of its own, so that no weight is gathered more often.
"""

import dataclasses
from collections.abc import Callable, Container, Sequence

from keras_xla_dist.core.memory import cuts, loops, stages, tasks
from keras_xla_dist.core.memory.cuts import Cut, Division
from keras_xla_dist.core.memory.reading import Draft
from keras_xla_dist.core.memory.recomputing import Recomputing
from keras_xla_dist.core.memory.stages import Divisions
from keras_xla_dist.core.memory.tasks import Graph, Item, Task
from keras_xla_dist.core.partition.sizes import Size

_FEWEST_TO_REPEAT = 64  # A smaller result that does not depend on the batch stays outside the loop.


class MicroBatches:
    """Finds how a step's tasks divide along the batch's rows, for micro-batches of any size."""

    def __init__(self, draft: Draft, listed: Sequence[Task]) -> None:
        inputs, results, lanes = draft.inputs, draft.results, draft.lanes
        # Without recomputing, each stage's loop would keep all that the backward pass reads.
        if draft.is_staged:
            listed = Recomputing(listed, results, lanes).of(1)
        self.graph, self._results, self.lanes = Graph(listed, results), results, lanes
        self._by_stage = draft.is_staged
        with_rows = [item for item in inputs if item.dims]
        self.rows: Size = max(with_rows, key=lambda item: item.count).dims[0] if with_rows else 1
        starts = {item: Cut(0) for item in with_rows if item.dims[0] == self.rows}
        found = stages.spread(self.graph, starts, self.rows, lambda item: True)
        found = {t: own for t, own in found.items() if t.is_free and lanes.is_open(t.group)}
        self.divisions = found
        self.members = {t: own for t, own in found.items() if t.outputs[0].from_variables}
        # A cast or a merged copy of every weight would be whole for as long as the loop runs.
        self._feeders = {t: own for t, own in found.items() if t not in self.members} | {
            task: Division([None] * len(task.inputs), [None] * len(task.outputs))
            for task in listed
            if task.is_free
            and task not in found
            and lanes.is_open(task.group)
            and not task.outputs[0].from_batch
            and task.outputs[0].count >= _FEWEST_TO_REPEAT
        }

    def of(
        self, most: int, loop_of: Callable[..., Task] = loops.loop_of, barred: Container[Task] = ()
    ) -> list[Task] | None:
        """Returns the step's tasks in loops over at most `most` rows.

        Returns None if too much of the work needs all rows at once.

        Args:
            barred: Tasks that must stay out of the loops.
        """
        graph, members = self.graph, {t: own for t, own in self.members.items() if t not in barred}
        members |= self._shrinking(members, barred)
        feeders = {task: own for task, own in self._feeders.items() if task not in barred}
        scopes = [(members, feeders)]
        if self._by_stage:
            groups = sorted({task.group for task in members if task.operations}, reverse=True)
            scopes = [(_within(members, group), _within(feeders, group)) for group in groups]
        listed, has_loops = list(graph.tasks), False
        for scope in scopes:
            if found := stages.looped(graph, self.lanes, *scope, self.rows, most, loop_of):
                for task in found.loops:
                    assert task.loop is not None
                    task.loop, has_loops = dataclasses.replace(task.loop, is_micro_batch=True), True
                listed[found.first : found.last + 1] = found.tasks
        return tasks.pruned(listed, self._results) if has_loops else None

    def _shrinking(self, members: Divisions, barred: Container[Task]) -> Divisions:
        """Returns the linear work that makes sums smaller, as LoRA does to a kernel's gradient."""
        graph, linear = self.graph, {}
        terms = {item for item, form in stages.forms_of(members).items() if form == "sum"}
        for task in graph.tasks:
            flags = [item in terms for item in task.inputs]
            may_join = any(flags) and task not in members and self.lanes.is_open(task.group)
            if may_join and task not in barred and (division := cuts.on_terms(task, flags)):
                linear[task] = division
                terms.update(task.outputs)
        least: dict[Item, int] = {}  # Elements to accumulate, for each sum.
        for item in sorted(terms, key=lambda item: -graph.place[graph.maker[item]]):
            users = graph.users.get(item, [])
            is_open = item not in graph.results and all(user in linear for user in users)
            later = sum(least[one] for user in users for one in user.outputs) if is_open else None
            least[item] = item.count if later is None else min(item.count, later)
        taken: Divisions = {}
        for task, division in linear.items():
            own = (item for item, form in zip(task.inputs, division.inputs, strict=True) if form)
            if all(
                2 * least[item] <= item.count
                and (graph.maker[item] in members or graph.maker[item] in taken)
                for item in own
            ):
                taken[task] = division
        return taken


def _within(divisions: Divisions, group: int) -> Divisions:
    """Returns one group's divisions, except work on sums, whose terms may span several stages."""
    return {t: own for t, own in divisions.items() if t.group == group and "sum" not in own.inputs}
