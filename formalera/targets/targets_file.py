"""Reads a targets file: TOML with a table for each target."""

from __future__ import annotations

import re
import tomllib
from pathlib import Path
from typing import Any

from formalera import specs
from formalera.runtime.errors import UsageError, strings, suggestion
from formalera.targets.options import OPTIONS, Options, read_options

_KEYS = {"target": str} | {name: option.type.typed for name, option in OPTIONS.items() if option.scope != "run"}


def read_tables(file: Path) -> dict[str, Any]:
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


def read_table(table: object, folder: Path, *, verifying: bool) -> tuple[str | None, Options]:
    """Its target, which is None for a script, and its options."""
    if not isinstance(table, dict):
        raise UsageError('each target is one table: a line [name], then target = "file.py::function"')
    for key, value in table.items():
        _check_key(key, value)
    if "target" not in table and "script" not in table:
        raise UsageError("`target` is missing")
    if "target" in table and not table.keys().isdisjoint({"script", "script_args"}):
        raise UsageError("a table has either a `target` or a `script`, with its `script_args`")
    if verifying and "script" in table:
        raise UsageError("`script` is for analyze: a spec describes one call")
    given = {key: table[key] for key in table if key in OPTIONS and (verifying or not OPTIONS[key].verify_only)}
    given |= {"spec": specs.beside(table["spec"], folder)} if "spec" in table else {}
    return table.get("target"), read_options(given, verifying=verifying, folder=folder)


def _check_key(key: str, value: object) -> None:
    if key not in _KEYS and isinstance(value, dict):
        raise UsageError(f"unknown key {key!r}; a table name that has a dot needs quotes")
    if key in OPTIONS.keys() - _KEYS:
        raise UsageError(f"unknown key {key!r}; only the command line can give {OPTIONS[key].usage.split()[0]}")
    if key not in _KEYS:
        raise UsageError(f"unknown key {key!r}" + (suggestion(key, _KEYS) or f"; the keys are {', '.join(_KEYS)}"))
    if _KEYS[key] == list[str] or key == "allow_torch":
        strings(value, f"`{key}`")
    elif _KEYS[key] is not float and not isinstance(value, _KEYS[key]):  # A number's own reader says what it needs.
        raise UsageError(f"`{key}` must be {'true or false' if _KEYS[key] is bool else 'a string'}, not {value!r}")
