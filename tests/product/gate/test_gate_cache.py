"""Whatever is wrong with the cache, the gate scores, and warns once. A counter stands in for the workers."""

import sqlite3
import warnings
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path

import pytest
from rollouts import SPEC

import formalera
from formalera.engine.ir.verdict import Verdict
from formalera.gate.client import cache
from formalera.gate.client.dispatch import Dispatcher
from formalera.gate.messages import GateReply, GateRequest, GateSettings, RolloutTask
from formalera.runtime import database

FOLDER = Path("kept")
FILE = FOLDER / "gate.sqlite"
ANSWERS = ["one", "two", "three"]


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    checked = []

    def check(dispatcher, request):
        checked.append(request.answer)
        return GateReply(Verdict("UNKNOWN", reason=request.answer), code="#" * 9000)

    monkeypatch.setattr(Dispatcher, "check", check)
    monkeypatch.setattr(database, "_PATIENCE", 0.01)
    return checked


def warnings_of_a_run(midway=lambda gate: None):
    with (
        warnings.catch_warnings(record=True, action="always") as warned,
        formalera.Gate(1, cache=FOLDER, unconfined=True) as gate,
    ):
        outcomes = gate.check_many(ANSWERS[:1], spec=SPEC)
        midway(gate)
        outcomes += gate.check_many(ANSWERS[1:], spec=SPEC)
    assert [(outcome.result, outcome.reason) for outcome in outcomes] == [("UNKNOWN", text) for text in ANSWERS]
    return [str(warning.message) for warning in warned if warning.category is RuntimeWarning]


def sql(script):
    with closing(sqlite3.connect(FILE)) as base:
        base.executescript(script)


DAMAGE = {
    "junk": lambda: FILE.write_bytes(b"junk" * 999),
    "cut short": lambda: FILE.write_bytes(FILE.read_bytes()[:5000]),
    "another schema": lambda: sql("DROP TABLE entries; CREATE TABLE entries (other)"),
    "a schema that is not text": lambda: FILE.write_bytes(FILE.read_bytes().replace(b"CREATE", b"\xff" * 6)),
    "a changed verdict": lambda: FILE.write_bytes(FILE.read_bytes().replace(b'"UNKNOWN"', b'"PASSED" ')),
    "rows of junk": lambda: sql("UPDATE entries SET entry = '{'"),
    "null rows": lambda: sql("UPDATE entries SET entry = NULL"),
    "another key's row": lambda: sql("UPDATE entries SET entry = (SELECT entry FROM entries WHERE rowid = 1)"),
    "a folder in its place": lambda: (FILE.unlink(), FILE.mkdir()),
    "a file in its folder's place": lambda: (FILE.unlink(), FOLDER.rmdir(), FOLDER.touch()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache(damage):
    assert warnings_of_a_run() == []
    DAMAGE[damage]()
    (warning,) = warnings_of_a_run()
    assert str(FILE) in warning


def test_damaged_rows_are_replaced(checked):
    warnings_of_a_run()
    DAMAGE["rows of junk"]()
    assert [len(warnings_of_a_run()) for _ in range(2)] == [1, 0] and checked == ANSWERS * 2


@pytest.mark.parametrize(("pragma", "cause"), [("query_only = ON", "read-only"), ("max_page_count = 1", "is full")])
def test_a_cache_that_takes_no_more(pragma, cause):
    (warning,) = warnings_of_a_run(lambda gate: gate._scorer._cache._cache._database.execute(f"PRAGMA {pragma}"))
    assert cause in warning


def test_a_cache_that_is_overwritten_midway():
    assert len(warnings_of_a_run(lambda gate: DAMAGE["junk"]())) == 1


def test_a_locked_cache():
    FOLDER.mkdir()
    with closing(sqlite3.connect(FILE)) as other:
        (midway,) = warnings_of_a_run(lambda gate: other.execute("BEGIN EXCLUSIVE"))
        (at_the_start,) = warnings_of_a_run()
    assert "locked" in midway and "locked" in at_the_start


def test_the_users_folder_cannot_be_made(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.warns(RuntimeWarning, match="scored without it"):
        assert cache.default_folder() is None


def test_the_key_covers_the_whole_order_and_the_installed_packages(monkeypatch, tmp_path):
    request, reply = (
        GateRequest("answer", RolloutTask(SPEC), GateSettings(1.0, "h100")),
        GateReply(Verdict("UNKNOWN", reason="why")),
    )
    others = [
        replace(request, answer="another"),
        *(replace(request, task=replace(request.task, **{field.name: "x"})) for field in fields(RolloutTask)),
        replace(request, settings=replace(request.settings, device="a100")),
        replace(request, settings=replace(request.settings, unconfined=True)),
    ]
    with closing(cache.ReplyCache(FOLDER)) as kept:
        kept.put(request, reply)
        assert kept.get(replace(request, settings=replace(request.settings, timeout=2.0))) == reply
        assert not any(map(kept.get, others))
    (tmp_path / "helper-2.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with closing(cache.ReplyCache(FOLDER)) as kept:
        assert kept.get(request) is None


@pytest.mark.parametrize("folder", [FOLDER, None])
def test_the_oldest_replies_are_dropped(monkeypatch, checked, folder):
    monkeypatch.setattr(cache, "_CAPACITY", 2)
    with formalera.Gate(1, cache=folder, unconfined=True) as gate:
        gate.check_many([*ANSWERS, *reversed(ANSWERS)], spec=SPEC)
    assert checked == [*ANSWERS, "one"]
