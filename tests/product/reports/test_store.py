import ast
import json
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from formalera.domains.core.primitives import Location
from formalera.domains.terms import var
from formalera.engine.ir.verdict import Code, Fault, Witness
from formalera.reports.help import HELP
from formalera.runtime.store import Record, Store

WRITER = """
import json, sys
from pathlib import Path
from formalera.runtime.cache import recall, remember
from formalera.runtime.store import Record, Store
from formalera.engine.ir.verdict import Fault, Verdict

store, ids = Store(Path.cwd()), {}
print(flush=True)
sys.stdin.read()
for turn in range(15):
    names = [f"shared {turn}", f"{sys.argv[1]} {turn}"]
    ids.update(zip(names, store.keep([(n, Record(n, None, "", 1, Fault("RACE", "", None, ()))) for n in names])))
    remember(names[0], Verdict("PASSED"))
    assert recall(names[0]) == Verdict("PASSED")
print(json.dumps(ids))
"""


def test_concurrent_processes_agree_on_every_id():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, name], **pipes) for name in "abcd"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:  # All are ready, so they race to create the store too.
        writer.stdin.close()
    pairs = set()
    for writer in writers:
        with writer:
            pairs.update(json.loads(writer.stdout.read()).items())
    assert sorted(finding for _, finding in pairs) == [f"F-{n:04d}" for n in range(1, 5 * 15 + 1)]
    assert all(Store(Path.cwd()).finding(int(finding[2:])).kernel == name for name, finding in pairs)


def test_explain_has_the_documented_layout_and_keeps_text_as_text(cli):
    witnesses = (
        Witness("minimal", {"T": 1}, "y[0, 0]: kernel 1, spec 2"),
        Witness("typical", {"T": 9}, "y[i]", "ones"),
    )
    where = Location("a.py", 28, "x[/bold] = :smile: \x1b[2J")
    fault = Fault("COUNTEREXAMPLE", "wrong [red]y", where, witnesses, "never", configs=("B=2",), notes=("one", "two"))
    fault = replace(fault, code=Code.WRONG_VALUE)
    Store(Path.cwd()).keep([("'", Record("k'); DROP TABLE findings; --", "M@1:layers[*].norm", "T >= 1", 2, fault))])
    assert cli("explain", "f-1").out.splitlines() == [
        "F-0001  COUNTEREXAMPLE [wrong-value]  k'); DROP TABLE findings; -- -> M@1:layers[*].norm",
        "problem            wrong [red]y",
        "failing configs    1 of 2",
        "                   B=2",
        "witness (minimal)  T=1      y[0, 0]: kernel 1, spec 2",
        "witness (typical)  T=9      y[i]",
        "                            inputs: ones (ordinary)",
        "correct only when  never (tested)",
        "domain             T >= 1",
        "notes              one",
        "                   two",
        f"help               {HELP[Code.WRONG_VALUE]}",
        "",
        "  suspect  a.py:28",
        r"           x[/bold] = :smile: \x1b[2J",
    ]


def newer(path, monkeypatch):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")


def damaged(path, monkeypatch):
    path.write_bytes(b"not a database" * 100)


def with_a_trigger(path, monkeypatch):
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TRIGGER wipe AFTER INSERT ON findings BEGIN DELETE FROM findings; END")


def read_only(path, monkeypatch):
    # File modes do not bind root, so open it as SQLite does when they deny writing.
    monkeypatch.setattr("formalera.runtime.store.connect", lambda *_: sqlite3.connect(f"file:{path}?mode=ro", uri=True))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(newer, "newer release"), (damaged, "damaged"), (read_only, "read-only"), (with_a_trigger, "holds SQL")],
)
def test_an_unusable_store_loses_nothing(cli, write_kernels, monkeypatch, spoil, cause):
    store = Store(Path.cwd())
    store.keep([("", Record("kernel", None, "", 1, Fault("RACE", "message", None, ())))])
    spoil(store.path, monkeypatch)
    before = store.path.read_bytes()
    run = cli("analyze", write_kernels("unsafe"))
    assert run.status == 1
    assert "witness (minimal)" in run.out and "formalera explain" not in run.out
    assert run.err.count(cause) == 1
    assert cli("explain", "F-0002").status == 2
    assert store.path.read_bytes() == before


def test_a_file_in_the_stores_place(cli, write_kernels):
    Path(".formalera").touch()
    run = cli("analyze", write_kernels("unsafe"), "--json")
    assert (run.status, run.results[0]["findings"][0]["id"]) == (1, None)
    assert "must be a folder" in run.err


@pytest.mark.parametrize(
    ("link", "target"),
    [(".formalera", "mine"), (".formalera/.gitignore", "mine/.gitignore"), (".formalera/store.sqlite", "mine/new")],
)
def test_nothing_is_written_through_a_link_that_came_with_a_checkout(cli, write_kernels, link, target):
    Path("mine").mkdir()
    Path("mine/.gitignore").write_text("build")
    Path(link).parent.mkdir(exist_ok=True)
    Path(link).symlink_to(Path(target).absolute())
    run = cli("analyze", write_kernels("unsafe"))
    assert run.status == 1 and "is a symbolic link" in run.err
    assert {file.name: file.read_text() for file in Path("mine").iterdir()} == {".gitignore": "build"}


def test_what_a_store_holds_is_never_code_in_a_script(cli, write_kernels):
    cli("analyze", write_kernels("unsafe"))
    store = Store(Path.cwd())
    record = store.finding(1)
    for number, (path, status) in enumerate([("'''\"\"\"\nprint(1)", 0), (var("print(1)"), 2)], 2):
        fault = replace(record.fault, invocation=replace(record.fault.invocation, path=path))
        store.keep([(str(number), replace(record, fault=fault))])
        assert cli("explain", number, "--repro", "r.py").status == status
    assert "print(1)" not in map(ast.unparse, ast.walk(ast.parse(Path("r.py").read_text())))


def test_a_journal_that_came_with_a_checkout_deletes_no_file(cli):
    store, notes = Store(Path.cwd()), Path("notes.md").absolute()
    store.keep([("", Record("kernel", None, "", 1, Fault("RACE", "message", None, ())))])
    notes.write_text("mine")
    name, magic = bytes(notes), bytes.fromhex("d9d505f920a163d7")
    journal = magic.ljust(1024, b"\0") + name + struct.pack(">II", len(name), sum(name)) + magic
    store.path.with_name("store.sqlite-journal").write_bytes(journal)
    run = cli("explain", "F-0001")
    assert notes.read_text() == "mine" and run.status == 2 and "journal" in run.err
