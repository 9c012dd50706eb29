"""A project's findings, in SQLite under `.formalera/`.

Each operation has its own connection and transaction, so none is open across a fork, and concurrent
runs take turns. A store that cannot be used is never repaired or replaced. The folder may have come with a
checkout, so nothing in it decides a verdict or leads a write elsewhere.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from formalera.engine.ir import serial
from formalera.engine.ir.verdict import Fault
from formalera.runtime.database import FAILURES, connect, diagnosis
from formalera.runtime.errors import UsageError
from formalera.runtime.identity import key_from_message, lasting, numbered

FORMAT = 2  # In 1, an identity held the kind and the message in place of the code and the subject.
_FOLDER = ".formalera"
_PATIENCE = 30.0  # Seconds to wait for another run's transaction.

_SCHEMA = """CREATE TABLE IF NOT EXISTS findings (
    number INTEGER PRIMARY KEY, identity TEXT NOT NULL UNIQUE,
    kernel TEXT NOT NULL, spec TEXT, domain TEXT NOT NULL, configs INTEGER NOT NULL, fault TEXT NOT NULL)"""


class StoreError(UsageError):
    pass


@dataclass(frozen=True, slots=True)
class Record:
    """All that `explain` shows."""

    kernel: str
    spec: str | None
    domain: str
    configs: int  # How many the target has.
    fault: Fault


def finding_id(number: int) -> str:
    return f"F-{number:04d}"


@dataclass(frozen=True, slots=True)
class Store:
    directory: Path  # The working directory of the run.

    @property
    def path(self) -> Path:
        return self.directory / _FOLDER / "store.sqlite"

    def keep(self, findings: Sequence[tuple[str, Record]]) -> list[str]:
        """The id of each (identity, record). An identity seen before keeps its id, and takes the new record."""
        if not findings:
            return []
        with self._writing() as database:
            numbers = [
                database.execute(
                    "REPLACE INTO findings VALUES ((SELECT number FROM findings WHERE identity = ?), ?, ?, ?, ?, ?, ?)",
                    (identity, identity, _text(r.kernel), r.spec, r.domain, r.configs, serial.dumps(r.fault)),
                ).lastrowid
                for identity, r in findings
            ]
        return [finding_id(number or 0) for number in numbers]

    def finding(self, number: int) -> Record:
        rows = self._read("SELECT kernel, spec, domain, configs, fault FROM findings WHERE number = ?", number)
        if not rows:
            last = self._read("SELECT number FROM findings ORDER BY number DESC LIMIT 1")
            known = f"the last is {finding_id(last[0][0])}" if last else "run analyze or verify in this directory first"
            raise UsageError(f"there is no finding {finding_id(number)} under {_FOLDER}/; {known}")
        kernel, spec, domain, configs, fault = rows[0]
        try:
            return Record(kernel, spec, domain, configs, serial.loads(fault, Fault))
        except serial.FormatError as error:
            raise StoreError(f"cannot read {finding_id(number)} ({error}); check {kernel} again to renew it") from None

    def _read(self, query: str, *values: object) -> list[Any]:
        with self._explaining():
            if not self.path.exists():
                return []
            with closing(connect(self.path, _PATIENCE)) as database:
                return database.execute(query, values).fetchall() if self._format(database) else []

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._explaining():
            ignore = self.path.with_name(".gitignore")
            for link in filter(Path.is_symlink, (self.path.parent, self.path, ignore)):
                raise self._error(f"{link.name} is a symbolic link", "put what it names in its place, or remove it")
            if not self.path.exists():
                self.path.parent.mkdir(exist_ok=True)
                ignore.write_text("*\n")
            with closing(connect(self.path, _PATIENCE)) as database:
                database.execute("BEGIN IMMEDIATE")
                if self._format(database) < FORMAT:
                    _upgrade(database)
                yield database
                database.execute("COMMIT")

    def _format(self, database: sqlite3.Connection) -> int:
        """0 for a new store."""
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise self._error(f"it has format {version}, from a newer release", "upgrade Formalera, or move it away")
        if database.execute("SELECT 1 FROM sqlite_master WHERE lower(type) IN ('trigger', 'view')").fetchone():
            raise self._error("it holds SQL that Formalera did not write", "move it away to start a new one")
        return int(version)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            raise self._error(*diagnosis(error, _FOLDER)) from None

    def _error(self, cause: str, remedy: str) -> StoreError:
        return StoreError(f"cannot use {self.path.relative_to(self.directory)}: {cause}; {remedy}")


def _upgrade(database: sqlite3.Connection) -> None:
    """From nothing, or from format 1. Each finding keeps its number and its record."""
    database.execute(_SCHEMA)
    keys = {}
    for number, identity in database.execute("SELECT number, identity FROM findings ORDER BY number").fetchall():
        with suppress(ValueError, TypeError, AttributeError, RecursionError):  # No run has a damaged identity.
            source, kernel, spec, kind, message, *suspect, _ = json.loads(identity)
            key = (source, kernel, spec, *lasting(*key_from_message(kind, message)), *suspect)
            keys[number] = tuple(part if part is None else str(part) for part in key)
    renamed = zip(numbered(keys.values()), keys, strict=True)
    database.executemany("UPDATE OR IGNORE findings SET identity = ? WHERE number = ?", renamed)
    database.execute(f"PRAGMA user_version = {FORMAT}")


def _text(name: str) -> str:
    """A name taken from a path may hold bytes that are not UTF-8, which SQLite refuses."""
    return name.encode(errors="backslashreplace").decode()
