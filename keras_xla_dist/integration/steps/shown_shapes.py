"""Decides which static sizes a step sees, and thereby when its Python code runs again.

It imitates the `tf.function` of stock Keras: once a size has varied between batches, the step is
traced with that size unknown.
"""

from typing import Any

from keras_xla_dist.integration.data import batches
from keras_xla_dist.integration.data.batches import Axes, Batch

Shapes = tuple[tuple[int | None, ...], ...]  # The shapes of the global batch's tensors.


class ShownShapes:
    """Remembers the input signatures with which a step has been traced.

    A batch that fits none of them gets a new signature, in which the sizes that differ are unknown.
    """

    def __init__(self) -> None:
        self._known: dict[Any, list[Shapes]] = {}  # Each is more general than the last.

    def hidden_axes(self, batch: Batch, keeps: bool = True) -> Axes:
        """Returns the axes whose size the step is not shown. `keeps` remembers a new signature."""
        hidden = batch.undeclared | batch.uneven_axes
        if batch.uneven_axes:  # One device could not be given these rows as one batch.
            hidden |= batch.row_axes
        specs = batches.leaves(batch.specs(hidden, sum(batch.rows)))
        own = tuple(tuple(spec.shape) for spec in specs)
        kinds = tuple((type(spec), spec.dtype, spec.shape.rank) for spec in specs)
        known = self._known.setdefault((batch.structure, kinds), [])
        shapes = next((one for one in known if _common(one, own) == one), None)
        if shapes is None:
            shapes = _common(known[-1], own) if known else own
            known += [shapes] if keeps else []
        return frozenset(
            (index, axis)
            for index, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
            if size is None
        )


def _common(first: Shapes, second: Shapes) -> Shapes:
    return tuple(
        tuple(a if a == b else None for a, b in zip(*pair, strict=True))
        for pair in zip(first, second, strict=True)
    )
