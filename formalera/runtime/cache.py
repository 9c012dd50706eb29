"""Cached verdicts, each under a digest of everything that it is a function of.

Whoever can write a verdict can forge one, so they are kept in the user's own folder and never with a project.
"""

from __future__ import annotations

import hashlib
import os
import sys
from contextlib import closing, suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from formalera.engine.ir import serial
from formalera.engine.ir.plan import Trace
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.spec import Spec
from formalera.engine.ir.verdict import Verdict
from formalera.runtime.database import Cache

_CAPACITY = 1 << 14
_FILE = "verdicts.sqlite"
_LIBRARIES = ("islpy", "mpmath", "networkx", "numpy", "sympy", "torch", "triton", "z3-solver")


def user_folder() -> Path:
    """`$XDG_CACHE_HOME/formalera`, made if need be. Raises OSError unless it is this user's alone to write."""
    base = os.environ.get("XDG_CACHE_HOME", "")
    # A relative path would lead into the project, and the XDG specification says to ignore one.
    folder = Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "formalera")
    if not folder.is_absolute():
        raise OSError("there is no home folder")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write {folder}")
    return folder


def _refuse(cause: str) -> None:
    raise OSError(cause)


def recall(key: str) -> Verdict | None:
    """None too if it cannot be read or fails its checksum: it is then computed again, and overwritten."""
    with suppress(OSError, ValueError):
        if (file := user_folder() / _FILE).exists():
            with closing(Cache(file, _CAPACITY, _refuse)) as verdicts:
                return serial.loads(text, Verdict) if (text := verdicts.get(key)) else None
    return None


def remember(key: str, verdict: Verdict) -> None:
    """Raises OSError."""
    with suppress(FileExistsError):
        (file := user_folder() / _FILE).touch(0o600, exist_ok=False)  # Verdicts quote the user's code.
    with closing(Cache(file, _CAPACITY, _refuse)) as verdicts:
        verdicts.put(key, serial.dumps(verdict))


def digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def source_digest(package: Path) -> str:
    """Of all its code, so that no list of folders can go stale. In a clone, some folders are links."""
    files = (Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
    code = (file for file in files if file.match("[!.]*.py"))
    return digest(repr(sorted((str(file.relative_to(package)), digest(file.read_bytes())) for file in code)))


def _release(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


@cache
def verifier_digest() -> str:
    """Of Formalera, and of the releases that it computes with."""
    return digest(repr((source_digest(Path(__file__).parents[1]), sys.version_info[:2], *map(_release, _LIBRARIES))))


def verdict_key(trace: Trace, signature: Signature, spec: Spec | None, *, thorough: bool = False) -> str | None:
    """None if something has no JSON form, such as an `--arg` that is a set."""
    try:
        return digest(serial.dumps((verifier_digest(), trace, signature, spec, thorough)))
    except serial.FormatError:
        return None
