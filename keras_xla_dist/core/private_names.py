"""Looks up a library's private names on first use, and tells which of them have moved."""

import pkgutil
from typing import Any


class PrivateNames:
    """Gives `"module:attribute"` paths as attributes.

    Args:
        members: Paths that are used through an object, or hooked, and only need to exist.
        **paths: Paths by the name under which this package uses them.
    """

    def __init__(self, members: list[str], **paths: str) -> None:
        self._members = members
        self._paths = paths

    def __getattr__(self, name: str) -> Any:
        if name not in self._paths:
            raise AttributeError(name)
        value = pkgutil.resolve_name(self._paths[name])
        setattr(self, name, value)
        return value

    def moved(self) -> list[str]:
        """Returns the paths that the installed version lacks."""
        missing = []
        for path in [*self._paths.values(), *self._members]:
            try:
                pkgutil.resolve_name(path)
            except (ImportError, AttributeError):
                missing.append(path)
        return missing
