"""Holds a plan's functions, and learns from XLA which operations it refuses."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.graph.flow import Node
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Region, Step, split_region
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.run.functions import RegionFunction

# A region reads no data, and Keras would take the second for the end of an epoch.
_DAMAGED_CACHE = (tf.errors.DataLossError, tf.errors.OutOfRangeError)
_COMPILE_ERRORS = (
    *_DAMAGED_CACHE,
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.InternalError,
    tf.errors.NotFoundError,
    tf.errors.FailedPreconditionError,
    tf.errors.UnknownError,
)
_OUT_OF_MEMORY = re.compile(r"out of memory|RESOURCE_EXHAUSTED|failed to allocate", re.IGNORECASE)
# Each split lowers the region again, so give up on it before that takes long.
_MOST_SPLITS = 8
# How XLA says that it lacks something, whatever the sizes and the values are.
_REFUSAL = re.compile(
    r"compile.time constant|XLA compilation|unimplemented|unsupported|only supports?"
    r"|not (yet |currently )?(implemented|support)",
    re.IGNORECASE,
)


class Regions:
    """The regions of one plan, as far as XLA has accepted them."""

    def __init__(self, on_split: Callable[[Sequence[Step]], None]) -> None:
        self._on_split = on_split
        self._functions: dict[Region, RegionFunction] = {}
        self._splits: dict[Step, tuple[Step, ...]] = {}
        self._depth = 0
        self.revision = 0  # Grows when graphs built from these regions are out of date.

    def function(self, region: Region) -> RegionFunction:
        if region not in self._functions:
            self._functions[region] = RegionFunction(region)
        return self._functions[region]

    def current(self, steps: Sequence[Step]) -> Iterator[Step]:
        """Yields `steps`, with the parts of each region that has been split in its place."""
        for step in steps:
            yield from self.current(self._splits[step]) if step in self._splits else [step]

    @contextlib.contextmanager
    def splitting(self, region: Region, error: BaseException) -> Iterator[tuple[Step, ...]]:
        """Yields steps that avoid `error`. They replace `region` unless they fail too."""
        if not isinstance(error, _COMPILE_ERRORS):
            raise error
        message = error.message
        if _OUT_OF_MEMORY.search(message):  # As while XLA tries a GPU's kernels for speed.
            raise tf.errors.ResourceExhaustedError(None, None, message) from error
        reason = f"XLA failed to compile it ({_first_sentence(message)})"
        if isinstance(error, _DAMAGED_CACHE):
            reason = "XLA's cache on disk is damaged, so delete its folder"
        culprits = _named_nodes(region, message) if self._depth < _MOST_SPLITS else []
        steps = split_region(region, dict.fromkeys(culprits or region.nodes, reason))
        self._on_split(steps)
        self._depth += 1
        try:
            yield steps
        finally:
            self._depth -= 1
        self._splits[region] = steps
        self.revision += 1

    def rehearse(self, steps: Sequence[Step], device: str, rows: int) -> None:
        """Splits the regions that XLA cannot lower, without running anything."""
        for step in self.current(steps):
            if isinstance(step, Region) and step.lane is Lane.XLA:
                error = self._lowering_error(step, device, rows)
                if error is not None:
                    with self.splitting(step, error) as parts:
                        self.rehearse(parts, device, rows)

    def memory(
        self, region: Region, device: str, rows: int, known: Mapping[int, tf.Tensor]
    ) -> tuple[int, int] | None:
        """Returns XLA's bytes for a region's scratch space, and for its results that have rows."""
        try:
            compiled = self._lowered(region, device, rows, "optimized_hlo_proto_serialized", known)
        except ValueError:  # The guesses do not fit together.
            return None
        buffers = tf_private.HloProto.FromString(compiled or b"").buffer_assignment
        own = [b for b in buffers.buffer_allocations if not b.is_entry_computation_parameter]
        scratch = sum(b.size for b in own if not b.maybe_live_out and not b.is_constant)
        results = sum(b.size for b in own if b.maybe_live_out)
        fixed = sum(map(op_facts.byte_size, filter(op_facts.is_static, region.outputs)))
        return (scratch, max(results - fixed, 0)) if own else None

    def _lowering_error(self, region: Region, device: str, rows: int) -> tf.errors.OpError | None:
        try:
            self._lowered(region, device, rows, "hlo", {})
        except ValueError as error:
            # Any other error may only say that the guesses do not fit together.
            if _REFUSAL.search(_first_sentence(str(error))) or all(map(_is_sure, region.inputs)):
                return tf.errors.InvalidArgumentError(None, None, str(error))
        return None

    def _lowered(
        self, region: Region, device: str, rows: int, stage: str, known: Mapping[int, tf.Tensor]
    ) -> bytes | None:
        """Returns XLA's program for a region, unless its arguments' shapes cannot be guessed."""
        arguments = []
        with tf.init_scope(), tf.device(device):
            for tensor in region.inputs:
                if id(tensor) in known:
                    arguments.append(known[id(tensor)])
                elif tensor.dtype == tf.resource:
                    arguments.append(region.around.resources[id(tensor)])
                elif tensor.shape.rank is None or None in tensor.shape.as_list()[1:]:
                    return None
                else:
                    arguments.append(_guess(tensor, rows))
            name = self.function(region).name
            return tf_private.context().get_compiler_ir(device, None, name, arguments, [], stage)


def _guess(tensor: tf.Tensor, rows: int) -> tf.Tensor:
    """Returns a value for a rehearsal, taking each unknown size for the number of rows."""

    def sizes(shape: tf.TensorShape) -> list[int]:
        return [rows if size is None else size for size in shape]

    if tensor.op.type in ("Shape", "ShapeN") and op_facts.is_static(tensor):
        return tf.constant(sizes(tensor.op.inputs[tensor.value_index].shape), tensor.dtype)
    return tf.ones(sizes(tensor.shape), tensor.dtype)


def _is_sure(tensor: tf.Tensor) -> bool:
    """Whether XLA makes the same of a guess for `tensor` as of its true value."""
    return op_facts.is_static(tensor) and not tensor.dtype.is_integer


def _named_nodes(region: Region, message: str) -> list[Node]:
    """Returns the nodes that an error blames, or that call a function whose node it blames."""
    names = set(re.findall(r"\{\{node ([^}\s]+)\}\}", message))
    direct = [node for node in region.nodes if node.op.name in names]
    return direct or [n for n in region.nodes if any(i.op.name in names for i in n.within())]


def _first_sentence(message: str) -> str:
    text = re.sub(
        r"\{\{[^}]*\}\}|kxd_xla_\w+(\[[^]]*\])?|^Failed getting HLO text: '", "", message
    ).strip()
    return re.split(r"\n|\. ", text)[0].strip(" .:")[:200]
