"""The options of a check. Each field is a flag, a keyword in Python and, unless it is for a whole run, a table's key.

To add one, add its field, and its keyword to `analyze` and `verify`. `--help` imports this, so it imports little.
"""

# ruff: noqa: RUF009 (`_option` only calls `field`)
from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from formalera.engine.ir.claim import Claim
from formalera.runtime.errors import UsageError, strings
from formalera.targets.sources import ReferenceSource, locate_plugin, locate_reference

DEFAULT_DEVICE = "h100"
# A "call" option describes a function's call, so a script has no use for it. A "run" option has no key in a table.
Scope = Literal["call", "target", "run"]


class ValueType(NamedTuple):
    """How an option's value is written and read."""

    typed: Any  # Its type on the command line.
    default: object
    read: Callable[[Any, str, Path], object]  # From the value, its name in errors, and where a relative path starts.


class Option(NamedTuple):
    type: ValueType
    scope: Scope
    usage: str  # The flag, and a word for its value.
    help: str
    verify_only: bool  # `analyze` refuses its flag, and ignores its key.


def _require(holds: bool, value: Any, what: str) -> Any:
    if not holds:
        raise UsageError(f"{what}, not {value!r}")
    return value


def _text(what: str) -> ValueType:
    return ValueType(
        str, None, lambda value, name, _: _require(isinstance(value, str), value, f"{name} must be {what}")
    )


def _path(what: str) -> ValueType:
    def read(value: object, name: str, folder: Path) -> object:
        return folder / _require(isinstance(value, str | os.PathLike), value, f"{name} must be the path of {what}")

    return ValueType(str, None, read)


def _seconds(value: object, name: str, folder: Path) -> object:
    _require(isinstance(value, int | float) and value > 0, value, "the timeout must be a positive number of seconds")
    return None if value == math.inf else value


def _count(value: object, name: str, folder: Path) -> object:
    return _require(isinstance(value, int) and value > 0, value, "the number of jobs must be a positive integer")


def _tolerance(value: object, name: str, folder: Path) -> object:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    what = "the tolerance must be a number above 0 and below 1, such as 1e-3"
    return float(_require(is_number and 0 < value < 1, value, what))  # type: ignore[operator]


def _consent(value: object, name: str, folder: Path) -> object:
    """It weakens a claim, so the text "false" must not count as true."""
    return _require(isinstance(value, bool), value, f"{name} must be true or false")


def _plugins(value: object, name: str, folder: Path) -> object:
    return tuple(locate_plugin(item, folder) for item in (value if isinstance(value, list | tuple) else [value]))


def torch_names(names: object) -> tuple[str, ...]:
    return tuple(name.strip() for text in strings(names, "`allow_torch`") for name in text.split(",") if name.strip())


_OFF = ValueType(bool, False, lambda value, *_: bool(value))
_ON = _OFF._replace(default=True)  # Its flag turns it off.
_SECONDS, _COUNT = ValueType(float, None, _seconds), ValueType(int, None, _count)
_CONSENT, _TOLERANCE = ValueType(bool, False, _consent), ValueType(float, None, _tolerance)
_LIST = ValueType(list[str], (), lambda value, name, _: strings(value, name))
_NAMES = ValueType(str, None, lambda value, *_: torch_names(value))
_REFERENCE = ValueType(str, None, lambda value, _, folder: locate_reference(value, folder))
_PLUGINS = ValueType(list[str], (), _plugins)


def _option(kind: ValueType, scope: Scope, usage: str, help: str, *, verify_only: bool = False) -> Any:
    return field(default=kind.default, metadata={"option": Option(kind, scope, usage, help, verify_only)})


