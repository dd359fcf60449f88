"""Tracks gradient accumulators whose all-reduce is deferred until the next update.

Until then each replica adds to its own copy, and the variable stands for the mean of its copies.
That is true of equal copies too, so a step that defers its sums can start from either state. Any
other use needs `settle` first.
"""

from collections.abc import Collection, Iterable
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.comm.channel import Load
from keras_xla_dist.core.comm.collectives import in_own_thread
from keras_xla_dist.core.comm.transport import Transport

_unequal: dict[int, tuple[Any, Transport]] = {}  # By the id of the distributed variable.


def note(variables: Iterable[Any], transport: Transport) -> None:
    """Notes that the copies of these variables may differ from now on."""
    _unequal.update((id(variable), (variable, transport)) for variable in variables)


def forget(variables: Iterable[Any]) -> None:
    """Stops tracking variables whose copies have been made equal in another way."""
    for variable in variables:
        _unequal.pop(id(variable), None)


def among(variables: Iterable[Any]) -> list[Any]:
    """Returns those of `variables` whose copies may differ."""
    return [variable for variable in variables if id(variable) in _unequal] if _unequal else []


def settle(variables: Collection[Any]) -> None:
    """Replaces copies that may differ with their mean. All workers must call this together."""
    if chosen := among(variables):
        in_own_thread(lambda: _average(chosen, _unequal[id(chosen[0])][1]))


def _average(variables: list[Any], transport: Transport) -> None:
    copies = list(zip(*(variable.values for variable in variables), strict=True))
    received = transport.exchange([Load([copy.read_value() for copy in own]) for own in copies])
    for own, load in zip(copies, received, strict=True):
        for copy, total in zip(own, load.sums, strict=True):
            with tf.device(copy.device):
                copy.assign(total / transport.replica_count)
    forget(variables)
