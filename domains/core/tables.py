"""Tables of functions, filled by decorator."""

from collections.abc import Callable, MutableMapping
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def entry(table: MutableMapping[Any, Any], *keys: object) -> Callable[[F], F]:
    """Puts the decorated function under each key. A key that is taken is an error."""

    def register(function: F) -> F:
        if taken := [key for key in keys if key in table]:
            raise ValueError(f"{taken[0]} is registered twice")
        table.update(dict.fromkeys(keys, function))
        return function

    return register
