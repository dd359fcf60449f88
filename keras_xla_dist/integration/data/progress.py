"""Tracks the position of one `fit` in its data, so that a backup can resume within an epoch.

The position is the epoch, the steps done in it, the shuffle seed and checksums of the last batches.
"""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from keras_xla_dist.integration.data import checksums
from keras_xla_dist.integration.data.batches import Batch
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import innermost, optimizers_of

CHECKED_BATCHES = 8  # A resumed run must find the same last batches before its backup, this many.


@dataclasses.dataclass
class Progress:
    """Holds the position that a backup records, and to which a restored backup takes the data."""

    first_epoch: int = 0  # The user's `initial_epoch`.
    epoch: int = 0
    steps_done: int = 0  # In this epoch.
    logs: Any = None  # The logs of this epoch's last step.
    # If set, shuffles follow from it and the epoch, not from Keras's random state.
    shuffle_seed: int | None = None
    is_backed_up: bool = False
    must_catch_up: bool = False  # The data is still at the start, and a backup is further on.
    # Samples of this epoch's last batches, and a backup's checksums of them until they are read.
    recent: collections.deque[list[Any]] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=CHECKED_BATCHES)
    )
    expected_checksums: list[int] | None = None
    # These two locate a backup that has no `steps_done`: the optimizers' steps before this `fit`,
    # and a function that advances the data to `epoch` and returns the steps up to there.
    earlier_iterations: tuple[int, ...] = ()
    count_earlier_steps: Callable[[], int] | None = None

    def begin_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self.steps_done, self.logs = epoch, 0, None
            self.recent.clear()
            self.expected_checksums = None

    def note(self, batch: Batch) -> None:
        """Keeps a sample of a batch for the checksums of the next backup."""
        if self.is_backed_up:
            self.recent.append(checksums.samples(batch))

    def recent_checksums(self) -> list[int]:
        """Returns a checksum over the recent batches for each tensor of a batch."""
        return [checksums.checksum(column) for column in zip(*self.recent, strict=False)]

    def position(self) -> dict[str, Any]:
        """Returns the keys of a backup's metadata that say where the data stands."""
        metadata: dict[str, Any] = {
            "epoch": self.epoch,
            "batch": max(self.steps_done - 1, 0),
            "steps_done": self.steps_done,
        }
        if self.shuffle_seed is not None:
            metadata["shuffle_seed"] = self.shuffle_seed
        if self.steps_done and (sums := self.expected_checksums or self.recent_checksums()):
            metadata["batch_checksums"] = sums
        return metadata

    def go_to(self, metadata: dict[str, Any], model: keras.Model) -> None:
        """Moves to the position of a backup, whose weights `model` has already loaded."""
        self.epoch = metadata["epoch"]
        self.shuffle_seed = metadata.get("shuffle_seed", self.shuffle_seed)
        self.expected_checksums = metadata.get("batch_checksums")
        self.must_catch_up = True
        if "steps_done" in metadata:
            self.steps_done = metadata["steps_done"]
        else:
            # Keras writes epoch 0 until it has seen one end, whatever `initial_epoch` is.
            self.epoch = self.epoch or self.first_epoch
            self.steps_done = self._steps_up_to(metadata.get("batch", 0), model)

    def _steps_up_to(self, batch: int, model: keras.Model) -> int:
        """Returns the steps done in the epoch, given the `batch` of a stock Keras backup.

        That number is ambiguous: it is 0 both at an epoch's end and after its first step, and in
        Keras 3.10 it is the first step of a call, not the last. The optimizer's step count decides.
        """
        possible = list(range(batch + 1, batch + 1 + model.steps_per_execution))
        if not batch and self.epoch > self.first_epoch:
            possible.insert(0, 0)
        if len(possible) > 1 and self.count_earlier_steps:
            earlier, now = self.count_earlier_steps(), iterations_of(model)
            # The model may have trained before this `fit`, or still be that of the stopped run.
            since = [n - start for n, start in zip(now, self.earlier_iterations, strict=False)]
            for made in (*since, *now):
                if made - earlier in possible:
                    return made - earlier
        return possible[0]


def iterations_of(model: keras.Model) -> tuple[int, ...]:
    """Returns each optimizer's number of steps, including those that only accumulated."""
    inner = map(innermost, optimizers_of(model))
    return tuple(int(keras_private.iterations.of(optimizer).numpy()) for optimizer in inner)