@dataclass(frozen=True, slots=True)
class Options:
    spec: str | None = _option(_text("a spec id"), "call", "--spec ID", "A spec from `formalera spec list`.")
    args: tuple[str, ...] = _option(
        _LIST, "call", "--arg NAME=VALUE", "A parameter that no spec supplies: 'x=bf16[T,5120]', eps=1e-6."
    )
    where: tuple[str, ...] = _option(
        _LIST, "call", "--where CONDITION", "Narrows the sizes: 'T <= 4096', 'N % 16 == 0', 'D in {64,128}'."
    )
    mutates: tuple[str, ...] = _option(_LIST, "call", "--mutates NAME", "An input that the function may overwrite.")
    reference: ReferenceSource | None = _option(
        _REFERENCE,
        "call",
        "--reference FILE[::function]",
        "A PyTorch function, KernelBench problem or definition.json.",
        verify_only=True,
    )
    backward: bool = _option(_OFF, "call", "--backward", "Go on through the backward pass.")
    allow_torch: tuple[str, ...] | None = _option(
        _NAMES, "call", "--allow-torch NAMES", "The only arithmetic left to torch: conv,matmul or *.", verify_only=True
    )
    eval: bool = _option(_OFF, "call", "--eval", "Put a KernelBench problem's modules in evaluation mode.")
    copy_weights: bool = _option(_OFF, "call", "--copy-weights", "The harness copies Model's parameters into ModelNew.")
    reals: bool = _option(
        _CONSENT, "call", "--reals", "Prove equality over the reals only, and nothing about floats.", verify_only=True
    )
    tolerance: float | None = _option(
        _TOLERANCE, "call", "--tolerance T", "Also pass what is proved within T * (1 + |spec|).", verify_only=True
    )
    allow_tf32: bool = _option(
        _CONSENT, "call", "--allow-tf32", "Let a float32 matrix product round its operands to tf32.", verify_only=True
    )
    strict: bool = _option(_OFF, "target", "--strict", "Pass nothing that lists an assumption or a warning.")
    bounded: bool = _option(_OFF, "target", "--bounded", "Also pass a proof at some sizes only.")
    device: str | None = _option(
        _text("the name of a device"),
        "target",
        "--device NAME",
        f"The GPU that kernels must build for. By default {DEFAULT_DEVICE}.",
    )
    script: Path | None = _option(
        _path("a script"), "target", "--script FILE", "Run a script, and check its launches (analyze only)."
    )
    script_args: tuple[str, ...] = _option(_LIST, "target", "--script-arg WORD", "One argument for the script.")
    nan: bool = _option(
        _OFF, "target", "--nan", "Also prove that a NaN input reaches what it does in the spec.", verify_only=True
    )
    domains: tuple[object, ...] = _option(
        _PLUGINS, "target", "--domain FILE.py", "Load a file's or a module's plug-ins."
    )
    # Only for a run, so that a project which is checked out cannot grant itself trust.
    trust: tuple[str, ...] = _option(_LIST, "run", "--trust NAME", "Let a proof rest on this loaded plug-in.")
    installed_domains: bool = _option(_ON, "run", "--no-installed-domains", "Skip the plug-ins that packages register.")
    dump: bool = _option(_OFF, "run", "--dump", "Show each domain's value at each line.")
    proof: bool = _option(_OFF, "run", "--proof", "List the rules, isl queries and Z3 obligations behind a pass.")
    targets: Path | None = _option(
        _path("a targets file"),
        "run",
        "--targets FILE.toml",
        "Many targets, a table each. With no TARGET: formalera.toml.",
    )
    timeout: float | None = _option(_SECONDS, "run", "--timeout SECONDS", "The limit for each target; inf for none.")
    jobs: int | None = _option(_COUNT, "run", "--jobs N", "Targets at a time. By default one a core, up to 8.")
    no_cache: bool = _option(_OFF, "run", "--no-cache", "Skip cached verdicts. Findings are still stored.")
    baseline: Path | None = _option(
        _path("a baseline file"), "run", "--baseline FILE", "Accepted findings, which do not fail the run."
    )
    update_baseline: bool = _option(
        _OFF, "run", "--update-baseline", "Accept this run's findings: write them to the --baseline file."
    )
    verifying: bool = False  # Whether the command is `verify`.

    def under(self, other: Options) -> Options:
        """`other` adds to each list and replaces what else it gives: an argument by name, a spec by a reference too."""
        given = {f.name: value for f in fields(other) if (value := getattr(other, f.name)) != f.default}
        given |= {f.name: getattr(self, f.name) + getattr(other, f.name) for f in fields(self) if f.default == ()}
        if given.keys() & {"spec", "reference"}:
            given |= {"spec": other.spec, "reference": other.reference}
        if given.keys() & {"reals", "tolerance"}:  # They exclude each other too.
            given |= {"reals": other.reals, "tolerance": other.tolerance}
        replaced = {_name(arg) for arg in other.args}
        given["args"] = (*(arg for arg in self.args if _name(arg) not in replaced), *other.args)
        return replace(self, **given)

    def without_call(self) -> Options:
        """What is left for a script."""
        unset: dict[str, Any] = {
            name: option.type.default for name, option in OPTIONS.items() if option.scope == "call"
        }
        return replace(self, **unset)

    @property
    def claim(self) -> Claim:
        return Claim(self.reals, self.tolerance, self.allow_tf32)

    @property
    def device_name(self) -> str:
        return (self.device or DEFAULT_DEVICE).lower()


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in fields(Options) if f.metadata}


def read_options(given: Mapping[str, object], *, verifying: bool, folder: Path = Path()) -> Options:
    """From the values that the user wrote, by field. None stands for the default."""
    values: dict[str, Any] = {}
    for name, value in given.items():
        option = OPTIONS[name]
        if option.verify_only and not verifying and value not in (None, False):
            raise UsageError(f"{option.usage.split()[0]} is for verify: analyze compares with nothing")
        values |= {} if value is None else {name: option.type.read(value, f"`{name}`", folder)}
    if values.get("reals") and "tolerance" in values:
        raise UsageError("give `reals` or `tolerance`, not both: over the reals, the two sides must be equal")
    return Options(**values, verifying=verifying)


def _name(arg: str) -> str:
    return arg.partition("=")[0].strip()
