"""Says, in the user's terms, what runs outside XLA and why.

Each operation is traced back to its layer by its name scope, and to a line of the user's code by
its traceback.
"""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import marks
from keras_xla_dist.core.plan import placement
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Region, Step

_LIBRARIES = re.compile(r"[/\\](tensorflow|keras|keras_hub)[/\\](src|python|core|dtensor)[/\\]")
_THIS_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_MOST_LINES = 5


@dataclasses.dataclass(frozen=True)
class Finding:
    """A finding stands for operations of one type and layer that run outside XLA for one reason."""

    operation: str
    reason: str
    layer: str | None
    source: str | None  # "file:line" in the user's code.
    is_arithmetic: bool

    def __str__(self) -> str:
        return f"{self.operation}{place(self.layer, self.source)}: {self.reason}"


def place(layer: str | None, source: str | None) -> str:
    return (f" in layer '{layer}'" if layer else "") + (f" at {source}" if source else "")


def place_of(ops: Sequence[tf.Operation], layer_scopes: Mapping[str, str]) -> str:
    """Returns an operation's layer and source line, in words.

    `ops` has the operation, and then the branches or loops in whose bodies it lies.
    """
    layers = (layer_of(op, layer_scopes) for op in ops)
    return place(next(filter(None, layers), None), next(filter(None, map(user_source, ops)), None))


def findings_of(steps: Iterable[Step], layer_scopes: Mapping[str, str]) -> list[Finding]:
    found: dict[tuple[str, str, str | None], Finding] = {}
    for step in steps:
        if not isinstance(step, Region) or step.lane is Lane.XLA:
            continue
        for node in step.nodes:
            place = step.places[node]
            if place.lane is Lane.XLA or not place.is_cause:
                continue
            key = place.culprit, place.reason, layer_of(node.op, layer_scopes)
            is_arithmetic = placement.is_arithmetic(node)
            if key not in found or (is_arithmetic and not found[key].is_arithmetic):
                found[key] = Finding(*key, user_source(node.op), is_arithmetic)
    return list(found.values())


def describe_fallbacks(fallbacks: list[Finding]) -> str:
    lines = [f"  - {finding}" for finding in fallbacks[:_MOST_LINES]]
    if len(fallbacks) > _MOST_LINES:
        lines.append(f"  - and {len(fallbacks) - _MOST_LINES} more, which `kxd.explain` lists")
    return "\n".join(lines)


def layer_of(op: tf.Operation, layer_scopes: Mapping[str, str]) -> str | None:
    """Returns the innermost layer that made an operation, or whose gradient it computes."""
    scope = op.name.removeprefix("gradient_tape/")
    while "/" in scope:
        scope = scope.rsplit("/", 1)[0]
        if scope in layer_scopes:
            return layer_scopes[scope]
    return None


def user_source(op: tf.Operation) -> str | None:
    """Returns "file:line" of the user's code that made an operation, or None."""
    for frame in reversed(list(marks.origin_of(op).traceback or ())):
        is_library = _LIBRARIES.search(frame.filename) or frame.filename.startswith(_THIS_PACKAGE)
        if not is_library and not frame.filename.endswith("contextlib.py"):
            return f"{frame.filename}:{frame.lineno}"
    return None
