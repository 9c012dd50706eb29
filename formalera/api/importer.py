"""Imports the user's code for a stand-in device, and finds its functions, references and problems."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from formalera import frontends
from formalera.engine.ir.errors import Unsupported
from formalera.engine.plugins.checks import raised_at
from formalera.engine.system.encoding import encoding_hint
from formalera.runtime.errors import UsageError, describe, suggestion
from formalera.targets.marks import marks_of
from formalera.targets.options import Options
from formalera.targets.sources import Function, Module, ReferenceSource, Source


class Importer:
    def __init__(self, device: str) -> None:
        self.device = device
        # Only the latest: loading a file changes what `import helper` means inside the files before it.
        self._loaded: tuple[Path | Module, ModuleType] | None = None
        self._callers_tf32, self._tf32 = frontends.Tf32.now(), dict[object, frontends.Tf32]()

    def tf32_of(self, source: Source) -> frontends.Tf32:
        """torch's settings as importing this source leaves them. No other file has a say."""
        return self._callers_tf32 if callable(source) else self._tf32.get(source, self._callers_tf32)

    def module(self, source: Path | Module) -> ModuleType:
        if self._loaded is None or self._loaded[0] != source:
            self._loaded = None
            self._callers_tf32.apply()
            try:
                frontends.forget(source if isinstance(source, Path) else source.name)  # This is a forked worker.
                if isinstance(source, Path):
                    loaded = frontends.load_module(source, self.device)
                else:
                    loaded = frontends.import_module(source.name, self.device)
            except (Exception, SystemExit) as error:
                absent = f"{error.name}." if isinstance(error, ModuleNotFoundError) else None
                if absent and isinstance(source, Module) and f"{source.name}.".startswith(absent):
                    raise UsageError(f"there is no module {absent[:-1]}") from None
                cause = describe(error) + encoding_hint(error, source if isinstance(source, Path) else None)
                raise Unsupported(f"importing {source.name} raised {cause}", raised_at(error)) from None
            self._loaded, self._tf32[source] = (source, loaded), frontends.Tf32.now()
        self.tf32_of(source).apply()
        return self._loaded[1]

    def function(self, source: Path | Module | Function, attribute: str | None, *, classes: bool = False) -> Function:
        if callable(source):
            return source
        found: object = self.module(source)
        for part in str(attribute).split("."):
            if not hasattr(found, part):
                names = [name for name, value in getattr(found, "__dict__", {}).items() if callable(value)]
                kind = "class or function" if classes else "function"
                raise UsageError(f"{source.name} has no {kind} {attribute!r}{suggestion(part, names)}")
            found = getattr(found, part)
        if not callable(found) or (isinstance(found, type) and not classes):
            raise UsageError(f"{attribute} is not a function")
        return found

    def reference(self, reference: ReferenceSource, options: Options) -> Function | frontends.Problem:
        source = reference.source
        with surroundings(source):
            if callable(source) or reference.attribute not in (None, "Model"):
                return self.function(source, reference.attribute)
            module = self.module(source)
            if frontends.is_problem(module):
                with _running(f"building the problem in {source.name}"):
                    return frontends.Problem(
                        module, training=not options.eval, device=self.device, copy_weights=options.copy_weights
                    )
            if reference.attribute or not hasattr(module, "reference"):
                raise UsageError(
                    f"{source.name} has neither a function `reference` nor Model, get_inputs and get_init_inputs; "
                    "name the reference as file.py::function"
                )
            return self.function(source, "reference")

    def solution(self, source: Path | Module | Function, attribute: str | None, problem: frontends.Problem) -> Function:
        """A class is built as the problem's is. A function takes the inputs, and then the parameters."""
        found = self.function(source, attribute, classes=True)
        with _running(f"building {getattr(found, '__name__', attribute)}"):
            return problem.solution(found) if isinstance(found, type) else found

    def afresh(self, load: Callable[[], Function]) -> Function:
        """What `load` gives from a second import, which is not kept."""
        kept, self._loaded = self._loaded, None
        try:
            return load()
        finally:
            self._loaded = kept


@contextmanager
def surroundings(source: Source) -> Iterator[None]:
    """One target's `os.chdir`, `sys.argv` or tf32 settings must not be another's problem."""
    directory, arguments = os.getcwd(), sys.argv
    near = [str(source.near)] if isinstance(source, Module) else []
    sys.path[:0] = near
    if not callable(source):
        sys.argv = [source.name]
    try:
        with frontends.Tf32.now().held():
            yield
    finally:
        os.chdir(directory)
        sys.argv = arguments
        for entry in near:
            with suppress(ValueError):
                sys.path.remove(entry)


@contextmanager
def _running(what: str) -> Iterator[None]:
    try:
        yield
    except Unsupported:
        raise
    except (Exception, SystemExit) as error:
        raise Unsupported(f"{what} raised {describe(error)}", raised_at(error)) from None


def marked_functions(module: ModuleType) -> Iterator[tuple[str, Function]]:
    """In the order of definition, each once. One that is imported already marked belongs to its own file."""
    members = dict(vars(module))
    for name, value in vars(module).items():
        if isinstance(value, type) and value.__module__ == module.__name__:
            members.update({f"{name}.{key}": getattr(value, key, None) for key in vars(value)})
    seen = set()
    for name, value in members.items():
        if id(value) in seen or not (marks := marks_of(value)):
            continue
        seen.add(id(value))
        home = module if marks[0].module == module.__name__ else sys.modules.get(marks[0].module, module)
        if home is module or all(value is not other for other in vars(home).values()):
            yield name, value
