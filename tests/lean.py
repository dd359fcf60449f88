"""Gives small models the plans that large ones get."""

import contextlib
from unittest import mock

from keras_xla_dist.core.memory import blocks as repeated
from keras_xla_dist.core.memory import footprint, micro_batches, planner, recomputing
from keras_xla_dist.core.memory.choices import Choice
from keras_xla_dist.core.padding import ladder
from keras_xla_dist.core.passes import units
from keras_xla_dist.core.variables import blocks

# Two rows at a time leave an overlap on three.
MICRO_BATCHES, RECOMPUTED, TILED = Choice(2, 4, 1), Choice(None, 4, 1), Choice(None, 4, 0)


@contextlib.contextmanager
def finely_sharded():
    """Has any matrix sharded, and gathered in a unit of its own."""
    with (
        mock.patch.object(blocks, "FEWEST_ELEMENTS", 2),
        mock.patch.object(units, "_SMALLEST_UNIT", 1),
    ):
        yield


@contextlib.contextmanager
def in_parts():
    """Has a step cut at whatever repeats, and no cut keep what can be computed again."""
    with (
        mock.patch.multiple(
            repeated, _CPU_LAUNCH=1e-9, _GPU_LAUNCH=1e-9, _FEWEST_KERNELS=3, _FEWEST_TIMES=2
        ),
        mock.patch.object(footprint, "_FEWEST_REDONE", 1),
    ):
        yield


@contextlib.contextmanager
def planned(choice):
    """Has every step take `choice`, as far as it can. Yields what each plan then does."""
    plans = []

    def decide(self, room, **how):
        can_divide = choice.rows and self._choices._in_micro_batches(choice.rows)
        own = choice if can_divide else choice._replace(rows=None)
        plans.append(self.describe(own))
        return planner.Decision(own)

    with (
        mock.patch.object(planner.Planner, "decide", decide),
        mock.patch.object(recomputing, "_FEWEST_ELEMENTS", 1),
        mock.patch.object(micro_batches, "_FEWEST_TO_REPEAT", 1),
    ):
        yield plans


@contextlib.contextmanager
def in_pieces(ladders=((1, 1 / 2, 1 / 4),)):
    """Has a step that skips padding take two rows at a time. Yields the pieces' lengths."""
    lengths, table = set(), ladder.table

    def noting(pieces, held):
        lengths.update(rung.lengths for rung, _ in pieces)
        return table(pieces, held)

    with (
        mock.patch.multiple(ladder, _LADDERS=ladders, _FACTORS=1, table=noting),
        mock.patch.object(ladder.Costs, "rows_for", lambda self, lengths, held: min(held, 2)),
    ):
        yield lengths
