"""`formalera gate`: JSON Lines in, JSON Lines out, in order."""

from __future__ import annotations

import io
import json
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from formalera.gate.client import rewards
from formalera.gate.client.gate import Gate, reports, stream
from formalera.gate.client.outcome import as_json
from formalera.gate.messages import TASK_KEYS, picked
from formalera.runtime.errors import UsageError

Take = Callable[[dict[str, Any]], dict[str, Any]]

LONGEST_LINE = 8_000_000  # Characters.
STATUS = {"PASSED": 0, "UNKNOWN": 3, "FAILED": 1, "ERROR": 2}  # The last that occurs is the exit status.
TASK_STATUS = {"rewardable": 0, "unknown": 3, "never rewarded": 1}
_KEYS = ("source", *TASK_KEYS)
_HAS_NUL = "it has NUL bytes, as UTF-16 and UTF-32 do; save the file as UTF-8"


def _texts(file: TextIO) -> Iterator[str | None]:
    """None for a line that is too long, which is never held whole."""
    while text := file.readline(LONGEST_LINE + 1):
        too_long = len(text) > LONGEST_LINE and not text.endswith("\n")
        while too_long and text and not text.endswith("\n"):
            text = file.readline(LONGEST_LINE)
        yield None if too_long else text.strip("\ufeff\x1a \t\n")  # `cat` leaves each file's BOM in place.


def object_of(text: str, advice: str = "") -> dict[str, Any]:
    """`text` has a surrogate for each byte that was not UTF-8."""
    if "\0" in text:
        raise UsageError(_HAS_NUL)
    try:
        text.encode()
        found = json.loads(text, parse_constant=lambda name: None)  # pandas writes NaN for an empty cell.
    except UnicodeError:
        raise UsageError("it is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise UsageError(f"it is not JSON ({error.msg}, column {error.colno}){advice}") from None
    except (RecursionError, ValueError):
        raise UsageError("it nests too deeply, or has too long a number") from None
    if not isinstance(found, dict):
        raise UsageError(f"it is not a JSON object{advice}")
    return found


def _object(text: str | None) -> dict[str, Any]:
    if text is None:
        raise UsageError(f"it is longer than {LONGEST_LINE:,} characters")
    return object_of(text, "; write one object a line")


def _rollout(line: dict[str, Any]) -> dict[str, Any]:
    rollout = picked(line, _KEYS)
    if "source" not in rollout:
        raise UsageError("it has no `source`")
    return rollout


def read(data: BinaryIO) -> Iterator[tuple[int, dict[str, Any] | UsageError]]:
    """Each line that is not blank: its number, and its object or what is wrong with it."""
    # Any ending of lines will do, and a byte that is not UTF-8 spoils only its own line.
    for number, text in enumerate(_texts(io.TextIOWrapper(data, "utf-8-sig", "surrogateescape")), 1):
        if number == 1 and text and "\0" in text[:4]:  # No line of such a file could be read.
            raise UsageError(f"line 1: {_HAS_NUL}")
        if text != "":
            try:
                yield number, _object(text)
            except UsageError as error:
                yield number, error


def _task(line: dict[str, Any]) -> dict[str, Any]:
    return rewards.task_of(rewards.row_of(line))


def _taken(data: BinaryIO, take: Take, places: deque[tuple[int, Any]]) -> Iterator[dict[str, Any] | UsageError]:
    """What `take` makes of each line, whose number and id go to `places`."""
    for number, line in read(data):
        places.append((number, None if isinstance(line, UsageError) else line.get("id")))
        try:
            if isinstance(line, UsageError):
                raise line
            yield take(line)
        except UsageError as error:
            yield UsageError(f"line {number}: {error}")


def score(gate: Gate, data: BinaryIO, out: TextIO) -> Counter[str]:
    """Returns how many lines had each result."""
    places, counts = deque[tuple[int, Any]](), Counter[str]()
    for outcome in stream(gate, _taken(data, _rollout, places)):
        print(json.dumps({"id": places.popleft()[1], **as_json(outcome)}), file=out, flush=True)
        counts[outcome.result] += 1
    return counts


def check_tasks(gate: Gate, data: BinaryIO, out: TextIO) -> Counter[str]:
    """Returns how many lines had each key of TASK_STATUS."""
    places, counts = deque[tuple[int, Any]](), Counter[str]()
    for report in reports(gate, _taken(data, _task, places)):
        number, name = places.popleft()
        print(json.dumps({"id": name, "line": number, **asdict(report)}), file=out, flush=True)
        counts[{True: "rewardable", None: "unknown", False: "never rewarded"}[report.rewardable]] += 1
    return counts


def opened(file: str) -> BinaryIO:
    """Unbuffered: a buffer has a lock, so it could not be closed while another thread waits for a line."""
    if file == "-" and sys.stdin is None:
        raise UsageError("standard input is closed")
    try:
        return getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if file == "-" else open(file, "rb", buffering=0)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None


def prompted_tasks(file: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each line's `prompt` and task. A bad line stops the reading, since a trainer would never miss it."""
    with opened(str(file.absolute())) as data:
        try:
            for number, line in read(data):
                if isinstance(line, UsageError) or line.get("prompt") is None:
                    raise UsageError(f"line {number}: {'it has no `prompt`' if isinstance(line, dict) else line}")
                yield line["prompt"], rewards.row_of(line)
        except UsageError as error:
            raise UsageError(f"{file}: {error}") from None
