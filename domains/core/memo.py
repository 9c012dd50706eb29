"""The memo tables that outlive a proof and hold proof steps. They are cleared before the steps are recorded."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeVar, cast

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")
_clearers: list[Callable[[], None]] = []


def memoised(size: int) -> Callable[[F], F]:
    """An `lru_cache`. The result must follow from the arguments alone, and so never from a plug-in."""

    def register(function: F) -> F:
        table = lru_cache(maxsize=size)(function)
        _clearers.append(table.cache_clear)
        return cast(F, table)

    return register


class lazy(Generic[T]):
    """`cached_property` without the lock that it takes in Python 3.11."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value


def clear_memos() -> None:
    for clear in _clearers:
        clear()


def clear_caches() -> None:
    """Every table that the prover keeps from one target to the next, with proof steps or without."""
    clear_memos()
    table = type(lru_cache(len))
    for name, module in list(sys.modules.items()):
        if name.startswith(("formalera.domains.", "formalera.engine.")):
            for value in vars(module).values():
                if type(value) is table:
                    value.cache_clear()
