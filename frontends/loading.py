"""Imports a user's code with the stand-in device in place, since libraries ask about it as they load."""

from __future__ import annotations

import importlib
import importlib.util
import linecache
import os
import sys
import zlib
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from triton.runtime._allocation import NullAllocator, _allocator

from formalera.engine.system.imports import recorded_imports
from formalera.frontends.standins.base.patching import patched
from formalera.frontends.standins.base.profiles import DEFAULT_DEVICE
from formalera.frontends.standins.base.questions import ASKED_EARLY
from formalera.frontends.standins.base.recording import PLAIN_FOLDER, is_installed, is_users
from formalera.frontends.standins.environment.device import ASKED_AT_IMPORT, stand_in_device

_CACHED_CODE = SourceFileLoader.get_code


def import_module(name: str, device: str = DEFAULT_DEVICE) -> ModuleType:
    with stand_in_device(device):
        return importlib.import_module(name)


class ModuleLoader:
    """Owns the modules that came from beside a user's file, so that the next file does not take them for its own."""

    def __init__(self) -> None:
        self._folders: Sequence[Path] = ()  # Of the last file.
        self._neighbours: set[str] = set()  # What it imported from them.
        self._refreshed: set[str] = set()  # Packages that this process has imported afresh.

    def load(self, path: Path, device: str = DEFAULT_DEVICE) -> ModuleType:
        """Runs the file afresh, and with it the neighbours that it imports. Its errors propagate."""
        if path.is_symlink() and not path.exists():
            raise FileNotFoundError(f"{path.name} is a link to {path.readlink()}, which leads to no file or folder")
        path = path.resolve()
        source = path.read_bytes()
        root = _root(path)
        self._drop_neighbours()
        # Left on the path, since a wrapper may import a neighbour only when it is called.
        self._folders = folders = (root, path.parent)
        for folder in folders:
            sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
        # Bytecode is dated to the second, so it would hide a quick edit.
        with recorded_imports() as imported, stand_in_device(device), patched([(sys, "dont_write_bytecode", True)]):
            try:
                package = _package(path.parent, root)
                name = package if path.stem == "__init__" else f"{package}.{path.stem}"
                module = ModuleType(name)
                module.__file__, module.__package__ = str(path), package
                if name == package:
                    module.__path__ = [str(path.parent)]
                ASKED_AT_IMPORT.pop(name, None)
                imported.update(() if name in sys.modules else [name])
                sys.modules[name] = module
                exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
                return module
            finally:
                self._neighbours.update(name for name in imported if _is_neighbour(name, folders))
                # A library in a checkout may hold the answers of this import, and so may those that use it.
                if any(map(_has_asked, checked_out := [*filter(_is_checked_out, imported)])):
                    self._neighbours.update(checked_out)

    def forget(self, source: Path | str) -> None:
        """For a forked worker, about to load a file or a module: what its parent imported of it may be out of date."""
        SourceFileLoader.get_code = _current_code  # type: ignore[method-assign,assignment]
        _forget_allocator(source)
        folders: Sequence[Path]
        if isinstance(source, Path):
            real = Path(os.path.realpath(source))  # `resolve` raises on a link to itself.
            folders = (_root(real), real.parent, *self._folders)
        else:
            top = source.partition(".")[0]
            file = getattr(sys.modules.get(top), "__file__", None)
            folders = (_root(Path(file)),) if file and (top not in self._refreshed or _has_asked(source)) else ()
            self._refreshed.add(top)
        if folders := [folder for folder in folders if not _is_installed(_root(folder / "__init__.py"))]:
            # The user's program imported these, perhaps before Formalera and from files that are gone. So no hook
            # and no listing of the folder can name them: only Python has the record.
            self._neighbours.update(
                n for n in [*sys.modules] if _is_neighbour(n, folders) and is_users({"__name__": n})
            )
            self._drop_neighbours()

    def _drop_neighbours(self) -> None:
        while self._neighbours:
            name = self._neighbours.pop()
            sys.modules.pop(name, None)
            ASKED_AT_IMPORT.pop(name, None)
        linecache.clearcache()
        importlib.invalidate_caches()


_LOADER = ModuleLoader()  # One for the process, as `sys.modules` is.
load_module, forget = _LOADER.load, _LOADER.forget


def _has_asked(module: str) -> bool:
    """Then it holds the answers of one trace."""
    return ASKED_EARLY in getattr(sys.modules.get(module), "__dict__", ())


def _is_checked_out(module: str) -> bool:
    """A folder with no `__init__.py` goes with the package that holds it."""
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    if not (file := namespace.get("__file__")):
        return "." in module and _is_checked_out(module.rpartition(".")[0])
    return str(file).endswith(".py") and is_users(namespace) and not is_installed(namespace)


def _forget_allocator(source: Path | str) -> None:
    """One target's `triton.set_allocator` is not another's. A library's stays, since it is not imported again."""
    package = str(getattr(_allocator.get(), "__module__", "")).partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    if not (file and _is_installed(_root(Path(file)))) and package != str(source).partition(".")[0]:
        _allocator.set(NullAllocator())


def _is_installed(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages")


def _current_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    """Bytecode records its source's date only to the second, so it is trusted only if it is the newer file."""
    with suppress(OSError, NotImplementedError):
        if os.stat(importlib.util.cache_from_source(loader.path)).st_mtime_ns <= os.stat(loader.path).st_mtime_ns:
            return loader.source_to_code(loader.get_data(loader.path), loader.path)
    return _CACHED_CODE(loader, name)


def _root(path: Path) -> Path:
    """The folder that holds the file's outermost package."""
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


def _package(folder: Path, root: Path) -> str:
    """The package that relative imports start from. A plain folder gets a name of its own."""
    name = ".".join(folder.relative_to(root).parts)
    if name and all(part.isidentifier() for part in name.split(".")):
        top = name.partition(".")[0]
        if top not in sys.modules or str(root / top) in getattr(sys.modules[top], "__path__", ()):
            importlib.import_module(name)
            return name
    name = f"{PLAIN_FOLDER}{zlib.crc32(bytes(folder)):08x}"
    package = sys.modules[name] = ModuleType(name)
    package.__path__ = [str(folder)]
    return name


def _is_neighbour(name: str, folders: Sequence[Path]) -> bool:
    """Whether the module was found through those folders, and not through an environment that lies below them."""
    text = str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or "")
    if not (name.startswith(PLAIN_FOLDER) or any(folder.name in text for folder in folders)):
        return False  # Thousands of modules are asked about, and a Path is slow to make.
    file = Path(text)
    stem = file.parent if file.name == "__init__.py" else file.parent / file.stem
    beside = any(stem == folder.joinpath(*name.split(".")) for folder in folders) or name.startswith(PLAIN_FOLDER)
    return file.suffix == ".py" and beside and name.partition(".")[0] != "formalera"
