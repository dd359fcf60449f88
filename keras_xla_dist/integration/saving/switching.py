"""Replaces several local files atomically, with one rename.

Each file first becomes a link to its own old content, through `.switch-*/current`. Renaming
`current` then changes them all, and each link becomes a plain file again. Unlike an exchange of
folders, this works on NFS, at a mount point and in the working directory, and moves no other file.
"""

import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from keras_xla_dist.integration.saving import disk

SWITCH = ".switch-"


def behind_links(path: Path) -> Path:
    """Resolves a user's symbolic links, but not those that a killed writer left."""
    if path.is_symlink() and SWITCH not in os.readlink(path):
        return behind_links(path.parent / os.readlink(path))
    return path.parent.resolve() / path.name


def switch(folder: Path, changes: Mapping[Path, Path | None]) -> bool:
    """Replaces each path by its new file, or deletes it. Returns False if links cannot be made."""
    root = folder / (SWITCH + secrets.token_hex(8))
    current, old, new = root / "current", root / "old", root / "new"
    links = {path: current / f"{index}-{path.name}" for index, path in enumerate(changes)}
    try:
        old.mkdir(parents=True)
        new.mkdir()
        try:
            current.symlink_to(old.name)
        except OSError:
            return False
        for path, link in links.items():
            if path.exists():
                disk.duplicate(path, old / link.name)
            if file := changes[path]:
                disk.duplicate(file, new / link.name)
        for made in (old, new, root, folder):
            disk.sync(made)
        for path, link in links.items():
            with disk.replacing(path) as hidden:
                hidden.symlink_to(os.path.relpath(link, path.parent))
        with disk.replacing(current) as hidden:
            hidden.symlink_to(new.name)
    finally:
        for path, link in links.items():
            if path.is_symlink() and root.name in os.readlink(path):
                _make_plain(path, link)
        shutil.rmtree(root, ignore_errors=True)  # Only once no link needs it.
    return True


def _make_plain(path: Path, content: Path) -> None:
    if content.exists():
        with disk.replacing(path) as hidden:
            disk.duplicate(content, hidden)
    else:
        path.unlink(missing_ok=True)
