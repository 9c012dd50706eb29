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


def test_a_module_whose_file_is_gone_is_not_judged_from_memory(write_kernels, monkeypatch, request):
    file = write_kernels("safe", file="gone_helper.py")
    monkeypatch.syspath_prepend(Path.cwd())
    importlib.import_module("gone_helper")
    request.addfinalizer(lambda: sys.modules.pop("gone_helper"))
    file.unlink()
    Path("eager.py").write_text("from gone_helper import safe\n")
    assert formalera.analyze("eager.py::safe", args="x=f32[N]", where="N <= 64", no_cache=True).result == "UNKNOWN"


def test_a_namesake_that_is_imported_only_in_a_call_is_not_handed_to_the_next_file(cli, write_kernels):
    late = "\n@vector\ndef late(x):\n    import choice\n    return double(x, choice.MASKED)\n"
    for folder, masked in ("a", True), ("b", False):
        file = write_kernels(file=f"{folder}/ops.py")
        file.write_text(file.read_text() + late)
        Path(folder, "choice.py").write_text(f"MASKED = {masked}")
    results = cli("analyze", "a/ops.py", "b/ops.py", "--jobs", 1, "--json").results
    assert [result["result"] for result in results] == ["PASSED", "FAILED"]
