"""Trains and predicts across workers, with the padding skipped."""

import functools
import sys
from pathlib import Path

import tensorflow as tf

from tests import lean, padded
from tests.cluster import save_result
from tests.test_padding import compiled, outcome

if __name__ == "__main__":
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with lean.in_pieces() as lengths:
        build = functools.partial(padded.with_mask_zero, dropout=0.3)
        model = compiled(build, strategy, skip_padding=True)
        found = outcome(model, {"x": padded.IDS, "y": padded.LABELS}, ["predict"])
    save_result(Path(sys.argv[1]), strategy.cluster_resolver.task_id, (found, lengths))
