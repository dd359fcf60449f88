"""Plans a model's training step for GPUs, and adds up what the GPU compiler makes of its regions.

Logical CPUs play the GPUs. Nothing runs, and no variable's memory is ever touched, so the model
may be far larger than this machine. Exchanges count with their buffers, and take no time.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

import keras_xla_dist as kxd
from benchmarks.gpu_compiler import programs
from keras_xla_dist.core import devices
from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.memory.choices import Choice
from keras_xla_dist.core.memory.measuring import argument_for
from keras_xla_dist.core.memory.planner import MemoryPlan, Planner, Room
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.plan import plan as planning
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.run import fitting, trials
from keras_xla_dist.integration.data import batches, declared
from keras_xla_dist.integration.engine import Sharding
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import resident_bytes
from keras_xla_dist.integration.steps.padding import Padding
from keras_xla_dist.integration.steps.rehearsals import rehearsed
from keras_xla_dist.model import engine_of

CARD_BYTES = 80 * 10**9


@dataclasses.dataclass(frozen=True)
class Figures:
    """What one GPU needs for a step, by the compiler."""

    memory: int
    programs: list[programs.Program]

    def total(self, figure: str) -> float:
        """Adds up the "seconds" or the "bytes" of all launches."""
        kernels = (kernel for program in self.programs for kernel in program.kernels)
        return sum(kernel.times * getattr(kernel, figure) for kernel in kernels)

    @property
    def launches(self) -> int:
        return sum(kernel.times for program in self.programs for kernel in program.kernels)


class _H100s(devices.Hardware):
    def kind(self, device: str) -> str:
        return "GPU" if tf.DeviceSpec.from_string(device).device_index else "CPU"

    def cards(self, gpus: list[str]) -> list[str]:
        return list(gpus)

    def memory(self, gpu: str) -> int:
        return CARD_BYTES

    def memory_in_use(self, gpu: str) -> int:
        return 0


_programs: dict[Any, programs.Program] = {}  # By a trial's identity.


def _compiled(trial: trials.Trial) -> programs.Program:
    if (key := trial.identity()) not in _programs:
        _programs[key] = programs.compiled(trial.lowered("hlo_serialized"))
    return _programs[key]


@contextlib.contextmanager
def played_gpus() -> Iterator[None]:
    """Has the package plan for H100s, and ask their compiler where it would ask a real card's."""

    def untouched(original: Any, variable: keras.Variable, initializer: Any) -> None:
        original(variable, lambda shape, dtype: tf.raw_ops.Empty(shape=shape, dtype=dtype))

    def scratch_bytes(trial: trials.Trial) -> int:
        return _compiled(trial).scratch

    with (
        mock.patch.object(devices, "hardware", _H100s()),
        mock.patch.object(trials.Trial, "scratch_bytes", scratch_bytes),
        mock.patch.object(fitting, "_measured", {}),
        mock.patch.object(fitting.Program, "rehearse"),
        keras_private.initialize.hooked(untouched),
    ):
        yield


