"""Computes what fits on many GPUs, and how long their exchanges take. Nothing here is measured.

The bytes for a parameter and the rounds for a layer are read from real plans of a small Llama.
"""

from typing import NamedTuple

from benchmarks import results
from benchmarks.frameworks import tensorflow_strategy
from benchmarks.suites.sharding import Llama

GPUS, MEMORY, PER_MACHINE, TOKENS = (8, 64, 512), 80e9, 8, 4096  # On each GPU, in rows of 2,048.
OPERATIONS_PER_SECOND = 400e12
# Bytes a second that a GPU receives, and the seconds of one hop of a ring. Between machines, the
# rings share all of a machine's network cards.
WITHIN_A_MACHINE, BETWEEN_MACHINES = (300e9, 5e-6), (200e9, 10e-6)
SHAPES = {
    "8 billion": (8.03e9, 32, 4096, 32),
    "70 billion": (70.6e9, 80, 8192, 64),
    "405 billion": (405e9, 126, 16384, 128),
}
WORDS, LENGTH = 128_256, 2048


class Rates(NamedTuple):
    bytes_per_parameter: float  # That a replica receives, of very many.
    rounds_per_layer: float


def rates() -> Rates:
    strategy, found = tensorflow_strategy("kxd", 4), []
    import keras_xla_dist as kxd

    for layers in (2, 4):
        llama = Llama(1024, layers, 4, 1024, 2816, steps=0)
        model = llama.compiled(kxd.sharded(strategy), dtype="mixed_bfloat16")
        # So small that a unit is a single matrix, as in a large model.
        kxd.accelerate(model, distribute_options=kxd.Options(collective="ring", bucket_bytes=0))
        report = kxd.explain(model, *llama.data(), batch_size=8, analyze_memory=False)
        rounds = sum(part.kind == "exchange" for part in report.parts)
        found.append((llama.parameters, sum(report.traffic.values()) * 4 / 3, layers, rounds))
    parameters, received, layers, rounds = (b - a for a, b in zip(*found, strict=True))
    return Rates(received / parameters, rounds / layers)


def row(name: str, count: int, known: Rates) -> list[str]:
    parameters, layers, width, heads = SHAPES[name]
    # The head is the largest unit: two of those in 16 bits, and the gradient of one in 32.
    gathered = WORDS * width * (2 * 2 + 4)
    # Two 16-bit states for each layer, and one row's attention scores three times in float32.
    activations = TOKENS * width * layers * 2 * 2 + 3 * 4 * heads * LENGTH**2
    held = 16 * parameters / count + gathered + activations
    speed, hop = WITHIN_A_MACHINE if count <= PER_MACHINE else BETWEEN_MACHINES
    sending = known.bytes_per_parameter * parameters * (count - 1) / count / speed
    exchanges = sending + known.rounds_per_layer * layers * (count - 1) * hop
    work = 8 * parameters * TOKENS / OPERATIONS_PER_SECOND  # With the forward pass twice.
    shares = exchanges / (exchanges + work), max(exchanges - work, 0) / max(exchanges, work)
    fits = f"{held / 1e9:.0f}" + ("" if held <= MEMORY else " (too much)")
    return [
        name,
        str(count),
        fits,
        f"{work:.1f}",
        f"{exchanges:.1f}",
        *(f"{s:.0%}" for s in shares),
    ]


if __name__ == "__main__":
    print(measured := rates())
    head = ["Parameters", "GPUs", "GB on each", "Arithmetic, s", "Exchanges, s"]
    head += ["Share in exchanges: none hidden", "all overlapped"]
    print(results.markdown(head, [row(name, count, measured) for name in SHAPES for count in GPUS]))
