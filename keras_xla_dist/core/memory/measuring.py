"""Measures a plan's peak memory with XLA's own figures.

It goes through the regions in the order in which they run, and adds each one's scratch space, as
XLA reports it, to the tensors that are alive at that time.
"""

from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from keras_xla_dist.core.memory.tasks import Item
from keras_xla_dist.core.partition import folding
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Control, Region, Step, last_uses

# Compiles a region for items like these. Returns XLA's bytes of scratch space, if it can tell.
Measure = Callable[[Region, Sequence[Item]], int | None]


class Unmeasurable(Exception):
    """Signals that XLA cannot say how much memory a region needs."""


def peak_of(
    steps: Sequence[Region | Control],
    ends: Mapping[int, Step],
    live: dict[int, Item],
    items: Mapping[int, Item],
    measure: Measure,
) -> int:
    """Returns the most bytes that `steps` need, and leaves in `live` what they hand on.

    Args:
        ends: The last step that uses each tensor, by its id.
    """
    most = 0
    for step in steps:
        # The loop over micro-batches reuses the memory of the inputs that it reads last.
        if isinstance(step, Control):
            body, given = step.bodies[-1], step.node.inputs
            pairs = ((a, b) for a, b in zip(body.inputs, given, strict=True) if id(b) in live)
            inside = {id(a): live.pop(id(b)) for a, b in pairs if ends.get(id(b)) is step}
            parts = [one for one in body.steps if isinstance(one, Region | Control)]
            most = max(most, _bytes(live) + peak_of(parts, last_uses(body), inside, items, measure))
            results = zip(step.node.op.outputs, body.outputs, strict=True)
            live |= {id(outer): inside[id(own)] for outer, own in results if id(own) in inside}
        elif step.lane is Lane.XLA:
            live |= {id(tensor): argument_for(tensor, items) for tensor in step.outputs}
            most = max(most, _bytes(live) + _scratch(step, items, measure))
        else:  # Such a part only reads variables, or passes tensors on in other shapes.
            made = (tensor for tensor in step.outputs if tensor.op.type != "ReadVariableOp")
            live |= {id(tensor): argument_for(tensor, items) for tensor in made}
        for key in [key for key in live if ends.get(key) is step]:
            del live[key]
    return max(most, _bytes(live))


def argument_for(tensor: tf.Tensor, items: Mapping[int, Item]) -> Item:
    """Returns the item that describes a region's input, with its entries if it is a shape."""
    if tensor.op.type in ("Shape", "ShapeN"):
        measured = items.get(id(tensor.op.inputs[tensor.value_index]))
        if measured:
            entries = folding.as_entries(list(measured.dims))
            return Item(entries.shape, tensor.dtype, tensor, entries)
    dims = tuple(size or 1 for size in tensor.shape) if tensor.shape.rank else ()
    return items.get(id(tensor)) or Item(dims, tensor.dtype, tensor)


def _scratch(region: Region, items: Mapping[int, Item], measure: Measure) -> int:
    made = (tensor for node in region.nodes for tensor in node.op.outputs)
    ranks = (
        t.shape.rank for t in (*region.inputs, *made) if t.dtype not in (tf.resource, tf.variant)
    )
    if None in ranks:  # TensorFlow ends the process over some wrong guesses of a rank.
        raise Unmeasurable
    if (found := measure(region, [argument_for(t, items) for t in region.inputs])) is None:
        raise Unmeasurable
    return found


def _bytes(live: Mapping[int, Item]) -> int:
    return sum(item.bytes for item in live.values())
