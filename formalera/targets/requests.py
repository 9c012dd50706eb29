"""What the user asked for: targets, options and the targets file. Nothing here runs the user's code."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from formalera import specs
from formalera.engine.ir.spec import Spec
from formalera.runtime.errors import UsageError, strings, suggestion
from formalera.targets.folders import marking_files
from formalera.targets.shapes import check_syntax

if TYPE_CHECKING:
    from formalera.targets.plugins import PluginSource

DEFAULT_TARGETS = Path("formalera.toml")
_TEXT_KEYS, _LIST_KEYS = (
    ("target", "script", "spec", "reference", "device"),
    ("args", "where", "mutates", "script_args"),
)
_FLAG_KEYS = ("backward", "strict", "bounded", "eval", "copy_weights", "nan")
NAN_DOMAIN = "formalera.extend.nan"  # It loads as any other does.

Function = Callable[..., Any]
Target = Function | str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Options:
    spec: str | None = None
    args: tuple[str, ...] = ()
    where: tuple[str, ...] = ()
    mutates: tuple[str, ...] = ()
    backward: bool = False
    device: str | None = None
    reference: ReferenceSource | None = None
    allow_torch: tuple[str, ...] | None = None
    strict: bool = False
    eval: bool = False
    copy_weights: bool = False
    bounded: bool = False

    def under(self, other: Options) -> Options:
        """`other` replaces the spec or reference, the device and the arguments that it names, and adds to the rest."""
        task = other if other.spec is not None or other.reference is not None else self
        replaced = {_name(arg) for arg in other.args}
        return Options(
            task.spec,
            (*(arg for arg in self.args if _name(arg) not in replaced), *other.args),
            self.where + other.where,
            self.mutates + other.mutates,
            self.backward or other.backward,
            other.device if other.device is not None else self.device,
            task.reference,
            other.allow_torch if other.allow_torch is not None else self.allow_torch,
            self.strict or other.strict,
            self.eval or other.eval,
            self.copy_weights or other.copy_weights,
            self.bounded or other.bounded,
        )

    def check(self) -> None:
        """Finds the slips that need no function to find, before the seconds that importing torch takes."""
        if self.spec is not None and self.reference is not None:
            raise UsageError("give a spec or a reference, not both")
        load_spec(self.spec)
        check_syntax(self.args, self.where)


@dataclass(frozen=True, slots=True)
class Module:
    name: str
    near: Path  # Searched first, as `python -m` searches the working directory.

    @property
    def file(self) -> Path:
        """Where it is, or would be. Nothing is imported to find out."""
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


_INHERITED: WeakValueDictionary[int, ReferenceSource] = WeakValueDictionary()


def _inherited(key: int) -> ReferenceSource:
    return _INHERITED[key]


@dataclass(frozen=True, slots=True, weakref_slot=True)
class ReferenceSource:
    """Where a reference is."""

    text: str  # As the user wrote it.
    source: Path | Module | Function
    attribute: str | None  # None for a function given as an object, and for a whole file.

    def __post_init__(self) -> None:
        _INHERITED[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker is forked with the function in it, so one that cannot be pickled is no obstacle."""
        return (
            (_inherited, (id(self),))
            if callable(self.source)
            else (ReferenceSource, (self.text, self.source, self.attribute))
        )


Source = Path | Module | Script | Function


@dataclass(frozen=True, slots=True)
class Request:
    """One TARGET, a script, or one table of a targets file."""

    text: str  # The target as the user wrote it.
    sources: tuple[Source, ...]  # Only a folder has other than one.
    attribute: str | None  # None for every marked function of a file, and for a function given as an object.
    options: Options
    name: str | None = None  # The table's.
    domains: tuple[PluginSource, ...] = ()  # Its own, besides those of the whole run.


def _name(arg: str) -> str:
    return arg.partition("=")[0].strip()


def load_spec(spec_id: str | None) -> Spec | None:
    try:
        return None if spec_id is None else specs.load(spec_id)
    except specs.UnknownSpec as error:
        raise UsageError(str(error)) from None


def gather(
    targets: Sequence[Target], file: Path | None, options: Options, script: Script | None, *, verifying: bool
) -> list[Request]:
    options.check()
    if script and not targets and file is None:
        _refuse_options_of_a_function(options)
    elif not targets and file is None:
        if not DEFAULT_TARGETS.exists():
            raise UsageError(f"no target is named, and there is no {DEFAULT_TARGETS} in the working directory")
        file = DEFAULT_TARGETS
    requests = [_request(target, Path(), options) for target in targets]
    requests += [_script(script, options)] if script else []
    for name, table in _read_tables(file).items() if file else ():
        assert file is not None
        try:
            requests.append(replace(_table(table, file.parent, options, verifying), name=name))
        except UsageError as error:
            raise UsageError(f"{file}: [{name}]: {error}") from None
    return requests


def _refuse_options_of_a_function(options: Options) -> None:
    if options != Options(device=options.device, strict=options.strict, bounded=options.bounded):
        raise UsageError("a script makes its own calls: spec, args, where, mutates and backward do not apply to it")


def _script(script: Script, options: Options) -> Request:
    if not os.path.isfile(script.path):
        raise UsageError(f"there is no script {script.path}")
    source = replace(script, path=script.path.absolute())
    return Request(str(script.path), (source,), None, Options(device=options.device, strict=options.strict))


