"""A solution: its source files, and how a harness calls it. It may be untrusted, and so may its paths."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from formalera.runtime.errors import UsageError, strings, suggestion
from formalera.targets.suites.documents import Document, field, within

_LANGUAGES = ("triton", "python", "pytorch")  # The last two may launch Triton kernels as well.
_LONGEST_PATH = 200


@dataclass(frozen=True, slots=True)
class SuiteSolution:
    name: str
    definition: str  # Its name.
    files: Mapping[str, str]  # By paths that stay inside any folder.
    file: str
    function: str
    takes_outputs: bool  # As its last arguments.
    is_sols: bool  # Whether it is written for SOL-ExecBench's harness.


def _inside(text: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\\" in text or not text.isprintable():
        raise UsageError(f"the path {text[:80]!r} must be relative, with / between its parts and no `..`")
    if len(text.encode()) > _LONGEST_PATH:
        raise UsageError(f"the path {text[:80]!r}... is longer than {_LONGEST_PATH} bytes")
    return str(path)


def solution_of(document: Document, beside: Callable[[str], str] = lambda path: "") -> SuiteSolution:
    """`beside` gives the text of a source that has no `content`."""
    spec, files = field(document, "spec", dict), dict[str, str]()
    with within("`spec`"):
        languages = strings(spec.get("languages") or field(spec, "language", str), "`languages`")
        file, separator, function = field(spec, "entry_point", str).partition("::")
        takes_outputs = field(spec, "destination_passing_style", bool, True)
    if others := [language for language in languages if language.lower() not in _LANGUAGES]:
        raise UsageError(f"it is written in {others[0][:40]!r}, and Formalera checks only Triton kernels")
    for number, source in enumerate(field(document, "sources", list), 1):
        with within(f"source {number}"):
            if (path := _inside(field(source, "path", str))) in files:
                raise UsageError(f"the path {path!r} is given twice")
            text = field(source, "content", str, "") or beside(path)
            files[path] = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    for folder in (str(folder) for path in files for folder in PurePosixPath(path).parents if str(folder) in files):
        raise UsageError(f"{folder!r} is both a file and a folder")
    if not (separator and file.endswith(".py") and function.isidentifier()):
        raise UsageError("`entry_point` must be file.py::function")
    if (file := _inside(file)) not in files:
        raise UsageError(f"`entry_point` names {file!r}, which is not among the sources{suggestion(file, files)}")
    name, definition = field(document, "name", str, function), field(document, "definition", str, "")
    return SuiteSolution(name, definition, files, file, function, takes_outputs, "languages" in spec)
