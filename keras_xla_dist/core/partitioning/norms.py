"""Decides whose rows batch norm normalises, and pools the replicas' statistics."""

import tensorflow as tf

from keras_xla_dist.core import op_facts
from keras_xla_dist.core.partitioning import emitting, exchange, moves, per_replica
from keras_xla_dist.core.partitioning.site import Site
from keras_xla_dist.core.partitioning.values import (
    LOCAL,
    REPLICATED,
    NeedsGlobalNorm,
    Source,
    Value,
)
from keras_xla_dist.core.planning.flow import exchanges_within
from keras_xla_dist.core.setting import ENOUGH_ROWS, NormChoice, Setting


def choose(setting: Setting) -> NormChoice:
    """Goes by what is known before the step is partitioned."""
    if (option := setting.options.batch_norm) != "auto":
        return NormChoice(option == "global", f'of `Options(batch_norm="{option}")`')
    if setting.has_few_rows:
        return NormChoice(True, f"a replica may have fewer than {ENOUGH_ROWS} rows")
    return NormChoice(False, f"each has {ENOUGH_ROWS} or more, and no rows meet in the loss")


class Norm(per_replica.Scope):
    """One call of a layer. Where the choice is global, its operations are like any others."""

    def __init__(self, corrects_itself: bool) -> None:
        super().__init__()
        self.corrects_itself = corrects_itself  # By its moving statistics, as `renorm` does.

    def open(self, site: Site, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        if self.corrects_itself and not site.norm.is_global and _is_our_choice(site):
            raise NeedsGlobalNorm("a layer has `renorm`")
        if site.norm.is_global:
            self._split = None
            return inputs
        return super().open(site, op, inputs)

    def leave(self, site: Site, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        results = super().leave(site, op, inputs)
        if self._split and not site.is_backward:
            site.normalised += [value.tensor for value in results]
        return results

    def enter(self, site: Site, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        results = super().enter(site, op, inputs)
        if self._split and site.is_backward:
            site.norms_upstream += [value.tensor for value in results]
        return results

    def pool(self, site: Site, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        """Takes a mean and a variance, each times a factor, and how many values they are of."""
        if inputs[0].placement is not LOCAL:
            return inputs
        assert self._split is not None
        # Squares of the means would cancel in float32.
        mean, variance, count, factor = (
            tf.cast(moves.move(site, value, LOCAL), tf.float64) for value in inputs
        )
        squares = variance + tf.math.divide_no_nan(mean**2, factor)
        terms = [count * mean, count * squares, count]
        terms = [exchange.only_if(self._split.blocks.is_real, term) for term in terms]
        *totals, count = exchange.all_sum(site, terms, "moving statistics")
        mean, squares = (tf.math.divide_no_nan(total, count) for total in totals)
        pooled = mean, tf.maximum(squares - tf.math.divide_no_nan(mean**2, factor), 0)
        return [
            emitting.describe(tf.cast(tensor, output.dtype), output, REPLICATED, Source.BATCH)
            for tensor, output in zip(pooled, op.outputs, strict=False)
        ] + inputs[2:]


def check(site: Site) -> None:
    """Follows the pass."""
    if _is_our_choice(site) and _do_rows_meet(site):
        raise NeedsGlobalNorm("rows meet in the loss")


def _is_our_choice(site: Site) -> bool:
    return site.setting.options.batch_norm == "auto"


def _do_rows_meet(site: Site) -> bool:
    """Whether an exchange lies between a layer's own rows and their gradient.

    A loss could then tell the replicas apart by their statistics, and learn from that.
    """
    if any(tensor.graph is not site.graph for tensor in site.normalised):
        return True  # It cannot be followed out of a branch or a loop.

    def has_values(tensor: tf.Tensor) -> bool:
        return tensor.op.type not in op_facts.MEASUREMENTS

    normalised = set(map(id, site.normalised))
    exchanged = [
        source
        for tensor in op_facts.ancestors(site.norms_upstream, has_values)
        if exchanges_within(tensor.op)
        for source in tensor.op.inputs
    ]
    return any(id(tensor) in normalised for tensor in op_facts.ancestors(exchanged, has_values))
