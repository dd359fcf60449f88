"""Runs the forward and the backward pass on a few rows at a time, within one step."""

import dataclasses
from collections.abc import Sequence

from keras_xla_dist.core.memory import cuts, stages, tasks
from keras_xla_dist.core.memory.cuts import Cut, Division
from keras_xla_dist.core.memory.footprint import Lanes
from keras_xla_dist.core.memory.stages import Divisions
from keras_xla_dist.core.memory.tasks import Graph, Item, Task
from keras_xla_dist.core.partition.sizes import Size

_FEWEST_TO_REPEAT = 64  # Elements.


class MicroBatches:
    """How the step's tasks divide along the batch's rows, whatever their number at a time."""

    def __init__(
        self, listed: Sequence[Task], inputs: Sequence[Item], results: Sequence[Item], lanes: Lanes
    ) -> None:
        self._graph, self._results, self._lanes = Graph(listed, results), results, lanes
        with_rows = [item for item in inputs if item.dims]
        self.rows: Size = max(with_rows, key=lambda item: item.count).dims[0] if with_rows else 1
        starts = {item: Cut(0) for item in with_rows if item.dims[0] == self.rows}
        found = stages.spread(self._graph, starts, self.rows, lambda item: True)
        found = {t: own for t, own in found.items() if t.is_free and lanes.is_open(t.group)}
        self.members = {t: own for t, own in found.items() if t.outputs[0].from_variables}
        self.members |= self._shrinking()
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

    def of(self, most: int) -> list[Task] | None:
        """Returns the step with at most so many rows at a time, or None if rows meet too often."""
        graph = self._graph
        found = stages.looped(graph, self._lanes, self.members, self._feeders, self.rows, most)
        if found is None:
            return None
        for task in found.loops:
            assert task.loop is not None
            task.loop = dataclasses.replace(task.loop, is_micro_batch=True)
        listed = [*graph.tasks[: found.first], *found.tasks, *graph.tasks[found.last + 1 :]]
        return tasks.pruned(listed, self._results)

    def _shrinking(self) -> Divisions:
        """Returns linear work that makes sums smaller, as LoRA's does of a kernel's gradient."""
        graph, linear = self._graph, {}
        terms = {item for item, form in stages.forms_of(self.members).items() if form == "sum"}
        for task in graph.tasks:
            flags = [item in terms for item in task.inputs]
            may_join = any(flags) and task not in self.members and self._lanes.is_open(task.group)
            if may_join and (division := cuts.on_terms(task, flags)):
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
                and (graph.maker[item] in self.members or graph.maker[item] in taken)
                for item in own
            ):
                taken[task] = division
        return taken
