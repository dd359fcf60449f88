"""Has the GPU compiler compile one HLO module, and counts the work in what it makes."""

import atexit
import dataclasses
import functools
import json
import math
import os
import pickle
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.compiler.xla.service import hlo_pb2

ENVIRONMENT = Path(__file__).parents[2] / ".venv-gpu"
# The roofline of an H100. Products of float32 use TF32, at half the rate of 16 bits.
BYTES_PER_SECOND, HALF_OPERATIONS_PER_SECOND, LAUNCH_SECONDS = 3.35e12, 800e12, 4e-6
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_NO_KERNEL |= {"after-all", "async-done", "copy-done"}
_READ_A_PART = {"slice", "dynamic-slice", "gather"}
_UPDATE_IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}  # With the operand that is written.


class NotCompiled(Exception):
    """The GPU compiler has refused a module."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    kind: str  # "copy", "product" or "other"
    bytes: int
    seconds: float
    times: int  # That it is launched in a step.
    name: str


@dataclasses.dataclass(frozen=True)
class Program:
    scratch: int  # Bytes beside its arguments and results.
    results: int  # Bytes of those that do not take a variable's place.
    kernels: list[Kernel]
    trip_counts: list[int | None]
    copied_variables: list[int]  # The bytes of each that is updated by way of a copy.
    text: str


@functools.cache
def compiled(hlo: bytes) -> Program:
    server = _server()
    pickle.dump(hlo, server.stdin)
    server.stdin.flush()
    if "error" in (answer := pickle.load(server.stdout)):
        raise NotCompiled(answer["error"])
    reader = _Reader(hlo_pb2.HloModuleProto.FromString(answer["module"]))
    kernels = list(reader.kernels(reader.entry, 1))
    figures = answer["scratch"], answer["results"], kernels, reader.trip_counts
    return Program(*figures, reader.copied_variables(), answer["text"])


@functools.cache
def _server() -> subprocess.Popen:
    if not ENVIRONMENT.exists():
        raise FileNotFoundError("Run benchmarks/gpu_compiler/install to get the GPU compiler.")
    ours = {name: value for name, value in os.environ.items() if "XLA_FLAGS" not in name}
    server = subprocess.Popen(
        [ENVIRONMENT / "bin" / "python", "-P", Path(__file__).with_name("server.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=ours | {"JAX_PLATFORMS": "cpu"},
    )
    atexit.register(server.communicate)
    return server


def _bytes(shape: xla_data_pb2.ShapeProto) -> int:
    if shape.tuple_shapes:
        return sum(map(_bytes, shape.tuple_shapes))
    name = xla_data_pb2.PrimitiveType.Name(shape.element_type)
    bits = int(name.lstrip("BCFSU").partition("E")[0]) if name[-1].isdigit() else 8
    return math.prod(shape.dimensions) * bits // 8


class _Reader:
    def __init__(self, module: hlo_pb2.HloModuleProto) -> None:
        self._module = module
        self._computations = {one.id: one for one in module.computations}
        self.entry = self._computations[module.entry_computation_id]
        self.trip_counts: list[int | None] = []

    def kernels(self, computation, times: int) -> Iterator[Kernel]:
        """Counts every branch, and a loop's body once for each trip."""
        by_id = {one.id: one for one in computation.instructions}
        for one in computation.instructions:
            called = [self._computations[number] for number in one.called_computation_ids]
            if one.opcode in ("while", "conditional", "call", "async-start"):
                trips = 1
                if one.opcode == "while":
                    known = self._settings(one).get("known_trip_count")
                    self.trip_counts.append(known and int(known.get("n", 0)))
                    trips = self.trip_counts[-1] or 1
                for body in called:
                    yield from self.kernels(body, times * trips)
            elif one.opcode not in _NO_KERNEL:
                operands = [by_id[number] for number in one.operand_ids]
                yield self._kernel(one, operands, called, times)

    def copied_variables(self) -> list[int]:
        """Returns the sizes of the copies that are made of a variable, or of its new value."""
        by_id = {one.id: one for one in self.entry.instructions}
        aliases = self._module.input_output_alias.entries
        numbers, root = {alias.parameter_number for alias in aliases}, by_id[self.entry.root_id]
        outputs = [
            root.operand_ids[a.output_shape_index[0]] for a in aliases if a.output_shape_index
        ]

        def source(one):
            return source(by_id[one.operand_ids[0]]) if one.opcode == "bitcast" else one

        def is_copy(one) -> bool:
            fused = [self._computations[n] for n in one.called_computation_ids]
            inside = {i.opcode for i in fused[0].instructions} if one.opcode == "fusion" else set()
            if one.opcode != "copy" and inside != {"parameter", "copy"}:
                return False
            # One into another layout, as cuDNN wants of a filter, is a transpose.
            return one.shape.layout == by_id[one.operand_ids[0]].shape.layout

        def reads_a_variable(one) -> bool:
            read = source(by_id[one.operand_ids[0]])
            return read.opcode == "parameter" and read.parameter_number in numbers

        written = {source(by_id[number]).id for number in outputs}
        copies = filter(is_copy, self.entry.instructions)
        return [_bytes(one.shape) for one in copies if one.id in written or reads_a_variable(one)]

    def _settings(self, instruction) -> dict:
        text = instruction.backend_config
        if not text and instruction.HasField("backend_config_payload"):
            payload = instruction.backend_config_payload
            text = payload.value or self._module.payloads[payload.id]
        return json.loads(text or "{}")

    def _kernel(self, one, operands, called, times: int) -> Kernel:
        moved = _bytes(one.shape) + sum(_bytes(operand.shape) for operand in operands)
        kind, seconds = "copy" if one.opcode == "copy" else "other", 0.0
        if one.opcode == "fusion":
            moved = _moved_by_fusion(one, called[0])
        elif one.opcode == "custom-call" and (operations := self._operations(one, operands)):
            result = (one.shape.tuple_shapes or [one.shape])[0]
            moved += _bytes(result) - _bytes(one.shape)  # The rest is the library's workspace.
            is_wide = operands[0].shape.element_type == xla_data_pb2.F32
            kind, seconds = "product", operations * (1 + is_wide) / HALF_OPERATIONS_PER_SECOND
        seconds = LAUNCH_SECONDS + max(seconds, moved / BYTES_PER_SECOND)
        return Kernel(kind, moved, seconds, times, one.name)

    def _operations(self, call, operands) -> int:
        result = (call.shape.tuple_shapes or [call.shape])[0].dimensions
        left, right = (operand.shape.dimensions for operand in (operands * 2)[:2])
        if "cublas" in call.custom_call_target:
            numbers = self._settings(call)["gemm_backend_config"]["dot_dimension_numbers"]
            depth = math.prod(left[int(axis)] for axis in numbers["lhs_contracting_dimensions"])
            return 2 * depth * math.prod(result)
        if "cudnn$conv" not in call.custom_call_target:
            return 0
        kernel, image = right, left if "BackwardInput" in call.custom_call_target else result
        if "BackwardFilter" in call.custom_call_target:
            kernel, image = result, right
        channels = image[call.convolution_dimension_numbers.output_feature_dimension]
        return 2 * math.prod(image) * math.prod(kernel) // channels


def _moved_by_fusion(fusion, body) -> int:
    """A slice reads only its part of an operand, and an update in place writes only its part."""
    by_id, readers = {one.id: one for one in body.instructions}, {}
    for one in body.instructions:
        for number in one.operand_ids[one.opcode in _UPDATE_IN_PLACE :]:
            readers.setdefault(number, []).append(one)

    def read(value) -> int:
        whole = _bytes(value.shape)
        parts = (
            read(one) if one.opcode == "bitcast" else _bytes(one.shape) if is_part else whole
            for one in readers.get(value.id, ())
            for is_part in [one.opcode in _READ_A_PART and one.operand_ids[0] == value.id]
        )
        return min(sum(parts), whole) if value.id != body.root_id else whole

    written = _bytes(fusion.shape)
    for one in (one for one in body.instructions if one.opcode in _UPDATE_IN_PLACE):
        part = by_id[one.operand_ids[_UPDATE_IN_PLACE[one.opcode]]]
        written += _bytes(part.shape) - _bytes(one.shape)
    parameters = (one for one in body.instructions if one.opcode == "parameter")
    return sum(map(read, parameters)) + max(written, 0)
