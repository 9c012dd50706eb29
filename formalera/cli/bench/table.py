"""What `bench` measured, as text and as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

from rich.text import Text

from formalera.engine.ir.cost import Cost
from formalera.reports import terminal
from formalera.reports.results import SCHEMA, Report, Result, plain
from formalera.timing.device import DeviceLimits

TOLERANCE = 2e-2  # A few roundings of bfloat16.
_HEADINGS = ("kernel", "spec node", "sizes", "result", "time", "rate", "roofline", "vs eager", "vs compile", "error")
_COLOURS = {"PASSED": "bold green", "FAILED": "bold red", "UNKNOWN": "bold yellow"}


@dataclass(frozen=True, slots=True)
class BenchRow:
    result: Result
    sizes: Mapping[str, int]
    notes: tuple[str, ...] = ()
    seconds: float | None = None  # The rest is known only if it ran.
    cost: Cost | None = None
    roofline: float | None = None  # Seconds.
    compute_bound: bool = False
    below_floor: bool = False
    eager: float | None = None
    compiled: float | None = None
    error: float | None = None

    @property
    def inaccurate(self) -> bool:
        return self.error is not None and self.error > TOLERANCE

    @property
    def remarks(self) -> list[str]:
        flags = {
            "its time is below the spec's floor: it skips work, or the timing is wrong": self.below_floor,
            "its output on the device differs from the spec in float64": self.inaccurate,
            "its output was not compared with the spec": self.seconds is not None and self.error is None,
        }
        return [*self.notes, *(text for text, raised in flags.items() if raised)]

    @property
    def at(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.sizes.items())

    def cells(self) -> tuple[str, ...]:
        known = self.result.kernel, (self.result.spec or "").rpartition(":")[2], self.at, self.result.result
        if not (self.seconds and self.cost and self.roofline is not None):
            return (*known, *"-" * 6)
        moved, computed = self.cost.bytes / self.seconds, self.cost.operations / self.seconds
        return (
            *known,
            f"{self.seconds * 1e6:,.1f} us",
            f"{computed / 1e12:,.0f} TFLOP/s" if self.compute_bound else f"{moved / 1e9:,.0f} GB/s",
            f"{self.roofline / self.seconds:.0%}{' !' * self.below_floor}",
            *(f"{other / self.seconds:.2f}x" if other else "-" for other in (self.eager, self.compiled)),
            "-" if self.error is None else f"{self.error:.0e}{' !' * self.inaccurate}",
        )


@dataclass(frozen=True, slots=True)
class Table:
    limits: DeviceLimits
    report: Report
    rows: tuple[BenchRow, ...]

    @property
    def result(self) -> str:
        """A measurement is no witness, so at worst it leaves a proved kernel in doubt."""
        doubted = any(row.seconds is None or row.below_floor or row.inaccurate for row in self.rows)
        return "UNKNOWN" if doubted and self.report.result == "PASSED" else self.report.result

    def lines(self) -> Iterator[Text]:
        cells = [dict(zip(_HEADINGS, map(terminal.printable, row.cells()), strict=True)) for row in self.rows]
        yield from terminal.columns_of(_HEADINGS, cells, "bold", [{"result": _COLOURS[row["result"]]} for row in cells])
        yield Text()
        for result in (result for result in self.report.results if result.result != "PASSED"):
            yield from terminal.details_of(result)
        for row in self.rows:
            yield from (terminal.styled((row.result.kernel, "bold"), f" {row.at}: {text}") for text in row.remarks)
        yield from terminal.weaker_claims(self.report.results)
        peak = f", {self.limits.throughput / 1e12:,.0f} TFLOP/s" if self.limits.throughput else ""
        device = f"{self.limits.name}: {self.limits.bandwidth / 1e9:,.0f} GB/s{peak}"
        yield terminal.styled(f"{terminal.summary(self.report)}        {device}")

    def to_json(self) -> str:
        results = [
            {**plain(result), "timings": [_timing(row) for row in self.rows if row.result is result]}
            for result in self.report.results
        ]
        return json.dumps({"schema": SCHEMA, "device": asdict(self.limits), "results": results})


def _timing(row: BenchRow) -> dict[str, object]:
    return {
        "sizes": row.sizes,
        "seconds": row.seconds,
        "bytes": row.cost and row.cost.bytes,
        "operations": row.cost and row.cost.operations,
        "roofline_seconds": row.roofline,
        "below_floor": row.below_floor,
        "eager_seconds": row.eager,
        "compiled_seconds": row.compiled,
        "error": row.error if row.error is None or math.isfinite(row.error) else None,
        "inaccurate": row.inaccurate,
        "notes": row.remarks,
    }
