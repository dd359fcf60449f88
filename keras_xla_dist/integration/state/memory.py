"""Says what takes a device's memory, and what would save a large share of it."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator

import keras
import tensorflow as tf

from keras_xla_dist.core.run.program import Program
from keras_xla_dist.core.variables.sharded import ShardedVariable
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import innermost, layers_of, optimizers_of
from keras_xla_dist.integration.state import sharding

_LARGE_SHARE, _WORTH_ADVICE = 0.2, 10**6
_MOST_NAMES = 3


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes on each device. Sharded state counts with its longest block."""

    weights: int
    gradients: int
    optimizer: int
    temporaries: int | None  # By XLA's analysis, if it has one.
    # Under sharding, the optimizer variables that every replica keeps whole, by reason.
    replicated: dict[str, list[str]]
    advice: tuple[str, ...]

    def lines(self) -> list[str]:
        temporaries = "unknown" if self.temporaries is None else size_in_words(self.temporaries)
        lines = [
            f"weights {size_in_words(self.weights)}, gradients {size_in_words(self.gradients)}, "
            f"optimizer state {size_in_words(self.optimizer)}, temporaries {temporaries}"
        ]
        for reason, names in self.replicated.items():
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            lines.append(f"Not sharded, because {reason}: {', '.join(names[:_MOST_NAMES])}{more}")
        return lines


def memory_of(
    engine: Engine, trains: bool, program: Program | None = None, temporaries: int | None = None
) -> Memory:
    model = engine.model
    routes = program.trace.recording.routes.values() if program else ()
    slices = {
        route.variable: route.gather_bytes or 0 for route in routes if route.route == "gather"
    }
    trained = model.trainable_weights if trains else []
    gradients = sum(slices.get(weight.path, _bytes([weight])) for weight in trained)
    state = [variable for optimizer in optimizers_of(model) for variable in optimizer.variables]
    replicated, shardable = collections.defaultdict(list), []
    choose = sharding.chooser(engine)
    for variable in state:
        axis = choose(variable)
        if isinstance(axis, int):
            shardable.append(variable)
        elif variable.ndim and sharding.is_wanted(engine):
            replicated[axis].append(variable.path)
    sizes = _bytes(model.weights), gradients, _bytes(state)
    least = max(_LARGE_SHARE * (sum(sizes) + (temporaries or 0)), _WORTH_ADVICE)
    advice = []
    saving = _bytes(shardable) * (1 - 1 / engine.replicas.count)
    if saving >= least and not engine.options.shard and engine.replicas.mirrors_variables:
        advice.append(
            f'`Options(shard="optimizer")` would save {size_in_words(saving)} on each device.'
        )
    if temporaries is not None and temporaries / 2 >= least:
        advice += _fewer_temporaries(model, trains)
    return Memory(*sizes, temporaries, dict(replicated), tuple(advice))


@contextlib.contextmanager
def explaining_exhaustion(engine: Engine, trains: bool) -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        memory = memory_of(engine, trains, engine.tally.program)
        advice = [*memory.advice, *_fewer_temporaries(engine.model, trains)]
        lines = [
            "A device has run out of memory. Each holds:",
            *(f"  {line}" for line in memory.lines()),
            *(f"  - {line}" for line in advice),
            f"`kxd.explain` can size the temporaries. TensorFlow says: {error.message}",
        ]
        raise tf.errors.ResourceExhaustedError(None, None, "\n".join(lines)) from error


def size_in_words(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def _fewer_temporaries(model: keras.Model, trains: bool) -> list[str]:
    advice = []
    if all(layer.compute_dtype not in ("float16", "bfloat16") for layer in layers_of(model)):
        advice.append(
            'Mixed precision, as with "mixed_bfloat16", would about halve the temporaries.'
        )
    accumulates = any(innermost(o).gradient_accumulation_steps for o in optimizers_of(model))
    if not trains or accumulates:
        advice.append("The temporaries shrink with the batch.")
    else:
        advice.append(
            "The temporaries shrink with the batch, and `gradient_accumulation_steps` keeps the "
            "update that of a large one."
        )
    if trains:
        advice.append("`keras.RematScope` computes activations twice, in place of keeping them.")
    return advice


def _bytes(variables: Iterable[keras.Variable]) -> int:
    total = 0
    for variable in variables:
        value = keras_private.variable_value.of(variable)
        is_sharded = isinstance(value, ShardedVariable)
        shape = value.longest_block if is_sharded else variable.shape
        total += math.prod(shape) * tf.as_dtype(variable.dtype).size
    return total
