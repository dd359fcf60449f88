"""Makes the programs for batches of many lengths from one recording, where the step allows that."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from keras_xla_dist.core import gathers
from keras_xla_dist.core.program import Program
from keras_xla_dist.core.setting import Setting
from keras_xla_dist.core.tracing import trace
from keras_xla_dist.core.tracing.session import Session
from keras_xla_dist.training.data.batches import Batch

Axes = frozenset[tuple[int, int]]  # As (leaf, axis).
Record = Callable[[Batch, Any, Setting], tuple[Session, Any]]


class AnyLength:
    """The programs for batches of one structure.

    The first is recorded for its own lengths. Those that change after it are left unknown in one
    more recording, which the partitioner then gives each batch's lengths.
    """

    def __init__(self, record: Record, plan: Callable[[trace.Trace], Program]) -> None:
        self._record = record
        self._plan = plan
        self._first: Program | None = None
        self._recordings: dict[Axes, tuple[Session, Any] | None] = {}

    def program(self, batch: Batch, setting: Setting, changing: Axes) -> Program:
        specs = batch.specs(batch.uneven_axes)
        if self._first and changing and (program := self._reusing(batch, setting, changing)):
            return program
        program = self._plan(trace.partition(*self._record(batch, specs, setting), specs))
        self._first = self._first or program
        return program

    def _reusing(self, batch: Batch, setting: Setting, changing: Axes) -> Program | None:
        first, recorded, program = self._first, self._recordings.get(changing), None
        assert first is not None
        if first.trace.fixed_rows or (recorded is None and changing in self._recordings):
            return None
        routes = {route.variable: route.route for route in first.trace.routes}
        setting = dataclasses.replace(setting, routes=routes)
        # If the fault is not the unknown length, the recording for this batch's shows it again.
        with contextlib.suppress(Exception):
            recorded = recorded or self._record(batch, batch.specs(changing), setting)
            traced = trace.partition(*recorded, batch.specs(batch.uneven_axes), setting)
            program = self._plan(dataclasses.replace(traced, routes=first.trace.routes))
        is_as_good = program is not None and _traits(program) == _traits(first)
        self._recordings[changing] = recorded if is_as_good else None
        return program if is_as_good else None


def _traits(program: Program) -> Hashable:
    """What an unknown length could spoil."""
    return (
        program.trace.fixed_rows,
        program.trace.pads_rows,
        program.trace.rewrites,
        frozenset((found.operation, found.layer) for found in program.fallbacks()),
        len(gathers.gathers_in(program.steps(), program.trace)),
        len(program.exchange_signature()),
    )
