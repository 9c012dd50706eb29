"""Confirms each witness in a folder that `cases.py --export` wrote. Needs only torch and Triton.

    python FOLDER/confirm.py [--jobs 8] [--anywhere]

A witness is confirmed if its script shows the fault with the compiled kernel, and at the same element torch's own
result is at least twice as near to the exact value as the kernel's.
"""

import argparse
import contextlib
import math
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
_CONFIRMED = "confirmed"


def _distance(value: float, exact: float) -> float:
    return 0 if value == exact else math.inf if math.isnan(value - exact) else abs(value - exact)


def confirm(name: str, anywhere: bool) -> str:
    script, path = runpy.run_path(str(FOLDER / f"repro_{name}.py")), str(FOLDER / f"{name}.py")
    case, torch = script["CASE"], script["torch"]
    case.update(path=path, module=None, reference=(path, None, "reference"))
    sys.argv[1:] = [] if anywhere else ["--gpu"]
    try:
        with contextlib.ExitStack() as modes:
            script["main"](modes)
    except SystemExit as status:
        if status.code != script["SHOWN"]:
            return "not shown"
    if case["check"] != "value":
        return _CONFIRMED
    callee = script["Callee"]("cuda" if torch.cuda.is_available() else "cpu")
    got, theirs = (
        script["tensors_in"](function(*callee.arguments(case["arguments"])))[case["position"]][case["element"]].item()
        for function in (callee.function, callee.reference())
    )
    exact = float(case["right"])
    is_worse = _distance(got, exact) > 2 * _distance(theirs, exact)
    return f"{_CONFIRMED if is_worse else 'torch is as far off'}: kernel {got:.9g}, torch {theirs:.9g}, exact {exact}"


def _outcome(name: str, anywhere: bool) -> str:
    if not (FOLDER / f"repro_{name}.py").exists():
        return "no witness"
    command = [sys.executable, __file__, "--one", name, *(["--anywhere"] if anywhere else [])]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = (done.stderr if done.returncode else done.stdout).splitlines()
    return lines[-1] if lines[-1].startswith(_CONFIRMED) else "; ".join(lines[:-3:-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--anywhere", action="store_true", help="use Triton's interpreter if there is no GPU")
    parser.add_argument("--one", metavar="NAME", help="only this case, in full")
    options = parser.parse_args()
    if options.one:
        print(confirm(options.one, options.anywhere))
        return
    names = sorted(path.stem for path in FOLDER.glob("*.py") if not path.stem.startswith(("repro_", "confirm")))
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = list(pool.map(lambda name: _outcome(name, options.anywhere), names))
    print(*(f"{name:24}{outcome}" for name, outcome in zip(names, outcomes, strict=True)), sep="\n")
    print(f"{sum(outcome.startswith(_CONFIRMED) for outcome in outcomes)} of {len(names)} faulty cases are confirmed")


if __name__ == "__main__":
    main()
