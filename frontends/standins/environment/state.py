"""The Python state that a host function can reach: whether a call changes it, and how to put it back.

HostState matters only to code that names it. So a variable is watched from the moment when such code first runs.
"""

from __future__ import annotations

import copy
import dis
import functools
import gc
import io
import logging
import random
import sys
import warnings
from array import array
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    ModuleType,
    TracebackType,
)
from typing import Any

import numpy
import torch
from triton.runtime.jit import JITCallable

from formalera.domains.core.primitives import Location
from formalera.frontends.standins.base.patching import ABSENT, exchange
from formalera.frontends.standins.base.questions import ASKED_EARLY
from formalera.frontends.standins.base.recording import is_installed, is_users, line_at
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC

WATCHING: ContextVar[HostState | None] = ContextVar("state", default=None)
RANDOM = "draws random numbers on the host"
_ATOMS = frozenset({bool, int, float, complex, str, bytes, range, type(None), torch.dtype, torch.device})
_BY_IDENTITY = (CodeType, io.IOBase, logging.Handler)
# These change on their own, so only the attributes that the user's code names count.
_BY_NAME = (ModuleType, JITCallable, logging.Logger)
_REFLECTIONS = frozenset({"globals", "vars", "__dict__"})
_PYTHONS = frozenset({"__builtins__", "__warningregistry__", "__spec__", "__loader__", "__dict__", ASKED_EARLY})
# pytest runs these to word a failed `assert`. They name its config, which leads to every test of the session.
_ASSERTION_WORDING = ("_pytest.assertion.rewrite", "_pytest.assertion.util")
_CACHE = type(functools.cache(len))
# What the collector cannot see of an object.
_INSIDES: dict[type, Callable[[Any], Any]] = {
    random.SystemRandom: lambda _: object(),
    random.Random: lambda value: value.getstate(),
    numpy.random.RandomState: lambda value: repr(value.get_state(legacy=False)),
    numpy.random.Generator: lambda value: repr(value.bit_generator.state),
    GeneratorType: lambda value: value.gi_frame and value.gi_frame.f_lasti,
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


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind in (tuple, list, torch.Size):
        return value  # type: ignore[no-any-return]
    if issubclass(kind, type):
        members = (part for item in vars(value).items() if item[0] != "_abc_impl" for part in item)
        return value.__name__, *members, *value.__bases__
    if kind is FunctionType:  # Without its globals. A library's wrapper holds the user's function in its closure.
        kept = value.__closure__, value.__defaults__, value.__kwdefaults__
        return value.__code__, value.__name__, value.__doc__, vars(value), *kept
    if kind is BuiltinFunctionType:
        return value.__name__, value.__self__
    if issubclass(kind, torch.Tensor):  # The tracer refuses to read or write one from an earlier call.
        return *value.shape, value.dtype, value.requires_grad, vars(value)
    with suppress(AttributeError):  # An object's attributes move to a dictionary when that is first asked for.
        object.__getattribute__(value, "__dict__")
    # The collector knows what every kind of object holds, but passes over keys that are strings.
    held = gc.get_referents(value)
    return [*dict.keys(value), *held] if issubclass(kind, dict) else held


def _walk(
    root: Any, skipped: tuple[type, ...], on_owner: Callable[[Any], Any], reached: list[Any] | None
) -> Fingerprint:
    """Equal for two graphs of objects that have the same shape and the same plain values."""
    found: Fingerprint = []
    seen: dict[int, tuple[int, Any]] = {}  # It keeps each object alive, so that no id is used again.
    pending = [root]
    with torch._C.DisableTorchFunction():
        while pending:
            value = pending.pop()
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
                parts = list(_parts(value))
                found.append((kind, len(parts), _insides(value)))
                pending += parts
    if reached is not None:
        reached += (value for _, value in seen.values())
    return found


def fingerprint(value: Any) -> Fingerprint:
    """Of all that it holds, but for tensors and sizes."""
    return _walk(value, (torch.Tensor, *SYMBOLIC), lambda owner: None, None)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _rebind(owner: Any, before: Mapping[str, Any]) -> None:
    for name in {*before, *vars(owner)}:
        if vars(owner).get(name, ABSENT) is not before.get(name, ABSENT):
            exchange(owner, name, before.get(name, ABSENT))


def _put_back(place: dict[str, Any] | None, name: str, value: Any) -> None:
    # A package gets a module as an attribute only when that is first imported.
    if place is not None and not (value is ABSENT and type(place.get(name)) is ModuleType):
        exchange(place, name, value)


def _undoing(value: Any) -> Iterator[Undo]:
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
        for slot in (m for base in kind.__mro__ for m in vars(base).values() if isinstance(m, MemberDescriptorType)):
            with suppress(AttributeError):  # It was never set.
                yield functools.partial(slot.__set__, value, slot.__get__(value))


def _generators() -> Any:
    _, key, *position = numpy.random.get_state(legacy=True)
    return hash(random.getstate()), numpy.asarray(key).tobytes(), position


def watch_attributes(value: object) -> None:
    """For an object that outlives the call, and that no global need name."""
    if state := WATCHING.get():
        state.hold_attributes(value)


@dataclass(frozen=True, slots=True)
class Change:
    text: str  # What the function does, if it goes on.
    location: Location | None


@dataclass(slots=True)
class _Holder:
    """Something that may hold state: a variable, or an object."""

    text: str
    name: str | None
    read: Callable[[], Any]
    first: Fingerprint
    latest: Fingerprint
    undo: list[Undo]  # Empty unless it is the user's own.
    place: dict[str, Any] | None  # The globals that have it, if they are the user's own.


class HostState:
    def __init__(self, function: Callable[..., Any], substitutes: Container[int]) -> None:
        """`substitutes` are the ids of what the tracer puts among the user's globals for the time of a call."""
        self._substitutes = substitutes
        self._holders: dict[Hashable, _Holder] = {}
        self._names: dict[str, CodeType] = {}  # Each with the first code that has it.
        self._namespaces: dict[int, tuple[Any, bool]] = {}  # Their owners, and whether those are the user's own.
        self._unread: list[int] = []  # Namespaces that have no holders yet.
        self._codes: set[tuple[CodeType, int]] = set()
        self._saved: dict[int, Any] = {}  # Objects that some holder can put back.
        self._add(RANDOM, RANDOM, None, _generators, is_own=False)
        self.hold(function, "changes what it holds in its closure, defaults or attributes on every call")

    def hold(self, value: object, text: str) -> None:
        if id(value) not in self._holders:
            self._add(id(value), text, None, lambda: value, is_own=True)
            self._read_namespaces()

    def hold_attributes(self, value: object) -> None:
        """As a whole, and each public one apart, so that a change has a name."""
        if id(value) in self._holders:
            return
        kind, members = type(value), vars(value)
        self.hold(value, f"changes an attribute of its {kind.__name__} on every call")
        for name in (name for name in {**vars(kind), **members} if not name.startswith("_")):
            text = f"changes the attribute `{name}` of its {kind.__name__} on every call"
            self._add((id(value), name), text, name, functools.partial(members.get, name, ABSENT), is_own=False)

    def release(self, value: object) -> None:
        self._holders.pop(id(value), None)

    def watch(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Before this code runs."""
        if (code, id(namespace)) in self._codes or namespace.get("__name__") in _ASSERTION_WORDING:
            return
        self._codes.add((code, id(namespace)))
        # A function holds its defaults and its closure, and `getattr` takes a name from a string.
        names = [*code.co_names, code.co_name, *(c for c in code.co_consts if type(c) is str and c.isidentifier())]
        self._note(namespace, not is_installed(namespace))
        for name in code.co_names:  # It may import them.
            if type(module := sys.modules.get(name)) is ModuleType:
                self._note_owner(module)
        if not _REFLECTIONS.isdisjoint(code.co_names):
            names += [name for key, (_, is_own) in self._namespaces.items() if is_own for name in self._members(key)]
        new = {name: code for name in names if name not in self._names and name not in _PYTHONS}
        self._names.update(new)
        for key in [key for key in self._namespaces if key not in self._unread]:
            self._add_variables(key, new)
        self._read_namespaces()

    def change(self) -> Change | None:
        """Since this was last asked."""
        changed = []
        for holder in list(self._holders.values()):
            if (value := holder.read()) is not ABSENT or holder.latest:
                before, holder.latest = holder.latest, self._fingerprint(value)
                changed += [holder] if holder.latest != before else []
        self._read_namespaces()
        named = next((holder for holder in changed if holder.name), changed[0] if changed else None)
        return Change(named.text, self._line_naming(named.name)) if named else None

    def snapshot(self) -> dict[Hashable, Fingerprint]:
        """As of the latest `change`."""
        return {key: holder.latest for key, holder in self._holders.items() if holder.latest != holder.first}

    def numbers(self) -> Iterator[Any]:
        """The symbolic ones that the calls have kept."""
        for holder in [holder for holder in self._holders.values() if holder.latest != holder.first]:
            reached: list[Any] = []
            self._fingerprint(holder.read(), reached)
            yield from (part for value in reached for part in _parts(value) if type(part) in SYMBOLIC)
            yield from (value for value in [holder.read()] if type(value) in SYMBOLIC)

    def checkpoint(self) -> Undo:
        """What comes back to the present state."""
        steps: list[Undo] = []
        saved: dict[int, Any] = {}
        for holder in [holder for holder in self._holders.values() if holder.undo]:
            steps += self._saving(holder.read(), holder.place, holder.name, saved)[1]
        return lambda: ([step() for step in steps], self.change())

    def restore(self) -> bool:
        """To what it was before any call, as far as it can. Installed packages keep theirs.

        Returns whether all that the calls changed is left as they made it.
        """
        changed = [holder for holder in self._holders.values() if holder.latest != holder.first]
        before = [holder.latest for holder in changed]
        for undo in (undo for holder in self._holders.values() for undo in holder.undo if changed):
            with suppress(AttributeError, TypeError, ValueError, BufferError):  # It is read-only, or was resized.
                undo()
        if changed:
            self.change()
        return bool(changed) and all(holder.latest == old for holder, old in zip(changed, before, strict=True))

    def _line_naming(self, name: str | None) -> Location | None:
        code = self._names.get(name or "")
        if code is None:
            return None
        lines = (i.positions.lineno for i in dis.get_instructions(code) if i.argval == name and i.positions)
        return line_at(code.co_filename, next(filter(None, lines), code.co_firstlineno))

    def _members(self, key: int) -> Mapping[str, Any]:
        owner = self._namespaces[key][0]
        return owner if type(owner) is dict else vars(owner)

    def _note(self, owner: Any, is_own: bool) -> None:
        if id(owner) not in self._namespaces:
            self._namespaces[id(owner)] = owner, is_own
            self._unread.append(id(owner))

    def _note_owner(self, value: Any) -> None:
        is_own = issubclass(type(value), ModuleType) and is_users(vars(value)) and not is_installed(vars(value))
        self._note(value if issubclass(type(value), type) else vars(value), is_own)

    def _read_namespaces(self) -> None:
        while self._unread:
            self._add_variables(self._unread.pop(), self._names)

    def _add_variables(self, key: int, names: Iterable[str]) -> None:
        members, (owner, is_own) = self._members(key), self._namespaces[key]
        is_libraries = not is_users(members) or "__name__" not in members

        def read(name: str) -> Any:
            value = members.get(name, ABSENT)
            # The tracer itself replaces functions of libraries.
            return ABSENT if is_libraries and (callable(value) or hasattr(type(value), "__get__")) else value

        for name in names:
            if (name in members or not is_libraries) and id(members.get(name)) not in self._substitutes:
                text = f"changes the {'global' if '__name__' in members else 'attribute'} `{name}` on every call"
                self._add((key, name), text, name, functools.partial(read, name), is_own, owner if is_own else None)

        def additions() -> Any:
            added = sorted(name for name in self._names.keys() & members.keys() if (key, name) not in self._holders)
            return {name: read(name) for name in added if read(name) is not ABSENT} or ABSENT

        if is_libraries and (key, "") not in self._holders:  # One holder serves for all that code may add to it.
            self._add((key, ""), "changes an attribute of a library's on every call", None, additions, is_own=False)

    def _add(
        self, key: Hashable, text: str, name: str | None, read: Callable[[], Any], is_own: bool, place: Any = None
    ) -> None:
        first, undo = self._saving(read(), place, name, self._saved) if is_own else (self._fingerprint(read()), [])
        self._holders[key] = _Holder(text, name, read, first, first, undo, place)

    def _saving(
        self, value: Any, place: Any, name: str | None, saved: dict[int, Any]
    ) -> tuple[Fingerprint, list[Undo]]:
        """Its fingerprint, and what puts it back. Objects that are `saved` are put back by something else."""
        undo: list[Undo] = [functools.partial(_put_back, place, name or "", value)]
        reached: list[Any] = []
        found = self._fingerprint(value, reached)
        for part in (part for part in reached if id(part) not in saved):
            saved[id(part)] = part
            undo += _undoing(part)
        return found, undo

    def _fingerprint(self, root: Any, reached: list[Any] | None = None) -> Fingerprint:
        return [] if root is ABSENT else _walk(root, (), self._note_owner, reached)
