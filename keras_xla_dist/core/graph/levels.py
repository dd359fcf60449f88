"""Sorts nodes into as few consecutive groups as their dependencies allow.

Each node belongs to a lane, which is a kind of work, such as computing or exchanging. The lanes
take turns, and a node's level is the number of the turn in which it runs.
"""

from collections.abc import Container, Mapping, Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.graph.flow import Node


def group_by_level(
    nodes: Sequence[Node], lanes: Mapping[Node, int], lane_count: int, checks: Container[Node] = ()
) -> list[list[Node]]:
    """Returns groups of nodes, each of one lane, that can run one group after another.

    Nodes start as late as they can, which keeps the forward pass with the backward pass and
    lets exchanges travel together. Work on activations then moves up to its inputs, so that
    small results cross the cuts and large inputs do not. If they can, `checks` come a whole
    round before the writes that wait for them.
    """
    earlier = {node: [n for n in node.earlier if n in lanes] for node in nodes}

    def gap(first: Node, second: Node) -> int:
        return 1 if first.exchange and second.exchange else 0

    def earliest(node: Node, levels: Mapping[Node, int]) -> int:
        floor = max((levels[n] + gap(n, node) for n in earlier[node]), default=0)
        return floor + (lanes[node] - floor) % lane_count

    levels: dict[Node, int] = {}
    for node in nodes:
        levels[node] = earliest(node, levels)

    ceilings = dict.fromkeys(nodes, max(levels.values(), default=0))
    due: dict[Node, int] = {}  # A write follows only the last check, and that follows the others.
    for node in reversed(nodes):
        levels[node] = ceilings[node] - (ceilings[node] - lanes[node]) % lane_count
        for source in earlier[node]:
            ceilings[source] = min(ceilings[source], levels[node] - gap(source, node))
            if source in checks and (node.writes or node in due):
                wish = levels[node] - lane_count if node.writes else due[node]
                due[source] = min(due.get(source, wish), wish)
                ceilings[source] = min(ceilings[source], max(wish, levels[source]))

    from_weights: set[Node] = set()
    for node in nodes:
        if any(source in from_weights for source in node.sources):
            from_weights.add(node)
            if not node.exchange and not _touches_state(node):
                levels[node] = earliest(node, levels)
        elif node.type in op_facts.VARIABLE_READS:
            from_weights.add(node)

    groups: dict[int, list[Node]] = {}
    for node in nodes:
        groups.setdefault(levels[node], []).append(node)
    return [groups[level] for level in sorted(groups)]


def group_by_exchange(nodes: Sequence[Node]) -> list[list[Node]]:
    """Returns groups that alternate between computing and exchanging, stage by stage.

    This looks at nothing but the graph, so workers that fall back in different places still
    make the same collective calls.
    """
    stages: dict[int, list[Node]] = {}
    for node in nodes:
        stages.setdefault(node.stage, []).append(node)
    # A replica that fails a check must send nothing more, or the others would update without it.
    checks = {node for node in nodes if node.is_check}
    return [
        group
        for _, own in sorted(stages.items())
        for group in group_by_level(own, {n: int(bool(n.exchange)) for n in own}, 2, checks)
    ]


def _touches_state(node: Node) -> bool:
    if node.type in op_facts.CONTROL_FLOW:
        return node.has_effect and (bool(node.writes) or len(node.op.outputs) <= 1)
    return node.has_effect or any(tensor.dtype == tf.resource for tensor in node.inputs)
