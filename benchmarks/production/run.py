"""Runs `analyze` and `verify` on kernels that serve and train real models. docs/libraries.md has the details.

python benchmarks/production/run.py FOLDER                    every call
python benchmarks/production/run.py FOLDER 'tut_*' --verify   the calls that match, by one command
python benchmarks/production/run.py FOLDER --set wider        another set

FOLDER has a checkout or an unpacked wheel of each library: triton, unsloth, mamba, vllm and sglang.
"""

from __future__ import annotations

import argparse
import os
import resource
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[1]))

from calls import SETS, Call, chosen, place
from common import new_parser, positive, table
from sources import FOLDER

import formalera
from formalera.api.tasks import warm_up
from formalera.runtime.errors import UsageError
from formalera.runtime.pool import Lost, Pool, Task
from formalera.runtime.workers import Fork

COMMANDS = ("analyze", "verify")
_PATIENCE = 3  # Seconds on the clock for each of the CPU. The limit on the CPU does not reach the compiler's processes.


class Outcome(NamedTuple):
    result: str
    seconds: float = 0.0  # Of CPU time.
    remark: str = ""  # The first fault, or why it is undecided.

    @property
    def is_decided(self) -> bool:
        return self.result in ("PROVED", "FAILED")


def _check(calls: Sequence[Call], number: int, command: str, seconds: int) -> Outcome:
    call = calls[number]
    keywords = {**call.keywords, "timeout": _PATIENCE * seconds}
    if command == "verify":
        if call.reference is None:
            return Outcome("UNKNOWN", remark="it has no reference")
        keywords |= {"reference": place(call.reference), **call.options}
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    try:
        report = getattr(formalera, command)(place(call.function), **keywords, no_cache=True, jobs=1)
    except UsageError as error:
        return Outcome("UNKNOWN", remark=f"usage error: {error}")
    remarks = [f"{Path(f.file or '').name}:{f.line}: {f.message}" for f in report.findings]
    remarks += [result.reason for result in report.results if result.reason]
    remark = "".join(remarks[:1]).replace(os.environ[FOLDER] + os.sep, "")
    return Outcome(report.level or report.result, sum(os.times()[:4]), remark)


def _outcomes(calls: Sequence[Call], options: argparse.Namespace) -> Iterator[tuple[tuple[str, str], Outcome]]:
    runs = [(number, command) for number in range(len(calls)) for command in options.commands or COMMANDS]
    tasks = (Task(_check, (*run, options.cpu), None, group=run) for run in runs)
    warm_up()
    with tempfile.TemporaryDirectory() as store, chdir(store), Pool(Fork(calls), options.jobs) as pool:
        for position, answer in pool.stream(tasks):
            number, command = runs[position]
            outcome = Outcome("UNKNOWN", remark=f"the process {answer.death}") if isinstance(answer, Lost) else answer
            line = f"{calls[number].name:24} {command:8} {outcome.result:8} {outcome.seconds:5.1f} s"
            print(line, outcome.remark, flush=True)
            yield (calls[number].name, command), outcome


def _options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path, help="holds the libraries")
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of calls, with wildcards")
    parser.add_argument("--set", choices=SETS, default="main")
    parser.add_argument("--cpu", type=positive, default=120, metavar="SECONDS", help="for each command on each call")
    parser.add_argument("--jobs", type=positive, default=1, help="how many run at once")
    for command in COMMANDS:
        parser.add_argument(f"--{command}", dest="commands", action="append_const", const=command, help="only this")
    options = parser.parse_intermixed_args()
    if not options.folder.is_dir():
        parser.error(f"there is no folder {options.folder}")
    return options


def main() -> None:
    options = _options()
    os.environ.pop(FOLDER, None)  # The tables are read without the libraries.
    calls, commands = chosen(options.set, options.patterns), options.commands or COMMANDS
    os.environ[FOLDER] = str(options.folder.resolve())
    found = dict(_outcomes(calls, options))
    rows = []
    for call in calls:
        own = [found[call.name, command] for command in commands]
        remark = next((outcome.remark for outcome in own if outcome.remark), "")
        rows.append([f"`{call.name}`", *(f"{o.result}, {o.seconds:.0f} s" for o in own), remark[:120]])
    decided = [sum(found[call.name, command].is_decided for call in calls) for command in commands]
    rows.append(["Decided", *(f"{count} of {len(calls)}" for count in decided), ""])
    print(table(["Call", *(f"`{command}`" for command in commands), "Fault, or why it is undecided"], rows))


if __name__ == "__main__":
    main()
