"""Finds, for each size of batch, the program that fits a device's memory.

It asks `memory.planner` for a plan, lets that measure regions by compiling them, and caches the
result. If a device runs out of memory anyway, it finds a leaner plan.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_xla_dist.core import devices
from keras_xla_dist.core.config import Layout, Lengths
from keras_xla_dist.core.diagnostics.progress import graph_phase
from keras_xla_dist.core.memory import reading
from keras_xla_dist.core.memory.planner import Decision, Planner, Room
from keras_xla_dist.core.memory.samples import Sample
from keras_xla_dist.core.memory.tasks import Item
from keras_xla_dist.core.padding.skipping import Skipping
from keras_xla_dist.core.plan.plan import Region
from keras_xla_dist.core.run import trials
from keras_xla_dist.core.run.program import Program
from keras_xla_dist.errors import MemoryLimitError
from keras_xla_dist.words import size_in_words

_AFTER_RUNNING_OUT = 0.6  # The share of what did not fit that the next plan may take.
_MOST_MEASURED = 256
_NEAR = 4  # A step is near its limit if this many times its peak would not fit.


# XLA's scratch space, by a trial's identity. A step that is traced again need not compile again.
_measured: dict[Hashable, int | None] = {}


class NeedsSaving(Exception):
    """Signals, before anything has run, that the best plan needs the first `count` savings."""

    def __init__(self, count: int) -> None:
        self.count = count


class Fitted(NamedTuple):
    """Holds the program that was chosen for a batch, and what the choice was based on."""

    program: Program
    plain: Program  # The program of the same trace that saves no memory.
    sample: Sample
    room: Room
    planner: Planner
    decision: Decision
    is_in_use: bool = False  # Whether a step has run by it.

    @property
    def spare(self) -> int:
        """Returns the host's bytes that are worth using to back up variables in a first run.

        A backup is made only for a single replica, which updates its variables in the region that
        may run out. A CPU with a limit makes none, since that limit is the host's.
        """
        replicas, limit = self.program.replicas, self.room.limit
        if replicas.count > 1 or (limit and not replicas.have_own_memory):
            return 0
        peak = self.planner.estimated(self.decision.choice).peak
        return peak if limit is None or _NEAR * peak > limit - self.room.resident else 0

    def refusal(self) -> MemoryLimitError | None:
        """Returns the error to raise, if no plan fits."""
        room, usage = self.room, self.decision.usage
        # An estimate alone does not refuse what a device may well hold.
        if not usage or self.decision.fits or not (room.is_asked_for or usage.temporaries):
            return None
        assert room.limit is not None
        least = room.resident + usage.peak
        whose = f"`memory_limit={room.limit}`" if room.is_asked_for else "a device's memory"
        cure = f"`Options(memory_limit={least})`" if room.is_asked_for else "devices with that much"
        message = (
            f"The step does not fit {whose} ({size_in_words(room.limit)}). Its leanest plan needs "
            f"{size_in_words(least)} on each device: {size_in_words(room.resident)} for variables, "
            f"and {size_in_words(usage.peak)} for gradients, temporaries and the batch. "
            f"Use {cure}, or make the job smaller."
        )
        return MemoryLimitError("\n  - ".join([message, *self.obstacles()]), least)

    def obstacles(self) -> list[str]:
        """Says which savings cannot be used, and why."""
        return [*self.planner.obstacles(self.decision.choice), *self.room.obstacles]


class Fitting:
    """Keeps the programs of a trace or, given `skipping`, those that skip a shape's padding."""

    def __init__(self, plain: Program, skipping: Skipping | None = None) -> None:
        self._plain, self._skipping = plain, skipping
        self._fitted: list[Fitted] = []
        self._planner = functools.lru_cache(1)(self._new_planner)
        self._ceiling: int | None = None  # Learned by running out.

    def sample(self, layouts: Sequence[Layout], inputs: Sequence[Sequence[tf.Tensor]]) -> Sample:
        placeholders = self._plain.trace.inputs[len(Layout._fields) :]
        return Sample.of(placeholders, layouts, inputs, self._plain.replicas.count)

    def knows_all_sizes(self, sample: Sample) -> bool:
        """Returns whether each size follows from the batch's, as tiles and micro-batches need."""
        return self._planner(self._plain, sample).knows_all_sizes

    def fitted(self, sample: Sample, room: Callable[[], Room] | None) -> Fitted:
        """Returns the program that fits for `sample`, and raises if there is none."""
        for known in self._fitted:
            # A smaller batch may have a faster plan. Without XLA, there are too many sizes to plan
            # for each.
            is_as_written = known.plain is self._plain and not known.planner.saves(
                known.decision.choice
            )
            may_serve = is_as_written or not self._plain.jit_compile
            if known.sample == sample or (may_serve and known.sample.covers(sample)):
                return known
        found = self._decided(sample, room() if room else self._own_room())
        if found.decision.saving:
            raise NeedsSaving(found.decision.saving)
        if refusal := found.refusal():
            raise refusal
        self._fitted.append(found)
        return found

    def preview(self, sample: Sample, room: Room, asks_xla: bool) -> Fitted:
        """Returns a plan as `fitted` does, even if none fits, and changes no later step."""
        for known in self._fitted:  # A plan in use reflects what XLA has refused, and what ran out.
            if (known.sample, known.room.limit) == (sample, room.limit):
                return known._replace(room=room, is_in_use=True)
        return self._decided(sample, room, asks_xla=asks_xla)

    def leaner(self, failed: Fitted) -> Fitted | None:
        """Returns a plan that needs much less memory than `failed`, or else the leanest one.

        Returns None if no plan needs less.
        """
        planner, room = failed.planner, failed.room
        before = planner.estimated(failed.decision.choice).peak
        decision = self._under(int(_AFTER_RUNNING_OUT * before), planner, failed.decision)
        if (after := planner.estimated(decision.choice).peak) >= before:
            return None
        self._ceiling = room.resident + after
        program = failed.plain.with_plan(planner.plan(decision.choice))
        found = failed._replace(program=program, decision=decision)
        self._fitted = [found, *(known for known in self._fitted if known is not failed)]
        return found

    def _decided(self, sample: Sample, room: Room, asks_xla: bool = True) -> Fitted:
        plain = self._plain
        with graph_phase("fitting it into memory"):
            planner = self._planner(plain, sample)
            if not self._skipping and self._needs_masks(planner, room) and plain.masked:
                planner = self._planner(plain := plain.masked, sample)
            decision = planner.decide(room, asks_xla=asks_xla)
            if self._ceiling and decision.fits and not decision.saving:
                decision = self._under(self._ceiling - room.resident, planner, decision)
            program = plain if decision.saving else plain.with_plan(planner.plan(decision.choice))
        return Fitted(program, plain, sample, room, planner, decision)

    def _new_planner(self, plain: Program, sample: Sample) -> Planner:
        if skipping := self._skipping:
            return Planner(skipping.draft, plain.trace, plain.plan, self._measure, skipping)
        draft = reading.read(plain.schedule, plain.target, sample, plain.trace)
        return Planner(draft, plain.trace, plain.plan, self._measure)

    def _needs_masks(self, planner: Planner, room: Room) -> bool:
        """Returns whether products on selected positions should run on all, under a mask.

        That costs arithmetic, but allows tiles and XLA. It also changes the step's exchanges, so
        all workers must decide alike, and only estimates count.
        """
        plain, trace = self._plain, self._plain.trace
        if not any(selection.repeats_products for selection in trace.recording.selections):
            return False
        if plain.jit_compile is True or room.limit is None:
            return plain.jit_compile is True
        are_alike = trace.config.lengths is Lengths.EQUAL and not trace.ragged_inputs
        if plain.replicas.worker_count > 1 and not (are_alike and trace.config.is_like_one_device):
            return True
        half = Room(0, (room.limit - room.resident) // 2)
        return not planner.decide(half, asks_xla=False).fits

    @staticmethod
    def _under(spare: int, planner: Planner, decision: Decision) -> Decision:
        if planner.estimated(decision.choice).peak <= spare:
            return decision
        return Decision(planner.decide(Room(0, spare), asks_xla=False).choice)

    def _measure(self, region: Region, items: Sequence[Item]) -> int | None:
        trial = trials.on_items(region, self._plain.replicas.devices[0], items)
        if (key := trial.identity()) not in _measured:
            if len(_measured) >= _MOST_MEASURED:
                _measured.clear()
            _measured[key] = trial.scratch_bytes()
        return _measured[key]

    def _own_room(self) -> Room:
        plain = self._plain
        asked = plain.trace.config.options.memory_limit
        limit = asked or devices.memory_of(plain.replicas.devices, plain.variable_bytes)
        return Room(plain.variable_bytes, limit, asked is not None)
