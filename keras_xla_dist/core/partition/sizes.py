"""Represents sizes that are unknown until the step runs as polynomials, such as `3 * rows`.

Rules compare and divide these formulas to see which axes count the rows of the batch.
"""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import tensorflow as tf

T = TypeVar("T")
_serial_numbers = itertools.count()
_TYPICAL_SIZE = 32


def deferred(make: Callable[[], T]) -> Callable[[], T]:
    """Returns a function that calls `make` at most once, in the graph that is current now.

    The result lies in that graph even if it is first needed deep inside a loop.
    """
    graph = tf.compat.v1.get_default_graph()
    return functools.cache(lambda: within(graph, make))


def within(graph: tf.Graph, make: Callable[[], T]) -> T:
    """Calls `make` with `graph` as the default graph."""
    if graph is tf.compat.v1.get_default_graph():
        return make()
    with graph.as_default():
        return make()


class Unknown:
    """An unknown is an integer that is measured at run time, and is the same on all replicas."""

    def __init__(self, measure: Callable[[], tf.Tensor], typical: int, least: int) -> None:
        self.typical = typical  # For estimates.
        self.least = least  # -1 if it may be any integer.
        self.tensor = deferred(measure)
        self.graph = tf.compat.v1.get_default_graph()
        self.number = next(_serial_numbers)  # Keeps the order of terms the same on all workers.


class Formula:
    """A formula is a sum of products of unknowns. Arithmetic gives a plain integer if it can."""

    def __init__(self, terms: dict[tuple[Unknown, ...], int]) -> None:
        self.terms = terms

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: "Size") -> "Size":
        return _collect([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: "Size") -> "Size":
        pairs = itertools.product(self.terms.items(), _terms(other).items())
        return _collect((left + right, a * b) for (left, a), (right, b) in pairs)

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


Size = int | Formula


def unknown(
    measure: Callable[[], tf.Tensor], typical: int = _TYPICAL_SIZE, least: int = -1
) -> Formula:
    """Returns a formula of one new unknown, which `measure` computes when the step runs."""
    return Formula({(Unknown(measure, typical, least),): 1})


def unknowns(size: Size) -> set[Unknown]:
    return {factor for term in _terms(size) for factor in term}


def is_visible(size: Size) -> bool:
    """Returns whether the current graph can compute `size`, which a body may have measured."""
    graphs = [tf.compat.v1.get_default_graph()]
    while (outer := getattr(graphs[-1], "outer_graph", None)) is not None:
        graphs.append(outer)
    return all(one.graph in graphs for one in unknowns(size))


def is_never_negative(size: Size) -> bool:
    return min(_terms(size).values()) >= 0 and all(one.least >= 0 for one in unknowns(size))


def is_positive(size: Size) -> bool:
    return min(_terms(size).values()) > 0 and all(one.least > 0 for one in unknowns(size))


def product(factors: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, factors, 1)


def estimate(size: Size) -> int:
    """Returns `size` with each unknown at its typical value."""
    return sum(
        coefficient * math.prod(one.typical for one in factors)
        for factors, coefficient in _terms(size).items()
    )


def evaluated(size: Size, values: Mapping[Unknown, int]) -> int:
    return sum(n * math.prod(values[one] for one in term) for term, n in _terms(size).items())


def factors(size: Size) -> tuple[Unknown, ...]:
    """Returns the unknowns of the highest term, each as often as it is multiplied."""
    return max(_terms(size), key=len)


def quotient(size: Size, divisor: Size) -> Size | None:
    """Returns `size / divisor`, if that is a whole number whatever the unknowns are."""
    if divisor == 0:
        return None
    if size in (0, divisor):
        return int(size != 0)
    (factors, count), *others = _terms(divisor).items()
    results = []
    for term, coefficient in _terms(size).items():
        rest = collections.Counter(term)
        rest.subtract(factors)
        if others or coefficient % count or min(rest.values(), default=0) < 0:
            return None
        results.append((tuple(rest.elements()), coefficient // count))
    return _collect(results)


def divided_among(outer: Size, shape: Iterable[Size | None]) -> Iterator[tuple[int, Size, Size]]:
    """Yields each axis of `shape`, its size, and `outer` divided by the sizes before that axis.

    It stops once that division is not exact. After a reshape, an axis that had `outer` elements
    before it can begin only at one of the yielded axes.
    """
    left: Size | None = outer
    for axis, size in enumerate(shape):
        if size is None or left is None:
            return
        yield axis, size, left
        left = quotient(left, size)


def as_tensor(
    size: Size, dtype: tf.DType = tf.int32, value_of: Callable[[Unknown], Any] | None = None
) -> tf.Tensor:
    """Computes `size` in the current graph."""
    addends = []
    for term, coefficient in _terms(size).items():
        factors = [tf.cast(value_of(one) if value_of else one.tensor(), dtype) for one in term]
        if coefficient != 1 or not factors:
            factors.append(tf.constant(coefficient, dtype))
        addends.append(functools.reduce(tf.multiply, factors))
    return functools.reduce(tf.add, addends)


def _terms(size: Size) -> dict[tuple[Unknown, ...], int]:
    return size.terms if isinstance(size, Formula) else {(): int(size)}


def _collect(terms: Iterable[tuple[tuple[Unknown, ...], int]]) -> Size:
    totals: dict[tuple[Unknown, ...], int] = collections.defaultdict(int)
    for term, coefficient in terms:
        totals[tuple(sorted(term, key=lambda factor: factor.number))] += coefficient
    kept = {term: coefficient for term, coefficient in totals.items() if coefficient}
    return Formula(kept) if any(kept) else kept.get((), 0)
