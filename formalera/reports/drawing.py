"""A witness's tile over its tensor, as SVG."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from html import escape
from itertools import accumulate, pairwise

from formalera.engine.ir.verdict import Picture

_WIDTH, _HEIGHT, _LEFT, _TOP = 760, 260, 96, 28
_LARGEST_CELL = 26.0
_TO_SCALE = 16  # Longer stretches are drawn shorter, so that one lane shows beside a billion.


class _Axis:
    def __init__(self, edges: Iterable[int], room: float) -> None:
        self.edges = sorted(set(edges))
        lengths = [b - a for a, b in pairwise(self.edges)]
        weights = [n if n <= _TO_SCALE else _TO_SCALE * (1 + math.log2(n / _TO_SCALE) / 3) for n in lengths]
        if max(lengths, default=0) > _TO_SCALE**2:
            weights = [max(weight, _TO_SCALE / 2) for weight in weights]
        unit = min(room / (sum(weights) or 1), _LARGEST_CELL)
        self.at = dict(zip(self.edges, accumulate((weight * unit for weight in weights), initial=0.0), strict=True))
        self.length = self.at[self.edges[-1]]

    def cuts(self) -> Iterator[float]:
        """Between lanes, where there is room to tell them apart."""
        for a, b in pairwise(self.edges):
            if (step := (self.at[b] - self.at[a]) / (b - a)) >= 4:
                yield from (self.at[a] + step * n for n in range(b - a))

    def ticks(self, wanted: Iterable[int], gap: float) -> list[int]:
        """The first come first, and the rest as far as they fit."""
        chosen: list[int] = []
        for edge in wanted:
            if all(abs(self.at[edge] - self.at[other]) >= gap for other in chosen):
                chosen.append(edge)
        return chosen


def svg(picture: Picture) -> str:
    (rows, columns), patches = picture.area, picture.patches
    across = [0, columns, *(edge for p in patches for edge in (p.column, p.column + p.width))]
    down = [0, rows, *(edge for p in patches for edge in (p.row, p.row + p.height))]
    x, y = _Axis(across, _WIDTH), _Axis(down, _HEIGHT)

    def rectangle(kind: str, row: int, column: int, height: int, width: int, title: str) -> str:
        left, top = x.at[column], y.at[row]
        size = f'width="{max(x.at[column + width] - left, 1):.1f}" height="{max(y.at[row + height] - top, 1):.1f}"'
        where = f"rows {row}..{row + height - 1}, columns {column}..{column + width - 1}"
        return (
            f'<rect class="{kind}" x="{left:.1f}" y="{top:.1f}" {size}><title>{escape(title)}: {where}</title></rect>'
        )

    lines = [f"M{at:.1f} 0V{y.length:.1f}" for at in x.cuts()] + [f"M0 {at:.1f}H{x.length:.1f}" for at in y.cuts()]
    digits = max(len(str(edge)) for edge in across)
    parts = [
        rectangle("tensor", 0, 0, rows, columns, picture.tensor),
        *(rectangle(p.state, p.row, p.column, p.height, p.width, f"{p.state} lanes") for p in reversed(patches)),
        f'<path class="cuts" d="{"".join(lines)}"/>',
        rectangle("outline", 0, 0, rows, columns, picture.tensor),
        *(f'<text x="{x.at[e]:.1f}" y="-8" text-anchor="middle">{e}</text>' for e in x.ticks(across, 8 * digits + 8)),
        *(f'<text x="-8" y="{y.at[e] + 4:.1f}" text-anchor="end">{e}</text>' for e in y.ticks(down, 14)),
    ]
    width, height = _LEFT + x.length + 56, _TOP + y.length + 12
    label = escape(f"A tile over {picture.tensor}, with {picture.lanes['offending']} offending lanes")
    frame = f'viewBox="{-_LEFT} {-_TOP} {width:.0f} {height:.0f}" width="{width:.0f}"'
    return f'<svg role="img" aria-label="{label}" {frame}>{"".join(parts)}</svg>'
