"""Reruns the suites that need no GPU, or a folder of your own cases. docs/benchmarks.md has the details.

python benchmarks/run.py --list                           the suites, and what each needs
python benchmarks/run.py proof scaling --write            runs two, and writes their tables in docs/
python benchmarks/run.py --cases FOLDER --domain FILE     your cases, with and without your domain
"""

import argparse
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from common import MISSED, new_parser, positive, table

HERE = Path(__file__).resolve().parent
DOCS = HERE.parent / "docs"


class Checkout(NamedTuple):
    source: str
    pattern: str
    size: int  # How many files match in the whole of it.


class Suite(NamedTuple):
    """A script that prints Markdown tables, and exits 0 if they can be trusted."""

    name: str
    time: str  # Roughly, with one job.
    command: str
    size: str = ""  # The options that the figures depend on, which are printed under them.
    regions: tuple[str | None, ...] = ()  # One for each table, or None to leave it out. By default one holds them all.
    takes: tuple[str, ...] = ()  # Which of --jobs, --results and --unconfined.
    packages: tuple[str, ...] = ()
    checkout: Checkout | None = None  # Given by the option --NAME.

    @property
    def written(self) -> list[str]:
        return list(filter(None, self.regions or [self.name]))


_KERNELBENCH = Checkout("ScalingIntelligence/KernelBench at 423217d", "KernelBench/level[12]/*.py", 200)
_PAIRS = Checkout("Laurawly/kernelagent-artifacts at 14ed07a", "L[12]/*/kernel_code.py", 23)
_RELEASE = Checkout("Formalera at 3bd5649", "tests/cases/*/*.py", 91)
_FIELD = Checkout("Alisehen/LLMKernel", "KernelBench/level[123]/*.py", 250)
_FLASHINFER = Checkout("flashinfer-ai/flashinfer-bench at ecafa9c2", "flashinfer_trace/definitions/*/*.json", 156)
_SOL = Checkout("NVIDIA/SOL-ExecBench at 8d2237d", "examples/triton/*/solution*.json", 3)
_PRODUCTION = Checkout(
    "each library, as docs/libraries.md lists them", "triton/python/tutorials/06-fused-attention.py", 1
)
_SOUNDNESS = {"takes": ("--jobs", "--results"), "packages": ("triton==3.9.*",)}
SUITES = (
    Suite("proof", "1 min", "speed/proof_speed.py --allow-misses"),
    Suite("scaling", "1 min", "speed/scaling.py --allow-misses"),
    Suite("gate-speed", "2 min", "gate_speed.py --seconds 120", takes=("--unconfined",)),
    Suite("cases", "5 min", "speed/cases.py --allow-misses"),
    Suite("release", "10 min", "speed/release.py --allow-misses", checkout=_RELEASE),
    Suite("starved", "3 min", "speed/starved.py", takes=("--unconfined",)),
    Suite("sweep", "10 min", "soundness/sweep.py", takes=("--jobs",), packages=("pytest-xdist",)),
    Suite("inductor", "5 min", "inductor/run.py", "--timeout 60", takes=("--jobs",)),
    Suite("gate-soak", "5 min", "gate/soak.py", takes=("--unconfined",)),
    Suite("gate-soak-ray", "5 min", "gate/soak.py --backend ray", takes=("--unconfined",), packages=("ray",)),
    Suite("gate-served", "10 min", "gate/served.py", takes=("--unconfined",), packages=("starlette", "uvicorn")),
    Suite(
        "tilelens",
        "2 min",
        "speed/beside_tilelens.py --allow-misses",
        regions=("tilelens", "tilelens-faults"),
        packages=("tilelens==3.1.1", "triton==3.8.0"),
    ),
    Suite(
        "libraries",
        "15 min",
        "libraries/run.py",
        "--timeout 100",
        regions=("libraries", None, "libraries-undecided"),  # The table of faults needs a GPU.
        takes=("--jobs",),
        packages=("liger-kernel==0.8.7", "fla-core==0.6.2"),
    ),
    Suite("production", "20 min", "production/run.py", "--cpu 300", takes=("--jobs",), checkout=_PRODUCTION),
    Suite("float-cases", "5 min", "floats/cases.py --allow-misses", takes=("--jobs",)),
    Suite("float-bounds", "30 min", "floats/bounds.py --markdown", "--count 2000 --seed 0", **_SOUNDNESS),
    Suite("builds", "1 hour", "soundness/builds.py", "--count 200 --seed 1", takes=("--jobs",)),
    Suite("kernelbench", "10 min", "kernelbench.py", checkout=_KERNELBENCH),
    Suite("llm-pairs", "10 min", "llm_pairs.py", "--timeout 120", checkout=_PAIRS),
    Suite("field", "30 min", "field.py", takes=("--unconfined",), checkout=_FIELD),
    Suite("flashinfer", "5 min", "task_formats.py", "--timeout 60", checkout=_FLASHINFER),
    Suite("sol-execbench", "1 min", "task_formats.py", "--timeout 60", checkout=_SOL),
    Suite("mutants", "hours", "soundness/run.py --markdown", "--count 5000 --seed 2", **_SOUNDNESS),
    Suite("generated", "hours", "generated/run.py --markdown", "--count 5000 --seed 1", **_SOUNDNESS),
)


