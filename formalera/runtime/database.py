"""What the findings store and the two caches need of SQLite."""

from __future__ import annotations

import hashlib
import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

FAILURES = (OSError, sqlite3.Error, UnicodeError)  # A damaged schema may not be text.
_PATIENCE = 5.0  # Seconds, for another process's lock on a cache. A write takes milliseconds.
_CHECKSUM = hashlib.sha256().digest_size
# A journal that ends so names a "super-journal", which SQLite deletes as it rolls back, whatever file that is.
_NAMES_A_FILE = bytes.fromhex("d9d505f920a163d7")


class ForeignJournal(sqlite3.Error):
    pass


def connect(file: Path | None, patience: float) -> sqlite3.Connection:
    """None is a temporary file, which takes no more memory as it grows."""
    journal = Path(f"{os.path.realpath(file)}-journal") if file else None
    with suppress(FileNotFoundError):  # Another run's comes and goes.
        if journal and journal.is_file() and journal.read_bytes().endswith(_NAMES_A_FILE):
            raise ForeignJournal(journal.name)
    return sqlite3.connect(file or "", timeout=patience, isolation_level=None, check_same_thread=False)


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def diagnosis(error: Exception, folder: str = "its folder") -> tuple[str, str]:
    """The cause of one of the `FAILURES`, and the remedy."""
    if isinstance(error, OSError):
        return error.strerror or str(error), f"{folder} must be a folder that you can write"
    if isinstance(error, ForeignJournal):
        return "Formalera did not write the journal beside it", f"delete {error}"
    if _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return "another process keeps it locked", "try again"
    if _code(error) in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM):
        return "it is read-only, or cannot be opened", "check its permissions"
    if _code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
        return str(error), "check the disk"
    return f"it is damaged ({error})", "move it away to start a new one"


def _sealed(key: str, text: bytes) -> bytes:
    """SQLite does not notice damage inside a value, and one wrong byte could change a verdict."""
    return hashlib.sha256(key.encode() + text).digest() + text


class Cache:
    """The newest texts by key, for any number of threads and processes. It must not be open across a fork.

    It only saves time. If its file fails, it tells `on_failure` why, and goes on in a temporary one.
    """

    def __init__(self, file: Path | None, capacity: int, on_failure: Callable[[str], object]) -> None:
        self._file, self._capacity, self._on_failure, self._lock = file, capacity, on_failure, threading.RLock()
        self._database: sqlite3.Connection | None = None
        self._open()

    def get(self, key: str) -> str | None:
        """Raises ValueError for an entry that is damaged, which `put` replaces."""
        match self._run("SELECT entry FROM entries WHERE key = ?", key):
            case None:
                return None
            case [bytes(entry)] if entry == _sealed(key, entry[_CHECKSUM:]):
                return entry[_CHECKSUM:].decode()
        raise ValueError("it fails its checksum")

    def put(self, key: str, text: str) -> None:
        self._run("REPLACE INTO entries (key, entry) VALUES (?, ?)", key, _sealed(key, text.encode()))
        self._run("DELETE FROM entries WHERE rowid <= (SELECT max(rowid) FROM entries) - ?", self._capacity)

    def close(self) -> None:
        with self._lock:
            database, self._database = self._database, None
            if database:
                database.close()

    def _open(self) -> None:
        try:
            if self._file:
                self._file.parent.mkdir(parents=True, exist_ok=True)
            self._database = connect(self._file, _PATIENCE)
            self._database.text_factory = bytes
            self._database.execute("PRAGMA synchronous = OFF")
            self._database.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, entry BLOB)")
        except FAILURES as error:
            self._abandon(error)

    def _run(self, statement: str, *values: object) -> tuple[object] | None:
        with self._lock:
            try:
                return self._database.execute(statement, values).fetchone() if self._database else None
            except FAILURES as error:
                self._abandon(error)
                return None

    def _abandon(self, error: Exception) -> None:
        self.close()
        file, self._file = self._file, None
        if file and _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            with suppress(OSError):
                file.unlink()  # The next run starts a new one.
        self._on_failure(diagnosis(error)[0])
        if file:
            self._open()
