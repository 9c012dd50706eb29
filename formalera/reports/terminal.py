"""Reports and findings, laid out for a terminal. Nothing is wrapped, cut or read as markup."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from rich.cells import cell_len
from rich.text import Text

from formalera.domains.core.primitives import Location
from formalera.engine.ir.verdict import Fault, FloatBound, Inference, Reading
from formalera.reports import bounds
from formalera.reports.findings import record_of
from formalera.reports.help import HELP
from formalera.reports.results import Access, DomainNote, Report, Result, sizes_text
from formalera.runtime.identity import key_of
from formalera.runtime.store import Record

_COLOURS = {"PASSED": "bold green", "FAILED": "bold red", "UNKNOWN": "bold yellow", "ACCEPTED": "bold magenta"}
_ACCESS_COLOURS = {"safe": "green", "failed": "red", "unknown": "yellow"}
ACCESS_HEADINGS = ("line", "access", "tensor", "indices", "extent", "verdict")
_HEADINGS = ("kernel", "spec node", "configs", "result", "level / id", "time")
_GROWTH_HEADINGS = ("line", "roundings", "format", "source")
_RIGHT_ALIGNED = {"configs", "time", "roundings"}
_METHODS = {"rule": "rule", "isl": "isl", "z3": "Z3"}
_STEPS_SHOWN = 3  # Of each rule. The solvers get four times as many.
_BOUNDS_SHOWN = 3
_LABEL_WIDTH = len("correct only when  ")


def printable(text: str) -> str:
    """The user's text, without the characters that would steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text.replace("\t", " "))


def styled(*parts: str | tuple[str, str]) -> Text:
    """Each part is text, or (text, style)."""
    return Text.assemble(*(printable(p) if isinstance(p, str) else (printable(p[0]), p[1]) for p in parts))


def title(fault: Fault) -> str:
    return f"{fault.kind} [{key_of(fault)[0]}]"


def report(outcome: Report) -> Iterator[Text]:
    yield from _table(outcome.results)
    yield Text()
    for result in outcome.results:
        yield from details_of(result)
    first = next((finding.id for finding in outcome.findings if finding.id and not finding.accepted), None)
    yield Text()
    yield styled(summary(outcome), f"        run `formalera explain {first}`" if first else "")


def summary(outcome: Report) -> str:
    counts = Counter[str](result.result for result in outcome.results)
    return " · ".join(f"{counts[name]} {name.lower()}" for name in _COLOURS if counts[name] or name != "ACCEPTED")


def _table(results: Sequence[Result]) -> Iterator[Text]:
    rows = [dict(zip(_HEADINGS, map(printable, _cells(result)), strict=True)) for result in results]
    columns = [heading for heading in _HEADINGS if heading != "spec node" or any(row[heading] for row in rows)]
    heading, *lines = columns_of(columns, rows, "bold", [{"result": _COLOURS[row["result"]]} for row in rows])
    yield from (Text(" ") + line for line in (heading, styled(("─" * heading.cell_len, "dim")), *lines))


def columns_of(
    columns: Sequence[str], rows: Sequence[Mapping[str, str]], heading: str, styles: Sequence[Mapping[str, str]]
) -> Iterator[Text]:
    """The headings, in the style `heading`, and then each row in its own styles."""
    widths = {column: max(len(column), *(cell_len(row[column]) for row in rows)) for column in columns}
    first = {column: column for column in columns}, dict.fromkeys(columns, heading)
    for row, style in (first, *zip(rows, styles, strict=True)):
        cells = []
        for column, width in widths.items():
            text, gap = (row[column], style.get(column, "")), " " * (width - cell_len(row[column]))
            cells.append(styled(gap, text) if column in _RIGHT_ALIGNED else styled(text, gap))
        line = Text("   ").join(cells)
        line.rstrip()
        yield line


def access_verdict(access: Access) -> str:
    return " ".join(access.findings) or access.verdict


def access_cells(access: Access) -> tuple[str, ...]:
    place, indices = f"{os.path.basename(access.file)}:{access.line}", ", ".join(access.indices)
    return place, access.operation, access.tensor, indices, ", ".join(access.extent), access_verdict(access)


