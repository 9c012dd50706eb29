"""The launches of a script that has no annotations."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Sequence
from contextlib import chdir, redirect_stdout
from pathlib import Path

from formalera.engine.system.encoding import encoding_hint
from formalera.frontends.recording import NeedsGpu, Recorded, Recorder, undecided
from formalera.frontends.standins.base.patching import patched
from formalera.frontends.standins.base.profiles import DEFAULT_DEVICE
from formalera.frontends.standins.base.recording import origin_of
from formalera.runtime.errors import UsageError, describe

__all__ = ["Recorded", "recorded_script"]

_INCOMPLETE = "so any later launch was not recorded"


def recorded_script(path: Path, argv: Sequence[str], device: str = DEFAULT_DEVICE) -> list[Recorded]:
    """Runs the script as `python path *argv` would, with what it prints sent to standard error.

    If it stops early or launches nothing, a last entry says so, and the verdict on that is UNKNOWN.
    """
    if not path.is_file():
        raise UsageError(f"there is no script {path}")
    script, recorder = path.resolve(), Recorder(device)
    surroundings = [(sys, "argv", [str(script), *argv]), (sys, "path", [str(script.parent), *sys.path])]
    try:
        with chdir(os.getcwd()), patched(surroundings), redirect_stdout(sys.stderr), recorder.installed():
            runpy.run_path(str(script), run_name="__main__")
    except NeedsGpu as stop:
        reason = f"the script needs a GPU from here on ({stop}), {_INCOMPLETE}"
        return [*recorder.launches, undecided(path.name, reason, stop.location)]
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit) or error.code:
            reason = f"the script raised {describe(error)}, {_INCOMPLETE}{encoding_hint(error, script)}"
            return [*recorder.launches, undecided(path.name, reason, origin_of(error))]
    for what, location in recorder.stops[:1]:
        reason = f"the script needs a GPU here ({what}) and caught that, so a launch may not have been recorded"
        return [*recorder.launches, undecided(path.name, reason, location)]
    return recorder.launches or [undecided(path.name, "the script launched no kernel", None)]
