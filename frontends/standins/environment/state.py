"""The Python state that a host function can reach: whether a call changes it, and how to put it back.

State matters only to code that names it. So a variable is watched from the moment when such code first runs.
"""

from __future__ import annotations

import dis
import functools
import random
import sys
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

import numpy

from formalera.domains.core.primitives import Location
from formalera.frontends.standins.base.patching import ABSENT, exchange
from formalera.frontends.standins.base.questions import ASKED_EARLY
from formalera.frontends.standins.base.recording import is_installed, is_users, line_at
from formalera.frontends.standins.environment.objects import Fingerprint, Undo, parts_of, undoing, walk
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC

WATCHING: ContextVar[HostState | None] = ContextVar("state", default=None)
RANDOM = "draws random numbers on the host"
_REFLECTIONS = frozenset({"globals", "vars", "__dict__"})
_HIDDEN_GLOBALS = frozenset({"__globals__", "f_globals", "globals"})  # These may reach a dict that is not watched.
_PYTHONS = frozenset({"__builtins__", "__warningregistry__", "__spec__", "__loader__", "__dict__", ASKED_EARLY})
# pytest runs these to word a failed `assert`. They name its config, which leads to every test of the session.
_ASSERTION_WORDING = ("_pytest.assertion.rewrite", "_pytest.assertion.util")


def _put_back(place: dict[str, Any] | None, name: str, value: Any) -> None:
    # A package gets a module as an attribute only when that is first imported.
    if place is not None and not (value is ABSENT and type(place.get(name)) is ModuleType):
        exchange(place, name, value)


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
        self._scratch: dict[int, dict[str, Any]] = {}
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
        """Starts to watch the variables that this code names, before it runs."""
        if (code, id(namespace)) in self._codes or namespace.get("__name__") in _ASSERTION_WORDING:
            return
        # A function holds its defaults and its closure, and `getattr` takes a name from a string.
        names = [*code.co_names, code.co_name, *(c for c in code.co_consts if type(c) is str and c.isidentifier())]
        if not self._is_scratch(code, namespace):
            self._codes.add((code, id(namespace)))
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

    def _is_scratch(self, code: CodeType, namespace: dict[str, Any]) -> bool:
        """Whether this call gave the dict to `exec`. If it outlives the call, a watched holder leads to it."""
        is_plain = "__name__" not in namespace and _HIDDEN_GLOBALS.isdisjoint(self._names)
        if is_plain and code.co_name == "<module>" and id(namespace) not in self._namespaces:
            self._scratch[id(namespace)] = namespace
        return id(namespace) in self._scratch

    def change(self) -> Change | None:
        """What has changed since this was last asked."""
        self._scratch.clear()
        changed = []
        for holder in list(self._holders.values()):
            if (value := holder.read()) is not ABSENT or holder.latest:
                before, holder.latest = holder.latest, self._fingerprint(value)
                changed += [holder] if holder.latest != before else []
        self._read_namespaces()
        named = next((holder for holder in changed if holder.name), changed[0] if changed else None)
        return Change(named.text, self._line_naming(named.name)) if named else None

    def snapshot(self) -> dict[Hashable, Fingerprint]:
        """The state that differs from the first, as of the latest `change`."""
        return {key: holder.latest for key, holder in self._holders.items() if holder.latest != holder.first}

    def numbers(self) -> Iterator[Any]:
        """The symbolic numbers that the calls have kept."""
        for holder in [holder for holder in self._holders.values() if holder.latest != holder.first]:
            reached: list[Any] = []
            self._fingerprint(holder.read(), reached)
            yield from (part for value in reached for part in parts_of(value) if type(part) in SYMBOLIC)
            yield from (value for value in [holder.read()] if type(value) in SYMBOLIC)

    def checkpoint(self) -> Undo:
        """A function that restores the present state."""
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
            undo += undoing(part)
        return found, undo

    def _fingerprint(self, root: Any, reached: list[Any] | None = None) -> Fingerprint:
        return [] if root is ABSENT else walk(root, (), self._note_owner, reached)
