"""The one way in which the tracer changes objects that are not its own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Patch = tuple[Any, str, Any]  # The owner (an object, or a dict of globals), a name, and its new value.
ABSENT = object()


def exchange(owner: Any, name: str, value: Any) -> Patch:
    """Applies a patch, and returns the patch that undoes it."""
    if isinstance(owner, dict):
        old = owner.pop(name, ABSENT) if value is ABSENT else owner.get(name, ABSENT)
        if value is not ABSENT:
            owner[name] = value
    else:
        old = vars(owner).get(name, ABSENT)
        if value is ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    return owner, name, old


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    undo: list[Patch] = []
    try:
        for patch in patches:
            undo.append(exchange(*patch))
        yield
    finally:
        for patch in reversed(undo):
            exchange(*patch)
