"""The command line. Each command imports what it needs, so that only a check waits for torch."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from formalera._errors import DEBUG, UsageError, internal

DEFAULT_TIMEOUT = 120.0
_EXIT_STATUS = {"PASSED": 0, "ACCEPTED": 0, "FAILED": 1, "UNKNOWN": 3}
_USAGE_ERROR = 2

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

Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="TARGET",
        help="A file or folder (every marked function), file.py::function or package.module::function.",
        show_default=False,
    ),
]
Spec = Annotated[str | None, typer.Option(metavar="ID", help="A spec from `formalera spec list`.")]
Reference = Annotated[
    str | None,
    typer.Option(metavar="FILE[::function]", help="A PyTorch function, or a KernelBench problem."),
]
AllowTorch = Annotated[
    str | None, typer.Option(metavar="NAMES", help="The only arithmetic that may stay in torch: conv,matmul.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Pass nothing that lists an assumption or a warning.")]
Eval = Annotated[bool, typer.Option("--eval", help="Put a KernelBench problem's modules in evaluation mode.")]
Args = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="A parameter that no spec supplies: 'x=bf16[T,5120]', eps=1e-6."),
]
Where = Annotated[
    list[str] | None,
    typer.Option(metavar="CONDITION", help="Narrows the sizes: 'T <= 4096', 'N % 16 == 0', 'D in {64,128}'."),
]
Mutates = Annotated[list[str] | None, typer.Option(metavar="NAME", help="An input that the function may overwrite.")]
TargetsFile = Annotated[
    str | None, typer.Option(metavar="FILE.toml", help="Many targets, a table each. With no TARGET: formalera.toml.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", help="The limit for each target; inf for none.")]
Jobs = Annotated[int | None, typer.Option(metavar="N", help="Targets at a time. By default one a core, up to 8.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Skip cached verdicts. Findings are still stored.")]
Baseline = Annotated[Path | None, typer.Option(metavar="FILE", help="Accepted findings, which do not fail the run.")]
UpdateBaseline = Annotated[
    bool, typer.Option("--update-baseline", help="Accept this run's findings: write them to the --baseline file.")
]
Sarif = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write SARIF 2.1.0, for code scanning.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page with the source and pictures.")]
Device = Annotated[str | None, typer.Option(metavar="NAME", help="What device queries answer as. By default h100.")]
Backward = Annotated[bool, typer.Option("--backward", help="Go on through the backward pass.")]
Script = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Run a script, and check its launches (analyze only).")
]
ScriptArgs = Annotated[list[str] | None, typer.Option(metavar="WORD", help="One argument for the script.")]
Repro = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a script that shows it on real Triton.")]


def _checker(verifying: bool) -> Callable[..., None]:
    def command(
        target: Targets = None,
        spec: Spec = None,
        reference: Reference = None,
        arg: Args = None,
        where: Where = None,
        mutates: Mutates = None,
        backward: Backward = False,
        allow_torch: AllowTorch = None,
        strict: Strict = False,
        eval: Eval = False,
        device: Device = None,
        script: Script = None,
        script_arg: ScriptArgs = None,
        targets: TargetsFile = None,
        json: Json = False,
        timeout: Timeout = DEFAULT_TIMEOUT,
        jobs: Jobs = None,
        no_cache: NoCache = False,
        baseline: Baseline = None,
        update_baseline: UpdateBaseline = False,
        sarif: Sarif = None,
        html: Html = None,
    ) -> None:
        from formalera import _api, _files, _html, _progress, _sarif, _text

        wanted = [("--sarif", sarif, _sarif.document), ("--html", html, _html.page)]
        files = [(option, path, render) for option, path, render in wanted if path is not None]
        for option, path, _ in files:
            _files.check_report(path, option)
        given = target or (), spec, arg or (), where or (), mutates or (), targets, timeout, jobs, no_cache, baseline
        with _progress.progress_bar() as progress:
            report, problems = _api.check(
                verifying,
                *given,
                device,
                backward=backward,
                script=script,
                script_args=script_arg or (),
                reference=reference,
                allow_torch=allow_torch,
                strict=strict,
                eval=eval,
                update_baseline=update_baseline,
                progress=progress,
            )
        if json:
            print(report.to_json())
        else:
            _show(_text.report(report))
        for problem in problems:
            _complain("warning", problem)
        for _, path, render in files:
            _files.write(path, render(report))
        raise typer.Exit(_EXIT_STATUS[report.result])

    return command


app.command("analyze", help="Check memory safety, overflow and races. Needs no spec.")(_checker(verifying=False))
app.command("verify", help="Analyze, and prove equal to a spec or reference.")(_checker(verifying=True))


@app.command()
def explain(finding: Annotated[str, typer.Argument(metavar="ID", help="Such as F-0001.")], repro: Repro = None) -> None:
    """Show one finding in full."""
    from formalera import _store, _text

    match = re.fullmatch(r"(?:[Ff]-?)?([0-9]{1,18})", finding.strip())
    if match is None:
        raise UsageError(f"{finding!r} is not the id of a finding, such as F-0001")
    number = int(match[1])
    name, record = _store.finding_id(number), _store.Store(Path.cwd()).finding(number)
    if repro is not None:
        from formalera import _repro

        _repro.write_script(repro, name, record)
    _show(_text.explanation(name, record))


@app.command()
def gate(
    file: Annotated[str, typer.Argument(metavar="FILE.jsonl", help="A rollout a line; - for standard input.")],
    jobs: Annotated[int | None, typer.Option(metavar="N", help="Workers. By default one a core, up to 8.")] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="The limit for each rollout.")] = 60.0,
    bounded: Annotated[bool, typer.Option("--bounded", help="Also reward a proof at some sizes only.")] = False,
    backend: Annotated[str, typer.Option(metavar="NAME", help="local or ray.")] = "local",
    device: Device = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Neither use nor keep verdicts on disk.")] = False,
) -> None:
    """Score untrusted rollouts: a JSON object a line in, and one out, in order. Run it again to resume."""
    from formalera._gate import lines
    from formalera._gate.gate import Gate

    cache = None if no_cache else ".formalera"
    with (
        lines.opened(file) as data,
        Gate(jobs, timeout=timeout, bounded=bounded, cache=cache, device=device or "h100", backend=backend) as opened,
    ):
        counts = lines.score(opened, data, sys.stdout)
    print(" · ".join(f"{counts[name]} {name.lower()}" for name in lines.STATUS), file=sys.stderr)
    raise typer.Exit(next((status for name, status in reversed(lines.STATUS.items()) if counts[name]), 0))


@spec_app.command("list")
def list_specs() -> None:
    """List the id of every spec."""
    from formalera import specs

    print("\n".join(specs.spec_ids()))


@spec_app.command("show")
def show_spec(spec: Annotated[str, typer.Argument(metavar="ID", help="From `formalera spec list`.")]) -> None:
    """Show a spec's definition as maths."""
    from formalera import specs

    try:
        print(specs.describe(spec))
    except specs.UnknownSpec as error:
        raise UsageError(str(error)) from None


def _show(lines: Iterable[Text]) -> None:
    Console(soft_wrap=True).print(Text("\n").join(lines))


def _complain(severity: str, message: str) -> None:
    from formalera._text import printable

    print(f"{severity}: {printable(message)}", file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every terminal has the table's rule.
    try:
        app(prog_name="theformalera" if Path(sys.argv[0]).name == "theformalera" else "formalera")
    except UsageError as error:
        _complain("error", str(error))
        sys.exit(_USAGE_ERROR)
    except Exception as error:  # Python's own status for it, 1, would read as FAILED.
        if os.environ.get(DEBUG):
            raise
        _complain("error", internal(error))
        sys.exit(_EXIT_STATUS["UNKNOWN"])
