"""How each operation is partitioned. One that is not listed runs whole."""

from keras_xla_dist.core.partition.rules import (
    arithmetic,
    indexing,
    lists,
    networks,
    reshaping,
    resizing,
    selections,
    special,
)
from keras_xla_dist.core.partition.rules.table import RULES

__all__ = [
    "RULES",
    "arithmetic",
    "indexing",
    "lists",
    "networks",
    "reshaping",
    "resizing",
    "selections",
    "special",
]
