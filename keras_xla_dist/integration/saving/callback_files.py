"""Keeps a resumed `fit` from spoiling the files that its callbacks wrote before it stopped."""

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
    """Leaves an open log its first `count` lines, if the rest are of the epochs that run again."""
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
    """Copies a best file whose score is not known, since any score will now seem to beat it."""
    disk, path = keras_private.file_utils, checkpoint.filepath
    if not checkpoint.save_best_only or not _is_a_file(path):
        return
    folder, name = os.path.split(path)
    copy = os.path.join(folder, f"before-epoch-{epoch + 1}.{name}")
    if not disk.exists(copy):  # Or this is a second try, and `path` may be worse by now.
        with files.appearing_whole(copy) as local:
            disk.copy(path, local)
    warnings.warn(
        f"The backup does not say which `{checkpoint.monitor}` '{path}' reached, as those of "
        "earlier releases and of stock Keras do not. It will hold the best from here on, and the "
        f"best so far is kept as '{copy}'. Compare the two when training has ended.",
        stacklevel=2,
    )


def _is_a_file(path: str) -> bool:
    return keras_private.file_utils.exists(path) if files.is_remote(path) else os.path.isfile(path)
