"""Runs the tests that CI runs on a slice of their inputs, on all of them.

python benchmarks/soundness/sweep.py [--jobs 1]
"""

import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[1]))

from common import new_parser, positive, table

TESTS = Path(__file__).resolve().parents[2] / "tests"


class Tally:
    def __init__(self) -> None:
        self.outcomes: dict[str, Counter[str]] = defaultdict(Counter)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid.partition("[")[0].rpartition("/")[2]][report.outcome] += 1


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--jobs", type=positive, default=1, metavar="N", help="processes at a time (1)")
    jobs, tally = parser.parse_args().jobs, Tally()
    workers = ["--numprocesses", str(jobs)] if jobs > 1 else []
    status = pytest.main([str(TESTS), "--quiet", "--sweep", "-m", "sweep", *workers], [tally])
    rows = [(f"`{test}`", counts.total(), counts["passed"]) for test, counts in sorted(tally.outcomes.items())]
    print(table(("Test", "Inputs", "Passed"), rows))
    return status


if __name__ == "__main__":
    sys.exit(main())
