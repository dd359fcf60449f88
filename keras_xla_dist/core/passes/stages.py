"""Decides in which stage of a step with sharded weights each operation runs.

A unit is a group of weights that are all-gathered together, as in FSDP. An even stage works with
one unit. The odd stage after it reduce-scatters that unit's gradients, and starts the all-gather
for the even stage after the next.
"""

import collections
import enum
import itertools

import tensorflow as tf

from keras_xla_dist.core.config import Layout, Target
from keras_xla_dist.core.graph import marks, op_facts, runs
from keras_xla_dist.core.graph.flow import Flow, Node
from keras_xla_dist.core.graph.walks import in_order_of_need, reached
from keras_xla_dist.core.passes import units

_FIRST = -1  # The stage that gathers the first two units.
# A stage repeats these on an earlier one's activation, which would otherwise be kept twice.
_CHEAP = op_facts.VIEWS | {"BroadcastTo", "Fill", "Tile"}


class Kind(enum.Enum):
    """Classifies the operations that run again in each stage that needs their result."""

    READ = enum.auto()  # Reads a variable. Only this kind runs just once, in the first such stage.
    # Has a fixed size, and follows from constants, whole variables and the layout.
    FIXED = enum.auto()
    BLOCK = enum.auto()  # Works on the block of a sharded variable.
    WHOLE = enum.auto()  # Gathers blocks, or works on gathered ones and on nothing of the batch.
    VIEW = enum.auto()


def is_gather(node: Node) -> bool:
    return bool(node.exchange and node.exchange.labels == (marks.WEIGHTS,))


def is_scatter(node: Node) -> bool:
    return bool(node.exchange and node.exchange.is_staged and node.exchange.kind == "scatter")


def sent_by(node: Node) -> tf.Tensor:
    """Returns what a gather or a scatter sends, from before its number of rows was hidden."""
    return node.sources[0].inputs[0]


