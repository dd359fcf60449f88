"""Overlaps the exchange of gradients with the backward pass.

The backward pass is cut into stages, so that one stage's gradients travel while the next stage is
computed.
"""

from keras_xla_dist.core.graph.flow import Node
from keras_xla_dist.core.graph.walks import reached


def interleaved(work: list[Node], exchanges: list[Node]) -> list[list[Node]]:
    """Splits a round of work and its exchanges, so that each stage is sent once it is computed."""
    stages: dict[int, list[Node]] = {}
    for node in exchanges:
        if node.exchange and node.exchange.turn is not None:
            stages.setdefault(node.exchange.turn, []).append(node)
    rounds: list[list[Node]] = []
    left = set(work)
    staged = [node for stage in stages.values() for node in stage]
    backward = reached(staged, lambda node: left.intersection(node.earlier))
    users_of_lists: dict[Node, list[Node]] = {}
    for node in work:
        for source in node.list_sources:
            users_of_lists.setdefault(source, []).append(node)

    def tied_to(node: Node) -> set[Node]:
        return left.intersection([*node.earlier, *users_of_lists.get(node, ())])

    for turn in sorted(stages)[:-1]:
        now = reached(stages[turn], tied_to)
        # Other ready work runs now too, since waiting metrics would keep the logits alive.
        for node in work:
            is_ready = all(one in now or one not in left for one in node.earlier)
            if is_ready and node not in backward and node not in users_of_lists:
                now.add(node)
        rounds += [[node for node in work if node in now], stages[turn]]
        left -= now
        work = [node for node in work if node in left]
        exchanges = [node for node in exchanges if node not in stages[turn]]
    return [group for group in (*rounds, work, exchanges) if group]
