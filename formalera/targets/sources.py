"""Where a target, a reference or a plug-in is, from how the user names it. Nothing is imported to find out."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from formalera.runtime.errors import UsageError, suggestion
from formalera.targets.folders import marking_files

Function = Callable[..., Any]
Target = Function | str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Module:
    name: str
    near: Path  # Searched first, as `python -m` searches the working directory.

    @property
    def file(self) -> Path:
        """Where it is, or would be."""
        top, *rest = self.name.split(".")
        stems = [self.near / top]
        with suppress(ImportError, ValueError):
            if (found := find_spec(top)) and found.submodule_search_locations:
                stems += map(Path, found.submodule_search_locations)
            elif found and found.origin:
                stems.append(Path(found.origin).with_suffix(""))
        stems = [stem.joinpath(*rest) for stem in stems]
        files = [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py")]
        return next(filter(os.path.isfile, files), files[0])


@dataclass(frozen=True, slots=True)
class Script:
    path: Path
    argv: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.path.name


Source = Path | Module | Script | Function


class Located(NamedTuple):
    text: str  # As the user wrote it.
    sources: tuple[Source, ...]  # Only a folder has other than one.
    attribute: str | None  # None for a whole file, and for a function given as an object.


class ReferenceSource(NamedTuple):
    text: str
    source: Path | Module | Function
    attribute: str | None


def locate(target: Target, folder: Path) -> Located:
    if callable(target):
        return Located(getattr(target, "__name__", type(target).__name__), (target,), None)
    if not isinstance(target, str | os.PathLike):
        raise UsageError(f"a target is a function, a path or a string, not {target!r}")
    text = os.fspath(target)
    place, separator, attribute = text.partition("::")
    if not place.strip() or (separator and not _is_dotted(attribute)):
        raise UsageError(f"cannot read the target {text!r}: expected PATH, file.py::function or module::function")
    path = folder / os.path.expanduser(place)
    if os.path.isfile(path):
        if is_json(path) and separator:
            raise UsageError(f"{path} names its own function; leave out ::{attribute}")
        if path.suffix != ".py" and not is_json(path):
            hint = f"; for a targets file, write --targets {place}" if path.suffix == ".toml" else ""
            raise UsageError(f"{path} is not a Python file{hint}")
        return Located(text, (path.absolute(),), attribute or None)
    if separator and _is_dotted(place) and not place.endswith(".py"):
        return Located(text, (Module(place, folder.absolute()),), attribute)
    if not os.path.isdir(path):
        siblings = [other.name for other in path.parent.glob("*.py")] if os.path.isdir(path.parent) else []
        hint = "; write file.py::function, with two colons" if ":" in place else suggestion(path.name, siblings)
        raise UsageError(f"no such file or folder: {path}{hint}")
    if separator:
        raise UsageError(f"{path} is a folder; a function is named as file.py::function")
    return Located(text, marking_files(path.absolute()), None)


def locate_script(path: Path, argv: tuple[str, ...]) -> Located:
    if not os.path.isfile(path):
        raise UsageError(f"there is no script {path}")
    return Located(str(path), (Script(path.absolute(), argv),), None)


def locate_reference(reference: Target, folder: Path) -> ReferenceSource:
    if isinstance(reference, str | os.PathLike) and os.path.isdir(folder / reference):
        raise UsageError(f"the reference {reference} is a folder; name a file, or a function as file.py::function")
    try:
        text, (source,), attribute = locate(reference, folder)
    except UsageError as error:
        raise UsageError(f"the reference: {error}") from None
    assert not isinstance(source, Script)
    return ReferenceSource(text, source, attribute)


def locate_plugin(given: object, folder: Path) -> object:
    """A file becomes a Path. A string that is left names an installed plug-in or a module."""
    if not isinstance(given, str | os.PathLike):
        return given
    text: str = os.fspath(given)
    if not text.endswith(".py") and _is_dotted(text.replace("-", "_")):
        return text
    path = folder / os.path.expanduser(text)
    if not (text.endswith(".py") and os.path.isfile(path)):
        raise UsageError(f"there is no domain file {path}: name a file.py, a module or an installed domain")
    return path.absolute()


def is_json(source: object) -> bool:
    """Whether it is a benchmark suite's solution or definition."""
    return isinstance(source, Path) and source.suffix.lower() == ".json"


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))
