"""Follows, through a graph under construction, which tensors differ between replicas."""

import enum
from typing import NamedTuple

import tensorflow as tf

from keras_xla_dist.core import op_facts

_ROW_BY_ROW = frozenset(
    "AddV2 Sub Mul RealDiv SquaredDifference Equal SparseSoftmaxCrossEntropyWithLogits".split()
)


class Kind(enum.IntEnum):
    """How a tensor relates to its twins on other replicas. A result has its inputs' highest."""

    CONSTANT = 0
    SAME = 1  # Made from variables.
    GLOBAL = 2  # The same everywhere, because it was exchanged.
    VARYING = 3  # Made from this replica's rows or random draws.
    ELEMENT = 4  # One element of a loop over rows or time steps.


class Origin(NamedTuple):
    kind: Kind
    # Whether a size may be out of proportion to the replica's number of rows.
    uneven: bool = False


class Lineage:
    """The origin of every tensor of a trace, those in branches and loop bodies included."""

    def __init__(self, root: tf.Graph, highest: Kind) -> None:
        self._root = root
        self._highest = highest
        # By id, because tensors are slow to hash. Holding the tensor keeps its id taken.
        self._origins: dict[int, tuple[tf.Tensor, Origin]] = {}
        self._captures: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}
        self._diverged: dict[int, tf.Tensor] = {}

    def kind(self, tensor: tf.Tensor) -> Kind:
        return min(self.origin(tensor).kind, self._highest)

    def varies(self, tensor: tf.Tensor) -> bool:
        return self.kind(tensor) >= Kind.VARYING

    def has_rows(self, tensor: tf.Tensor) -> bool:
        """Whether `tensor` still has the batch axis, the one dimension that tracing hides."""
        return self.kind(tensor) == Kind.VARYING and not op_facts.is_static(tensor)

    def declare(self, tensor: tf.Tensor, kind: Kind, uneven: bool = False) -> tf.Tensor:
        self._origins[id(tensor)] = tensor, Origin(kind, uneven)
        return tensor

    def origin(self, tensor: tf.Tensor) -> Origin:
        if not tf.is_symbolic_tensor(tensor):
            return Origin(Kind.SAME if tensor.dtype == tf.resource else Kind.CONSTANT)
        if tensor.dtype == tf.resource:
            return Origin(Kind.VARYING if id(self.source(tensor)) in self._diverged else Kind.SAME)
        if id(tensor) not in self._origins:
            self.visit(tensor.op)
        return self._origins[id(tensor)][1]

    def visit(self, op: tf.Operation) -> None:
        """Records the origins of the outputs of `op`."""
        if op.type == "Placeholder":
            origins = [self._placeholder_origin(op.outputs[0])]
        elif op.type == "IdentityN":
            origins = [self.origin(tensor) for tensor in op.inputs]
        else:
            origins = [self._combined_origin(op)] * len(op.outputs)
        for output, origin in zip(op.outputs, origins, strict=True):
            self._origins[id(output)] = output, origin

    def source(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns the tensor outside the trace that `tensor` captures, or else `tensor`."""
        while (outer := self._captured(tensor)) is not None:
            tensor = outer
        return tensor

    def diverge(self, handle: tf.Tensor) -> None:
        """Notes that the replicas' copies of a variable differ from here on."""
        self._diverged[id(handle)] = handle

    def diverged(self) -> list[tf.Tensor]:
        return list(self._diverged.values())

    def _captured(self, tensor: tf.Tensor) -> tf.Tensor | None:
        if not tf.is_symbolic_tensor(tensor) or tensor.op.type != "Placeholder":
            return None
        if id(tensor) not in self._captures:
            # Searching from the end finds a new capture at once.
            table = tensor.graph.function_captures
            for key in reversed(table.by_val_internal):
                if table.by_val_internal[key] is tensor:
                    self._captures[id(tensor)] = tensor, table.by_val_external[key]
                    break
        return self._captures.get(id(tensor), (None, None))[1]

    def _placeholder_origin(self, tensor: tf.Tensor) -> Origin:
        outer = self._captured(tensor)
        if outer is None:  # A loop variable, of which only a counter is taken to be shared.
            is_counter = tensor.dtype.is_integer and tensor.shape.rank == 0
            return Origin(Kind.SAME if is_counter else Kind.VARYING)
        if tensor.graph is self._root and tf.is_symbolic_tensor(outer):
            return Origin(Kind.SAME)
        return self.origin(outer)

    def _combined_origin(self, op: tf.Operation) -> Origin:
        if op.type == "TensorListGetItem":
            return Origin(Kind.ELEMENT)
        if op.type in op_facts.PYTHON_CALLS:
            return Origin(Kind.VARYING, uneven=True)
        if op.type == "Const" or op_facts.picks_known_dimensions(op):
            return Origin(Kind.CONSTANT)
        origins = [self.origin(tensor) for tensor in op.inputs]
        kind = max((origin.kind for origin in origins), default=Kind.SAME)
        if op.type.endswith("CandidateSampler"):
            kind = max(kind, Kind.VARYING)
        uneven = op_facts.selects_by_value(op) or any(origin.uneven for origin in origins)
        return Origin(kind, uneven and not self._pairs_with_rows(op))

    def _pairs_with_rows(self, op: tf.Operation) -> bool:
        """Whether `op` matches its inputs row by row with a tensor that is known to be even.

        This is how predictions from strings or ragged inputs turn out to have the labels' rows.
        """
        if op.type not in _ROW_BY_ROW or not _only_rows_are_unknown(op.outputs[0]):
            return False
        return any(
            self.has_rows(tensor)
            and not self.origin(tensor).uneven
            and _only_rows_are_unknown(tensor)
            and tensor.shape.rank == op.outputs[0].shape.rank
            for tensor in op.inputs
        )


def _only_rows_are_unknown(tensor: tf.Tensor) -> bool:
    shape = tensor.shape
    return bool(shape.rank) and shape[0] is None and shape[1:].is_fully_defined()
