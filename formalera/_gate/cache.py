"""Verdicts on disk, under a digest of all that they depend on. Each is written as it comes, so a run can resume."""

from __future__ import annotations

import hashlib
import json
import sqlite3
import threading
import warnings
from dataclasses import astuple
from functools import cache
from importlib import metadata
from pathlib import Path

from formalera._cache import verifier_digest
from formalera._errors import UsageError
from formalera._gate.messages import Order, Ruling
from formalera.engine import serial


@cache
def version() -> str:
    """Of the verifier, and of everything between a rollout's text and the verifier."""
    package = Path(__file__).parents[1]
    files = [
        *package.glob("*.py"),
        *(f for part in ("_gate", "frontends", "specs") for f in (package / part).rglob("*.py")),
    ]
    digest = hashlib.sha256(repr((verifier_digest(), *map(metadata.version, ("torch", "triton")))).encode())
    for file in sorted(files):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def _key(order: Order) -> bytes:
    return hashlib.sha256(
        json.dumps([version(), order.answer, astuple(order.task), order.settings.device]).encode()
    ).digest()


class Cache:
    def __init__(self, folder: Path | None) -> None:
        """With no folder it is a temporary file, which takes no more memory as it grows."""
        self._lock = threading.Lock()
        try:
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
            file = folder / "gate.sqlite" if folder else ""
            self._base = sqlite3.connect(file, timeout=30, isolation_level=None, check_same_thread=False)
            self._base.execute("PRAGMA synchronous = OFF")
            self._base.execute("CREATE TABLE IF NOT EXISTS rulings (key BLOB PRIMARY KEY, ruling TEXT)")
        except (OSError, sqlite3.Error) as error:
            raise UsageError(f"cannot keep the gate's cache in {folder}: {error}") from None

    def _run(self, statement: str, *values: object) -> tuple[str] | None:
        try:
            with self._lock:
                return self._base.execute(statement, values).fetchone()  # type: ignore[no-any-return]
        except sqlite3.ProgrammingError:  # It was closed.
            return None
        except sqlite3.Error as error:
            warnings.warn(f"formalera gate: the cache is not working: {error}", RuntimeWarning, stacklevel=1)
            return None

    def get(self, order: Order) -> Ruling | None:
        if row := self._run("SELECT ruling FROM rulings WHERE key = ?", _key(order)):
            verdict, entry, seconds, timed, code = serial.loads(row[0], tuple)
            return Ruling(verdict, entry, seconds, timed=timed, code=code)
        return None

    def put(self, order: Order, ruling: Ruling) -> None:
        if ruling.lasting:
            text = serial.dumps((ruling.verdict, ruling.entry, ruling.seconds, ruling.timed, ruling.code))
            self._run("INSERT OR REPLACE INTO rulings VALUES (?, ?)", _key(order), text)

    def close(self) -> None:
        with self._lock:
            self._base.close()
