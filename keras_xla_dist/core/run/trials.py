"""Tries a region out without any effect, to learn what XLA refuses and how much memory it needs.

A trial asks XLA for the region's compiler IR, with real or stand-in arguments, and changes no
variable.
"""

import concurrent.futures
import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_xla_dist.core.comm.collectives import HOST
from keras_xla_dist.core.graph import op_facts
from keras_xla_dist.core.memory.tasks import Item
from keras_xla_dist.core.partition import sizes
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Region
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import held_by
from keras_xla_dist.core.run.functions import RegionFunction


class Refusal(NamedTuple):
    """A refusal names the node of a region that XLA cannot lower, with XLA's message."""

    place: int  # The index of the first node that XLA cannot lower.
    message: str  # XLA's own, to be quoted.


@dataclasses.dataclass(frozen=True)
class Trial:
    """A trial is a region with the device and the arguments for which XLA is to lower it."""

    region: Region
    device: str
    arguments: Sequence[tf.Tensor]

    def refusal(self) -> Refusal | None:
        """Finds the node to blame, if the region cannot be lowered, by bisecting its prefixes."""
        if (message := self._lowering_error(self.region)) is None:
            return None
        accepted, refused = 0, len(self.region.nodes)
        while refused - accepted > 1:
            count = (accepted + refused) // 2
            if (found := self._lowering_error(self._prefix(count))) is None:
                accepted = count
            else:
                refused, message = count, found
        return Refusal(accepted, message)

    def fits(self, refusal: Refusal) -> bool:
        """Returns whether a refusal is real, and not caused by guessed arguments.

        It is real if TensorFlow's own kernels accept the same arguments.
        """
        if all(op_facts.is_static(t) and not t.dtype.is_integer for t in self.region.inputs):
            return True
        if "Input to reshape" in refusal.message:
            return False  # The guessed sizes disagree, and running them would log an error.
        prefix = self._prefix(refusal.place + 1)
        last = [t for t in prefix.nodes[-1].op.outputs if t.dtype != tf.resource]
        plain = dataclasses.replace(prefix, lane=Lane.PLAIN, outputs=tuple(last))
        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # Outside any graph or strategy.
            try:
                pool.submit(self._run_on_copies, plain).result()
            except tf.errors.OpError:
                return False
        return True

    def scratch_bytes(self) -> int | None:
        """Compiles the region, and returns what XLA needs beside its arguments and results."""
        try:
            compiled = self.lowered("optimized_hlo_proto_serialized")
        except ValueError:  # The guesses do not fit together, or XLA refuses the region.
            return None
        buffers = tf_private.HloProto.FromString(compiled).buffer_assignment.buffer_allocations
        own = [b for b in buffers if not b.is_entry_computation_parameter]
        return sum(b.size for b in own if not b.maybe_live_out and not b.is_constant)

    def identity(self) -> Hashable:
        """Returns a key that is equal for trials that XLA compiles alike."""
        pairs = zip(self.region.inputs, self.arguments, strict=True)
        given = (argument for tensor, argument in pairs if tensor.op.type != "Const")
        small = (t for t in given if t.dtype.is_integer and t.shape.rank < 2)
        with tf.init_scope():
            shapes = tuple(
                str(tf.raw_ops.VariableShape(input=t) if t.dtype == tf.resource else t.shape)
                for t in self.arguments
            )
        numbers = tuple(tensor.numpy().tobytes() for tensor in small)
        return RegionFunction(self.region).name, self.device, shapes, numbers

    def _prefix(self, count: int) -> Region:
        """Returns the first `count` nodes as a region that outputs all, so XLA prunes none."""
        nodes = self.region.nodes[:count]
        results = (tensor for node in nodes for tensor in node.op.outputs)
        outputs = tuple(t for t in results if t.dtype not in (tf.resource, tf.variant))
        return dataclasses.replace(self.region, nodes=nodes, outputs=outputs)

    def _run_on_copies(self, region: Region) -> None:
        written = set(map(id, region.writes))
        arguments, copies = list(self.arguments), []
        with tf.device(self.device):
            for index, tensor in enumerate(region.inputs):
                if id(tensor) in written:
                    dtype = held_by(arguments[index]).dtype
                    value = tf.raw_ops.ReadVariableOp(resource=arguments[index], dtype=dtype)
                    copies.append(tf.Variable(value, trainable=False))
                    arguments[index] = copies[-1].handle
            RegionFunction(region)(arguments)

    def _lowering_error(self, region: Region) -> str | None:
        try:
            self.lowered("hlo_serialized", region)
        except ValueError as error:
            return str(error)
        return None

    def lowered(self, stage: str, part: Region | None = None) -> bytes:
        """Returns XLA's program at a stage that `get_compiler_ir` knows, for all or a part."""
        region = part or self.region
        with tf.init_scope(), tf.device(self.device):
            function, lower = RegionFunction(region), tf_private.context().get_compiler_ir
            return lower(self.device, None, function.name, list(self.arguments), [], stage)


def on_guesses(region: Region, device: str) -> Trial | None:
    """Returns a trial with 1 for each unknown size, or None unless only first axes are unknown."""
    arguments, known = [], region.around.resources
    with tf.init_scope(), tf.device(device):
        for tensor in region.inputs:
            if id(tensor) in known:
                arguments.append(known[id(tensor)])
            elif tensor.shape.rank is None or None in tensor.shape.as_list()[1:]:
                return None
            else:
                arguments.append(_guess(tensor))
    return Trial(region, device, arguments)


def on_items(region: Region, device: str, items: Sequence[Item]) -> Trial:
    """Returns a trial with arguments of the sizes of `items`.

    The arguments stay on the host, and nothing touches the memory of the large ones.
    """
    arguments = []
    with tf.init_scope(), tf.device(HOST):
        for tensor, item in zip(region.inputs, items, strict=True):
            shape = [sizes.estimate(size) for size in item.dims]
            if id(tensor) in region.around.resources:
                arguments.append(region.around.resources[id(tensor)])
            elif item.entries is not None:
                numbers = [sizes.estimate(entry) for entry in item.entries.flat]
                arguments.append(tf.constant(numbers, item.dtype, shape))
            elif item.dtype.is_floating:
                arguments.append(tf.raw_ops.Empty(shape=shape, dtype=item.dtype))
            else:
                arguments.append(tf.ones(shape, item.dtype))
    return Trial(region, device, arguments)


def _guess(tensor: tf.Tensor) -> tf.Tensor:
    def ones(shape: tf.TensorShape) -> list[int]:
        return [1 if size is None else size for size in shape]

    if tensor.op.type == "Const":
        return tf.constant(tf.get_static_value(tensor), tensor.dtype)
    if tensor.op.type in ("Shape", "ShapeN") and op_facts.is_static(tensor):
        return tf.constant(ones(tensor.op.inputs[tensor.value_index].shape), tensor.dtype)
    return tf.ones(ones(tensor.shape), tensor.dtype)
