"""Walks a graph of any kind, be it of tensors, operations, nodes or tasks, without recursion."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reached(start: Iterable[T], links: Callable[[T], Iterable[T]]) -> set[T]:
    """Returns `start`, and everything that can be reached from it through `links`."""
    return set(in_order_of_need(start, links))


def in_order_of_need(wanted: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """Returns `wanted` and all that they need, each after its needs (depth-first post-order)."""
    ordered: list[T] = []
    seen: set[int] = set()  # Tensors cannot be hashed.
    path: list[tuple[T | None, Iterable[T]]] = [(None, iter(wanted))]
    while path:
        for one in path[-1][1]:
            if id(one) not in seen:
                seen.add(id(one))
                path.append((one, iter(needs(one))))
                break
        else:
            ordered += [last] if (last := path.pop()[0]) is not None else []
    return ordered
