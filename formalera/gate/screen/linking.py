"""Joins the files of a solution into the one module that the gate screens. Nothing is written, and nothing runs.

Each file's text stands where it is first imported, so the statements run in their own order. The files then share
their globals, which changes nothing as long as each name means one thing in all the files that have it.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

from formalera.domains.core.primitives import Location
from formalera.gate.messages import FILE, SOLUTIONS, Refused
from formalera.gate.screen import allowed, scopes
from formalera.gate.screen.source import IMPORTS, binds, located, named, parse

_MOST_FILES = 64
_PROSE = (".md", ".txt")
_CODING = re.compile(r"[ \t\f]*#.*?coding[:=][ \t]*+(?!utf-?8(?![-\w.]))", re.IGNORECASE)
_Line = tuple[str, int, str]  # Its file, its number there, and its text.


@dataclass(frozen=True, slots=True)
class Linked:
    lines: tuple[_Line, ...]

    @property
    def text(self) -> str:
        return "\n".join(text for _, _, text in self.lines)

    def origin(self, location: Location | None) -> Location | None:
        if not (location and location.file == FILE and 1 <= location.line <= len(self.lines)):
            return location
        file, line, _ = self.lines[location.line - 1]
        return replace(location, file=SOLUTIONS + file, line=line)


def linked(files: Mapping[str, str], file: str, function: str) -> Linked:
    """Raises Refused."""
    if len(files) > _MOST_FILES:
        raise Refused(f"the solution has {len(files):,} files, and the limit is {_MOST_FILES}")
    libraries = sys.stdlib_module_names | {name.partition(".")[0] for name in allowed.MODULES}
    for path in (path for path in files if path.split("/")[0].partition(".")[0] in libraries):
        raise Refused(f"{path} has the name of a library, and could be imported in its place; rename it")
    if files.get("__init__.py", "").strip():
        raise Refused("__init__.py must be empty, since only some harnesses run it")
    linker = _Linker(files)
    lines = [*linker.imported(_module_of(file))]
    if function not in linker.meanings.get(file, ()):
        raise Refused(f"{file} does not define `{function}`")
    for path in sorted(files.keys() - linker.meanings.keys()):
        if files[path].strip() and not path.endswith(_PROSE):
            raise Refused(f"{path} is not imported at the top of a file, so it is not checked; leave it out")
    parse((whole := Linked(tuple(lines))).text)  # What is not Python would be searched for fenced code.
    return whole


def _module_of(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _library(statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> str:
    if isinstance(statement, ast.ImportFrom):
        return f"{statement.module}.{alias.name}"
    return alias.name if alias.asname else alias.name.partition(".")[0]


class _Linker:
    def __init__(self, files: Mapping[str, str]) -> None:
        self.files = files
        self.paths = dict[str, str]()  # By module.
        for path in (path for path in files if path.endswith(".py")):
            if self.paths.setdefault(_module_of(path), path) != path or "." in path.removesuffix(".py"):
                raise Refused(f"{path} has no module name of its own; rename it")
        self.meanings: dict[str, dict[str, str]] = {}  # For each file that is done, what its globals stand for.
        self.shared: dict[str, tuple[str, str]] = {}  # For each name, its meaning and a file that has it.
        self.futures: set[str] | None = None
        self._started: set[str] = set()

    def has(self, module: str) -> bool:
        return any(name == module or name.startswith(f"{module}.") for name in self.paths)

    def imported(self, module: str) -> Iterator[_Line]:
        """What importing it runs that has not run before: its packages, and then itself."""
        parts = module.split(".")
        for path in filter(None, (self.paths.get(".".join(parts[: n + 1])) for n in range(len(parts)))):
            if path not in self._started:
                self._started.add(path)
                yield from _File(self, path).lines()


class _File:
    def __init__(self, linker: _Linker, path: str) -> None:
        self._linker, self._path, self._text = linker, path, linker.files[path]
        try:
            self._tree = parse(self._text)
        except Refused as refusal:
            place = refusal.verdict.faults[0].location
            raise Refused(str(refusal), place and replace(place, file=SOLUTIONS + path)) from None
        self._lines = self._text.split("\n")
        if any(map(_CODING.match, self._lines[:2])):
            self._refuse(self._tree, "a coding line other than utf-8 would make a harness read other code")
        self._own = dict[str, str]()  # The meaning of each global that it binds.
        self._taken = dict[str, str]()  # And of those that it reaches under another name.
        self._qualifiers = set[str]()  # The names of the solution's modules, which are rewritten away.

    def _refuse(self, node: ast.AST, message: str) -> NoReturn:
        raise Refused(message, replace(located(self._text, getattr(node, "lineno", 1)), file=SOLUTIONS + self._path))

    def lines(self) -> Iterator[_Line]:
        linker, body = self._linker, self._tree.body
        futures = [s for s in body if isinstance(s, ast.ImportFrom) and s.module == "__future__"]
        features, is_first = {alias.name for s in futures for alias in s.names}, linker.futures is None
        if not is_first and features != linker.futures:
            self._refuse(body[0] if body else self._tree, "the files must agree on their imports from __future__")
        linker.futures = features
        inlined: dict[int, list[_Line]] = {}
        seen, free = set[str](), scopes.free(body)
        for statement in body:
            if statement in futures:
                if not is_first:
                    self._cut(statement)
            elif isinstance(statement, IMPORTS) and self._is_sibling(statement):
                inlined[statement.lineno] = [*self._siblings(statement, seen)]
                self._cut(statement)
            elif isinstance(statement, IMPORTS):
                for alias in statement.names:
                    self._bind(str(binds(alias)), _library(statement, alias), seen)
            else:
                self._own |= dict.fromkeys(scopes.assigned(statement), self._path)
                seen |= named(statement)
        changed = (node.names for node in ast.walk(self._tree) if isinstance(node, ast.Global))
        self._own |= {name: f"changed by {self._path}" for names in changed for name in names}
        unbound = dict.fromkeys(free - self._own.keys() - self._qualifiers, "a builtin")
        for name, meaning in (*self._own.items(), *self._taken.items(), *unbound.items()):
            first, file = linker.shared.setdefault(name, (meaning, self._path))
            if first != meaning:
                raise Refused(f"`{name}` means one thing in {file} and another in {self._path}; rename one")
        linker.meanings[self._path] = self._own
        for number, text in enumerate(self._lines, 1):
            yield from inlined.get(number, ())
            yield self._path, number, text

    def _bind(self, name: str, meaning: str, seen: set[str]) -> None:
        """A name that is used before its import, or is bound twice, is this file's alone."""
        is_plain = name not in seen and self._own.get(name, meaning) == meaning
        self._own[name] = meaning if is_plain else self._path

    def _cut(self, statement: ast.stmt) -> None:
        start, end = statement.lineno - 1, statement.end_lineno or statement.lineno
        if any(s is not statement and s.lineno <= end and (s.end_lineno or 0) > start for s in self._tree.body):
            self._refuse(statement, "this import must be on a line of its own")
        self._lines[start:end] = [""] * (end - start)

    def _home(self, statement: ast.ImportFrom) -> str:
        folders = self._path.split("/")[:-1]
        if statement.level > len(folders) + 1:
            self._refuse(statement, "this import leaves the solution's files")
        start = folders[: len(folders) + 1 - statement.level] if statement.level else []
        return ".".join([*start, *filter(None, [statement.module])])

    def _is_sibling(self, statement: ast.Import | ast.ImportFrom) -> bool:
        if isinstance(statement, ast.ImportFrom):
            return bool(statement.level) or self._linker.has(str(statement.module))
        return any(self._linker.has(alias.name) for alias in statement.names)

    def _siblings(self, statement: ast.Import | ast.ImportFrom, seen: set[str]) -> Iterator[_Line]:
        linker = self._linker
        for alias in statement.names:
            name = alias.asname or alias.name
            home = self._home(statement) if isinstance(statement, ast.ImportFrom) else ""
            yield from linker.imported(home)
            if (module := f"{home}.{alias.name}".lstrip(".")) in linker.paths:
                if alias.name in linker.meanings.get(linker.paths.get(home, ""), ()):
                    self._refuse(statement, f"`{alias.name}` is both a file and a name in its package; rename one")
                yield from linker.imported(module)
                self._unqualify(statement, name, module, seen)
                continue
            meaning = self._member(statement, home, alias.name)
            if name == alias.name:
                self._bind(name, meaning, seen)
            else:
                self._taken[alias.name], self._own[name] = meaning, self._path
                yield self._path, statement.lineno, f"{name} = {alias.name}"

    def _member(self, node: ast.AST, module: str, name: str) -> str:
        path = self._linker.paths.get(module)
        if name == "*":
            self._refuse(node, "name what is imported from the solution's own files, in place of *")
        if path is None:
            self._refuse(node, f"the solution has no module `{module or name}`; import a library on its own line")
        if path not in self._linker.meanings:
            self._refuse(node, f"{self._path} and {path} import each other")
        meaning = self._linker.meanings[path].get(name)
        if meaning is None or meaning.startswith("changed by "):
            self._refuse(node, f"{path} does not define `{name}`, or changes it with `global`")
        return meaning

    def _unqualify(self, statement: ast.stmt, name: str, module: str, seen: set[str]) -> None:
        """Rewrites each `helpers.kernel` as `kernel`. Blanks keep the columns, for the next of these."""
        nodes = [*ast.walk(self._tree)]
        bound = [*map(binds, nodes)]
        uses = [n for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", None) == name]
        is_plain = name.isidentifier() and bound.count(name) == 1 and name not in seen
        if not is_plain or len(uses) != sum(isinstance(n, ast.Name) and n.id == name for n in nodes):
            self._refuse(statement, f"write `from {module} import ...`, and name what is used")
        self._qualifiers.add(name)
        for use in uses:
            if not isinstance(use.ctx, ast.Load) or use.attr in bound or use.lineno != use.end_lineno:
                self._refuse(use, f"write `from {module} import {use.attr}`, under a name that is not used here")
            self._taken[use.attr] = self._member(use, module, use.attr)
            line, start, end = self._lines[use.lineno - 1].encode(), use.col_offset, use.end_col_offset or 0
            if line[start:end] != f"{name}.{use.attr}".encode():
                self._refuse(use, f"write `from {module} import {use.attr}`")
            self._lines[use.lineno - 1] = (line[:start] + use.attr.encode().ljust(end - start) + line[end:]).decode()
