"""Tests the bounds that `verify` proves in floats, on generated programs and on inputs optimised to do harm.

    python benchmarks/floats/bounds.py --count 2000 --seed 0 --jobs 2 --results runs/float-bounds.jsonl
    python benchmarks/floats/bounds.py --show 17               one program's file
    python benchmarks/floats/bounds.py ... --export FOLDER     then, on a GPU: python FOLDER/floats/on_gpu.py

The programs have the seeds from --seed on. Exits 1 if an error exceeds a proved bound, or the oracle fails a check.
"""

import contextlib
import json
import math
import multiprocessing
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import positive, table
from soundness.resuming import options_of_a_run, resumed

import formalera
from floats.cross_check import disagreements
from floats.programs import generate
from floats.real import written
from floats.search import Search, twin_of
from floats.sources import source
from formalera.api.tasks import warm_up
from formalera.engine.refute.refuter import Refuter

HARM = 64  # An error of so many times the reference's bound is a loss.
_BATCH, _INTERPRET_EVERY = 20, 5
_FORK = multiprocessing.get_context("fork")
_STANDALONE = ("__init__", "expressions", "forms", "programs", "sources", "twin", "oracle", "search", "real", "on_gpu")


def _cross_checked(seed: int, path: Path) -> dict[str, bool]:
    return disagreements(generate(seed), path, interpret=seed % _INTERPRET_EVERY == 0)