class Step:
    """A model's training step, as the planner sees it."""

    def __init__(self, fitted: fitting.Fitted, padding: Padding | None = None) -> None:
        self.padding = padding
        self.planner: Planner = fitted.planner
        self.resident, self.decision = fitted.room.resident, fitted.decision
        self._device = fitted.program.replicas.devices[0]
        self.figures = functools.cache(self._figures)

    def describe(self, choice: Choice) -> MemoryPlan:
        return self.planner.describe(choice)

    def estimated(self, choice: Choice) -> int:
        return self.resident + self.planner.estimated(choice).peak

    def decided_by(self, choice: Choice) -> int:
        """Returns the total that the planner compares with a limit which is close."""
        return self.resident + self.planner.measured(choice).peak

    def chosen(self, limit: int) -> Choice:
        """Returns the planner's choice for a card of that size, without further sharding."""
        return self.planner.decide(Room(self.resident, limit)).choice

    def in_pieces(self) -> Figures:
        """Returns the figures of a step that skips padding, for its slowest replica's pieces."""
        plan, items, _ = self.planner.written(self.decision.choice)
        (loop,) = (step for step in plan.steps if isinstance(step, planning.Control))
        shapes = (items[id(t)].entries for t in loop.bodies[1].inputs if id(t) in items)
        shape = next(one for one in shapes if one is not None and one.shape == (2,))
        unknowns = [unknown for size in shape for unknown in sizes.unknowns(size)]
        planned_for, found = [unknown.typical for unknown in unknowns], []
        others = tuple(step for step in plan.steps if step is not loop)
        self._peak(dataclasses.replace(plan, steps=others), {}, items, found, 1, 1)
        for piece, count in [*collections.Counter(self.padding.pieces).items(), (planned_for, 0)]:
            for unknown, number in zip(unknowns, piece, strict=True):
                unknown.typical = number  # The compiler is given arguments of the typical sizes.
            self._peak(loop.bodies[1], {}, items, found, count, 1)
        return Figures(self.figures(self.decision.choice).memory, found)

    def _figures(self, choice: Choice) -> Figures:
        plan, items, _ = self.planner.written(choice)
        batch, found = sum(argument_for(tensor, items).bytes for tensor in plan.inputs), []
        peak = self._peak(plan, {}, items, found, 1, self.describe(choice).micro_batches)
        return Figures(self.resident + batch + peak, found)

    def _peak(
        self, plan: planning.Plan, held: dict, items: Any, found: list, times: int, trips: int
    ) -> int:
        """Walks through a plan, and holds each tensor until its last reader has ended."""
        last_uses, peak = planning.last_uses(plan), 0
        for step in plan.steps:
            before, made, extra = sum(held.values()), self._results(step), 0
            own = {id(tensor): argument_for(tensor, items).bytes for tensor in made}
            if isinstance(step, planning.Round):
                # Collectives run one at a time, and each frees its input when it ends.
                freed = sum(held.get(id(t), 0) for node in step.nodes for t in node.inputs)
                extra = max(sum(own.values()) - freed, 0) + max(own.values())
            elif isinstance(step, planning.Control):
                is_loop = step.node.type in op_facts.LOOPS
                for body in step.bodies:
                    pairs = zip(body.inputs, step.node.arguments, strict=True)
                    given = {id(a): held.get(id(b), 0) * is_loop for a, b in pairs}
                    carried, count = sum(given.values()), trips if is_loop else 1
                    extra = max(extra, self._peak(body, given, items, found, count, 1) - carried)
            elif step.lane is Lane.XLA:
                known = [argument_for(tensor, items) for tensor in step.inputs]
                trial = trials.on_items(step, self._device, known)
                program = _compiled(trial)
                found += [program] * times
                extra = program.scratch + program.results
            elif all(node.type in op_facts.VIEWS for node in step.nodes):
                extra = 1
            held |= own
            peak = max(peak, before + (extra or sum(own.values())))
            held = {key: size for key, size in held.items() if last_uses.get(key) is not step}
        return peak

    @staticmethod
    def _results(step: planning.Step) -> list[tf.Tensor]:
        if isinstance(step, planning.Region):
            # Outside XLA, a read shares its variable's memory.
            is_own = step.lane is Lane.XLA
            return [t for t in step.outputs if is_own or t.op.type != "ReadVariableOp"]
        nodes = step.nodes if isinstance(step, planning.Round) else [step.node]
        return [tensor for node in nodes for tensor in node.op.outputs]


@contextlib.contextmanager
def planned(
    build: Callable[[], keras.Model],
    data: Any,
    strategy: tf.distribute.Strategy,
    sharding: Sharding = Sharding.NONE,
    limit: int = 10**13,
    job_steps: int | None = None,
) -> Iterator[Step]:
    """Gives the step of a compiled model for one global batch. By default it needs no saving.

    Given `job_steps`, it skips padding as such a job would.
    """
    with played_gpus():
        with strategy.scope():
            model = kxd.accelerate(build())
        engine = engine_of(model)
        engine.build_optimizer()
        adapter = keras_private.data_adapter(*data, batch_size=len(data[1]))
        batch = batches.make_batch(next(iter(adapter.get_tf_dataset())), engine.replicas)
        batch = declared.by_adapter(adapter)(batch)
        with rehearsed(engine, "train", batch, sharding, None, limit, False, job_steps) as found:
            yield Step(*found[1:])


def of_stock_keras(build: Callable[[], keras.Model], data: Any) -> Figures:
    """Compiles the step that Keras itself compiles on one device, with `jit_compile=True`."""
    with played_gpus():
        model = build()
        model.optimizer.build(model.trainable_variables)
    tensors = tf.nest.map_structure(tf.constant, data)
    step = tf.function(model.train_step, jit_compile=True)
    program = programs.compiled(step.experimental_get_compiler_ir(tensors)("hlo_serialized"))
    batch = sum(array.nbytes for array in tf.nest.flatten(data))
    resident = resident_bytes(model)
    return Figures(resident + batch + program.scratch + program.results, [program])
