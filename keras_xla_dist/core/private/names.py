"""Looks up a library's private names on first use, and tells which of them have moved."""

import contextlib
import pkgutil
from typing import Any

from keras_xla_dist.core.private import hooks


class Member:
    """A private method or property of a class, or a function of a module, as `"module:path"`."""

    def __init__(self, path: str) -> None:
        self.path = path
        split = max(path.rfind("."), path.rfind(":"))
        self.owner_path, self.name = path[:split], path[split + 1 :]

    def of(self, holder: Any, *default: Any) -> Any:
        return getattr(holder, self.name, *default)

    def hooked(
        self, hook: hooks.Hook, holder: Any = None
    ) -> contextlib.AbstractContextManager[None]:
        """Hooks the member where it is defined, or on one object."""
        owner = pkgutil.resolve_name(self.owner_path) if holder is None else holder
        return hooks.hooked(owner, self.name, hook)

    def overriding(self, method: Any) -> Any:
        """Decorates a method, which its class then has under this member's name too."""
        name = self.name

        class Renamed:
            def __set_name__(self, owner: type, own_name: str) -> None:
                setattr(owner, own_name, method)
                setattr(owner, name, method)

        return Renamed()


class Field(Member):
    """A private attribute that the code of a class or a module gives to objects."""

    def set(self, holder: Any, value: Any) -> None:
        setattr(holder, self.name, value)


def undocumented(owner: str, names: str) -> list[Field]:
    """Lists attributes that look public but are not documented. Code spells them out."""
    return [Field(f"{owner}.{name}") for name in names.split()]


class PrivateNames:
    """Gives members, and what `"module:path"` texts stand for, by this package's names for them."""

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
        """Returns the paths that the installed version lacks. Only a test can look for a field."""
        missing = []
        for entry in (*self.spelled_out, *self.names.values()):
            path = entry if isinstance(entry, str) else entry.path
            try:
                pkgutil.resolve_name(entry.owner_path if isinstance(entry, Field) else path)
            except (ImportError, AttributeError):
                missing.append(path)
        return missing
