"""Keeps the workers' weights and optimizer state equal, whatever user code does between steps.

Each worker notes which variables it writes, and adds a checksum of them to a message that the
workers exchange anyway. Only if the checksums differ do they compare those variables, and take the
values of the chief (rank 0).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.comm import link
from keras_xla_dist.core.comm.channel import Load
from keras_xla_dist.core.comm.collectives import HOST, in_own_thread
from keras_xla_dist.core.comm.team import Team
from keras_xla_dist.core.comm.transport import Transport
from keras_xla_dist.core.partition.trace import Trace
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import distributed_variable
from keras_xla_dist.core.variables import deferred_sums
from keras_xla_dist.core.variables.sharded import ShardedVariable
from keras_xla_dist.errors import WorkerError
from keras_xla_dist.integration import writes
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.parts import generators_of, optimizers_of

# Sends flags to the other workers, and returns whether any worker has each.
Send = Callable[[Sequence[bool]], list[bool]]
# A worker that sends this alone meets the others' step, and all raise an error that quotes it.
_TOPIC = (
    "variables that only some workers have loaded or assigned just before a step (do that on all "
    "workers, or in `on_train_batch_end` rather than `on_train_batch_begin`)"
)
_BITS = 32


def ride_with(engine: Engine, send: Send, flags: Sequence[bool] = ()) -> list[bool]:
    """Sends `flags` with a checksum of this worker's changes, and aligns workers that differ.

    Returns whether any worker has set each flag. All workers must call it.
    """
    changes = engine.changes
    digest = 0 if changes.doubts_all else changes.digest()
    ones = [bool(digest >> bit & 1) for bit in range(_BITS)]
    # The digests differ where one worker has a one and another a zero.
    answers = send([*ones, *(not one for one in ones), changes.doubts_all, *flags])
    differ = any(answers[bit] and answers[_BITS + bit] for bit in range(_BITS))
    if differ or answers[2 * _BITS]:
        align(engine)
    changes.forget()
    return answers[2 * _BITS + 1 :]


def before_step(engine: Engine, trace: Callable[[], Any] | None = None) -> None:
    """Aligns the variables written since the last message. `trace` records a training step."""
    changes = engine.changes
    if changes.is_due or changes.has_news:
        changes.survey(engine.model)
        ride_with(engine, functools.partial(engine.team.any, topic=_TOPIC))
    link.measure(engine.replicas, engine.options)
    if trace and changes.awaits_trace:
        trace()
        align(engine, is_traced=True)


def before_step_in_graph(engine: Engine, trace: Callable[[], Any]) -> tf.Tensor:
    """Aligns the workers when the user's graph is first traced. Later runs only compare them.

    Python that waited for the others inside a running graph would hold the thread which they need.
    """
    changes = engine.changes
    if not changes.has_step_in_graph:
        changes.has_step_in_graph = changes.is_due = True
        link.measure(engine.replicas, engine.options)
        trace()
        in_own_thread(lambda: before_step(engine, lambda: None))

    def news() -> bytes:
        return f"{_TOPIC}, with checksum {changes.digest()}".encode() if changes.has_news else b""

    def forget() -> bool:
        changes.forget()
        return True

    def compare() -> tf.Tensor:
        loads = [Load([tf.zeros([1])])] * len(engine.replicas.devices)
        received = Transport(engine.replicas, engine.options).exchange(loads, subject + "\n")
        with tf.control_dependencies(tf.nest.flatten(received)):
            return tf.ensure_shape(tf.numpy_function(forget, [], tf.bool), [])

    with tf.device(HOST):
        subject = tf.ensure_shape(tf.numpy_function(news, [], tf.string), [])
        return tf.cond(tf.equal(subject, ""), lambda: tf.constant(True), compare)


def align(engine: Engine, is_traced: bool = False) -> None:
    """Gives every worker the chief's value of each variable that any may have changed."""
    changes, team = engine.changes, engine.team
    changes.survey(engine.model)
    unbuilt = not is_traced and not all(o.built for o in optimizers_of(engine.model))
    own: dict[str, Any] = {
        "sizes": changes.sizes,
        "places": changes.places(),
        "loaded": changes.has_loaded,
        "doubts": changes.doubts_all,
        "awaits": unbuilt or engine.holds_optimizer_state,
    }
    reports = team.gather_json(own, "changes")
    team.require_same({"numbers of weights and optimizers": [own["sizes"][0], len(own["sizes"])]})
    # An optimizer that only some have built must wait until the step has built it on all.
    is_even = [len(set(sizes)) == 1 for sizes in zip(*(r["sizes"] for r in reports), strict=True)]
    doubts_all = any(report["doubts"] for report in reports)
    changed = {tuple(place) for report in reports for place in report["places"]}
    if changes.awaits_trace:
        changed |= {place for place in changes.variables if place[0]}
    chosen = {
        place: variable
        for place, variable in changes.variables.items()
        if is_even[place[0]] and (doubts_all or place in changed)
    }
    # What the chief has assigned replaces the others' shares of a sum, and is not added to them.
    deferred_sums.forget(chosen[p] for p in map(tuple, reports[0]["places"]) if p in chosen)
    deferred_sums.settle(chosen.values())
    variables = [*chosen.values(), *(_seeds(engine) if doubts_all else ())]
    differ = _differ(team, variables)
    unequal = [place for place, differs in zip(chosen, differ, strict=False) if differs]
    _object_to_lost_changes(engine, reports, unequal)
    for variable, differs in zip(variables, differ, strict=True):
        if isinstance(variable, ShardedVariable):
            (variable.align if differs else variable.forget_assignment)()
        elif differs:
            for copy, value in zip(
                variable.values, chiefs(engine, variable.values[0]), strict=True
            ):
                copy.assign(value)
    changes.awaits_trace = not all(is_even) or any(report["awaits"] for report in reports)
    changes.forget()


