"""Cuts the backward pass, so that its first gradients travel while it computes the others."""

from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import markers, op_facts
from keras_xla_dist.core.plan.flow import Node

# Each cut costs a launch and a message, and only the last stage's exchange is waited for.
_MOST_STAGES = 6
_SMALLEST_STAGE = 2**21


def stages_of(gradients: Sequence[Node], bucket_bytes: int) -> list[list[Node]]:
    """Divides markers by their turns and sizes alone, so that all workers divide them alike."""
    left = sum(map(_bytes, gradients))
    size = max(left / _MOST_STAGES, min(bucket_bytes, _SMALLEST_STAGE))
    stages: list[list[Node]] = [[]]
    filled = 0
    for node in sorted(gradients, key=lambda node: markers.turn_of(node.definition) or 0):
        if filled and filled + _bytes(node) / 2 >= size and left >= size / 2:
            stages.append([])
            filled = 0
        stages[-1].append(node)
        filled, left = filled + _bytes(node), left - _bytes(node)
    return stages


def interleaved(work: list[Node], exchanges: list[Node]) -> list[list[Node]]:
    """Takes two rounds. Returns rounds in which each stage leaves as soon as it is computed."""
    stages: dict[int, list[Node]] = {}
    for node in exchanges:
        if (turn := markers.turn_of(node.definition)) is not None:
            stages.setdefault(turn, []).append(node)
    rounds: list[list[Node]] = []
    backward = _reached([n for stage in stages.values() for n in stage], set(work), _earlier)
    users_of_lists: dict[Node, list[Node]] = {}
    for node in work:
        for source in node.sources:
            if any(t.dtype == tf.variant and t.op is source.op for t in node.inputs):
                users_of_lists.setdefault(source, []).append(node)

    def tied_to(node: Node) -> list[Node]:
        return [*_earlier(node), *users_of_lists.get(node, ())]  # A list cannot cross a cut.

    for turn in sorted(stages)[:-1]:
        left = set(work)
        now = _reached(stages[turn], left, tied_to)
        for node in work:  # Such as metrics, which would keep the logits alive.
            is_ready = all(one in now or one not in left for one in _earlier(node))
            if is_ready and node not in backward and node not in users_of_lists:
                now.add(node)
        rounds += [[node for node in work if node in now], stages[turn]]
        work = [node for node in work if node not in now]
        exchanges = [node for node in exchanges if node not in stages[turn]]
    return [group for group in (*rounds, work, exchanges) if group]


def _earlier(node: Node) -> list[Node]:
    return [*node.sources, *node.after]


def _reached(
    start: Iterable[Node], among: set[Node], links: Callable[[Node], list[Node]]
) -> set[Node]:
    found: set[Node] = set()
    pending = list(start)
    while pending:
        new = {node for node in links(pending.pop()) if node in among and node not in found}
        found |= new
        pending += new
    return found


def _bytes(node: Node) -> int:
    return sum(op_facts.byte_size(tensor) for tensor in markers.sent_by(node.op))