class Failure(Exception):
    """Why a suite's tables are not written."""


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def _is_installed(requirement: str) -> bool:
    package, _, wanted = requirement.partition("==")
    return fnmatch(_version(package), wanted or "?*")


def _files(suite: Suite, options: argparse.Namespace) -> int:
    path = getattr(options, suite.name)
    return len(list(path.glob(suite.checkout.pattern))) if path else 0


def lacking(suite: Suite, options: argparse.Namespace) -> str:
    """How to supply what is absent."""
    if absent := [requirement for requirement in suite.packages if not _is_installed(requirement)]:
        clashes = any(_version(requirement.partition("==")[0]) for requirement in absent)
        return f"pip install {shlex.join(absent)}" + (", in a separate environment" if clashes else "")
    if suite.checkout and not _files(suite, options):
        return f"--{suite.name} PATH, a checkout of {suite.checkout.source} that has {suite.checkout.pattern}"
    return ""


def _region(name: str) -> re.Pattern[str]:
    return re.compile(rf"^(<!-- table: {re.escape(name)} -->\n)(?:(?!<!-- table:).*\n)*?(?=<!-- end -->)", re.MULTILINE)


def page_of(region: str) -> Path:
    pages = [page for page in DOCS.glob("*.md") for _ in _region(region).finditer(page.read_text("utf-8"))]
    if len(pages) != 1:
        raise Failure(f"{DOCS} needs one `<!-- table: {region} -->` with its `<!-- end -->`, and has {len(pages)}")
    return pages[0]


def write(region: str, text: str) -> None:
    page = page_of(region)
    page.write_text(_region(region).sub(lambda found: f"{found[1]}{text}\n", page.read_text("utf-8")), "utf-8")


def _caption(settings: Sequence[str]) -> str:
    versions = platform.python_version(), _version("torch"), _version("triton")
    python, torch, triton = (".".join(version.split(".")[:2]) for version in versions)
    given = f" with `{' '.join(settings)}`" if settings else ""
    cores = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    return f"Measured{given} on {cores}, with Python {python}, torch {torch} and Triton {triton}."


def _tables_of(command: Sequence[str], folder: str) -> list[str]:
    """What else it prints is its progress, which goes to standard error."""
    environment, printed = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}, ""
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in process.stdout:
            printed += line
            if not line.startswith("|"):
                sys.stderr.write(line)
    tables = re.findall(r"^\|.*(?:\n\|.*)+", printed, re.MULTILINE)
    if process.returncode:
        print(*tables, sep="\n\n", file=sys.stderr)
        raise Failure(f"it exited with status {process.returncode}")
    return tables


def measure(suite: Suite, options: argparse.Namespace) -> dict[str, str]:
    """The text of each region."""
    script, *arguments = suite.command.split()
    settings = (["--jobs", str(options.jobs)] if "--jobs" in suite.takes else []) + suite.size.split()
    if "--unconfined" in suite.takes and options.unconfined:
        settings.append("--unconfined")
    if suite.checkout:
        arguments.append(str(getattr(options, suite.name).resolve()))
    with tempfile.TemporaryDirectory() as scratch:
        if "--results" in suite.takes:  # Always given: by default the script would resume some earlier run.
            arguments += ["--results", str(Path(options.results or scratch, f"{suite.name}.jsonl").resolve())]
        tables = _tables_of([sys.executable, str(HERE / script), *arguments, *settings], scratch)
    if not tables or (suite.regions and len(tables) != len(suite.regions)):
        raise Failure(f"it printed {len(tables)} tables, not {len(suite.regions) or 1}")
    texts = dict(zip(suite.regions, tables, strict=True)) if suite.regions else {suite.name: "\n\n".join(tables)}
    texts[suite.written[0]] += f"\n\n{_caption(settings)}"
    return {region: texts[region] for region in suite.written}


