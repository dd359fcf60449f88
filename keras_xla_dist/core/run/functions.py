"""Turns a region into a function of TensorFlow's runtime.

The function's definition is written straight from the region's nodes, with no tracing. A compiled
region is named by a hash of its content, so that equal regions share XLA's code.
"""

import functools
import hashlib
import itertools
import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.graph import bodies, op_facts
from keras_xla_dist.core.graph.flow import Node
from keras_xla_dist.core.plan import placement
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Region
from keras_xla_dist.core.private.tf_private import (
    COLOCATION,
    MUST_COMPILE,
    NO_INLINE,
    READ_ONLY,
    tf_private,
)

_serial_numbers = itertools.count()


class RegionFunction:
    """Wraps a region so that it can be called eagerly or in a graph, on any replica's device."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._is_compiled = region.lane is Lane.XLA
        self._function = _function_of(region.nodes, region.inputs, region.outputs, region, True)
        self.name = self._function.name.decode()
        self.is_stateful = any(op_facts.is_stateful(node.type) for node in region.nodes)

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
        # Unless the variables are marked read-only, the graph makes the replicas take turns.
        if self._region.is_shared:
            handles = [i for i, tensor in enumerate(arguments) if tensor.dtype == tf.resource]
            tf_private.set_attr.of(op)(READ_ONLY, tf.compat.v1.AttrValue(list={"i": handles}))
        for result, traced in zip(op.outputs, outputs, strict=True):
            result.set_shape(traced.shape)
        return list(op.outputs), op

    def _as_called_eagerly(self) -> tf.compat.v1.AttrValue:
        """Returns a reference to the function with the attributes that an eager call adds.

        XLA finds compiled code by a function's name and attributes, so both calls then share it.
        """
        options = tf_private.context().function_call_options
        reference = tf.compat.v1.AttrValue()
        reference.func.name = self.name
        reference.func.attr[MUST_COMPILE].b = True
        reference.func.attr["config_proto"].s = options.config_proto_serialized
        reference.func.attr["executor_type"].s = (options.executor_type or "").encode()
        return reference


def _function_of(
    nodes: Sequence[Node],
    inputs: Sequence[tf.Tensor],
    outputs: Sequence[tf.Tensor],
    region: Region,
    is_outermost: bool = False,
) -> Any:
    """Adds a function to the runtime, for a region or for a body within it."""
    definition = tf_private.FunctionDef()
    signature, names, children = definition.signature, {}, []
    if region.lane is Lane.XLA and is_outermost:
        definition.attr[MUST_COMPILE].b = definition.attr[NO_INLINE].b = True
    for index, tensor in enumerate(inputs):
        names[id(tensor)] = f"kxd_input_{index}"
        signature.input_arg.add(name=names[id(tensor)], type=tensor.dtype.as_datatype_enum)
    renames = region.lane is Lane.XLA and region.is_part
    add = functools.partial(_add, definition, renames)
    for tensor in (*(tensor for node in nodes for tensor in node.inputs), *outputs):
        if id(tensor) not in names and tensor.op.type == "Const":
            names[id(tensor)] = f"{add(tensor.op.node_def).name}:output:0"
    copies = {node: add(node.definition) for node in nodes}
    for node, copy in copies.items():
        names.update(zip(map(id, node.op.outputs), _output_names(copy), strict=True))
    for node, copy in copies.items():
        copy.input.extend(names[id(tensor)] for tensor in node.inputs)
        # Sorted, since their order follows memory addresses, and the function's hash must be the
        # same in every run.
        copy.input.extend(sorted({f"^{copies[n].name}" for n in node.after if n in copies}))
        if placement.is_pinned(node.definition, region.around.replicas):
            copy.device = node.definition.device
        if node.bodies:
            for reference, body in zip(bodies.references(copy), node.bodies, strict=True):
                children.append(_function_of(body.nodes, body.inputs, body.outputs, region))
                reference.name = children[-1].name
        else:
            children += bodies.functions_called(node.op.graph, copy)
        is_stateful = op_facts.is_stateful(node.type)
        signature.is_stateful |= is_stateful
        # Reads are control outputs too: once the function is inlined, the next region waits only
        # for those.
        if node.has_effect or is_stateful:
            signature.control_output.append(copy.name)
            definition.control_ret[copy.name] = copy.name
    for index, tensor in enumerate(outputs):
        signature.output_arg.add(name=f"kxd_output_{index}", type=tensor.dtype.as_datatype_enum)
        definition.ret[f"kxd_output_{index}"] = names[id(tensor)]

    if region.lane is Lane.XLA:  # XLA keeps compiled code under the name, also on disk.
        identity = hashlib.sha256(definition.SerializeToString(deterministic=True)).hexdigest()[:32]
    else:  # Kernels may have state, which equal regions must not share.
        identity = f"{next(_serial_numbers)}_{os.getpid()}"
    signature.name = f"kxd_{region.lane.name.lower() if is_outermost else 'body'}_{identity}"
    context = tf_private.context()
    context.add_function_def(definition)
    # The runtime forgets the definition when the last of these with its name goes.
    return tf_private.AtomicFunction(signature.name, context, tf_private.FunctionType([]), children)


def _add(function: Any, renames: bool, original: tf.compat.v1.NodeDef) -> tf.compat.v1.NodeDef:
    function.node_def.append(original)
    copy = function.node_def[-1]
    if renames:
        copy.name = f"{copy.op}_{len(function.node_def)}"
    for field in ("input", "device", "experimental_debug_info"):
        copy.ClearField(field)
    copy.attr.pop(COLOCATION, None)  # It names operations that may now be in another region.
    return copy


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
