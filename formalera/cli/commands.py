"""The command line. Each command imports what it needs, so that only a check waits for torch."""

import io
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from formalera.cli import flags, gate_commands
from formalera.cli.complaints import complain
from formalera.cli.flags import DEFAULT_TIMEOUT
from formalera.cli.progress_bar import progress_bar
from formalera.runtime import files
from formalera.runtime.errors import DEBUG, UsageError, internal
from formalera.targets.options import DEFAULT_DEVICE, OPTIONS, Options

_EXIT_STATUS = {"PASSED": 0, "ACCEPTED": 0, "FAILED": 1, "UNKNOWN": 3}
_USAGE_ERROR = 2
_FOR_BENCH = [name for name, option in OPTIONS.items() if option.scope == "call" and name != "backward"]
_FOR_BENCH += ["bounded", "targets", "timeout", "jobs", "no_cache"]

# Spec ids and shapes are full of square brackets, which rich would take for markup.
app = typer.Typer(
    help="Proves Triton kernels safe and correct for every size, with no GPU, or shows the smallest failing input."
    "\n\nExit status: 0 all passed, 1 any failed, 2 usage error, 3 none failed but some unknown.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
spec_app = typer.Typer(help="The spec library.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(spec_app, name="spec")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        try:
            print(f"formalera {metadata.version('formalera')}")
        except metadata.PackageNotFoundError:
            print("formalera (a checkout that is not installed)")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def _check(
    options: Options,
    target: flags.Targets = None,
    json: flags.Json = False,
    sarif: flags.Sarif = None,
    html: flags.Html = None,
) -> None:
    from formalera.api import functions
    from formalera.reports import terminal
    from formalera.reports.html import page
    from formalera.reports.sarif import document

    wanted = [("--sarif", sarif, document), ("--html", html, page)]
    outputs = [(option, path, render) for option, path, render in wanted if path is not None]
    files.check_distinct({"--baseline": options.baseline, "--sarif": sarif, "--html": html})
    for option, path, _ in outputs:
        files.check_report(path, option)
    with progress_bar() as progress:
        report, problems = functions.check(target or (), options, progress)
    _print(report.to_json() if json else terminal.report(report), problems)
    for option, path, render in outputs:
        files.write_report(path, option, render(report))
    raise typer.Exit(_EXIT_STATUS[report.result])


_analyze, _verify = flags.with_options(verifying=False)(_check), flags.with_options()(_check)
app.command("analyze", help="Check memory safety, overflow and races. Needs no spec.")(_analyze)
app.command("verify", help="Analyze, and prove equal to a spec or reference.")(_verify)


@app.command()
def explain(
    finding: Annotated[str, typer.Argument(metavar="ID", help="Such as F-0001.")], repro: flags.Repro = None
) -> None:
    """Show one finding in full."""
    from formalera.reports import terminal
    from formalera.runtime import store

    match = re.fullmatch(r"(?:[Ff]-?)?([0-9]{1,18})", finding.strip())
    if match is None:
        raise UsageError(f"{finding!r} is not the id of a finding, such as F-0001")
    number = int(match[1])
    name, record = store.finding_id(number), store.Store(Path.cwd()).finding(number)
    if repro is not None:
        from formalera.reports.repro import script as repro_script

        repro_script.write_script(repro, name, record)
    _print(terminal.explanation(name, record))


@app.command(context_settings={"ignore_unknown_options": True})
def init(
    words: Annotated[list[str] | None, typer.Argument(metavar="[PYTEST ARGUMENTS]", help="Which tests to run.")] = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="It must not exist.")] = Path("formalera.toml"),
    device: Annotated[str, typer.Option(metavar="NAME", help="What device queries answer.")] = DEFAULT_DEVICE,
) -> None:
    """Draft a targets file from the calls that your tests make."""
    files.check_absent(output)
    if find_spec("pytest") is None:
        raise UsageError("init runs your tests, so it needs pytest")
    from formalera.cli.recorded import init
    from formalera.frontends import DEVICES

    if device.lower() not in DEVICES:
        raise UsageError(f"there is no device {device!r}; the devices are {', '.join(DEVICES)}")
    print(init.run(words or (), output, device.lower()))


