"""Turns TensorFlow's on-disk cache of compiled XLA code on or off for child processes.

TensorFlow reads this setting only from the environment variable `TF_XLA_FLAGS`.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator

_VARIABLE, _FLAG = "TF_XLA_FLAGS", "--tf_xla_persistent_cache_directory"


@contextlib.contextmanager
def private_cache() -> Iterator[dict[str, str]]:
    """Yields environment variables that give child processes one shared, temporary cache.

    It yields no variables if the user has already set the cache's flag.
    """
    flags = os.environ.get(_VARIABLE, "")
    # TensorFlow reads the flags from a file if the variable does not begin with one.
    if _FLAG in flags or not re.match(r"\s*(-|$)", flags):
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="kxd-xla-", ignore_cleanup_errors=True) as folder:
        quoted = re.sub(r'(["\\])', r"\\\1", folder)
        yield {_VARIABLE: f'{_FLAG}="{quoted}" {flags}'}


def turn_off() -> None:
    """Disables the cache for the processes that this one starts."""
    if re.match(r"\s*(-|$)", flags := os.environ.get(_VARIABLE, "")):
        os.environ[_VARIABLE] = f"{flags} {_FLAG}="
