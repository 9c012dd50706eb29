"""The one exception that users are meant to catch, and help in wording it."""

from __future__ import annotations

from collections.abc import Iterable


class UsageError(ValueError):
    """The request cannot be carried out as written. The command line prints it and exits with status 2."""

    __module__ = "formalera"


def suggestion(typed: str, known: Iterable[str]) -> str:
    """`; did you mean ...?`, or nothing if no known name is close."""
    import difflib

    folded = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(typed.lower(), folded, n=1)
    return f"; did you mean {folded[nearest[0]]!r}?" if nearest else ""
