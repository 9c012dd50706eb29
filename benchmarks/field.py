"""Sends model-written KernelBench solutions that passed their own test on a GPU through the gate, unedited.

    python benchmarks/field.py PATH [--half developing] [--further N] [--json PATH] [LEVEL/NUMBER ...]

PATH is a checkout of Alisehen/LLMKernel. Each problem counts once, with the last of its solutions that passed. The
developing half has the problems whose number is a multiple of 4, and the measuring half the other even ones. The tasks
are as loose as that harness: evaluation mode, tf32, copied weights, and any torch call at levels 2 and 3.

The JSON is for `field_on_gpu.py`. It holds the sources, and for each refutation the script that `--repro` would write.
"""

import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from common import MISSED, new_parser, positive, table

import formalera
from formalera import frontends
from formalera.engine.ir.verdict import Harness, Invocation
from formalera.reports.repro.script import script_of
from formalera.runtime.errors import UsageError
from formalera.runtime.store import Record

HALVES = {"developing": 0, "measuring": 2}  # The problem's number, modulo 4.
WANTED = {1: 0.9, 2: 0.85, 3: 0.5}  # The share that is decided, by level.
_RULES = ("gate-rule", "torch-does-the-work")
_MOST_SECONDS = {1: 5, 2: 5}  # At the 90th percentile.


class Pair(NamedTuple):
    level: int
    number: int
    problem: Path
    solution: Path
    earlier: int = 0  # How many later solutions of the problem passed too. Only the last counts.

    @property
    def name(self) -> str:
        return f"{self.level}/{self.number}"

    @property
    def task(self) -> dict[str, object]:
        loose = {"eval": True, "allow_tf32": True, "copy_weights": True}
        return {"reference": self.problem.read_text(), **loose} | ({"allow_torch": "*"} if self.level > 1 else {})


class Judged(NamedTuple):
    outcome: formalera.Outcome
    kind: str
    seconds: float  # Of CPU time.


def pairs_in(checkout: Path, further: int = 0) -> Iterator[Pair]:
    for level in WANTED:
        for folder in (checkout / "results" / f"level{level}").glob("[0-9]*"):
            records = (json.loads(path.read_text()) for path in folder.glob("evaluation/eval_*.json"))
            names = sorted(Path(record["candidate_file"]).name for record in records if "candidate_file" in record)
            passed = [path for name in names if (path := folder / "code" / name).is_file()]
            problem = checkout / "KernelBench" / f"level{level}" / f"{folder.name}.py"
            number = int(folder.name.partition("_")[0])
            most = 1 + further * (number % 4 == HALVES["developing"]) if problem.is_file() else 0
            yield from (Pair(level, number, problem, path, n) for n, path in enumerate(passed[::-1][:most]))


def _cpu_seconds(pid: int) -> float:
    """Of a process and all its descendants, living or waited for."""
    try:
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        children = [
            int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()
        ]
    except OSError:  # It has just ended.
        return 0.0
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(map(_cpu_seconds, children))


def _judged(gate: formalera.Gate, pair: Pair, limit: float) -> Judged:
    before, outcome = _cpu_seconds(os.getpid()), gate.check(pair.solution.read_text(), **pair.task)
    seconds = _cpu_seconds(os.getpid()) - before
    seconds = seconds if seconds > 0 else outcome.seconds  # A worker that is replaced takes its time with it.
    return Judged(outcome, _kind(outcome) if seconds <= limit else "UNKNOWN", min(seconds, limit))


def _kind(outcome: formalera.Outcome) -> str:
    """A broken rule of the gate shows no input on which the solution is wrong."""
    if outcome.result != "FAILED":
        return outcome.level or outcome.result
    return "Refused" if all(finding.code in _RULES for finding in outcome.findings) else "Refuted"


