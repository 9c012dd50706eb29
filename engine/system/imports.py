"""A record of what some code imports."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class _Recorder:
    """An import hook that finds nothing. Python asks it only for a module that is not yet imported, or on a reload."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: object, reloaded: object = None) -> None:
        if reloaded is None:
            self.names.add(name)


@contextmanager
def recorded_imports() -> Iterator[set[str]]:
    """The names of the modules that are looked for meanwhile, whether or not they are found."""
    sys.meta_path.insert(0, recorder := _Recorder())
    try:
        yield recorder.names
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(recorder)
