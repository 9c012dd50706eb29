"""Scores on a `formalera serve`. What the server does not answer is asked again, and never becomes an outcome."""

from __future__ import annotations

import json
import math
import random
import socket
import ssl
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, TypeVar

import urllib3

from formalera.gate.client.local import worker_count
from formalera.gate.client.outcome import Outcome, from_json, outcome_of
from formalera.gate.client.tasks import TaskReport
from formalera.gate.messages import GateUnavailable, RolloutTask, UnusableGate, too_long
from formalera.runtime.errors import UsageError

T = TypeVar("T")

_REQUESTS = 64  # At a time, by default.
_PAUSE = 1.0  # Seconds between tries, on average.
_JITTER = random.SystemRandom()  # A trainer's seeded generator is left alone.
_LULL = 10.0  # Seconds with no failed try, after which a failure starts a new outage.
_CONNECTING = 10.0  # Seconds.
_RETRIED = frozenset({408, 429, 502, 503, 504})  # The server's, and those of a proxy before it.
_BAD_TASK = frozenset({HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY})
# An answer may take minutes, so probes tell a machine that is gone from one that is at work.
_SOCKET_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *((socket.IPPROTO_TCP, option, 6) for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)),
]


def _parsed(url: object) -> urllib3.util.Url:
    """The message leaves the text out, since it may hold a secret."""
    with suppress(ValueError):
        parts = urllib3.util.parse_url(url.strip() if isinstance(url, str) else "")
        if parts.scheme in ("http", "https") and parts.host and not (parts.auth or parts.query or parts.fragment):
            return parts._replace(path=(parts.path or "").rstrip("/"))
    raise UsageError("`url` must be such as http://127.0.0.1:8642, with no user, password or query")


class RemoteScorer:
    """For any number of threads. It follows no redirect and uses no proxy, so the token goes to `url` alone."""

    def __init__(self, url: str, token: str | None, workers: int | None = None, patience: float = 600.0) -> None:
        if not (isinstance(patience, int | float) and patience > 0):
            raise UsageError(f"`patience` must be a positive number of seconds, not {patience!r}")
        self.size, self._url, self._patience = worker_count(workers, _REQUESTS), _parsed(url), patience
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        timeout = urllib3.Timeout(connect=min(_CONNECTING, patience), read=patience if patience < 1e9 else None)
        options = {"maxsize": self.size, "retries": False, "timeout": timeout, "socket_options": _SOCKET_OPTIONS}
        self._pool = urllib3.connection_from_url(self._url.url, **options)
        self._connections, kind = weakref.WeakSet[Any](), self._pool.ConnectionCls
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._silent_since, self._last_failure, self._has_warned = -math.inf, -math.inf, False

        def connection(**options: Any) -> Any:
            with self._lock:
                self._connections.add(made := kind(**options))
            return made

        self._pool.ConnectionCls = connection  # type: ignore[assignment]

    def outcome(self, source: str, task: RolloutTask) -> Outcome:
        """Raises UsageError for a bad task, and GateUnavailable when its patience is spent."""
        if refusal := too_long(source):  # The server would say the same, if it took so long a request.
            return outcome_of(refusal, task, False)
        return self._ask("/check", {"source": source, **task.given}, from_json)

    def examine(self, task: RolloutTask) -> TaskReport:
        return self._ask("/task", task.given, lambda r: TaskReport(r["rewardable"], r["reason"], tuple(r["warnings"])))

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for connection in self._connections:  # It wakes the threads that wait for an answer.
                with suppress(AttributeError, OSError):
                    connection.sock.shutdown(socket.SHUT_RDWR)
        self._pool.close()

    def _ask(self, route: str, question: dict[str, Any], read: Callable[[Any], T]) -> T:
        body, path = json.dumps(question).encode(), f"{self._url.path}{route}"
        while not self._closed.is_set():
            start = time.monotonic()
            try:
                response = self._pool.urlopen("POST", path, body, self._headers, redirect=False)
            except urllib3.exceptions.HTTPError as error:
                self._wait(start, self._cause(error), warn=True)
                continue
            if response.status not in _RETRIED:
                self._silent_since = time.monotonic()
                return self._answer(response, read)
            self._wait(start, _complaint(response))
        raise GateUnavailable("the gate was closed")

    def _cause(self, error: urllib3.exceptions.HTTPError) -> str:
        if isinstance(distrust := next(iter(error.args), None), ssl.SSLCertVerificationError):
            raise UnusableGate(f"the certificate of {self._url} is not trusted: {distrust.verify_message}") from None
        if isinstance(error, urllib3.exceptions.ReadTimeoutError):
            return "a request got no answer"
        return getattr(error.__cause__, "strerror", None) or "the connection failed"

    def _wait(self, start: float, cause: str, *, warn: bool = False) -> None:
        """The threads share one patience. Under overload none gives up while others get answers."""
        with self._lock:
            if start > self._last_failure + _LULL:
                self._silent_since, self._has_warned = max(self._silent_since, start), False
            self._last_failure = time.monotonic()
            left = self._silent_since + self._patience - self._last_failure
            is_news, self._has_warned = warn and not self._has_warned, warn or self._has_warned
        if left <= 0:
            raise GateUnavailable(f"{self._url} has scored nothing for {self._patience:g} s: {cause}") from None
        if is_news and not self._closed.is_set():
            message = f"formalera gate: {self._url} does not answer ({cause}); trying for up to {self._patience:g} s"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        self._closed.wait(min(left, _PAUSE * (0.5 + _JITTER.random())))

    def _answer(self, response: urllib3.BaseHTTPResponse, read: Callable[[Any], T]) -> T:
        if response.status in _BAD_TASK:
            raise UsageError(_complaint(response))
        if response.status != HTTPStatus.OK:
            kind = GateUnavailable if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR else UnusableGate
            raise kind(f"{self._url} refuses the request: {_complaint(response)}")
        try:
            return read(response.json())
        except (ValueError, TypeError, LookupError):
            raise UnusableGate(f"{self._url} does not answer as this release's `formalera serve` does") from None


def _complaint(response: urllib3.BaseHTTPResponse) -> str:
    """Never the whole body: a proxy's page may repeat the request's headers."""
    with suppress(ValueError, TypeError, LookupError):
        return str(response.json()["error"])
    return f"HTTP status {response.status}"
