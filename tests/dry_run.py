"""Runs the GPU path on logical CPUs, and reads what it would ask of GPUs.

`CPU:0` is the host, and the other CPUs play GPUs. TensorFlow places and optimises each step as
ever. Its wheel holds the GPUs' kernel registry even where there is no GPU, and that says which
operations could run there, and which of their tensors would be in the host's memory.
"""

import collections
import contextlib
import dataclasses
import fcntl
import functools
import json
import os
import threading
from pathlib import Path
from unittest import mock

import pytest
import tensorflow as tf
from tensorflow.python.distribute import (
    collective_all_reduce_strategy,
    mirrored_run,
    mirrored_strategy,
)
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels, op_def_registry

from keras_xla_dist.core import devices, pipeline
from keras_xla_dist.core.comm import collectives
from keras_xla_dist.core.graph.copying import copy_op
from keras_xla_dist.core.graph.flow import in_every_body
from keras_xla_dist.core.private.tf_private import MUST_COMPILE
from keras_xla_dist.core.run.driver import Driver
from keras_xla_dist.integration.data import prefetch

# By `CreateCollective` in base_collective_executor.cc, and `ToNcclType` in nccl_manager.cc.
_CARRIED = tf.float16, tf.float32, tf.float64, tf.int64
_COUNTS = Path(__file__).with_name("gpu_path_counts.json")
_STRICT_COLLECTIVES = {}
_one_thread = threading.Lock()  # Patches that overlap would not be undone.
_RAW_OPS, _make_collective = dict(vars(tf.raw_ops)), collectives._collective.__wrapped__
_CALLS = "PartitionedCall", "StatefulPartitionedCall"
_ALWAYS_ON_THE_HOST = tf.string.as_datatype_enum, tf.resource.as_datatype_enum
_INT32 = tf.int32.as_datatype_enum
# These launch no kernel.
_FREE = frozenset(
    """
    _Arg _Retval Bitcast Const EnsureShape Enter Exit ExpandDims Identity IdentityN LoopCond Merge
    NextIteration NoOp PlaceholderWithDefault ReadVariableOp Reshape Squeeze Switch _SwitchN
    """.split()
)


@dataclasses.dataclass(frozen=True)
class PlayedGpus(devices.Hardware):
    """With a card each, they get NCCL. On one card, they get the ring."""

    card: str | None = None
    host_too: bool = False

    def kind(self, device):
        return "GPU" if self.host_too or not _is_host(device) else "CPU"

    def cards(self, gpus):
        return [self.card or gpu for gpu in gpus]

    def memory(self, gpu):
        return 2**34

    def memory_in_use(self, gpu):
        return 0


@contextlib.contextmanager
def gpus(collective="ring"):
    """Has TensorFlow, and this package, take the routes that they take on GPUs."""
    if tf.config.list_logical_devices("GPU"):  # `KXD_TEST_DEVICE=GPU`
        yield
        return
    played = PlayedGpus(None if collective == "nccl" else "the one card")
    with contextlib.ExitStack() as stack:
        for module in (collective_all_reduce_strategy, mirrored_run, mirrored_strategy):
            stack.enter_context(mock.patch.object(module, "_is_gpu_device", return_value=True))
        stack.enter_context(mock.patch.object(devices, "hardware", played))
        stack.enter_context(mock.patch.object(prefetch, "SMALLEST_BYTES", 1))
        strict = functools.partial(_strict_collective, collective)
        stack.enter_context(mock.patch.object(collectives, "_collective", strict))
        yield


def other_kernels(cure):
    """Has each replica round its sums and products in its own way. `cure` is the pass for that."""

    @in_every_body
    def disturb(edit, target):
        for node in edit.flow.nodes:
            if node.type in ("Sum", "Mean", "MatMul") and node.op.outputs[0].dtype == tf.float32:
                with edit.in_place_of(node):
                    noise = tf.raw_ops.RandomUniform(shape=tf.shape(0), dtype=tf.float32)
                    result = copy_op(node.op, node.inputs).outputs[0] * (1 + 2e-6 * noise)
                edit.replace(node.op.outputs[0], result)

    passes = list(pipeline.PASSES)
    place = passes.index(pipeline.agree_on_rounding)
    passes[place : place + 1] = [cure, disturb] if cure else [disturb]
    return mock.patch.object(pipeline, "PASSES", passes)


