"""Keeps variables equal on all replicas, and metrics equal to one device's."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_xla_dist.core import op_facts
from keras_xla_dist.core.replicas import distributed_variable
from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.core.tracing import exchange, reductions
from keras_xla_dist.core.tracing.session import Session, eagerly

_METRICS = "metrics"


class VariableWatch:
    """Sees every use of a variable in a trace over several replicas."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._pooled: dict[int, tf.Variable] = {}
        self._written_in_body: list[tf.Tensor] = []
        self._is_finishing = False

    def before_use(self, op_type: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments with which to make an operation on `arguments["resource"]`."""
        session = self._session
        if self._is_finishing:
            return arguments
        handle = session.lineage.source(arguments["resource"])
        is_summed_on_read = _is_summed_on_read(distributed_variable(handle))
        if not session.is_like_one_device:
            if is_summed_on_read:
                session.lineage.diverge(handle)
            return arguments
        if is_summed_on_read and id(handle) not in self._pooled:
            self._pool(handle)
        if op_type not in op_facts.VARIABLE_ASSIGNMENTS or not session.in_lockstep():
            return arguments
        value = reductions.global_count(session, tf.convert_to_tensor(arguments["value"]))
        if session.lineage.varies(value) and (is_summed_on_read or session.replicas.share(handle)):
            session.has_inexact_metrics = True
            before = None
            if op_type == "AssignVariableOp":
                before = tf.raw_ops.ReadVariableOp(resource=handle, dtype=value.dtype)
            value = reductions.settle(session, value, _METRICS, before)
        return {**arguments, "value": value}

    def after_op(self, op: tf.Operation) -> None:
        """Notes the variables that `op` may leave different on each replica."""
        session, lineage = self._session, self._session.lineage
        if op.type in op_facts.CONTROL_FLOW:
            # Where a branch or a loop depends on the batch, so does whether it writes.
            deciding = op.inputs[:1] if op.type in op_facts.BRANCHES else op.inputs
            if any(map(lineage.varies, deciding)):
                for handle in self._written_in_body:
                    lineage.diverge(handle)
            if session.in_lockstep():
                self._written_in_body.clear()
        elif _writes_a_resource(op):
            handle = lineage.source(op.inputs[0])
            if any(map(lineage.varies, op.inputs[1:])):
                lineage.diverge(handle)
            elif not session.in_lockstep():
                self._written_in_body.append(handle)

    def finish(self) -> None:
        """Ends the step with the writes that make the replicas agree again."""
        session = self._session
        for handle in session.lineage.diverged():
            variable = distributed_variable(handle)
            if variable is None or id(handle) in session.private_variables:
                continue
            if session.is_like_one_device or not _is_summed_on_read(variable):
                copy = variable.values[0]
                copy.assign(exchange.agree(session, copy.read_value(), "per-replica state"))
        self._is_finishing = True
        is_first = tf.equal(session.layout.replica_id, 0)
        for copy in self._pooled.values():
            kept = tf.where(is_first, copy.read_value(), tf.zeros((), copy.dtype))
            copy.assign(kept, read_value=False)

    def _pool(self, handle: tf.Tensor) -> None:
        """Gives every replica a metric's whole state for the length of the step.

        Outside a step TensorFlow reads the sum of the copies, so `finish` leaves the state with
        the first replica.
        """
        copy = self._pooled[id(handle)] = distributed_variable(handle).values[0]
        with self._session.graph.as_default():
            (total,) = exchange.all_sum(self._session, [copy.read_value()], _METRICS, idle_too=True)
            copy.assign(total, read_value=False)


def aggregated(session: Session, variable: tf.Variable, value: Any) -> Any:
    """Applies a variable's own aggregation to a value that a replica writes to it."""
    aggregation = variable.aggregation
    if (
        value is None
        or session.is_like_one_device
        or aggregation == tf.VariableAggregation.NONE
        or isinstance(variable, tf_private.SyncOnReadVariable)
        or isinstance(value, tf.IndexedSlices)
    ):
        return value
    value = tf.convert_to_tensor(value, variable.dtype)
    if aggregation == tf.VariableAggregation.SUM:
        return exchange.sum_or_multiply(session, [value], "variable updates")[0]
    if not session.lineage.varies(value):
        return value
    stacked = exchange.stack_replicas(session, value, "variable updates")
    return tf.reduce_mean(stacked, 0) if aggregation == tf.VariableAggregation.MEAN else stacked[0]


def create_outside_trace(session: Session, create: Callable[..., Any], **arguments: Any) -> Any:
    """A variable creator that makes a step's new variables at once, as eager code would."""
    value = arguments["initial_value"]
    session.made_variables |= not tf.executing_eagerly()
    with eagerly(session.replicas):
        if tf.is_symbolic_tensor(value):
            arguments["initial_value"] = _evaluate(value)
        return create(**arguments)


def _evaluate(tensor: tf.Tensor) -> Any:
    value = tf.get_static_value(tensor)
    if value is not None:
        return tf.constant(value, tensor.dtype)

    def lifted() -> tf.Tensor:
        return tf_private.lift_to_graph([tensor], tf.compat.v1.get_default_graph())[tensor]

    return tf.function(lifted, autograph=False)()


def _writes_a_resource(op: tf.Operation) -> bool:
    takes_resource = bool(op.inputs) and op.inputs[0].dtype == tf.resource
    return takes_resource and op.type not in op_facts.VARIABLE_READS and op.type != "Identity"


def _is_summed_on_read(variable: Any) -> bool:
    return (
        isinstance(variable, tf_private.SyncOnReadVariable)
        and variable.aggregation == tf.VariableAggregation.SUM
    )
