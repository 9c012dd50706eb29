"""The memo tables that outlive a proof and hold proof steps. They are cleared before the steps are recorded."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar, cast

F = TypeVar("F", bound=Callable[..., object])
_clearers: list[Callable[[], None]] = []


def memoised(size: int) -> Callable[[F], F]:
    """An `lru_cache`. The result must follow from the arguments alone, and so never from a plug-in."""

    def register(function: F) -> F:
        table = lru_cache(maxsize=size)(function)
        _clearers.append(table.cache_clear)
        return cast(F, table)

    return register


def clear_memos() -> None:
    for clear in _clearers:
        clear()
