"""Explains which ways to save memory a step does not allow, for the error when nothing fits.

Each explanation names the operation to blame, with its layer and its line in the user's code.
"""

from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from keras_xla_dist.core.diagnostics import findings
from keras_xla_dist.core.graph.flow import Node
from keras_xla_dist.core.memory import cuts, stages, tasks, tiling
from keras_xla_dist.core.memory.cuts import Cut
from keras_xla_dist.core.memory.micro_batches import MicroBatches
from keras_xla_dist.core.memory.reading import Draft
from keras_xla_dist.core.memory.tasks import Graph, Item, Task
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.words import size_in_words

_LARGE_SHARE = 0.15  # Of a plan's peak. A smaller tensor is not what keeps it from fitting.


class Obstacles:
    """Finds what keeps one step from using micro-batches, tiles or recomputing."""

    def __init__(self, draft: Draft, layer_scopes: Mapping[str, str]) -> None:
        self._draft, self._layer_scopes = draft, layer_scopes
        self._graph = Graph(draft.tasks, draft.results)

    def to_micro_batches(self, rows: MicroBatches, are_possible: bool) -> list[str]:
        """Explains why the step needs all rows at once.

        If micro-batches `are_possible`, it explains why a part of the step stays outside them.
        """
        if sizes.estimate(rows.rows) == 1:
            return ["Micro-batches cannot be used, because each replica has only one row."]
        forms, graph = stages.forms_of(rows.members), self._graph
        needed = {item for task in graph.tasks if task.is_backward for item in task.inputs}
        for task in reversed(graph.tasks):
            needed.update(task.inputs if needed.intersection(task.outputs) else ())

        def joins_rows(task: Task) -> bool:
            whole = (item for item in task.outputs if not isinstance(forms.get(item), Cut))
            reads_rows = any(isinstance(forms.get(item), Cut) for item in task.inputs)
            return reads_rows and not task.is_backward and not needed.isdisjoint(whole)

        heavy = (task for task in graph.tasks if task.operations or task.scratch)
        blamed = [*filter(joins_rows, graph.tasks), *filter(self._why_fixed, heavy)]
        for task in filter(self._why_fixed, blamed) if are_possible else blamed:
            reason = self._why_fixed(task) or f"{self._name(task.node)} needs all rows at once"
            return [f"Micro-batches cannot be used, because {reason}."]
        return []

    def to_tiles(self, listed: Sequence[Task], peak: int) -> list[str]:
        """Explains why the largest activation of a plan, whose tasks are `listed`, stays whole."""
        made = (
            (max(task.scratch, *(item.bytes for item in task.outputs)), task.node)
            for task in tasks.all_tasks(listed)
            if task.node and not task.is_backward and not task.node.exchange
            if any(item.from_batch and item.from_variables for item in task.outputs)
        )
        size, node = max(made, key=lambda pair: pair[0], default=(0, None))
        if size < _LARGE_SHARE * peak:
            return []
        maker = next(task for task in self._draft.tasks if task.node is node)
        subject = f"the {size_in_words(size)} of {self._name(node)}"
        if reason := self._why_fixed(maker):
            reason = reason.replace(self._name(node), "it")
            return [f"Neither tiles nor recomputing can be used for {subject}, because {reason}."]
        reason = self._why_whole(max(maker.outputs, key=lambda item: item.bytes))
        return [f"Tiles cannot be used for {subject}, because {reason}."] if reason else []

    def of_unbounded_sizes(self) -> list[str]:
        """Names the operations that give floats a size for which no bound is known."""
        floats = (i for task in self._draft.tasks for i in task.outputs if i.dtype.is_floating)
        causes = (size.node for size in _open_sizes(floats) if not size.is_bound)
        return list(dict.fromkeys(map(self._name, causes)))

    def _why_whole(self, large: Item) -> str | None:
        """Follows the finest cut of `large`, and blames the first reader that refuses it."""
        is_large = tiling.nearly_as_large_as(large)
        for item, cut, extent in tiling.candidates(self._graph, large, is_large):
            forms = stages.forms_of(stages.spread(self._graph, {item: cut}, extent, is_large))
            for one, form in forms.items():
                users = self._graph.users.get(one, ()) if isinstance(form, Cut) else ()
                for user in (user for user in users if is_large(one) and not user.is_backward):
                    assert isinstance(form, Cut)
                    if reason := self._why_fixed(user):
                        return reason
                    if one.is_compared:
                        return f"the gradient of {self._name(user.node)} compares it with a result"
                    if not cuts.divide(user, one, form, extent):
                        return f"{self._name(user.node)} needs all of it at once"
            break
        return None

    def _why_fixed(self, task: Task) -> str | None:
        """Says why no plan can move, divide or repeat `task`, if that is so."""
        node = task.node
        assert node is not None
        if node.bodies:
            return f"{self._name(node)} is a loop or a branch of the step's own"
        if node.exchange:
            cause = node.exchange.cause
            name = self._name_of(cause.op) if cause else self._name(node)
            return f"{name} needs the rows of all replicas"
        if size := next(iter(_open_sizes([*task.inputs, *task.outputs])), None):
            return f"{self._name(size.node)} gives a size that depends on the data"
        if not self._draft.lanes.is_open(task.group):
            reason = self._draft.schedule.places[node].reason
            return f"{self._name(node)} runs outside XLA ({reason})"
        return None

    def _name(self, node: Node | None) -> str:
        assert node is not None
        return self._name_of(node.op)

    def _name_of(self, op: tf.Operation) -> str:
        return f"{op.type}{findings.place_of([op], self._layer_scopes)}"


def without_a_bound(operations: Sequence[str]) -> str:
    """Returns the warning about an operation whose result's size has no known bound."""
    return (
        f"The step may take more memory than was planned, because {operations[0]} gives a size "
        "that depends on the data and has no known bound. Give that tensor a fixed shape, for "
        "example by padding it, or with `tf.ensure_shape`."
    )


def _open_sizes(items: Iterable[Item]) -> list[tasks.OfTheData]:
    unknowns = {one for item in items for size in item.dims for one in sizes.unknowns(size)}
    found = (one for one in unknowns if isinstance(one, tasks.OfTheData))
    return sorted(found, key=lambda one: one.number)
