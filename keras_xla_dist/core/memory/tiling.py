"""Computes a large tensor, such as the logits, in tiles, so that it is never whole in memory.

The search starts at a seed: a task whose result is far larger than its input. It follows that
result through the tasks that consume it row by row, and puts them into a loop.
"""

from collections.abc import Callable, Iterator, Sequence

from keras_xla_dist.core.memory import cuts, stages, tasks
from keras_xla_dist.core.memory.cuts import Cut, Division
from keras_xla_dist.core.memory.footprint import Lanes
from keras_xla_dist.core.memory.fusion import is_flip, is_view
from keras_xla_dist.core.memory.stages import Divisions, Looped
from keras_xla_dist.core.memory.tasks import Graph, Item, Task
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.partition.sizes import Size

# A tile costs little time if its products have this many rows, and it has this many bytes.
# On CPUs, more rows win back about a tenth of a step, and lose much of the saving.
_CPU_TILE, _GPU_TILE = (64, 2**20), (4096, 2**28)
# How many times larger than its input a result must be to be tiled: by default, and when memory is
# short.
_FREE_GROWTH, _GROWTH = 8, 2
_SMALLEST_UNASKED = 2**22
# Each round makes loops that do not overlap. Nested ones, as of every layer's two passes, are left
# to recomputing, or planning would take time quadratic in the layers.
_MOST_ROUNDS = 4
_ENOUGH_TO_TELL = 32  # How many tasks are compared to tell whether two seeds are alike.


def tiled(
    listed: Sequence[Task], results: Sequence[Item], lanes: Lanes, tile_bytes: int | None
) -> Sequence[Task]:
    """Returns the tasks with large tensors computed in tiles of about `tile_bytes`.

    Without `tile_bytes`, it makes only the loops that cost little time.
    """
    refused: set[tuple[object, ...]] = set()  # Layers that look alike fail alike, so try only one.
    for _ in range(_MOST_ROUNDS):
        if not (seeds := [task for task in listed if _is_seed(task, lanes, tile_bytes)]):
            break
        graph, found, end = Graph(listed, results), [], -1
        for seed in seeds:
            if graph.place[seed] > end and (likeness := _likeness(graph, seed)) not in refused:
                if (best := _best_loops(graph, lanes, seed, tile_bytes)) is None:
                    refused.add(likeness)
                elif best.first > end:
                    found.append(best)
                    end = best.last
        if not found:
            break
        listed = list(listed)
        for one in reversed(found):
            listed[one.first : one.last + 1] = one.tasks
        listed = tasks.pruned(listed, results)
    return listed


def largest_seed(listed: Sequence[Task], lanes: Lanes) -> int:
    """Returns the bytes of the largest result that tiling could start from."""
    return max((t.outputs[0].bytes for t in listed if _is_seed(t, lanes, 0)), default=0)


def _is_seed(task: Task, lanes: Lanes, tile_bytes: int | None) -> bool:
    """Returns whether tiling should start at `task`, whose result then far outgrows its input."""
    if not task.is_free or task.is_backward or task.loop or not task.outputs:
        return False
    result = task.outputs[0]
    if not result.from_variables or not lanes.is_open(task.group):
        return False
    is_wanted = tile_bytes is not None and result.bytes >= 2 * tile_bytes
    return _is_tiled_unasked(task) or (is_wanted and _grows(task, _GROWTH))


def _is_tiled_unasked(task: Task) -> bool:
    return task.outputs[0].bytes >= _SMALLEST_UNASKED and _grows(task, _FREE_GROWTH)


def _grows(task: Task, factor: int) -> bool:
    taken = max((item.count for item in task.inputs if item.from_batch), default=0)
    return 0 < taken * factor <= task.outputs[0].count


def _likeness(graph: Graph, seed: Task) -> tuple[object, ...]:
    """Describes `seed` and the first of the tasks that its result goes through."""
    found = [seed]
    for task in found:
        large = (item for item in task.outputs if 3 * item.count > seed.outputs[0].count)
        found += [user for item in large for user in graph.users.get(item, ()) if user not in found]
        if len(found) > _ENOUGH_TO_TELL:
            break
    return seed.is_recomputed, *(item.dims for item in seed.inputs), *(t.type for t in found)


