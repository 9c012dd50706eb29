"""A module that was edited is judged as it is now, whoever has imported or compiled it before."""

import importlib
import os
import py_compile
import sys
from pathlib import Path

import pytest

import formalera


@pytest.fixture
def edited(write_kernels, monkeypatch):
    """A helper that is imported and compiled while it is safe, and then made unsafe within the same second."""
    file = write_kernels("safe", file="edited_helper.py")
    file.write_text(file.read_text().replace("masked=True", "masked=1"))
    monkeypatch.syspath_prepend(Path.cwd())
    compiled = py_compile.compile(str(file))
    importlib.import_module("edited_helper")
    second = int(file.stat().st_mtime)
    file.write_text(file.read_text().replace("masked=1", "masked=0"))
    os.utime(compiled, (second, second + 0.25))
    os.utime(file, (second, second + 0.5))
    yield
    sys.modules.pop("edited_helper", None)


@pytest.mark.usefixtures("edited")
@pytest.mark.parametrize("target", ["edited_helper::safe", "eager.py::safe", "lazy.py::safe"])
def test_an_edit_is_seen(target):
    Path("eager.py").write_text("from edited_helper import safe\n")
    Path("lazy.py").write_text("def safe(x):\n    import edited_helper\n    return edited_helper.safe(x)\n")
    assert formalera.analyze(target, args="x=f32[N]", where="N <= 64", no_cache=True).result == "FAILED"
