"""Finds and imports the domains of a run. That happens once, before any fork, so workers inherit them."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from formalera.domains.values.domain import Domain
from formalera.domains.values.formats import FORMATS
from formalera.domains.values.intervals import INTERVALS
from formalera.domains.values.symbolic import SYMBOLIC
from formalera.engine.plugins.checks import raised_at
from formalera.engine.system.encoding import encoding_hint
from formalera.runtime.errors import UsageError, describe, suggestion

GROUP = "formalera.domains"
_BUILT_IN = frozenset(domain.name for domain in (FORMATS, INTERVALS, SYMBOLIC))

Domains = tuple[Domain[Any], ...]
Wanted = Domain[Any] | Path | str  # A string names an installed domain or a module.


class Loader:
    """For one run: a file that several targets name is imported once."""

    def __init__(self, *, installed: bool) -> None:
        self._installed = installed
        self._load = functools.cache(self._domains_of)

    @functools.cached_property
    def _entries(self) -> dict[str, metadata.EntryPoint]:
        return {entry.name: entry for entry in sorted(metadata.entry_points(group=GROUP), key=lambda e: e.name)}

    def domains(self, wanted: Sequence[Wanted]) -> Domains:
        """One that is asked for takes the place of an installed one with its name, as while it is being edited."""
        asked = _by_name(domain for source in wanted for domain in self._load(source))
        names = [name for name in self._entries if name not in asked] if self._installed else []
        return tuple((_by_name(domain for name in names for domain in self._load(name)) | asked).values())

    def _domains_of(self, source: Wanted) -> Domains:
        if isinstance(source, Domain):
            return (source,)
        if isinstance(source, Path):
            return _defined(f"the domain file {source.name}", functools.partial(_run_file, source), file=source)
        if entry := self._entries.get(source):
            return _defined(f"the installed domain {source!r}", entry.load, "; --no-installed-domains skips it")
        return _defined(f"the domain module {source}", functools.partial(self._module, source))

    def _module(self, name: str) -> ModuleType:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            hint = suggestion(name, self._entries) or "; a file's name ends in .py"
            raise UsageError(f"there is no installed domain or module {name!r}{hint}") from None


def _by_name(domains: Iterator[Domain[Any]]) -> dict[str, Domain[Any]]:
    named: dict[str, Domain[Any]] = {}
    for domain in domains:
        if domain.name in _BUILT_IN or named.setdefault(domain.name, domain) is not domain:
            raise UsageError(f"two domains are named {domain.name!r}")
    return named


def _defined(what: str, load: Callable[[], object], remedy: str = "", file: Path | None = None) -> Domains:
    """A Domain, or those that a module holds under names with no leading underscore."""
    try:
        with redirect_stdout(sys.stderr):  # Standard output belongs to the report.
            loaded = load()
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        place = f" at {location}" if (location := raised_at(error)) else ""
        raise UsageError(
            f"importing {what} raised {describe(error)}{place}{encoding_hint(error, file)}{remedy}"
        ) from None
    members = [v for name, v in vars(loaded).items() if name[:1] != "_"] if isinstance(loaded, ModuleType) else [loaded]
    if not (found := tuple(member for member in members if isinstance(member, Domain))):
        raise UsageError(f"{what} defines no formalera.extend.Domain{remedy}")
    return found


def _run_file(path: Path) -> ModuleType:
    """Afresh, under a name of its own, and able to import the files beside it."""
    module = ModuleType(f"_formalera_domain_{zlib.crc32(os.fsencode(path)):08x}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(str(path.parent))
    return module
