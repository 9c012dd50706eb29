"""Reports and findings, laid out for a terminal. Nothing is wrapped, cut or read as markup."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from formalera._results import Report, Result
from formalera._store import Record
from formalera.domains.primitives import Location
from formalera.engine.verdict import Witness

_COLOURS = {"PASSED": "bold green", "FAILED": "bold red", "UNKNOWN": "bold yellow"}
_HEADINGS = ("kernel", "spec node", "configs", "result", "level / id", "time")
_RIGHT_ALIGNED = {"configs", "time"}
_LABEL_WIDTH = len("correct only when  ")


def printable(text: str) -> str:
    """The user's text, without the characters that would steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text.replace("\t", " "))


def _line(*parts: str | tuple[str, str]) -> Text:
    """Each part is text, or (text, style)."""
    return Text.assemble(*(printable(p) if isinstance(p, str) else (printable(p[0]), p[1]) for p in parts))


def report(outcome: Report) -> Iterator[Text]:
    yield from _table(outcome.results)
    yield Text()
    for result in outcome.results:
        yield from _details(result)
    counts = Counter[str](result.result for result in outcome.results)
    summary = " · ".join(f"{counts[name]} {name.lower()}" for name in _COLOURS)
    first = next((finding.id for finding in outcome.findings if finding.id), None)
    yield Text()
    yield _line(summary, f"        run `formalera explain {first}`" if first else "")


def _table(results: Sequence[Result]) -> Iterator[Text]:
    rows = [dict(zip(_HEADINGS, map(printable, _cells(result)), strict=True)) for result in results]
    columns = [heading for heading in _HEADINGS if heading != "spec node" or any(row[heading] for row in rows)]
    widths = {column: max(len(column), *(cell_len(row[column]) for row in rows)) for column in columns}

    def laid_out(row: dict[str, str], styles: dict[str, str]) -> Text:
        cells = []
        for column, width in widths.items():
            text, gap = (row[column], styles.get(column, "")), " " * (width - cell_len(row[column]))
            cells.append(_line(gap, text) if column in _RIGHT_ALIGNED else _line(text, gap))
        return Text(" ") + Text("   ").join(cells)

    heading = laid_out({column: column for column in columns}, dict.fromkeys(columns, "bold"))
    yield heading
    yield _line(" ", ("─" * (heading.cell_len - 1), "dim"))
    yield from (laid_out(row, {"result": _COLOURS[row["result"]]}) for row in rows)


def _cells(result: Result) -> tuple[str, ...]:
    ids = [finding.id for finding in result.findings if finding.id]
    listed = f"{ids[0]} +{len(ids) - 1}" if len(ids) > 1 else "".join(ids)
    configs = f"{result.configs.passed}/{result.configs.total}"
    node = (result.spec or "").partition(":")[2]
    return result.kernel, node, configs, result.result, result.level or listed, f"{result.seconds:.1f}s"


def _details(result: Result) -> Iterator[Text]:
    yield _line((result.kernel, "bold"), (f"  for {result.domain}" if result.domain else "", "dim"))
    for finding in result.findings:
        if finding.id is None:  # `explain` will not have it, so this is the one chance to show it.
            record = Record(result.kernel, result.spec, result.domain, result.configs.total, finding._fault)
            yield from (Text("  ") + line if line else line for line in explanation("(not stored)", record))
            continue
        place = f"{finding.file}:{finding.line}: " if finding.file else ""
        yield _line(f"  {finding.id}  ", (finding.kind, "red"), f"  {place}{finding.message}")
    if result.reason:
        yield _line("  ", result.reason.replace("\n", "\n  "))
        if (location := result._verdict.location) and location.text:
            yield _line("      ", (location.text, "cyan"))
    yield from (_line(("  assumption: ", "dim"), assumption) for assumption in result.assumptions)


def explanation(finding_id: str, record: Record) -> Iterator[Text]:
    fault = record.fault
    target = f"{record.kernel} -> {record.spec}" if record.spec else record.kernel
    yield _line((finding_id, "bold"), "  ", (fault.kind, "bold red"), f"  {target}")
    yield from _field("problem", fault.message)
    yield from _field("failing configs", f"{len(fault.configs)} of {record.configs}", *filter(None, fault.configs))
    width = max([7, *(len(_sizes(witness)) for witness in fault.witnesses)])
    for witness in fault.witnesses:
        inputs = [f"{'':{width}}  inputs: {witness.inputs}"] if witness.inputs else []
        yield from _field(f"witness ({witness.label})", f"{_sizes(witness):{width}}  {witness.shows}", *inputs)
    if fault.only_when:
        label = "safe only when" if fault.kind in ("UNSAFE", "RACE") else "correct only when"
        yield from _field(label, f"{fault.only_when} ({'proved' if fault.only_when_proved else 'tested'})")
    yield from _field("domain", *filter(None, [record.domain]))
    yield from _field("notes", *fault.notes)
    if fault.location:
        yield from _suspect(fault.location)


def _sizes(witness: Witness) -> str:
    return ", ".join(f"{name}={size}" for name, size in witness.sizes.items())


def _field(label: str, *lines: str) -> Iterator[Text]:
    for number, line in enumerate(part for text in lines for part in text.splitlines()):
        yield _line((f"{'' if number else label:{_LABEL_WIDTH}}", "dim"), line)


def _suspect(location: Location) -> Iterator[Text]:
    yield Text()
    yield _line(("  suspect  ", "dim"), str(location))
    if location.text:
        yield _line(" " * len("  suspect  "), (location.text, "cyan"))
