"""The gate's replies, under a digest of all that they depend on. Each is written as it comes, so a run can resume."""

from __future__ import annotations

import os
import platform
import sys
import warnings
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path

from formalera.engine.ir import serial
from formalera.gate.messages import GateReply, GateRequest
from formalera.runtime.cache import digest, user_folder, verifier_digest
from formalera.runtime.database import Cache

_CAPACITY = 1 << 20  # An interrupted run resumes only if its verdicts are all still there.
_UNUSABLE = "cannot be used ({}), so rollouts are scored without it"


def _installation() -> str:
    """A reference may import any installed package. The name of a package's record has its release."""
    records = set[str]()
    for entry in sys.path:
        with suppress(OSError, TypeError):
            records.update(name for name in os.listdir(entry) if name.endswith((".dist-info", ".egg-info")))
    return digest(repr((sys.version, platform.machine(), sorted(records))))


def default_folder() -> Path | None:
    """Never the project's, where a checkout could bring forged verdicts."""
    try:
        return user_folder()
    except OSError as error:
        warnings.warn(f"formalera gate: the cache {_UNUSABLE.format(error)}", RuntimeWarning, stacklevel=1)
        return None


class ReplyCache:
    """A failure of the cache gives one warning, and scoring goes on without it."""

    def __init__(self, folder: Path | None) -> None:
        file, self._installation = folder and folder / "gate.sqlite", _installation()
        self._unwarned = [file or "in a temporary file"]  # Only one thread can pop it.
        self._cache = Cache(file, _CAPACITY, lambda cause: self._warn(_UNUSABLE.format(cause)))
        self.close = self._cache.close

    def get(self, request: GateRequest) -> GateReply | None:
        try:
            text = self._cache.get(self._key(request))
        except ValueError:
            self._warn("has damaged verdicts, which are worked out again")
            return None
        return GateReply(*serial.loads(text, tuple)) if text else None

    def put(self, request: GateRequest, reply: GateReply) -> None:
        if reply.cacheable:
            self._cache.put(self._key(request), serial.dumps(tuple(getattr(reply, f.name) for f in fields(reply))))

    def _key(self, request: GateRequest) -> str:
        settings = {**asdict(request.settings), "timeout": None}  # What ran out of time is not kept.
        parts = verifier_digest(), self._installation, request.answer, asdict(request.task), settings
        return digest(ascii(parts))  # JSON would write a character and its two surrogates alike.

    def _warn(self, problem: str) -> None:
        with suppress(IndexError):
            warnings.warn(f"formalera gate: the cache {self._unwarned.pop()} {problem}", RuntimeWarning, stacklevel=1)