def _strict_collective(expected, group, kind, device, dtype):
    """Traces the package's own function, over operations that refuse what GPUs refuse."""
    assert _is_host(device) or group.implementation == expected
    key = group, kind, device, dtype
    if key not in _STRICT_COLLECTIVES:
        names = "ReduceV2", "GatherV2", "ReduceScatterV2", "AllToAllV2"
        strict = {f"Collective{name}": functools.partial(_as_on_gpus, name) for name in names}
        with _one_thread, mock.patch.dict(vars(tf.raw_ops), {} if _is_host(device) else strict):
            _STRICT_COLLECTIVES[key] = _make_collective(*key)
    return _STRICT_COLLECTIVES[key]


def _as_on_gpus(name, input, **arguments):
    count, hint = arguments["group_size"], arguments["communication_hint"]
    assert input.dtype in _CARRIED, f"GPUs refuse a {name} of {input.dtype.name}."
    assert hint == "nccl" or name in ("ReduceV2", "GatherV2"), f"The GPUs' ring has no {name}."
    size, parts = tf.size(input), count if name == "ReduceScatterV2" else 1
    is_accepted = (size > 0) & (size % parts == 0)
    check = tf.raw_ops.Assert(condition=is_accepted, data=[f"GPUs refuse a {name} of size", size])
    with tf.control_dependencies([check]):
        if name != "ReduceScatterV2":
            return _RAW_OPS[f"Collective{name}"](input=input, **arguments)
        del arguments["merge_op"], arguments["final_op"]  # CPUs have no reduce-scatter.
        rows = _RAW_OPS["CollectiveAllToAllV2"](input=tf.reshape(input, [count, -1]), **arguments)
        return tf.reduce_sum(rows, 0)


@dataclasses.dataclass
class Step:
    """What a steady step asks of the busiest GPU."""

    without_kernel: set[str]
    waits: list[str]  # For each value that the host needs from a GPU, its maker and its user.
    launches: int  # Of XLA's programs, and of TensorFlow's own kernels.
    copies: int  # From the host, or from another GPU.
    collectives: int
    graph: object

    @property
    def counts(self):
        return self.launches, self.copies, self.collectives


@contextlib.contextmanager
def steady_steps():
    """Gives a list, to which each kind of step is added when it first runs as one graph."""
    steps, call = [], Driver._call

    def watched(driver, *arguments):
        known = len(driver._graphs)
        first_gpu = tf.device(driver.program.replicas.devices[0])  # It gets what has no device.
        with first_gpu, context.collect_graphs(optimized=True) as graphs:
            results = call(driver, *arguments)
        if len(driver._graphs) > known:
            steps.append(read(max(graphs, key=lambda graph: len(graph.node))))
        return results

    with mock.patch.object(Driver, "_call", watched):
        yield steps


def assert_fit_for_gpus(name, steps, may_wait=False, on_the_host=()):
    """With `KXD_RECORD_COUNTS=1`, it writes down the counts in place of comparing them.

    Args:
        may_wait: Whether the step's author has asked for a value that only a GPU has.
        on_the_host: Operations that the author has chosen, although no GPU has them.
    """
    if tf.config.list_logical_devices("GPU"):
        return
    assert steps, "No step has run as a graph."
    counts = list(map(max, zip(*(step.counts for step in steps), strict=True)))
    if os.environ.get("KXD_RECORD_COUNTS"):
        _record(name, counts)
    missing = {label for step in steps for label in step.without_kernel}
    missing = sorted(label for label in missing if not label.startswith(tuple(on_the_host)))
    assert not missing, f"GPUs have no kernel for {missing}."
    waits = sorted({wait for step in steps for wait in step.waits})
    assert bool(waits) == may_wait, f"The host waits for {waits}."
    recorded = json.loads(_COUNTS.read_text())[name]
    is_within = all(count <= most for count, most in zip(counts, recorded, strict=True))
    assert is_within, f"Launches, copies and collectives are {counts}, and were {recorded}."


@contextlib.contextmanager
def fails(words):
    """Expects an assertion about a step to fail, and records none of its figures."""
    with (
        pytest.raises(AssertionError, match=words),
        mock.patch.dict("os.environ", KXD_RECORD_COUNTS=""),
    ):
        yield


