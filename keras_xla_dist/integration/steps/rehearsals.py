"""Plans a training step as it would run with sharded variables, before any variable is sharded.

`explain` and `fit` both decide here, so they agree, and a limit that is refused changes nothing.
"""

import contextlib
from collections.abc import Iterator

from keras_xla_dist.core.partition.values import CannotShard
from keras_xla_dist.core.run.fitting import Fitted
from keras_xla_dist.errors import MemoryLimitError
from keras_xla_dist.integration.data import batches
from keras_xla_dist.integration.data.batches import Batch
from keras_xla_dist.integration.engine import Engine, Sharding
from keras_xla_dist.integration.state import memory, room, sharding
from keras_xla_dist.integration.steps.log import StepLog
from keras_xla_dist.integration.steps.padding import Padding
from keras_xla_dist.integration.steps.runner import runner_for


@contextlib.contextmanager
def rehearsed(
    engine: Engine,
    kind: str,
    batch: Batch,
    level: Sharding | None = None,
    log: StepLog | None = None,
    limit: int | None = None,
    asks_xla: bool = True,
    job_steps: int | None = None,
) -> Iterator[tuple[Engine, Fitted, Padding | None]]:
    """Yields an engine at the sharding that `batch` needs, the step's plan, and its padding.

    Args:
        level: The sharding to start from, if more than the engine's own is known to be needed.
        limit: A memory limit that overrides the model's own.
        job_steps: If given, padding is skipped as a job of so many steps would skip it.
    """
    tensors = batches.step_tensors(batch, engine.replicas)
    while True:
        with sharding.pretending(engine, level or engine.sharding) as view:
            try:
                runner = runner_for(view, kind, log)
                driver, padding = runner.traces.preview(batch), None
            except CannotShard as error:
                sharding.recover(view, error, engine)
                level = level if engine.may_shard else None
                continue
            if job_steps:
                driver, padding = runner.skipper.preview(batch, driver, job_steps)
            fitted = driver.preview(tensors, room.room_for(view, kind == "train", limit), asks_xla)
            if not fitted.decision.saving:
                if padding and padding.is_skipped and fitted.decision.choice.rows is None:
                    padding = Padding(False, padding.real_share, "the pieces do not fit the memory")
                yield view, fitted, padding
                return
            level = room.level_for(view, fitted.decision.saving)


def make_room(engine: Engine, batch: Batch, saving: int, log: StepLog) -> None:
    """Shards as much as the step needs to fit, or raises. All workers must call it together."""
    level = room.level_for(engine, saving)
    with rehearsed(engine, "train", batch, level, log) as (view, fitted, _):
        error = fitted.refusal()
        own = (
            error.least_limit if error else 0,
            str(memory.with_breakdown(view, True, error)) if error else "",
            int(view.sharding),
        )
    outcomes = engine.team.gather_json(own, "sharding") if engine.has_peers else [own]
    least_limit, refusal, _ = max(outcomes)
    if refusal:
        room.give_back(engine)
        raise MemoryLimitError(refusal, least_limit)
    if (level := Sharding(max(needed for *_, needed in outcomes))) > engine.sharding:
        room.save(engine, level, log.notices)
