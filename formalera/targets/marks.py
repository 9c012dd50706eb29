"""The decorators. They only leave a note on the function, which is read when it is checked."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar

from formalera.runtime.errors import UsageError, strings

F = TypeVar("F", bound=Callable[..., Any])

_ATTRIBUTE, _CHAINS = "_formalera_marks", "_formalera_chains"


class Mark(NamedTuple):
    module: str  # The module that applied the decorator.
    spec: str | None = None  # None for `shapes`.
    args: tuple[str, ...] = ()
    where: tuple[str, ...] = ()
    file: str = ""  # Of that module. A spec file is named from its folder.


class ChainMark(NamedTuple):
    model: str
    layers: range | None
    decodes: bool
    numbered: str | None
    grows: bool
    last: bool
    file: str  # Of the module that applied the decorator.

    @property
    def covers(self) -> str:
        layers = self.layers or ()
        part = "the model" if not layers else f"layer{'s' * (len(layers) > 1)} {layers[0]}"
        return part + (f" to {layers[-1]}" if len(layers) > 1 else "") + ", one more token" * self.decodes


def implements(spec: str) -> Callable[[F], F]:
    """Marks a function as an implementation of the spec with this id, and returns it unchanged."""
    if not isinstance(spec, str):
        raise UsageError('@formalera.implements needs a spec id: @formalera.implements("MODEL@VERSION:NODE")')
    return _marker(spec, (), ())


def shapes(*args: str, where: str | Sequence[str] = ()) -> Callable[[F], F]:
    """Marks a function with the strings of `--arg` and `--where`, and returns it unchanged."""
    if not all(isinstance(arg, str) for arg in args):
        raise UsageError('@formalera.shapes takes a string for each parameter: @formalera.shapes("x=f32[N]")')
    return _marker(None, args, strings(where, "`where`"))


def chains(
    model: str,
    *,
    layers: int | range | None = None,
    decodes: bool = False,
    numbered: str | None = None,
    grows: bool = False,
    last: bool = False,
) -> Callable[[F], F]:
    """Marks a function that runs a model, or some `layers`, by calling its kernels, and returns it unchanged.

    One that `decodes` takes one more token through the cache. The input that is `numbered` is not passed: it holds each
    token's number. A cache that `grows` has a row for each token, and no spare ones. With `last`, it returns only the
    last token's results.
    """
    if not isinstance(model, str):
        raise UsageError('@formalera.chains needs a model: @formalera.chains("MODEL@VERSION")')
    span = range(layers, layers + 1) if type(layers) is int else layers
    if not (span is None or (isinstance(span, range) and span and span.step == 1)):
        raise UsageError(f"`layers` is a number, or a range of adjacent layers such as range(4), and not {layers!r}")

    def apply(function: F) -> F:
        if not isinstance(function, FunctionType) or "." in function.__qualname__.rpartition("<locals>.")[2]:
            raise UsageError(f"{function!r} cannot be marked as a chain; mark a plain function that calls it")
        file = sys._getframe(1).f_globals.get("__file__") or ""
        mark = ChainMark(model, span, bool(decodes), numbered, bool(grows), bool(last), file)
        setattr(function, _CHAINS, (mark, *chain_marks_of(function)))
        return function

    return apply


def chain_marks_of(value: object) -> tuple[ChainMark, ...]:
    """From the top decorator down. A wrapper that copies a function's attributes has its marks."""
    try:
        marks: tuple[ChainMark, ...] = object.__getattribute__(value, "__dict__").get(_CHAINS, ())
    except AttributeError:
        return ()
    return marks


def _marker(spec: str | None, args: tuple[str, ...], where: tuple[str, ...]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        home = sys._getframe(1).f_globals
        mark = Mark(home.get("__name__", ""), spec, args, where, home.get("__file__") or "")
        holder = function.__func__ if isinstance(function, staticmethod | classmethod) else function
        try:
            setattr(holder, _ATTRIBUTE, (mark, *marks_of(holder)))
        except (AttributeError, TypeError):
            raise UsageError(f"{function!r} cannot be marked; mark a function that calls it") from None
        return function

    return apply


def marks_of(value: object) -> tuple[Mark, ...]:
    """From the top decorator down. It runs no `__getattr__`, which a lazy module would act on."""
    try:
        marks: tuple[Mark, ...] = object.__getattribute__(value, "__dict__").get(_ATTRIBUTE, ())
    except AttributeError:
        return marks_of(value.__func__) if isinstance(value, MethodType) else ()
    return marks