def _record(name, counts):
    with _COUNTS.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        table = json.load(file) | {name: counts}
        file.seek(0)
        lines = (f"  {json.dumps(key)}: {table[key]}" for key in sorted(table))
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
        file.truncate()


def read(graph):
    """Takes a graph that is placed and optimised."""
    nodes = {node.name: node for node in graph.node}
    on_gpus = [node for node in graph.node if not _is_host(node.device)]
    without_kernel = {_label(n) for n in on_gpus if not _has_kernel(n) and not _has_strings(n)}
    waits, copies = collections.defaultdict(dict), collections.defaultdict(set)
    for user in graph.node:
        for place, name in enumerate(name for name in user.input if not name.startswith("^")):
            maker, _, index = name.partition(":")
            maker = nodes[maker]
            source, goal = _memory(maker, "output", int(index or 0)), _memory(user, "input", place)
            if source and not goal:
                waits[source][name] = f"{_label(maker)} -> {_label(user)}"
            elif goal and source != goal:
                copies[goal].add(name)

    def most(counts):
        return max(collections.Counter(n.device for n in on_gpus if counts(n)).values(), default=0)

    return Step(
        without_kernel,
        sorted(max(waits.values(), key=len, default={}).values()),
        most(lambda node: _launches(node) and not is_collective(node)),
        max(map(len, copies.values()), default=0),
        most(is_collective),
        graph,
    )


def _is_host(device):
    return tf.DeviceSpec.from_string(device).device_index in (0, None)


def is_compiled(node):
    return node.op in _CALLS and node.attr[MUST_COMPILE].b


def is_collective(node):
    name = node.attr["f"].func.name if node.op in _CALLS else node.op
    return name.startswith(("__inference_collective_", "Collective", "Nccl"))


def _launches(node):
    if node.op in _CALLS:
        return True
    outputs = range(len(_arguments(node, "output")))
    return node.op not in _FREE and any(_memory(node, "output", index) for index in outputs)


def _label(node):
    if node.op in _CALLS:
        return "XLA" if is_compiled(node) else "a call"
    dtypes = sorted({tf.as_dtype(value.type).name for value in node.attr.values() if value.type})
    return f"{node.op}({', '.join(dtypes)})"


def _attribute(node, name):
    if name in node.attr:
        return node.attr[name]
    return next(a.default_value for a in op_def_registry.get(node.op).attr if a.name == name)


def _arguments(node, side):
    """Returns the name and the dtype of each input or output."""
    found = []
    for one in getattr(op_def_registry.get(node.op), f"{side}_arg"):
        if one.type_list_attr:
            dtypes = _attribute(node, one.type_list_attr).list.type
        else:
            count = _attribute(node, one.number_attr).i if one.number_attr else 1
            dtypes = [one.type or _attribute(node, one.type_attr).type] * count
        found += [(one.name, dtype) for dtype in dtypes]
    return found


def _has_strings(node):
    """TensorFlow moves these to the host, where their inputs are already."""
    arguments = _arguments(node, "input") + _arguments(node, "output")
    return any(dtype == tf.string for _, dtype in arguments)


def _has_kernel(node):
    return node.op in _CALLS or _kernel(node) is not None


def _kernel(node):
    def allows(rule):
        value, allowed = _attribute(node, rule.name), rule.allowed_values.list.type
        return not allowed or set(allowed) >= set([value.type] if value.type else value.list.type)

    return next((k for k in _gpu_kernels(node.op) if all(map(allows, k.constraint))), None)


@functools.cache
def _gpu_kernels(op_type):
    registered = [k for k in kernels.get_registered_kernels_for_op(op_type).kernel if not k.label]
    return [k for kind in ("GPU", "DEFAULT") for k in registered if k.device_type == kind]


def _memory(node, side, index):
    """Returns the GPU that holds an input or an output, or None for the host."""
    name, dtype = _arguments(node, side)[index]
    if _is_host(node.device) or dtype in _ALWAYS_ON_THE_HOST:
        return None
    if is_compiled(node):  # XLA takes sizes from the host, and leaves every result on the GPU.
        is_on_host = side == "input" and index in node.attr["_input_hostmem"].list.i
    elif node.op in (*_CALLS, "_Arg", "_Retval"):
        is_on_host = dtype == _INT32
    else:
        kernel = _kernel(node)
        is_on_host = kernel is None or name in kernel.host_memory_arg
    return None if is_on_host else node.device
