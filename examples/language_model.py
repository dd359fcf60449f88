"""Fine-tunes a pretrained language model on raw text within a limit on memory, then generates.

The text is the documentation in Python's standard library, which every machine already has.
"""

import argparse
import random

import keras
import keras_nlp
from fine_tune import make_strategy, sentences

import keras_xla_dist as kxd

PRESET = "hf://distilbert/distilgpt2"


def passages(count: int, words: int) -> list[str]:
    """Returns runs of sentences, each long enough to fill a row."""
    found, texts = sentences(["*.py"]), [""]
    random.Random(0).shuffle(found)
    while len(texts) <= count:
        texts[-1] += f"{found.pop()} "
        texts += [""] if len(texts[-1].split()) >= words else []
    return texts[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default=PRESET)
    parser.add_argument("--limit", type=float, default=500e6, help="bytes on each device")
    parser.add_argument("--rows", type=int, default=16, help="of the global batch")
    parser.add_argument("--length", type=int, default=256, help="tokens in a row")
    parser.add_argument("--steps", type=int, default=6)
    given = parser.parse_args()

    keras.utils.set_random_seed(0)
    with make_strategy().scope():
        model = kxd.accelerate(keras_nlp.models.CausalLM.from_preset(given.preset))
        model.preprocessor.sequence_length = given.length
        model.backbone.enable_lora(rank=8)
        model.compile(
            optimizer=keras.optimizers.AdamW(3e-3),
            sampler="greedy",
            jit_compile="auto",
            distribute_options=kxd.Options(memory_limit=given.limit),
        )

    texts = passages(given.rows * (given.steps + 1), given.length)
    held_out, train = texts[: given.rows], texts[given.rows :]
    before, _ = model.evaluate(held_out, batch_size=given.rows, verbose=0)
    model.fit(train, batch_size=given.rows, shuffle=False, verbose=2)
    print(*kxd.explain(model, train, batch_size=given.rows).memory.lines(), sep="\n")
    after, _ = model.evaluate(held_out, batch_size=given.rows, verbose=0)
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after")
    print("Generated:", model.generate("Return the number of", max_length=24).strip())


if __name__ == "__main__":
    main()
