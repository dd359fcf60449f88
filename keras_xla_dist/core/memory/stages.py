"""Puts tasks that work on tiles into as few loops as their order allows.

Where tiles must meet, as in a sum that a gradient depends on, one loop ends. The next one computes
again what it needs of the first one's tiles.
"""

import collections
import dataclasses
import heapq
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from keras_xla_dist.core.graph.walks import reached
from keras_xla_dist.core.memory import cuts, loops
from keras_xla_dist.core.memory.cuts import Cut, Division, Form
from keras_xla_dist.core.memory.footprint import Lanes
from keras_xla_dist.core.memory.tasks import Graph, Item, Task
from keras_xla_dist.core.partition.sizes import Size

Divisions = dict[Task, Division]
# Two towers on several replicas take four loops, but compute each product in only two of them.
_MOST_LOOPS, _MOST_PASSES = 8, 3
# A turn is a task's group, and its order within that group. Loops have the odd turns.
_Turn = tuple[int, int]
_LAST_TURN = sys.maxsize - 1


class Looped(NamedTuple):
    """Holds the tasks, loops among them, that replace the tasks from `first` to `last`."""

    first: int
    last: int
    tasks: list[Task]
    repeated: int  # Operations of products that more than one loop computes.

    @property
    def loops(self) -> list[Task]:
        return [task for task in self.tasks if task.loop and task.type == "Loop"]


def spread(
    graph: Graph, starts: Mapping[Item, Cut], extent: Size, follows: Callable[[Item], bool]
) -> Divisions:
    """Propagates the cuts in `starts` through the graph, and returns each task's division.

    A cut goes to the tasks that make or read its item, and on through those of their items for
    which `follows` is true.
    """
    found: Divisions = {}
    known: dict[Item, Cut] = {}
    order, pending = itertools.count(), []  # type: ignore[var-annotated]

    def reach(item: Item, cut: Cut) -> None:
        known[item] = cut
        for task in filter(None, (graph.maker.get(item), *graph.users.get(item, ()))):
            heapq.heappush(pending, (graph.place[task], next(order), task, item))

    for item, cut in starts.items():
        reach(item, cut)
    while pending:
        *_, task, item = heapq.heappop(pending)
        if task not in found and (division := cuts.divide(task, item, known[item], extent)):
            found[task] = division
            items, forms = (*task.inputs, *task.outputs), (*division.inputs, *division.outputs)
            for one, form in zip(items, forms, strict=True):
                if isinstance(form, Cut) and not form.spread and one not in known and follows(one):
                    reach(one, form)
    return found


def forms_of(divisions: Divisions) -> dict[Item, Form]:
    pairs = (zip(task.outputs, own.outputs, strict=True) for task, own in divisions.items())
    return dict(itertools.chain.from_iterable(pairs))


def looped(
    graph: Graph,
    lanes: Lanes,
    members: Divisions,
    feeders: Divisions,
    extent: Size,
    most: int,
    loop_of: Callable[..., Task] = loops.loop_of,
) -> Looped | None:
    """Moves `members` into loops over tiles, or returns None if that cannot be done well.

    The loops copy the tasks that they need from `feeders`, whose originals stay where they are.
    """
    groups = [task.group for task in members if task.operations] or [t.group for t in members]
    if not groups:
        return None
    feeders = feeders | {task: own for task, own in members.items() if task.group < min(groups)}
    members = {task: own for task, own in members.items() if task not in feeders}
    places = [graph.place[task] for task in members]
    window = graph.tasks[min(places) : max(places) + 1]
    everyone = feeders | members
    forms = forms_of(everyone)

    def is_inside(task: Task, index: int) -> bool:
        item = task.inputs[index]
        return task in everyone and item in forms and forms[item] == everyone[task].inputs[index]

    turns = _turns(graph, lanes, window, members, is_inside)
    leaving: dict[_Turn, list[Item]] = {}
    for task in window:
        for item in task.outputs if task in members else ():
            if item in graph.results or any(
                user not in members or not is_inside(user, index)
                for user in graph.users.get(item, ())
                for index, one in enumerate(user.inputs)
                if one is item
            ):
                leaving.setdefault(turns[task], []).append(item)
    if not 0 < len(leaving) <= _MOST_LOOPS:
        return None

    placed = [
        (turns[task], task if turns[task][0] == task.group else _moved(task, turns[task][0]))
        for task in window
        if task not in members
    ]
    whole: set[Item] = set()
    done = collections.Counter[Task]()
    repeated = 0
    for turn, outputs in sorted(leaving.items()):
        body = _needed_for(graph, outputs, is_inside, whole)
        again = (item for task in body if task in done for item in task.outputs)
        if any(item.is_compared for item in (*outputs, *again)):
            return None
        if any(done[task] == _MOST_PASSES for task in body if task.operations):
            return None
        repeated += sum(task.operations for task in body if task in done)
        divisions = {task: everyone[task] for task in body}
        placed.append((turn, loop_of(divisions, outputs, extent, most, turn[0])))
        whole.update(item for item in outputs if isinstance(forms[item], Cut))
        done.update(body)
    ordered = [task for _, task in sorted(placed, key=lambda pair: pair[0])]
    return Looped(min(places), max(places), ordered, repeated)


def _moved(task: Task, group: int) -> Task:
    return dataclasses.replace(task, group=group)


def _turns(
    graph: Graph,
    lanes: Lanes,
    window: Iterable[Task],
    members: Divisions,
    is_inside: Callable[[Task, int], bool],
) -> dict[Task, _Turn]:
    """Returns each task's turn.

    Members, and the tasks that they need, move up to the first group that has their inputs.
    """
    window = list(window)
    by_node = {task.node: task for task in window if task.node and not task.make}

    def earlier(task: Task) -> Iterable[tuple[Task | None, bool]]:
        for index, item in enumerate(task.inputs):
            yield graph.maker.get(item), task in members and is_inside(task, index)
        for node in task.node.after if task.node and not task.make else ():
            yield by_node.get(node), False

    needed: set[Task | None] = set(members)
    for task in reversed(window):
        if task in needed:
            needed.update(source for source, _ in earlier(task))
    turns: dict[Task | None, _Turn] = {}
    for task in window:
        may_move = task.is_free or task.type in ("ReadVariableOp", "ResourceGather")
        moves = task in needed and may_move and lanes.is_open(task.group)
        group, turn = window[0].group if moves else task.group, 0
        for source, is_tile in earlier(task):
            if source in turns:
                waits = source in members and not is_tile
                group, turn = max((group, turn), (turns[source][0], turns[source][1] + waits))
        while moves and not lanes.is_open(group):
            group, turn = group + 1, 0
        if task not in needed:
            turn = _LAST_TURN
        turns[task] = group, turn | 1 if task in members else turn
    return turns  # type: ignore[return-value]


def _needed_for(
    graph: Graph, outputs: list[Item], is_inside: Callable[[Task, int], bool], whole: set[Item]
) -> list[Task]:
    def sources(task: Task) -> Iterable[Task]:
        inside = (item for index, item in enumerate(task.inputs) if is_inside(task, index))
        return (graph.maker[item] for item in inside if item not in whole)

    found = reached((graph.maker[item] for item in outputs), sources)
    return sorted(found, key=graph.place.__getitem__)
