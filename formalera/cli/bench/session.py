"""One run of `bench`: find the GPU, verify, and then time each Plan in another process."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from formalera.cli.bench import chart
from formalera.cli.bench.table import BenchRow, Table
from formalera.domains.terms import TRUE, const, substitute
from formalera.engine.ir import serial
from formalera.engine.ir.cost import cost
from formalera.reports.results import Report, Result
from formalera.runtime import files
from formalera.runtime.errors import UsageError
from formalera.runtime.pool import Lost
from formalera.targets.sources import Module
from formalera.timing.timer import Timer

_NO_GPU = "bench needs a CUDA GPU, and torch finds none; `formalera verify` gives verdicts without"
_SIZE = re.compile(r" *([A-Za-z_][\w.]*) *= *([0-9]{1,15}) *")
_LONGEST = 3  # Times the timeout: the kernel and two baselines each compile and run.


def _point(text: str) -> dict[str, int]:
    pairs = [_SIZE.fullmatch(part) for part in text.split(",")]
    if not all(pairs):
        raise UsageError(f"cannot read --size {text!r}: expected NAME=NUMBER, as in T=16384 or M=64,N=4096")
    return {pair[1]: int(pair[2]) for pair in pairs if pair}


def _reference(result: Result) -> Mapping[str, Any] | None:
    options = result._options
    if not (options and options.reference):
        return None
    source = options.reference.source
    place = {"file": None, "module": source.name} if isinstance(source, Module) else {"file": str(source)}
    return {**place, "attribute": options.reference.attribute, "eval": options.eval}


def _rows(result: Result, points: Sequence[Mapping[str, int]], timer: Timer, seconds: float) -> Iterator[BenchRow]:
    if not result._judged:
        yield BenchRow(result, {}, ("it has no Plan to time",))
        return
    names = [size.data for size in result._judged[0][1].sizes]
    own = {tuple((name, point[name]) for name in names): None for point in points if set(names) <= set(point)}
    if not own:
        yield BenchRow(result, {}, (f"give its sizes to time it: --size {','.join(f'{name}=...' for name in names)}",))
    for sizes in own:
        yield _row(result, dict(sizes), timer, seconds)


def _row(result: Result, sizes: Mapping[str, int], timer: Timer, seconds: float) -> BenchRow:
    for trace, signature, spec in result._judged:
        point = {size: const(sizes[size.data]) for size in signature.sizes}
        plan = next((plan for plan in trace.plans if substitute(signature.domain & plan.region, point) is TRUE), None)
        if plan and spec:
            break
    else:
        return BenchRow(result, sizes, ("no Plan was verified at these sizes",))
    if plan.halt or plan.paths:
        return BenchRow(result, sizes, ("its host code has no single Plan at these sizes",))
    message = serial.dumps((plan, signature, spec, sizes, _reference(result)))
    found = timer.measure(message, seconds, compare=True, safe=result.result == "PASSED")
    if isinstance(found, Lost):
        late = f"timing it took more than {seconds:g} s; raise --timeout"
        return BenchRow(result, sizes, ("the process that ran it died" if found.death else late,))
    if isinstance(found, str):
        return BenchRow(result, sizes, (f"it did not run: {found}",))
    work, limits = cost(spec, {size: sizes[size.data] for size in signature.sizes}), timer.limits
    bits = min((t.dtype.bits for t in signature.tensors if t.dtype.is_float), default=8)
    roofline = limits.roofline(work, bits)
    compute_bound = limits.arithmetic_time(work, bits) >= roofline
    below_floor = found["seconds"] < limits.floor(work, bits)
    row = BenchRow(result, sizes, tuple(found.pop("notes")), **found)
    return replace(row, cost=work, roofline=roofline, compute_bound=compute_bound, below_floor=below_floor)


def run(
    check: Callable[[], tuple[Report, list[str]]], sizes: Sequence[str], timeout: float, plot: Path | None
) -> tuple[Table, list[str]]:
    points = [*map(_point, sizes)] or [{}]
    if plot:
        files.check_report(plot, "--plot")
    with Timer(_NO_GPU) as timer:
        timer.start()
        report, problems = check()
        rows = [row for result in report.results for row in _rows(result, points, timer, _LONGEST * timeout)]
    table = Table(timer.limits, report, tuple(rows))
    if plot:
        files.write_report(plot, "--plot", chart.svg(table))
    return table, problems
