"""Fine-tunes DistilBERT on several replicas, with XLA on and the optimizer sharded.

It learns which part of Python's standard library a sentence of documentation comes from. That
is real text which every machine already has.
"""

import ast
import random
import re
import sysconfig
from pathlib import Path

import keras
import keras_nlp
import tensorflow as tf

import keras_xla_dist as kxd

TOPICS = {
    "e-mail": ["email/**/*.py", "mailbox.py", "smtplib.py", "imaplib.py"],
    "concurrency": ["asyncio/*.py", "threading.py", "concurrent/**/*.py", "queue.py"],
    "numbers": ["_pydecimal.py", "statistics.py", "fractions.py", "random.py", "numbers.py"],
    "files": ["shutil.py", "tarfile.py", "pathlib.py", "pathlib/*.py", "tempfile.py", "os.py"],
}
TRAIN_PER_TOPIC, TEST_PER_TOPIC, BATCH_SIZE = 160, 40, 16


def sentences(patterns: list[str]) -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    found = set()
    for path in (path for pattern in patterns for path in library.glob(pattern)):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                prose = " ".join((ast.get_docstring(node) or "").partition(">>>")[0].split())
                found.update(s for s in re.split(r"(?<=\.) ", prose) if len(s.split()) >= 8)
    return sorted(found)


def load_data() -> list[tuple[list[str], list[int]]]:
    """Returns the training and the held-out sentences, each with their labels."""
    shuffler, train, test = random.Random(0), [], []
    for label, patterns in enumerate(TOPICS.values()):
        chosen = shuffler.sample(sentences(patterns), TRAIN_PER_TOPIC + TEST_PER_TOPIC)
        train += [(text, label) for text in chosen[:TRAIN_PER_TOPIC]]
        test += [(text, label) for text in chosen[TRAIN_PER_TOPIC:]]
    shuffler.shuffle(train)
    return [([text for text, _ in pairs], [label for _, label in pairs]) for pairs in (train, test)]


def make_strategy() -> tf.distribute.Strategy:
    if len(tf.config.list_physical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    tf.config.set_visible_devices([], "GPU")
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def make_model(strategy: tf.distribute.Strategy) -> keras.Model:
    with strategy.scope():
        preset = "hf://distilbert/distilbert-base-uncased"
        model = kxd.accelerate(
            keras_nlp.models.TextClassifier.from_preset(preset, num_classes=len(TOPICS))
        )
        model.compile(
            optimizer=keras.optimizers.Adam(5e-5),
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            jit_compile="auto",
            distribute_options=kxd.Options(shard="optimizer"),
        )
    return model


def train_and_test(strategy: tf.distribute.Strategy) -> keras.Model:
    keras.utils.set_random_seed(0)
    train, test = load_data()
    model = make_model(strategy)
    model.fit(*train, batch_size=BATCH_SIZE, shuffle=False, callbacks=[kxd.callbacks.XLAMonitor()])

    _, accuracy = model.evaluate(*test, batch_size=len(test[0]) // 2, verbose=0)
    print(f"Held-out accuracy: {accuracy:.2f} (chance is {1 / len(TOPICS):.2f})")
    return model


if __name__ == "__main__":
    train_and_test(make_strategy())
