"""Counts the verdicts that change when the workers get 5% of a core and no timeout is set.

    python benchmarks/speed/starved.py [--share PERCENT] [--all | NAME ...]

Needs no GPU. A few labelled cases go through `verify` and through the gate, at full speed and then starved: the
processes that this script started are stopped and continued in turn. Exits 1 if a verdict or a finding changes.
"""

import math
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, nullcontext, suppress
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from common import new_parser, positive, table
from labelled import SHIPPED, Case, outcome, read_cases, verify_cases

import formalera

SAMPLE = ("gelu_60", "gelu_10", "softplus_85", "column_sum_13", "embedding_43", "cumsum_16")
PERIOD = 0.2  # Seconds, from one start of the workers to the next.


def descendants(pid: int) -> Iterator[int]:
    with suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, listing.read_text().split()):
                yield from (child, *descendants(child))


@contextmanager
def starving(share: float) -> Iterator[None]:
    """This process's descendants run for that share of the time."""
    done = threading.Event()

    def send(pids: Sequence[int], number: signal.Signals) -> None:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def throttle() -> None:
        while not done.wait(PERIOD * share):
            send(pids := [*descendants(os.getpid())], signal.SIGSTOP)
            done.wait(PERIOD * (1 - share))
            send(pids, signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def by_verify(cases: dict[str, Case], share: float) -> dict[str, str]:
    with starving(share) if share < 1 else nullcontext():
        results = verify_cases(cases, (), 1, math.inf)
    return {result.kernel: f"{outcome(result)} {[dict(f.sizes) for f in result.findings]}" for result in results}


def by_gate(cases: dict[str, Case], share: float, *, unconfined: bool) -> dict[str, str]:
    def check(case: Case, ending: str = "") -> str:
        source = case.path.read_text("utf-8") + ending
        return gate.check(source, reference=source, entry="run", args=case.args, where=case.where).feedback

    with formalera.Gate(1, timeout=math.inf, unconfined=unconfined) as gate:
        check(next(iter(cases.values())), "\n")  # Starved, the workers' imports would take minutes.
        with starving(share) if share < 1 else nullcontext():
            return {name: check(case) for name, case in cases.items() if not case.options}


def compared(name: str, run: Callable[[float], dict[str, str]], share: float) -> tuple[int, list[str]]:
    outcomes, seconds = [], []
    for part in 1, share:
        start = time.monotonic()
        outcomes.append(run(part))
        seconds.append(f"{time.monotonic() - start:.0f} s")
    idle, starved = outcomes
    changed = [case for case in idle if idle[case] != starved[case]]
    for case, found in idle.items():
        print(f"{name}, {case}: {found.splitlines()[0]}" + f"\n  starved: {starved[case]}" * (case in changed))
    return len(changed), [name, *seconds, f"{len(changed)} of {len(idle)}", "0"]


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the cases whose names contain one of these")
    parser.add_argument("--all", action="store_true", help="every labelled case, which takes hours")
    parser.add_argument("--share", type=positive, default=5, metavar="PERCENT", help="of a core (5)")
    parser.add_argument("--unconfined", action="store_true", help="run the gate without seccomp or Landlock")
    options = parser.parse_args()
    parts = [""] if options.all else options.names or SAMPLE
    if not (cases := {name: case for name, case in read_cases(SHIPPED).items() if any(p in name for p in parts)}):
        parser.error("no case has such a name")
    ways = {
        "`verify`": lambda share: by_verify(cases, share),
        "The gate": lambda share: by_gate(cases, share, unconfined=options.unconfined),
    }
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        counts, rows = zip(*(compared(name, run, options.share / 100) for name, run in ways.items()), strict=True)
    print(table(["Through", "At full speed", f"At {options.share}% of a core", "Verdicts that change", "Target"], rows))
    return int(any(counts))


if __name__ == "__main__":
    sys.exit(main())
