"""`formalera conformance`: which nodes of a model have a kernel, what is proved of each, and of their chains."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rich.text import Text

from formalera.api import functions
from formalera.domains.polyhedra import Facts, project
from formalera.domains.terms import FALSE, TRUE, any_of
from formalera.domains.terms.printing import show
from formalera.reports import terminal
from formalera.reports.results import SCHEMA, Result, plain
from formalera.runtime.errors import UsageError
from formalera.runtime.pool import Progress
from formalera.specs import UnknownSpec
from formalera.specs.catalogue import graph, library, running
from formalera.specs.notation.model import Model, Node, Step
from formalera.targets.folders import chaining_files, marking_files
from formalera.targets.options import Options

if TYPE_CHECKING:
    from formalera.api.chains import ChainRow

NodeStatus = Literal["PASSED", "FAILED", "UNKNOWN", "UNCOVERED"]
_COLOURS = {"PASSED": "bold green", "FAILED": "bold red", "UNKNOWN": "bold yellow", "UNCOVERED": "bold yellow"}
_HEADINGS = ("node", "kernel", "result", "level / id")
_CHAIN_HEADINGS = ("chain", "covers", "result", "level / id")
_CHAINS_CLAIM = "a chain equals the model over the reals, and passes values between its kernels bit for bit"


@dataclass(frozen=True, slots=True)
class NodeRow:
    node: str
    results: tuple[Result, ...]  # Of each kernel that claims it, alone or fused.
    missing: tuple[int | None, ...]  # The layers in which none does. A fused kernel may leave out the first or last.
    sizes_left: str | None = None  # The sizes at which no kernel is proved, though one claims the node.

    @property
    def status(self) -> NodeStatus:
        seen = {result.result for result in self.results}
        if seen & {"FAILED", "UNKNOWN"}:
            return "FAILED" if "FAILED" in seen else "UNKNOWN"
        return "UNCOVERED" if self.missing or self.sizes_left else "PASSED"

    @property
    def level(self) -> str | None:
        levels = {result.level for result in self.results}
        return None if self.status != "PASSED" else "PROVED" if levels == {"PROVED"} else "BOUNDED"


@dataclass(frozen=True, slots=True)
class Continuation:
    """That a prefill, and then any number of decoding steps, equal the longer prefill."""

    prefill: ChainRow
    decode: ChainRow

    @property
    def reason(self) -> str | None:
        """Each is proved from the state that it is loaded in, so neither may change that."""
        for row in self.prefill, self.decode:
            if row.result.result != "PASSED":
                return f"{row.result.kernel} is not proved"
            if row.keeps_state:
                return f"{row.result.kernel} changes Python state outside its cache, which the other may read"
        return None

    @property
    def status(self) -> NodeStatus:
        return "UNKNOWN" if self.reason else "PASSED"

    @property
    def name(self) -> str:
        return f"{self.prefill.result.kernel}, then {self.decode.result.kernel}"


@dataclass(frozen=True, slots=True)
class Conformance:
    model: str
    rows: tuple[NodeRow, ...]
    results: tuple[Result, ...]  # With one for each file that could not be read: its kernels are unknown.
    chains: tuple[ChainRow, ...] = ()

    @property
    def continuations(self) -> list[Continuation]:
        return [Continuation(first, row) for first in self.chains for row in self.chains if row.continues(first)]

    @property
    def result(self) -> str:
        seen = {*(row.status for row in self.rows), *(result.result for result in self.results)}
        seen |= {*(row.result.result for row in self.chains), *(pair.status for pair in self.continuations)}
        return "FAILED" if "FAILED" in seen else "PASSED" if seen == {"PASSED"} else "UNKNOWN"

    def to_json(self) -> str:
        nodes = [
            {
                "node": row.node,
                "result": row.status,
                "level": row.level,
                "kernels": [number for number, r in enumerate(self.results) if any(r is own for own in row.results)],
                "uncovered_layers": [layer for layer in row.missing if layer is not None],
                "uncovered_sizes": row.sizes_left,
                "splits": all(said)
                if (said := [c.splits[row.node] for c in self.chains if row.node in c.splits])
                else None,
            }
            for row in self.rows
        ]
        report = {"model": self.model, "result": self.result, "nodes": nodes, "results": plain(self.results)}
        places = {id(row): number for number, row in enumerate(self.chains)}
        continuations = [
            {"prefill": places[id(p.prefill)], "decode": places[id(p.decode)], "result": p.status, "reason": p.reason}
            for p in self.continuations
        ]
        chains = plain(tuple(row.result for row in self.chains))
        return json.dumps({"schema": SCHEMA, **report, "chains": chains, "continuations": continuations})

    def lines(self) -> Iterator[Text]:
        yield from _table(_HEADINGS, [line for row in self.rows for line in _cells(row)])
        chains, of_chains = [row.result for row in self.chains], [*self._chain_cells()]
        yield from _table(_CHAIN_HEADINGS, of_chains) if chains else ()
        for result in (result for result in (*self.results, *chains) if result.level != "PROVED"):
            yield from (*terminal.details_of(result), Text())
        for pair in (p for p in self.continuations if p.reason and p.prefill.result and p.decode.result):
            yield from (terminal.styled((pair.name, "bold")), terminal.styled(f"  {pair.reason}"), Text())
        passed = [result for result in self.results if result.level == "PROVED"]
        for assumption in dict.fromkeys(text for result in passed for text in result.assumptions):
            kernels = dict.fromkeys(result.kernel for result in passed if assumption in result.assumptions)
            yield terminal.styled(("assumption: ", "dim"), assumption, (f" ({', '.join(kernels)})", "dim"))
        for result in (result for result in passed if _extras(result)):
            yield terminal.styled(("assumption: ", "dim"), f"{result.kernel} is also given {_extras(result)}")
        stated = {text for result in passed for text in result.assumptions}
        for assumption in dict.fromkeys(text for result in chains for text in result.assumptions if text not in stated):
            yield terminal.styled(("assumption: ", "dim"), assumption, (" (chains)", "dim"))
        yield from terminal.weaker_claims(passed)
        yield from [terminal.styled(("claim: ", "dim"), _CHAINS_CLAIM)] if any(chains) else ()
        counts = (f"{sum(row.status == name for row in self.rows)} {name.lower()}" for name in _COLOURS)
        yield terminal.styled(f"{self.model}: {len(self.rows)} nodes · {' · '.join(counts)}")
        counts = (f"{sum(line[2] == name for line in of_chains)} {name.lower()}" for name in [*_COLOURS][:3])
        yield from [terminal.styled(f"{self.model}: {len(of_chains)} chains · {' · '.join(counts)}")] if chains else ()

    def _chain_cells(self) -> Iterator[tuple[str, str, str, str]]:
        for row in self.chains:
            yield row.result.kernel, row.mark.covers if row.mark else "", row.result.result, _standing(row.result)
        for pair in self.continuations:
            covers = f"{pair.prefill.mark and pair.prefill.mark.covers}, as the longer prefill"
            yield pair.name, covers, pair.status, "" if pair.reason else "PROVED"


def _table(headings: Sequence[str], lines: Sequence[Sequence[str]]) -> Iterator[Text]:
    cells = [dict(zip(headings, map(terminal.printable, line), strict=True)) for line in lines]
    yield from terminal.columns_of(headings, cells, "bold", [{"result": _COLOURS[row["result"]]} for row in cells])
    yield Text()


def _standing(result: Result) -> str:
    return result.level or " ".join(filter(None, (finding.id for finding in result.findings)))


def _cells(row: NodeRow) -> Iterator[tuple[str, str, str, str]]:
    for result in row.results:
        kernel = f"{result.kernel} (fused)" if "+" in str(result.spec).rpartition(":")[2] else result.kernel
        yield row.node, kernel, result.result, _standing(result)
    if row.missing:
        layers = ", ".join(map(str, row.missing))
        yield row.node, f"none in layer {layers}" if row.results else "none", "UNCOVERED", ""
    elif row.sizes_left and row.status == "UNCOVERED":
        yield row.node, f"none for {row.sizes_left}", "UNCOVERED", ""


def _extras(result: Result) -> str:
    return ", ".join(result._options.args if result._options else ())


def check(
    name: str, paths: Sequence[str], options: Options, progress: Progress | None
) -> tuple[Conformance, list[str]]:
    """Functions that are marked for another model are left alone."""
    try:
        with running.limited(options.timeout):
            model = library.model_named(name)
    except UnknownSpec as error:
        raise UsageError(str(error)) from None

    def claims(spec: str | None) -> bool:
        return spec is not None and library.find(spec)[0] is model

    places = {path: Path(os.path.expanduser(path)).absolute() for path in paths}
    chaining = {path: chaining_files(place) for path, place in places.items() if os.path.exists(place)}
    marking = [path for path in paths if not chaining.get(path) or marking_files(places[path])]
    if not marking:
        raise UsageError("a chain is proved from its kernels: name their files or their folder too")
    report, problems = functions.check(marking, options, progress, claims, keep=True)
    claimed = [(result, _runs(model, result)) for result in report.results if claims(result.spec)]
    usable = graph.chainable(model, (run for _, runs in claimed for run in runs))
    rows = []
    for node in model.nodes:
        own = [result for result, runs in claimed if any(step.node is node for run in runs for step in run)]
        covering = {
            step: [result for result, runs in claimed if any(step in run for run in usable.intersection(runs))]
            for step in _steps(node)
        }
        missing = (step.layer for step, results in covering.items() if not results)
        groups = {tuple(map(id, results)): results for results in covering.values() if results}
        rows.append(
            NodeRow(node.path, tuple(own), tuple(missing), next(filter(None, map(_left, groups.values())), None))
        )
    chains: Sequence[ChainRow] = ()
    if files := [*dict.fromkeys(file for found in chaining.values() for file in found)]:
        from formalera.api.chains import check_chains  # Imports torch, as checking the kernels has.

        chains, more = check_chains(name, files, [result for result, _ in claimed], options, progress)
        problems = [*dict.fromkeys(problems + more)]
    return Conformance(name, tuple(rows), report.results, tuple(chains)), problems


def _steps(node: Node) -> list[Step]:
    return [Step(node, layer) for layer in node.layers] or [Step(node, None)]


def _runs(model: Model, result: Result) -> list[tuple[Step, ...]]:
    nodes = library.find(str(result.spec))[1]
    return [(step,) for step in _steps(nodes[0])] if len(nodes) == 1 else graph.runs(model, nodes)[1]


def _left(results: Sequence[Result]) -> str | None:
    """The spec's sizes that lie outside the domain of every kernel, which a `where` or a BOUNDED proof narrows."""
    if any(result.result != "PASSED" for result in results):
        return None
    wanted, proved = library.load(str(results[0].spec)).signature, []
    for trace, signature, _ in (judged for result in results for judged in result._judged):
        whole = signature.domain & ~trace.uncovered
        sizes = whole if whole.free <= set(wanted.sizes) else project(whole, wanted.sizes)
        proved.append(FALSE if sizes is None else sizes)
    facts = Facts.of(wanted.domain)
    left = facts.simplify(~any_of(proved))
    return None if facts.proves(~left) else "any size" if left is TRUE else show(left)
