"""The pages on plug-ins and on the architecture print the examples as they are. tests/docs runs their commands."""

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
EXAMPLES = CHECKOUT / "examples"
DOMAIN = EXAMPLES / "alignment" / "formalera_alignment.py"
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def page(name):
    return (CHECKOUT / "docs" / name).read_text()


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def typed_in(text):
    """The files that a reader has after saving each block, and adding each addition."""
    files = {}
    for name, block in re.findall(r"(?:as|end\sof)\s`(\w+\.py)`:\n\n```python\n(.*?)```", text, re.S):
        files[name] = f"{files[name]}\n\n{block}" if name in files else block
    return files


def test_the_tutorial_prints_the_whole_example_and_needs_nothing_else():
    tutorial = page("domains.md").partition("## A second example")[0]
    assert typed_in(tutorial) == {file.name: file.read_text() for file in (EXAMPLES / "bits").glob("*.py")}
    assert "examples/" not in "".join(blocks(tutorial, "console")) and "not run" not in tutorial


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("plugins.md", "theory/row_distinct.py"),
        ("plugins.md", "rule/double_angle.py"),
        ("architecture.md", "walkthrough/mean.py"),
    ],
)
def test_a_printed_file_is_the_examples(name, file):
    assert typed_in(page(name))[Path(file).name] == (EXAMPLES / file).read_text()


def test_the_walkthrough_shows_real_data(capsys):
    source = (EXAMPLES / "walkthrough" / "mean.py").read_text()
    twins = source.replace("cols < N", "cols <= N"), source.replace("range(0, N,", "range(0, N - 1,")
    for number, text in enumerate((source, *twins)):
        Path(f"mean_{number}.py").write_text(text)
        runpy.run_path(EXAMPLES / "walkthrough" / "steps.py")["main"](f"mean_{number}.py")
    shown = blocks(page("architecture.md").partition("## One kernel")[2].partition("## Coupled state")[0], "text")
    assert len(shown) == 7 and set("".join(shown).splitlines()) <= set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("name", ["architecture.md", "../CONTRIBUTING.md"])
def test_the_files_and_definitions_that_a_page_names_exist(name):
    paths = re.findall(r"`((?:formalera|frontends|engine|domains|tests|docs)/[\w/.]+)`", page(name))
    assert len(paths) > 20 and [path for path in paths if not (CHECKOUT / path).exists()] == []
    for defined, path in re.findall(r"`(\w+)`\sin\s`(\w+/[\w/]+\.py)`", page(name)):
        assert re.search(rf"^(def |class )?{defined}\b", (CHECKOUT / path).read_text(), re.M), (defined, path)


def test_the_example_needs_only_the_public_api():
    imports = {node.module for node in ast.walk(ast.parse(DOMAIN.read_text())) if isinstance(node, ast.ImportFrom)}
    assert {name for name in imports if name.startswith("formalera")} == {"formalera.extend"}


def test_an_installed_domain_does_what_the_page_says(example, formalera_command, monkeypatch, tmp_path):
    section = page("plugins.md").partition("## Installing")[2]
    assert blocks(section, "toml")[0] in (example / "pyproject.toml").read_text()
    sessions = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks(section, "console")), re.M)
    assert len(sessions) == 2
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
