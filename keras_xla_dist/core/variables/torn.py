"""Variables of a step that failed, perhaps on some replicas only, after others had written."""

import functools
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from keras_xla_dist.core.comm.collectives import in_own_thread

# By the id of the distributed variable.
_doubted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_beyond_mending: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def doubt(variables: Sequence[Any], can_mend: bool) -> None:
    """`can_mend` says that the first replica holds all of the step's state."""
    for record in [_doubted] if can_mend else [_doubted, _beyond_mending]:
        record.update({id(variable): variable for variable in variables})


def mend(variables: Collection[Any]) -> None:
    """Gives each copy of those that are in doubt the first replica's value."""
    for variable in variables if _doubted else ():
        if id(variable) in _doubted:
            in_own_thread(functools.partial(_mend, variable))
            del _doubted[id(variable)]
            _beyond_mending.pop(id(variable), None)


def _mend(variable: Any) -> None:
    first, *others = variable.values
    value = first.numpy()
    for copy in others:
        if copy.numpy().tobytes() != value.tobytes():
            if id(variable) in _beyond_mending:
                raise RuntimeError(
                    "A step failed on some replicas after others had changed their share of the "
                    "optimizer's state. Restart the process, or load the last saved model and "
                    f"optimizer. The replicas differ in {first.name}."
                )
            copy.assign(value)
