"""Arguments that hold others. `meta.lens` is a field of the object `meta`, and `xs.0` an entry of the list `xs`."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from formalera.runtime.errors import UsageError


def is_argument_name(name: str) -> bool:
    owner, dot, field = name.partition(".")
    return owner.isidentifier() and (not dot or field.isidentifier() or (field.isascii() and field.isdigit()))


def _maker(function: Callable[..., Any], owner: str, fields: list[str]) -> Callable[..., Any]:
    """Of the parameter's annotated class, if that is a dataclass or a named tuple."""
    if any(field.isdigit() for field in fields):
        places = [*map(str, range(len(fields)))]
        if {*fields} != {*places}:
            raise UsageError(f"the entries of the list {owner} must be numbered from 0, with no gap")
        return lambda **entries: [entries[place] for place in places]
    formal = inspect.signature(function).parameters.get(owner)
    kind = formal.annotation if formal else None
    kind = getattr(inspect.unwrap(function), "__globals__", {}).get(kind) if isinstance(kind, str) else kind
    if not (isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))):
        return SimpleNamespace
    try:
        inspect.signature(kind).bind(**dict.fromkeys(fields))
    except TypeError as error:
        raise UsageError(f"the fields of {owner} do not make a {kind.__name__}: {error}") from None
    return kind


def gathering(function: Callable[..., Any], names: Sequence[str]) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """From the values of these names to the function's keyword arguments."""
    held: dict[str, list[str]] = {}
    for owner, _, field in (name.partition(".") for name in names if "." in name):
        held.setdefault(owner, []).append(field)
    for owner in held.keys() & {*names}:
        raise UsageError(f"{owner} is given both as a whole and by its fields")
    makers = {owner: _maker(function, owner, fields) for owner, fields in held.items()}

    def gather(values: Mapping[str, Any]) -> dict[str, Any]:
        made = {owner: make(**{f: values[f"{owner}.{f}"] for f in held[owner]}) for owner, make in makers.items()}
        return {name: values[name] for name in names if "." not in name} | made

    return gather
