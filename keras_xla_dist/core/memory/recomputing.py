"""Implements activation checkpointing: the backward pass recomputes activations that it needs.

The forward pass is divided into segments where the fewest bytes cross, and a segment's tasks are
copied to just before the backward pass reads them. Only pure operations are repeated. A dropout
mask counts as pure, since it follows from a seed that is kept.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence

import tensorflow as tf

from keras_xla_dist.core.memory import loops, tasks
from keras_xla_dist.core.memory.footprint import Lanes
from keras_xla_dist.core.memory.fusion import is_view
from keras_xla_dist.core.memory.tasks import Graph, Item, Sizer, Task

_FEWEST_ELEMENTS = 16
# Different rounding could change what these select, and so the function that is differentiated.
_PICKS = "ArgMax", "ArgMin", "TopKV2"
_FINEST = 1024  # The most segments to aim for.
Segment = list[Task]


class Recomputing:
    """Divides the forward pass into segments, of which the backward pass needs only the inputs."""

    def __init__(self, listed: Sequence[Task], results: Sequence[Item], lanes: Lanes) -> None:
        self._graph, self._results, self._lanes = Graph(listed, results), results, lanes
        last = max((index for index, task in enumerate(listed) if task.is_backward), default=0)
        self._forward = [task for task in listed[:last] if not task.is_backward]
        self._asked: dict[int, Segment] = {}
        for task in self._forward:
            if task.block is not None:
                self._asked.setdefault(task.block, []).append(task)
        self._gathered_again: dict[Hashable, list[Item]] = {}
        for item in (item for task in listed if task.is_backward for item in task.outputs):
            if item.weight:
                self._gathered_again.setdefault(item.weight, []).append(item)
        self._offered: list[tuple[Segment, int]] | None = None

    def of(self, share: float) -> Sequence[Task]:
        """Returns the tasks with about `share` of the kept bytes recomputed, cheapest first.

        Blocks that the step itself has marked with `recompute_grad` are always recomputed, and do
        not count towards `share`.
        """
        chosen = list(self._asked.values())
        if share:
            self._offered = self._by_price() if self._offered is None else self._offered
            left = share * sum(size for _, size in self._offered)
            for segment, size in self._offered:
                chosen += [segment] if left > 0 else []
                left -= size
        return self._rewritten(chosen) if chosen else self._graph.tasks

    def _may_repeat(self, task: Task) -> bool:
        return (
            task.is_free
            and not task.loop
            and self._lanes.is_open(task.group)
            and task.type not in (*_PICKS, "TileOf", "Flags")
            and not any(item.is_compared or item.weight for item in task.outputs)
            and task.outputs[0].count >= _FEWEST_ELEMENTS
            and any(item.entries is None and item.dims for item in task.inputs)
        )

    def _kept_bytes(self) -> dict[Task, int]:
        """Returns how much of what each task makes waits for the backward pass."""
        graph, waiting, kept = self._graph, set(), {}
        for task in reversed(self._forward):
            for item in task.outputs:
                if any(user.is_backward for user in graph.users.get(item, ())):
                    waiting.add(item)
            own = [item for item in task.outputs if item in waiting]
            if own and is_view(task):
                waiting.add(task.inputs[0])
            elif task.block is None and self._may_repeat(task):
                kept[task] = sum(item.bytes for item in own)
        return kept

    def _by_price(self) -> list[tuple[Segment, int]]:
        """Returns the segments with the bytes that each keeps, the cheapest to repeat first."""
        graph, kept = self._graph, self._kept_bytes()
        forward = [task for task in self._forward if task.block is None]
        places = {task: index for index, task in enumerate(forward)}
        changes = [0] * (len(forward) + 1)
        # The item whose memory each item uses, or None for a variable's memory.
        views: dict[Item, Item | None] = {}
        ends: dict[Item, int] = {}
        for index, task in enumerate(forward):
            for item in task.outputs if task.type != "ReadVariableOp" else ():
                own = views[item] = views.get(task.inputs[0]) if is_view(task) else item
                reads = (places.get(user, index) for user in graph.users.get(item, ()))
                if own is not None:
                    ends[own] = max(ends.get(own, index), index, *reads)
        for item, end in ends.items():
            changes[places[graph.maker[item]]] += item.bytes
            changes[end] -= item.bytes
        crossing = list(itertools.accumulate(changes))
        sizes = [kept.get(task, 0) for task in forward]
        limits = (sum(sizes) >> power for power in range(_FINEST.bit_length()))

        def peak(ends: list[int]) -> int:  # A segment's gradients take as much as it does.
            spans = itertools.pairwise([-1, *ends])
            largest = max(sum(sizes[first + 1 : last + 1]) for first, last in spans)
            return sum(crossing[end] for end in ends) + 2 * largest

        options = [_ends(sizes, crossing, limit) for limit in limits if limit]
        spans = itertools.pairwise([-1, *min(options, key=peak, default=[])])
        segments = [(forward[a + 1 : b + 1], sum(sizes[a + 1 : b + 1])) for a, b in spans]

        def price(pair: tuple[Segment, int]) -> float:
            # Rounded, so that equal segments keep their order: the first are held the longest.
            return round(sum(task.operations for task in self._repeated(pair[0])) / pair[1] / 16)

        return sorted((pair for pair in segments if pair[1]), key=price)

    def _late_users(self, item: Item, end: int) -> Iterable[Task]:
        graph, lanes = self._graph, self._lanes
        for user in graph.users.get(item, ()):
            if user.is_backward and graph.place[user] > end and lanes.is_open(user.group):
                yield user

    def _repeated(self, segment: Segment) -> Segment:
        """Returns the tasks that lead to what the backward pass reads of `segment`."""
        graph, own, end = self._graph, set(segment), self._graph.place[segment[-1]]
        wanted: set[Item] = set()
        found = []
        for task in reversed(segment):
            is_read = any(i in wanted or any(self._late_users(i, end)) for i in task.outputs)
            # What a later segment starts from is kept anyway.
            is_handed_on = not is_view(task) and any(
                user not in own and not user.is_backward and any(map(_is_large, user.outputs))
                for item in task.outputs
                for user in graph.users.get(item, ())
            )
            if is_read and self._may_repeat(task) and not is_handed_on:
                found.append(task)
                wanted.update(task.inputs)
        return found[::-1]

    def _on_later_weights(self, segment: Segment) -> tuple[Segment, int]:
        """Returns a segment's repeated tasks, and the place after which they can run.

        Where the backward pass gathers a sharded weight again, the tasks read that copy.
        """
        graph, repeated = self._graph, self._repeated(segment)
        end, instead = graph.place[segment[-1]], {}
        for item in (item for task in repeated for item in task.inputs if item.weight):
            copies = self._gathered_again.get(item.weight, ())
            later = (one for one in copies if graph.place[graph.maker[one]] > end)
            instead[item] = next(later, item)
        places = (graph.place[graph.maker[new]] for old, new in instead.items() if new is not old)
        return [_reading(task, instead) for task in repeated], max(places, default=end)

    def _rewritten(self, segments: Iterable[Segment]) -> list[Task]:
        graph, due = self._graph, []
        for segment in itertools.chain(*map(_by_stage, segments)):
            repeated, end = self._on_later_weights(segment)
            items = (item for task in repeated for item in task.outputs)
            users = [graph.place[user] for item in items for user in self._late_users(item, end)]
            if users:
                due.append((min(users), end, repeated))
        before: dict[int, list[Task]] = {}
        fresh: dict[Item, tuple[Item, int]] = {}  # Each with the place from which it is there.
        previous = 0
        for place, _, repeated in sorted(due, key=lambda entry: entry[:2]):
            group = graph.tasks[place].group
            awaited = self._outlasting(previous, place)
            if awaited or repeated[-1].group != group:
                copies = _copies(repeated, awaited, group)
                before.setdefault(place, []).extend(copies.tasks)
                fresh |= {old: (new, place) for old, new in copies.items.items()}
                previous = place if awaited else previous
        listed: list[Task] = []
        for place, task in enumerate(graph.tasks):
            listed += before.get(place, ())
            if task.is_backward and self._lanes.is_open(task.group):
                found = (item for item in task.inputs if item in fresh and fresh[item][1] <= place)
                task = _reading(task, {item: fresh[item][0] for item in found})
            listed.append(task)
        return tasks.pruned(listed, self._results)

    def _outlasting(self, first: int, last: int) -> list[Item]:
        """Returns the gradients that are computed between two places, and read after them."""
        graph = self._graph
        return [
            item
            for task in graph.tasks[first:last]
            for item in (task.outputs if task.is_backward else ())
            if item.dtype.is_floating
            and item.from_batch
            and item.from_variables
            and (item in graph.results or graph.place[graph.users.get(item, [task])[-1]] >= last)
        ]


def _by_stage(segment: Segment) -> list[Segment]:
    """Splits a segment by stage, since a backward stage has only one forward stage's weights."""
    stages = itertools.accumulate((task.node.stage if task.node else 0 for task in segment), max)
    pairs = itertools.groupby(zip(stages, segment, strict=True), lambda pair: pair[0])
    return [[task for _, task in own] for _, own in pairs]


