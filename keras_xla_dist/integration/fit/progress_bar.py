"""Keeps this package's logs readable on the terminal.

Keras's progress bar prints every log with four decimals, bytes and counts included. The bar here
leaves those keys out, and lets each callback say them in a sentence. `History` and the log files
still get every key.
"""

from typing import Any

import keras


def with_readable_bar(callbacks: list[Any]) -> list[Any]:
    """Adds the bar if a callback of this package logs, unless the user has brought a bar."""
    ours = [callback for callback in callbacks if hasattr(callback, "kept_off_the_bar")]
    has_bar = any(isinstance(callback, keras.callbacks.ProgbarLogger) for callback in callbacks)
    return [*callbacks, _ReadableBar(ours)] if ours and not has_bar else callbacks


class _ReadableBar(keras.callbacks.ProgbarLogger):
    def __init__(self, reporters: list[Any]) -> None:
        super().__init__()
        self._reporters = reporters
        self._hidden = tuple(key for one in reporters for key in one.kept_off_the_bar)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(batch, self._shown(logs))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, self._shown(logs))
        for line in filter(None, (one.in_words(logs or {}) for one in self._reporters)):
            print(line, flush=True)

    def _shown(self, logs: Any) -> dict[str, Any]:
        return {k: value for k, value in (logs or {}).items() if not k.startswith(self._hidden)}
