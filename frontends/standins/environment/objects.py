"""Any graph of Python objects: a fingerprint of what it holds, and how to put that back after a change."""

from __future__ import annotations

import copy
import functools
import gc
import io
import logging
import random
import sys
import types
import warnings
from array import array
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CellType, CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

import numpy
import torch
from triton.runtime.jit import JITCallable

from formalera.frontends.standins.base.patching import ABSENT, exchange
from formalera.frontends.standins.base.recording import is_installed, is_users
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC

_ATOMS = frozenset({bool, int, float, complex, str, bytes, range, type(None), torch.dtype, torch.device})
_BY_IDENTITY = (CodeType, io.IOBase, logging.Handler)
# These change on their own, so only the attributes that the user's code names count.
_BY_NAME = (ModuleType, JITCallable, logging.Logger)
_CACHE = type(functools.cache(len))
# What the collector cannot see of an object.
_INSIDES: dict[type, Callable[[Any], Any]] = {
    random.SystemRandom: lambda _: object(),
    random.Random: lambda value: value.getstate(),
    numpy.random.RandomState: lambda value: repr(value.get_state(legacy=False)),
    numpy.random.Generator: lambda value: repr(value.bit_generator.state),
    types.GeneratorType: lambda value: value.gi_frame and value.gi_frame.f_lasti,
    **dict.fromkeys((bytearray, memoryview, array, numpy.ndarray, numpy.generic), lambda v: memoryview(v).tobytes()),
}
Fingerprint = list[Any]
Undo = Callable[[], Any]


def _is_libraries(value: type | FunctionType) -> bool:
    return not is_users({"__name__": value.__module__})


def _insides(value: Any) -> Any:
    kind = type(value)
    for base in kind.__mro__:
        if base in _INSIDES:
            with suppress(ValueError, TypeError):  # An array of dates has no buffer.
                return _INSIDES[base](value)
    if kind.__module__ in ("builtins", "itertools", "collections") and hasattr(kind, "__next__"):
        try:
            with warnings.catch_warnings(action="ignore"):
                _, made_from, *position = value.__reduce__()
        except (TypeError, RuntimeError):
            return object()  # Nothing shows that it has not moved.
        parts = (*made_from, *(p for at in position for p in (at if type(at) is tuple else [at])))
        return [len(part) if type(part) is list else part for part in parts if type(part) in (*_ATOMS, list)]
    return None


def parts_of(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind in (tuple, list, torch.Size):
        return value  # type: ignore[no-any-return]
    if issubclass(kind, type):
        members = (part for item in vars(value).items() if item[0] != "_abc_impl" for part in item)
        return value.__name__, *members, *value.__bases__
    if kind is FunctionType:  # Without its module's globals. A wrapper holds the user's function in its closure.
        kept = value.__closure__, value.__defaults__, value.__kwdefaults__
        scope = {} if "__name__" in value.__globals__ else value.__globals__  # `exec` made it, and no module has these.
        variables = (part for item in scope.items() if item[0] != "__builtins__" for part in item)
        return value.__code__, value.__name__, value.__doc__, vars(value), *kept, *variables
    if kind is types.BuiltinFunctionType:
        return value.__name__, value.__self__
    if issubclass(kind, torch.Tensor):  # The tracer refuses to read or write one from an earlier call.
        return *value.shape, value.dtype, value.requires_grad, vars(value)
    with suppress(AttributeError):  # An object's attributes move to a dictionary when that is first asked for.
        object.__getattribute__(value, "__dict__")
    # The collector knows what every kind of object holds, but passes over keys that are strings.
    held = gc.get_referents(value)
    return [*dict.keys(value), *held] if issubclass(kind, dict) else held


def walk(
    root: Any,
    skipped: tuple[type, ...],
    on_owner: Callable[[Any], Any],
    reached: list[Any] | None,
    token: Callable[[Any], Any] | None = None,
) -> Fingerprint:
    """Equal for two graphs of objects that have the same shape and the same plain values."""
    found: Fingerprint = []
    seen: dict[int, tuple[int, Any]] = {}  # It keeps each object alive, so that no id is used again.
    pending = [root]
    with torch._C.DisableTorchFunction():
        while pending:
            value = pending.pop()
            if token and (own := token(value)):
                found.append(own)
                continue
            if issubclass(type(value), (*skipped, FrameType, TracebackType)):  # A frame leads to the whole process.
                continue
            value = vars(value)["node"].hint if type(value) in SYMBOLIC else value
            kind = type(value)
            if kind in _ATOMS:
                found.append((kind, value if value == value else None))
            elif id(value) in seen:
                found.append(seen[id(value)][0])
            elif issubclass(kind, _BY_NAME) or (issubclass(kind, type) and _is_libraries(value)):
                found.append(id(value))
                on_owner(value)
            elif issubclass(kind, _BY_IDENTITY) or value is sys.modules:
                is_buffer = kind in (io.StringIO, io.BytesIO) and value not in (sys.stdout, sys.stderr)
                found.append((value.getvalue(), value.tell()) if is_buffer and not value.closed else id(value))
            elif not str(kind.__module__).startswith("formalera."):
                seen[id(value)] = len(seen), value
                parts = list(parts_of(value))
                found.append((kind, len(parts), _insides(value)))
                pending += parts
    if reached is not None:
        reached += (value for _, value in seen.values())
    return found


def fingerprint(value: Any) -> Fingerprint:
    """Of all that it holds, but for tensors and sizes."""
    return walk(value, (torch.Tensor, *SYMBOLIC), lambda owner: None, None)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for inner in code.co_consts if type(inner) is CodeType for name in _names_in(inner))


