"""No option costs the user a file."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import formalera
from formalera.runtime import files

RELEASED = Path(__file__).parents[1] / "release" / "release_0_1"
EARLIER = {
    "--sarif": (RELEASED / "report.sarif").read_text(),
    "--html": (RELEASED / "report.html").read_text(),
    "--plot": '<svg xmlns="http://www.w3.org/2000/svg" width="700" height="90" style="font: 12px monospace">\n</svg>\n',
    "--repro": '"""Shows one Formalera finding on real Triton. It needs torch, Triton and the kernel\'s own file.\n',
}
OTHERS = [
    (RELEASED / "baseline.json").read_text(),
    EARLIER["--sarif"].replace("Formalera", "Another"),
    "<!DOCTYPE html>\n<html><title>Notes</title>On the Formalera report</html>",
    '<svg xmlns="http://www.w3.org/2000/svg" width="700" height="90"></svg>',
    "[" * 100_000,
]


@pytest.mark.parametrize("option", EARLIER)
def test_a_report_replaces_only_one_of_its_kind(option):
    file = Path("out")
    for text in "", EARLIER[option], "\ufeff" + EARLIER[option].replace("\n", "\r\n"):
        file.write_text(text)
        files.write_report(file, option, "new")
        assert file.read_text() == "new"
    for data in *map(str.encode, (*OTHERS, *(EARLIER[other] for other in EARLIER if other != option))), b"\x89PNG":
        file.write_bytes(data)
        with pytest.raises(formalera.UsageError, match=f"that {option} wrote"):
            files.write_report(file, option, "new")
        assert file.read_bytes() == data


def test_a_run_replaces_its_own_reports(cli, write_kernels):
    words = "analyze", write_kernels("unsafe"), "--sarif", "a", "--html", "b"
    assert [cli(*words).status for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("analyze ops.py --html notes.md", "is not a page"),
        ("analyze ops.py --html to_notes", "is not a page"),
        ("analyze ops.py --sarif baseline.json", "is not a log"),
        ("analyze ops.py --baseline baseline.json --sarif baseline.json", "both name"),
        ("analyze ops.py --baseline new --update-baseline --sarif ./new", "both name"),
        ("analyze ops.py --sarif new --html to_new", "both name"),
        ("analyze ops.py --baseline to_notes --update-baseline", "is not a baseline"),
        ("analyze ops.py --html to_init", "source file"),
        ("analyze ops.py --html loop", "symbolic links"),
        ("analyze ops.py --html to_nowhere", "there is no folder"),
        (f"analyze ops.py --html {'n' * 300}", "too long"),
        ("bench ops.py --plot notes.md", "is not a chart"),
    ],
    ids=range(12),
)
def test_a_name_that_would_lose_something_is_refused_before_the_run(cli, write_kernels, words, cause):
    write_kernels("unsafe", top="open('ran', 'w')\n")
    Path("notes.md").write_text("mine")
    Path("__init__.py").touch()
    shutil.copy(RELEASED / "baseline.json", ".")
    links = {"to_notes": "notes.md", "to_new": "new", "to_init": "__init__.py", "loop": "loop", "to_nowhere": "a/b"}
    for link, target in links.items():
        Path(link).symlink_to(target)
    before = {file: file.is_symlink() or file.read_bytes() for file in Path().iterdir()}
    run = cli(*words.split())
    assert (run.status, run.out) == (2, "") and cause in run.err
    assert {file: file.is_symlink() or file.read_bytes() for file in Path().iterdir()} == before


def test_a_file_that_the_run_made_is_kept(cli, write_kernels):
    run = cli("analyze", write_kernels("safe", top="open('out', 'w').write('mine')\n"), "--html", "out")
    assert (run.status, Path("out").read_text()) == (2, "mine")


def test_a_device_takes_any_number_of_reports(cli, write_kernels):
    assert cli("analyze", write_kernels("safe"), "--sarif", os.devnull, "--html", os.devnull).status == 0
    assert Path(os.devnull).is_char_device()


def test_standard_output_is_added_to_even_where_it_is_a_file():
    program = (
        "from formalera.runtime.files import *; print('table'); write_report(Path('/dev/stdout'), '--html', 'page')"
    )
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        subprocess.run([sys.executable, "-c", program], stdout=log, check=True)
    assert Path("log").read_text() == "earlier\ntable\npage"


def test_a_write_keeps_the_link_and_the_mode():
    Path("file").touch(0o640)
    Path("link").symlink_to("file")
    files.write(Path("link"), "new")
    assert Path("link").is_symlink() and Path("file").read_text() == "new"
    assert stat.S_IMODE(Path("file").stat().st_mode) == 0o640


@pytest.mark.parametrize("mishap", [KeyboardInterrupt(), OSError(28, "No space left on device")], ids=repr)
def test_an_interrupted_write_leaves_the_old_file(monkeypatch, mishap):
    def fail(descriptor):
        raise mishap

    Path("file").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((KeyboardInterrupt, formalera.UsageError)):
        files.write(Path("file"), "new")
    assert {file.name: file.read_text() for file in Path().iterdir()} == {"file": "old"}


def test_an_empty_file_can_become_a_baseline(cli, write_kernels):
    Path("b.json").touch()
    assert cli("analyze", write_kernels("unsafe"), "--baseline", "b.json", "--update-baseline").status == 0
    assert len(json.loads(Path("b.json").read_text())["accepted"]) == 1