def _accesses(accesses: Sequence[Access]) -> Iterator[Text]:
    rows = [dict(zip(ACCESS_HEADINGS, map(printable, access_cells(access)), strict=True)) for access in accesses]
    styles = [{"verdict": _ACCESS_COLOURS[access.verdict]} for access in accesses]
    yield from (Text("  ") + line for line in (columns_of(ACCESS_HEADINGS, rows, "dim", styles) if rows else ()))


def _cells(result: Result) -> tuple[str, ...]:
    ids = [finding.id for finding in result.findings if finding.id]
    listed = f"{ids[0]} +{len(ids) - 1}" if len(ids) > 1 else "".join(ids)
    configs = f"{result.configs.passed}/{result.configs.total}"
    node = (result.spec or "").rpartition(":")[2]
    return result.kernel, node, configs, result.result, result.level or listed, f"{result.seconds:.1f}s"


def details_of(result: Result) -> Iterator[Text]:
    scope = result.domain if result.domain in ("", bounds.REALS_ONLY) else f"for {result.domain}"
    yield styled((result.kernel, "bold"), (scope and f"  {scope}", "dim"))
    yield from _accesses(result.accesses)
    for finding in result.findings:
        accepted = " (accepted)" * finding.accepted
        if finding.id is None:  # `explain` will not have it, so this is the one chance to show it.
            record = record_of(result, finding._fault)
            yield from (Text("  ") + line if line else line for line in explanation(f"(not stored){accepted}", record))
            continue
        place = f"{finding.file}:{finding.line}: " if finding.file else ""
        text = f"{finding.message} ({finding.circumstances})" if finding.circumstances else finding.message
        yield styled(f"  {finding.id}  ", (title(finding._fault), "red"), f"{accepted}  {place}{text}")
    if result.reason:
        yield styled("  ", result.reason.replace("\n", "\n  "))
        if (location := result._verdict.location) and location.text:
            yield styled("      ", (location.text, "cyan"))
        yield from (styled(f"  {line}") for line in result._verdict.formulas)
    yield from (styled((f"  {note.domain}: ", "dim"), note_text(note)) for note in result.notes)
    yield from (styled(("  assumption: ", "dim"), assumption) for assumption in result.assumptions)
    yield from (styled(f"  {text}") for text in bounds.sentences(result._verdict, result._asked, _BOUNDS_SHOWN))
    if result.domains:
        yield styled(("  domains: ", "dim"), ", ".join(result.domains))
    yield from _dump(result._verdict.readings)
    yield from _proof(result.proof)
    for bound in bounds.reported(result._verdict) if result.proof else ():
        yield from _growth(bound)


def weaker_claims(results: Sequence[Result]) -> Iterator[Text]:
    """For a table that gives no details of a pass: which ones claim less than a plain `verify` does."""
    passed, kernels = [result for result in results if result.claim], dict[str, list[str]]()
    for result in passed:
        texts = [bounds.within(bound.tolerance) for bound in result.bounds[:1] if bound.tolerance]
        texts += [bounds.TF32_ALLOWED] if result._asked and result._asked.allow_tf32 else []
        for text in [bounds.REALS_ONLY] if result.claim == "reals" else texts:
            kernels.setdefault(text, []).append(result.kernel)
    for text, names in kernels.items():
        some = f" ({', '.join(dict.fromkeys(names))})" if len(names) < len(passed) else ""
        yield styled(("claim: ", "dim"), text, (some, "dim"))


def _growth(bound: FloatBound) -> Iterator[Text]:
    if not bound.steps:
        return
    cells = [
        (f"{os.path.basename(s.location.file)}:{s.location.line}", bounds.error_text(s), s.format, s.location.text)
        for s in bound.steps
    ]
    rows = [dict(zip(_GROWTH_HEADINGS, map(printable, row), strict=True)) for row in cells]
    styles = [{"source": "cyan", "roundings": "red" if step.note else ""} for step in bound.steps]
    heading, *lines = columns_of(_GROWTH_HEADINGS, rows, "dim", styles)
    yield from (Text(), styled("  ", (f"how the error of {bound.output} grows", "bold")), Text("  ") + heading)
    for step, line in zip(bound.steps, lines, strict=True):
        yield Text("  ") + line
        yield from [styled(" " * (2 + heading.plain.index("source")), (f"^ {step.note}", "red"))] if step.note else ()


