"""Runs an operation on what a process's replicas share, such as Python or a log, only once.

One device would call a `tf.py_function` or write a summary once for each step, so the replicas do
too.
"""

import tensorflow as tf

from keras_xla_dist.core.graph import copying, marks, op_facts
from keras_xla_dist.core.partition import emitting, exchange, moves
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import REPLICATED, Source, Value
from keras_xla_dist.core.private.hooks import without_autograph

# These change a shared resource. Other operations read a table, or use a replica's own variable.
_CHANGE_A_RESOURCE = (
    *("LookupTableInsert", "LookupTableRemove", "LookupTableImport"),
    *("IteratorGetNext", "Queue", "Write", "FlushSummaryWriter"),
)


def is_effect(op: tf.Operation) -> bool:
    """Returns whether `op` has a side effect on something that the replicas share."""
    has_resource = any(tensor.dtype == tf.resource for tensor in op.inputs)
    return op_facts.is_stateful(op.type) and (
        not has_resource or op.type.startswith(_CHANGE_A_RESOURCE)
    )


def run_once(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Runs `op` once in each process, on whole inputs, and gives all replicas the first's results.

    Under `loss_is_scaled`, it runs on every replica instead.
    """
    if builder.has_local_sizes:  # The step asks to be run for each replica.
        values = emitting.run_whole(builder, op, inputs)
    else:
        tensors = [moves.whole(builder, value) for value in inputs]
        if op.type.startswith("Write") and op.type.endswith("Summary"):
            _on_first_replica(builder, op, tensors)
            return []
        if op.outputs:
            tensors = list(map(builder.require_agreement, tensors))
        copy = copying.copy_op(op, tensors)
        if len(builder.replicas.devices) > 1:
            marks.attach(copy, marks.Once())
        pairs = zip(copy.outputs, op.outputs, strict=True)
        values = [emitting.describe(*pair, REPLICATED, Source.BATCH) for pair in pairs]
    # Python may answer each process differently, and one device would have one answer.
    return [
        emitting.describe(
            exchange.from_first(builder, value.tensor, "results of the host"),
            recorded,
            REPLICATED,
            Source.BATCH,
        )
        if value.placement is REPLICATED and value.dtype not in (tf.resource, tf.variant)
        else value
        for value, recorded in zip(values, op.outputs, strict=True)
    ]


def _on_first_replica(builder: Builder, op: tf.Operation, tensors: list[tf.Tensor]) -> None:
    """Runs `op` only on replica 0 of the whole job, since the workers may write to one folder."""

    def write() -> tf.Tensor:
        with tf.control_dependencies([copying.copy_op(op, tensors)]):
            return tf.constant(True)

    tf.cond(builder.is_first(), without_autograph(write), lambda: tf.constant(False))
