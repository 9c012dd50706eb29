"""A bar chart, in SVG, of each kernel's share of the roofline beside torch's."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape

from formalera.cli.bench.table import BenchRow, Table
from formalera.reports.terminal import printable

_SERIES = (("kernel", "#1b6ca8"), ("torch.compile", "#8c8c8c"), ("torch eager", "#c8c8c8"))
_NOT_PASSED = "#c0392b"
_FULL, _BAR, _ROW, _TOP, _LETTER = 400, 11, 44, 56, 7.3  # Pixels: the roofline's width, and so on.


def _label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(printable(text))}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{_BAR - 1}" fill="{colour}"/>'


def _names(row: BenchRow) -> tuple[str, str]:
    kernel, node, sizes, result = row.cells()[:4]
    return f"{kernel} {sizes} {result}", node


def _bars(row: BenchRow, left: float, top: float) -> Iterator[str]:
    yield from (_label(left - 10, top + 14 + 14 * line, name, "end") for line, name in enumerate(_names(row)))
    for number, (seconds, (_, colour)) in enumerate(zip((row.seconds, row.compiled, row.eager), _SERIES, strict=True)):
        if seconds and row.roofline:
            share, y = row.roofline / seconds, top + number * _BAR
            width = _FULL * min(share, 1.1)
            yield _bar(left, y, width, colour if number or row.result.result == "PASSED" else _NOT_PASSED)
            yield _label(left + width + 4, y + _BAR - 2, f"{share:.0%}")


def svg(table: Table) -> str:
    left = 20 + _LETTER * max(len(name) for row in table.rows for name in _names(row))
    width, height = left + _FULL + 100, _TOP + _ROW * len(table.rows)
    parts = [
        f'<rect width="{width:.0f}" height="{height}" fill="white"/>',
        _label(left, 18, f"Share of the roofline, {table.limits.name}"),
        f'<path d="M{left + _FULL:.0f} {_TOP - 6}V{height - 6}" stroke="black" stroke-dasharray="3 3"/>',
    ]
    for number, (name, colour) in enumerate(_SERIES):
        parts += [_bar(left + 130 * number, 30, 10, colour), _label(left + 130 * number + 14, 39, name)]
    parts += [part for number, row in enumerate(table.rows) for part in _bars(row, left, _TOP + _ROW * number)]
    size = f'width="{width:.0f}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 12px monospace">'
    return "\n".join([opening, *parts, "</svg>\n"])