def fingerprint_with_globals(roots: list[Any], token: Callable[[Any], Any], ignored: Container[int]) -> Fingerprint:
    """Also of the tensors' attributes, and of the globals that any of the user's functions in them names.

    What `token` gives for a part, if anything, stands for that part. An installed package fills caches as it runs, so
    only a root is followed into one. A global whose id is `ignored` counts as absent.
    """
    found, followed, modules, names = Fingerprint(), dict[int, Any](), dict[int, Any](), dict[str, None]()
    first = {*map(id, roots)}

    def note(value: Any) -> Any:
        kind = type(value)
        if kind is ModuleType and is_users(vars(value)) and not is_installed(vars(value)):
            modules[id(vars(value))] = vars(value)
        elif (
            kind is FunctionType
            and is_users(scope := value.__globals__)
            and (id(value) in first or not is_installed(scope))
        ):
            modules[id(scope)] = scope
            names.update(dict.fromkeys(_names_in(value.__code__)))
        elif issubclass(kind, torch.Tensor) and id(value) not in followed and vars(value):
            followed[id(value)] = value
            attributes.append(vars(value))
        return token(value)

    done = set[tuple[int, str]]()
    while roots:
        attributes: list[Any] = []
        found += walk(roots, (), lambda owner: None, None, note)
        named = [(key, name) for key, scope in modules.items() for name in names if name in scope]
        named = [(key, name) for key, name in named if id(modules[key][name]) not in ignored]
        roots = [*attributes, *(modules[key][name] for key, name in named if (key, name) not in done)]
        done.update(named)
    return found


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _rebind(owner: Any, before: Mapping[str, Any]) -> None:
    for name in {*before, *vars(owner)}:
        if vars(owner).get(name, ABSENT) is not before.get(name, ABSENT):
            exchange(owner, name, before.get(name, ABSENT))


def undoing(value: Any) -> Iterator[Undo]:
    """What makes the object again as it is now. Most iterators cannot be rewound."""
    kind = type(value)
    if kind in (list, set, deque):
        yield functools.partial(_refill, value, list(value))
    elif issubclass(kind, dict) and _is_libraries(kind):
        yield functools.partial(_refill, value, dict(value))
    elif issubclass(kind, type):
        yield functools.partial(_rebind, value, dict(vars(value)))
    elif kind is CellType:
        yield from (functools.partial(setattr, value, "cell_contents", held) for held in gc.get_referents(value))
    elif kind is _CACHE:
        yield value.cache_clear
    elif kind in (bytearray, array) or (kind is numpy.ndarray and value.ndim and value.flags.writeable):
        yield functools.partial(value.__setitem__, slice(None), copy.copy(value))
    elif hasattr(kind, "__slots__") and not _is_libraries(kind):
        for slot in (
            m for base in kind.__mro__ for m in vars(base).values() if isinstance(m, types.MemberDescriptorType)
        ):
            with suppress(AttributeError):  # It was never set.
                yield functools.partial(slot.__set__, value, slot.__get__(value))
