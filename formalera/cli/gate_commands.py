"""`formalera gate` and `formalera serve`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from formalera.cli.complaints import plain_warnings
from formalera.runtime.errors import UsageError

_Jobs = Annotated[int | None, typer.Option(metavar="N", help="Workers. By default one a core, up to 8.")]
_Timeout = Annotated[float | None, typer.Option(metavar="SECONDS", help="The limit for each rollout. By default 60.")]
_Bounded = Annotated[bool | None, typer.Option("--bounded", help="Also reward a proof at some sizes only.")]
_Backend = Annotated[str | None, typer.Option(metavar="NAME", help="local (the default) or ray.")]
_Device = Annotated[str | None, typer.Option(metavar="NAME", help="The GPU to build for. By default h100.")]
_NoCache = Annotated[bool, typer.Option("--no-cache", help="Neither use nor keep verdicts on disk.")]
_Unconfined = Annotated[bool, typer.Option("--unconfined", help="Go on without seccomp or Landlock.")]
_TokenFile = Annotated[str | None, typer.Option(metavar="FILE", help="Has the token, in place of FORMALERA_TOKEN.")]
_SERVER_PACKAGES = ("starlette", "uvicorn", "prometheus_client")


def gate(
    file: Annotated[str, typer.Argument(metavar="FILE.jsonl", help="A rollout a line; - for standard input.")],
    check_tasks: Annotated[
        bool, typer.Option("--check-tasks", help="Score nothing, and say which tasks can never be rewarded.")
    ] = False,
    jobs: _Jobs = None,
    timeout: _Timeout = None,
    bounded: _Bounded = None,
    backend: _Backend = None,
    device: _Device = None,
    no_cache: _NoCache = False,
    unconfined: _Unconfined = False,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Have a `formalera serve` score them.")
    ] = None,
    token_file: _TokenFile = None,
    patience: Annotated[float | None, typer.Option(metavar="SECONDS", help="For a server that scores nothing.")] = None,
) -> None:
    """Score untrusted rollouts: a JSON object a line in, and one out, in order. Run it again to resume."""
    from formalera.gate.client import cache, lines
    from formalera.gate.client.gate import Gate
    from formalera.gate.messages import GateUnavailable

    if no_cache and url is not None:
        raise UsageError("a client cannot set --no-cache: that is for `formalera serve` to decide")
    with (
        plain_warnings(),
        lines.opened(file) as data,
        Gate(
            jobs,
            timeout=timeout,
            bounded=bounded,
            cache=None if no_cache or url is not None else cache.default_folder(),
            device=device,
            backend=backend,
            unconfined=unconfined,
            url=url,
            token_file=token_file,
            patience=patience,
        ) as opened,
    ):
        try:
            counts = (lines.check_tasks if check_tasks else lines.score)(opened, data, sys.stdout)
        except GateUnavailable as error:
            raise UsageError(str(error)) from None
    statuses = lines.TASK_STATUS if check_tasks else lines.STATUS
    print(" · ".join(f"{counts[name]} {name.lower()}" for name in statuses), file=sys.stderr)
    raise typer.Exit(next((status for name, status in reversed(statuses.items()) if counts[name]), 0))


def serve(
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8642,
    token_file: _TokenFile = None,
    certificate: Annotated[Path | None, typer.Option(metavar="FILE", help="Serve HTTPS with this PEM chain.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="The certificate's private key.")] = None,
    queue: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Rollouts that may wait. By default 64 a worker.")
    ] = None,
    max_request: Annotated[int, typer.Option(metavar="MIB", min=1, help="The largest body of a request.")] = 16,
    jobs: _Jobs = None,
    timeout: _Timeout = None,
    bounded: _Bounded = None,
    backend: _Backend = None,
    device: _Device = None,
    cache: Annotated[Path | None, typer.Option(metavar="FOLDER", help="By default ~/.cache/formalera.")] = None,
    no_cache: _NoCache = False,
    unconfined: _Unconfined = False,
) -> None:
    """Serve one gate over HTTP, for every reward process of a cluster."""
    from formalera.gate.client.cache import default_folder

    try:
        from formalera.gate.server import running
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in _SERVER_PACKAGES:
            raise
        raise UsageError(
            f'serving needs {package}: install the `serve` extra, as by `pip install ".[serve]"`'
        ) from None

    if cache and no_cache:
        raise UsageError("give --cache or --no-cache, not both")
    with plain_warnings():
        options: dict[str, Any] = {"timeout": timeout, "bounded": bounded, "backend": backend, "device": device}
        options |= {"workers": jobs, "cache": None if no_cache else cache or default_folder(), "unconfined": unconfined}
        door = running.Endpoint(host, port, token_file, certificate, key)
        running.serve(door, queue, max_request << 20, {k: value for k, value in options.items() if value is not None})


def rules(
    allow_torch: Annotated[str, typer.Option(metavar="NAMES", help="As in the task, such as conv,matmul.")] = "",
    min_kernel_share: Annotated[float, typer.Option(metavar="SHARE", min=0, max=1, help="As in the task.")] = 0,
) -> None:
    """Print the gate's rules, as text for a prompt."""
    from formalera.frontends import operators_named
    from formalera.gate.screen.rules import as_text
    from formalera.targets.options import torch_names

    try:
        operators_named(names := torch_names(allow_torch))
    except KeyError as error:
        raise UsageError(f"--allow-torch: {error.args[0]}") from None
    print(as_text(names, min_kernel_share))
