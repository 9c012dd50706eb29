"""What the user asked for: each target with the options that apply to it. Nothing here runs a target's code."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple

from formalera import specs
from formalera.engine.ir.spec import Spec
from formalera.runtime.errors import UsageError
from formalera.targets.options import Options
from formalera.targets.sources import Located, Target, is_json, locate, locate_script
from formalera.targets.targets_file import read_table, read_tables

if TYPE_CHECKING:
    from formalera.targets.suites.unpacking import SuiteTask

DEFAULT_TARGETS = Path("formalera.toml")


class Request(NamedTuple):
    """One TARGET, a script, or one table of a targets file."""

    target: Located
    options: Options
    name: str | None = None  # The table's.
    suite: SuiteTask | None = None


def load_spec(spec_id: str | None) -> Spec | None:
    try:
        return None if spec_id is None else specs.load(spec_id)
    except specs.UnknownSpec as error:
        raise UsageError(str(error)) from None


def check_options(options: Options) -> None:
    """Finds the slips that need no function to find, before the seconds that importing torch takes."""
    if options.script_args and not options.script:
        raise UsageError("--script-arg needs --script FILE")
    if options.script and options.verifying:
        raise UsageError("--script is for analyze: a spec describes one call")
    if options.update_baseline and not options.baseline:
        raise UsageError("--update-baseline needs --baseline FILE")
    if options.spec is not None and options.reference is not None:
        raise UsageError("give a spec or a reference, not both")
    load_spec(options.spec)
    if options.args or options.where:
        from formalera.targets.shapes import check_syntax  # Imports isl.

        check_syntax(options.args, options.where)


def gather(targets: Sequence[Target], options: Options) -> list[Request]:
    check_options(options)
    file = options.targets
    if not (targets or file or options.script):
        if not DEFAULT_TARGETS.exists():
            raise UsageError(f"no target is named, and there is no {DEFAULT_TARGETS} in the working directory")
        file = DEFAULT_TARGETS
    requests = [Request(locate(target, Path()), options) for target in targets]
    if options.script:  # Beside other targets, the options of a call are theirs.
        requests.append(
            Request(_script(options.without_call() if targets or file else options), options.without_call())
        )
    return requests + (_from_file(file, options) if file else [])


def unpack(request: Request, folders: ExitStack) -> Request:
    """One that names a benchmark suite's JSON gets Python files, which last as long as `folders`."""
    target, options = request.target, request.options
    if not any(map(is_json, (*target.sources, options.reference and options.reference.source))):
        return request
    from formalera.targets.suites.unpacking import unpacked  # Imports isl.

    folder = Path(folders.enter_context(TemporaryDirectory(prefix="formalera-"))).resolve()
    target, options, task = unpacked(target, options, folder)
    return Request(target, options, request.name, task)


def _from_file(file: Path, options: Options) -> list[Request]:
    requests = []
    for name, table in read_tables(file).items():
        try:
            target, own = read_table(table, file.parent, verifying=options.verifying)
            check_options(own)
            if target is None:
                requests.append(Request(_script(own), own.under(options).without_call(), name))
            else:
                requests.append(Request(locate(target, file.parent), own.under(options), name))
        except UsageError as error:
            raise UsageError(f"{file}: [{name}]: {error}") from None
    return requests


def _script(options: Options) -> Located:
    assert options.script is not None
    if options != options.without_call():
        raise UsageError("a script makes its own calls: spec, args, where, mutates and backward do not apply to it")
    return locate_script(options.script, options.script_args)
