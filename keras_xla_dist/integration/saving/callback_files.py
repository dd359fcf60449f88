"""Protects the files that callbacks wrote before `fit` stopped, when that `fit` resumes.

A `CSVLogger` appends to its log and drops the rows of epochs that run again. A `ModelCheckpoint`'s
best file is copied if its score is unknown.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import keras

from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.saving import files


@contextlib.contextmanager
def appending(logger: keras.callbacks.CSVLogger) -> Iterator[None]:
    """Makes a `CSVLogger` append to its file for a `with` block."""
    before, logger.append = logger.append, True
    try:
        yield
    finally:
        logger.append = before


def log_lines(logger: keras.callbacks.CSVLogger) -> list[bytes]:
    if not _is_a_file(logger.filename):
        return []
    with keras_private.file_utils.File(logger.filename, "rb") as file:
        return file.read().splitlines(keepends=True)


def drop_later_rows(logger: keras.callbacks.CSVLogger, count: int, epoch: int) -> None:
    """Truncates an open log to `count` lines, if the later rows are of epochs that run again."""
    lines = log_lines(logger)
    later = [line.partition(logger.sep.encode())[0] for line in lines[count:]]
    rows = [field for field in later if field != b"epoch"]
    if not later or rows != [b"%d" % number for number in range(epoch, epoch + len(rows))]:
        return
    logger.csv_file.close()
    with files.appearing_whole(logger.filename) as path:
        Path(path).write_bytes(b"".join(lines[:count]))
    keras.callbacks.CSVLogger.on_train_begin(logger)


def keep_best_file(checkpoint: keras.callbacks.ModelCheckpoint, epoch: int) -> None:
    """Copies a checkpoint's best file whose score is unknown, since any score will now beat it."""
    disk, path = keras_private.file_utils, checkpoint.filepath
    if not checkpoint.save_best_only or not _is_a_file(path):
        return
    folder, name = os.path.split(path)
    copy = os.path.join(folder, f"before-epoch-{epoch + 1}.{name}")
    if not disk.exists(copy):  # On a second try, keep the first copy: `path` may be worse by now.
        with files.appearing_whole(copy) as local:
            disk.copy(path, local)
    warnings.warn(
        f"The backup does not say which `{checkpoint.monitor}` '{path}' reached, because stock "
        "Keras or an earlier release wrote it. That file will hold the best model from here on, "
        f"and the best so far is kept as '{copy}'. Compare the two when training has ended.",
        stacklevel=2,
    )


def _is_a_file(path: str) -> bool:
    return keras_private.file_utils.exists(path) if files.is_remote(path) else os.path.isfile(path)