def _is_large(item: Item) -> bool:
    return item.count >= _FEWEST_ELEMENTS


def _ends(sizes: list[int], crossing: list[int], limit: int) -> list[int]:
    """Returns the end of each segment, at the place where the fewest bytes cross.

    Each segment aims to keep between half of `limit` bytes and all of them.
    """
    ends, first = [], 0
    while first < len(sizes):
        total, best = 0, None
        for last in range(first, len(sizes)):
            total += sizes[last]
            if total > limit and best is not None:
                break
            is_enough = 2 * total >= limit or last + 1 == len(sizes)
            if is_enough and (best is None or crossing[last] <= crossing[best]):
                best = last
        assert best is not None
        ends.append(best)
        first = best + 1
    return ends


@dataclasses.dataclass
class _Copies:
    tasks: list[Task]
    items: dict[Item, Item]


def _copies(repeated: Segment, awaited: list[Item], group: int) -> _Copies:
    """Returns copies of the `repeated` tasks that depend on the `awaited` gradients.

    Without that dependency, XLA would merge a copy with its original, or run it early.
    """
    token = Item((), tf.bool)
    made = _Copies([Task("Token", awaited, [token], group, make=_token)], {})
    gated: dict[Item, Item] = {}
    for task in repeated:
        inputs = [made.items.get(item) or gated.get(item, item) for item in task.inputs]
        outputs = [item.like() for item in task.outputs]
        copy = loops.copy_of(task, inputs, outputs, group=group, is_recomputed=True, block=None)
        if awaited and inputs == list(task.inputs):
            data = (item for item in inputs if item.entries is None and item.dims)
            source = max(data, key=lambda item: (item.from_batch, item.count))
            made.tasks.append(gate := tasks.masking(token, source, copy))
            gated[source] = gate.outputs[0]
            copy.inputs = [gated.get(item, item) for item in inputs]
        made.tasks.append(copy)
        made.items.update(zip(task.outputs, outputs, strict=True))
    return made


def _token(task: Task, inputs: list[tf.Tensor], sizer: Sizer) -> list[tf.Tensor]:
    return [tasks.true_after(inputs)]


def _reading(task: Task, instead: dict[Item, Item]) -> Task:
    if not instead:
        return task
    loop = task.loop
    if loop:
        loop = dataclasses.replace(loop, body=[_reading(one, instead) for one in loop.body])
    return dataclasses.replace(task, inputs=[instead.get(i, i) for i in task.inputs], loop=loop)
