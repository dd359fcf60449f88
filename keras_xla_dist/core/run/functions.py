"""Turns a region into a function of TensorFlow's runtime."""

import hashlib
import itertools
import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.plan import placement
from keras_xla_dist.core.plan.flow import functions_called
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Region
from keras_xla_dist.core.private.tf_private import COLOCATION, MUST_COMPILE, NO_INLINE, tf_private

_serial_numbers = itertools.count()


class RegionFunction:
    """A region that can be called eagerly or in a graph, on any replica's device."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._is_compiled = region.lane is Lane.XLA
        definition = _function_definition(region)
        children = [
            function
            for node in region.nodes
            for function in functions_called(node.op.graph, node.definition)
        ]
        if self._is_compiled:
            # XLA keeps compiled code under the name, also on disk for the next process.
            identity = _digest([definition, *(child.cached_definition for child in children)])
        else:  # Kernels may have state, which equal regions must not share.
            identity = f"{next(_serial_numbers)}_{os.getpid()}"
        self.name = definition.signature.name = f"kxd_{region.lane.name.lower()}_{identity}"
        self.is_stateful = definition.signature.is_stateful
        context = tf_private.context()
        context.add_function_def(definition)
        # The runtime forgets the definition when the last of these with its name goes.
        self._function = tf_private.AtomicFunction(
            self.name, context, tf_private.FunctionType([]), children
        )

    def __call__(self, arguments: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], Any]:
        """Returns the results, and the operation that makes them when in a graph."""
        outputs = self._region.outputs
        if tf.executing_eagerly():
            call = tf_private.context().call_function
            return list(call(self.name.encode(), list(arguments), len(outputs)) or ()), None
        tf_private.add_function.of(tf.compat.v1.get_default_graph())(self._function)
        op = tf_private.partitioned_call(
            self.name,
            arguments,
            self.is_stateful,
            [tensor.dtype.as_datatype_enum for tensor in outputs],
            config=tf_private.context().function_call_options.config_proto_serialized,
            xla_compile_attr=tf.compat.v1.AttrValue(b=True) if self._is_compiled else None,
        )
        if self._is_compiled:
            tf_private.set_attr.of(op)("f", self._as_called_eagerly())
        for result, traced in zip(op.outputs, outputs, strict=True):
            result.set_shape(traced.shape)
        return list(op.outputs), op

    def _as_called_eagerly(self) -> tf.compat.v1.AttrValue:
        """XLA finds compiled code by a function's name and attributes. An eager call adds these."""
        options = tf_private.context().function_call_options
        reference = tf.compat.v1.AttrValue()
        reference.func.name = self.name
        reference.func.attr[MUST_COMPILE].b = True
        reference.func.attr["config_proto"].s = options.config_proto_serialized
        reference.func.attr["executor_type"].s = (options.executor_type or "").encode()
        return reference


def _digest(definitions: Sequence[Any]) -> str:
    content = b"".join(one.SerializeToString(deterministic=True) for one in definitions)
    return hashlib.sha256(content).hexdigest()[:32]


def _function_definition(region: Region) -> Any:
    definition = tf_private.FunctionDef()
    signature = definition.signature
    if region.lane is Lane.XLA:
        definition.attr[MUST_COMPILE].b = True
        definition.attr[NO_INLINE].b = True

    names = {}
    for index, tensor in enumerate(region.inputs):
        names[id(tensor)] = f"kxd_input_{index}"
        signature.input_arg.add(name=names[id(tensor)], type=tensor.dtype.as_datatype_enum)
    constants = dict.fromkeys(
        tensor.op for node in region.nodes for tensor in node.inputs if tensor.op.type == "Const"
    )
    for op in constants:
        definition.node_def.add(name=op.name, op="Const", attr=_attributes(op.node_def))
        names[id(op.outputs[0])] = f"{op.name}:output:0"
    for node in region.nodes:
        names.update(zip(map(id, node.op.outputs), _output_names(node.definition), strict=True))

    members = set(region.nodes)
    for node in region.nodes:
        original = node.definition
        copy = definition.node_def.add(
            name=original.name, op=original.op, attr=_attributes(original)
        )
        copy.input.extend(names[id(tensor)] for tensor in node.inputs)
        # Sorted, since their order follows addresses, and the name must be that of the last run.
        copy.input.extend(sorted({f"^{n.op.name}" for n in node.after if n in members}))
        if placement.is_pinned(original, region.around.replicas):
            copy.device = original.device
        if original.HasField("experimental_type"):
            copy.experimental_type.CopyFrom(original.experimental_type)
        is_stateful = tf_private.op_def(original.op).is_stateful
        signature.is_stateful |= is_stateful
        # Reads too: once the function is inlined, the next region waits for these alone.
        if node.has_effect or is_stateful:
            signature.control_output.append(original.name)
            definition.control_ret[original.name] = original.name

    for index, tensor in enumerate(region.outputs):
        signature.output_arg.add(name=f"kxd_output_{index}", type=tensor.dtype.as_datatype_enum)
        definition.ret[f"kxd_output_{index}"] = names[id(tensor)]
    return definition


def _attributes(definition: tf.compat.v1.NodeDef) -> dict[str, Any]:
    # Colocation names operations that may now be in another region.
    return {name: value for name, value in definition.attr.items() if name != COLOCATION}


def _output_names(definition: tf.compat.v1.NodeDef) -> list[str]:
    """Returns the names by which a function body refers to an operation's outputs."""
    names = []
    for argument in tf_private.op_def(definition.op).output_arg:
        count = 1
        if argument.number_attr:
            count = definition.attr[argument.number_attr].i
        elif argument.type_list_attr:
            count = len(definition.attr[argument.type_list_attr].list.type)
        names += [f"{definition.name}:{argument.name}:{index}" for index in range(count)]
    return names
