"""Finds and imports the plug-ins of a run. That happens once, before any fork, so workers inherit them."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from formalera.domains import theories
from formalera.domains.rules.algebra import ALGEBRA
from formalera.domains.rules.guards import GUARDS
from formalera.domains.rules.positions import POSITIONS
from formalera.domains.rules.rule import Rule
from formalera.domains.theories.theory import Theory
from formalera.domains.values.domain import Domain
from formalera.domains.values.formats import FORMATS
from formalera.domains.values.intervals import INTERVALS
from formalera.domains.values.symbolic import SYMBOLIC
from formalera.engine.checks.table import FLOAT_CHECKS, RESULT_CHECKS, STEP_CHECKS
from formalera.engine.ir.obligations import Check
from formalera.engine.ir.registry import Registry
from formalera.engine.plugins.checks import raised_at
from formalera.engine.system.encoding import encoding_hint
from formalera.runtime.errors import UsageError, describe, suggestion
from formalera.targets.options import Options

GROUP = "formalera.domains"
_NAN = "formalera.extend.nan"  # For `--nan`. It loads as any other does.

Plugin = Domain[Any] | Theory | Rule | Check[Any]
# By the field of a Registry that holds them.
KINDS: dict[str, type[Plugin]] = {"domains": Domain, "theories": Theory, "rules": Rule, "checks": Check}
_CLASSES = tuple(KINDS.values())
_ANY_KIND = "formalera.extend." + " or ".join(", ".join(kind.__name__ for kind in _CLASSES).rsplit(", ", 1))
# `signs` and `magnitudes` are left out, since a domain that was written for release 0.1 may have either name.
_BUILT_IN: tuple[Plugin, ...] = (FORMATS, INTERVALS, SYMBOLIC, *theories.BUILT_IN.values())
_BUILT_IN += (*ALGEBRA, *GUARDS, *POSITIONS, *STEP_CHECKS, *RESULT_CHECKS, *FLOAT_CHECKS)


def registries(run: Options, requests: Sequence[Options]) -> list[Registry]:
    """One for each request, whose options are those of the `run` with any from a targets file.

    A plug-in that is asked for takes the place of an installed one with its name, as while it is being edited.
    """
    entries = {entry.name: entry for entry in sorted(metadata.entry_points(group=GROUP), key=lambda e: e.name)}
    imported = functools.cache(functools.partial(_imported, entries))  # Once, however many tables name it.

    def load(sources: Iterable[object]) -> dict[str, Plugin]:
        return _by_name(p for s in sources for p in (imported(s) if isinstance(s, Path | str) else [_checked(s)]))

    # The caller may mean to trust an installed one, so a targets file cannot put another in its place.
    guarded, found = set(run.trust).difference(load(run.domains)), []
    for options in requests:
        asked = load([*options.domains, *[_NAN] * options.nan])
        from_packages = load(n for n in entries if run.installed_domains and (n not in asked or n in guarded))
        for name in sorted(guarded & asked.keys() & from_packages.keys()):
            if asked[name] is not from_packages[name]:
                raise UsageError(f"--trust: the targets file replaces the installed {name!r}; choose one with --domain")
        loaded = from_packages | asked
        kinds: dict[str, Any] = {
            field: tuple(plugin for plugin in loaded.values() if isinstance(plugin, kind))
            for field, kind in KINDS.items()
        }
        found.append(Registry(**kinds, trusted=frozenset(run.trust).intersection(loaded)))
    known = [name for registry in found for name in registry.names]
    for name in (name for name in run.trust if name not in known):
        hint = suggestion(name, known) or (f"; the loaded ones are {', '.join(sorted({*known}))}" if known else "")
        raise UsageError(f"--trust: no loaded plug-in is named {name!r}{hint or '; load it with --domain'}")
    return found


def _checked(given: object) -> Plugin:
    if not isinstance(given, _CLASSES):
        raise UsageError(f"a domain is a file, a name or a {_ANY_KIND}, not {given!r}")
    return given


def _imported(entries: dict[str, metadata.EntryPoint], source: Path | str) -> tuple[Plugin, ...]:
    if isinstance(source, Path):
        return _defined(f"the domain file {source.name}", functools.partial(_run_file, source), file=source)
    if entry := entries.get(source):
        return _defined(f"the installed domain {source!r}", entry.load, "; --no-installed-domains skips it")
    return _defined(f"the domain module {source}", functools.partial(_module, source, entries))


def _module(name: str, installed: Iterable[str]) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        hint = suggestion(name, installed) or "; a file's name ends in .py"
        raise UsageError(f"there is no installed domain or module {name!r}{hint}") from None


def _by_name(plugins: Iterable[Plugin]) -> dict[str, Plugin]:
    """Loaded ones of all kinds share one set of names, since `--trust` gives only a name."""
    named: dict[str, Plugin] = {}
    for plugin in (plugin for plugin in plugins if plugin not in _BUILT_IN):  # A file may import a built-in one.
        own = (other for other in _BUILT_IN if type(other) is type(plugin) and other.name == plugin.name)
        if (other := next(own, None) or named.setdefault(plugin.name, plugin)) is not plugin:
            kind = next((field for field, k in KINDS.items() if type(plugin) is type(other) is k), "plug-ins")
            raise UsageError(f"two {kind} are named {plugin.name!r}" + ", and one is built in" * (other in _BUILT_IN))
    return named


def _defined(what: str, load: Callable[[], object], remedy: str = "", file: Path | None = None) -> tuple[Plugin, ...]:
    """A plug-in, or those that a module holds under names with no leading underscore."""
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
    if not (found := tuple(member for member in members if isinstance(member, _CLASSES))):
        raise UsageError(f"{what} defines no {_ANY_KIND}{remedy}")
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
