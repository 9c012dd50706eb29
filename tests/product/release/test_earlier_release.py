"""What release 0.1 stored opens whole. It wrote `release_0_1/` in /tmp/project; never write those files again."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from formalera.engine.ir import serial
from formalera.runtime.store import Store

STORED = Path(__file__).with_name("release_0_1")
IDS = {"strays": 1, "races": 2, "mutates": 3, "gathers": 4, "miscounts": 5, "rounds": 6}


@pytest.fixture(autouse=True)
def project(scratch_directory):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    Path(".formalera").mkdir()
    Path("store.sqlite").rename(".formalera/store.sqlite")


def query(statement, *values):
    with closing(sqlite3.connect(".formalera/store.sqlite", isolation_level=None)) as database:
        return database.execute(statement, values).fetchall()


def assert_holds(new, old):
    """`new` may have more keys."""
    if isinstance(old, dict):
        for key in old:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


def test_no_field_of_a_finding_is_lost():
    rows = query("SELECT number, fault FROM findings")
    assert [number for number, _ in rows] == [*IDS.values()]
    for number, text in rows:
        fault = Store(Path.cwd()).finding(number).fault
        assert fault.witnesses and fault.invocation
        assert_holds(json.loads(serial.dumps(fault))["value"], json.loads(text)["value"])


def test_explain_shows_what_it_did(cli):
    before = Path(".formalera/store.sqlite").read_bytes()
    assert "".join(cli("explain", number).out for number in IDS.values()) == Path("explained.txt").read_text()
    assert Path(".formalera/store.sqlite").read_bytes() == before


def test_each_finding_gives_a_repro_script(cli):
    query("UPDATE findings SET fault = replace(fault, '/tmp/project', ?)", str(Path.cwd()))
    for name, number in IDS.items():
        assert cli("explain", number, "--repro", f"{name}.py").status == 0
        compile(Path(f"{name}.py").read_text(), name, "exec")
    run = subprocess.run([sys.executable, "gathers.py"], capture_output=True, text=True)
    assert run.returncode == 1 and run.stdout.splitlines()[-1].startswith("reproduced:"), run.stderr


def test_the_baseline_matches_and_the_ids_and_the_json_stay(cli):
    verified = cli("verify", "--baseline", "baseline.json", "--json")
    analyzed = cli("analyze", "ops", "--baseline", "baseline.json", "--json")
    assert (verified.status, analyzed.status) == (0, 0)
    found = {r["kernel"]: [finding["id"] for finding in r["findings"]] for r in analyzed.results + verified.results}
    assert found == {name: [f"F-{number:04d}"] for name, number in IDS.items()}
    stored = json.loads(Path("report.json").read_text())
    for result in stored["results"]:  # These may change under one schema.
        del result["seconds"], result["assumptions"], result["findings"][0]["only_when"]
    assert_holds(json.loads(analyzed.out), stored)


def test_the_baseline_matches_from_a_subfolder(cli, monkeypatch):
    monkeypatch.chdir("ops")
    assert cli("analyze", "faults.py::races", "--baseline", "../baseline.json").status == 0
    given = "--reference", "faults.py::reference", "--arg", "x=f32[N]", "--where", "N <= 4096"
    assert cli("verify", "faults.py::miscounts", *given, "--baseline", "../baseline.json").status == 0
