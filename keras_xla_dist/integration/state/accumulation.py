"""Lets `fit` all-reduce accumulated gradients once for each update, and not in every step.

Between updates, each replica adds only its own gradients to its copy of an accumulator. To *settle*
an accumulator is to combine those copies. Any read settles it first, so users only see the values
that one device would have.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_xla_dist.core.comm import team
from keras_xla_dist.core.comm.collectives import in_own_thread
from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.record import recorder
from keras_xla_dist.core.variables import deferred_sums
from keras_xla_dist.integration.engine import Engine, Sharding
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import innermost, optimizers_of

_BEGIN_HOOKS = "on_batch_begin", "on_train_batch_begin"
_END_HOOKS = "on_batch_end", "on_train_batch_end"


def can_defer(engine: Engine) -> bool:
    """Returns whether the gradients' all-reduce can wait until the optimizer's update.

    Each replica then needs whole accumulators, even if the rest of the optimizer is sharded.
    """
    replicas = engine.replicas
    return (
        bool(_accumulating(engine))
        and replicas.count > 1
        and engine.sharding < Sharding.ACCUMULATORS
        and not replicas.read_each_other(engine.options.collective)
        and replicas.mirrors_variables
    )


def is_accumulator(variable: keras.Variable) -> bool:
    return variable.name.endswith("gradient_accumulator")


def suits(engine: Engine, callbacks: list[Any]) -> bool:
    """Returns whether no worker has a callback that visibly saves between two steps.

    All workers must call it. A worker that saves waits for the others' next message, and they would
    send none while they wait for its file, or at a barrier of their own.
    """
    hooks = _users_hooks(callbacks, _BEGIN_HOOKS + _END_HOOKS)
    names = (name for h in hooks if hasattr(h, "__code__") for name in h.__code__.co_names)
    saves = any(name.startswith("save") for name in names)
    return not engine.has_peers or not engine.team.any([saves], "callbacks")[0]


def may_be_read_before_steps(engine: Engine, callbacks: list[Any]) -> bool:
    """Returns whether a user's callback may read the accumulators just before a step.

    Such a read needs the other workers after the step's usual message. All workers must call this.
    """
    is_hooked = bool(_users_hooks(callbacks, _BEGIN_HOOKS))
    return engine.has_peers and team.is_on_call() and engine.team.any([is_hooked], "hooks")[0]


def unsettled(engine: Engine) -> list[Any]:
    """Returns the accumulators whose copies hold only their own replica's gradients."""
    return deferred_sums.among(map(keras_private.variable_value.of, _accumulators(engine)))


def stays_unsettled(engine: Engine) -> bool:
    """Returns whether accumulators stay unsettled after a read, which settles them in `fit`."""
    return bool(deferred_sums.among([variable.value for variable in _accumulators(engine)]))


def settle(engine: Engine) -> None:
    """Makes each copy of an accumulator hold one device's value.

    During `fit`, one worker may call it alone. At other times all must.
    """
    if engine.has_peers and team.is_on_call() and unsettled(engine):
        in_own_thread(lambda: engine.team.summon("the accumulated gradients"))
    deferred_sums.settle(unsettled(engine))


@contextlib.contextmanager
def settling_on_reads(engine: Engine) -> Iterator[None]:
    """Makes every read of an accumulator settle it first, for a `with` block."""

    def read(original: Any, variable: keras.Variable) -> Any:
        value = original(variable)
        if recorder.current() is None and deferred_sums.among([value]):
            settle(engine)
        return value

    on_call = team.on_call(lambda: deferred_sums.settle(unsettled(engine)))
    try:
        with hooked(keras.Variable, "value", read), on_call:
            yield
    finally:
        # Several workers settle after each epoch instead, since one may be gone after an error.
        if not engine.has_peers:
            settle(engine)


def _accumulating(engine: Engine) -> list[keras.Optimizer]:
    inner = map(innermost, optimizers_of(engine.model))
    return [optimizer for optimizer in inner if optimizer.gradient_accumulation_steps]


def _accumulators(engine: Engine) -> list[keras.Variable]:
    return [a for own in _accumulating(engine) for a in keras_private.accumulators.of(own, ())]


def _users_hooks(callbacks: list[Any], names: tuple[str, ...]) -> list[Any]:
    hooks = (getattr(c, name) for c in callbacks for name in names if hasattr(c, name))
    ours = "keras", "keras_xla_dist"
    return [h for h in hooks if str(getattr(h, "__module__", "")).partition(".")[0] not in ours]
