"""Reads JSON, and takes its fields with a message for each slip."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from formalera.runtime.errors import UsageError

T = TypeVar("T")
Document = Mapping[str, Any]

_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}


@contextmanager
def within(place: object) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def text_of(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise UsageError("it is UTF-16, or not text; save the file as UTF-8")
    return text


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key in (key for key, count in Counter(key for key, _ in pairs).items() if count > 1):
        raise UsageError(f"the key {key!r} is given twice")
    return dict(pairs)


def parsed(text: str) -> Document:
    try:
        found = json.loads(text.strip("\ufeff\x1a"), object_pairs_hook=_members)
    except UsageError:
        raise
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " * ("\n" in text.strip())
        near = " ".join(error.doc[max(error.pos - 12, 0) : error.pos + 12].split())
        cause = f"not JSON ({error.msg}, {place}column {error.colno}, near {near!r})" if text.strip() else "empty"
        raise UsageError(f"it is {cause}") from None
    except (RecursionError, ValueError):
        raise UsageError("it nests too deeply, or has too long a number") from None
    if not isinstance(found, dict):
        raise UsageError("it is not a JSON object")
    return found


def is_object(text: str) -> bool:
    """Whether it is meant as JSON, and not as Python."""
    return text.lstrip("\ufeff \t\r\n").startswith("{")


def field(document: object, key: str, kind: type[T], default: T | None = None) -> T:
    """null counts as absent."""
    if not isinstance(document, dict):
        raise UsageError(f"it must be an object, not {json.dumps(document)[:60]}")
    if (value := document.get(key)) is None:
        if default is None:
            raise UsageError(f"`{key}` is missing")
        return default
    if kind is int and isinstance(value, float) and value.is_integer():  # As a table with gaps is written.
        value = int(value)
    if type(value) is not kind:
        raise UsageError(f"`{key}` must be {_KINDS[kind]}, not {json.dumps(value)[:60]}")
    return value
