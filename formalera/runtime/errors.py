"""The one exception that users are meant to catch, and help in wording it."""

from __future__ import annotations

from collections.abc import Iterable

DEBUG = "FORMALERA_DEBUG"  # When this variable is set, an internal error is raised, not reported as UNKNOWN.


class UsageError(ValueError):
    """The request cannot be carried out as written. The command line prints it and exits with status 2."""

    __module__ = "formalera"


def describe(error: BaseException) -> str:
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def internal(error: Exception) -> str:
    return f"internal error: {describe(error)} (set {DEBUG}=1 for the traceback)"


def suggestion(typed: str, known: Iterable[str]) -> str:
    """`; did you mean ...?`, or nothing if no known name is close."""
    import difflib

    folded = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(typed.lower(), folded, n=1)
    return f"; did you mean {folded[nearest[0]]!r}?" if nearest else ""


def strings(value: object, what: str) -> tuple[str, ...]:
    """One string or several. A lone string is never taken for a sequence of characters."""
    if isinstance(value, str):
        return (value,)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return tuple(value)
    raise UsageError(f"{what} must be a list of strings, not {value!r}")
