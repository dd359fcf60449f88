"""Warns of a loss whose scaling does not match `Options.loss_is_scaled`.

It looks in the recorded graph for a division of the loss by the number of replicas.
"""

import tensorflow as tf

from keras_xla_dist.core.config import WrittenFor
from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.record.recorder import Recorder

_DIVISIONS = "RealDiv", "DivNoNan"


def check(recorder: Recorder, loss: tf.Tensor) -> None:
    """Warns, or raises, if `loss` seems to be divided by the number of replicas by mistake.

    It also warns if `loss_is_scaled` is set and the loss looks like a plain mean.
    """
    count = recorder.replicas.count
    if recorder.config.written_for is WrittenFor.SCALED_LOSS:
        scalars = op_facts.ancestors([loss], lambda tensor: tensor.shape.rank == 0)
        is_divided = any(op_facts.scales_by(scalar.op, 1 / count) for scalar in scalars)
        has_mean = any(
            scalar.op.type == "Mean" and not op_facts.is_static(scalar.op.inputs[0])
            for scalar in scalars
        )
        if has_mean and not is_divided and not recorder.replica_count_was_read:
            recorder.warn(
                "`Options(loss_is_scaled=True)` is set, but the loss looks like a plain mean over "
                "a replica's rows, which makes the gradients too large. Remove the option, or "
                "divide the loss by the number of replicas."
            )
    elif recorder.config.written_for is WrittenFor.ONE_DEVICE and _is_a_mean_over(loss, count):
        if recorder.options.loss_is_scaled:
            raise ValueError(
                "The step needs the batch's size as a number, so it runs as on one device, but it "
                f"divides its loss by the constant {count}. Use `tf.shape(x)[0]`, or read "
                "`num_replicas_in_sync` inside the step."
            )
        recorder.warn(
            f"The loss is a mean over the batch divided by {count}, which is also the number of "
            "replicas. It is taken as written, as on one device. If the division is meant for the "
            "replicas, it makes the gradients too small: remove it, or pass "
            "`distribute_options=kxd.Options(loss_is_scaled=True)`."
        )


def _is_a_mean_over(loss: tf.Tensor, count: int) -> bool:
    """Returns whether `loss` is one mean divided by the constant `count`, with any loss scale."""
    op = _unscaled(loss).op
    if op.type not in _DIVISIONS or not op_facts.scales_by(op, 1 / count):
        return False
    mean = _unscaled(op.inputs[0]).op
    # Keras's losses divide a sum by the batch's size.
    is_kerass = mean.type == "DivNoNan" and _unscaled(mean.inputs[0]).op.type == "Sum"
    return is_kerass or mean.type == "Mean"


def _unscaled(loss: tf.Tensor) -> tf.Tensor:
    while True:
        op = loss.op
        is_scale = op.type == "Mul" and op.inputs[1].op.type in ("Const", "ReadVariableOp")
        if not is_scale and op.type not in ("Identity", "Cast"):
            return loss
        loss = op.inputs[0]
