"""Copies cheap operations into the regions that need their results.

A region reads a variable again to avoid a copy of its value. On GPUs it also computes sizes again,
so that the host need not wait for the device.
"""

from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.graph.flow import Node
from keras_xla_dist.core.graph.walks import reached
from keras_xla_dist.core.plan.placement import Lane

Groups = list[tuple[Lane | None, list[Node]]]  # In their order. Exchanges have no lane.


def repeat_reads(groups: Groups) -> None:
    """Lets a region read a variable again, instead of being handed a copy of its value."""
    unchanged: dict[int, list[Node]] = {}  # Earlier reads that are still current, by handle.
    for lane, group in groups:
        if lane is Lane.XLA:
            current = {read for reads in unchanged.values() for read in reads}
            own_reads = [node for node in group if node.type == "ReadVariableOp"]
            group[:0] = dict.fromkeys(s for node in group for s in node.sources if s in current)
            for read in own_reads:
                unchanged.setdefault(id(read.inputs[0]), []).append(read)
        for node in group:
            for handle in node.writes:
                unchanged.pop(id(handle), None)


def repeat_sizes(groups: Groups, sizes: set[Node]) -> None:
    """Lets a region compute sizes again, instead of being handed them by a compiled region.

    XLA leaves a size on the GPU but needs it on the host, which would have to wait for it.
    """
    compiled: dict[Node, None] = {}
    for lane, group in groups:
        if lane in (Lane.XLA, Lane.PLAIN):
            own = set(group)
            handed = (s for node in group for s in node.sources if s in compiled and s not in own)
            needed = reached(handed, _operands)
            group[:0] = [node for node in compiled if node in needed and node not in own]
        if lane is Lane.XLA:
            compiled |= dict.fromkeys(node for node in group if node in sizes)


def size_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Returns the nodes that measure a tensor, or compute a few values from sizes or layout."""
    found: set[Node] = set()
    for node in nodes:
        if any(tensor.dtype in (tf.variant, tf.resource, tf.string) for tensor in node.inputs):
            continue
        is_pure = not (node.exchange or node.bodies or op_facts.is_stateful(node.type))
        are_few = all(op_facts.is_static(t) and t.shape.rank < 2 for t in node.op.outputs)
        are_known = node.type in op_facts.MEASUREMENTS or all(map(_may_be_a_size, node.inputs))
        if is_pure and are_few and are_known and found.issuperset(_operands(node)):
            found.add(node)
    return found


def _operands(node: Node) -> Sequence[Node]:
    return () if node.type in op_facts.MEASUREMENTS else node.sources


def _may_be_a_size(tensor: tf.Tensor) -> bool:
    """Rules out a step's inputs other than the layout, which alone is surely on the host."""
    return tensor.op.type != "Placeholder" or (tensor.dtype == tf.int32 and tensor.shape.rank == 0)
