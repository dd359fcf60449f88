"""Chooses where to cut a step, so that XLA compiles each repeated block only once.

The kernels of each compiled group are put in the order in which they will run, and searched for
runs. Each cut costs a launch, so small blocks are joined, and a small model stays whole.
"""

import itertools
from collections.abc import Mapping, Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import runs
from keras_xla_dist.core.graph.walks import in_order_of_need
from keras_xla_dist.core.memory import writing
from keras_xla_dist.core.memory.footprint import Lanes, is_redone_later, kernels_of
from keras_xla_dist.core.memory.fusion import with_logs_first
from keras_xla_dist.core.memory.reading import Draft
from keras_xla_dist.core.memory.tasks import Graph, Item, Task
from keras_xla_dist.core.plan import parts as cutting
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Plan, plan_of

# What one more part costs, in the units of `fusion`, and the share of a step that all may take.
_CPU_LAUNCH, _GPU_LAUNCH = 2e6, 6e10
_LAUNCHES_SHARE = 0.03
_FEWEST_KERNELS = 16  # The fewest kernels in a part. Fewer compile in no time.
# The fewest times that a block must come to be cut out. The first and the last are often compiled
# apart anyway.
_FEWEST_TIMES = 5

Parts = list[list[Task]]


def planned(
    draft: Draft, listed: Sequence[Task], plain: Plan
) -> tuple[Plan, Mapping[int, Item], dict[tf.Operation, int]]:
    """Returns the plan for some tasks, each tensor's item by its id, and each operation's group."""
    found = in_parts(listed, draft.results, draft.lanes, draft.target.updates_in_parts)
    loops = ((t, t.loop) for t in listed if t.loop and t.loop.is_micro_batch)
    bodies = {task: in_parts(loop.body, loop.results, draft.lanes) for task, loop in loops}
    # XLA compiles a piece for each shape, so its loop stays outside even if the body is one part.
    bodies = {t: own for t, own in bodies.items() if len(own) > 1 or _has_pieces(t)}
    for task in (task for own in bodies for task in (own.loop.body if own.loop else ())):
        task.has_any_start = True
    has_cuts = len(found) > len({own[0].group for own in found})
    is_cut = has_cuts or bodies or _hands_on(listed, draft.lanes)
    written = writing.Written(draft.schedule, draft.items, {})
    if listed is not draft.tasks or (is_cut and draft.measurements):
        written = writing.write(draft, listed)
    schedule, items, made = written
    groups = {node.op: index for index, own in enumerate(schedule.groups) for node in own}

    def numbered(parts: Parts) -> dict[tf.Operation, int]:
        return {
            op: number
            for number, part in enumerate(parts)
            for task in part
            for op in made.get(task, [task.node.op] if task.node else ())
        }

    if is_cut:
        inner = {made[task][0]: numbered(own) for task, own in bodies.items()}
        schedule = cutting.cut(cutting.around_loops(schedule, inner), numbered(found))
    return plain if schedule is draft.schedule else plan_of(schedule, draft.target), items, groups


def in_parts(
    listed: Sequence[Task], results: Sequence[Item], lanes: Lanes, cuts_updates: bool = False
) -> Parts:
    """Returns the tasks that must run just once, in parts. The others go wherever they are read.

    Args:
        cuts_updates: Whether variables may be written before a group's last part.
    """
    costs = kernels_of(listed, results, lanes)
    groups = itertools.groupby(listed, lambda task: task.group)
    orders = [
        [task for task in _in_order(list(own)) if task in costs or not task.is_free]
        for group, own in groups
        if lanes.lanes[group] is Lane.XLA
    ]
    found = [runs.runs_in(list(map(_outline, order))) for order in orders]
    launch = _GPU_LAUNCH if lanes.are_on_gpus else _CPU_LAUNCH
    launches = _LAUNCHES_SHARE * max(sum(costs.values()), 1) / launch
    # Compiling takes time by the kernel, so all parts get about as many of them.
    repeated = sum(
        run.length * run.times for own in found for run in own if run.times >= _FEWEST_TIMES
    )
    size = max(repeated / max(launches, 1), _FEWEST_KERNELS)
    parts = []
    for order, own in zip(orders, found, strict=True):
        cuts = {cut for run in own for cut in _cuts(run, size)}
        cuts -= runs.places_within_lists([task.node for task in order])
        if not cuts_updates:
            writes = (i for i, task in enumerate(order) if task.node and task.node.writes)
            cuts -= set(range(next(writes, len(order)) + 1, len(order)))
        parts += [order[a:b] for a, b in itertools.pairwise(sorted({0, *cuts, len(order)}))]
    return parts


def _has_pieces(task: Task) -> bool:
    return task.loop is not None and not task.loop.walk.is_even


def _hands_on(listed: Sequence[Task], lanes: Lanes) -> bool:
    """Returns whether a large activation goes from one compiled group to another."""
    graph = Graph([task for task in listed if lanes.lanes[task.group] is Lane.XLA], ())
    pairs = ((graph.maker.get(item), task) for task in graph.tasks for item in task.inputs)
    return any(one and one.group != task.group and is_redone_later(one) for one, task in pairs)


def _outline(task: Task) -> tuple[object, ...]:
    return task.type, *((item.count, item.dtype) for item in task.outputs or task.inputs)


def _cuts(run: runs.Run, size: float) -> range:
    """Returns the ends of equal parts of about `size` kernels."""
    if run.times < _FEWEST_TIMES or run.length * run.times < _FEWEST_TIMES * _FEWEST_KERNELS:
        return range(0)
    fewest = max(round(size / run.length), 1)
    # The blocks that are left over are compiled too.
    joined = min(range(fewest, 2 * fewest), key=lambda count: count + run.times % count)
    step, count = joined * run.length, run.times // joined
    return range(run.start, run.start + step * count + 1, step) if count > 1 else range(0)


def _in_order(group: Sequence[Task]) -> list[Task]:
    """Orders a group's tasks for the search for repeats.

    The forward and backward passes keep their order. After them, the work on each variable is
    brought together.
    """
    graph = Graph(group := with_logs_first(group), ())
    by_node = {task.node: task for task in group if task.node and not task.make}

    def earlier(task: Task) -> list[Task]:
        awaited = task.node.after if task.node in by_node and task.node else ()
        found = [*map(graph.maker.get, task.inputs), *map(by_node.get, awaited)]
        return sorted(filter(None, found), key=graph.place.__getitem__)

    needs = {task: earlier(task) for task in group}
    needed = set(itertools.chain.from_iterable(needs.values()))
    passes = max((place + 1 for task, place in graph.place.items() if task.is_backward), default=0)
    last = (task for task in group[passes:] if task not in needed)
    ordered = in_order_of_need([*group[:passes], *last], needs.__getitem__)
    # A later group reads its variables for itself.
    return [task for task in ordered if task.type != "ReadVariableOp" or task in needed]
