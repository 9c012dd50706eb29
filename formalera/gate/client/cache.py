"""Verdicts on disk, under a digest of all that they depend on. Each is written as it comes, so a run can resume.

The cache only saves time, so nothing that goes wrong with it stops the gate.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import sqlite3
import sys
import threading
import warnings
from contextlib import suppress
from dataclasses import asdict, fields
from functools import cache
from importlib import metadata
from pathlib import Path

from formalera.engine.ir import serial
from formalera.gate.messages import GateReply, GateRequest
from formalera.runtime.cache import user_folder, verifier_digest

_FILE = "gate.sqlite"
_UNUSABLE = "cannot be used ({}), so rollouts are scored without it"
_PATIENCE = 5.0  # Seconds, for another process's lock. A write takes milliseconds.
_FAILURES = (OSError, sqlite3.Error, ValueError)  # A damaged schema can raise UnicodeDecodeError.
_CHECKSUM = hashlib.sha256().digest_size


@cache
def version() -> str:
    """Of the verifier, and of everything between a rollout's text and the verifier."""
    package = Path(__file__).parents[2]
    # In a clone some folders are symlinks, which `rglob` enters only when it starts there.
    files = [*package.glob("*.py"), *(file for part in package.glob("*/") for file in part.rglob("*.py"))]
    releases = verifier_digest(), sys.version_info[:2], *map(metadata.version, ("torch", "triton"))
    digest = hashlib.sha256(repr(releases).encode())
    for file in sorted(files):
        digest.update(f"{file.relative_to(package)}\0".encode() + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def _installation() -> str:
    """A reference may import any installed package. The name of a package's record has its release."""
    records = set[str]()
    for entry in sys.path:
        with suppress(OSError, TypeError):
            records.update(name for name in os.listdir(entry) if name.endswith((".dist-info", ".egg-info")))
    return hashlib.sha256(repr((sys.version, platform.machine(), sorted(records))).encode()).hexdigest()


def _sealed(key: bytes, text: bytes) -> bytes:
    """SQLite does not notice damage inside a value, and one wrong byte could change a verdict."""
    return hashlib.sha256(key + text).digest() + text


def _opened(folder: Path | None) -> sqlite3.Connection:
    """With no folder it is a temporary file, which takes no more memory as it grows."""
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    file = folder / _FILE if folder else ""
    base = sqlite3.connect(file, timeout=_PATIENCE, isolation_level=None, check_same_thread=False)
    try:
        base.text_factory = bytes
        base.execute("PRAGMA synchronous = OFF")
        base.execute("CREATE TABLE IF NOT EXISTS rulings (key BLOB PRIMARY KEY, ruling BLOB)")
    except BaseException:
        base.close()
        raise
    return base


def default_folder() -> Path | None:
    """Never the project's, where a checkout could bring forged verdicts."""
    try:
        return user_folder()
    except OSError as error:
        warnings.warn(f"formalera gate: the cache {_UNUSABLE.format(error)}", RuntimeWarning, stacklevel=1)
        return None


class Cache:
    def __init__(self, folder: Path | None) -> None:
        self._folder, self._installation = folder, _installation()
        self._lock, self._warned = threading.RLock(), False
        self._base: sqlite3.Connection | None = None
        self._open()

    def get(self, order: GateRequest) -> GateReply | None:
        key = self._key(order)
        match self._run("SELECT ruling FROM rulings WHERE key = ?", key):
            case None:
                return None
            case [bytes(row)] if row == _sealed(key, row[_CHECKSUM:]):
                return GateReply(*serial.loads(row[_CHECKSUM:].decode(), tuple))
        self._warn("has damaged verdicts, which are worked out again")
        return None

    def put(self, order: GateRequest, ruling: GateReply) -> None:
        if ruling.lasting:
            key, text = self._key(order), serial.dumps(tuple(getattr(ruling, field.name) for field in fields(ruling)))
            self._run("INSERT OR REPLACE INTO rulings (key, ruling) VALUES (?, ?)", key, _sealed(key, text.encode()))

    def close(self) -> None:
        with self._lock:
            base, self._base = self._base, None
            if base:
                base.close()

    def _key(self, order: GateRequest) -> bytes:
        settings = {**asdict(order.settings), "timeout": None}  # What ran out of time is not kept.
        parts = version(), self._installation, order.answer, asdict(order.task), settings
        return hashlib.sha256(json.dumps(parts).encode()).digest()

    def _open(self) -> None:
        try:
            self._base = _opened(self._folder)
        except _FAILURES as error:
            self._abandon(error)

    def _run(self, statement: str, *values: object) -> tuple[object] | None:
        with self._lock:
            try:
                return self._base.execute(statement, values).fetchone() if self._base else None
            except _FAILURES as error:
                self._abandon(error)
                return None

    def _abandon(self, error: Exception) -> None:
        """A folder gives way to a temporary file, and that to nothing."""
        self.close()
        self._warn(_UNUSABLE.format(error))
        if self._folder:
            self._folder = None
            self._open()

    def _warn(self, problem: str) -> None:
        with self._lock:
            warned, self._warned = self._warned, True
        if not warned:
            name = self._folder / _FILE if self._folder else "in a temporary file"
            warnings.warn(f"formalera gate: the cache {name} {problem}", RuntimeWarning, stacklevel=1)
