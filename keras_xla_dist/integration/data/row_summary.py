"""Summarises the rows that a worker has read, to tell whether all workers have the same data.

The summaries are small and ignore the order of the rows. So workers can exchange them to tell two
shuffles of one dataset from two different datasets.
"""

import dataclasses
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_dist.integration.data import batches, checksums
from keras_xla_dist.integration.data.batches import Batch

_KEPT_VALUES, _KEPT_ROWS = 1024, 4096
_CHANCE_OVERLAP = 0.02


@dataclasses.dataclass
class RowSummary:
    """Holds checksums of the rows read so far in a pass, regardless of their order.

    When there are many checksums, only the smallest are kept. Every worker thereby draws the same
    sample of the same data.
    """

    batches: int = 0
    rows: int = 0
    # For each tensor, the sum and a sample of its rows' checksums.
    totals: list[int] = dataclasses.field(default_factory=list)
    smallest: list[list[int]] = dataclasses.field(default_factory=list)
    # How often each whole row has been read, for those whose checksum is below the limit.
    counts: dict[int, int] = dataclasses.field(default_factory=dict)
    limit: int = 2**32

    def __post_init__(self) -> None:
        self.counts = {int(row): n for row, n in self.counts.items()}  # JSON's keys are strings.

    def add(self, batch: Batch) -> list[int]:
        """Counts a batch, and returns a checksum for each of its rows."""
        self.batches += 1
        self.rows += sum(batch.rows)
        columns = []
        for index, leaf in enumerate(batches.leaves(batch.parts)):
            if index == len(self.totals):
                self.totals.append(0)
                self.smallest.append([])
            if index not in batch.odd_leaves:
                columns.append(values := _of_rows(leaf))
                self.totals[index] += sum(values)
                self.smallest[index] = sorted({*self.smallest[index], *values})[:_KEPT_VALUES]
        rows = [zlib.crc32(row.tobytes()) for row in np.transpose(columns)]
        for row in rows:
            if row < self.limit:
                self.counts[row] = self.counts.get(row, 0) + 1
        while len(self.counts) > _KEPT_ROWS:
            self.limit //= 2
            self.counts = self.counts_below(self.limit)
        return rows

    def lacks_rows_of(self, other: "RowSummary", may_be_augmented: bool) -> bool:
        """Returns whether two complete passes have different rows."""
        columns = zip(self.totals, other.totals, self.smallest, strict=False)
        if may_be_augmented and any(a == b and len(kinds) > 1 for a, b, kinds in columns):
            return False
        return any(
            len({*ours} & {*theirs}) < _CHANCE_OVERLAP * len(theirs)
            for ours, theirs in zip(self.smallest, other.smallest, strict=False)
        )

    def repeats_without(self, other: "RowSummary") -> bool:
        """Returns whether this data has begun to repeat, and still lacks rows that `other` has.

        The share of rows that were read only once estimates how likely a further row of the same
        data is to be new (the Good-Turing estimate). The data differ if the rows of `other` are new
        far more often than that.
        """
        limit = min(self.limit, other.limit)
        ours, theirs = self.counts_below(limit), other.counts_below(limit)
        if not ours or not theirs:
            return False
        read_once = sum(n == 1 for n in ours.values()) / sum(ours.values())
        new = sum(n for row, n in theirs.items() if row not in ours) / sum(theirs.values())
        # The rows of a batch may have been drawn together, so the margin counts batches.
        return new > 3 * read_once + 0.01 + 8 / min(self.batches, other.batches)

    def counts_below(self, limit: int) -> dict[int, int]:
        return {row: n for row, n in self.counts.items() if row < limit}


def _of_rows(leaf: Any) -> list[int]:
    """Returns a checksum for each row of a dense, ragged or sparse tensor."""
    if isinstance(leaf, tf.Tensor):
        return checksums.of_rows(leaf)
    if isinstance(leaf, tf.RaggedTensor):
        return [zlib.crc32(repr(row).encode()) for row in leaf.to_list()]
    sums = [0] * leaf.shape[0]
    for (row, *place), value in zip(leaf.indices.numpy(), leaf.values.numpy(), strict=True):
        sums[row] ^= zlib.crc32(repr((place, value)).encode())
    return sums
