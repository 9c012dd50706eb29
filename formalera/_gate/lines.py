"""`formalera gate`: JSON Lines in, JSON Lines out, in order."""

from __future__ import annotations

import codecs
import io
import json
import sys
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, BinaryIO, TextIO

from formalera._errors import UsageError
from formalera._gate.gate import Gate, stream
from formalera._gate.messages import TASK_KEYS, picked
from formalera._gate.outcome import as_json

LONGEST_LINE = 8_000_000  # Characters.
STATUS = {"PASSED": 0, "UNKNOWN": 3, "FAILED": 1, "ERROR": 2}  # The last that occurs is the exit status.
_KEYS = ("source", *TASK_KEYS)
_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def _decoded(data: BinaryIO) -> TextIO:
    """With any ending of lines. A byte that is not UTF-8 spoils only its own line."""
    buffered = data if isinstance(data, io.BufferedReader) else io.BufferedReader(data)  # type: ignore[type-var]
    encoding = _MARKS.get(buffered.peek(2)[:2], "utf-8")
    return io.TextIOWrapper(buffered, encoding, "surrogateescape" if encoding == "utf-8" else "replace")


def _texts(file: TextIO) -> Iterator[str | None]:
    """None for a line that is too long, which is never held whole."""
    while text := file.readline(LONGEST_LINE + 1):
        too_long = len(text) > LONGEST_LINE and not text.endswith("\n")
        while too_long and text and not text.endswith("\n"):
            text = file.readline(LONGEST_LINE)
        yield None if too_long else text.strip("\ufeff\x1a \t\n")


def _object(text: str | None) -> dict[str, Any]:
    if text is None:
        raise UsageError(f"it is longer than {LONGEST_LINE:,} characters")
    try:
        text.encode()
        found = json.loads(text, parse_constant=lambda name: None)  # pandas writes NaN for an empty cell.
    except UnicodeError:
        raise UsageError("it is not UTF-8") from None
    except json.JSONDecodeError as error:
        raise UsageError(f"it is not JSON ({error.msg}, column {error.colno}); write one object a line") from None
    except (RecursionError, ValueError):
        raise UsageError("it nests too deeply, or has too long a number") from None
    if not isinstance(found, dict):
        raise UsageError("it is not a JSON object; write one object a line")
    return found


def _rollout(line: dict[str, Any]) -> dict[str, Any]:
    rollout = picked(line, _KEYS)
    if "source" not in rollout:
        raise UsageError("it has no `source`")
    return rollout


def score(gate: Gate, data: BinaryIO, out: TextIO) -> Counter[str]:
    """Returns how many lines had each result."""
    ids, counts = deque[Any](), Counter[str]()

    def rollouts() -> Iterator[dict[str, Any] | UsageError]:
        for number, text in enumerate(_texts(_decoded(data)), 1):
            if text == "":
                continue
            ids.append(None)
            try:
                line = _object(text)
                ids[-1] = line.get("id")
                yield _rollout(line)
            except UsageError as error:
                yield UsageError(f"line {number}: {error}")

    for outcome in stream(gate, rollouts()):
        print(json.dumps({"id": ids.popleft(), **as_json(outcome)}), file=out, flush=True)
        counts[outcome.result] += 1
    return counts


def opened(file: str) -> BinaryIO:
    try:
        return sys.stdin.buffer if file == "-" else open(file, "rb")
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
