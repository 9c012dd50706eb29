"""The arguments and options that commands share, each with its help."""

from pathlib import Path
from typing import Annotated

import typer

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
Bounded = Annotated[bool, typer.Option("--bounded", help="Also pass a proof at some sizes only.")]
Eval = Annotated[bool, typer.Option("--eval", help="Put a KernelBench problem's modules in evaluation mode.")]
CopyWeights = Annotated[
    bool, typer.Option("--copy-weights", help="The harness copies Model's parameters into ModelNew.")
]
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
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="The GPU that kernels must build for. By default h100.")
]
Backward = Annotated[bool, typer.Option("--backward", help="Go on through the backward pass.")]
Script = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Run a script, and check its launches (analyze only).")
]
ScriptArgs = Annotated[list[str] | None, typer.Option(metavar="WORD", help="One argument for the script.")]
Domain = Annotated[
    list[str] | None, typer.Option(metavar="FILE.py", help="Load the plug-ins of a file, or of a module.")
]
Trust = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Let a proof rest on this loaded plug-in.")]
NoInstalled = Annotated[bool, typer.Option("--no-installed-domains", help="Skip the domains that packages register.")]
Nan = Annotated[bool, typer.Option("--nan", help="Also prove that a NaN input reaches what it does in the spec.")]
Dump = Annotated[bool, typer.Option("--dump", help="Show each domain's value at each line.")]
Proof = Annotated[bool, typer.Option("--proof", help="List the rules, isl queries and Z3 obligations behind a pass.")]
Repro = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a script that shows it on real Triton.")]
Size = Annotated[
    list[str] | None, typer.Option(metavar="T=16384,S=4096", help="Sizes to time at; each --size gives a row.")
]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write an SVG chart.")]
