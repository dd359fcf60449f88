"""Tracks what stays known of a value that passes through a loop, a branch or a tensor list.

That knowledge is called a form: a placement, a shape and, for small integers, the entries. `join`
finds a form that fits two values, and `conform` brings a value into a form.
"""

import dataclasses

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.partition import emitting, folding, moves, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import (
    LOCAL,
    REPLICATED,
    SUM,
    NeedsWholeLists,
    Partial,
    Placement,
    Source,
    Split,
    Value,
)


@dataclasses.dataclass(frozen=True)
class Form:
    """A form describes a tensor, or the elements of a tensor list."""

    placement: Placement
    dims: tuple[Size | None, ...] | None
    entries: tuple[Size, ...] | None = None
    is_blank: bool = False
    source: Source = dataclasses.field(default=Source.CONSTANTS, compare=False)


def form_of(value: Value) -> Form:
    is_list = value.dtype == tf.variant
    entries = value.element_entries if is_list else value.entries
    return Form(
        REPLICATED
        if isinstance(value.placement, Partial) and value.placement != SUM
        else value.placement,
        value.element if is_list else value.shape,
        None if entries is None else tuple(entries.flat),
        value.is_blank,
        value.source,
    )


def visible(form: Form) -> Form:
    """Returns `form` without the sizes that only the inside of a finished body could compute."""
    dims = form.dims and tuple(
        n if n is not None and sizes.is_visible(n) else None for n in form.dims
    )
    knows_entries = form.entries is not None and all(map(sizes.is_visible, form.entries))
    form = dataclasses.replace(form, dims=dims, entries=form.entries if knows_entries else None)
    split = form.placement
    if isinstance(split, Split) and not sizes.is_visible(split.outer * split.blocks.total):
        return dataclasses.replace(form, placement=REPLICATED, source=Source.REPEATED_WORK)
    return _checked(form)


def join(first: Form, second: Form) -> Form:
    """Returns a form that values of both given forms can take."""
    source = max(first.source, second.source)
    if first.is_blank != second.is_blank and LOCAL not in (first.placement, second.placement):
        return dataclasses.replace(second if first.is_blank else first, source=source)
    dims = None
    if first.dims is not None and second.dims is not None and len(first.dims) == len(second.dims):
        dims = tuple(a if a == b else None for a, b in zip(first.dims, second.dims, strict=True))
    placements = {first.placement, second.placement}
    if LOCAL in placements:
        return Form(LOCAL, None, source=source)
    divided = placements - {REPLICATED}
    placement = divided.pop() if len(divided) == 1 else REPLICATED
    if isinstance(placement, Split) and len(placements) > 1 and not (dims and dims[placement.axis]):
        placement = REPLICATED
    entries = first.entries if first.entries == second.entries else None
    return _checked(Form(placement, dims, entries, first.is_blank and second.is_blank, source))


def conform(builder: Builder, value: Value, form: Form) -> tf.Tensor:
    """Returns this replica's tensor for `value` in the given form."""
    if not value.is_blank or value.dtype in (tf.variant, tf.resource):
        return moves.move(builder, value, form.placement)
    if form.is_blank or form.dims is None:
        return value.tensor
    # XLA wants the branches' results to have one shape.
    dims = [0 if size is None else size for size in form.dims]
    if isinstance(split := form.placement, Split):
        share = sizes.quotient(dims[split.axis], split.blocks.total) or 0
        dims[split.axis] = split.blocks.times_held(share)
    return tf.zeros(folding.sizes_tensor(builder, dims, tf.int32), value.dtype)


def value_with(
    builder: Builder, tensor: tf.Tensor, form: Form, recorded: tf.Tensor | None = None
) -> Value:
    """Returns the value for a tensor that has the given form."""
    entries = None
    if form.entries is not None and form.dims is not None and None not in form.dims:
        entries = np.array(form.entries, object).reshape(form.dims)  # type: ignore[arg-type]
    if tensor.dtype == tf.variant:
        return Value(
            lambda: tensor,
            form.placement,
            None,
            tf.variant,
            form.source,
            element=form.dims,
            element_entries=entries,
            is_blank=form.is_blank,
        )
    if entries is not None and form.placement is REPLICATED:
        return folding.value_from(builder, entries, tensor.dtype, form.source)
    if _checked(form).placement != form.placement:
        raise NeedsWholeLists  # Only a list can have lost what a split needs.
    known = None if form.placement is LOCAL else form.dims
    recorded = tensor if recorded is None else recorded
    return emitting.describe(tensor, recorded, form.placement, form.source, known)


def _checked(form: Form) -> Form:
    """Returns `form`, made replicated if too little is known of it to stay split.

    A split needs a known rank, and a known size if a block may be too empty to measure it.
    """
    split = form.placement
    if isinstance(split, Split) and (
        form.dims is None or (split.blocks.may_be_empty and form.dims[split.axis] is None)
    ):
        return dataclasses.replace(form, placement=REPLICATED, source=Source.REPEATED_WORK)
    return form
