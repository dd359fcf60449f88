"""How far one `fit` has come."""

import dataclasses
from typing import Any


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
