"""Variables of a step that failed, perhaps on some replicas only, after others had written."""

import functools
import weakref
from collections.abc import Collection
from typing import Any

from keras_xla_dist.core.comm.collectives import in_own_thread

# By the id of the distributed variable.
_doubted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_spoiled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note(mirrored: Collection[Any], shares: Collection[Any]) -> None:
    """Takes those whose copies must be equal, and those of which each replica has a share."""
    _doubted.update({id(variable): variable for variable in mirrored})
    _spoiled.update({id(variable): variable for variable in shares})


def forget(share: Any) -> None:
    """Follows an assignment of the whole variable."""
    _spoiled.pop(id(share), None)


def mend(mirrored: Collection[Any], shares: Collection[Any]) -> None:
    """Gives the copies that are in doubt the first replica's value. Shares cannot be mended."""
    if _spoiled and any(id(variable) in _spoiled for variable in shares):
        raise RuntimeError(
            "An earlier step failed when only some replicas may have changed their share of a "
            "variable. Restart the process, and resume from the last backup."
        )
    for variable in mirrored if _doubted else ():
        if id(variable) in _doubted:
            in_own_thread(functools.partial(_copy_the_first, variable))
            del _doubted[id(variable)]


def _copy_the_first(variable: Any) -> None:
    first, *others = variable.values
    for copy in others:
        copy.assign(first)
