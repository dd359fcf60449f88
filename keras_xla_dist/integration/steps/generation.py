"""Compiles the `generate` of keras-nlp's tasks, and runs it on the first replica.

XLA cannot write mirrored variables, so the step works on local copies of the seeds. Sharded weights
are gathered once for each call if they fit the device, and otherwise each time they are used.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.comm.collectives import in_own_thread
from keras_xla_dist.core.diagnostics.progress import phase
from keras_xla_dist.core.graph import faults, indices
from keras_xla_dist.errors import FallbackWarning, NotCompilableError
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import generators_of
from keras_xla_dist.integration.state import room, sharding

_MARGIN = 1.25  # Leaves memory for the key-value cache and the activations.
_REFUSALS = (
    tf.errors.InvalidArgumentError,
    tf.errors.NotFoundError,
    tf.errors.UnimplementedError,
)


class Generation:
    """Stands in for a task's `generate_function`."""

    def __init__(self, engine: Engine, step: Callable[..., Any]) -> None:
        self._engine = engine
        self._step = step
        self._checks: list[faults.Check] = []
        of_sampler = getattr(getattr(engine.model, "sampler", None), "variables", [])
        self._states = [*of_sampler, *(g.state for g in generators_of(engine.model))]
        # XLA cannot write to the other replicas' copies of a seed, so it gets one of its own.
        self._own_states = in_own_thread(self._make_own_states)
        self._plain = tf.function(self._step_on_own_states, jit_compile=False)
        self._sharded = list(filter(sharding.is_sharded, engine.model.weights))
        mode = engine.effective_mode()
        self._compiled = tf.function(self._step_on_own_states, jit_compile=True) if mode else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_first = self._compiled and not self._compiled.experimental_get_tracing_count()
        waiting = phase("compiling `generate`") if is_first else contextlib.nullcontext()
        with waiting, self._on_first_replica():
            for own, state in zip(self._own_states, self._states, strict=True):
                own.assign(state.value)
            if self._has_room():  # Gathered once for all tokens, and freed after the call.
                result, fault = self._run(args, kwargs, list(map(self._gathered, self._sharded)))
            else:
                result, fault = self._run_eagerly(args, kwargs), faults.none()
        number, index, size = fault.numpy().tolist()
        if number:
            raise self._checks[number - 1].error(index, size)
        for own, state in zip(self._own_states, self._states, strict=True):
            state.assign(own.read_value())
        return result

    def _has_room(self) -> bool:
        """Returns whether the first replica also has memory for the sharded weights whole."""
        own = room.room_for(self._engine, may_shard=False) if self._sharded else None
        whole = sum(math.prod(w.shape) * tf.as_dtype(w.dtype).size for w in self._sharded)
        return own is None or own.limit is None or own.resident + _MARGIN * whole <= own.limit

    @staticmethod
    def _gathered(weight: keras.Variable) -> tf.Tensor:
        return tf.identity(keras_private.variable_value.of(weight).read_value())

    def _run_eagerly(self, args: Any, kwargs: Any) -> Any:
        problem = (
            "The sharded weights do not fit one device, so `generate` gathers each as it is used"
        )
        if self._engine.mode is True:
            raise NotCompilableError(f'{problem}, without XLA. Use `jit_compile="auto"`.')
        self._engine.notices.warn(f"{problem}, for every token and without XLA.", FallbackWarning)
        with sharding.standing_in(self._states, self._own_states):
            return self._step(*args, **kwargs)

    def _run(self, *arguments: Any) -> Any:
        if self._compiled is None:
            return self._plain(*arguments)
        try:
            return self._compiled(*arguments)
        except _REFUSALS as error:
            refusal = error
        result = self._plain(*arguments)  # If this fails too, the fault is not XLA's.
        problem = f"XLA cannot compile `generate`: {refusal.message.strip()[:300]}"
        if self._engine.mode is True:
            raise NotCompilableError(f'{problem}\nUse `jit_compile="auto"`.') from refusal
        self._engine.notices.warn(f"{problem}\nIt runs without XLA.", FallbackWarning)
        self._compiled = None
        return result

    def _on_first_replica(self) -> Any:
        replicas = self._engine.replicas
        return tf.device(replicas.devices[0]) if replicas.has_strategy else contextlib.nullcontext()

    def _make_own_states(self) -> list[tf.Variable]:
        with self._on_first_replica():
            return [tf.Variable(tf.zeros(s.shape, s.dtype), trainable=False) for s in self._states]

    def _step_on_own_states(self, args: Any, kwargs: Any, weights: list[tf.Tensor]) -> Any:
        # Keras's `StatelessScope` cannot carry a state out of the sampler's loop.
        with sharding.standing_in([*self._states, *self._sharded], [*self._own_states, *weights]):
            return self._step(*args, **kwargs), self._first_fault()

    def _first_fault(self) -> tf.Tensor | None:
        """Checks the prompt's lookups for indices out of range, and returns the first fault.

        Lookups in the sampler's loop need no check, since their indices are the sampler's own
        draws.
        """
        fault = faults.none()
        for op in tf.compat.v1.get_default_graph().get_operations():
            if op.type in indices.GATHERS and indices.place_of_indices(op):
                self._checks.append(faults.Check.of_indices(op, f" '{op.name}'"))
                size = functools.partial(indices.size_of, op.inputs[0])
                for within in indices.ranges_of(op, size, op.inputs.__getitem__):
                    found = faults.found(len(self._checks), op.inputs[1], within)
                    fault = faults.first(fault, found)
        return fault
