"""Errors and warnings, a line each on standard error."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


def complain(severity: str, message: str) -> None:
    from formalera.reports.terminal import printable

    print(f"{severity}: {printable(message)}", file=sys.stderr)


@contextmanager
def plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *place: complain("warning", str(message))
        yield
