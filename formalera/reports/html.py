"""A report as one page that runs no script and loads nothing. Text reaches it only through `_tag`, which escapes."""

from __future__ import annotations

import tokenize
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from formalera.engine.ir.verdict import FloatBound, Witness
from formalera.reports import bounds, drawing, growth, terminal
from formalera.reports.results import Access, Finding, Report, Result, sizes_text

_CONTEXT_LINES = 12  # Around each line that has a note.
_STYLE = """
:root { color-scheme: light dark; --dim: #7b8190; --rule: #8884; --good: #23914f; --bad: #e0353f; --open: #b98200 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: 0 } h2 { margin-top: 2em; border-top: 1px solid var(--rule); padding-top: 1em }
h2, h3, h4, dd, p { overflow-wrap: anywhere } h4 { margin-bottom: .4em } a { color: inherit }
.scroll { overflow-x: auto } table { border-collapse: collapse }
th, td { text-align: left; padding: .2em 1.4em .2em 0; vertical-align: top } th { border-bottom: 1px solid var(--rule) }
td, dd, svg text, .source { font: 13px/1.6 ui-monospace, monospace }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .15em 1.4em; align-items: baseline }
dd { margin: 0; white-space: pre-wrap } dt, .dim, figcaption, .number { color: var(--dim) }
.good { color: var(--good) } .bad { color: var(--bad) } .open { color: var(--open) }
.finding { border-left: 3px solid var(--bad); padding-left: 1em; margin: 1.5em 0 }
.source { border: 1px solid var(--rule); border-radius: 6px; padding: .5em 0; overflow-x: auto }
.source > div { white-space: pre; width: max-content; min-width: 100% }
.number { display: inline-block; width: 4em; margin-right: 1.2em; text-align: right; user-select: none }
.source .good { background: #23914f18 } .source .bad { background: #e0353f20 } .source .open { background: #b9820020 }
.source .code { color: inherit } .note { font-weight: 600 }
figure { margin: 1em 0 } svg { max-width: 100%; height: auto } svg text { fill: var(--dim) }
.tensor { fill: #8882 } .outline { fill: none; stroke: currentColor; stroke-width: 2 }
.cuts { stroke: #fff9; stroke-width: .7; fill: none; pointer-events: none }
.key { display: inline-block; width: .9em; height: .9em; margin: 0 .35em -.1em 1em }
.offending { fill: #e0353f; background: #e0353f } .active { fill: #3d8be8; background: #3d8be8 }
.masked { fill: #d9c58a80; background: #d9c58a80 }
.growth .code { fill: currentColor } .growth .step { fill: #3d8be8 } .growth .stop { fill: #e0353f }
.growth .tick { text-anchor: middle } .growth .grid { stroke: var(--rule); fill: none }
"""
_TONES = {"PASSED": "good", "safe": "good", "UNKNOWN": "open", "unknown": "open", "ACCEPTED": "open"}


class _Markup(str):
    """Already escaped."""


def _tag(name: str, *children: str, **attributes: str) -> _Markup:
    given = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, _Markup) else escape(terminal.printable(child)) for child in children)
    return _Markup(f"<{name}{given}>{inner}</{name}>")


def _tone(verdict: str) -> str:
    return _TONES.get(verdict, "bad")


def _toned(verdict: str, text: str | None = None) -> _Markup:
    return _tag("strong", text or verdict, class_=_tone(verdict))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> _Markup:
    body = [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows]
    return _tag("div", _tag("table", _tag("tr", *(_tag("th", text) for text in headings)), *body), class_="scroll")


def page(report: Report) -> str:
    rows = [
        (_tag("a", r.kernel, href=f"#result-{n}"), f"{r.configs.passed}/{r.configs.total}", _toned(r.result), r.domain)
        for n, r in enumerate(report.results)
    ]
    head = _Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>Formalera report</title><style>{_STYLE}</style>"
    )
    body = [
        _tag("h1", "Formalera report"),
        _tag("p", terminal.summary(report), class_="dim"),
        _table(("kernel", "configs", "result", "domain"), rows),
        *(_tag("section", *_result(result), id=f"result-{n}") for n, result in enumerate(report.results)),
    ]
    return f"<!DOCTYPE html>\n{_tag('html', _tag('head', head), _tag('body', *body), lang='en')}\n"


def _fields(fields: Iterable[tuple[str, Sequence[str]]]) -> _Markup:
    pairs = ((_tag("dt", label), _tag("dd", "\n".join(lines))) for label, lines in fields if any(lines))
    return _tag("dl", *(part for pair in pairs for part in pair))


