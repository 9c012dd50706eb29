"""The flags that commands share. Those of a check are made from the fields of `Options`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from formalera.targets.options import OPTIONS, read_options

DEFAULT_TIMEOUT = 120.0

Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="TARGET",
        help="A file or folder (every marked function), file.py::function or package.module::function.",
        show_default=False,
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]
Sarif = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write SARIF 2.1.0, for code scanning.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page with the source and pictures.")]
Repro = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a script that shows it on real Triton.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write an SVG chart.")]
Size = Annotated[
    list[str] | None, typer.Option(metavar="T=16384,S=4096", help="Sizes to time at; each --size gives a row.")
]


def _flag(name: str) -> Any:
    """The annotation that makes typer read a field of `Options`."""
    option = OPTIONS[name]
    word, _, metavar = option.usage.partition(" ")
    return Annotated[option.type.typed | None, typer.Option(word, metavar=metavar or None, help=option.help)]


def with_options(*names: str, verifying: bool = True) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command a flag for each of these fields, or for all. It gets them together, as `options`."""
    names = names or tuple(OPTIONS)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def wrapper(**given: Any) -> None:
            values = {name: given.pop(name) for name in names}
            flipped = {name: not OPTIONS[name].type.default for name, value in values.items() if value is True}
            command(options=read_options(values | flipped, verifying=verifying), **given)

        keyword, defaults = inspect.Parameter.KEYWORD_ONLY, {"timeout": DEFAULT_TIMEOUT}
        added = [inspect.Parameter(name, keyword, default=defaults.get(name), annotation=_flag(name)) for name in names]
        own = [p.replace(kind=keyword) for p in inspect.signature(command).parameters.values() if p.name != "options"]
        wrapper.__dict__["__signature__"], wrapper.__doc__ = inspect.Signature(added + own), command.__doc__
        return wrapper

    return decorate
