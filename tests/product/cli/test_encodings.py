"""A file in a wrong encoding gets a message that says so, whatever it is for."""

from pathlib import Path

import pytest

WRONG = {
    "utf-16": ("x = 1", "UTF-16"),
    "utf-16-le": ("x = 1", "UTF-16"),
    "cp1252": ("\n\nx = 'café'", "line 3 of odd.py is not UTF-8"),
    "utf-8": ("# coding: utf-9", "its coding line is wrong"),
}
USES = {
    "target": ["analyze", "odd.py"],
    "module": ["analyze", "odd::f"],
    "neighbour": ["analyze", "importer.py"],
    "reference": ["verify", "ops.py", "--reference", "odd.py"],
    "spec": ["spec", "list", "odd.py"],
    "domain": ["analyze", "ops.py", "--domain", "odd.py"],
    "script": ["analyze", "--script", "odd.py"],
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("encoding", WRONG)
def test_a_source_file(cli, write_kernels, use, encoding):
    text, cause = WRONG[encoding]
    write_kernels("safe")
    Path("importer.py").write_text("import odd")
    Path("odd.py").write_text(text, encoding)
    run = cli(*USES[use])
    assert run.status in (2, 3) and cause in run.out + run.err and "save the file as UTF-8" in run.out + run.err


@pytest.mark.parametrize("target", ["ops.py", "importer.py"])
@pytest.mark.parametrize("top", ["# café\n", "\n\n\n# café\n"])
def test_a_comment_that_keeps_triton_from_reading_its_kernel(cli, write_kernels, target, top):
    file = write_kernels("safe", top=top)
    file.write_text(file.read_text(), "cp1252")
    Path("importer.py").write_text("import ops")
    run = cli("analyze", target)
    assert run.status == 3 and "ops.py is not UTF-8" in run.out


@pytest.mark.parametrize(("top", "encoding"), [("# café\n", "utf-8-sig"), ("# coding: cp1252\n# café\n", "cp1252")])
def test_a_mark_or_a_coding_line_is_honoured(cli, write_kernels, top, encoding):
    script = write_kernels("safe").read_text() + "if __name__ == '__main__': safe(torch.ones(8, device='cuda'))"
    files = {
        "ops.py": script,
        "plain.py": "def reference(x): return x + x",
        "domain.py": "from formalera.extend.nan import *",
        "model.py": "from formalera.specs.catalogue.library import *\nMODEL = model_named('Qwen/Qwen3.8-27B@1.0')",
    }
    for name, text in files.items():
        Path(name).write_text(top + text, encoding)
    assert cli("verify", "ops.py", "--reference", "plain.py", "--domain", "domain.py").status == 0
    assert cli("analyze", "--script", "ops.py").status == 0
    assert cli("spec", "list", "model.py").status == 0


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32"])
def test_a_targets_file(cli, encoding):
    Path("formalera.toml").write_text("[a]\r\ntarget = 'ops.py'\r\n", encoding)
    run = cli("analyze")
    assert run.status == 2 and "is UTF-16, or not text; save the file as UTF-8" in run.err
