"""Runs in the compiler's own environment. Takes pickled HLO modules, and answers with their code.

JAX's CUDA plugin holds XLA's GPU compiler, and can target a card that is only described to it.
"""

import os
import pickle
import sys

import jax
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import _jax
from jax.experimental import topologies

CARD = {
    "cuda_compute_capability": "{major: 9}",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    # Far more than the card has, or XLA would recompute by itself, on which no plan may rely.
    "device_memory_size": 10**13,
    "memory_bandwidth": 335 * 10**10,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


def described_card() -> jax.Device:
    jax.devices()  # This loads the plugin.
    facts = " ".join(f"{name}: {value}" for name, value in CARD.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"gpu_device_info {{{facts}}} "
        "dnn_version_info {major: 9 minor: 10} runtime_version {major: 12 minor: 9}"
    )
    found = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    return found.devices[0]


def without_copies(module: mlir.ir.Module) -> None:
    """Drops the copies that TensorFlow asks for, since StableHLO has no such operation."""
    copies = []

    def visit(operation: mlir.ir.Operation) -> mlir.ir.WalkResult:
        copies.extend([operation] if operation.name == "mhlo.copy" else [])
        return mlir.ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for copy in copies:
        copy.result.replace_all_uses_with(copy.operands[0])
        copy.erase()


def compile_module(hlo: bytes, card: jax.Device) -> dict:
    # Without a card, nothing can time Triton's products against those of cuBLAS.
    options = compiler.get_compile_options(1, 1, [[0]], {"xla_gpu_enable_triton_gemm": False})
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(_jax.mlir.hlo_to_stablehlo(hlo))
        without_copies(module)
        program = card.client.compile(module, _jax.DeviceList((card,)), options)
    memory, (optimised,) = program.get_compiled_memory_stats(), program.hlo_modules()
    return {
        "scratch": memory.temp_size_in_bytes,
        "results": memory.output_size_in_bytes - memory.alias_size_in_bytes,
        "module": optimised.as_serialized_hlo_module_proto(),
        "text": optimised.to_string(),
    }


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the libraries print must not mix with the answers.
    h100 = described_card()
    while sys.stdin.buffer.peek(1):
        try:
            answer = compile_module(pickle.load(sys.stdin.buffer), h100)
        except Exception as error:
            answer = {"error": str(error)}
        pickle.dump(answer, answers)
        answers.flush()
