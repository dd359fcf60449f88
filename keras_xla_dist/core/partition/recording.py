"""Defines `Recording`: a one-device step, with what the partitioner needs to know about it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_xla_dist.core.config import Route, StepConfig
from keras_xla_dist.core.partition.values import Holding
from keras_xla_dist.core.private.tf_private import tf_private

# An attribute, unlike a mark, survives in a function that the step traces and then calls.
_NOTE = "_kxd_note"


class Masked(NamedTuple):
    """Holds tensors of static size that can replace what a step computes from a mask's picks."""

    stand_ins: Mapping[int, tf.Tensor]  # By the ids of the recorded tensors that they replace.
    repeats_products: bool  # Whether it multiplies matrices at positions that are not picked.


@dataclasses.dataclass(eq=False)
class Recording:
    """A recording is the graph of a step as one device would run it, with notes on it."""

    config: StepConfig
    graph: Any
    knows_rows: bool  # The step has seen the global batch's size as a number.
    result: Any = None
    # The operations under the tapes of `loss_is_scaled`, and those that compute gradients.
    scaled_ops: set[tf.Operation] = dataclasses.field(default_factory=set)
    backward_ops: set[tf.Operation] = dataclasses.field(default_factory=set)
    # The operations with which the gradient of a batched gather numbers the places within each row.
    within_row_ops: set[tf.Operation] = dataclasses.field(default_factory=set)
    # The operations of each `tf.recompute_grad` block. Inner blocks come first.
    recomputed_blocks: list[set[tf.Operation]] = dataclasses.field(default_factory=list)
    selections: Sequence[Masked] = ()
    holdings: dict[int, Holding] = dataclasses.field(default_factory=dict)  # By a handle's id.
    routes: dict[str, Route] = dataclasses.field(default_factory=dict)
    steps_per_update: int = 1
    has_batch_norm: bool = False  # Only layers that could use a replica's own rows count.
    layer_scopes: dict[str, str] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    _rules: list[Any] = dataclasses.field(default_factory=list)
    _taking_shards: set[int] = dataclasses.field(default_factory=set)  # Places among the rules.

    def note(
        self, tensors: Sequence[Any], rule: Any, takes_shards: bool = False
    ) -> list[tf.Tensor]:
        """Returns `tensors` through a note, an identity at which the partitioner applies `rule`.

        Unless the rule `takes_shards`, blocks of sharded variables are gathered for it.
        """
        if not tensors:
            return []
        outputs = tf.raw_ops.IdentityN(input=list(map(tf.convert_to_tensor, tensors)), name="note")
        tf_private.set_attr.of(outputs[0].op)(_NOTE, tf.compat.v1.AttrValue(i=len(self._rules)))
        self._taking_shards.update([len(self._rules)] if takes_shards else [])
        self._rules.append(rule)
        return list(outputs)

    def noted_rule(self, op: tf.Operation) -> Any:
        """Returns the rule of `op` if it is a note, and otherwise None."""
        is_note = op.type == "IdentityN" and _NOTE in op.node_def.attr
        return self._rules[op.get_attr(_NOTE)] if is_note else None

    def takes_shards(self, op: tf.Operation) -> bool:
        return bool(self.noted_rule(op)) and op.get_attr(_NOTE) in self._taking_shards