class Stages:
    """Assigns the nodes of a flow to stages.

    `of` maps each node to its stages in their order, and each stage to the node that needs the
    result there.
    """

    def __init__(self, flow: Flow, target: Target) -> None:
        self._nodes, self._target = list(flow.nodes), target
        self._awaited = {earlier for node in flow.nodes for earlier in node.after}
        self.kinds: dict[Node, Kind] = {}
        self._find_kinds(set(map(id, flow.inputs[: len(Layout._fields)])))
        self._uses = self._find_uses()
        self._last_backward = -1  # The place at which the forward and backward passes end.
        self._sort_as_recorded()
        self._least: dict[Node, int] = {}  # The first stage that has all of a node's inputs.
        self._first_uses: dict[int, Node] = {}  # By stage.
        self.of: dict[Node, dict[int, Node]] = {}
        self._place_the_work(self._cuts() - runs.places_within_lists(self._nodes))
        self._place_the_update()
        self._place_the_rest()

    def runs_in(self, node: Node, stage: int) -> int:
        """Returns the stage that runs `node` for `stage`. A gather starts ahead of its use."""
        least = self._least[node]
        return max((stage - 3) | 1, least | 1) if is_gather(node) and least < stage else stage

    def _is_pure(self, node: Node) -> bool:
        return node.is_pure and not node.after and node not in self._awaited

    def _find_kinds(self, layout: set[int]) -> None:
        for node in self._nodes:
            found = set(map(self._kind_of_result, node.sources))
            arguments = (id(tensor) for tensor in node.inputs if tensor.op.type == "Placeholder")
            is_of_batch = bool(found & {None, Kind.VIEW}) or not layout.issuperset(arguments)
            if is_gather(node):
                self.kinds[node] = Kind.WHOLE
            elif node.type == "ReadVariableOp":
                self.kinds[node] = Kind.READ
            elif not self._is_pure(node):
                continue
            elif not is_of_batch and found & {Kind.WHOLE, Kind.BLOCK}:
                self.kinds[node] = Kind.WHOLE if Kind.WHOLE in found else Kind.BLOCK
            elif not is_of_batch and all(map(op_facts.is_static, node.op.outputs)):
                self.kinds[node] = Kind.FIXED
            elif node.type in _CHEAP:
                self.kinds[node] = Kind.VIEW

    def _kind_of_result(self, node: Node) -> Kind | None:
        if (kind := self.kinds.get(node)) is not Kind.READ:
            return kind
        return Kind.FIXED if op_facts.is_static(node.op.outputs[0]) else Kind.BLOCK

    def _find_uses(self) -> dict[Node, list[Node]]:
        """Returns each node that uses whole weights, with the gathers of those weights."""
        gathers: dict[Node, list[Node]] = {}
        for node in self._nodes:
            handed = (gathers[source] for source in node.sources if source in self.kinds)
            gathers[node] = (
                [node] if is_gather(node) else [*dict.fromkeys(itertools.chain(*handed))]
            )
        return {node: own for node, own in gathers.items() if own and node not in self.kinds}

    def _sort_as_recorded(self) -> None:
        """Sorts the nodes into their recorded order, as far as packed exchanges allow.

        What a node needs moves up to it. If that would move a weight's use, the node waits instead.
        """
        latest: dict[Node, int] = {}  # The position of the last use that a node follows from.
        for node in self._nodes:
            own = node.position if node in self._uses else -1
            latest[node] = max([own, *(latest[one] for one in node.earlier)])
        last = max(latest.values())

        def turn(node: Node) -> tuple[float, int]:
            waits_for_all = node.position < latest[node] == last
            until = self._target.backward_end if waits_for_all else latest[node]
            return max(node.position, until), node.position

        def earlier(node: Node) -> list[Node]:
            return sorted(node.earlier, key=turn)

        wanted = sorted(self._nodes, key=turn)
        self._nodes = in_order_of_need(wanted, earlier)
        passes = {node for node in wanted if turn(node)[0] < self._target.backward_end}
        self._last_backward = max((i for i, n in enumerate(self._nodes) if n in passes), default=-1)

    def _cuts(self) -> set[int]:
        """Returns the places of the nodes that begin a stage."""
        order = list(dict.fromkeys(g for node in self._nodes for g in self._uses.get(node, ())))
        rows, target = list(map(sent_by, order)), self._target
        sizes = [op_facts.byte_size(row) * target.replicas.count for row in rows]
        found = units.units_of(sizes, target.config.options.bucket_bytes)
        unit_of, cuts = dict(zip(order, found, strict=True)), set()
        previous, current, furthest = -1, 0, 0
        for place, node in enumerate(self._nodes):
            if node in self._uses:
                unit = max(unit_of[gather] for gather in self._uses[node])
                if unit != current and previous >= 0:
                    # This cut makes a unit's backward stage mirror its forward one, so that it can
                    # recompute it.
                    cuts.add(previous + 1 if unit > furthest else place)
                previous, current, furthest = place, unit, max(furthest, unit)
        return cuts

    def _place_the_work(self, cuts: set[int]) -> None:
        scatters = list(filter(is_scatter, self._nodes))
        for_scatters = reached(scatters, lambda node: node.sources)
        ready: dict[Node, int] = {}
        summed: set[Node] = set()
        current = 0
        for place, node in enumerate(self._nodes):
            current += 2 * (place in cuts)
            least = max((ready[one] for one in node.earlier), default=_FIRST)
            ready[node] = self._least[node] = least
            if is_scatter(node) or not summed.isdisjoint(node.sources):
                summed.add(node)
            if node in self.kinds:
                continue
            is_late = node in summed or place > self._last_backward
            if is_scatter(node):
                stage = max(least, 0) | 1
            elif node not in summed and self._leaves_early(node, is_late, for_scatters):
                stage = max(least, 0)
            else:
                # The update has a stage of its own, since one that writes cannot be shared.
                current += 2 * (is_late and current in self._first_uses and node not in self._uses)
                stage = current = max(current, least)
            if node in self._uses:
                self._first_uses.setdefault(stage, node)
            self.of[node], ready[node] = {stage: node}, stage + stage % 2

    def _leaves_early(self, node: Node, is_late: bool, for_scatters: set[Node]) -> bool:
        """Returns whether a node should run as soon as its inputs are ready, to free them.

        That holds for metrics, which are recorded after the backward pass, and for the work that
        makes a finished gradient ready to be sent.
        """
        is_movable = self._is_pure(node) or bool(node.exchange and node.exchange.is_staged)
        is_packing = node in for_scatters and all(map(op_facts.is_static, node.inputs))
        return is_movable and node not in self._uses and (is_late or is_packing)

    def _place_the_update(self) -> None:
        last = max(stage + stage % 2 for own in self.of.values() for stage in own)
        awaited: set[Node] = set()
        # A write that no work waits for, such as a seed's, goes into the last stage.
        for node in reversed(self._nodes):
            if node.writes and not node.bodies and node not in awaited:
                self.of[node] = {last: node}
            else:
                awaited.update(node.earlier)

    def _place_the_rest(self) -> None:
        wanted: dict[Node, dict[int, Node]] = collections.defaultdict(dict)
        last = max(stage + stage % 2 for own in self.of.values() for stage in own)
        for node in reversed(self._nodes):
            if kind := self.kinds.get(node):
                own = sorted(wanted[node].items()) or [(last, node)]
                # Whole weights are made at the stage's start, for any work that it recomputes.
                if kind is Kind.WHOLE:
                    own = [(stage, self._first_uses.get(stage, user)) for stage, user in own]
                self.of[node] = dict(own[:1] if kind is Kind.READ else own)
            for earlier in filter(self.kinds.__contains__, node.earlier):
                wanted[earlier] |= {self.runs_in(node, s): one for s, one in self.of[node].items()}
