"""How a rounding error grows, as SVG: a bar for each line of the kernel, on a logarithmic scale."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from html import escape

from formalera.engine.ir.verdict import ErrorStep, FloatBound
from formalera.reports.bounds import at_most, error_text
from formalera.reports.terminal import printable

_LETTER = 7.9  # The width of one, in the page's 13px monospace.
_WIDEST_SOURCE, _WIDEST_NOTE = 68, 124  # Letters. A tooltip has the whole text.
_BARS, _LABELS, _ROW, _TOP = 330, 150, 22, 26
_ORIGIN = -0.5  # The axis starts at this power of ten, so that one rounding has a bar.
_MOST_TICKS = 4


def _text(x: float, y: float, text: str, kind: str, widest: int = _WIDEST_NOTE) -> str:
    whole = printable(" ".join(text.split()))
    cut = f"{escape(whole[: widest - 1])}…<title>{escape(whole)}</title>" if len(whole) > widest else escape(whole)
    return f'<text class="{kind}" x="{x:.1f}" y="{y}">{cut}</text>'


def _places(steps: tuple[ErrorStep, ...]) -> list[str]:
    """A line's number, with its file if there are several."""
    several = len({step.location.file for step in steps}) > 1
    return [f"{os.path.basename(step.location.file)}:" * several + str(step.location.line) for step in steps]


def svg(bound: FloatBound) -> str:
    steps, places = bound.steps, _places(bound.steps)
    source = (max(map(len, places)) + 2) * _LETTER
    left = source + (min(max(len(step.location.text) for step in steps), _WIDEST_SOURCE) + 2) * _LETTER
    largest = max((step.roundings for step in steps if math.isfinite(step.roundings)), default=1)
    decades = min(math.ceil(math.log10(max(largest, 100))), 308)
    # A line with no bound runs off the end of the scale.
    scale = _BARS * (1 if all(math.isfinite(step.roundings) for step in steps) else 0.85)

    def length(roundings: float) -> float:
        if not math.isfinite(roundings):
            return _BARS
        return max(scale * (math.log10(roundings) - _ORIGIN) / (decades - _ORIGIN), 2) if roundings > 0 else 0

    def row(step: ErrorStep, place: str, y: int) -> Iterator[str]:
        bar, kind = length(step.roundings), "stop" if step.note else "step"
        yield _text(0, y, place, "place") + _text(source, y, step.location.text, "code", _WIDEST_SOURCE)
        yield f'<rect class="{kind}" x="{left:.1f}" y="{y - 12}" width="{bar:.1f}" height="15"/>'
        yield _text(left + bar + 6, y, f"{error_text(step)} ({step.format})", "code")
        yield _text(source, y + _ROW, f"↳ {step.note}", "stop") if step.note else ""

    rows, y = list[str](), _TOP
    for step, place in zip(steps, places, strict=True):
        rows += row(step, place, y + _ROW - 6)
        y += _ROW * (2 if step.note else 1)
    stride = math.ceil(decades / _MOST_TICKS)
    ticks = {at_most(10.0**power): left + length(10.0**power) for power in range(0, decades + 1, stride)}
    lines = "".join(f"M{x:.1f} {_TOP - 6}V{y}" for x in ticks.values())
    axis = [f'<path class="grid" d="{lines}"/>', *(_text(x, _TOP - 12, text, "tick") for text, x in ticks.items())]
    axis.append(_text(left + _BARS + 40, _TOP - 12, "roundings", "place"))
    note = min(max(len(step.note) for step in steps) + 2, _WIDEST_NOTE)
    width = max(left + _BARS + _LABELS, source + note * _LETTER)
    label = escape(printable(f"The rounding error of {bound.output}, line by line"))
    frame = f'viewBox="0 0 {width:.0f} {y + 4}" width="{width:.0f}"'
    return f'<svg class="growth" role="img" aria-label="{label}" {frame}>{"".join(axis + rows)}</svg>'
