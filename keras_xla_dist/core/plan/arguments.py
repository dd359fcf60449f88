"""Lets regions share compiled code although a constant differs, such as a layer's seed or scale.

Groups of nodes are compared by their types and shapes. Among groups that match, the constants whose
values differ become arguments.
"""

import collections
from collections.abc import Hashable, Mapping, Sequence

import tensorflow as tf

from keras_xla_dist.core.graph.flow import Node


def differing_constants(groups: Sequence[Sequence[Node]]) -> Mapping[int, Sequence[tf.Tensor]]:
    """Returns the constants in which each group differs from matching groups, by the group's id."""
    alike: dict[Hashable, dict[int, list[tf.Tensor]]] = collections.defaultdict(dict)
    for nodes in groups:
        constants = [t for node in nodes for t in node.inputs if t.op.type == "Const"]
        outline = tuple((n.type, *(tensor.shape for tensor in n.op.outputs)) for n in nodes)
        alike[outline, tuple((t.shape, t.dtype) for t in constants)][id(nodes)] = constants
    found: dict[int, Sequence[tf.Tensor]] = {}
    for own in (own for own in alike.values() if len(own) > 1):
        uses = zip(*own.values(), strict=True)
        differing = [use for use in uses if len(set(map(_content, use))) > 1]
        found.update(zip(own, zip(*differing, strict=True), strict=False))
    return found


def _content(constant: tf.Tensor) -> bytes:
    return constant.op.get_attr("value").SerializeToString()
