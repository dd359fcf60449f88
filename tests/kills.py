"""What a kill would leave on disk, at every operation of a save."""

import contextlib
import pkgutil
import shutil
from unittest import mock

import tensorflow as tf

_OPERATIONS = [
    *(f"os.{name}" for name in "replace rename link symlink unlink mkdir rmdir chmod".split()),
    *(f"{tf.io.gfile.__name__}.{name}" for name in ("rename", "copy", "remove")),
    "builtins.open",
    "io.open",
    "h5py.File.close",
]


@contextlib.contextmanager
def before_each_operation(action):
    is_acting = False

    def preceded(operation):
        def run(*args, **kwargs):
            nonlocal is_acting
            if not is_acting:
                is_acting = True
                try:
                    action()
                finally:
                    is_acting = False
            return operation(*args, **kwargs)

        return run

    with contextlib.ExitStack() as stack:
        for name in _OPERATIONS:
            stack.enter_context(mock.patch(name, preceded(pkgutil.resolve_name(name))))
        yield


def visible(folder):
    """Returns the files that a loader sees."""
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*")}
    return {n: p.read_bytes() for n, p in paths.items() if "/." not in f"/{n}" and p.is_file()}


def kill_everywhere(folder, save):
    """Checks that `save` changes all files at once. Returns copies from just before and after."""
    old, seen = visible(folder), []
    earlier = set(folder.rglob(".switch-*/.partial-*"))  # The last name made before the change.
    before, after = (folder.with_name(f"{folder.name}-{side}") for side in ("before", "after"))

    def look():
        seen.append(visible(folder))
        if seen[-1] != old and not after.exists():
            shutil.copytree(folder, after, symlinks=True)
        elif seen[-1] == old and set(folder.rglob(".switch-*/.partial-*")) - earlier:
            shutil.rmtree(before, ignore_errors=True)
            shutil.copytree(folder, before, symlinks=True)

    with before_each_operation(look):
        save()
    new = visible(folder)
    assert new != old and all(state in (old, new) for state in seen)
    return before, after
