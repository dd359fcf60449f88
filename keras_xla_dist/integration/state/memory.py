"""Says what takes a device's memory, and what would save a large share of it."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import tensorflow as tf

from keras_xla_dist.core.memory.obstacles import without_a_bound
from keras_xla_dist.core.memory.planner import MemoryPlan
from keras_xla_dist.core.run.fitting import Fitted
from keras_xla_dist.core.run.program import Program
from keras_xla_dist.errors import MemoryLimitError
from keras_xla_dist.integration.engine import Engine, Sharding
from keras_xla_dist.integration.parts import bytes_of, layers_of, optimizer_state
from keras_xla_dist.integration.state import room, sharding
from keras_xla_dist.words import size_in_words

_LARGE_SHARE, _WORTH_ADVICE = 0.2, 10**6
_MOST_NAMES = 3
_SPELLINGS = {"optimizer": Sharding.OPTIMIZER, "weights": Sharding.WEIGHTS}
_WITH_A_LIMIT = (
    "To use less memory, set `Options(memory_limit=...)`. The step then recomputes activations or "
    "runs in smaller micro-batches, with the same results."
)


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes on each device. A sharded variable counts with its longest block."""

    weights: int
    gradients: int
    optimizer: int
    # Under sharding, the variables that every replica keeps whole all the same, by reason.
    replicated: dict[str, list[str]]
    sharded: tuple[str, ...] = ()  # The weights of which each replica has a block.
    advice: tuple[str, ...] = ()
    temporaries: int | None = None  # By XLA's analysis, or estimated after the step has run.
    total: int | None = None  # The most at any time, with the batch and the exchanges' buffers.
    limit: int | None = None
    fits: bool = True  # If not, the figures are the leanest plan's, and `total` is the least limit.
    plan: MemoryPlan | None = None
    obstacles: tuple[str, ...] = ()  # If nothing fits: the savings that the step does not allow.
    unbounded: tuple[str, ...] = ()  # The operations whose results may be larger than was counted.
    is_estimate: bool = False  # Whether XLA was not asked.

    def lines(self) -> list[str]:
        parts = {"weights": self.weights, "gradients": self.gradients}
        parts |= {"optimizer state": self.optimizer}
        sizes = [f"{name} {size_in_words(size)}" for name, size in parts.items()]
        if self.temporaries is not None:
            sizes.append(f"temporaries {size_in_words(self.temporaries)}")
        lines = [", ".join(sizes)]
        if self.total is not None:
            bound = "About" if self.unbounded or self.is_estimate else "At most"
            lines.append(f"{bound} {size_in_words(self.total)} at a time{self._verdict()}.")
        lines += [without_a_bound(self.unbounded)] if self.unbounded else []
        lines += self.obstacles
        lines += [str(self.plan)] if self.plan else []
        lines += [f"Sharded weights: {_listed(self.sharded)}"] if self.sharded else []
        for reason, names in self.replicated.items():
            lines.append(f"Not sharded, because {reason}: {_listed(names)}")
        return lines

    def _verdict(self) -> str:
        if self.limit is None:
            return ""
        if self.fits:
            return f", which fits the limit of {size_in_words(self.limit)}"
        return f". That does NOT fit {size_in_words(self.limit)}: the least limit is {self.total}"


def memory_of(engine: Engine, trains: bool, fitted: Fitted, asks_xla: bool | None) -> Memory:
    """If `asks_xla` is None, a step that has run is not compiled again for its figures."""
    memory, decision = _of_variables(engine, trains, fitted.program), fitted.decision
    planner = fitted.planner
    if asks_xla is None and fitted.is_in_use:
        usage = decision.usage or planner.estimated(decision.choice, with_temporaries=True)
    else:
        usage = (planner.estimated if asks_xla is False else planner.measured)(decision.choice)
    level = engine.sharding if sharding.is_wanted(engine) else Sharding.NONE
    total = fitted.room.resident + usage.peak
    least, advice = max(_LARGE_SHARE * total, _WORTH_ADVICE), []
    if sharding.is_possible(engine):
        for spelling, further in _SPELLINGS.items():
            if (saving := room.savings(engine).get(further)) and saving.bytes >= least:
                saved = size_in_words(saving.bytes)
                advice.append(f'`Options(shard="{spelling}")` would save {saved} on each device.')
    if (usage.temporaries or 0) / 2 >= least:
        advice += [*([] if fitted.room.is_asked_for else [_WITH_A_LIMIT]), *_by_precision(engine)]
    return dataclasses.replace(
        memory,
        advice=tuple(advice),
        temporaries=usage.temporaries,
        total=total,
        is_estimate=not usage.scales,
        limit=fitted.room.limit,
        fits=decision.fits,
        obstacles=() if decision.fits else tuple(fitted.obstacles()),
        unbounded=tuple(planner.unbounded),
        plan=dataclasses.replace(
            planner.describe(decision.choice),
            shards_optimizer=bool(level) and bool(memory.optimizer),
            shards_weights=level is Sharding.WEIGHTS,
        ),
    )


def with_breakdown(engine: Engine, trains: bool, error: MemoryLimitError) -> MemoryLimitError:
    sharded = ", with sharded variables," if engine.shards_unasked else ""
    message = f"{error}\nEach device{sharded} would hold:\n{_breakdown(engine, trains)}"
    return MemoryLimitError(message, error.least_limit)


@contextlib.contextmanager
def explaining_exhaustion(engine: Engine, trains: bool) -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        engine.model.reset_metrics()  # Their variables may be lost, and no file holds them.
        message = (
            "A device has run out of memory. Each holds:\n"
            f"{_breakdown(engine, trains, _WITH_A_LIMIT)}\n"
            f"`kxd.explain` can size the temporaries. TensorFlow says: {error.message}"
        )
        raise tf.errors.ResourceExhaustedError(None, None, message) from error


def _breakdown(engine: Engine, trains: bool, *advice: str) -> str:
    held = _of_variables(engine, trains, engine.tally.program).lines()
    cures = (*advice, *_by_precision(engine), "The temporaries shrink with the batch.")
    return "\n".join([*(f"  {line}" for line in held), *(f"  - {line}" for line in cures)])


def _of_variables(engine: Engine, trains: bool, program: Program | None) -> Memory:
    model, state = engine.model, optimizer_state(engine.model)
    routes = program.trace.recording.routes.values() if program else ()
    slices = {
        route.variable: route.gather_bytes or 0 for route in routes if route.route == "gather"
    }
    trained = model.trainable_weights if trains else []
    gradients = sum(slices.get(weight.path, bytes_of([weight])) for weight in trained)
    replicated, choose = collections.defaultdict(list), sharding.chooser(engine, engine.sharding)
    candidates = [*model.weights, *state] if sharding.shards_weights(engine) else state
    for variable in candidates if sharding.is_wanted(engine) else ():
        if variable.ndim and isinstance(reason := choose(variable), str):
            replicated[reason].append(variable.path)
    sizes = bytes_of(model.weights), gradients, bytes_of(state)
    sharded = tuple(weight.path for weight in model.weights if sharding.is_sharded(weight))
    return Memory(*sizes, dict(replicated), sharded)


def _by_precision(engine: Engine) -> list[str]:
    if any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers_of(engine.model)):
        return []
    return ['Mixed precision, as with "mixed_bfloat16", would about halve the temporaries.']


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
