"""Who may use the server: whoever has its token or, if it has none, a program on this machine. Never a web page."""

from __future__ import annotations

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from formalera.gate.client.tokens import VARIABLE


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _names_loopback(header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{header}").hostname or "")
    except ValueError:
        return False


def refuse_pages(headers: Headers, token: str | None) -> None:
    """A page can send to loopback, and can read the answer if its own name is made to resolve there."""
    if "origin" in headers:
        raise HTTPException(403, "the gate takes no request from a web page")
    if token is None and not _names_loopback(headers.get("host", "")):
        raise HTTPException(403, "a server with no token answers only to localhost or a loopback address")


def require_token(headers: Headers, token: str | None) -> None:
    scheme, _, sent = headers.get("authorization", "").partition(" ")
    if token and not (scheme.lower() == "bearer" and hmac.compare_digest(sent.strip().encode(), token.encode())):
        problem = "the token is wrong" if scheme else "a token is needed"
        advice = f"set {VARIABLE} to the server's, or send it as `Authorization: Bearer`"
        raise HTTPException(401, f"{problem}: {advice}", {"WWW-Authenticate": "Bearer"})


def require_json(headers: Headers) -> None:
    """A browser sends this type to another site only with that site's leave, which is never given."""
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "send the header `Content-Type: application/json`")
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise HTTPException(415, "send the body without compression")
