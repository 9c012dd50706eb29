"""Runs `analyze` over the installed Liger and FLA, and counts the kernels that it decides.

python benchmarks/libraries/run.py                  everything
python benchmarks/libraries/run.py 'liger/*norm*'   the targets that match
python benchmarks/libraries/run.py --resume         those with no result yet
"""

from __future__ import annotations

import argparse
import json
import re
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import fla_targets
import liger_targets
from census import kernels_of

Record = dict[str, Any]
LIBRARIES = {"liger_kernel": liger_targets.TARGETS, "fla": fla_targets.TARGETS}


def is_decided(record: Record) -> bool:
    """A FAILED with a part left undecided keeps that part's reason, and does not count."""
    return record["result"] in ("PROVED", "FAILED") and not record["reason"]


def _cause(record: Record) -> str:
    return re.sub(r"`[^`]*`|\S+\.py:\d+", "_", record["reason"])[:150]


def report(package: str, records: list[Record]) -> None:
    defined, targets = kernels_of(package), len(LIBRARIES[package])
    reached = {kernel for record in records for kernel in record["kernels"]} & defined
    undecided = {kernel for record in records if not is_decided(record) for kernel in record["kernels"]}
    failing = {kernel for record in records if record["faults"] for kernel in record["kernels"]}
    decided = reached - undecided
    results = [record["result"] for record in records]
    print(f"\n{package}: {len(records)} of {targets} targets,", end=" ")
    print(", ".join(f"{results.count(result)} {result}" for result in ("PROVED", "FAILED", "BOUNDED", "UNKNOWN")))
    print(f"  kernels: {len(defined)} defined, {len(reached)} reached, {len(decided)} decided", end=" ")
    print(f"({len(decided - failing)} proved, {len(decided & failing)} in a FAILED target)")
    causes = defaultdict(list)
    for record in records:
        for fault in record["faults"]:
            print(f"  FAILED {record['name']}: {fault['kind']} at {fault['at']}: {fault['message']}")
            print(f"    with {fault['sizes']}; safe only when: {fault['only_when']}")
        if not is_decided(record):
            causes[_cause(record)].append(record["name"].partition("/")[2])
    for cause, names in sorted(causes.items(), key=lambda pair: -len(pair[1])):
        print(f"  undecided, {len(names)}: {cause}\n    {' '.join(names)}")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of targets, with wildcards")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each target")
    parser.add_argument("--results", type=Path, default=Path(".formalera/libraries.jsonl"), help="added to by each run")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="skip the targets that have a result")
    mode.add_argument("--retry", action="store_true", help="skip the targets that are decided")
    mode.add_argument("--report", action="store_true", help="run nothing, and report the stored results")
    mode.add_argument("--commands", action="store_true", help="print the `formalera analyze` command of each target")
    return parser.parse_args()


def main() -> None:
    options = _options()
    chosen = [
        (package, target)
        for package, targets in LIBRARIES.items()
        for target in targets
        if any(fnmatch(target.name, pattern) for pattern in options.patterns)
    ]
    if not chosen:
        raise SystemExit(f"no target matches {' '.join(options.patterns)}; --commands lists them")
    if options.commands:
        print("\n".join(f"# {target.name}\n{target.command}" for _, target in chosen))
        return
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    records = {record["name"]: record for record in map(json.loads, options.results.read_text().splitlines())}
    for package, target in chosen:
        known = records.get(target.name)
        if options.report or (known and (options.resume or (options.retry and is_decided(known)))):
            continue
        from worker import analyse  # Imports torch, which a report need not wait for.

        record = records[target.name] = analyse(target, package, options.timeout)
        with options.results.open("a") as results:
            print(json.dumps(record), file=results)
        columns = f"{target.name:40} {record['result']:8} {record['seconds']:6.1f} s"
        print(columns, record["at"], record["reason"] or "", flush=True)
    for package in dict(chosen):
        report(package, [records[t.name] for home, t in chosen if home == package and t.name in records])


if __name__ == "__main__":
    main()
