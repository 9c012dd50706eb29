"""Cached verdicts, each under a digest of everything that it is a function of.

Whoever can write a verdict can forge one, so they are kept in the user's own folder and never with a project. Each
is a file that is put in place whole: runs need no lock, and damage costs one verdict.
"""

from __future__ import annotations

import hashlib
import os
import zlib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from tempfile import NamedTemporaryFile

from formalera.engine.ir import serial
from formalera.engine.ir.plan import Trace
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.spec import Spec
from formalera.engine.ir.verdict import Verdict

_SOLVERS = frozenset({"islpy", "mpmath", "networkx", "numpy", "sympy", "z3-solver"})
_VERDICTS_PER_FOLDER = 64  # There are 256 folders.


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


def _file(key: str) -> Path:
    return user_folder() / "verdicts" / key[:2] / key


def recall(key: str) -> Verdict | None:
    """None too if it cannot be read or fails its checksum: it is then computed again, and overwritten."""
    try:
        return serial.loads(zlib.decompress(_file(key).read_bytes()).decode(), Verdict)
    except (OSError, zlib.error, ValueError):
        return None


def remember(key: str, verdict: Verdict) -> None:
    """Raises OSError."""
    file = _file(key)
    file.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=file.parent, delete=False) as draft:
        draft.write(zlib.compress(serial.dumps(verdict).encode()))
    os.replace(draft.name, file)
    with suppress(FileNotFoundError):  # Another run is dropping the same ones.
        for old in sorted(file.parent.iterdir(), key=os.path.getmtime)[:-_VERDICTS_PER_FOLDER]:
            old.unlink()


def source_digest(package: Path) -> str:
    digest = hashlib.sha256()
    for part in "domains", "engine":
        for file in sorted((package / part).rglob("*.py")):
            digest.update(f"{file.relative_to(package)}\0".encode() + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def _release(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


@cache
def verifier_digest() -> tuple[str | None, ...]:
    return source_digest(Path(__file__).parents[1]), *map(_release, sorted(_SOLVERS))


def verdict_key(trace: Trace, signature: Signature, spec: Spec | None, *, thorough: bool = False) -> str | None:
    """None if something has no JSON form, such as an `--arg` that is a set."""
    try:
        return hashlib.sha256(serial.dumps((verifier_digest(), trace, signature, spec, thorough)).encode()).hexdigest()
    except serial.FormatError:
        return None