def _result(result: Result) -> Iterator[_Markup]:
    yield _tag("h2", result.kernel, "  ", _toned(result.result, " ".join(filter(None, (result.result, result.level)))))
    facts = {"spec": result.spec, "domain": result.domain, "reason": result.reason}
    lists = {"assumptions": result.assumptions, "in floats": bounds.sentences(result._verdict, result._asked)}
    yield _fields([*((label, [text or ""]) for label, text in facts.items()), *lists.items()])
    explained = [finding._fault.bound for finding in result.findings]
    yield from (_plot(bound) for bound in bounds.reported(result._verdict) if bound.steps and bound not in explained)
    yield from (_fields([(note.domain, [terminal.note_text(note)])]) for note in result.notes if not note.file)
    if result.accesses:
        rows = (
            (*terminal.access_cells(access)[:-1], _toned(terminal.access_verdict(access))) for access in result.accesses
        )
        yield _table(terminal.ACCESS_HEADINGS, rows)
    for finding in result.findings:
        yield _tag("div", *_finding(result, finding), class_="finding")
    for file, notes in _notes(result).items():
        yield _tag("h4", file)
        yield _tag("div", *_source(file, notes), class_="source")


def _finding(result: Result, finding: Finding) -> Iterator[_Markup]:
    fault = finding._fault
    yield _tag(
        "h3", f"{finding.id or ''} ", _toned(finding.kind, terminal.title(fault)), " (accepted)" * finding.accepted
    )
    suspect = [str(fault.location), fault.location.text] if fault.location else []
    yield _fields([*terminal.facts(fault, result.configs.total), ("suspect", suspect)])
    yield from (_figure(witness) for witness in fault.witnesses if witness.picture)
    yield from [_plot(fault.bound)] if fault.bound and fault.bound.steps else ()


def _plot(bound: FloatBound) -> _Markup:
    caption = (
        f"How large the error of {bound.output} may be after each line, in roundings of float32 (of float64, in a "
        "float64 kernel). The scale is logarithmic. In brackets: the narrowest format that the line rounds to."
    )
    return _tag("figure", _Markup(growth.svg(bound)), _tag("figcaption", caption))


def _figure(witness: Witness) -> _Markup:
    picture = witness.picture
    assert picture is not None
    tile = f"The {' x '.join(map(str, picture.tile))} tile" if picture.tile else "The one lane"
    program = f" of program {witness.programs[0]}" if witness.programs else ""
    sizes = f" at {sizes_text(witness)}" if witness.sizes else ""
    caption = f"{tile}{program} over {picture.tensor}{list(picture.sizes)} (outlined){sizes}. Not to scale."
    counts = [(state, count) for state, count in picture.lanes.items() if count]
    keys = [part for state, count in counts for part in (_tag("span", class_=f"key {state}"), f"{count} {state}")]
    return _tag("figure", _Markup(drawing.svg(picture)), _tag("figcaption", caption, _tag("div", "Lanes:", *keys)))


_Notes = dict[int, list[tuple[str, str]]]  # By line: (tone, text).


def _access_note(access: Access) -> str:
    _, operation, tensor, indices, extent, verdict = terminal.access_cells(access)
    return f"{operation} {tensor}[{indices}] of [{extent}]: {verdict}"


def _notes(result: Result) -> dict[str, _Notes]:
    found = [(a.file, a.line, _tone(a.verdict), _access_note(a)) for a in result.accesses]
    for note in result.notes:
        if note.file and note.line:
            found.append((note.file, note.line, "dim", f"{note.domain}: {terminal.note_text(note, placed=False)}"))
    for finding in result.findings:
        if finding.file and finding.line:
            text = f"{finding.id or ''} {terminal.title(finding._fault)}: {finding.message}"
            found.append((finding.file, finding.line, "bad", text))
    if (location := result._verdict.location) and result.reason:
        found.append((location.file, location.line, "open", result.reason))
    files: dict[str, _Notes] = {}
    for file, line, tone, text in found:
        files.setdefault(file, {}).setdefault(line, []).append((tone, text))
    return files


def _read_lines(file: str) -> list[str]:
    try:
        with tokenize.open(file) as source:
            return [line.rstrip("\n").expandtabs(4) for line in source]
    except (OSError, SyntaxError, ValueError):  # Generated code has no file; its notes still show.
        return []


def _source(file: str, notes: _Notes) -> Iterator[_Markup]:
    lines = dict(enumerate(_read_lines(file), 1))
    near = {n for line in notes for n in range(line - _CONTEXT_LINES, line + _CONTEXT_LINES // 4 + 1) if n in lines}
    shown = sorted(near | notes.keys())
    for previous, number in zip([shown[0] - 1, *shown], shown, strict=False):
        if number != previous + 1:
            yield _tag("div", _tag("span", "⋮", class_="number"))
        text, here = lines.get(number, ""), notes.get(number, [])
        worst = next((tone for tone in ("bad", "open", "good") if any(tone == own for own, _ in here)), "")
        yield _tag("div", _tag("span", str(number), class_="number"), text, class_=f"code {worst}")
        indent = text[: len(text) - len(text.lstrip())]
        for tone, note in here:
            yield _tag("div", _tag("span", class_="number"), f"{indent}↳ {note}", class_=f"note {tone}")
