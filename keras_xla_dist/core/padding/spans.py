"""Describes where a tensor counts rows or positions, also after a reshape has merged its axes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from keras_xla_dist.core.memory.cuts import Cut
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import NoRule, Shape

ROWS = -1  # Stands for the batch's rows, where a sequence's number is expected.


class Span(NamedTuple):
    """Reads one axis of a tensor as `(outer, length, inner)`, and refers to the middle factor."""

    sequence: int  # Spans with the same number count the same positions.
    axis: int
    length: Size
    inner: Size = 1


class Factor(NamedTuple):
    """One axis of a tensor that has been unfolded, so that each span is an axis of its own."""

    size: Size
    axis: int  # Of the tensor as it was.
    span: Span | None


def rows_of(dims: Shape, cut: Cut, rows: Size) -> Span:
    inner = cut.inner(dims, rows)
    assert inner is not None and cut.span == 1
    return Span(ROWS, cut.axis, rows, inner)


def in_order(spans: Iterable[Span]) -> tuple[Span, ...]:
    """Sorts the spans of one tensor as they lie in memory, the outermost first."""
    return tuple(
        sorted(
            spans, key=lambda s: (s.axis, -sizes.estimate(s.inner), -len(sizes.unknowns(s.inner)))
        )
    )


def unfolded(dims: Shape, spans: Iterable[Span]) -> list[Factor]:
    """Returns the axes of the unfolded tensor. Raises `NoRule` if two spans overlap."""
    factors, ordered = [], in_order(spans)
    for axis, rest in enumerate(dims):
        for span in (span for span in ordered if span.axis == axis):
            if not (outer := sizes.quotient(rest, span.length * span.inner)):
                raise NoRule
            factors += [Factor(outer, axis, None)] if outer != 1 else []
            factors.append(Factor(span.length, axis, span))
            rest = span.inner
        factors += [Factor(rest, axis, None)] if rest != 1 else []
    return factors


def resized(dims: Shape, spans: Iterable[Span], lengths: Sequence[Size]) -> Shape:
    """Returns `dims` with each span at its sequence's entry in `lengths`."""
    found = list(dims)
    for span in spans:
        share = sizes.quotient(found[span.axis], span.length)
        assert share is not None
        found[span.axis] = share * lengths[span.sequence]
    return tuple(found)


def reshaped(span: Span, old: Shape, new: Shape) -> Span:
    """Returns the span of the same elements in another shape, or raises `NoRule`."""
    inner: Size | None = span.inner * sizes.product(old[span.axis + 1 :])
    for axis in reversed(range(len(new))):
        if inner is None:
            break
        if sizes.quotient(new[axis], span.length * inner):
            return span._replace(axis=axis, inner=inner)
        inner = sizes.quotient(inner, new[axis])
    raise NoRule
