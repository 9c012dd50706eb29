"""The files that options name for writing."""

from __future__ import annotations

import os
from pathlib import Path

from formalera._errors import UsageError


def check_writable(path: Path) -> None:
    """Before the run, so that a slip in a name does not cost its results."""
    if os.path.isdir(path):
        raise UsageError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(path.parent):
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


def check_report(path: Path, option: str) -> None:
    """`--html ops.py` is a forgotten file name, and would overwrite the target."""
    if path.suffix in (".py", ".toml"):
        raise UsageError(f"{option} needs the name of a file to write, and {path} is that of a source file")
    check_writable(path)


def write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
