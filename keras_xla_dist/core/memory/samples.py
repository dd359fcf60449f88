"""Describes the sizes of the batch that a step's memory is planned for.

Input axes that have equal sizes form a class. A plan relies on those equalities, and holds for any
batch that has the same classes and is no larger.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.config import Layout

Axis = tuple[int, int]  # An input's place among the step's own, and one of its axes.
_Likeness = tuple[object, tuple[int, ...]]  # The second is each replica's size.


@dataclasses.dataclass(frozen=True)
class Sample:
    """A sample says which unknown axes of a batch have equal sizes, and how large they are."""

    classes: tuple[frozenset[Axis], ...]  # The axes of unknown size, by their size.
    sizes: tuple[int, ...]  # The largest that a replica has, for each class.
    rows: int | None  # The class that `Layout.held` counts.
    total_rows: int

    @classmethod
    def of(
        cls,
        placeholders: Sequence[tf.Tensor],
        layouts: Sequence[Layout],
        inputs: Sequence[Sequence[tf.Tensor]],
        replicas: int,
    ) -> "Sample":
        """Returns the sample for the local replicas' inputs. In a graph, sizes may be unknown."""
        found: dict[_Likeness, list[Axis]] = {}
        for place, (traced, *given) in enumerate(zip(placeholders, *inputs, strict=False)):
            for axis, size in enumerate(traced.shape if traced.shape.rank else ()):
                if size is None:
                    column = tuple(one.shape[axis] if one.shape.rank else None for one in given)
                    key = ((place, axis), (1,)) if None in column else (axis == 0, column)
                    found.setdefault(key, []).append((place, axis))  # type: ignore[arg-type]
        keys, sizes = list(found), [max(column) for _, column in found]
        held = tuple(_number(layout.held) for layout in layouts)
        leading = [index for index, key in enumerate(keys) if found[key][0][1] == 0]
        if None not in held:
            leading = [index for index in leading if keys[index] == (True, held)]
        rows = leading[0] if len(leading) == 1 else None
        total = _number(layouts[0].total_rows) or replicas * (1 if rows is None else sizes[rows])
        if rows is not None:  # Workers plan alike, although some may have a row less.
            sizes[rows] = max(sizes[rows], -(-total // replicas))
        return cls(tuple(map(frozenset, found.values())), tuple(sizes), rows, total)

    def covers(self, other: "Sample") -> bool:
        """Returns whether a plan for this sample also holds for `other`."""
        is_alike = (self.classes, self.rows) == (other.classes, other.rows)
        return is_alike and all(map(int.__ge__, self.sizes, other.sizes))


def _number(tensor: tf.Tensor) -> int | None:
    value = tf.get_static_value(tensor)
    return None if value is None else int(value)
