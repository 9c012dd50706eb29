"""Sends model-written KernelBench solutions that passed their own test on a GPU through the gate, unedited.

    python benchmarks/field.py PATH [--half developing] [--json PATH] [LEVEL/NUMBER ...]

PATH is a checkout of Alisehen/LLMKernel. Each problem counts once, with the last of its solutions that passed. The
developing half has the problems whose number is a multiple of 4, and the measuring half the other even ones. The tasks
are as loose as that harness: evaluation mode, tf32, copied weights, and any torch call at levels 2 and 3.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from common import MISSED, new_parser, positive, table

import formalera
from formalera.gate.client.gate import stream

HALVES = {"developing": 0, "measuring": 2}  # The problem's number, modulo 4.
WANTED = {1: 0.9, 2: 0.85, 3: 0.5}  # The share that is decided, by level.
_RULES = ("gate-rule", "torch-does-the-work")
_MOST_SECONDS = {1: 5, 2: 5}  # At the 90th percentile.


class Pair(NamedTuple):
    level: int
    number: int
    problem: Path
    solution: Path

    @property
    def name(self) -> str:
        return f"{self.level}/{self.number}"

    @property
    def task(self) -> dict[str, object]:
        loose = {"eval": True, "allow_tf32": True, "copy_weights": True}
        return {"reference": self.problem.read_text(), **loose} | ({"allow_torch": "*"} if self.level > 1 else {})


def pairs_in(checkout: Path) -> Iterator[Pair]:
    for level in WANTED:
        for folder in (checkout / "results" / f"level{level}").glob("[0-9]*"):
            records = (json.loads(path.read_text()) for path in folder.glob("evaluation/eval_*.json"))
            names = sorted(Path(record["candidate_file"]).name for record in records if "candidate_file" in record)
            passed = [path for name in names if (path := folder / "code" / name).is_file()]
            problem = checkout / "KernelBench" / f"level{level}" / f"{folder.name}.py"
            if passed and problem.is_file():
                yield Pair(level, int(folder.name.partition("_")[0]), problem, passed[-1])


def _kind(outcome: formalera.Outcome) -> str:
    """A broken rule of the gate shows no input on which the solution is wrong."""
    if outcome.result != "FAILED":
        return outcome.level or outcome.result
    return "Refused" if all(finding.code in _RULES for finding in outcome.findings) else "Refuted"


def _row(half: str, level: int, outcomes: Sequence[formalera.Outcome]) -> list[object]:
    kinds, seconds = Counter(map(_kind, outcomes)), sorted(outcome.seconds for outcome in outcomes)
    decided, slow = kinds["PROVED"] + kinds["Refuted"], seconds[math.ceil(0.9 * len(seconds)) - 1]
    share = decided / len(outcomes)
    is_held = half == "measuring"
    misses = share < WANTED[level], slow > _MOST_SECONDS.get(level, math.inf)
    marks = [f": {MISSED}" * (is_held and missed) for missed in misses]
    counts = kinds["PROVED"], kinds["Refuted"], kinds["Refused"], len(outcomes) - decided - kinds["Refused"]
    return [half.capitalize(), level, len(outcomes), *counts, f"{share:.0%}{marks[0]}", f"{slow:.1f}{marks[1]}"]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("names", nargs="*", metavar="LEVEL/NUMBER", help="only these problems")
    parser.add_argument("--half", choices=HALVES, help="only this one")
    parser.add_argument("--jobs", type=positive, default=1, help="workers (1)")
    parser.add_argument("--timeout", type=float, default=30.0, help="seconds for each solution (30)")
    parser.add_argument("--json", type=Path, metavar="PATH", help="write each solution's path and outcome there")
    parser.add_argument("--unconfined", action="store_true", help="go on without seccomp or Landlock")
    options = parser.parse_args()
    halves = {remainder: half for half, remainder in HALVES.items() if options.half in (None, half)}
    pairs = [pair for pair in sorted(pairs_in(options.path)) if pair.number % 4 in halves]
    if not (pairs := [pair for pair in pairs if pair.name in (options.names or [pair.name])]):
        parser.error(f"{options.path} has no such results/level*/*/evaluation/eval_*.json")
    groups, records = dict[tuple[str, int], list[formalera.Outcome]](), {}
    with formalera.Gate(options.jobs, timeout=options.timeout, unconfined=options.unconfined) as gate:
        rollouts = ({"source": pair.solution.read_text(), **pair.task} for pair in pairs)
        for pair, outcome in zip(pairs, stream(gate, rollouts), strict=True):
            half, kind = halves[pair.number % 4], _kind(outcome)
            groups.setdefault((half, pair.level), []).append(outcome)
            records[pair.name] = {"problem": str(pair.problem), "solution": str(pair.solution), "kind": kind}
            records[pair.name] |= {"seconds": outcome.seconds, "feedback": outcome.feedback}
            if half == "developing":  # Whoever reads the reasons of the other half has tuned on it.
                said = " ".join(outcome.feedback.split())[:400]
                print(f"{pair.name:7}{kind:9}{outcome.seconds:5.1f} s  {said}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(records, indent=1))
    heading = "Half", "Level", "Solutions", "PROVED", "Refuted", "Refused", "UNKNOWN", "Decided", "p90 seconds"
    keys = sorted(groups, key=lambda key: (key[0] != "measuring", key))
    print(table(heading, (_row(*key, groups[key]) for key in keys)))


if __name__ == "__main__":
    main()
