"""From a model's whole answer to its code."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

from formalera.gate.messages import Refused
from formalera.gate.screen.entries import WantedEntry, entry_of, uses_of
from formalera.gate.screen.source import DEFINITIONS, LONGEST_SOURCE, RolloutSource, binds, bound, named, parse

_MOST_BLOCKS = 64
# None of these backtracks. A fence may open after prose, and close after code.
_OPENING = re.compile(r"[ \t]*+(`{3,}+|~{3,}+)[ \t]*+([\w+-]*+)[^`]*+|[^`]*+(`{3,}+)(\w++)[ \t]*+")
_CLOSING = re.compile(r"[ \t]*+(`{3,}+|~{3,}+)(?![ \t]*+[\w+-])[^`]*+|([^`#]++)(`{3,}+)[ \t]*+")
_TAGGED = re.compile(r"<(answer|code|solution)>")
_PROGRAM = re.compile(r"^(import|from) (torch|triton)\b", re.MULTILINE)
_LANGUAGES = ("", "python", "python3", "py", "triton")


def _fenced(answer: str) -> Iterator[str]:
    """The blocks that may be Python. The last need not be closed."""
    rest = iter(answer.split("\n"))
    for opening in filter(None, map(_OPENING.fullmatch, rest)):
        fence, language = opening[1] or opening[3], opening[2] or opening[4] or ""
        is_python, lines, quotes = language.lower() in _LANGUAGES, list[str](), 0
        for line in rest:
            closing = None if quotes % 2 else _CLOSING.fullmatch(line)  # A docstring may have fences of its own.
            if closing and (closing[1] or closing[3]).startswith(fence):
                lines += filter(None, [closing[2]])
                break
            lines.append(line)
            quotes += is_python and line.count('"""')
        if is_python:
            yield textwrap.dedent("\n".join(lines)) + "\n"


def _last(blocks: list[str]) -> list[str]:
    """As many as the limits allow, and at least one."""
    lengths = accumulate(map(len, blocks[: -_MOST_BLOCKS - 1 : -1]))
    return blocks[-(sum(length <= LONGEST_SOURCE for length in lengths) or 1) :]


def _unfenced(reply: str) -> str:
    for tag in [*_TAGGED.finditer(reply)][-1:]:
        reply = reply[tag.end() :].partition(f"</{tag[1]}>")[0]
    return textwrap.dedent(reply).lstrip("\n")


def _is_excerpt(tree: ast.Module) -> bool:
    values = (node.value for node in ast.walk(tree) if isinstance(node, ast.Expr))
    return any(isinstance(value, ast.Constant) and value.value is ... for value in values)


def _parts(blocks: Sequence[str]) -> list[RolloutSource]:
    """Without excerpts and sketches. A program that does not parse spoils the drafts before it."""
    parts: list[RolloutSource] = []
    failure = None
    for block in blocks:
        try:
            part = RolloutSource(block, parse(block))
        except Refused as refusal:
            if _PROGRAM.search(block) and "def " in block:
                parts, failure = [], refusal
            elif not parts:
                failure = failure or refusal
        else:
            parts += [part] if _PROGRAM.search(block) or not _is_excerpt(part.tree) else []
    if failure and not any("jit" in part.text for part in parts):
        raise failure
    return parts


def _assembled(parts: Sequence[RolloutSource], wanted: WantedEntry) -> str:
    """The last block that defines the entry, those that it needs, and later ones that define the same anew."""
    body = [statement for part in parts for statement in part.tree.body]
    entry = entry_of(body, uses_of(body), wanted).partition(".")[0]
    binding = [{name for statement in part.tree.body for name in bound(statement)} for part in parts]
    defining = [{s.name for s in part.tree.body if isinstance(s, DEFINITIONS)} for part in parts]
    chosen: set[int] = set()
    pending = [max(number for number, names in enumerate(binding) if entry in names)]
    while pending:
        if (number := pending.pop()) in chosen:
            continue
        chosen.add(number)
        tree = parts[number].tree
        for name in named(tree).difference(map(binds, ast.walk(tree))):
            homes = [other for other, names in enumerate(binding) if name in names]
            pending += [other for other in homes if other < number][-1:] or homes[-1:]
        pending += [later for later in range(number + 1, len(parts)) if defining[later] & defining[number]]
    return "".join(parts[number].text for number in sorted(chosen))


def read(answer: str, wanted: WantedEntry) -> RolloutSource:
    """The answer itself if it is Python. Otherwise the code in what follows its reasoning."""
    text = answer.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    with suppress(Refused):
        return RolloutSource(text, parse(text))
    reply = text.rpartition("</think>")[2]
    if blocks := _last([*_fenced(reply)]):
        text = blocks[0] if len(blocks) == 1 else _assembled(_parts(blocks), wanted)
        return RolloutSource(text, parse(text))
    try:
        return RolloutSource(text := _unfenced(reply), parse(text))
    except Refused as refusal:
        place = refusal.verdict.faults[0].location
        if place and place.line == 1 and "not valid" in str(refusal):
            raise Refused(f"{refusal}; put the code in a ```python block", place) from None
        raise
