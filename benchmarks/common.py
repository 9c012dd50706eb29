"""What the scripts share: their options, their Markdown tables and their targets."""

import argparse
import functools
import gc
from collections.abc import Iterable, Sequence
from typing import NamedTuple

RESULTS = ("PROVED", "BOUNDED", "FAILED", "UNKNOWN")
MISSED = "**missed**"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def new_parser(description: str | None, *, targets: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if targets:
        parser.add_argument("--allow-misses", action="store_true", help="exit 0 even if a target is missed")
    return parser


def table(heading: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Starts with a blank line, which keeps it apart from whatever was printed before."""

    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(" ".join(str(cell).split()).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join(["", line(heading), "|---" * len(heading) + "|", *map(line, rows)])


class Figure(NamedTuple):
    """A measured value, and the most that it should be."""

    measure: str
    value: float
    limit: float
    unit: str = ""
    working: str = ""  # What the value is the ratio of.

    @property
    def is_met(self) -> bool:
        return self.value <= self.limit

    @property
    def row(self) -> tuple[str, str, str]:
        result = f"{self.value:.{2 if self.value < 2 else 1}f} {self.unit}"
        target = f"At most {self.limit:.2g} {self.unit}".strip() + ("" if self.is_met else f": {MISSED}")
        return self.measure, f"{self.working} = {result}" if self.working else result, target


def print_figures(figures: Sequence[Figure], *first_rows: Sequence[str]) -> bool:
    """Returns whether every target is met."""
    print(table(("Measure", "Result", "Target"), [*first_rows, *(figure.row for figure in figures)]))
    return all(figure.is_met for figure in figures)


def clear_caches() -> None:
    """Finds them on the heap, so that those of methods and closures are cleared too. The process stays warm."""
    from formalera.api.tasks import warm_up  # Imports torch.

    cache_type = type(functools.cache(len))
    for value in gc.get_objects():
        is_ours = type(value) is cache_type and (value.__module__ or "").partition(".")[0] == "formalera"
        if is_ours and value is not warm_up:
            value.cache_clear()
    gc.collect()  # A term lives in the intern table only while something holds it.
