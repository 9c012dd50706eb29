"""Takes functions from a library's files, without importing the library.

A file's statements run as they are written, but only those that the functions need. That leaves out a tutorial's demo,
a package's `__init__` and heavy imports. What a statement imports from its own package is taken in the same way.
"""

from __future__ import annotations

import ast
import copy
import dis
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, ModuleType

FOLDER = "PRODUCTION_SOURCES"  # The environment variable that names the folder with a folder for each library.


def _names(code: CodeType, *, nested: bool) -> Iterator[tuple[str, str]]:
    """Each instruction that names a global, and the name."""
    yield from ((i.opname, i.argval) for i in dis.get_instructions(code) if i.opname.endswith(("_NAME", "_GLOBAL")))
    for inner in code.co_consts:
        if nested and isinstance(inner, CodeType):
            yield from _names(inner, nested=True)


def _statements(tree: ast.Module) -> Iterator[ast.stmt]:
    """With an import of its own for each name."""
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                single = copy.copy(node)
                single.names = [alias]
                yield single
        else:
            yield node


class _File:
    def __init__(self, path: Path) -> None:
        self.nodes = list(_statements(ast.parse(path.read_bytes())))
        futures = [node for node in self.nodes if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
        trees = (ast.Module([*futures, node], []) for node in self.nodes)
        self.codes = [compile(tree, str(path), "exec", dont_inherit=True) for tree in trees]
        self.binders: dict[str, list[int]] = {}
        for number, code in enumerate(self.codes):
            for name in {name for operation, name in _names(code, nested=False) if operation.startswith("STORE")}:
                self.binders.setdefault(name, []).append(number)
        self.taken: set[int] = set()

    def take(self, names: Iterable[str]) -> list[int]:
        """The statements that these names need, and that were not taken before."""
        due, new = [number for name in names for number in self.binders.get(name, ())], []
        while due:
            if (number := due.pop()) not in self.taken:
                self.taken.add(number)
                new.append(number)
                for operation, name in set(_names(self.codes[number], nested=True)):
                    # A function reads its globals later, when it is called.
                    end = {"LOAD_NAME": number, "LOAD_GLOBAL": len(self.codes)}.get(operation, 0)
                    due += [binder for binder in self.binders.get(name, ()) if binder < end]
        return sorted(new)


class Library:
    """A checkout or an unpacked wheel. `root` leads from the folder of libraries to the folder that holds its package.

    `standins` gives the attributes of modules that are not to be read, by the modules' names.
    """

    def __init__(self, root: str, standins: Mapping[str, Mapping[str, object]] | None = None) -> None:
        self._root, self._standins = Path(os.environ.get(FOLDER, ""), root), standins or {}
        self._modules: dict[str, ModuleType] = {}
        self._files: dict[str, _File] = {}

    def take(self, module: str, *names: str) -> ModuleType:
        """The module, with at least these names. It is empty if no folder is named, as when a table is read."""
        if FOLDER not in os.environ:
            return ModuleType(module)
        if module not in self._standins and not self._path(module):
            raise FileNotFoundError(f"{self._root} has no module {module}")
        found = self._module(module)
        if file := self._files.get(module):
            for number in file.take(names):
                self._prepare(file.nodes[number], found)
                exec(file.codes[number], vars(found))
        return found

    def _path(self, module: str) -> Path | None:
        stem = self._root.joinpath(*module.split("."))
        return next(filter(Path.exists, [stem.with_name(f"{stem.name}.py"), stem / "__init__.py", stem]), None)

    def _module(self, name: str) -> ModuleType:
        if name not in self._modules:
            parent, _, last = name.rpartition(".")
            module = self._modules[name] = sys.modules[name] = ModuleType(name)
            path = None if name in self._standins else self._path(name)
            is_package = not path or path.is_dir() or path.name == "__init__.py"
            module.__package__ = name if is_package else parent
            vars(module).update(self._standins.get(name, {}), **({"__path__": []} if is_package else {}))
            if path and path.is_file():
                module.__file__, self._files[name] = str(path), _File(path)
            if parent:
                setattr(self._module(parent), last, module)
        return self._modules[name]

    def _prepare(self, statement: ast.stmt, importer: ModuleType) -> None:
        """Takes what the statement imports from the library, so that Python finds it."""
        for node in ast.walk(statement):
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), importer.__package__)
                wanted = [(source, alias.name) for alias in node.names]
                wanted += [(f"{source}.{alias.name}", "") for alias in node.names]
            else:
                wanted = [(alias.name, "") for alias in node.names] if isinstance(node, ast.Import) else []
            for module, name in wanted:
                if module in self._standins or self._path(module):
                    self.take(module, *([name] if name else _attributes(self._files[importer.__name__])))


def _attributes(file: _File) -> set[str]:
    """All that the statements taken so far may ask of a module that they import whole."""
    nodes = (node for number in file.taken for node in ast.walk(file.nodes[number]))
    return {node.attr for node in nodes if isinstance(node, ast.Attribute)}
