"""Cuts a schedule's compiled groups into parts, of which those that are alike share their code.

Every part is made of its own nodes, and XLA finds compiled code by a hash of a part's content. So
two layers share code only if they compute exactly the same function of their arguments.
"""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.graph.flow import Node, in_order_of_need
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Plan, Region, Schedule

_Part = tuple[int, int]  # A group of the schedule, and a number within it.


def cut(schedule: Schedule, fixed: Mapping[tf.Operation, int]) -> Schedule:
    """Returns a schedule with one group for each part.

    Args:
        fixed: The number of the part for each operation that must run just once, in their order.
            Any other pure one is computed by each part that reads it, so no cut has to keep it.
    """
    flow, places = schedule.flow, schedule.places
    awaited = {earlier for node in flow.nodes for earlier in node.after}
    firsts = ((group, nodes[0]) for group, nodes in enumerate(schedule.groups) if nodes)
    compiled = {g for g, node in firsts if not node.exchange and places[node].lane is Lane.XLA}
    members: dict[_Part, list[Node]] = collections.defaultdict(list)
    homes: dict[Node, _Part] = {}  # Of a loose node: the first part that could compute it.
    loose: dict[Node, _Part] = {}  # Each with the start of its group.
    wanted = {tensor.op for tensor in flow.outputs}  # Outside XLA.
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
    return Schedule(flow, [members[part] for part in order], places, parts)


def with_own_constants(plan: Plan) -> Plan:
    """Makes arguments of the constants in which regions differ that are otherwise alike."""
    alike: dict[Hashable, list[Region]] = collections.defaultdict(list)
    for step in plan.steps:
        if isinstance(step, Region) and step.lane is Lane.XLA:
            constants = tuple((str(t.shape), t.dtype) for t in _constants(step))
            shapes = tuple(str(tensor.shape) for tensor in step.inputs)
            alike[tuple(node.type for node in step.nodes), shapes, constants].append(step)
    changed: dict[object, Region] = {}
    for regions in (regions for regions in alike.values() if len(regions) > 1):
        uses = zip(*map(_constants, regions), strict=True)
        differing = [use for use in uses if len(set(map(_content, use))) > 1]
        for region, own in zip(regions, zip(*differing, strict=True), strict=False):
            inputs = *region.inputs, *{id(tensor): tensor for tensor in own}.values()
            changed[region] = dataclasses.replace(region, inputs=inputs)
    steps = tuple(changed.get(step, step) for step in plan.steps)
    return dataclasses.replace(plan, steps=steps) if changed else plan


def _constants(region: Region) -> Sequence[tf.Tensor]:
    return [t for node in region.nodes for t in node.inputs if t.op.type == "Const"]


def _content(constant: tf.Tensor) -> bytes:
    return constant.op.get_attr("value").SerializeToString()
