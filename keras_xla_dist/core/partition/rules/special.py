"""Holds the rules for assertions, lookup tables, cuDNN, and ragged and sparse operations.

Most of these need more than a signature can say.
"""

import tensorflow as tf

from keras_xla_dist.core.graph import copying
from keras_xla_dist.core.partition import emitting, filler, folding, moves, signatures
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.rules import pointers
from keras_xla_dist.core.partition.rules.table import attribute, axes, rule, signature
from keras_xla_dist.core.partition.signatures import Signature
from keras_xla_dist.core.partition.values import (
    REPLICATED,
    SUM,
    NoRule,
    Partial,
    Source,
    Split,
    Value,
)
from keras_xla_dist.core.private.tf_private import tf_private


@rule("Assert")
def check(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Lets each replica assert on its own rows, without gathering the data for the message."""
    holds = inputs[0]
    condition = holds.tensor if holds.placement == Partial("all") else moves.whole(builder, holds)
    if (
        not op.outputs
        and holds.source is Source.CONSTANTS
        and tf_private.evaluate_constant(condition)
    ):
        return []  # As for shapes that the recording did not know yet.
    tensors = [condition if value is holds else value.tensor for value in inputs]
    return emitting.emit(op, tensors, REPLICATED, holds.source)


@rule("EnsureShape")
def _ensure_shape(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    (value,) = inputs
    if value.placement is REPLICATED and not value.remake:
        return emitting.run_whole(builder, op, inputs, [value.shape])
    return [emitting.refined(value, op.outputs[0])]


@signature("LookupTableFindV2")
def _look_up(builder: Builder, op: tf.Operation, inputs: list[Value]) -> Signature:
    keys, default = inputs[1:]
    if default.rank or op.outputs[0].shape.rank not in (None, keys.rank):
        raise NoRule
    return Signature([(), axes(keys.rank)], [axes(keys.rank)])


@rule("StringSplitV2")
def _split_strings(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Splits strings whole, but notes the number of rows, so that later work can be split."""
    *parts, shape = emitting.run_whole(builder, op, inputs)
    if shape.placement is REPLICATED:
        shape.entries = folding.as_entries([inputs[0].dims[0], folding.listed(builder, shape)[1]])
    return [*parts, shape]


@rule("RaggedTensorToTensor")
def _pad_ragged(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Pads a ragged tensor whole, but notes the number of rows, so that later work can be split."""
    shape, _, _, partition, *_ = inputs
    kind, rank = op.get_attr("row_partition_types")[0], op.outputs[0].shape.rank
    if not rank or builder.has_local_sizes:
        raise NoRule
    if (rows := folding.listed(builder, shape)[0]) == -1:
        rows = (
            partition.dims[0] - 1
            if kind == b"ROW_SPLITS"
            else folding.listed(builder, partition)[0]
        )
    return emitting.run_whole(builder, op, inputs, [[rows] + [None] * (rank - 1)])


@rule("FusedBatchNormV3")
def _frozen_batch_norm(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    images, *weights = inputs
    if op.get_attr("is_training") or not images.split or images.split.axis:
        raise NoRule
    results = copying.copy_op(
        op, [images.tensor, *(moves.whole(builder, v) for v in weights)]
    ).outputs
    statistics = zip(results[1:], op.outputs[1:], strict=True)
    return [
        emitting.describe(results[0], op.outputs[0], images.split, images.source, images.dims),
        *(emitting.describe(*pair, REPLICATED, weights[0].source) for pair in statistics),
    ]


@signature("FusedBatchNormGradV3")
def _frozen_batch_norm_gradient(
    builder: Builder, op: tf.Operation, inputs: list[Value]
) -> Signature:
    if op.get_attr("is_training"):
        raise NoRule
    labels = ["rows"] + [None] * (inputs[0].rank - 1)
    return Signature([labels, labels], [labels, *[[None]] * 4], "sum", maskable=[0])


@rule("CudnnRNN CudnnRNNV3 CudnnRNNBackprop CudnnRNNBackpropV3")
def _cudnn(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Splits a cuDNN RNN by rows. Its scratch space counts as split: only its gradient reads it."""
    sequence = [None, "rows", None] if attribute(op, "time_major", True) else ["rows", None, None]
    is_lstm = op.get_attr("rnn_mode") == b"lstm"

    def labels(name: str, is_input: bool) -> list[str | None]:
        name = name.removesuffix("_backprop")
        if name in ("input", "output") or name.endswith(("_h", "_c") if is_lstm else "_h"):
            return sequence
        if name == "params":
            return [] if is_input else [None]
        return [] if name.endswith("_c") else ["rows"]

    names = [argument.name for argument in op.op_def.input_arg]
    given = [labels(name, True) for name in names]
    if "reserve_space" in names:
        if (split := inputs[names.index("reserve_space")].split) is None:
            raise NoRule
        inputs = [
            moves.placed(builder, value, split.at(own.index("rows"))) if own else value
            for value, own in zip(inputs, given, strict=True)
        ]
    made = [labels(argument.name, False) for argument in op.op_def.output_arg]
    return signatures.apply(builder, op, inputs, Signature(given, made, "sum"))


@rule("SparseTensorDenseMatMul")
def _sparse_product(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    indices, values, shape, dense = inputs
    rows, columns = folding.listed(builder, shape)
    pointer = pointers.into(indices, rows, is_column=True)
    if pointer is None or op.get_attr("adjoint_b"):
        raise NoRule
    split, sums_rows = Split(0, pointer.blocks), op.get_attr("adjoint_a")
    tensors = [
        pointers.own_indices(builder, indices, pointer),
        moves.move(builder, values, pointer.split),
        pointers.own_sizes(builder, shape, pointer),
        moves.move(builder, dense, split if sums_rows else REPLICATED),
    ]
    (result,) = copying.copy_op(op, tensors).outputs
    if sums_rows:
        result = filler.without_filler(pointer.blocks, result)
    known = [columns if sums_rows else rows, dense.dims[1]]
    return [
        emitting.describe(result, op.outputs[0], SUM if sums_rows else split, indices.source, known)
    ]


@rule("SparseToDense")
def _densify(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    indices, shape, values, default = inputs
    dims = folding.listed(builder, shape)
    if indices.rank != 2 or (pointer := pointers.into(indices, dims[0], is_column=True)) is None:
        raise NoRule
    tensors = [
        pointers.own_indices(builder, indices, pointer),
        pointers.own_sizes(builder, shape, pointer),
        moves.move(builder, values, pointer.split if values.rank else REPLICATED),
        moves.whole(builder, default),
    ]
    return emitting.emit(op, tensors, Split(0, pointer.blocks), indices.source, [dims])
