"""Decides whether batch norm uses each replica's own rows or the global batch.

Where it uses a replica's own rows, the moving statistics are still pooled over all replicas.
"""

import tensorflow as tf

from keras_xla_dist.core.config import ENOUGH_ROWS, NormChoice, StepConfig
from keras_xla_dist.core.graph import bodies, op_facts
from keras_xla_dist.core.partition import emitting, exchange, moves, per_replica
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.values import REPLICATED, Source, Value, WrongAssumption


def choose(config: StepConfig) -> NormChoice:
    """Makes the first choice, from what is known before the step is partitioned."""
    if (option := config.options.batch_norm) != "auto":
        return NormChoice(option == "global", f'of `Options(batch_norm="{option}")`')
    if config.has_few_rows:
        return NormChoice(True, f"a replica may have fewer than {ENOUGH_ROWS} rows")
    return NormChoice(False, f"each has {ENOUGH_ROWS} or more, and no rows meet in the loss")


class Norm(per_replica.Scope):
    """Holds the rules for one call of a batch norm layer.

    If the layer uses the global batch, its operations are partitioned like any others.
    """

    def __init__(self, corrects_itself: bool) -> None:
        super().__init__(has_state=corrects_itself)
        self.corrects_itself = corrects_itself  # By its moving statistics, as `renorm` does.

    def open(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        if builder.assumed.norm.is_global:
            self._split = None
            return inputs
        if self.corrects_itself and _is_our_choice(builder):
            raise WrongAssumption(norm=NormChoice(True, "a layer has `renorm`"))
        return super().open(builder, op, inputs)

    def leave(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        results = super().leave(builder, op, inputs)
        if self._split and not builder.at.is_backward:
            builder.normalised += [value.tensor for value in results]
        return results

    def enter(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        results = super().enter(builder, op, inputs)
        if self._split and builder.at.is_backward:
            builder.norms_upstream += [value.tensor for value in results]
        return results

    def pool(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        """Combines the replicas' means and variances into those of the global batch.

        The inputs are a mean and a variance, each times a factor, then the number of values that
        they cover, and the factor.
        """
        if self._split is None:
            return inputs
        # Squares of the means would cancel in float32.
        mean, variance, count, factor = (
            tf.cast(moves.whole(builder, v), "float64") for v in inputs
        )
        squares = variance + tf.math.divide_no_nan(mean**2, factor)
        terms = [self._if_busy(builder, term) for term in (count * mean, count * squares, count)]
        *totals, count = exchange.all_sum(builder, terms, "moving statistics")
        mean, squares = (tf.math.divide_no_nan(total, count) for total in totals)
        pooled = mean, tf.maximum(squares - tf.math.divide_no_nan(mean**2, factor), 0)
        return [
            emitting.describe(tf.cast(tensor, output.dtype), output, REPLICATED, Source.BATCH)
            for tensor, output in zip(pooled, op.outputs, strict=False)
        ] + inputs[2:]


def check(builder: Builder) -> None:
    """Restarts the pass with global batch norm if the choice was automatic and rows interact.

    It is called once the whole step is partitioned. Rows interact in a contrastive loss, for
    example.
    """
    if builder.normalised and _is_our_choice(builder) and _do_rows_meet(builder):
        raise WrongAssumption(norm=NormChoice(True, "rows meet in the loss"))


def _is_our_choice(builder: Builder) -> bool:
    return builder.config.options.batch_norm == "auto"


def _do_rows_meet(builder: Builder) -> bool:
    """Returns whether an exchange lies between a layer's own rows and their gradient.

    A loss could then tell the replicas apart by their statistics, and learn from that.
    """
    if any(tensor.graph is not builder.graph for tensor in builder.normalised):
        return True  # It cannot be followed out of a branch or a loop.

    def has_values(tensor: tf.Tensor) -> bool:
        return tensor.op.type not in op_facts.MEASUREMENTS

    normalised = set(map(id, builder.normalised))
    exchanged = [
        source
        for tensor in op_facts.ancestors(builder.norms_upstream, has_values)
        if bodies.has_exchange(tensor.op)
        for source in tensor.op.inputs
    ]
    return any(id(tensor) in normalised for tensor in op_facts.ancestors(exchanged, has_values))
