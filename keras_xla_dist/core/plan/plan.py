"""Cuts a graph into regions, exchanges and control flow, to be run one after another."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.plan import buckets, flow, levels, overlap, placement
from keras_xla_dist.core.plan.flow import Node
from keras_xla_dist.core.plan.placement import Lane, Place, Surroundings


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """Operations that run as one function: compiled if the lane is XLA."""

    lane: Lane
    nodes: tuple[Node, ...]
    places: Mapping[Node, Place]
    inputs: tuple[tf.Tensor, ...]
    outputs: tuple[tf.Tensor, ...]
    around: Surroundings


@dataclasses.dataclass(frozen=True, eq=False)
class Exchange:
    """Markers that can travel at the same time."""

    nodes: tuple[Node, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Control:
    """A branch, loop or call, with a plan for each of its bodies."""

    node: Node
    place: Place
    bodies: tuple["Plan", ...]


Step = Region | Exchange | Control


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    inputs: tuple[tf.Tensor, ...]
    steps: tuple[Step, ...]
    outputs: tuple[tf.Tensor, ...]


def make_plan(
    graph: Any,
    inputs: Sequence[tf.Tensor],
    outputs: Sequence[tf.Tensor],
    around: Surroundings,
    packing: buckets.Packing,
) -> Plan:
    aliases = buckets.pack(graph, outputs, packing)
    nodes = flow.live_nodes(graph, outputs, aliases)
    outputs = [flow.resolve(tensor, aliases) for tensor in outputs]
    rounds = levels.group_by_exchange(nodes)
    for index in reversed(range(1, len(rounds))) if packing.overlaps else ():
        work, exchanges = rounds[index - 1 : index + 1]
        if not work[0].exchange:
            rounds[index - 1 : index + 1] = overlap.interleaved(work, exchanges)
    groups, places = _group(nodes, rounds, around, {})
    steps = _steps(groups, places, outputs, around, dataclasses.replace(packing, overlaps=False))
    return Plan(tuple(inputs), steps, tuple(outputs))


def last_uses(plan: Plan) -> dict[int, Step]:
    """Returns the last step that makes or reads each tensor, by id, except the results."""
    found: dict[int, Step] = {}
    for step in plan.steps:
        if isinstance(step, Region):
            tensors = [*step.inputs, *step.outputs]
        else:
            nodes = step.nodes if isinstance(step, Exchange) else [step.node]
            tensors = [tensor for node in nodes for tensor in (*node.inputs, *node.op.outputs)]
        found.update(dict.fromkeys(map(id, tensors), step))
    for tensor in plan.outputs:
        found.pop(id(tensor), None)
    return found


def split_region(region: Region, refused: Mapping[Node, str]) -> tuple[Step, ...]:
    """Returns steps that do what `region` does, with the refused nodes outside XLA."""
    groups, places = _group(region.nodes, [list(region.nodes)], region.around, refused)
    return _steps(groups, places, region.outputs, region.around, buckets.Packing(0))


def _group(
    nodes: Sequence[Node],
    rounds: Sequence[list[Node]],
    around: Surroundings,
    refused: Mapping[Node, str],
) -> tuple[list[list[Node]], dict[Node, Place]]:
    places = placement.place_nodes(nodes, around, refused)
    while True:
        groups: list[list[Node]] = []
        for members in rounds:
            if members[0].exchange:
                groups.append(members)
            else:
                lanes = {node: places[node].lane for node in members}
                groups += levels.group_by_level(members, lanes, len(Lane))
        stranded = _stranded_lists(groups, places)
        if not stranded:
            return groups, places
        for node, other_end in stranded.items():
            if other_end.lane is Lane.PLAIN and other_end.is_cause and not refused:
                places[node] = other_end  # The user has one thing to change, so name only that.
            else:
                reason = next(iter(refused.values()), "its tensor list would leave XLA")
                places[node] = Place(Lane.PLAIN, reason, node.op.type)


def _stranded_lists(groups: list[list[Node]], places: Mapping[Node, Place]) -> dict[Node, Place]:
    """Returns the compiled nodes that pass a tensor list over a cut, with its other end's place."""
    home = {node.op: (index, node) for index, group in enumerate(groups) for node in group}
    ends: dict[Node, Place] = {}
    for index, node in home.values():
        for tensor in node.inputs:
            if tensor.dtype == tf.variant:
                source_index, source = home.get(tensor.op, (-1, node))
                if source_index != index:
                    for end, other in (node, source), (source, node):
                        if end not in ends or places[other].lane is Lane.PLAIN:
                            ends[end] = places[other]
    return {node: other for node, other in ends.items() if places[node].lane is Lane.XLA}


def _steps(
    groups: list[list[Node]],
    places: Mapping[Node, Place],
    outputs: Sequence[tf.Tensor],
    around: Surroundings,
    packing: buckets.Packing,
) -> tuple[Step, ...]:
    merged: list[tuple[Lane | None, list[Node]]] = []
    for group in groups:
        lane = None if group[0].exchange else places[group[0]].lane
        if lane is Lane.XLA and not any(map(placement.is_arithmetic, group)):
            lane = lane if any(node.writes for node in group) else Lane.PLAIN
        if lane is Lane.PLAIN and merged and merged[-1][0] is Lane.PLAIN:
            merged[-1][1].extend(group)
        else:
            merged.append((lane, list(group)))
    _repeat_reads(merged)

    wanted = {id(tensor) for tensor in outputs}
    steps: list[Step] = []
    for lane, group in reversed(merged):
        ops = {node.op for node in group}
        inputs = {id(t): t for node in group for t in node.inputs if t.op not in ops}
        if lane is None:
            steps.append(Exchange(tuple(group)))
        elif lane is Lane.CONTROL:
            steps += [_control(node, places[node], around, packing) for node in reversed(group)]
        else:
            results = tuple(t for node in group for t in node.op.outputs if id(t) in wanted)
            wanted -= set(map(id, results))
            arguments = tuple(t for t in inputs.values() if t.op.type != "Const")
            steps.append(Region(lane, tuple(group), places, arguments, results, around))
        wanted.update(inputs)
    return tuple(reversed(steps))


def _repeat_reads(groups: list[tuple[Lane | None, list[Node]]]) -> None:
    """Lets a region read a variable again, instead of being handed a copy of its value."""
    unchanged: dict[int, list[Node]] = {}  # Earlier reads that are still current, by handle.
    for lane, group in groups:
        if lane is Lane.XLA:
            current = {read for reads in unchanged.values() for read in reads}
            own_reads = [node for node in group if node.op.type == "ReadVariableOp"]
            group[:0] = dict.fromkeys(s for node in group for s in node.sources if s in current)
            for read in own_reads:
                unchanged.setdefault(id(read.inputs[0]), []).append(read)
        for node in group:
            for handle in node.writes:
                unchanged.pop(id(handle), None)


def _control(node: Node, place: Place, around: Surroundings, packing: buckets.Packing) -> Control:
    op = node.op
    arguments = node.inputs[1:] if op.type in op_facts.BRANCHES else node.inputs
    bodies = []
    for graph in flow.body_graphs(op):
        resources = {
            id(inner): around.resources[id(outer)]
            for inner, outer in zip(graph.inputs, arguments, strict=True)
            if id(outer) in around.resources
        }
        inside = dataclasses.replace(around, resources=resources, ragged_inputs=())
        bodies.append(make_plan(graph, graph.inputs, graph.outputs, inside, packing))
    return Control(node, place, tuple(bodies))
