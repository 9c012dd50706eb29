import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from formalera.cli.commands import main

EXAMPLE = Path(__file__).parents[3] / "examples" / "alignment"


@pytest.fixture
def example(monkeypatch):
    """A copy of examples/alignment, where the checkout has it."""
    copy = shutil.copytree(
        EXAMPLE, "examples/alignment", ignore=shutil.ignore_patterns("__pycache__", "build", "*-info")
    )
    yield Path(copy)
    sys.modules.pop("formalera_alignment", None)


@pytest.fixture
def formalera_command(capfd, monkeypatch):
    """In this process, which has torch imported already."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["formalera", *map(str, words), *["--jobs", "1"] * (words[0] != "explain")])
        with pytest.raises(SystemExit) as stop:
            main()
        done = SimpleNamespace(**capfd.readouterr()._asdict(), status=stop.value.code)
        done.results = json.loads(done.out)["results"] if "--json" in words and done.out else None
        return done

    return run
