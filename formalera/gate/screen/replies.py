"""What a model writes around its answer: reasoning, end tokens, and prose beside code that has no fence."""

from __future__ import annotations

import re
import textwrap
from contextlib import suppress

from formalera.gate.messages import Refused
from formalera.gate.screen.source import RolloutSource, parse

_THOUGHTS = "think|thinking|thought|reasoning|scratchpad"
_THINKING = re.compile(rf"<(?:{_THOUGHTS})>|\[THINK\]|<\|channel\|>analysis")
_THOUGHT = re.compile(rf"</(?:{_THOUGHTS})>|\[/THINK\]|<\|channel\|>final<\|message\|>")
_END_TOKEN = re.compile(r"(?:<[|\uff5c][^<>\n]++>|</s>|<(?:eos|pad|end_of_turn)>|\[(?:EOS|PAD)\])\Z")
_LONGEST_TOKEN = 48
_TAGGED = re.compile(r"<(answer|code|solution)>")
_IMPORT = re.compile(r"^(?:import [\w.]++(?: as \w++)?+(?:,.*+| *+#.*+)?+$|from [\w.]++ import )", re.MULTILINE)
_CODE = re.compile(r"^(?:def |class |@|[\w.\[\]]++ *+[-+*/]?=)", re.MULTILINE)


def final(text: str) -> str:
    """What follows the reasoning, without end tokens. Reasoning that is never closed is no part of it."""
    start = max((close.end() for close in _THOUGHT.finditer(text)), default=0)
    reply = text[start:]
    if opening := _THINKING.search(reply):
        before = reply[: opening.start()]
        if "def " not in before:
            raise Refused("the reasoning is never closed, so there is no answer")
        reply = reply if before.rpartition("\n")[2].strip() else before  # Within a line, code may only mention it.
    end = len(reply)
    while end and (reply[end - 1].isspace() or (token := _END_TOKEN.search(reply, max(end - _LONGEST_TOKEN, 0), end))):
        end = end - 1 if reply[end - 1].isspace() else token.start()  # type: ignore[union-attr]
    return reply[:end] + "\n"


def bare(reply: str) -> RolloutSource:
    """The code of a reply with no fence. Text before or after it is prose only if no line of it looks like code."""
    for tag in [*_TAGGED.finditer(reply)][-1:]:
        reply = reply[tag.end() :].partition(f"</{tag[1]}>")[0]
    text = textwrap.dedent(reply).lstrip("\n")
    with suppress(Refused):
        return RolloutSource(text, parse(text))
    first = _IMPORT.search(text)
    text = text[first.start() :] if first and not _CODE.search(text, 0, first.start()) else text
    try:
        return RolloutSource(text, parse(text))
    except Refused as refusal:
        place = refusal.verdict.faults[0].location
        if place is None or "not valid" not in str(refusal):
            raise
        if place.line == 1:
            raise Refused(f"{refusal}; put the code in a ```python block", place) from None
        lines = text.split("\n")
        code, rest = "\n".join(lines[: place.line - 1]) + "\n", "\n".join(lines[place.line - 1 :])
        if rest[:1].isspace() or _CODE.search(rest):
            raise
    return RolloutSource(code, parse(code))
