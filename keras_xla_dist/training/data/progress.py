"""How far one `fit` has come."""

import dataclasses
from typing import Any

import keras


@dataclasses.dataclass
class Progress:
    """What a backup records beside the weights, and what a restored one asks of the data."""

    first_epoch: int = 0  # The user's `initial_epoch`.
    epoch: int = 0
    steps_done: int = 0  # In this epoch.
    logs: Any = None  # Of this epoch's last step.
    # If set, shuffles follow from it and the epoch, not from Keras's random state.
    shuffle_seed: int | None = None
    is_backed_up: bool = False
    must_catch_up: bool = False  # The data is still at the start, and a backup is further on.

    def begin_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self.steps_done, self.logs = epoch, 0, None

    def position(self) -> dict[str, Any]:
        """Returns the keys of a backup's metadata that say where the data stands."""
        metadata: dict[str, Any] = {
            "epoch": self.epoch,
            "batch": max(self.steps_done - 1, 0),
            "steps_done": self.steps_done,
        }
        if self.shuffle_seed is not None:
            metadata["shuffle_seed"] = self.shuffle_seed
        return metadata

    def go_to(self, metadata: dict[str, Any], model: keras.Model) -> None:
        """Takes the position of a backup, whose weights `model` has loaded."""
        self.epoch = metadata["epoch"]
        # Stock Keras notes only the last step's index, and 0 for the end of an epoch.
        batch = metadata.get("batch", 0)
        self.steps_done = metadata.get("steps_done", batch + 1 if batch else 0)
        self.shuffle_seed = metadata.get("shuffle_seed", self.shuffle_seed)
        self.must_catch_up = True
