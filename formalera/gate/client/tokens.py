"""The secret that a server and its clients share. No message shows it, nor a path, which may be it by mistake."""

from __future__ import annotations

import os
import re

from formalera.runtime.errors import UsageError

VARIABLE = "FORMALERA_TOKEN"
_SHORTEST, _LONGEST = 16, 4096
_FORM = re.compile(rf"[!-~]{{{_SHORTEST},{_LONGEST}}}")


def read_token(token: str | None = None, file: str | os.PathLike[str] | None = None) -> str | None:
    """The one given, or the file's, or else the environment's. A blank variable counts as absent."""
    if not (isinstance(token, str | None) and isinstance(file, str | os.PathLike | None)):
        raise UsageError("a token must be a string, and its file a path")
    if token is not None and file is not None:
        raise UsageError("give a token or its file, not both")
    if file is not None:
        try:
            with open(os.path.expanduser(file), encoding="utf-8-sig", errors="replace") as opened:
                token = opened.read(2 * _LONGEST)
        except OSError as error:
            raise UsageError(f"cannot read the token's file: {error.strerror}") from None
    if token is None and not (token := os.environ.get(VARIABLE, "").strip()):
        return None
    if not _FORM.fullmatch(token := token.strip()):
        raise UsageError(
            f"a token must be {_SHORTEST} to {_LONGEST} printable ASCII characters with no space, and its file UTF-8; "
            "`openssl rand -hex 32` makes one"
        )
    return token
