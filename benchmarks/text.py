"""Times a whole `fit` on real text in length buckets, compilations included.

python benchmarks/text.py

The text is the documentation in Python's standard library, and the model is the bert workload's.
"""

import ast
import re
import subprocess
import sys
import sysconfig
import time
import zlib
from pathlib import Path

from contender import tensorflow_strategy
from workloads import CLASSES, bert

LENGTHS, BATCH, EPOCHS, PASSES = (8, 12, 16, 24, 32, 48, 64, 96), 32, 3, 2


def paragraphs() -> list[tuple[list[int], int]]:
    """Returns hashed words, each paragraph's with a label that follows from its module."""
    library, found = Path(sysconfig.get_path("stdlib")), []
    for path in sorted(library.glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                for text in (ast.get_docstring(node) or "").split("\n\n"):
                    words = re.findall(r"\w+|[^\w\s]", text.lower())[: LENGTHS[-1]]
                    ids = [1 + zlib.crc32(word.encode()) % 30_521 for word in words]
                    found += [(ids, zlib.crc32(path.name.encode()) % CLASSES)] if ids else []
    return found


def seconds_of_fit(name: str) -> float:
    import keras
    import tensorflow as tf

    import keras_xla_dist as kxd

    strategy = tensorflow_strategy(name, 2)
    rows, labels = zip(*paragraphs() * PASSES, strict=True)
    dataset = (
        tf.data.Dataset.from_tensor_slices((tf.ragged.constant(rows), list(labels)))
        .map(lambda ids, label: (ids, label))
        .shuffle(len(rows), seed=0)
        .bucket_by_sequence_length(
            lambda ids, label: tf.size(ids),
            [length + 1 for length in LENGTHS],
            [BATCH] * (len(LENGTHS) + 1),
            pad_to_bucket_boundary=True,
        )
        .prefetch(2)
    )
    keras.utils.set_random_seed(0)
    with strategy.scope():
        ids = keras.Input((None,), dtype="int32")
        model = keras.Model(ids, keras.layers.Dense(CLASSES)(bert(keras.layers, ids)))
        model = kxd.accelerate(model) if name == "kxd" else model
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    start = time.perf_counter()
    callbacks = [kxd.callbacks.XLAMonitor()] if name == "kxd" else []
    model.fit(dataset, epochs=EPOCHS, shuffle=False, verbose=2, callbacks=callbacks)
    return time.perf_counter() - start


if __name__ == "__main__":
    if sys.argv[1:]:
        print(seconds_of_fit(sys.argv[1]))
    else:
        seconds = {}
        for name in ("kxd", "stock"):
            output = subprocess.check_output([sys.executable, __file__, name], text=True)
            print(output, flush=True)
            seconds[name] = float(output.split()[-1])
        print(f"Speed-up over stock: {seconds['stock'] / seconds['kxd']:.2f}")