def _request(target: Target, folder: Path, options: Options) -> Request:
    if callable(target):
        return Request(getattr(target, "__name__", type(target).__name__), (target,), None, options)
    if not isinstance(target, str | os.PathLike):
        raise UsageError(f"a target is a function, a path or a string, not {target!r}")
    text = os.fspath(target)
    place, separator, attribute = text.partition("::")
    if not place.strip() or (separator and not _is_dotted(attribute)):
        raise UsageError(f"cannot read the target {text!r}: expected PATH, file.py::function or module::function")
    path = folder / os.path.expanduser(place)
    if os.path.isfile(path):
        if path.suffix != ".py":
            hint = f"; for a targets file, write --targets {place}" if path.suffix == ".toml" else ""
            raise UsageError(f"{path} is not a Python file{hint}")
        return Request(text, (path.absolute(),), attribute or None, options)
    if separator and _is_dotted(place) and not place.endswith(".py"):
        return Request(text, (Module(place, folder.absolute()),), attribute, options)
    if not os.path.isdir(path):
        siblings = [other.name for other in path.parent.glob("*.py")] if os.path.isdir(path.parent) else []
        hint = "; write file.py::function, with two colons" if ":" in place else suggestion(path.name, siblings)
        raise UsageError(f"no such file or folder: {path}{hint}")
    if separator:
        raise UsageError(f"{path} is a folder; a function is named as file.py::function")
    return Request(text, marking_files(path.absolute()), None, options)


def referent(reference: Target, folder: Path) -> ReferenceSource:
    if isinstance(reference, str | os.PathLike) and os.path.isdir(folder / reference):
        raise UsageError(f"the reference {reference} is a folder; name a file, or a function as file.py::function")
    try:
        request = _request(reference, folder, Options())
    except UsageError as error:
        raise UsageError(f"the reference: {error}") from None
    (source,) = request.sources
    assert not isinstance(source, Script)
    return ReferenceSource(request.text, source, request.attribute)


def domain_sources(given: object, folder: Path) -> tuple[PluginSource, ...]:
    """Of `--domain`. A string that is left names an installed domain or a module."""
    return tuple(_domain_source(item, folder) for item in (given if isinstance(given, list | tuple) else [given]))


def _domain_source(given: object, folder: Path) -> PluginSource:
    if not isinstance(given, str | os.PathLike):
        from formalera.targets.plugins import as_plugin

        return as_plugin(given)
    text: str = os.fspath(given)
    if not text.endswith(".py") and _is_dotted(text.replace("-", "_")):
        return text
    path = folder / os.path.expanduser(text)
    if not (text.endswith(".py") and os.path.isfile(path)):
        raise UsageError(f"there is no domain file {path}: name a file.py, a module or an installed domain")
    return path.absolute()


def torch_names(names: str | Sequence[str]) -> tuple[str, ...]:
    """Of `--allow-torch`."""
    return tuple(name.strip() for text in strings(names, "`allow_torch`") for name in text.split(",") if name.strip())


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def _read_tables(file: Path) -> dict[str, Any]:
    try:
        text = file.read_text("utf-8-sig")
        if "\0" in text:
            raise UsageError(f"{file} is UTF-16, or not text; save the file as UTF-8")
        tables = tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        what = "it is UTF-16, or not text" if b"\0" in error.object else f"line {line} is not UTF-8"
        raise UsageError(f"{file}: {what}; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        # Quoting the line shows up a character that cannot be seen, such as a no-break space.
        at = re.search(r"at line (\d+)", str(error))
        quoted = ": " + repr(text.split("\n")[int(at[1]) - 1]) if at else ""
        raise UsageError(f"{file} is not valid TOML: {error}{quoted}") from None
    if not tables:
        raise UsageError(f"{file} names no target")
    return tables


def _table(table: object, folder: Path, overrides: Options, verifying: bool) -> Request:
    if not isinstance(table, dict):
        raise UsageError('each target is one table: a line [name], then target = "file.py::function"')
    known = (*_TEXT_KEYS, *_LIST_KEYS, *_FLAG_KEYS, "allow_torch", "domains")
    for key, value in table.items():
        if key not in known and isinstance(value, dict):
            raise UsageError(f"unknown key {key!r}; a table name that has a dot needs quotes")
        if key not in known:
            raise UsageError(f"unknown key {key!r}" + (suggestion(key, known) or f"; the keys are {', '.join(known)}"))
        if key in _TEXT_KEYS and not isinstance(value, str):
            raise UsageError(f"`{key}` must be a string, not {value!r}")
        if key in _FLAG_KEYS and not isinstance(value, bool):
            raise UsageError(f"`{key}` must be true or false, not {value!r}")
    if "target" not in table and "script" not in table:
        raise UsageError("`target` is missing")
    if "target" in table and not table.keys().isdisjoint({"script", "script_args"}):
        raise UsageError("a table has either a `target` or a `script`, with its `script_args`")
    if verifying and "script" in table:
        raise UsageError("`script` is for analyze: a spec describes one call")
    args, where, mutates, argv = (strings(table.get(key, ()), f"`{key}`") for key in _LIST_KEYS)
    spec = specs.beside(table["spec"], folder) if "spec" in table else None
    options = Options(spec, args, where, mutates, table.get("backward", False), table.get("device"))
    options = replace(options, strict=table.get("strict", False), eval=table.get("eval", False))
    options = replace(options, copy_weights=table.get("copy_weights", False), bounded=table.get("bounded", False))
    if verifying and "reference" in table:
        options = replace(options, reference=referent(table["reference"], folder))
    if verifying and "allow_torch" in table:
        options = replace(options, allow_torch=torch_names(table["allow_torch"]))
    options.check()
    if "script" in table:
        _refuse_options_of_a_function(options)
        request = _script(Script(folder / table["script"], argv), options.under(overrides))
    else:
        request = _request(table["target"], folder, options.under(overrides))
    nan = (NAN_DOMAIN,) if verifying and table.get("nan") else ()
    return replace(request, domains=domain_sources(strings(table.get("domains", ()), "`domains`"), folder) + nan)
