"""Cuts a schedule's compiled groups into parts, of which those that are alike share their code.

Every part is made of its own nodes, and XLA finds compiled code by a hash of a part's content. So
two layers share code only if they compute exactly the same function of their arguments.
"""

import collections
import functools
from collections.abc import Mapping

import tensorflow as tf

from keras_xla_dist.core.graph import levels, op_facts
from keras_xla_dist.core.graph.flow import Node
from keras_xla_dist.core.graph.walks import in_order_of_need
from keras_xla_dist.core.plan.placement import Lane, Place
from keras_xla_dist.core.plan.plan import Schedule

_Part = tuple[int, int]  # A group of the schedule, and a number within it.
_BESIDE = Place(Lane.PLAIN, is_cause=False)


def cut(schedule: Schedule, fixed: Mapping[tf.Operation, int]) -> Schedule:
    """Returns a schedule with one group for each part.

    Args:
        fixed: The number of the part for each operation that must run just once, in their order.
            Any other pure operation is computed by each part that reads it, so that its result need
            not be kept across a cut.
    """
    flow, places = schedule.flow, schedule.places
    awaited = {earlier for node in flow.nodes for earlier in node.after}
    firsts = ((group, nodes[0]) for group, nodes in enumerate(schedule.groups) if nodes)
    compiled = {g for g, node in firsts if not node.exchange and places[node].lane is Lane.XLA}
    members: dict[_Part, list[Node]] = collections.defaultdict(list)
    # Each node's part. For a loose node, the first that could compute it.
    homes: dict[Node, _Part] = {}
    # The nodes that any part may repeat, each with its group's first part.
    loose: dict[Node, _Part] = {}
    # The operations whose results are read outside XLA.
    wanted = {tensor.op for tensor in flow.outputs}
    for group, nodes in enumerate(schedule.groups):
        start = group, min((fixed[node.op] for node in nodes if node.op in fixed), default=0)
        for node in nodes:
            homes[node] = max((homes[one] for one in node.earlier), default=(-1, 0))
            is_tied = node.after or node in awaited or node.type in op_facts.MEASUREMENTS
            if group in compiled and node.op not in fixed and node.is_pure and not is_tied:
                loose[node] = start
            else:
                homes[node] = max(homes[node], start, (group, fixed.get(node.op, 0)))
                members[homes[node]].append(node)
                wanted.update(source.op for source in node.sources if group not in compiled)
    for node in (node for node in loose if node.op in wanted):
        # A later part would copy a tensor, only to give it another shape.
        moves_up = node.type in op_facts.VIEWS and homes[node][0] in compiled
        members[homes[node] if moves_up else max(homes[node], loose[node])].append(node)

    def needs(part: _Part, node: Node) -> list[Node]:
        return [one for one in node.earlier if one in loose or homes[one] == part]

    ranks, order = {op: rank for rank, op in enumerate(fixed)}, sorted(members)
    for part in (part for part in order if part[0] in compiled):
        ranked = sorted(members[part], key=lambda node: ranks.get(node.op, len(ranks)))
        members[part] = in_order_of_need(ranked, functools.partial(needs, part))
    counts = collections.Counter(group for group, _ in order)
    parts = {index for index, (group, _) in enumerate(order) if counts[group] > 1}
    return Schedule(flow, [members[part] for part in order], places, parts, schedule.bodies)


def around_loops(
    schedule: Schedule, loops: Mapping[tf.Operation, Mapping[tf.Operation, int]]
) -> Schedule:
    """Takes loops out of XLA, and cuts their bodies. `loops` has `cut`'s `fixed` for each body."""
    places, groups, bodies = dict(schedule.places), [], {}
    results: set[Node] = set()
    for node in schedule.flow.nodes:
        if node.op in loops:
            body = node.bodies[1]
            whole = Schedule(body, [list(body.nodes)], dict.fromkeys(body.nodes, places[node]))
            bodies[body] = cut(whole, loops[node.op])
            places[node] = Place(Lane.CONTROL, "it runs the batch a few rows at a time")
            results.add(node)
            # A region would return a copy of each weight, and later one of each sum.
            places |= {one: _BESIDE for one in node.sources if one.type == "ReadVariableOp"}
        elif node.type in op_facts.VIEWS and results.intersection(node.sources[:1]):
            places[node] = _BESIDE if places[node].lane is Lane.XLA else places[node]
            results.add(node)
    for nodes in schedule.groups:
        lanes = {node: places[node].lane for node in nodes}
        is_mixed = _BESIDE in map(places.get, nodes) or any(node.op in loops for node in nodes)
        groups += levels.group_by_level(nodes, lanes, len(Lane)) if is_mixed else [nodes]
    return Schedule(schedule.flow, groups, places, bodies=bodies) if loops else schedule
