"""Finds what repeats in a step, and where the step may be cut.

A block is a stretch of a sequence that comes again at once, as a transformer's layers do. A run is
a block with all of its repetitions. Sharding finds its units in the sizes of the weights, and the
compiler's parts are found in the kernels. Runs only suggest cuts, so a false one changes no result.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_xla_dist.core.graph.flow import Node

_LONGEST_BLOCK = 2048


class Run(NamedTuple):
    """A run is a block that repeats `times` times in a row, from position `start`."""

    start: int
    length: int  # Of one block.
    times: int


def runs_in(sequence: Sequence[Hashable]) -> list[Run]:
    """Returns runs that do not overlap, in order. Those that repeat the most are taken first."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(entry, len(numbers)) for entry in sequence], np.int32)
    free, found = np.ones(len(codes) + 1, bool), []
    for first, end, length in sorted(_periodic(codes), key=lambda s: (s[2] - s[1] + s[0], s[2])):
        for start, stop in _stretches(free[first:end], 2 * length):
            found.append(run := Run(first + start, length, (stop - start) // length))
            free[run.start : run.start + length * run.times] = False
    return sorted(found)


def places_within_lists(nodes: Sequence[Node | None]) -> set[int]:
    """Returns the positions before which a cut would take a tensor list (an RNN's) out of XLA."""
    places = {node: place for place, node in enumerate(nodes) if node}
    spans = {
        range(places[source] + 1, place + 1)
        for node, place in places.items()
        for source in node.list_sources
        if source in places
    }
    return set().union(*spans)


def _periodic(codes: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yields the start, the end and the period of each stretch that has two periods or more."""
    for length in range(1, min(len(codes) // 2, _LONGEST_BLOCK) + 1):
        for start, stop in _stretches(codes[length:] == codes[:-length], length):
            yield start, stop + length, length


def _stretches(flags: np.ndarray, least: int) -> list[list[int]]:
    """Returns the start and the stop of each stretch of at least `least` true flags."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return edges[edges[:, 1] - edges[:, 0] >= least].tolist()