def _proof(steps: Sequence[Inference]) -> Iterator[Text]:
    groups: dict[tuple[str, str, str], list[Inference]] = {}
    for step in sorted(steps, key=lambda step: (step.goal != "safety", [*_METHODS].index(step.method))):
        groups.setdefault((step.goal, step.method, step.rule), []).append(step)
    for (goal, method, rule), group in groups.items():
        shown = group[: _STEPS_SHOWN * (1 if rule else 4)]
        count = (
            f"{len(shown)} of {len(group)} steps; --json has all" if len(shown) < len(group) else f"{len(group)} in all"
        )
        yield from (
            Text(),
            styled("  ", (f"{goal}, by {_METHODS[method]} {rule}".rstrip(), "bold"), (f"  ({count})", "dim")),
        )
        for step in shown:
            yield from (styled(f"    {step.claim}"), styled((f"      given {step.given}", "dim")))


def _dump(readings: Sequence[Reading]) -> Iterator[Text]:
    for case, in_case in groupby(readings, lambda reading: reading.case):
        yield from (Text(), styled("  ", (case, "bold")))
        for location, at_line in groupby(in_case, lambda reading: reading.location):
            yield styled((f"  {os.path.basename(location.file)}:{location.line}  ", "dim"), (location.text, "cyan"))
            for reading in at_line:
                yield styled(f"      {reading.name}: {reading.type}")
                yield from (styled((f"        {domain:11} ", "dim"), text) for domain, text in reading.values.items())


def note_text(note: DomainNote, *, placed: bool = True) -> str:
    place = f"{note.file}:{note.line}: " if note.file and placed else ""
    return place + note.message + (f" ({note.only})" if note.only else "")


def explanation(finding_id: str, record: Record) -> Iterator[Text]:
    fault = record.fault
    target = f"{record.kernel} -> {record.spec}" if record.spec else record.kernel
    yield styled((finding_id, "bold"), "  ", (title(fault), "bold red"), f"  {target}")
    for label, lines in facts(fault, record.configs, record.domain):
        yield from _field(label, *lines)
    if fault.location:
        yield from _suspect(fault.location)
    if fault.bound:
        yield from _growth(fault.bound)


def facts(fault: Fault, configs: int, domain: str = "") -> Iterator[tuple[str, Sequence[str]]]:
    """What there is to say of a fault, as labels and their lines."""
    yield "problem", [fault.message]
    yield "failing configs", [f"{len(fault.configs)} of {configs}", *filter(None, fault.configs)]
    width = max([7, *(len(sizes_text(witness)) for witness in fault.witnesses)])
    for witness in fault.witnesses:
        rarity = "extreme" if witness.extreme else "ordinary"
        inputs = [f"{'':{width}}  inputs: {witness.inputs} ({rarity})"] if witness.inputs else []
        inputs += [f"{'':{width}}  {witness.circumstances}"] if str(witness.circumstances) else []
        yield f"witness ({witness.label})", [f"{sizes_text(witness):{width}}  {witness.shows}", *inputs]
    if fault.only_when:
        label = "safe only when" if fault.kind in ("UNSAFE", "RACE") else "correct only when"
        yield label, [f"{fault.only_when} ({'proved' if fault.only_when_proved else 'tested'})"]
    yield "formulas", fault.formulas
    yield "domain", [domain]
    yield "notes", fault.notes
    yield "help", [HELP.get(key_of(fault)[0], "")]


def _field(label: str, *lines: str) -> Iterator[Text]:
    for number, line in enumerate(part for text in lines for part in text.splitlines()):
        yield styled((f"{'' if number else label:{_LABEL_WIDTH}}", "dim"), line)


def _suspect(location: Location) -> Iterator[Text]:
    yield Text()
    yield styled(("  suspect  ", "dim"), str(location))
    if location.text:
        yield styled(" " * len("  suspect  "), (location.text, "cyan"))
