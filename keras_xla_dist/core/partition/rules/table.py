"""Holds the table of rules, the decorators that fill it, and helpers for labelling axes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from keras_xla_dist.core.partition import folding, signatures
from keras_xla_dist.core.partition.builder import Builder, Rule
from keras_xla_dist.core.partition.signatures import Signature
from keras_xla_dist.core.partition.sizes import Size
from keras_xla_dist.core.partition.values import NoRule, Value

Describe = Callable[[Builder, tf.Operation, list[Value]], Signature]
AnyDescribe = TypeVar("AnyDescribe", bound=Describe)
RULES: dict[str, Rule] = {}
# How each operation's axes relate. The memory planner's tiling reads these too.
SIGNATURES: dict[str, Describe] = {}


def rule(op_types: str) -> Callable[[Rule], Rule]:
    """Registers a function as the rule for the given operation types, separated by spaces."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types.split(), function))
        return function

    return register


def describes(op_types: str) -> Callable[[AnyDescribe], AnyDescribe]:
    """Registers a function that says how the axes of these operations relate."""

    def register(describe: AnyDescribe) -> AnyDescribe:
        SIGNATURES.update(dict.fromkeys(op_types.split(), describe))
        return describe

    return register


def signature(op_types: str) -> Callable[[AnyDescribe], AnyDescribe]:
    """Works like `describes`, and also registers the rule that follows from the signature alone."""

    def register(describe: AnyDescribe) -> AnyDescribe:
        @rule(op_types)
        def partition(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
            return signatures.apply(builder, op, inputs, describe(builder, op, inputs))

        return describes(op_types)(describe)

    return register


def axes(count: int) -> list[Hashable]:
    """Returns labels that line up from the last axis, as in broadcasting."""
    return list(range(-count, 0))


def broadcast(shape: Sequence[Size]) -> list[Hashable]:
    """Returns labels as `axes` does, but with None for each axis of size 1."""
    return [
        None if size == 1 else label for size, label in zip(shape, axes(len(shape)), strict=True)
    ]


def without(labels: Sequence[Any], places: Sequence[int]) -> list[Any]:
    """Returns `labels` with None in the given places."""
    hidden = {place % len(labels) for place in places}
    return [None if place in hidden else label for place, label in enumerate(labels)]


def axis_of(builder: Builder, value: Value, rank: int) -> int:
    (axis,) = axes_of(builder, value, rank)
    return axis


def axes_of(builder: Builder, value: Value, rank: int) -> list[int]:
    """Returns the axes that `value` lists, made non-negative, or raises `NoRule`."""
    found = folding.integers(builder, value)
    if any(not -rank <= axis < rank for axis in found):
        raise NoRule
    return [axis % rank for axis in found]


def attribute(op: tf.Operation, name: str, default: Any = None) -> Any:
    """Returns an attribute of `op`, or `default` if its type has no such attribute."""
    return op.get_attr(name) if any(a.name == name for a in op.op_def.attr) else default
