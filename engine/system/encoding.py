"""Names a source file's encoding where that is why it did not run. Python's own errors for it name other things."""

from __future__ import annotations

import os
import traceback
from importlib.util import decode_source
from pathlib import Path

_REMEDY = "save the file as UTF-8"


def encoding_hint(error: BaseException, file: str | os.PathLike[str] | None = None) -> str:
    """`; ...`, or nothing. The error came from running `file`, or a file that it imports."""
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    for name in filter(None, (error.filename if isinstance(error, SyntaxError) else None, file, *frames)):
        if problem := _problem(Path(name)):
            return f"; {problem}; {_REMEDY}"
    if isinstance(error, SyntaxError | ValueError) and "source code string cannot contain null bytes" in str(error):
        return f"; an imported file is UTF-16, or not text; {_REMEDY}"  # Python does not say which.
    return ""


def _problem(file: Path) -> str | None:
    try:
        if b"\0" in (source := file.read_bytes()):
            return f"{file.name} is UTF-16, or not text"
        decode_source(source)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        return f"line {line} of {file.name} is not {error.encoding.upper()}"
    except (SyntaxError, LookupError):
        return f"{file.name} is not UTF-8, or its coding line is wrong"
    except (OSError, ValueError):  # Generated code has no file.
        pass
    return None
