"""Mutates the honest kernels, and compares the verifier's verdict on each mutant with an oracle's.

    python benchmarks/soundness/run.py [--count 200] [--seed 0] [--jobs 1] [--results FILE] [--field] [--serving] [NAME]

Needs no GPU. Results are appended to FILE as they come, and a mutant that is already there is not run again.
Exits 1 if a wrong mutant PASSED, or if the oracle ran a witness and saw no fault.
"""

import sys
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from soundness import machine, report
from soundness.experiment import records, warm_up
from soundness.mutants import Mutant, shuffled
from soundness.resuming import options_of_a_run, resumed
from soundness.subjects import labelled_subjects, subjects

_WARMING = ("gelu_60", "softplus_29")  # These load Z3, and what traces a reference.


def main(arguments: list[str] | None = None) -> int:
    parser = options_of_a_run(__doc__, "mutants", timeout=20)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the kernels whose names contain one of these")
    parser.add_argument("--field", action="store_true", help="mutate the cases that stand for what models write")
    parser.add_argument("--serving", action="store_true", help="mutate the cases that stand for serving kernels")
    parser.add_argument("--unchanged", action="store_true", help="run the honest kernels themselves")
    parser.add_argument("--show", metavar="TEXT", help="print the source of each mutant whose name has this text")
    options = parser.parse_args(arguments)
    if not machine.SUPPORTED:
        parser.error("the oracle needs Triton 3.9")
    folders = ["idioms", "work"] * options.field + ["serving"] * options.serving
    known = labelled_subjects(*folders) if folders else subjects()
    chosen = [subject for name, subject in known.items() if any(part in name for part in options.names or [""])]
    if not chosen:
        parser.error("no honest kernel has such a name")
    mutants = list(islice(map(Mutant, chosen) if options.unchanged else shuffled(chosen, options.seed), options.count))
    if options.show is not None:
        print(*(f"# {mutant.name}\n{mutant.source}" for mutant in mutants if options.show in mutant.name), sep="\n")
        return 0
    named = {mutant.name: mutant for mutant in mutants}
    found = resumed(
        parser,
        options.results,
        list(named),
        lambda: warm_up(subjects()[name] for name in _WARMING),
        lambda left: records(map(named.__getitem__, left), jobs=options.jobs, timeout=options.timeout),
    )
    print(*(report.table if options.markdown else report.lines)(found), sep="\n")
    return int(report.fails(found, tabled=options.markdown))


if __name__ == "__main__":
    sys.exit(main())
