"""Looks up a library's private names on first use, and tells which of them have moved."""

import contextlib
import pkgutil
from typing import Any

from keras_xla_dist.core.private import hooks


class Member:
    """A member is a private method, property or function, named by a `"module:path"` string."""

    def __init__(self, path: str) -> None:
        self.path = path
        split = max(path.rfind("."), path.rfind(":"))
        self.owner_path, self.name = path[:split], path[split + 1 :]

    def of(self, holder: Any, *default: Any) -> Any:
        """Returns this member of `holder`, as `getattr` does."""
        return getattr(holder, self.name, *default)

    def hooked(
        self, hook: hooks.Hook, holder: Any = None
    ) -> contextlib.AbstractContextManager[None]:
        """Hooks the member where it is defined, or on one object."""
        owner = pkgutil.resolve_name(self.owner_path) if holder is None else holder
        return hooks.hooked(owner, self.name, hook)

    def overriding(self, method: Any) -> Any:
        """Decorates a method so that its class also has it under this member's private name."""
        name = self.name

        class Renamed:
            def __set_name__(self, owner: type, own_name: str) -> None:
                setattr(owner, own_name, method)
                setattr(owner, name, method)

        return Renamed()


class Field(Member):
    """A field is a private attribute that a class or a module sets on objects at run time."""

    def set(self, holder: Any, value: Any) -> None:
        setattr(holder, self.name, value)


def undocumented(owner: str, names: str) -> list[Field]:
    """Lists attributes that look public but are not documented. Our code uses them directly."""
    return [Field(f"{owner}.{name}") for name in names.split()]


class PrivateNames:
    """Offers a library's private names as attributes, under this package's own names for them.

    A `Member` is returned as it is. A `"module:path"` string is resolved on first use.
    """

    def __init__(self, *spelled_out: Field, **names: str | Member) -> None:
        self.spelled_out = spelled_out
        self.names = names

    def __getattr__(self, name: str) -> Any:
        if name not in self.names:
            raise AttributeError(name)
        entry = self.names[name]
        value = pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
        setattr(self, name, value)
        return value

    def moved(self) -> list[str]:
        """Returns the paths that the installed version of the library lacks.

        For a `Field`, only its owner is looked up. Only a test can look for the field itself.
        """
        missing = []
        for entry in (*self.spelled_out, *self.names.values()):
            path = entry if isinstance(entry, str) else entry.path
            try:
                pkgutil.resolve_name(entry.owner_path if isinstance(entry, Field) else path)
            except (ImportError, AttributeError):
                missing.append(path)
        return missing
