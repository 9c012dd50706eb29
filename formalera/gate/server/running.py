"""The server's life: its socket, its first worker, and its end."""

from __future__ import annotations

import os
import resource
import socket
import ssl
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import uvicorn

from formalera.gate.client.local import LocalScorer
from formalera.gate.client.tokens import VARIABLE, read_token
from formalera.gate.messages import GateUnavailable, RolloutTask
from formalera.gate.server.access import is_loopback
from formalera.gate.server.app import GateApp
from formalera.runtime.errors import UsageError

_QUEUE = 64  # For each worker, by default.
_GOODBYE = 5  # Seconds for the last answers to leave.
_MOST_FILES = 1 << 16
_TRIAL = RolloutTask(reference="def f(x): return x", args=("x=f32[1]",))


class Endpoint(NamedTuple):
    host: str
    port: int
    token_file: str | None = None
    certificate: Path | None = None
    key: Path | None = None


def _listening(endpoint: Endpoint, token: str | None) -> socket.socket:
    try:
        host = endpoint.host.strip("[]")
        family, _, _, _, address = socket.getaddrinfo(host, endpoint.port, type=socket.SOCK_STREAM)[0]
        if not is_loopback(str(address[0])):
            if token is None:
                raise UsageError(
                    f"to listen on {endpoint.host}, which is not loopback, the server needs a token: set {VARIABLE} "
                    "or pass --token-file. `openssl rand -hex 32` makes one"
                )
            if endpoint.certificate is None:
                message = "with no --certificate, whoever can read or change this network's traffic can use the token"
                warnings.warn(f"{message} and forge rewards", RuntimeWarning, stacklevel=1)
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot listen on port {endpoint.port} of {endpoint.host!r}: {cause}") from None


def _check_certificate(certificate: Path | None, key: Path | None) -> None:
    if key and not certificate:
        raise UsageError("--key needs --certificate")
    try:
        if certificate:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise UsageError(f"cannot load the certificate and its key, as unencrypted PEM: {error.strerror}") from None


def _try_out(scorer: LocalScorer) -> None:
    """So that a wrong device, or a host on which no worker starts, stops the server and not each request."""
    try:
        report = scorer.examine(_TRIAL)
    except GateUnavailable as error:
        raise UsageError(str(error)) from None
    if report.rewardable is False:
        raise UsageError(report.reason)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, end_work: Callable[[], None]) -> None:
        super().__init__(config)
        self._end_work = end_work

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Each request that is not yet answered gets a 503, and its client asks the next server."""
        self._end_work()
        await super().shutdown(sockets)


def serve(endpoint: Endpoint, queue: int | None, longest: int, options: Mapping[str, Any]) -> None:
    """Until SIGINT or SIGTERM. `longest` is in bytes, and `options` are the gate's."""
    token = read_token(file=endpoint.token_file)
    os.environ.pop(VARIABLE, None)  # Ray's processes and the timer would inherit it.
    _check_certificate(endpoint.certificate, endpoint.key)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each request that waits has a socket.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_FILES)), hard))
    with _listening(endpoint, token) as listener, closing(LocalScorer(**options)) as scorer:
        _try_out(scorer)
        config = uvicorn.Config(
            GateApp(scorer, token, _QUEUE * scorer.size if queue is None else queue, longest).asgi,
            ssl_certfile=endpoint.certificate,
            ssl_keyfile=endpoint.key,
            loop="asyncio",
            http="h11",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,  # A client might put its token in the path.
            proxy_headers=False,
            timeout_graceful_shutdown=_GOODBYE,
        )
        host, port = listener.getsockname()[:2]
        url = f"http{'s' * bool(endpoint.certificate)}://{f'[{host}]' if ':' in host else host}:{port}"
        print(f"serving on {url}", file=sys.stderr, flush=True)
        _Server(config, scorer.close).run([listener])
