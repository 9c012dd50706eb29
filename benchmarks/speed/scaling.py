"""Times proofs with ten times the stores, launches, statements or configs, and over ten times the sizes.

    python benchmarks/speed/scaling.py [--rounds N]

Needs no GPU. Exits 1 if a target is missed. Each proof starts with Formalera's caches empty.
"""

import gc
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from common import Figure, clear_caches, new_parser, positive, print_figures
from growing import FAMILIES, Family

import formalera

LONGER, WIDER = 15.0, 1.3  # The targets.
SIZE = 8192
_SERIALS = count()


def seconds(folder: Path, command: str, family: Family, length: int, size: int) -> float:
    """Of CPU time. `verify` includes the proof in floats."""
    path = folder / f"kernel_{next(_SERIALS)}.py"
    path.write_text(family.source(length).replace("(X, Y,", f"(  # {path.stem}\n    X, Y,"))  # New to Triton too.
    module = runpy.run_path(str(path))
    options = {"reference": module["reference"]} if command == "verify" else {}
    where = [f"2 <= M <= {size}", f"2 <= N <= {size}"]
    gc.unfreeze()
    clear_caches()
    gc.freeze()  # As a worker does. Otherwise one pass over torch's objects would outweigh a short proof.
    start = time.process_time()
    result = getattr(formalera, command)(module["run"], args=["x=f32[M,N]"], where=where, no_cache=True, **options)
    elapsed = time.process_time() - start
    if result.level != "PROVED":
        sys.exit(f"{command} did not prove {length} {family.what}: {result.reason}")
    return elapsed


def figures(folder: Path, rounds: int) -> Iterator[Figure]:
    def ratio(command: str, family: Family, what: str, length: int, size: int, target: float) -> Figure:
        cases = (family.base, SIZE), (length, size)
        runs = [[seconds(folder, command, family, *case) for case in cases] for _ in range(rounds)]
        base, grown = map(statistics.median, zip(*runs, strict=True))
        working = f"{grown * 1e3:.0f} ms / {base * 1e3:.0f} ms"
        return Figure(f"`{command}`, ten times the {what}", grown / base, target, working=working)

    seconds(folder, "verify", FAMILIES[1], 1, SIZE)  # The first proof imports the rest.
    yield ratio("analyze", FAMILIES[0], "sizes", FAMILIES[0].base, 10 * SIZE, WIDER)
    for family in FAMILIES:
        for command in ("analyze", "verify") if family.has_reference else ("analyze",):
            yield ratio(command, family, f"{family.base} {family.what}", 10 * family.base, SIZE, LONGER)


def main() -> int:
    parser = new_parser(__doc__, targets=True)
    parser.add_argument("--rounds", type=positive, default=1, help="how many timings each median is of")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return int(not (print_figures([*figures(Path(folder), options.rounds)]) or options.allow_misses))


if __name__ == "__main__":
    sys.exit(main())
