"""TensorFlow's cache of compiled code on disk, which only the environment can turn on or off."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator

_VARIABLE, _FLAG = "TF_XLA_FLAGS", "--tf_xla_persistent_cache_directory"


@contextlib.contextmanager
def private_cache() -> Iterator[dict[str, str]]:
    """Yields the variables for processes that share a new cache, unless the user has chosen."""
    flags = os.environ.get(_VARIABLE, "")
    # TensorFlow reads the flags from a file if the variable does not begin with one.
    if _FLAG in flags or not re.match(r"\s*(-|$)", flags):
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="kxd-xla-", ignore_cleanup_errors=True) as folder:
        quoted = re.sub(r'(["\\])', r"\\\1", folder)
        yield {_VARIABLE: f'{_FLAG}="{quoted}" {flags}'}


def turn_off() -> None:
    """Is for the processes that this one starts."""
    if re.match(r"\s*(-|$)", flags := os.environ.get(_VARIABLE, "")):
        os.environ[_VARIABLE] = f"{flags} {_FLAG}="
