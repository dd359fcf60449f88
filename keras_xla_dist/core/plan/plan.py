"""Cuts a graph into regions, exchanges and control flow, to be run one after another.

`make_schedule` sorts the nodes into groups, which `memory/` may still rewrite. `plan_of` then turns
the groups into a plan's steps, and works out the inputs and outputs of each region.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import tensorflow as tf

from keras_xla_dist.core.config import Target
from keras_xla_dist.core.graph import levels, marks, op_facts
from keras_xla_dist.core.graph.flow import Flow, Node
from keras_xla_dist.core.plan import arguments, overlap, placement, repeats
from keras_xla_dist.core.plan.placement import Lane, Place


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """A region is a set of operations that run as one function, compiled if the lane is XLA."""

    lane: Lane
    nodes: tuple[Node, ...]
    places: Mapping[Node, Place]
    inputs: tuple[tf.Tensor, ...]
    outputs: tuple[tf.Tensor, ...]
    around: Target
    # Whether the first replica's device and variables can serve all replicas, in one compilation.
    is_shared: bool = False
    is_part: bool = False  # Whether other layers' regions may have the same code.
    not_before: tuple[tf.Tensor, ...] = ()  # It is launched only once these have arrived.

    @property
    def writes(self) -> list[tf.Tensor]:
        """Returns the resources among the region's inputs that it changes."""
        return list({id(t): t for node in self.nodes for t in node.writes}.values())

    @property
    def updates(self) -> bool:
        """Returns whether the region is compiled and changes variables."""
        return self.lane is Lane.XLA and any(node.writes for node in self.nodes)


@dataclasses.dataclass(frozen=True, eq=False)
class Round:
    """A round is a set of exchanges that travel at the same time."""

    nodes: tuple[Node, ...]
    not_before: tuple[tf.Tensor, ...] = ()

    @property
    def exchanges(self) -> list[marks.Exchange]:
        return [node.exchange for node in self.nodes if node.exchange]


@dataclasses.dataclass(frozen=True, eq=False)
class Control:
    """Stands for a branch, loop or call that runs outside XLA, with a plan for each body."""

    node: Node
    place: Place
    bodies: tuple["Plan", ...]
    is_over_rows: bool = False  # It is the loop over micro-batches or pieces, which always runs.
    is_shared: bool = False  # Whether the first replica's device serves all, as in `Region`.


Step = Region | Round | Control


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A plan lists the regions, rounds and control flow of a graph, in the order of running."""

    inputs: tuple[tf.Tensor, ...]
    steps: tuple[Step, ...]
    outputs: tuple[tf.Tensor, ...]
    has_parts: bool = False  # Whether a compiled group has been cut at its repeated blocks.


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """A schedule has a flow's nodes in ordered groups, each of exchanges or of a single lane."""

    flow: Flow
    groups: list[list[Node]]
    places: Mapping[Node, Place]
    parts: Collection[int] = ()  # The groups that are cut from a larger one, and stay compiled.
    # The schedules of the loop bodies that are cut into parts.
    bodies: Mapping[Flow, "Schedule"] = dataclasses.field(default_factory=dict)


def make_schedule(flow: Flow, target: Target) -> Schedule:
    """Groups a flow's nodes by round of exchanges, and between the rounds by lane."""
    rounds = levels.group_by_exchange(flow.nodes)
    for index in reversed(range(1, len(rounds))) if target.overlaps else ():
        work, exchanges = rounds[index - 1 : index + 1]
        if not work[0].exchange:
            rounds[index - 1 : index + 1] = overlap.interleaved(work, exchanges)
    return Schedule(flow, *_group(flow.nodes, rounds, target, {}))


def plan_of(schedule: Schedule, target: Target) -> Plan:
    """Turns a schedule's groups into the steps of a plan."""
    flow = schedule.flow
    steps = _steps(schedule, flow.outputs, target)
    if target.overlaps and target.replicas.have_own_memory:
        steps = tuple(_paced(steps))
    if target.config.shards_weights:
        steps = tuple(_one_unit_ahead(steps))
    return Plan(flow.inputs, steps, flow.outputs, bool(schedule.parts or schedule.bodies))


def last_uses(plan: Plan) -> dict[int, Step]:
    """Returns the last step that makes or reads each tensor, by id, except the results."""
    found: dict[int, Step] = {}
    for step in plan.steps:
        if isinstance(step, Region):
            tensors = [*step.inputs, *step.outputs, *step.not_before]
        else:
            nodes = step.nodes if isinstance(step, Round) else [step.node]
            tensors = [tensor for node in nodes for tensor in (*node.inputs, *node.op.outputs)]
            tensors += step.not_before if isinstance(step, Round) else ()
        found.update(dict.fromkeys(map(id, tensors), step))
    for tensor in plan.outputs:
        found.pop(id(tensor), None)
    return found


def freed_after(plan: Plan) -> dict[Step, list[int]]:
    """Returns the ids of the tensors that no later step needs, for each step."""
    found: dict[Step, list[int]] = {step: [] for step in plan.steps}
    for key, step in last_uses(plan).items():
        found[step].append(key)
    return found


def unfinished_updates(plan: Plan) -> set[Step]:
    """Returns the compiled regions that write variables, and are followed at once by another."""
    pairs = itertools.pairwise(plan.steps)
    return {pair[0] for pair in pairs if all(isinstance(s, Region) and s.updates for s in pair)}


