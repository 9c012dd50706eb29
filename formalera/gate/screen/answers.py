"""From a model's whole answer to its code."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

from formalera.gate.messages import Refused
from formalera.gate.screen import allowed, replies
from formalera.gate.screen.entries import WantedEntry, entry_of, uses_of
from formalera.gate.screen.source import DEFINITIONS, IMPORTS, LONGEST_SOURCE, RolloutSource, binds, bound, named, parse

_MOST_BLOCKS = 64
# None of these backtracks. A fence may open after prose, and close after code.
_OPENING = re.compile(r"[ \t]*+(`{3,}+|~{3,}+)[ \t]*+([\w+-]*+)[^`]*+|[^`]*+(`{3,}+)(\w++)[ \t]*+")
_CLOSING = re.compile(r"[ \t]*+(`{3,}+|~{3,}+)(?![ \t]*+[\w+-])[^`]*+|([^`#]++)(`{3,}+)[ \t]*+")
_PROGRAM = re.compile(r"^(import|from) (torch|triton)\b", re.MULTILINE)
_DEFINITION = re.compile(r"^(def \w++\(|class \w++(\(.*\))?+:)", re.MULTILINE)
_LANGUAGES = ("", "python", "python3", "py", "triton")


def _block(rest: Iterator[str], fence: str, is_python: bool) -> tuple[str, bool]:
    """The text up to the closing fence, and whether there is one."""
    lines, quotes = list[str](), 0
    for line in rest:
        closing = None if quotes % 2 else _CLOSING.fullmatch(line)  # A docstring may have fences of its own.
        if closing and (closing[1] or closing[3]).startswith(fence):
            return textwrap.dedent("\n".join([*lines, *filter(None, [closing[2]])])) + "\n", True
        lines.append(line)
        is_python = is_python or bool(_PROGRAM.match(line))
        quotes += is_python and line.count('"""')
    return textwrap.dedent("\n".join(lines)) + "\n", False


def _fenced(reply: str) -> Iterator[str]:
    """The blocks that may be Python, whatever their label. The first need not be opened, nor the last closed."""
    lines = reply.split("\n")
    first, is_closed = _block(rest := iter(lines), "```", is_python=False)
    if is_closed and _PROGRAM.search(first) and not any(map(_OPENING.fullmatch, first.split("\n"))):
        with suppress(Refused):
            first = replies.bare(first).text
        yield first
    else:
        rest = iter(lines)
    for opening in filter(None, map(_OPENING.fullmatch, rest)):
        is_python = (opening[2] or opening[4] or "").lower() in _LANGUAGES
        block, _ = _block(rest, opening[1] or opening[3], is_python)
        if is_python or _PROGRAM.search(block) or _DEFINITION.search(block):
            yield block


def _last(blocks: list[str]) -> list[str]:
    """As many as the limits allow, and at least one."""
    lengths = accumulate(map(len, blocks[: -_MOST_BLOCKS - 1 : -1]))
    return blocks[-(sum(length <= LONGEST_SOURCE for length in lengths) or 1) :]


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


def _is_sibling(statement: ast.stmt, defined: set[str]) -> bool:
    """Whether it imports what another block defines, as if that block were a file."""
    if not isinstance(statement, ast.ImportFrom):
        return False
    is_library = not statement.level and str(statement.module).partition(".")[0] in allowed.MODULES
    return not is_library and all(alias.name in defined and not alias.asname for alias in statement.names)


def _without_siblings(part: RolloutSource, defined: set[str]) -> RolloutSource:
    lines = part.text.split("\n")
    for statement in (statement for statement in part.tree.body if _is_sibling(statement, defined)):
        start, end = statement.lineno - 1, statement.end_lineno or statement.lineno
        if ";" not in "".join(lines[start:end]):
            lines[start:end] = [""] * (end - start)
    text = "\n".join(lines)
    return part if text == part.text else RolloutSource(text, parse(text))


def _assembled(parts: Sequence[RolloutSource], wanted: WantedEntry) -> str:
    """The last block that defines the entry, those that it needs, and later ones that define the same anew."""
    defined = {name for part in parts for s in part.tree.body if not isinstance(s, IMPORTS) for name in bound(s)}
    parts = [_without_siblings(part, defined) for part in parts]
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
    reply = replies.final(text)
    if blocks := _last([*_fenced(reply)]):
        text = blocks[0] if len(blocks) == 1 else _assembled(_parts(blocks), wanted)
        return RolloutSource(text, parse(text))
    return replies.bare(reply)
