"""The sizes of the batch that a step is planned for."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from keras_xla_dist.core.config import Layout

Axis = tuple[int, int]  # An input's place among the step's own, and one of its axes.


@dataclasses.dataclass(frozen=True)
class Sample:
    """A plan relies on which sizes are equal, and holds for any batch that is no larger."""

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
        """Takes each local replica's layout and inputs. In a graph, some sizes stay unknown."""
        found: dict[object, list[Axis]] = {}
        for place, (traced, *given) in enumerate(zip(placeholders, *inputs, strict=False)):
            for axis, size in enumerate(traced.shape if traced.shape.rank else ()):
                if size is None:
                    column = tuple(one.shape[axis] if one.shape.rank else None for one in given)
                    key = (axis == 0, column) if None not in column else (place, axis, None)
                    found.setdefault(key, []).append((place, axis))
        held = tuple(_number(layout.held) for layout in layouts)
        leading = [key for key, axes in found.items() if axes[0][1] == 0]
        rows = (True, held) if None not in held else leading[0] if len(leading) == 1 else None
        total = _number(layouts[0].total_rows) or 0
        sizes = []
        for key in found:
            largest = max(key[1]) if len(key) == 2 else 1  # type: ignore[arg-type,index]
            # Workers plan alike, although an uneven batch gives some of them a row less.
            sizes.append(max(largest, -(-total // replicas)) if key == rows else largest)
        index = list(found).index(rows) if rows in found else None
        total = total or replicas * (1 if index is None else sizes[index])
        return cls(tuple(map(frozenset, found.values())), tuple(sizes), index, total)

    def covers(self, other: "Sample") -> bool:
        is_alike = (self.classes, self.rows) == (other.classes, other.rows)
        return is_alike and all(map(int.__ge__, self.sizes, other.sizes))


def _number(tensor: tf.Tensor) -> int | None:
    value = tf.get_static_value(tensor)
    return None if value is None else int(value)
