"""docs/domains.md runs as printed, and `--dump` shows what it says."""

import ast
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import triton
import triton.language as tl

import formalera

CHECKOUT = Path(__file__).parents[3]
TUTORIAL = (CHECKOUT / "docs" / "domains.md").read_text().partition("## Loading")[0]
DOMAIN = CHECKOUT / "examples" / "alignment" / "formalera_alignment.py"
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def blocks(*languages):
    return re.findall(rf"```(?:{'|'.join(languages)})\n(.*?)```", TUTORIAL, re.S)


def test_the_code_on_the_page_is_the_examples(example):
    source = "".join(file.read_text() for file in example.iterdir() if file.is_file())
    assert len(blocks("python", "toml")) > 5 and [b for b in blocks("python", "toml") if b not in source] == []


def test_the_example_needs_only_the_public_api():
    imports = {node.module for node in ast.walk(ast.parse(DOMAIN.read_text())) if isinstance(node, ast.ImportFrom)}
    assert {name for name in imports if name.startswith("formalera")} == {"formalera.extend"}


def test_the_commands_print_what_the_page_says(example, formalera_command, monkeypatch, tmp_path):
    sessions = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks("console")), re.M)
    assert len(sessions) == 4
    for command, shown in sessions:
        program, *words = shlex.split(command)
        if program == "pip":
            site = tmp_path / "site"
            subprocess.run([sys.executable, "-m", "pip", *words, *OFFLINE, "--target", site], check=True)
            (example / "formalera_alignment.py").unlink()
            monkeypatch.syspath_prepend(site)
            continue
        done = formalera_command(*words)
        assert done.status == 0 and set(shown.splitlines()) <= set(done.out.splitlines()), done.out + done.err
    assert Path(sys.modules["formalera_alignment"].__file__).parent == site

    target = words[-1]
    assert formalera.analyze(target, installed_domains=False).notes == ()
    assert len(formalera.analyze(target, installed_domains=False, domains="alignment").notes) == 2
    assert len(formalera.analyze(target, domains=DOMAIN).notes) == 2  # The file takes the installed one's place.
    (entry_points,) = site.glob("*-info/entry_points.txt")
    entry_points.write_text(entry_points.read_text().replace("ALIGNMENT", "ABSENT"))
    with pytest.raises(formalera.UsageError, match=r"installed domain 'alignment' raised.*--no-installed-domains"):
        formalera.analyze(target)


def test_the_examples_own_test_passes(example, monkeypatch):
    monkeypatch.syspath_prepend(example)
    runpy.run_path(example / "test_alignment.py")["test_alignment_is_a_sound_lattice"]()


@triton.jit
def transpose_kernel(X, Y, m, n):
    rows, cols = tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :]
    total = tl.zeros((16, 32), tl.float32)
    for start in range(0, n, 32):
        x = tl.load(X + rows * n + start + cols, mask=(rows < m) & (start + cols < n), other=0.0)
        total += x.to(tl.float16)
    tl.store(Y + cols * 16 + rows, total)


@formalera.shapes("x=f32[M,N]", where=["2 <= M <= 16", "2 <= N <= 4096"])
def transpose(x):
    y = x.new_empty(32, 16)
    transpose_kernel[(1,)](x, y, *x.shape)
    return y


@pytest.mark.parametrize(
    ("where", "load"),
    [("N % 16 == 0", "vectorised by 4"), ("N % 2 == 0", "vectorised by 2"), ("N >= 2", "is not aligned")],
)
def test_alignment_follows_loops_strides_and_either_axis(where, load):
    first, second = (note.message for note in formalera.analyze(transpose, where=where, domains=DOMAIN).notes)
    assert first.endswith(load) and second == "the store of Y can be vectorised by 4"


def test_a_dump_has_loops_and_roundings_and_is_never_cached():
    plain, dumped, again = (formalera.analyze(transpose, dump=dump) for dump in (False, True, False))
    assert plain.results[0].dump == again.results[0].dump == () and '"dump": [{"case": ' in dumped.to_json()
    rows = {row.name: row for row in dumped.results[0].dump}
    assert rows["index"].values["intervals"] == "0..4096" and rows["index"].values["symbolic"].startswith("32*@loop")
    assert rows["total afterwards"].values["symbolic"].startswith("sum(") and rows["total"].line == rows["index"].line
    assert (rows["stored"].type, rows["stored"].values["formats"]) == ("f32[16, 32]", "rounded to f16")
