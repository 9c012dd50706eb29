"""The files of a folder that may hold a marked function. What cannot be looked at is reported, never left out."""

from __future__ import annotations

import ast
import os
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from formalera.runtime.errors import UsageError

_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w*")  # Unlike the end of a folder `v1.2`.


def marking_files(place: Path) -> tuple[Path, ...]:
    return _files(place, _may_mark)


def chaining_files(place: Path) -> tuple[Path, ...]:
    return _files(place, _may_chain)


def _files(place: Path, is_wanted: Callable[[Path], bool]) -> tuple[Path, ...]:
    """Of a folder, or of one file. Each once, and by its own name rather than a link's."""
    try:
        files = [place] if place.is_file() else list(_python_files(place))
        first: dict[str, Path] = {}
        for file in sorted(files, key=Path.is_symlink):
            first.setdefault(os.path.realpath(file), file)
        return tuple(file for file in files if first[os.path.realpath(file)] == file and is_wanted(file))
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None


def _python_files(folder: Path) -> Iterator[Path]:
    links, seen = deque([folder]), set[str]()

    def below(parent: Path) -> Iterator[Path]:
        if (real := os.path.realpath(parent)) in seen:  # So a cycle ends.
            return
        seen.add(real)
        paths = (path for path in parent.iterdir() if not path.name.startswith("."))
        for path in sorted(paths, key=lambda path: (os.path.isdir(path), path.name)):
            if not os.path.isdir(path):
                yield from [path] if _is_python(path) else []
            elif os.path.exists(path / "pyvenv.cfg"):
                continue
            elif path.is_symlink():
                links.append(path)
            else:
                yield from below(path)

    while links:
        yield from below(links.popleft())


def _is_python(path: Path) -> bool:
    if path.suffix != ".py" and _FILE_SUFFIX.fullmatch(path.suffix):
        return False
    if not path.exists():  # A broken link may stand for a folder of kernels.
        return True
    if path.suffix == ".py" and not path.is_file():
        raise UsageError(f"cannot read {path}: it is not a plain file")
    return path.suffix == ".py"


def _may_chain(file: Path) -> bool:
    """What cannot be searched is reported among the files that may mark a kernel."""
    source = file.read_bytes() if file.exists() else b""
    is_marked = re.search(rb"formalera\s*\.\s*chains\b|@\s*(\w+\.)*chains\b|\bchains\s+as\b", source)
    return bool(is_marked) and b"formalera" in source


def _may_mark(file: Path) -> bool:
    """Importing runs a file, so a folder's other scripts are left alone."""
    if file.is_symlink() and not os.path.exists(file):  # Importing it reports that, and the other files go on.
        return True
    source = file.read_bytes()
    if b"\0" in source:  # As in UTF-16. It cannot be searched, and importing it only reports that.
        return True
    if not re.search(rb"\b(implements|shapes)\b", source):
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Importing it reports the error.
        return bool(re.search(rb"formalera|@\s*(\w+\.)*(implements|shapes)\b", source))
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id="implements" | "shapes") | ast.Attribute(attr="implements" | "shapes")):
                return True
            case ast.ImportFrom(module="formalera"):
                return True
    return False
