"""An exception in a plug-in's code, with the plug-in's name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class PluginError(Exception):
    """The verdict is UNKNOWN, and says whose code raised what."""

    def __init__(self, name: str, cause: BaseException) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"`{self.name}` raised {type(self.cause).__name__}: {self.cause}".removesuffix(": ")


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Goes around each call of a plug-in's code. Where one plug-in calls another, the innermost is to blame."""
    try:
        yield
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(name, error) from error