def split_region(region: Region, refused: Mapping[Node, str]) -> tuple[Step, ...]:
    """Returns steps that do what `region` does, with the refused nodes outside XLA."""
    groups, places = _group(region.nodes, [list(region.nodes)], region.around, refused)
    return _steps(Schedule(Flow(None, (), ()), groups, places), region.outputs, region.around)


def _paced(steps: Sequence[Step]) -> Iterator[Step]:
    """Holds back each stage of the backward pass until the last exchange but one has ended.

    A GPU's exchange starts after all that is queued on it, and the host would queue every stage
    during the first exchange.
    """
    staged: list[Round] = []
    for step in steps:
        if isinstance(step, Round) and any(mark.turn is not None for mark in step.exchanges):
            staged.append(step)
        elif isinstance(step, Region) and len(staged) > 1:
            arrived = tuple(tensor for node in staged[-2].nodes for tensor in node.op.outputs)
            step = dataclasses.replace(step, not_before=arrived)
        yield step


def _one_unit_ahead(steps: Sequence[Step]) -> Iterator[Step]:
    """Holds each gather of weights back until the work before it ends, lest all start at once."""
    latest: tuple[tf.Tensor, ...] = ()
    for step in steps:
        if isinstance(step, Control):
            yield step
            continue
        work = {node.op for node in step.nodes if node.stage % 2 == 0}
        yield step if work else dataclasses.replace(step, not_before=latest)
        if isinstance(step, Region):
            latest = tuple(tensor for tensor in step.outputs if tensor.op in work)[-1:] or latest


def _group(
    nodes: Sequence[Node],
    rounds: Sequence[list[Node]],
    around: Target,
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
                places[node] = Place(Lane.PLAIN, reason, node.type)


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


def _steps(schedule: Schedule, outputs: Sequence[tf.Tensor], around: Target) -> tuple[Step, ...]:
    groups, places, parts = schedule.groups, schedule.places, schedule.parts
    merged: repeats.Groups = []
    is_far = around.replicas.have_own_memory
    sizes = repeats.size_nodes([node for group in groups for node in group]) if is_far else set()

    def pays_to_compile(node: Node) -> bool:
        # Outside XLA, a GPU launches each operation alone, and sends int32 to the host.
        is_launched = is_far and node not in sizes and node.type not in op_facts.VIEWS
        return is_launched or bool(node.writes) or placement.is_arithmetic(node)

    for index, group in (pair for pair in enumerate(groups) if pair[1]):
        lane = None if group[0].exchange else places[group[0]].lane
        if lane is Lane.XLA and index not in parts and not any(map(pays_to_compile, group)):
            lane = Lane.PLAIN
        if lane is Lane.PLAIN and merged and merged[-1][0] is Lane.PLAIN:
            merged[-1][1][:] = dict.fromkeys([*merged[-1][1], *group])  # Both may have a node.
        else:
            merged.append((lane, list(group)))
    repeats.repeat_reads(merged)
    if is_far:
        repeats.repeat_sizes(merged, sizes)
    shared = [group for lane, group in merged if lane is Lane.XLA and _can_share(group, around)]
    for group in shared:
        if own_reads := [node for node in group if _uses_own_copy(node, around)]:
            group[:] = [node for node in group if node not in own_reads]
            merged.insert([g is group for _, g in merged].index(True), (Lane.PLAIN, own_reads))

    is_part = bool(parts) or around.config.shards_weights
    compiled = [group for lane, group in merged if lane is Lane.XLA and is_part]
    constants = arguments.differing_constants(compiled)
    wanted = {id(tensor) for tensor in outputs}
    steps: list[Step] = []
    for lane, group in reversed(merged):
        ops = {node.op for node in group}
        inputs = {id(t): t for node in group for t in node.inputs if t.op not in ops}
        if lane is None:
            steps.append(Round(tuple(group)))
        elif lane is Lane.CONTROL:
            for node in reversed(group):
                inside = around.inside_a_body
                own = (schedule.bodies.get(b) or make_schedule(b, inside) for b in node.bodies)
                bodies = tuple(plan_of(body, inside) for body in own)
                is_over_rows = any(body in schedule.bodies for body in node.bodies)
                is_shared = is_over_rows and _can_share([node], around)
                steps.append(Control(node, places[node], bodies, is_over_rows, is_shared))
        else:
            results = tuple(t for node in group for t in node.op.outputs if id(t) in wanted)
            wanted -= set(map(id, results))
            lifted = set(map(id, constants.get(id(group), ())))
            given = tuple(t for key, t in inputs.items() if t.op.type != "Const" or key in lifted)
            is_shared = any(group is one for one in shared)
            steps.append(
                Region(lane, tuple(group), places, given, results, around, is_shared, is_part)
            )
        wanted.update(inputs)
    return tuple(reversed(steps))


def _can_share(nodes: list[Node], around: Target) -> bool:
    """Returns whether one compilation of `nodes` can serve all replicas.

    Usually each device compiles for itself. Logical CPUs need not, for work that changes no
    variable.
    """
    if not (around.config.shares_memory and around.config.is_like_one_device):
        return False
    own = (node for node in nodes if _uses_own_copy(node, around))
    return not any(node.writes for node in nodes) and all(n.type == "ReadVariableOp" for n in own)


def _uses_own_copy(node: Node, around: Target) -> bool:
    handles = (around.resources[id(t)] for t in node.inputs if t.dtype == tf.resource)
    return any(id(handle) not in around.equal_variables for handle in handles)
