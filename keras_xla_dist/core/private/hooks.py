"""Wraps library functions temporarily, so that only the thread that asks sees the wrapper.

The attribute is replaced by a dispatcher, which looks up the calling thread's hooks.
"""

import contextlib
import dataclasses
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

Hook = Callable[..., Any]


@dataclasses.dataclass
class _Patch:
    replaced: Any  # None when the owner only inherits the attribute.
    hooks_by_thread: dict[int, dict[Any, Hook]] = dataclasses.field(default_factory=dict)


_patches: dict[tuple[int, str], _Patch] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def hooked(owner: Any, name: str, hook: Hook) -> Iterator[None]:
    """Sends this thread's uses of `owner.name` to `hook(original, *args, **kwargs)`.

    The attribute is a function, a method, a property, or a module, for which the hook is given the
    name to look up. It is restored when the last thread leaves.

    Nested hooks chain: `original` is the next one out. Only a hook that is entered again, as by an
    `evaluate` within `fit`, takes the place of its earlier self.
    """
    key, thread = (id(owner), name), threading.get_ident()
    with _lock:
        if key not in _patches:
            _patches[key] = _install(owner, name)
        patch = _patches[key]
        outer = patch.hooks_by_thread.get(thread, {})
        patch.hooks_by_thread[thread] = outer | {_code_of(hook): hook}
    try:
        yield
    finally:
        with _lock:
            patch.hooks_by_thread[thread] = outer
            if not any(patch.hooks_by_thread.values()):
                del _patches[key]
                if patch.replaced is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, patch.replaced)


def _code_of(hook: Hook) -> Any:
    if isinstance(hook, functools.partial):
        return _code_of(hook.func)
    return getattr(hook, "__code__", type(hook))


def _install(owner: Any, name: str) -> _Patch:
    patch = _Patch(vars(owner).get(name))
    attribute = getattr(owner, name)
    original = attribute.fget if isinstance(attribute, property) else attribute
    assert original is not None
    if inspect.ismodule(attribute):
        original = functools.partial(getattr, attribute)

    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        call = original
        for hook in patch.hooks_by_thread.get(threading.get_ident(), {}).values():
            call = types.MethodType(hook, call)  # A `partial` would merge with a hook that is one.
        return call(*args, **kwargs)

    stand_in = without_autograph(dispatch)
    if inspect.ismodule(attribute):
        stand_in = types.ModuleType(attribute.__name__)
        vars(stand_in)["__getattr__"] = dispatch
    setattr(owner, name, property(dispatch) if isinstance(attribute, property) else stand_in)
    return patch


def without_autograph(function: Any) -> Any:
    """Keeps AutoGraph from rewriting `function`, without turning it off for what that calls."""
    function.autograph_info__ = None
    return function
