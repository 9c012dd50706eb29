"""Reads a folder of labelled cases, and verifies it with and without some domains. The format is in the docs."""

import json
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from common import RESULTS, table

import formalera
from formalera.engine.ir.verdict import Kind
from formalera.runtime.errors import UsageError, strings, suggestion
from formalera.targets.options import read_options
from formalera.targets.requests import check_options
from formalera.targets.targets_file import read_tables

SHIPPED = Path(__file__).resolve().parents[1] / "tests" / "cases"
_OPTIONS = ("mutates", "eval", "allow_torch", "allow_tf32", "tolerance", "reals")
_KEYS = (
    "args",
    "where",
    *_OPTIONS,
    "problem",
    "expect",
    "also",
    "line",
    "fails_at",
    "passes_at",
    "topic",
    "why",
)


class Case(NamedTuple):
    path: Path
    args: tuple[str, ...]
    where: tuple[str, ...]
    expect: str
    also: tuple[str, ...]
    options: dict[str, object]  # Further keys of its target.

    def agrees(self, result: formalera.Result) -> bool:
        if self.expect == "PASSED":
            return result.level == "PROVED"
        return bool(result.findings) and {finding.kind for finding in result.findings} <= {self.expect, *self.also}


def _one_of(word: object, known: Sequence[str], what: str) -> None:
    if word not in known:
        raise UsageError(f"{word!r} is not {what}" + (suggestion(str(word), known) or f"; use {', '.join(known)}"))


def _case(path: Path, keys: object) -> Case:
    if not isinstance(keys, dict):
        raise UsageError("each case is one table: a line [name] for the file name.py, then its keys")
    if not path.is_file():
        raise UsageError(f"there is no file {path}; a table is named after its file, without the .py")
    for key in keys:
        _one_of(key, _KEYS, "a key")
    if "expect" not in keys:
        raise UsageError("`expect` is missing")
    args, where, also = (strings(keys.get(key, ()), f"`{key}`") for key in ("args", "where", "also"))
    _one_of(keys["expect"], ("PASSED", *get_args(Kind)), "a value of `expect`")
    for kind in also:
        _one_of(kind, get_args(Kind), "a value of `also`")
    options = {key: keys[key] for key in _OPTIONS if key in keys}
    check_options(read_options({"args": args, "where": where, **options}, verifying=True))
    if "problem" in keys:
        options |= {"target": str(path.absolute()), "reference": str(path.absolute().parent / str(keys["problem"]))}
    return Case(path.absolute(), args, where, keys["expect"], also, options)


def read_cases(folder: Path, labels: str = "cases.toml") -> dict[str, Case]:
    """By each file's path from the folder, without the suffix."""
    files = [*folder.glob(labels), *sorted(folder.glob(f"*/{labels}"))]
    if not files:
        problem = f"has no {labels}, nor has any folder directly in it" if folder.is_dir() else "is not a folder"
        raise UsageError(f"{folder} {problem}")
    cases = {}
    for file in files:
        for name, keys in read_tables(file).items():
            try:
                cases[str(file.parent.relative_to(folder) / name)] = _case(file.parent / f"{name}.py", keys)
            except UsageError as error:
                raise UsageError(f"{file}: [{name}]: {error}") from None
    return cases


def verdict(result: formalera.Result) -> str:
    return result.level or " ".join(sorted({finding.kind for finding in result.findings})) or result.result


def verify_cases(
    cases: dict[str, Case], domains: Sequence[str], jobs: int, timeout: float
) -> Sequence[formalera.Result]:
    """In new worker processes, so that one run leaves nothing in the caches of the next."""
    print(f"verifying the cases with {', '.join(domains) or 'no added domain'}", file=sys.stderr)
    lines = []
    for name, case in cases.items():
        keys = {"target": f"{case.path}::run", "reference": f"{case.path}::reference"}
        keys |= {"args": case.args, "where": case.where, **case.options}
        lines += [f"[{json.dumps(name, ensure_ascii=False)}]"]
        lines += [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]
    with tempfile.TemporaryDirectory() as folder:
        targets = Path(folder, "cases.toml")
        targets.write_text("\n".join(lines), encoding="utf-8")
        return formalera.verify(
            bounded=True,
            targets=targets,
            domains=domains,
            installed_domains=False,
            jobs=jobs,
            timeout=timeout,
            no_cache=True,
        ).results


def outcome(result: formalera.Result) -> str:
    """All that two runs are compared on."""
    parts = [f"{f.kind}{f' at line {f.line}' if f.line else ''}: {f.message}" for f in result.findings]
    details = "; ".join(filter(None, [*sorted(parts), result.reason]))
    return (result.level or result.result) + (f" ({details})" if details else "")


def _totals(cases: dict[str, Case], results: Sequence[formalera.Result]) -> dict[str, object]:
    levels = [result.level or result.result for result in results]
    return {
        "As labelled": f"{sum(cases[result.kernel].agrees(result) for result in results)} of {len(results)}",
        **{level: levels.count(level) for level in RESULTS},
        "Findings": sum(len(result.findings) for result in results),
        "Notes": sum(len(result.notes) for result in results),
        "Seconds a case, median": f"{statistics.median(result.seconds for result in results):.2f}",
        "Seconds in all": f"{sum(result.seconds for result in results):.1f}",
    }


def _tables(cases: dict[str, Case], runs: dict[str, Sequence[formalera.Result]]) -> Iterator[str]:
    plain, *others = runs.values()
    totals = [_totals(cases, results) for results in runs.values()]
    yield table(["", *runs], ([name, *(total[name] for total in totals)] for name in totals[0]))
    if wrong := [result for result in plain if not cases[result.kernel].agrees(result)]:
        rows = ([result.kernel, cases[result.kernel].expect, outcome(result)] for result in wrong)
        yield table(["Not as labelled", "Label", next(iter(runs))], rows)
    for other in others:
        outcomes = [(a.kernel, outcome(a), outcome(b)) for a, b in zip(plain, other, strict=True)]
        changed = [(name, before, after) for name, before, after in outcomes if before != after]
        yield table(["Differs", *runs], changed) if changed else "\nNo verdict or finding differs."


def compare(folder: Path, domains: Sequence[str], jobs: int, timeout: float) -> bool:
    """Prints the tables. Returns whether every verdict without the domains is as labelled."""
    cases = read_cases(folder)
    added = domains and verify_cases(
        cases, domains, jobs, timeout
    )  # First, so that a bad domain stops the run at once.
    plain = verify_cases(cases, (), jobs, timeout)
    print(*_tables(cases, {"Without": plain, "With": added} if added else {"Result": plain}), sep="\n")
    return all(cases[result.kernel].agrees(result) for result in plain)
