"""Makes the shuffle that a `PyDataset` does between epochs repeatable in another process.

Such a dataset usually draws from Python's or NumPy's global generator in `on_epoch_end`. Other
workers and resumed runs get the same order only if they start from the same state.
"""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration.data.progress import Progress

_GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "random": (random.getstate, random.setstate),
    "numpy": (np.random.get_state, np.random.set_state),
}


class Reshuffles:
    """Runs a dataset's `on_epoch_begin` and `on_epoch_end` with their own random states.

    The states are swapped into Python's and NumPy's global generators for those calls, so
    validation, callbacks and reading cannot advance them.
    """

    def __init__(self, adapter: Any, progress: Progress, has_peers: bool) -> None:
        self._adapter = adapter
        self._progress = progress
        self._has_peers = has_peers
        self._states: dict[str, Any] = {}
        self._is_seeded = False
        self._postponed: list[Callable[[], None]] | None = None

    def watch(self, stack: contextlib.ExitStack, trains: bool) -> None:
        for name in ("on_epoch_begin", "on_epoch_end"):
            stack.enter_context(hooked(self._adapter, name, self._call))
        if trains and tf_private.global_seed() is None:
            # Keras calls `on_epoch_end` before the first epoch, before a backup's seed is known.
            self._postponed = []
            callbacks = keras.callbacks.CallbackList
            stack.enter_context(hooked(callbacks, "on_train_begin", self._begin_training))

    def catch_up(self) -> None:
        """Runs the epoch hooks that were postponed until the shuffle seed was known."""
        postponed, self._postponed = self._postponed or [], None
        for call in postponed:
            self._call(call)

    @contextlib.contextmanager
    def own_generators(self) -> Iterator[None]:
        """Swaps the hooks' own states into the global generators, for a `with` block.

        As long as nothing else draws, the numbers are those that stock Keras would get.
        """
        progress, has_seed = self._progress, tf_private.global_seed() is not None
        if progress.shuffle_seed is not None and not has_seed and not self._is_seeded:
            self._is_seeded = True
            self._states["random"] = random.Random(progress.shuffle_seed).getstate()
            if not _is_numpy_seeded():
                self._states["numpy"] = np.random.RandomState(progress.shuffle_seed).get_state()
        outer = _global_states()
        is_apart = progress.is_backed_up or (self._has_peers and not has_seed)
        own = self._states if is_apart else {}
        swapped = [name for name in own if not _equal(own[name], outer[name])]
        for name in swapped:
            _GENERATORS[name][1](own[name])
        try:
            yield
        finally:
            for name, state in _global_states().items():
                if name in swapped or not _equal(state, outer[name]):
                    self._states[name] = state
            for name in swapped:
                _GENERATORS[name][1](outer[name])

    def _call(self, original: Callable[[], None]) -> None:
        if self._postponed is not None:
            self._postponed.append(original)
            return
        with self.own_generators():
            original()

    def _begin_training(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if not self._progress.is_backed_up:
            self.catch_up()
        original(*args, **kwargs)
        self.catch_up()


def generator_states(dataset: keras.utils.PyDataset) -> dict[str, bytes]:
    """Returns the states of the global generators, and under `"own"` the dataset's generators."""
    kinds = np.random.Generator | np.random.RandomState | random.Random
    own = [value for value in vars(dataset).values() if isinstance(value, kinds)]
    own = [generator for generator in own if not isinstance(generator, random.SystemRandom)]
    return {name: pickle.dumps(state) for name, state in {**_global_states(), "own": own}.items()}


def _global_states() -> dict[str, Any]:
    return {name: get() for name, (get, _) in _GENERATORS.items()}


def _equal(one: Any, other: Any) -> bool:
    return all(np.array_equal(a, b) for a, b in zip(one, other, strict=True))


def _is_numpy_seeded() -> bool:
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    # `np.random.seed` drops the sequence, and only the program chooses another kind.
    return bits.seed_seq is None or not isinstance(bits, np.random.MT19937)