def _run(suite: Suite, options: argparse.Namespace) -> str:
    print(f"== {suite.name} ({suite.time})", file=sys.stderr)
    texts = measure(suite, options)
    print(f"## {suite.name}", *texts.values(), sep="\n\n", end="\n\n", flush=True)
    outcome = "ran, and missed a target" if any(MISSED in text for text in texts.values()) else "ran"
    if not options.write:
        return outcome
    if suite.checkout and (size := _files(suite, options)) != suite.checkout.size:
        raise Failure(f"the checkout has {size} problems, and the docs are of {suite.checkout.size}")
    for region, text in texts.items():
        write(region, text)
    return f"{outcome}; written to docs/{page_of(suite.written[0]).name}"


def _run_suites(suites: Sequence[Suite], options: argparse.Namespace) -> bool:
    """Returns whether all went well. A skip counts against that only if the suite was named."""
    summary, well = [], True
    for suite in suites:
        if needed := lacking(suite, options):
            summary.append(f"{suite.name}: skipped; it needs {needed}")
            well &= not options.suites
            continue
        try:
            summary.append(f"{suite.name}: {_run(suite, options)}")
        except (Failure, OSError) as error:
            summary.append(f"{suite.name}: FAILED{', and is not written' if options.write else ''}: {error}")
            well = False
    print(*summary, sep="\n")
    return well


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="by default all, which takes hours")
    parser.add_argument("--list", action="store_true", help="show the suites, and run nothing")
    parser.add_argument("--write", action="store_true", help="replace the tables in docs/")
    parser.add_argument("--jobs", type=positive, default=1, metavar="N", help="processes at a time, where allowed (1)")
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="where mutants and generated resume from")
    parser.add_argument("--unconfined", action="store_true", help="run the gate without seccomp or Landlock")
    for suite in (suite for suite in SUITES if suite.checkout):
        what = f"a checkout of {suite.checkout.source}"
        parser.add_argument(f"--{suite.name}", dest=suite.name, type=Path, metavar="PATH", help=what)
    own = parser.add_argument_group("your own cases and domains, in place of the suites")
    own.add_argument("--cases", type=Path, metavar="FOLDER", help="in the format of tests/cases, which is the default")
    own.add_argument("--domain", action="append", default=[], metavar="FILE", help="verify with it, and without")
    own.add_argument("--timeout", type=positive, metavar="SECONDS", help="for each case (120)")
    return parser


def _run_cases(parser: argparse.ArgumentParser, options: argparse.Namespace) -> bool:
    import labelled  # The suites' parent stays small: a child's peak memory starts from its parent's.

    if options.suites or options.write or options.list or options.results:
        parser.error("--cases and --domain take no SUITE, --write, --list or --results")
    try:
        return labelled.compare(options.cases or labelled.SHIPPED, options.domain, options.jobs, options.timeout or 120)
    except (labelled.UsageError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    if not _version("formalera"):
        parser.error("this Python has no Formalera; run scripts/setup, and use .venv/bin/python")
    if options.cases or options.domain:
        return int(not _run_cases(parser, options))
    if options.timeout:
        parser.error("--timeout is for --cases and --domain; a suite has its own")
    names = [suite.name for suite in SUITES]
    for name in (name for name in options.suites if name not in names):
        parser.error(f"there is no suite {name!r}; the suites are {', '.join(names)}")
    suites = [suite for suite in SUITES if suite.name in (options.suites or names)]
    if options.list:
        rows = ([suite.name, suite.time, suite.command.split()[0], lacking(suite, options)] for suite in suites)
        print(table(["Suite", "Takes", "Script", "Still needs"], rows).strip())
        return 0
    try:  # Before the run, so that a slip does not cost its results.
        for region in (region for suite in suites if options.write for region in suite.written):
            page_of(region)
        if options.results:
            options.results.mkdir(parents=True, exist_ok=True)
    except (Failure, OSError) as error:
        parser.error(str(error))
    return int(not _run_suites(suites, options))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
