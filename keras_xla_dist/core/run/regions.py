"""Holds the functions of a plan's regions, and splits the regions that XLA refuses.

A trial finds the operation to blame, and the region is replaced with steps that run that operation
outside XLA.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Region, Step, split_region
from keras_xla_dist.core.run import trials
from keras_xla_dist.core.run.functions import RegionFunction

# A region reads no data, so these mean a damaged cache. Keras would take `OutOfRangeError` for the
# end of an epoch.
_DAMAGED_CACHE = (tf.errors.DataLossError, tf.errors.OutOfRangeError)
_COMPILE_ERRORS = (
    *_DAMAGED_CACHE,
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.InternalError,
    tf.errors.NotFoundError,
    tf.errors.FailedPreconditionError,
    tf.errors.UnknownError,
)
# Each split lowers the region several times, so give up on it before that takes long.
_MOST_SPLITS = 8


class Regions:
    """Keeps the function of each region of one plan, and the steps that replace refused regions."""

    def __init__(self, on_split: Callable[[Sequence[Step]], None]) -> None:
        self._on_split = on_split
        self._functions: dict[Region, RegionFunction] = {}
        self._splits: dict[Step, tuple[Step, ...]] = {}
        self._depth = 0
        self.revision = 0  # Grows when graphs built from these regions are out of date.

    def function(self, region: Region) -> RegionFunction:
        if region not in self._functions:
            self._functions[region] = RegionFunction(region)
        return self._functions[region]

    def current(self, steps: Sequence[Step]) -> Iterator[Step]:
        """Yields `steps`, with the parts of each region that has been split in its place."""
        for step in steps:
            yield from self.current(self._splits[step]) if step in self._splits else [step]

    def splitting(
        self, region: Region, error: BaseException, device: str, arguments: Sequence[tf.Tensor]
    ) -> contextlib.AbstractContextManager[tuple[Step, ...]]:
        """Returns a context with steps that avoid `error`, which replace `region` if they run."""
        if not isinstance(error, _COMPILE_ERRORS):
            raise error
        if isinstance(error, _DAMAGED_CACHE):
            return self._split(region, "XLA's cache on disk is damaged, so delete its folder")
        if refusal := trials.Trial(region, device, arguments).refusal():
            return self._split(region, _failure(refusal.message), refusal.place)
        # No node is to blame. If memory is lacking, TensorFlow's own kernels will say so.
        return self._split(region, _failure(error.message))

    def rehearse(self, steps: Sequence[Step], device: str) -> None:
        """Splits the regions that XLA cannot lower, and changes no variable."""
        accepted: set[str] = set()  # Equal stages have one name, so each is tried only once.
        for step in self.current(steps):
            if isinstance(step, Region) and step.lane is Lane.XLA:
                if (name := self.function(step).name) in accepted:
                    continue
                # With one row, the guesses for sizes agree with those for integers.
                trial = trials.on_guesses(step, device)
                if trial and (refusal := trial.refusal()) and trial.fits(refusal):
                    with self._split(step, _failure(refusal.message), refusal.place) as parts:
                        self.rehearse(parts, device)
                else:
                    accepted.add(name)

    @contextlib.contextmanager
    def _split(
        self, region: Region, reason: str, place: int | None = None
    ) -> Iterator[tuple[Step, ...]]:
        """Takes the node at `place` out of XLA, or else all of them."""
        culprits = region.nodes
        if place is not None and self._depth < _MOST_SPLITS:
            culprits = (region.nodes[place],)
        steps = split_region(region, dict.fromkeys(culprits, reason))
        self._on_split(steps)
        self._depth += 1
        try:
            yield steps
        finally:
            self._depth -= 1
        self._splits[region] = steps
        self.revision += 1


def _failure(message: str) -> str:
    """Quotes the first sentence of XLA's message."""
    text = re.sub(
        r"\{\{[^}]*\}\}|kxd_xla_\w+(\[[^]]*\])?|^Failed getting HLO [\w ]+: '", "", message
    ).strip()
    sentence = re.split(r"\n|\. ", text)[0].strip(" .:")[:200]
    return f"XLA failed to compile it ({sentence})"
