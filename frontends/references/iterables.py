"""What a `for` may go through for every length: tensors, lists from `tolist`, and `zip`, `enumerate`, `reversed` and
`pairwise` of those.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

import torch

from formalera.frontends.references.contents import ValueList
from formalera.frontends.standins.base.patching import Patch
from formalera.frontends.standins.base.recording import in_host_code, refuse
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC
from formalera.frontends.standins.tensors.memory import key_of


class Rows(NamedTuple):
    length: Any
    at: Callable[[Any], Any]


Passes = Callable[[Rows], Iterator[Any] | None]  # None leaves the loop to Python.


class _Lazy:
    """An iterator of Python's, which is made only if it turns out to be needed."""

    def __init__(self, rows: Rows, real: Callable[[], Iterator[Any]], passes: Passes, parts: tuple[Any, ...]) -> None:
        self.rows, self._make, self._passes = rows, real, passes
        self._parts = [part for part in parts if type(part) is _Lazy]
        self.real: Iterator[Any] | None = None

    @property
    def is_new(self) -> bool:
        return self.real is None and all(part.is_new for part in self._parts)

    def _use_up(self) -> None:
        self.real = iter(lambda: refuse("an iterator that is used again after its loop is not modelled"), None)
        for part in self._parts:
            part._use_up()

    def __iter__(self) -> Iterator[Any]:
        if not (self.is_new and (passes := self._passes(self.rows))):
            return self
        self._use_up()
        return passes

    def __next__(self) -> Any:
        self.real = self.real or self._make()
        return next(self.real)


def identity_of(value: Any) -> Any:
    """For a fingerprint, of what it does not look into. Nothing shows that an iterator has not moved."""
    if type(value) is _Lazy:
        return object()
    if issubclass(type(value), torch.Tensor):
        return id(value), key_of(value), value
    return (id(value), value) if type(value) in (ValueList, *SYMBOLIC) else None


def _rows_of(value: Any) -> Rows | None:
    if type(value) is ValueList:
        return Rows(value.length, value.__getitem__)
    if isinstance(value, torch.Tensor) and value.dim():
        return Rows(value.shape[0], lambda n: value[n])
    return value.rows if type(value) is _Lazy and value.is_new else None


def _zipped(*parts: Rows, strict: bool = False) -> Rows | None:
    shortest = parts[0].length
    for part in parts[1:]:
        if strict and part.length != shortest:
            return None
        shortest = shortest if shortest <= part.length else part.length
    return Rows(shortest, lambda n: tuple(part.at(n) for part in parts))


def _numbered(rows: Rows, start: Any = 0) -> Rows:
    return Rows(rows.length, lambda n: (start + n, rows.at(n)))


def _backwards(rows: Rows) -> Rows:
    return Rows(rows.length, lambda n: rows.at(rows.length - 1 - n))


def _pairs(rows: Rows) -> Rows:
    return Rows(rows.length - 1 if rows.length else 0, lambda n: (rows.at(n), rows.at(n + 1)))


class Iterables:
    def __init__(self, passes: Passes) -> None:
        self._passes = passes

    def through(self, value: Any) -> Iterator[Any] | None:
        rows = _rows_of(value) if in_host_code() else None
        return rows and self._passes(rows)

    def _substitute(self, real: Callable[..., Any], combine: Callable[..., Rows | None]) -> Callable[..., Any]:
        def substitute(*args: Any, **options: Any) -> Any:
            given = args if real is zip else args[:1]
            lazy = [id(arg) for arg in given if type(arg) is _Lazy]
            is_plain = len(set(lazy)) == len(lazy) and not (lazy and (real is reversed or len(given) > 1))
            is_plain = is_plain and not (
                real is reversed and given and isinstance(given[0], torch.Tensor)
            )  # It makes a copy.
            parts = [*map(_rows_of, given)]
            rows = combine(*parts, *args[len(given) :], **options) if parts and all(parts) and is_plain else None
            if rows is None:
                return real(*args, **options)
            return _Lazy(rows, lambda: real(*args, **options), self._passes, given)

        return substitute

    @property
    def substitutes(self) -> dict[int, Any]:
        """By the identity of what each stands for."""
        combiners: dict[Any, Any] = {zip: _zipped, enumerate: _numbered, reversed: _backwards, pairwise: _pairs}
        found = {id(real): self._substitute(real, combine) for real, combine in combiners.items()}
        vars(module := ModuleType("itertools")).update(vars(itertools), pairwise=found[id(pairwise)])
        return {**found, id(itertools): module}

    @property
    def patches(self) -> list[Patch]:
        real: Callable[[torch.Tensor], Iterator[Any]] = torch.Tensor.__iter__
        return [(torch.Tensor, "__iter__", lambda x: self.through(x) or real(x))]
