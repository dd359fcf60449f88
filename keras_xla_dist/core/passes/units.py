"""Divides a model's sharded weights into the units that are whole together."""

from collections.abc import Iterator, Sequence

# A few units are whole at a time, so each is a small share of the model.
_FEWEST_UNITS = 16
_SMALLEST_UNIT = 2**20  # Bytes. Less is not worth a round.
_LONGEST_PERIOD = 256  # Weights.
_MOST_EXCESS = 4  # How many times the wanted size one period may be, before it is divided.


def unit_size(total: int, most: int) -> int:
    """Returns the bytes that a unit aims for, given those of all weights."""
    return max(min(total // _FEWEST_UNITS, most), _SMALLEST_UNIT)


def units_of(sizes: Sequence[int], most: int) -> list[int]:
    """Takes the weights' bytes in the order of their first use, and returns each one's unit.

    Where the sizes repeat, as a transformer's do, the units repeat too, and can share their code.
    """
    wanted, lengths = unit_size(sum(sizes), most), []
    for start, period, count in _runs(sizes):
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


def _runs(sizes: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Yields the start of each run, the length of its period, and how often that repeats."""
    start = 0
    while start < len(sizes):
        best = 1, 1
        for period in range(1, min((len(sizes) - start) // 2, _LONGEST_PERIOD) + 1):
            end = start + period
            while end < len(sizes) and sizes[end] == sizes[end - period]:
                end += 1
            count = (end - start) // period
            if count > 1 and period * count > best[0] * best[1]:
                best = period, count
        yield start, *best
        start += best[0] * best[1]
