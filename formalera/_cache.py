"""The key of a cached verdict: everything that the verdict is a function of."""

from __future__ import annotations

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

from formalera.engine import serial
from formalera.engine.plan import Trace
from formalera.engine.signature import Signature
from formalera.engine.spec import Spec

_SOLVERS = frozenset({"islpy", "mpmath", "networkx", "numpy", "sympy", "z3-solver"})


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
    return source_digest(Path(__file__).parent), *map(_release, sorted(_SOLVERS))


def verdict_key(trace: Trace, signature: Signature, spec: Spec | None, *, thorough: bool = False) -> str | None:
    """None if something has no JSON form, such as an `--arg` that is a set."""
    try:
        return hashlib.sha256(serial.dumps((verifier_digest(), trace, signature, spec, thorough)).encode()).hexdigest()
    except serial.FormatError:
        return None
