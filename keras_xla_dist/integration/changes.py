"""Tracks which of a model's variables this worker has written since the workers compared them.

User code may load or assign variables on only some workers. `workers/alignment.py` uses this record
to find such variables and give them the values of the chief (rank 0).
"""

import contextlib
import functools
import zlib
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.variables.sharded import ShardedVariable
from keras_xla_dist.integration import writes
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import optimizers_of, strategy_of

# Identifies a variable on every worker: its group (0 for the weights, then one for each optimizer),
# and its index in that group.
Place = tuple[int, int]


class Changes:
    """Records this worker's loads and assignments, and whether a comparison is due."""

    def __init__(self) -> None:
        self._log = writes.WriteLog()
        self._places: dict[int, Place] = {}
        self.variables: dict[Place, Any] = {}
        self.sizes: list[int] = []
        self.has_loaded = False
        self.doubts_all = True
        # The next three flags are the same on all workers.
        self.has_step_in_graph = False  # A step runs inside a user's `tf.function`.
        self.is_due = True  # The workers compare before the next step, even if none has written.
        self.awaits_trace = False  # Some optimizer's state is complete only after the next trace.

    def survey(self, model: keras.Model) -> None:
        """Starts watching the model's variables. A variable not seen before counts as written."""
        groups = [model.weights, *(optimizer.variables for optimizer in optimizers_of(model))]
        self.sizes = list(map(len, groups))
        found = {
            (number, index): value
            for number, group in enumerate(groups)
            for index, value in enumerate(map(keras_private.variable_value.of, group))
            if isinstance(value, tf_private.DistributedVariable | ShardedVariable)
        }
        places = {id(value): place for place, value in found.items()}
        for key in places.keys() - self._places.keys():
            self._log.watch(found[places[key]])
            self._log.written.add(key)
        self._places, self.variables = places, found

    def note_load(self) -> None:
        self.has_loaded = self.doubts_all = True

    @property
    def has_news(self) -> bool:
        """Returns whether any variable may have changed since the last comparison."""
        return self.doubts_all or bool(self._log.written)

    def has_written(self, variable: keras.Variable) -> bool:
        return id(keras_private.variable_value.of(variable)) in self._log.written

    def places(self) -> list[Place]:
        """Returns the places of the variables that may have changed."""
        keys = (self._log.written | self._log.restless) & self._places.keys()
        return sorted(self._places[key] for key in keys)

    def digest(self) -> int:
        """Returns a 32-bit checksum that is equal on workers which have made the same changes."""
        sums = [(place, writes.checksum(self.variables[place])) for place in self.places()]
        return zlib.crc32(repr(sums).encode())

    def forget(self) -> None:
        """Clears the record, after a comparison has left the workers' variables equal."""
        # The chief keeps a sharded value whole until the others have blocks to take it into.
        for place in () if self.awaits_trace else self.places():
            if isinstance(variable := self.variables[place], ShardedVariable):
                variable.forget_assignment()
        self._log.written.clear()
        self.has_loaded = self.doubts_all = self.is_due = False


def let_optimizers_build_alone(model: keras.Model) -> None:
    """Lets one worker build the model's optimizers without the other workers.

    TensorFlow broadcasts each new variable's initial value. Loading weights builds the optimizer,
    so a worker that loads alone would wait in that broadcast for workers that may never join it.
    """
    strategy = strategy_of(model)
    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        for optimizer in optimizers_of(model):
            if not optimizer.built:  # Patch the instance, since users may build it at any time.
                vars(optimizer)["build"] = functools.partial(_build, strategy, optimizer)


def made_alone(strategy: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which new variables do not wait for the chief's initial values."""

    def first_value(original: Any, replica_id: int, **arguments: Any) -> Any:
        return original(replica_id, **arguments) if replica_id else arguments["initial_value"]

    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return contextlib.nullcontext()
    return tf_private.first_value.hooked(first_value, strategy.extended)


def _build(strategy: Any, optimizer: keras.Optimizer, *args: Any, **kwargs: Any) -> Any:
    with made_alone(strategy):
        return type(optimizer).build(optimizer, *args, **kwargs)
