"""Searches again with the compiled kernels, in a folder that `bounds.py --export` wrote. Needs only torch and Triton.

    python FOLDER/floats/on_gpu.py [--jobs 8] [--generations 60]

Exits 1 if an error exceeds a proved bound.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path[0] = str(FOLDER := Path(__file__).resolve().parents[1])

import torch  # noqa: E402

from floats.programs import generate  # noqa: E402
from floats.real import loaded, on_arrays  # noqa: E402
from floats.search import Search  # noqa: E402
from floats.sources import source  # noqa: E402


def _searched(record: dict, generations: int, device: str) -> dict:
    torch.set_num_threads(1)
    program = generate(int(record["mutant"]))
    path = FOLDER / f"program_{program.seed}.py"
    if path.read_text() != source(program):
        raise RuntimeError(f"{path} is not what its seed generates here")
    kernel = on_arrays(loaded(path).run, program, device)
    worst = Search(program, kernel, normal_halves=record["normal_halves"]).worst(generations, record["inputs"])
    return record | {"on_cpu": record["ratio"]} | worst._asdict()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--generations", type=int, default=60)
    parser.add_argument("--device", default="cuda", help="or cpu, with TRITON_INTERPRET=1")
    parser.add_argument("--results", type=Path, default=FOLDER / "on_gpu.json", help="where the worst inputs go")
    options = parser.parse_args()
    search = partial(_searched, generations=options.generations, device=options.device)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        records = list(pool.map(search, json.loads((FOLDER / "sample.json").read_text())))
    options.results.write_text(json.dumps(records))
    records.sort(key=lambda record: -record["ratio"] / record["factor"])
    exceeding = sum(record["ratio"] > record["factor"] for record in records)
    for record in records[: exceeding + 10]:
        print("{mutant}: factor {factor}, reached {ratio:.3g} ({on_cpu:.3g} on the CPU) at {shows}".format(**record))
    shares = [record["ratio"] / record["factor"] for record in records]
    print(f"{exceeding} of {len(records)} exceed the proved bound")
    print(f"Worst error / proved bound: median {statistics.median(shares):.2g}, greatest {max(shares):.2g}")
    print(f"Worst error / reference's bound: greatest {max(record['ratio'] for record in records):.3g}")
    return int(exceeding > 0)


if __name__ == "__main__":
    sys.exit(main())
