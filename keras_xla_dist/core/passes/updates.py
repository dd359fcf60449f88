"""Divides the update of sharded weights by unit, so that like units share their compiled code.

Each device compiles an update for itself, which would else be most of the first step.
"""

import math
from collections.abc import Mapping, Sequence

from keras_xla_dist.core.graph.flow import Node


def in_parts(nodes: Sequence[Node], sent_in: Mapping[Node, int]) -> dict[Node, int]:
    """Returns a part for each node of the update. Part 0 has all that belongs to no unit.

    Args:
        nodes: Those of the last stage, and all that lies between them.
        sent_in: The stage in which each scatter of a gradient leaves.
    """
    units = dict(sent_in)
    for node in nodes:
        is_block = any(tensor.shape.rank for tensor in node.inputs) and not node.exchange
        if found := [units[one] for one in node.sources if one in units and is_block]:
            units[node] = max(found)
    written = {id(one): units[node] for node in nodes if node in units for one in node.writes}
    numbers = {unit: number for number, unit in enumerate(sorted({*written.values()}), start=1)}

    parts: dict[Node, int] = {}
    for node in nodes:
        own = (numbers[written[id(one)]] for one in node.writes if id(one) in written)
        parts[node] = max([0, *own, *(parts.get(one, 0) for one in node.earlier)])
    needed_in: dict[Node, float] = {}
    for node in reversed(nodes):
        if node in needed_in and not (node.has_effect or node.exchange):
            parts[node] = int(needed_in[node])
        for one in node.earlier:
            needed_in[one] = min(needed_in.get(one, math.inf), parts[node])
    return parts