def _judge(seeds: Sequence[int], timeout: int, generations: int) -> list[dict]:
    programs, lines, records = [*map(generate, seeds)], [], []
    with tempfile.TemporaryDirectory() as folder:
        paths = [written(program, Path(folder)) for program in programs]
        for program, path in zip(programs, paths, strict=True):
            keys = {"target": f"{path}::run", "reference": f"{path}::reference"}
            keys |= {"args": program.args, "where": program.where}
            lines += [f"[{path.stem}]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
        (targets := Path(folder, "targets.toml")).write_text("\n".join(lines))
        results = formalera.verify(targets=targets, jobs=1, timeout=timeout, no_cache=True).results
        with ProcessPoolExecutor(1, _FORK) as apart:  # The interpreter patches Triton.
            checks = list(apart.map(_cross_checked, seeds, paths))
        for program, path, result, disagrees in zip(programs, paths, results, checks, strict=True):
            normal_halves = any("normal numbers" in assumption for assumption in result.assumptions)
            worst = Search(program, twin_of(program), normal_halves=normal_halves).worst(generations)
            why = "; ".join(f"{f.kind}: {f.message}" for f in result.findings) or result.reason or ""
            records.append(
                {
                    "mutant": str(program.seed),
                    "result": result.level or result.result,
                    "why": why.replace(f"{path}:", "line "),
                    "factor": result.bounds[0].factor if result.level == "PROVED" else None,
                    "normal_halves": normal_halves,
                    "seconds": result.seconds,
                    "disagrees": disagrees,
                    **worst._asdict(),
                }
            )
    return records


def _run(names: list[str], jobs: int, timeout: int, generations: int) -> Iterator[dict]:
    batches = [[*map(int, names[at : at + _BATCH])] for at in range(0, len(names), _BATCH)]
    with ProcessPoolExecutor(jobs, _FORK) as pool:
        for done, records in enumerate(pool.map(partial(_judge, timeout=timeout, generations=generations), batches), 1):
            print(f"{done} of {len(batches)} batches", file=sys.stderr)
            yield from records


def _listing(title: str, records: Sequence[dict], detail: str) -> None:
    """Not a table, so that it stays out of the docs."""
    print(f"\n{title}: {len(records)}")
    for record in records:
        program = generate(int(record["mutant"]))
        print(f"  {program.seed} {record['result']}, {record['ratio']:.3g} times the reference's bound", end="")
        print(f", factor {record['factor']}" if record["factor"] else "", *program.args)
        print(*(f"      {line}" for line in (*program.spellings, record[detail])), sep="\n")


def report(records: Sequence[dict], *, lists: bool) -> bool:
    """Returns whether every bound held, and every check of the oracle."""
    proved = [record for record in records if record["result"] == "PROVED"]
    shares, ratios = [r["ratio"] / r["factor"] for r in proved] or [0], [r["ratio"] for r in proved] or [0]
    exceeding = [record for record in proved if record["ratio"] > record["factor"]]
    suspects = [record for record in proved if record["ratio"] > HARM]
    odd = [record for record in records if any(record["disagrees"].values())]
    if lists:
        harmless = [record for record in records if record["result"] != "PROVED" and record["ratio"] <= HARM]
        _listing("Not proved, though the search found no harm", harmless, "why")
        _listing("The oracle fails a check", odd, "disagrees")
        _listing(f"Proved, and over {HARM} times the reference's bound", suspects, "shows")
    _listing("Over the proved bound", exceeding, "shows")

    def agreeing(check: str) -> str:
        made = [record["disagrees"][check] for record in records if check in record["disagrees"]]
        return f"{made.count(False)} of {len(made)}"

    def row(result: str) -> tuple[object, ...]:
        own = [record["ratio"] for record in records if record["result"] == result]
        return result, len(own), sum(ratio > HARM for ratio in own), own.count(math.inf)

    heading = "Result", "Programs", f"With an error over {HARM} times the reference's bound", "Of those, not finite"
    print(table(heading, map(row, ("PROVED", "FAILED", "UNKNOWN"))))
    rows = {
        "Proved programs whose error exceeds the proved bound": f"{len(exceeding)} of {len(proved)}",
        "Worst error / proved bound: median, greatest": f"{statistics.median(shares):.2g}, {max(shares):.2g}",
        "Worst error / reference's bound: median, greatest": f"{statistics.median(ratios):.2g}, {max(ratios):.3g}",
        "Proved factor, median": f"{statistics.median([record['factor'] for record in proved] or [0]):.3g}",
        "The oracle's exact values agree with torch": agreeing("torch"),
        "The twin agrees with Triton's interpreter": agreeing("interpreter"),
    }
    print(table(("Measure", "Result"), rows.items()))
    return not exceeding and not odd


def export(records: Sequence[dict], folder: Path, count: int) -> None:
    """Half of the sample are the programs that came nearest to their bounds, and the rest are spread evenly."""
    proved = sorted((r for r in records if r["result"] == "PROVED"), key=lambda r: -r["ratio"] / r["factor"])
    nearest, rest = proved[: count // 2], proved[count // 2 :]
    sample = [*nearest, *rest[:: max(1, len(rest) // (count - count // 2))]][:count]
    (folder / "floats").mkdir(parents=True, exist_ok=True)
    for name in _STANDALONE:
        shutil.copy(Path(__file__).with_name(f"{name}.py"), folder / "floats")
    for record in sample:
        written(generate(int(record["mutant"])), folder)
    (folder / "sample.json").write_text(json.dumps(sample))


def main() -> int:
    parser = options_of_a_run(__doc__, "float-programs", timeout=20)
    parser.add_argument("--generations", type=positive, default=18, help="of the search, at each length of a row (18)")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one program, and stop")
    parser.add_argument("--export", type=Path, metavar="FOLDER", help="write a sample of the proved programs for a GPU")
    parser.add_argument("--sample", type=positive, default=200, help="how many to export (200)")
    parser.add_argument("--no-witnesses", action="store_true", help="leave a loss in floats UNKNOWN, which is quicker")
    options = parser.parse_args()
    if options.show is not None:
        print(source(generate(options.show)), end="")
        return 0
    names = [str(options.seed + at) for at in range(options.count)]
    run = partial(_run, jobs=options.jobs, timeout=options.timeout, generations=options.generations)
    skipping = mock.patch.object(Refuter, "_refute_loss", return_value=False)
    with skipping if options.no_witnesses else contextlib.nullcontext():
        records = resumed(parser, options.results, names, warm_up, run)
    if options.export:
        export(records, options.export, options.sample)
    return int(not report(records, lists=not options.markdown))


if __name__ == "__main__":
    sys.exit(main())