app.command("gate")(gate_commands.gate)
app.command("serve")(gate_commands.serve)
app.command("rules")(gate_commands.rules)


@app.command("conformance")
@flags.with_options("reals", "tolerance", "allow_tf32", "bounded", "device", "timeout", "jobs", "no_cache")
def conformance(
    options: Options,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="Such as Qwen/Qwen3.8-27B@1.0, or a spec file.")],
    paths: Annotated[list[str], typer.Argument(metavar="PATH", help="A file or folder of marked functions.")],
    json: flags.Json = False,
) -> None:
    """Show which kernel is proved to implement each node of a model, and prove the code that chains them."""
    from formalera.api import conformance

    with progress_bar() as progress:
        coverage, problems = conformance.check(model, paths, options, progress)
    _print(coverage.to_json() if json else coverage.lines(), problems)
    raise typer.Exit(_EXIT_STATUS[coverage.result])


@app.command("bench")
@flags.with_options(*_FOR_BENCH)
def bench(
    options: Options,
    target: flags.Targets = None,
    size: flags.Size = None,
    plot: flags.Plot = None,
    json: flags.Json = False,
) -> None:
    """Show each kernel's verdict and its speed on this machine's GPU."""
    from formalera.api import functions
    from formalera.cli import bench

    with progress_bar() as progress:
        check = partial(functions.check, target or (), options, progress, keep=True)
        table, problems = bench.run(check, size or (), options.timeout or math.inf, plot)
    _print(table.to_json() if json else table.lines(), problems)
    raise typer.Exit(_EXIT_STATUS[table.result])


_SpecTimeout = Annotated[float, typer.Option(metavar="SECONDS", help="The limit for a spec file to load.")]


@spec_app.command("list")
def list_specs(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="Only this model, or a spec file.")] = None,
    timeout: _SpecTimeout = DEFAULT_TIMEOUT,
) -> None:
    """List the id of every spec."""
    from formalera import specs

    with _naming_specs(), specs.limited(timeout):
        print("\n".join(specs.spec_ids(model)))


@spec_app.command("from-config")
def spec_from_config(
    config: Annotated[Path, typer.Argument(metavar="config.json", help="A Hugging Face model's configuration.")],
) -> None:
    """Print a spec file for a model of a supported architecture."""
    from formalera import specs

    with _naming_specs():
        print(specs.from_config(config), end="")


@spec_app.command("show")
def show_spec(
    spec: Annotated[str, typer.Argument(metavar="ID", help="From `formalera spec list`.")],
    timeout: _SpecTimeout = DEFAULT_TIMEOUT,
) -> None:
    """Show a spec's definition as maths."""
    from formalera import specs

    with _naming_specs(), specs.limited(timeout):
        print(specs.describe(spec))


@contextmanager
def _naming_specs() -> Iterator[None]:
    from formalera import specs

    try:
        yield
    except specs.UnknownSpec as error:
        raise UsageError(str(error)) from None


def _print(output: str | Iterable[Text], warnings: Iterable[str] = ()) -> None:
    if isinstance(output, str):
        print(output)
    else:
        Console(soft_wrap=True).print(Text("\n").join(output))
    for warning in warnings:
        complain("warning", warning)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every terminal has the table's rule.
    try:
        app(prog_name="theformalera" if Path(sys.argv[0]).name == "theformalera" else "formalera")
    except UsageError as error:
        complain("error", str(error))
        sys.exit(_USAGE_ERROR)
    except Exception as error:  # Python's own status for it, 1, would read as FAILED.
        if os.environ.get(DEBUG):
            raise
        complain("error", internal(error))
        sys.exit(_EXIT_STATUS["UNKNOWN"])
