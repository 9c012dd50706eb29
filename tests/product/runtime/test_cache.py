import os
import pkgutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

import formalera
from formalera.engine import judge
from formalera.engine.ir import serial
from formalera.engine.ir.verdict import Verdict
from formalera.runtime import cache
from formalera.runtime.cache import recall, remember, source_digest, user_folder

PROVED = Verdict("PASSED", "PROVED", configs_passed=1)


def cached():
    return [file for file in user_folder().rglob("*") if file.is_file()]


def only_key():
    with closing(sqlite3.connect(*cached())) as connection:
        ((key,),) = connection.execute("SELECT key FROM entries")
    return key


def test_a_verdict_that_came_with_the_project_is_never_read(cli, write_kernels):
    assert cli("analyze", write_kernels("unsafe")).status == 1
    key, (file,) = only_key(), cached()
    file.unlink()
    with closing(sqlite3.connect(".formalera/store.sqlite", isolation_level=None)) as database:
        database.execute("CREATE TABLE verdicts (key TEXT NOT NULL UNIQUE, verdict TEXT NOT NULL)")
        database.execute("INSERT INTO verdicts VALUES (?, ?)", (key, serial.dumps(PROVED)))
    run = cli("analyze", "ops.py", "--json")
    assert (run.status, run.results[0]["findings"][0]["id"]) == (1, "F-0001")


def test_a_pass_is_cached_privately_and_leaves_nothing_in_the_project(cli, write_kernels, monkeypatch):
    assert cli("analyze", write_kernels("safe")).status == 0
    assert os.listdir() == ["ops.py"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (user_folder(), *cached())] == [0o700, 0o600]
    monkeypatch.delattr(judge, "judge")
    assert cli("analyze", "ops.py").status == 0


@pytest.mark.parametrize("value", ["", ".cache"])
def test_the_folder_is_under_the_home_unless_an_absolute_one_is_named(monkeypatch, tmp_path, value):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", value)
    assert user_folder() == tmp_path / "home/.cache/formalera"
    monkeypatch.setenv("HOME", ".")
    with pytest.raises(OSError, match="no home"):
        user_folder()


def test_a_folder_that_others_can_write_is_not_believed(cli, write_kernels):
    cli("analyze", write_kernels("unsafe"))
    remember(only_key(), PROVED)
    user_folder().chmod(0o777)
    run = cli("analyze", "ops.py")
    assert run.status == 1 and "other users can write" in run.err


@pytest.mark.parametrize("old", [b'"PASSED"', b"SQLite f"], ids=["a verdict", "the whole file"])
def test_what_is_damaged_is_computed_again(cli, write_kernels, old):
    cli("analyze", write_kernels("safe"))
    key, (file,) = only_key(), cached()
    file.write_bytes(file.read_bytes().replace(old, b'"FAILED"'))
    assert recall(key) is None
    run = cli("analyze", "ops.py")
    assert (run.status, run.err, recall(key).result) == (0, "", "PASSED")


def test_a_cache_that_cannot_be_written_costs_one_warning(cli, write_kernels):
    Path(os.environ["XDG_CACHE_HOME"]).touch()  # File modes do not bind root.
    run = cli("analyze", write_kernels("safe", "unsafe"), "--json")
    assert [result["result"] for result in run.results] == ["PASSED", "FAILED"]
    assert run.err.count("cannot cache verdicts") == 1


def test_the_oldest_verdicts_are_dropped(monkeypatch):
    monkeypatch.setattr("formalera.runtime.cache._CAPACITY", 2)
    keys = "00c", "00b", "00a"
    for key in keys:
        remember(key, Verdict("UNKNOWN", reason=key))
    assert [verdict and verdict.reason for verdict in map(recall, keys)] == [None, "00b", "00a"]


def test_the_digest_follows_the_engines_source():
    rules = Path("engine/nested/rules.py")
    rules.parent.mkdir(parents=True)
    rules.write_text("a = 1")
    before = source_digest(Path())
    rules.write_text("a = 2")
    assert source_digest(Path()) != before


def test_the_digest_covers_every_module_and_the_compiler(monkeypatch):
    def modules(folder):
        for module in pkgutil.iter_modules([folder]):
            path = folder / module.name
            yield from (path / "__init__.py", *modules(path)) if module.ispkg else (path.with_suffix(".py"),)

    read, asked = set(), set()
    monkeypatch.setattr(Path, "read_bytes", lambda file: read.add(file) or b"")
    monkeypatch.setattr(cache.metadata, "version", asked.add)
    cache.verifier_digest.__wrapped__()
    expected = {*modules(Path(formalera.__file__).parent)}
    assert {"engine", "domains", "frontends", "specs", "gate"} <= {file.parent.name for file in expected}
    assert expected <= read and {"triton", "torch", "islpy", "z3-solver"} <= asked
