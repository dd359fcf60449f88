"""Keeps data of ever-changing shape from being compiled for ever."""

import collections
from collections.abc import Hashable

from keras_xla_dist.core.run.notices import Notices
from keras_xla_dist.errors import FallbackWarning, NotCompilableError
from keras_xla_dist.options import JitCompile

# Past the limit, a shape is compiled once it has come this often, and in this share of the steps
# that ran without XLA. Shapes that are all rare are never compiled.
_OFTEN, _SHARE = 10, 1 / 32
_MOST_COUNTED = 4096


class ShapeLimit:
    """Admits the first shapes to XLA, and then those that keep coming."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._admitted: set[Hashable] = set()
        self._refusals: collections.Counter[Hashable] = collections.Counter()
        self._refused = 0

    def allows(self, shape: Hashable) -> bool:
        is_frequent = self._refusals[shape] >= max(_OFTEN, _SHARE * self._refused)
        return shape in self._admitted or len(self._admitted) < self._limit or is_frequent

    def admits(self, shape: Hashable) -> bool:
        """Is `allows`, for a step that will run."""
        if is_allowed := self.allows(shape):
            self._admitted.add(shape)
        else:
            if len(self._refusals) >= _MOST_COUNTED:
                self._refusals.clear()
                self._refused = 0
            self._refusals[shape] += 1
            self._refused += 1
        return is_allowed


def too_many_shapes(subject: str, limit: int) -> str:
    return f"{subject} has had more than {limit} shapes, and XLA compiles for each"


def give_up_on_shapes(jit_compile: JitCompile, notices: Notices, subject: str, limit: int) -> None:
    """Warns that further shapes run without XLA, or raises if XLA was required."""
    problem = f"{too_many_shapes(subject, limit)}."
    cure = (
        "Pad the data to a few lengths, for example with "
        "`dataset.bucket_by_sequence_length(..., pad_to_bucket_boundary=True)`, "
        f"or raise `Options(max_shapes={limit})`"
    )
    if jit_compile is True:
        raise NotCompilableError(f'{problem} {cure}, or use `jit_compile="auto"`.')
    effect = "Further shapes run without XLA, unless they keep coming."
    notices.remind(f"{problem} {effect} {cure}.", FallbackWarning, "shapes")
