"""Fully fine-tunes a pretrained language model that no device ever holds whole.

It saves a preset, and then shows that stock Keras on one device predicts the same from it.
"""

import argparse
import tempfile

import keras
import keras_nlp
import numpy as np
from fine_tune import make_strategy
from language_model import PRESET, passages

import keras_xla_dist as kxd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default=PRESET)
    parser.add_argument("--rows", type=int, default=8, help="of the global batch")
    parser.add_argument("--length", type=int, default=64, help="tokens in a row")
    parser.add_argument("--steps", type=int, default=8)
    given = parser.parse_args()

    keras.utils.set_random_seed(0)
    with kxd.sharded(make_strategy()):
        model = kxd.accelerate(keras_nlp.models.CausalLM.from_preset(given.preset))
        model.preprocessor.sequence_length = given.length
        model.compile(optimizer=keras.optimizers.AdamW(1e-4), sampler="greedy")

    texts = passages(given.rows * (given.steps + 1), given.length)
    held_out, train = texts[: given.rows], texts[given.rows :]
    before, _ = model.evaluate(held_out, batch_size=given.rows, verbose=0)
    model.fit(train, batch_size=given.rows, shuffle=False, verbose=2)
    after, _ = model.evaluate(held_out, batch_size=given.rows, verbose=0)
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after")
    report = kxd.explain(model, train, batch_size=given.rows, analyze_memory=False)
    print(*report.memory.lines(), sep="\n")

    with tempfile.TemporaryDirectory() as folder:
        model.save_to_preset(folder)
        stock = keras_nlp.models.CausalLM.from_preset(folder)
    ours, theirs = (one.predict(held_out[:2], verbose=0) for one in (model, stock))
    difference = np.abs(ours - theirs).max() / np.abs(theirs).max()
    print(f"Stock Keras's logits differ by {difference:.1e} of the largest.")


if __name__ == "__main__":
    main()
