"""Reads the accesses to global memory, with their layouts, from the text of Triton's GPU dialect."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from formalera.engine.ir.compiler import Instruction

_ALIAS = re.compile(r"^(#\w+) = (.*)$", re.MULTILINE)
_OPERATION = re.compile(r'(?:%[^=]*= )?"?(\w+\.\w+)')
_PLACE = re.compile(r'"([^"]*)":(\d+):\d+')
_TENSOR = re.compile(r"tensor<((?:\d+x)+)(?:!tt\.ptr<[^>]*>|\w+), (#\w+)>")
_BLOCKED = re.compile(
    r"#ttg\.blocked<\{sizePerThread = \[(.*?)\], threadsPerWarp = \[(.*?)\], warpsPerCTA = \[(.*?)\], "
    r"order = \[([^\]]*)\]\}>"  # One that is spread over several blocks says more, and does not match.
)
_KINDS: Mapping[str, Any] = {
    "tt.load": "load",
    "ttg.async_copy_global_to_local": "prefetch",
    "tt.store": "store",
    **dict.fromkeys(("tt.atomic_rmw", "tt.atomic_cas"), "atomic"),
    **dict.fromkeys(("tt.reduce", "tt.scan", "tt.dot", "tt.gather", "tt.histogram", "tt.call"), "exchange"),
    **dict.fromkeys(("ttg.convert_layout", "ttg.local_load", "ttg.local_alloc", "ttg.async_wait"), "exchange"),
}


def instructions(text: str, lines: Mapping[tuple[str, int], tuple[str, int]]) -> Iterator[Instruction]:
    """In the order of the text. `lines` gives the user's line for each one that was compiled."""
    aliases, rows = dict(_ALIAS.findall(text)), text.splitlines()
    around: list[tuple[int, int]] = []  # The indentation and the row of each region that is open.
    for number, row in enumerate(rows):
        code = row.lstrip()
        depth = len(row) - len(code)
        # An early return leaves basic blocks, and a path may pass any of them by. So each counts as a region.
        around = [region for region in around if region[0] < depth] + [(depth, number)] * code.startswith("^")
        name = found[1] if (found := _OPERATION.match(code)) else ""
        if name in _KINDS:
            regions = tuple(start for _, start in around)
            # An operation with a body has its type and place after that.
            last = next(r for r in rows[number:] if r.startswith(f"{row[:depth]}}}")) if code.endswith("{") else row
            file, line = lines.get(_place(last.rpartition(" loc(")[2], aliases), ("", 0))
            shape, layout = _tile(last, aliases)
            spans_warps = name == "tt.reduce" and _spans_warps(row, shape, layout)
            yield Instruction("sync" if spans_warps else _KINDS[name], file, line, regions, shape, layout)
        if code.endswith("{"):
            around.append((depth, number))


def _place(text: str, aliases: Mapping[str, str]) -> tuple[str, int]:
    """The first that it names, which for a call is the one in the callee."""
    while not (place := _PLACE.search(text)) and (alias := re.search(r"#loc\d*", text)):
        text = aliases.get(alias[0], "")
    return (place[1], int(place[2])) if place else ("", 0)


def _tile(row: str, aliases: Mapping[str, str]) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
    """The shape and the layout of the first operand."""
    types = row.rpartition(" : ")[2]
    if not (tensor := _TENSOR.match(types.lstrip("("))):
        return (), ()
    blocked = _BLOCKED.fullmatch(aliases.get(tensor[2], ""))
    layout = tuple(tuple(map(int, part.split(","))) for part in blocked.groups()) if blocked else ()
    return tuple(map(int, tensor[1].split("x")[:-1])), layout


def _spans_warps(row: str, shape: tuple[int, ...], layout: tuple[tuple[int, ...], ...]) -> bool:
    """Such a reduction goes through shared memory, behind a barrier."""
    if not (layout and (found := re.search(r"axis = (\d+)", row))):
        return False
    elements, threads, warps, _ = (part[int(found[1])] for part in layout)
    return warps > 1 and shape[int(found[1])] > elements * threads
