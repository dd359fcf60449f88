"""Works out how an operation runs on one tile, which is a slice of its tensors' rows.

It uses the partitioner's signatures of operations, but the slices run one after another on one
device, and not side by side on replicas. A result is either tiled too, or a term of a reduction.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from keras_xla_dist.core.memory import tasks
from keras_xla_dist.core.memory.tasks import Item, Task
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.partition.signatures import Labels, Signature
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import NoRule, Shape

# These reductions need overlapping tiles masked. Others may see an entry twice.
MASKED = "sum", "mean"


@dataclasses.dataclass(frozen=True)
class Cut:
    """A cut says along which axes a tensor is divided into tiles.

    It reads `span` axes from `axis` on as `(outer, extent, inner)`, and tiles the extent. With two
    axes, rows and time, a tile is a run of tokens, and its first axis has size 1.
    """

    axis: int
    span: int = 1
    outer: Size = 1
    spread: Shape | None = None  # The sizes that the axes are first broadcast to.

    def sizes(self, dims: Shape) -> Shape:
        return self.spread or dims[self.axis : self.axis + self.span]

    def inner(self, dims: Shape, extent: Size) -> Size | None:
        return sizes.quotient(sizes.product(self.sizes(dims)), self.outer * extent) or None

    def of(self, dims: Shape, extent: Size, size: Size) -> Shape:
        """Returns the shape of a tile."""
        inner = self.inner(dims, extent)
        assert inner is not None
        run = (1,) * (self.span - 1) + (self.outer * size * inner,)
        return (*dims[: self.axis], *run, *dims[self.axis + self.span :])


# A form says what a tile has of an item: a slice (`Cut`), its term of a reduction (the reduction's
# name), or all of it (None).
Form = Cut | str | None


class Division(NamedTuple):
    """A division gives the form of each input and output of a task that runs on one tile."""

    inputs: Sequence[Form]
    outputs: Sequence[Form]
    run: Labels = ()
    run_sizes: Shape = ()
    masked: int | None = None  # The input in which entries that come twice are zeroed.


def divide(task: Task, item: Item, cut: Cut, extent: Size) -> Division | None:
    """Returns how `task` works on tiles if one of its items is cut so, and None if it cannot."""
    items = *task.inputs, *task.outputs
    if not all(tasks.are_exact(one.dims) for one in items):
        return None
    try:
        if task.type == "Reshape":
            data, result = task.inputs[0], task.outputs[0]
            if item is data:
                return Division([cut, None], [_reshaped(cut, data.dims, result.dims, extent)])
            if item is result:
                return Division([_reshaped(cut, result.dims, data.dims, extent), None], [cut])
        elif task.signature:
            return _by_labels(task, task.signature, item, cut, extent)
    except NoRule:
        pass
    return None


def on_terms(task: Task, terms: Sequence[bool]) -> Division | None:
    """Returns how a linear task works on the terms of sums, or None. `terms` flags such inputs."""
    places = {index for index, is_term in enumerate(terms) if is_term}
    others = (item for index, item in enumerate(task.inputs) if index not in places)
    if not task.is_free or any(item.from_batch for item in others):
        return None
    signature = task.signature or Signature([], [], addends=[0] if task.type == "Reshape" else [])
    is_factor = len(places) == 1 and (task.operations or places <= set(signature.factors))
    is_cast = task.type == "Cast" and task.outputs[0].dtype.is_floating
    if not (places == set(signature.addends) or is_factor or is_cast):
        return None
    return Division(["sum" if is_term else None for is_term in terms], ["sum"] * len(task.outputs))


def tile_entries(
    task: Task, division: Division, index: int, extent: Size, size: Size
) -> list[Size] | None:
    """Returns the entries of an input that holds sizes, if those of a tile differ."""
    if task.type == "Reshape":
        (cut,) = division.outputs
        if index == 1 and isinstance(cut, Cut):
            return list(cut.of(task.outputs[0].dims, extent, size))
    labels = task.signature.size_inputs.get(index, ()) if task.signature else ()
    if not any(label in division.run for label in labels):
        return None
    if (entries := task.inputs[index].entries) is None:
        raise NoRule
    run, found = list(division.run), []
    whole = Cut(0, len(run)).of(division.run_sizes, extent, size)
    for entry, label in zip(entries.flat, labels, strict=True):
        if label in run and entry != 0:
            if entry == division.run_sizes[run.index(label)]:
                entry = whole[run.index(label)]
            elif len(run) == 1 and (share := sizes.quotient(entry, extent)):
                entry = share * size
            else:
                raise NoRule
        found.append(entry)
    return found


def _reshaped(cut: Cut, old: Shape, new: Shape, extent: Size) -> Cut:
    """Returns the cut of the same elements in another shape."""
    for axis, size, outer in sizes.divided_among(sizes.product(old[: cut.axis]) * cut.outer, new):
        spans = range(1, len(new) - axis + 1) if outer == 1 and size != 1 else [1]
        for found in (Cut(axis, span, outer) for span in spans):
            if found.inner(new, extent):
                return found
    raise NoRule


def _by_labels(task: Task, signature: Signature, item: Item, cut: Cut, extent: Size) -> Division:
    unlabelled = [()] * (len(task.inputs) - len(signature.inputs))
    items, labelled = [*task.inputs, *task.outputs], [*signature.inputs, *unlabelled]
    labelled += signature.outputs
    run = labelled[items.index(item)][cut.axis : cut.axis + cut.span]
    run_sizes, inner = cut.sizes(item.dims), cut.inner(item.dims, extent)
    is_resized = any(label in signature.resized for label in run)
    if len(run) < cut.span or None in run or inner is None or (is_resized and cut.span > 1):
        raise NoRule

    def cut_of(one: Item, labels: Labels) -> Cut | None:
        places = [axis for axis, label in enumerate(labels) if label in run]
        if not places:
            return None
        first = places[0] - list(run).index(labels[places[0]])
        if first < 0 or places[-1] >= first + cut.span or len(labels) != len(one.dims):
            raise NoRule
        own = one.dims[first : first + cut.span]
        if is_resized and (outer := sizes.quotient(own[0], extent * inner)):
            return Cut(first, 1, outer)
        pairs = list(zip(labels[first : first + cut.span], own, strict=True))
        wanted = list(zip(run, run_sizes, strict=True))
        if pairs == wanted:
            return Cut(first, cut.span, cut.outer)
        broadcasts = len(pairs) == cut.span and all(
            pair in (whole, (None, 1)) for pair, whole in zip(pairs, wanted, strict=True)
        )
        if not broadcasts or one in task.outputs or task.type == "Tile":
            raise NoRule
        return Cut(first, cut.span, cut.outer, run_sizes)

    forms: list[Form] = list(map(cut_of, items, labelled))
    inputs, outputs = forms[: len(task.inputs)], forms[len(task.inputs) :]
    division = Division(inputs, outputs, run, run_sizes)
    for index, labels in signature.size_inputs.items():
        tile_entries(task, division, index, extent, 1)
        entries = task.inputs[index].entries
        offsets = zip(() if entries is None else entries.flat, labels, strict=False)
        if is_resized and any(
            sizes.quotient(entry, extent * inner) is None for entry, own in offsets if own in run
        ):
            raise NoRule
    return division if all(outputs) else _reducing(task, signature, division)


def _reducing(task: Task, signature: Signature, division: Division) -> Division:
    is_mean = task.type == "Mean" and task.outputs[0].dtype.is_floating
    reduction = "mean" if is_mean else signature.reduction
    tiled = [index for index, form in enumerate(division.inputs) if form]
    grows = task.outputs[0].count > sum(task.inputs[index].count for index in tiled)
    # A scatter, for one, has a result that outgrows its tiles.
    if reduction in (None, "prod") or (grows and not signature.is_heavy):
        raise NoRule
    masked = None
    if reduction in MASKED:
        if not (maskable := [index for index in tiled if index in signature.maskable]):
            raise NoRule
        masked = min(maskable, key=lambda index: task.inputs[index].bytes)
    outputs = [form or reduction for form in division.outputs]
    return division._replace(outputs=outputs, masked=masked)