def _best_loops(graph: Graph, lanes: Lanes, seed: Task, tile_bytes: int | None) -> Looped | None:
    large = seed.outputs[0]
    is_large = nearly_as_large_as(large)
    rows, least = _GPU_TILE if lanes.are_on_gpus else _CPU_TILE
    free = max(least, rows * sizes.estimate(large.dims[-1]) * large.dtype.size)
    wanted = min(free if _is_tiled_unasked(seed) else large.bytes, tile_bytes or large.bytes)
    if 2 * wanted > large.bytes:
        return None
    ranked: list[tuple[int, int, Looped]] = []
    for item, cut, extent in candidates(graph, large, is_large):
        total = sizes.estimate(extent)
        most = max(1, total * wanted // large.bytes)
        members = stages.spread(graph, {item: cut}, extent, is_large)
        members = {t: own for t, own in members.items() if t.is_free and lanes.is_open(t.group)}
        if seed not in members:
            continue
        members |= _between(graph, lanes, members, extent)
        # Each tile also reads and writes every sum, such as a head's gradient.
        if tile_bytes is None:
            forms = stages.forms_of(members).items()
            summed = sum(one.bytes for one, form in forms if not isinstance(form, Cut))
            most = max(most, total * summed // (2 * large.bytes))
        feeders = _flips(graph, members)
        found = (
            stages.looped(graph, lanes, members, feeders, extent, most) if most < total else None
        )
        if found is None or (found.repeated and tile_bytes is None):
            continue
        whole = _bytes_left_whole(graph, found, members, is_large)
        if whole * (_FREE_GROWTH / 2 if tile_bytes is None else _GROWTH) <= large.bytes:
            size = large.bytes * most // total + whole
            # A second loop is worth it only where the first would be far too coarse.
            ranked.append((size * (4 if found.repeated else 1), len(ranked), found))
            if not found.repeated and large.bytes <= wanted * total:
                break
    return min(ranked)[-1] if ranked else None


def nearly_as_large_as(large: Item) -> Callable[[Item], bool]:
    """Returns the test for the items that must be divided along with `large`."""
    return lambda item: 3 * item.count > large.count


def candidates(
    graph: Graph, large: Item, is_large: Callable[[Item], bool]
) -> Iterator[tuple[Item, Cut, Size]]:
    """Yields cuts of the first axes, in each shape in which the tensor is read."""
    seen: set[tuple[Size, Size]] = set()
    for item in (shapes := [large]):
        shapes += [
            user.outputs[0]
            for user in graph.users.get(item, ())
            if is_view(user) and user.outputs and is_large(user.outputs[0])
        ]
        leading = range(len(item.dims) - 1)
        options = [Cut(0, axis + 1) for axis in reversed(leading)] + [
            Cut(axis) for axis in leading[1:]
        ]
        # `outer=2` suits two batches that have been joined.
        for cut in [*options, Cut(0, outer=2)] if options else ():
            extent = sizes.quotient(sizes.product(cut.sizes(item.dims)), cut.outer)
            before = sizes.product(item.dims[: cut.axis]) * cut.outer
            if extent and 1 not in cut.sizes(item.dims) and (before, extent) not in seen:
                seen.add((before, extent))
                yield item, cut, extent


def _between(graph: Graph, lanes: Lanes, members: Divisions, extent: Size) -> Divisions:
    """Returns the small work that lies between the members, such as a row's sum and its log."""
    places = [graph.place[task] for task in members]
    forms, found = stages.forms_of(members), {}
    for task in graph.tasks[min(places) : max(places)]:
        if task not in members and task.is_free and lanes.is_open(task.group):
            tiles = ((item, cut) for item in task.inputs if isinstance(cut := forms.get(item), Cut))
            divisions = (cuts.divide(task, item, cut, extent) for item, cut in tiles)
            if (own := next(filter(None, divisions), None)) and not task.operations:
                found[task] = own
                forms.update(zip(task.outputs, own.outputs, strict=True))
    kept: Divisions = {}
    for task in reversed(found):
        users = (user for item in task.outputs for user in graph.users.get(item, ()))
        if any(user in members or user in kept for user in users):
            kept[task] = found[task]
    return kept


def _flips(graph: Graph, members: Divisions) -> Divisions:
    """Returns transposes of weights, such as a tied table's, which outside the loop are copies."""
    makers = (graph.maker.get(item) for task in members for item in task.inputs)
    return {task: Division([None, None], [None]) for task in makers if task and is_flip(task)}


def _bytes_left_whole(
    graph: Graph, found: Looped, members: Divisions, is_large: Callable[[Item], bool]
) -> int:
    """Counts what the loops stack, and the large tensors that others make for them."""
    forms = stages.forms_of(members)
    stacked = (i for t in found.loops for i in t.outputs if isinstance(forms.get(i), Cut))
    given = {
        item
        for task, own in members.items()
        for item, form in zip(task.inputs, own.inputs, strict=True)
        if form and item not in forms and item in graph.maker and is_large(item)
    }
    return sum(item.bytes for item in (*stacked, *given))
