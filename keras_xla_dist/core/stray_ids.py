"""Notices embedding ids that are out of range, which XLA clamps without a word.

Each replica keeps the extremes of the ids that it has looked up, on its own device. Python reads
them now and then, so no step waits for them.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core import findings
from keras_xla_dist.core.planning import flow
from keras_xla_dist.core.replicas import held_by, is_variable
from keras_xla_dist.core.tf_private import tf_private

_KEEP_A_TABLE = frozenset({"Identity", "Cast", "AddV2"})  # The sum is LoRA's.


@dataclasses.dataclass(frozen=True)
class _Lookup:
    owner: str
    ids: tf.Tensor
    lowest: int
    rows: int


class IdWatch:
    """Adds `outputs` to a graph. Their values are to be passed to `record`."""

    def __init__(self, graph: Any, layer_scopes: Mapping[str, str], devices: Sequence[str]) -> None:
        handles = {id(inner): outer for outer, inner in graph.captures}
        found = (_lookup(op, layer_scopes, handles) for op in graph.get_operations() if devices)
        self._lookups = [lookup for lookup in found if lookup]
        self.outputs: list[tf.Tensor] = []
        self._records: dict[str, tf.Tensor] = {}
        if not self._lookups:
            return
        with graph.as_default(), tf.name_scope("id_check"):
            ids = [tf.cast(tf.reshape(lookup.ids, [-1]), tf.int64) for lookup in self._lookups]
            self.outputs = [tf.stack([[-tf.reduce_min(i, 0), tf.reduce_max(i, 0)] for i in ids])]
        for device in devices:
            with tf.init_scope(), tf.device(device):
                zeros = tf.zeros(self.outputs[0].shape, tf.int64)
                # Not a `tf.Variable`, which a strategy would mirror, and broadcast to its workers.
                handle = tf.raw_ops.VarHandleOp(
                    dtype=tf.int64, shape=zeros.shape, shared_name=tf_private.anonymous_name()
                )
                tf.raw_ops.AssignVariableOp(resource=handle, value=zeros)
                self._records[device] = handle

    def record(self, device: str, values: Sequence[tf.Tensor]) -> None:
        for extremes in values:
            with tf.device(device):
                tf.raw_ops.ResourceScatterMax(
                    resource=self._records[device],
                    indices=list(range(len(self._lookups))),
                    updates=extremes,
                )

    def complaints(self) -> dict[str, str]:
        """Returns a message for each table that has had an id out of range."""
        found = {}
        for handle in self._records.values():
            with tf.init_scope():
                extremes = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64).numpy()
            for lookup, (below, highest) in zip(self._lookups, extremes, strict=True):
                if highest >= lookup.rows or -below < lookup.lowest:
                    found[lookup.owner] = (
                        f"{lookup.owner} was given the id "
                        f"{highest if highest >= lookup.rows else -below}, which is outside its "
                        f"table's range of [0, {lookup.rows}). XLA reads the nearest row instead, "
                        "where TensorFlow on a CPU raises. Make the table (`input_dim`) larger "
                        "than the largest id, or map unknown ids to a row of their own."
                    )
        return found


def _lookup(
    op: tf.Operation, layer_scopes: Mapping[str, str], handles: Mapping[int, tf.Tensor]
) -> _Lookup | None:
    """Describes `op` if it is the user's own lookup of rows in a variable."""
    if op.type not in ("ResourceGather", "GatherV2") or op.get_attr("batch_dims"):
        return None
    layer = findings.layer_of(op.name, layer_scopes)
    if op.name.startswith("gradient") or not (layer or "embedding_lookup" in op.name):
        return None
    rows = _rows_of_table(op, handles)
    if rows is None:
        return None
    owner = f"Layer '{layer}'" if layer else f"The lookup '{op.name}'"
    ids = op.inputs[1]
    if ids.op.type == "SelectV2" and _tests_sign(ids.op.inputs[0].op, ids.op.inputs[2]):
        return _Lookup(owner, ids.op.inputs[2], -rows, rows)  # Negative ids count from the end.
    return _Lookup(owner, ids, 0, rows)


def _rows_of_table(gather: tf.Operation, handles: Mapping[int, tf.Tensor]) -> int | None:
    table = source = gather.inputs[0]
    if gather.type == "ResourceGather":
        handle = handles.get(id(flow.resolve(table, {})))
        if handle is None or not is_variable(handle):
            return None
        return tf.TensorShape(held_by(handle).shape)[0]
    while source.op.type in _KEEP_A_TABLE:
        source = source.op.inputs[0]
    is_table = source.op.type == "ReadVariableOp" and tf.get_static_value(gather.inputs[2]) == 0
    return table.shape[0] if is_table else None


def _tests_sign(op: tf.Operation, ids: tf.Tensor) -> bool:
    return op.type == "Less" and op.inputs[0] is ids and tf.get_static_value(op.inputs[1]) == 0
