"""Divides a model's sharded weights into units, each of which is all-gathered together.

Units aim for one size in bytes, and follow the model's repeating layers where they can.
"""

from collections.abc import Sequence

from keras_xla_dist.core.graph.runs import Run, runs_in

# A few units are whole at a time, so each is a small share of the model.
_FEWEST_UNITS = 16
_SMALLEST_UNIT = 2**20  # In bytes. A smaller unit is not worth a round of exchanges.
# A repeating block is divided if it has more than this many times the wanted size.
_MOST_EXCESS = 4


def unit_size(total: int, most: int) -> int:
    """Returns the bytes that a unit aims for, given the `total` bytes of all weights."""
    return max(min(total // _FEWEST_UNITS, most), _SMALLEST_UNIT)


def units_of(sizes: Sequence[int], most: int) -> list[int]:
    """Returns each weight's unit, given the weights' bytes in the order of their first use.

    Where the sizes repeat, as a transformer's do, the units repeat too, and can share their code.
    """
    wanted = unit_size(sum(sizes), most)
    lengths: list[int] = []
    for start, period, count in [*runs_in(sizes), Run(len(sizes), 0, 0)]:
        lengths += [1] * (start - sum(lengths))
        own = sizes[start : start + period]
        if sum(own) > _MOST_EXCESS * wanted:
            lengths += _filled(own, wanted) * count
        else:
            each = max(wanted // max(sum(own), 1), 1)
            lengths += [period * min(each, count - done) for done in range(0, count, each)]
    units: list[int] = []
    unit = filled = 0
    for length in lengths:  # A small model, or the small end of a run, joins its neighbour.
        size = sum(sizes[len(units) : len(units) + length])
        if filled and filled + size > wanted:
            unit, filled = unit + 1, 0
        units, filled = units + [unit] * length, filled + size
    return units


def _filled(sizes: Sequence[int], wanted: int) -> list[int]:
    """Returns how many weights go into each unit."""
    lengths, filled = [0], 0
    for size in sizes:
        if filled and filled + size > wanted:
            lengths, filled = [*lengths, 0], 0
        lengths[-1], filled = lengths[-1] + 1, filled + size
    return lengths