def _differ(team: Team, variables: list[Any]) -> list[bool]:
    sums = in_own_thread(lambda: team.gather_json(list(map(writes.checksum, variables)), "sums"))
    return [len(set(column)) > 1 for column in zip(*sums, strict=False)]


class FirstComparison:
    """Refuses a custom loop's first step on weights that differ between the workers.

    It cannot copy the chief's weights, because it does not know what else belongs to the model.
    """

    def __init__(self) -> None:
        self._compared: set[int] = set()

    def check(self, trace: Trace) -> None:
        replicas = trace.config.replicas
        if replicas.worker_count == 1:
            return
        weights = [weight for weight in _weights_of(trace) if id(weight) not in self._compared]
        if not weights:
            return
        team = Team(replicas.worker_count, replicas.worker_index, trace.config.options.timeout)
        for weight, differs in zip(weights, _differ(team, weights), strict=False):
            if differs:
                raise WorkerError(
                    f"The workers' values of '{weight.name}' differ before the first step that "
                    "uses it. Load or assign the same weights on all workers."
                )
        for weight in weights:
            if isinstance(weight, ShardedVariable):
                weight.forget_assignment()
        self._compared.update(map(id, weights))


def _weights_of(trace: Trace) -> list[Any]:
    """Returns the weights that a step uses, including frozen ones.

    It returns an empty list for a step that one worker might run alone.
    """
    operations = trace.graph.get_operations()
    written = {id(handle) for op in operations for handle in tf_private.resource_accesses(op)[1]}
    weights, needs_all = [], False
    for outer, inner in trace.graph.captures:
        variable = distributed_variable(outer)
        is_sharded = isinstance(variable, ShardedVariable)
        if variable is not None and (variable.trainable or is_sharded):
            weights.append(variable)
            needs_all |= is_sharded or id(inner) in written
    return weights if needs_all else []


def share_learning_rates(engine: Engine) -> None:
    """Copies the chief's learning rates to the other workers, after a load or an assignment.

    Otherwise the comparison of the workers' set-ups would take such a rate for a difference.
    """
    changes = engine.changes
    variables = (v for optimizer in optimizers_of(engine.model) for v in optimizer.variables)
    rates = [variable for variable in variables if variable.name == "learning_rate"]
    own = changes.has_loaded, [(float(rate.numpy()), changes.has_written(rate)) for rate in rates]
    loaded, everyones = zip(*engine.team.gather_json(own, "learning rates"), strict=True)
    for rate, (value, is_written) in zip(rates, everyones[0], strict=False):
        if (is_written or any(loaded)) and not engine.team.is_chief:
            rate.assign(value)


def chiefs(engine: Engine, tensor: Any) -> list[tf.Tensor]:
    """Broadcasts the chief's tensor to each local replica. Others pass one of the same spec."""
    # The chief's first replica adds its value, and all the others add zero.
    wire = tf.float64 if tensor.dtype == tf.float64 else tf.float32
    value = tf.cast(tensor, wire if tensor.dtype.is_floating else tf.int64)
    parts = [tf.zeros_like(value)] * len(engine.replicas.devices)
    if engine.team.is_chief:
        parts[0] = value
    totals = Transport(engine.replicas, engine.options).sum(parts)
    return [tf.cast(total, tensor.dtype) for total in totals]


def _seeds(engine: Engine) -> list[Any]:
    generators: list[keras.random.SeedGenerator] = generators_of(engine.model)
    values = (generator.state.value for generator in (engine.step_generator, *generators))
    return [value for value in values if isinstance(value, tf_private.DistributedVariable)]


def _object_to_lost_changes(engine: Engine, reports: list[Any], unequal: list[Any]) -> None:
    """Raises or warns before the chief's untouched values overwrite another worker's changes."""
    chief, own = reports[0], reports[engine.team.index]
    if chief["loaded"]:
        return
    if unequal and (loaders := [i for i, report in enumerate(reports) if report["loaded"]]):
        raise WorkerError(
            f"Worker {loaders[0]} has loaded weights that the chief has not, and the chief's "
            "would replace them. Call `load_weights` on all workers, or on the chief alone."
        )
    lost = set(unequal) & set(map(tuple, own["places"])) - set(map(tuple, chief["places"]))
    # An optimizer's variables count as written when they are new.
    if lost := {place for place in lost if not (place[0] and engine.changes.awaits_trace)}:
        engine.notices.warn(
            f"'{engine.changes.variables[min(lost)].name}' was assigned on this worker but not on "
            "the chief, whose value replaces it. Assign it on all workers, or on the chief alone.",
            UserWarning,
        )
