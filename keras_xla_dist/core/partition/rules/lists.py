"""Holds the rules for tensor lists, in which loops keep their intermediates.

A list is split as its elements are: each replica has its block of every element.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph import copying
from keras_xla_dist.core.partition import folding, forms, moves, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.forms import Form
from keras_xla_dist.core.partition.rules.table import rule
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import (
    REPLICATED,
    NeedsWholeLists,
    NoRule,
    Placement,
    Split,
    Value,
    highest_source,
)

Dims = tuple[Size | None, ...] | None


@rule("EmptyTensorList TensorListReserve")
def _new_list(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    def make(placement: Placement) -> tf.Tensor:
        shape = _own_shape(builder, inputs[0], placement)
        if placement is not REPLICATED and shape is inputs[0].tensor:
            return value.tensor
        return copying.copy_op(op, [shape, moves.whole(builder, inputs[1])]).outputs[0]

    form = Form(REPLICATED, _asked_dims(builder, inputs[0]), is_blank=True)
    value = forms.value_with(builder, make(REPLICATED), form)
    value.remake = make
    return [value]


@rule("TensorListFromTensor TensorListScatterV2")
def _unstack(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    stack, place = inputs[0], 1 if op.type == "TensorListFromTensor" else 2
    form = _form_of_slices(builder, stack)
    tensors = [
        _stack_for(builder, stack, form),
        *(moves.whole(builder, value) for value in inputs[1:]),
    ]
    tensors[place] = _own_shape(builder, inputs[place], form.placement)
    return _result(builder, op, tensors, form)


@rule("TensorListSetItem TensorListPushBack TensorListScatterIntoExistingList")
def _store(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    place = 2 if op.type == "TensorListSetItem" else 1
    items, item = inputs[0], inputs[place]
    is_stack = op.type == "TensorListScatterIntoExistingList"
    new = _form_of_slices(builder, item) if is_stack else forms.form_of(item)
    if item.dtype == tf.variant:
        raise NoRule
    if not isinstance(new.placement, Split) or not builder.assumed.splits_lists:
        new = dataclasses.replace(new, placement=REPLICATED)
    if op.type != "TensorListPushBack":
        new = dataclasses.replace(new, entries=None)  # Other places may still hold zeros.
    form = forms.join(forms.form_of(items), new)
    if not items.is_blank:
        if isinstance(new.placement, Split) and new.placement != items.placement:
            raise NeedsWholeLists  # Rather than gather in every iteration.
        form = dataclasses.replace(form, placement=items.placement)
    if isinstance(form.placement, Split) and item.shape is None:
        raise NeedsWholeLists
    tensors = [moves.move(builder, items, form.placement)]
    for index, value in enumerate(inputs[1:], 1):
        if index != place:
            tensors.append(moves.whole(builder, value))
        else:
            tensors.append(
                _stack_for(builder, item, form)
                if is_stack
                else moves.move(builder, item, form.placement)
            )
    return _result(builder, op, tensors, form)


@rule("TensorListGetItem TensorListPopBack TensorListStack TensorListGather")
def _read(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    items, form = inputs[0], forms.form_of(inputs[0])
    if op.outputs[-1].dtype == tf.variant:
        raise NoRule
    items.was_read = True
    shape = _own_shape(builder, inputs[-1], form.placement, is_known=not items.is_blank)
    others = [moves.whole(builder, value) for value in inputs[1:-1]]
    *rest, result = copying.copy_op(op, [items.tensor, *others, shape]).outputs
    item = dataclasses.replace(form, is_blank=False, source=highest_source(inputs))
    if items.is_blank:
        item = dataclasses.replace(item, dims=_asked_dims(builder, inputs[-1]))
    if op.type in ("TensorListStack", "TensorListGather"):
        item = Form(
            _shifted(form.placement, 1),
            None if item.dims is None else (None, *item.dims),
            source=item.source,
        )
    value = forms.value_with(builder, result, item, op.outputs[-1])
    return [*(forms.value_with(builder, tensor, form) for tensor in rest), value]


@rule("TensorListLength TensorListResize")
def _whatever_the_elements(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    tensors = [inputs[0].tensor, *(moves.whole(builder, value) for value in inputs[1:])]
    is_list = op.outputs[0].dtype == tf.variant
    form = forms.form_of(inputs[0]) if is_list else Form(REPLICATED, (), source=inputs[0].source)
    form = dataclasses.replace(form, is_blank=False)
    return _result(builder, op, tensors, form)


@rule("TensorListElementShape")
def _element_shape(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    items = inputs[0]
    if not items.split or items.element is None:
        raise NoRule
    known = [-1 if size is None else size for size in items.element]
    return [folding.value_from(builder, known, op.outputs[0].dtype)]


def combine(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Partitions `AddN` and `ZerosLike` of tensor lists."""
    form = forms.form_of(inputs[0])
    for value in inputs[1:]:
        form = forms.join(form, forms.form_of(value))
    tensors = [moves.move(builder, value, form.placement) for value in inputs]
    form = dataclasses.replace(form, entries=None, is_blank=False)
    return _result(builder, op, tensors, form)


def _result(builder: Builder, op: tf.Operation, tensors: list[Any], form: Form) -> list[Value]:
    return [forms.value_with(builder, copying.copy_op(op, tensors).outputs[0], form)]


def _form_of_slices(builder: Builder, stack: Value) -> Form:
    split = stack.split
    if stack.placement is REPLICATED and stack.shape:
        split = builder.split_of([1, *stack.shape[1:]])
    is_kept = split and split.axis and builder.assumed.splits_lists
    placement = _shifted(split, -1) if split and is_kept else REPLICATED
    source = moves.source_after(stack, placement)
    return Form(placement, stack.shape and stack.shape[1:], source=source)


def _stack_for(builder: Builder, stack: Value, form: Form) -> tf.Tensor:
    return moves.move(builder, stack, _shifted(form.placement, 1))


def _shifted(placement: Placement, by: int) -> Placement:
    return placement.at(placement.axis + by) if isinstance(placement, Split) else placement


def _asked_dims(builder: Builder, shape: Value) -> Dims:
    if not shape.shape or not folding.is_small_integer(shape.dtype, shape.shape):
        return None
    return tuple(None if size == -1 else size for size in folding.listed(builder, shape))


def _own_shape(
    builder: Builder, shape: Value, placement: Placement, is_known: bool = False
) -> tf.Tensor:
    """Returns an `element_shape` argument for this replica's block.

    A list that knows its elements gets a constant, which the planner cannot put in another region.
    """
    if not isinstance(placement, Split) or shape.shape == ():
        return moves.whole(builder, shape)
    asked: Sequence[Size | None] | None = _asked_dims(builder, shape)
    if asked is None:
        raise NeedsWholeLists
    if (size := asked[placement.axis]) is None:
        return shape.tensor
    if sizes.quotient(size, placement.blocks.total) is None:
        builder.ask_for_rows()
        raise NeedsWholeLists
    own = [-1 if size is None else size for size in asked]
    own[placement.axis] = -1 if is_known else placement.blocks.own_size(size)
    return folding.sizes_tensor(builder, own, shape.dtype)
