"""Carries out a plan's steps for the local replicas, eagerly or by building a graph.

Each replica's values live in a `Frame`. The interpreter calls each region's function, hands each
round to the transport, and runs the bodies of branches and loops in the same way.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.comm.channel import Expendable, Load, packed
from keras_xla_dist.core.comm.collectives import HOST
from keras_xla_dist.core.comm.transport import Transport
from keras_xla_dist.core.diagnostics.progress import phase
from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.graph.flow import Node
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Control, Plan, Region, Round, Step, freed_after
from keras_xla_dist.core.run import running_out
from keras_xla_dist.core.run.regions import Regions


@dataclasses.dataclass
class Frame:
    """A frame holds one replica's values, by the id of the traced tensor that each stands for."""

    device: str
    values: dict[int, tf.Tensor]
    previous: list[Any] = dataclasses.field(default_factory=list)  # Graph operations to wait for.
    # The operations with checks that must pass before it sends anything.
    checks: Sequence[Any] = ()
    branches: Sequence[tf.Tensor] = ()  # The bits of the branches that it has taken.

    def value(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.op.type == "Const":
            return tf.constant(tf.get_static_value(tensor), tensor.dtype)
        return self.values[id(tensor)]

    def read(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return list(map(self.value, tensors))

    def write(self, tensors: Sequence[tf.Tensor], values: Iterable[tf.Tensor]) -> None:
        self.values.update(zip(map(id, tensors), values, strict=True))


class Interpreter:
    """Runs a plan's steps, eagerly for a new shape, so that XLA can fail without harm.

    A region that fails to compile has done nothing, so it can be split and the step can go on.
    """

    def __init__(self, regions: Regions, transport: Transport, steps: Sequence[Step]) -> None:
        self._regions = regions
        self._transport = transport
        self._writes_shared = _has_lane(steps, Lane.ONCE)
        self.last_uses: Mapping[int, Step] = {}  # By the id of a tensor.
        # All parts of an update but the last. Until the last has run, only some weights are
        # updated.
        self.unfinished: Container[Step] = ()
        self.parts_tried = 0
        self.written: set[int] = set()  # The ids of the eager handles that any replica has changed.
        # Whether it did something that must not be repeated, like a Python call.
        self.has_acted = False
        self.freed: list[tf.Tensor] = []  # The eager handles that a region had when it ran out.
        self._updates: running_out.RunningUpdates | None = None
        # Each body with compiled code has a bit, and a run ends with those that it has entered.
        bodies = [body for step in steps if isinstance(step, Control) for body in step.bodies]
        compiled = (body for body in bodies if _has_lane(body.steps, Lane.XLA))
        self.branch_bits = {body: 1 << index % 31 for index, body in enumerate(compiled)}

    def start(self, updates: running_out.RunningUpdates | None) -> None:
        """Resets the state before a run. Given `updates`, the graph flags its updates there."""
        self.parts_tried, self.written, self.has_acted = 0, set(), False
        self.freed, self._updates = [], updates

    def run(self, steps: Sequence[Step], frames: list[Frame]) -> None:
        for step in self._regions.current(steps):
            if isinstance(step, Region):
                self._run_region(step, frames)
            elif isinstance(step, Round):
                self._exchange(step, frames)
            elif step.is_shared:
                for frame in frames:
                    guest = dataclasses.replace(frame, device=frames[0].device)
                    self._run_control(step, [guest])
                    vars(frame).update(vars(guest), device=frame.device)
            else:
                for group in [frames] if step.place.lockstep else [[frame] for frame in frames]:
                    self._run_control(step, group)
            for frame in frames if self._updates and step not in self.unfinished else ():
                assert self._updates is not None
                self._updates.end(frame.device, frame.previous)
            if self._writes_shared:  # No replica may read ahead of another's write, or behind it.
                everything = [op for frame in frames for op in frame.previous]
                for frame in frames:
                    frame.previous = list(dict.fromkeys(everything))

    def _run_region(self, region: Region, frames: list[Frame]) -> None:
        function = self._regions.function(region)
        first, before = frames[0], frames[0].previous
        if region.lane is not Lane.XLA:
            self._note_writes(region)  # Even if it fails.
        has_checks = region.lane is not Lane.XLA and any(
            inner.is_check for node in region.nodes for inner in node.within()
        )
        if region.lane is not Lane.XLA:
            self.has_acted |= any(_acts(inner) for n in region.nodes for inner in n.within())

        def call(frame: Frame) -> None:
            host = first if region.is_shared else frame
            waits_for = before if host is first else frame.previous
            with (
                tf.device(host.device),
                tf.control_dependencies(waits_for if function.is_stateful else []),
                tf.control_dependencies(frame.read(region.not_before)),
            ):
                arguments = _arguments(region, frame, first)
                if self._updates and region.updates:
                    written = frame.read(region.writes)
                    results, op = self._updates.call(function, arguments, frame.device, written)
                else:
                    results, op = function(arguments)
            frame.write(region.outputs, results)
            if function.is_stateful and op is not None:
                host.previous = [op] if host is frame else [*host.previous, op]
                frame.checks = [op] if has_checks else frame.checks

        if region.lane is Lane.ONCE:
            call(first)
            for frame in frames[1:]:
                frame.write(region.outputs, first.read(region.outputs))
        elif region.lane is Lane.XLA and tf.executing_eagerly():
            self.parts_tried += 1
            with phase(f"compiling part {self.parts_tried}"):
                self._try_region(region, frames, call)
        else:
            for frame in frames:
                call(frame)

    def _try_region(
        self, region: Region, frames: list[Frame], call: Callable[[Frame], None]
    ) -> None:
        # Each device compiles for itself. For CPUs, doing so at once raises peak memory.
        at_once = 1 if region.around.replicas.device_type == "CPU" else len(frames)
        with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
            errors = [attempt.exception() for attempt in [pool.submit(call, f) for f in frames]]
        failed = [frame for frame, error in zip(frames, errors, strict=True) if error]
        if len(failed) < len(frames):
            self._note_writes(region)
        lacks = [error and running_out.as_exhaustion(error) for error in errors]
        for frame, lack in zip(frames, lacks, strict=True):
            if lack and not running_out.came_while_compiling(lack):
                self._note_writes(region)
                self.freed += frame.read(region.writes)
        if lack := next(filter(None, lacks), None):
            raise lack
        if error := next(filter(None, errors), None):
            device = (frames if region.is_shared else failed)[0].device
            arguments = _arguments(region, failed[0], frames[0])
            with self._regions.splitting(region, error, device, arguments) as steps:
                self.run(steps, failed)

    def _note_writes(self, region: Region) -> None:
        self.written.update(id(region.around.resources.get(id(h))) for h in region.writes)

    def _exchange(self, step: Round, frames: list[Frame]) -> None:
        pairs = list(zip(step.nodes, step.exchanges, strict=True))
        self.has_acted |= self._transport.replica_count > len(frames)

        def ends(kind: str) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
            nodes = [node for node, mark in pairs if mark.kind == kind]
            return [t for n in nodes for t in n.inputs], [t for n in nodes for t in n.op.outputs]

        def sent(frame: Frame, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            awaited = frame.read(step.not_before)
            if tf.executing_eagerly() or not (awaited or frame.checks):
                return frame.read(tensors)
            with tf.device(frame.device), tf.control_dependencies([*awaited, *frame.checks]):
                return list(map(tf.identity, frame.read(tensors)))

        for node in (node for node, mark in pairs if mark.kind == "blocks"):
            own = node.inputs[: len(node.inputs) // self._transport.replica_count]
            everyones = self._transport.blocks([sent(frame, own) for frame in frames])
            for frame, blocks in zip(frames, everyones, strict=True):
                frame.write(node.op.outputs, blocks)
        kinds = "sum", "gather", "scatter", "stack"  # As in a `Load`.
        inputs, outputs = zip(*map(ends, kinds), strict=True)
        if any(inputs):
            loads = [Load(*(sent(frame, tensors) for tensors in inputs)) for frame in frames]
            if tf.executing_eagerly():  # A graph frees each term by itself.
                loads = [load._replace(sums=Expendable(load.sums)) for load in loads]
                for term, frame in itertools.product(filter(op_facts.is_static, inputs[0]), frames):
                    if self.last_uses.get(id(term)) is step:
                        frame.values.pop(id(term), None)
            remark = packed([tensor for mark in step.exchanges for tensor in mark.parts])
            in_ring_order = any(mark.in_ring_order for mark in step.exchanges)
            received = self._transport.exchange(loads, remark, in_ring_order)
            for frame, load in zip(frames, received, strict=True):
                frame.write(tf.nest.flatten(outputs), tf.nest.flatten(load))

    def _run_control(self, control: Control, frames: list[Frame]) -> None:
        node = control.node
        arguments = [frame.read(node.inputs) for frame in frames]
        with tf.control_dependencies([op for frame in frames for op in frame.previous]):
            if node.op.type in op_facts.LOOPS:
                for frame, tensor in itertools.product(frames, node.inputs):
                    if self.last_uses.get(id(tensor)) is control:
                        frame.values.pop(id(tensor), None)
                with tf.device(frames[0].device) if len(frames) == 1 else contextlib.nullcontext():
                    results, done, taken = self._loop(control, frames, arguments)
            elif node.op.type in op_facts.BRANCHES:
                operands = [values[1:] for values in arguments]
                branches = [
                    functools.partial(self._call, body, frames, operands) for body in control.bodies
                ]
                choice = arguments[0][0]
                if node.op.type.endswith("If"):
                    choice = tf.cast(tf.reshape(choice, []), tf.bool)
                    results, done, taken = tf.cond(choice, *branches)
                else:
                    results, done, taken = tf.switch_case(choice, branches)
            else:
                results, done, taken = self._call(control.bodies[0], frames, arguments)
        for frame, values in zip(frames, results, strict=True):
            frame.write(node.op.outputs, values)
            frame.previous = [] if tf.executing_eagerly() else [done.op]
            if any(inner.is_check for inner in node.within()):
                frame.checks = frame.previous
            frame.branches = [*frame.branches, taken]

    def _loop(self, control: Control, frames: list[Frame], arguments: list[list[tf.Tensor]]) -> Any:
        condition, body = control.bodies
        if tf.executing_eagerly():  # Each trip frees the last one's values as it replaces them.
            bits = tf.constant(0)
            while self._call(condition, frames, arguments)[0][0][0]:
                given = [_popped(own) for own in arguments]
                arguments[:], _, taken = self._call(body, frames, given)
                bits = together([bits, taken])
            return arguments, None, bits
        carried = [i for i, t in enumerate(control.node.inputs) if t.dtype != tf.resource]

        def state(values: list[list[tf.Tensor]]) -> list[list[tf.Tensor]]:
            return [[own[index] for index in carried] for own in values]

        def with_resources(states: list[list[tf.Tensor]]) -> list[list[tf.Tensor]]:
            complete = [list(own) for own in arguments]
            for own, values in zip(complete, states, strict=True):
                for index, value in zip(carried, values, strict=True):
                    own[index] = value
            return complete

        def goes_on(states: Any, *_: tf.Tensor) -> tf.Tensor:
            return tf.reshape(self._call(condition, frames, with_resources(states))[0][0][0], [])

        def iterate(states: Any, done: tf.Tensor, earlier: tf.Tensor) -> Any:
            with tf.control_dependencies([done]):
                results, done, taken = self._call(body, frames, with_resources(states))
            return state(results), done, together([earlier, taken])

        start = state(arguments), tf.constant(True), tf.constant(0)
        any_shape = tf.nest.map_structure(lambda _: tf.TensorShape(None), start)
        states, *rest = tf.while_loop(goes_on, iterate, start, any_shape, parallel_iterations=1)
        return with_resources(states), *rest

    def _call(self, plan: Plan, callers: list[Frame], arguments: Sequence[Iterable[Any]]) -> Any:
        """Runs a body, and returns its results, a tensor that marks its end, and branch bits."""
        frames = [Frame(caller.device, {}) for caller in callers]
        for frame, values in zip(frames, arguments, strict=True):
            frame.write(plan.inputs, values)
        for step, unneeded in freed_after(plan).items():
            self.run([step], frames)
            for frame, key in itertools.product(frames, unneeded):
                frame.values.pop(key, None)
        with tf.control_dependencies([op for frame in frames for op in frame.previous]):
            done = tf.identity(True)
        taken = together([tf.constant(self.branch_bits.get(plan, 0)), *frames[0].branches])
        return [frame.read(plan.outputs) for frame in frames], done, taken


def _popped(values: list[tf.Tensor]) -> Iterator[tf.Tensor]:
    while values:
        yield values.pop(0)


def _arguments(region: Region, own: Frame, first: Frame) -> list[tf.Tensor]:
    lends = region.is_shared
    return [(first if lends and t.dtype == tf.resource else own).value(t) for t in region.inputs]


def together(bits: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns the bitwise or of the bits that say which branches were taken."""
    with tf.device(HOST):
        return functools.reduce(tf.bitwise.bitwise_or, bits)


def _acts(node: Node) -> bool:
    is_on_variables = node.writes or node.type in op_facts.VARIABLE_READS
    is_harmless = is_on_variables or node.is_check or node.bodies
    return node.type in op_facts.PYTHON_CALLS or (
        op_facts.is_stateful(node.type) and not is_harmless
    )


def _has_lane(steps: Sequence[Step], lane: Lane) -> bool:
    return any(isinstance(step, Region) and step.lane is lane for step in steps)
