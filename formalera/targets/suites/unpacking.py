"""Turns a request that names a suite's JSON into one that names Python files, in a temporary folder."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from formalera.runtime.errors import UsageError
from formalera.targets.options import Options
from formalera.targets.sources import Located, ReferenceSource, is_json
from formalera.targets.suites import layout
from formalera.targets.suites.definitions import ENTRY, Passing, SuiteDefinition, definition_of
from formalera.targets.suites.documents import within


@dataclass(frozen=True, slots=True)
class SuiteTask:
    definition: SuiteDefinition
    passing: Passing
    name: str | None  # The solution's. None if the target is an ordinary function.
    origins: Mapping[Path, Path]  # For each temporary folder, the JSON file that it came from.

    def shown(self, file: str) -> str:
        """As Python names a file inside an archive: solution.json/kernel.py."""
        for folder, origin in self.origins.items():
            if Path(file).is_relative_to(folder):
                return str(origin / Path(file).relative_to(folder))
        return file


def _write(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode(errors="backslashreplace"))


def unpacked(target: Located, options: Options, folder: Path) -> tuple[Located, Options, SuiteTask]:
    """`folder` is new and empty."""
    for flag in (flag for flag in ("spec", "backward", "eval", "copy_weights") if getattr(options, flag)):
        raise UsageError(f"--{flag.replace('_', '-')} does not apply to a benchmark suite's definition")
    reference, solution, origins = options.reference, None, {}
    if reference and not is_json(reference.source):
        raise UsageError(f"{target.text} is a solution, so its reference is a definition.json, not {reference.text}")
    path = reference.source if reference else None
    if target.sources and is_json(source := target.sources[0]):
        assert isinstance(source, Path)
        solution, origins[folder / "solution"] = layout.read_solution(_near(source)), source
        path = path or layout.definition_for(_near(source), solution)
        _write(folder / "solution", solution.files)
        target = Located(target.text, (folder / "solution" / solution.file,), solution.function)
    elif target.attribute is None and not any(map(callable, target.sources)):
        if len(target.sources) != 1:
            raise UsageError(f"{target.text}: a definition describes one function; name it as file.py::function")
        target = target._replace(attribute=ENTRY)
    assert isinstance(path, Path)
    document = layout.read_definition(_near(path))
    with within(_near(path)):
        definition = definition_of(document, options.args, options.where)
    origins[folder / "definition"] = path.absolute()
    _write(folder / "definition", {"reference.py": definition.reference})
    reference = ReferenceSource(definition.name, folder / "definition" / "reference.py", ENTRY)
    # A verdict's key has its files' paths, which no later run will share.
    options = replace(options, args=definition.args, where=definition.where, no_cache=True)
    options = replace(options, reference=reference if options.verifying else None)
    return (
        target,
        options,
        SuiteTask(definition, definition.passing(solution), solution.name if solution else None, origins),
    )


def _near(path: Path) -> Path:
    return Path(os.path.relpath(path)) if path.is_relative_to(Path.cwd()) else path
