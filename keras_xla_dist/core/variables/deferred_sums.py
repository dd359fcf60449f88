"""Accumulators whose copies each replica adds to by itself, between two updates.

Such a variable stands for the mean of its copies, which is true of equal copies too. So a step that
defers its sums can start from either state, and all else needs `settle` first.
"""

from collections.abc import Collection, Iterable
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.comm.channel import Load
from keras_xla_dist.core.comm.collectives import in_own_thread
from keras_xla_dist.core.comm.transport import Transport

_unequal: dict[int, tuple[Any, Transport]] = {}  # By the id of the distributed variable.


def note(variables: Iterable[Any], transport: Transport) -> None:
    _unequal.update((id(variable), (variable, transport)) for variable in variables)


def forget(variables: Iterable[Any]) -> None:
    """Is for variables whose copies have been made equal in another way."""
    for variable in variables:
        _unequal.pop(id(variable), None)


def among(variables: Iterable[Any]) -> list[Any]:
    """Returns those whose copies may differ."""
    return [variable for variable in variables if id(variable) in _unequal] if _unequal else []


def settle(variables: Collection[Any]) -> None:
    """Makes the copies equal, of those that need it. All workers must do so together."""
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