def _script(pair: Pair, outcome: formalera.Outcome) -> str | None:
    """With the gate's own witness. It runs in a folder that has solution.py and problem.py."""
    try:
        module = frontends.load_module(pair.problem)
        problem = frontends.Problem(module, training=False, device="h100", copy_weights=True)
        places = {"reference": ("problem.py", None, "Model"), "harness": Harness(False, True, True)}
        call = Invocation("solution.py", None, "ModelNew", problem.signature, (), **places)
        fault = replace(outcome.findings[0]._fault, invocation=call)
        return script_of(pair.name, Record("ModelNew", None, outcome.domain, outcome.configs.total, fault))
    except UsageError:
        return None


def _record(pair: Pair, judged: Judged) -> dict[str, object]:
    paths, (outcome, kind, seconds) = {"problem": pair.problem, "solution": pair.solution}, judged
    record = {role: str(path) for role, path in paths.items()} | {"kind": kind, "seconds": seconds}
    record |= {"feedback": outcome.feedback, "sources": {role: path.read_text() for role, path in paths.items()}}
    return record | ({"repro": _script(pair, outcome)} if kind == "Refuted" else {})


def _row(half: str, level: int, outcomes: Sequence[Judged]) -> list[object]:
    kinds, seconds = Counter(outcome.kind for outcome in outcomes), sorted(outcome.seconds for outcome in outcomes)
    decided, slow = kinds["PROVED"] + kinds["Refuted"], seconds[math.ceil(0.9 * len(seconds)) - 1]
    share = decided / len(outcomes)
    is_held = half == "measuring"
    misses = share < WANTED[level], slow > _MOST_SECONDS.get(level, math.inf)
    marks = [f": {MISSED}" * (is_held and missed) for missed in misses]
    counts = kinds["PROVED"], kinds["Refuted"], kinds["Refused"], len(outcomes) - decided - kinds["Refused"]
    return [half.capitalize(), level, len(outcomes), *counts, f"{share:.0%}{marks[0]}", f"{slow:.1f}{marks[1]}"]


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("names", nargs="*", metavar="LEVEL/NUMBER", help="only these problems")
    parser.add_argument("--half", choices=HALVES, help="only this one")
    further = "also so many earlier solutions of each developing problem, which the table leaves out"
    parser.add_argument("--further", type=positive, default=0, metavar="N", help=further)
    parser.add_argument("--limit", type=float, default=30.0, help="CPU seconds for each solution (30)")
    parser.add_argument("--timeout", type=float, help="wall-clock seconds, if the machine is shared (the limit)")
    parser.add_argument("--json", type=Path, metavar="PATH", help="write each solution and its outcome there")
    parser.add_argument("--unconfined", action="store_true", help="go on without seccomp or Landlock")
    options = parser.parse_intermixed_args(arguments)
    halves = {remainder: half for half, remainder in HALVES.items() if options.half in (None, half)}
    pairs = [pair for pair in sorted(pairs_in(options.path, options.further)) if pair.number % 4 in halves]
    if not (pairs := [pair for pair in pairs if pair.name in (options.names or [pair.name])]):
        parser.error(f"{options.path} has no such results/level*/*/evaluation/eval_*.json")
    groups, records = dict[tuple[str, int], list[Judged]](), {}
    with formalera.Gate(1, timeout=options.timeout or options.limit, unconfined=options.unconfined) as gate:
        gate.check("", **pairs[0].task)  # The worker starts.
        for pair in pairs:
            half, judged = halves[pair.number % 4], _judged(gate, pair, options.limit)
            groups.setdefault((half, pair.level), []).extend([] if pair.earlier else [judged])
            name = f"{pair.name}~{pair.earlier}".removesuffix("~0")
            records[name] = _record(pair, judged)
            if half == "developing":  # Whoever reads the reasons of the other half has tuned on it.
                said = " ".join(judged.outcome.feedback.split())[:400]
                print(f"{name:9}{judged.kind:9}{judged.seconds:5.1f} s  {said}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(records, indent=1))
    heading = "Half", "Level", "Solutions", "PROVED", "Refuted", "Refused", "UNKNOWN", "Decided", "p90 CPU seconds"
    keys = sorted(groups, key=lambda key: (key[0] != "measuring", key))
    print(table(heading, (_row(*key, groups[key]) for key in keys)))


if __name__ == "__main__":
    main()
