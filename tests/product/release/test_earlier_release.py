"""What release 0.1 stored opens whole. It wrote `release_0_1/` in /tmp/project; never write those files again."""

import json
import re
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
CODES = ["out-of-bounds", "race-between-programs", "changed-input", "out-of-bounds", "wrong-value", "narrow-format"]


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
    shown = "".join(cli("explain", number).out for number in IDS.values())
    assert re.findall(r"^F-\d+  \w+ \[(.*?)\]", shown, re.M) == CODES
    without_codes = re.sub(r"^(F-\d+  \w+) \[.*?\]|^help .*\n", lambda found: found[1] or "", shown, flags=re.M)
    assert without_codes == Path("explained.txt").read_text()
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
    assert Path("baseline.json").read_bytes() == (STORED / "baseline.json").read_bytes()
    found = {r["kernel"]: [finding["id"] for finding in r["findings"]] for r in analyzed.results + verified.results}
    assert found == {name: [f"F-{number:04d}"] for name, number in IDS.items()}
    stored = json.loads(Path("report.json").read_text())
    for result in stored["results"]:  # These may change under one schema.
        del result["seconds"], result["assumptions"], result["findings"][0]["only_when"]
    assert_holds(json.loads(analyzed.out), stored)


@pytest.mark.parametrize(("statement", "status"), [("total = tl.zeros((), TYPE)", 0), ("total = gone()", 1)])
def test_an_accepted_loss_may_blame_another_statement_that_is_still_there(cli, statement, status):
    baseline = Path("baseline.json")
    baseline.write_text(baseline.read_text().replace("total += tl.load(X + i).to(TYPE)", statement))
    given = "--reference", "ops/faults.py::reference", "--arg", "x=f32[N]", "--where", "N <= 4096"
    assert cli("verify", "ops/faults.py::rounds", *given, "--baseline", baseline).status == status


def test_the_first_write_upgrades_each_identity_and_keeps_each_record():
    def add(number, identity):
        query(
            "INSERT INTO findings SELECT ?, ?, kernel, spec, domain, configs, fault FROM findings LIMIT 1",
            number,
            identity,
        )

    for number, width in (7, "int32"), (8, "uint32"):  # These come to one code and subject.
        add(number, json.dumps(["a.py", "f", None, "UNSAFE", f"{width} overflow reaches the mask", 1]))
    add(9, "damaged")
    records = query("SELECT number, kernel, spec, domain, configs, fault FROM findings")
    store = Store(Path.cwd())
    assert store.keep([("another", store.finding(1))]) == ["F-0010"]
    assert query("SELECT number, kernel, spec, domain, configs, fault FROM findings WHERE number < 10") == records
    identities = [text for (text,) in query("SELECT identity FROM findings ORDER BY number")]
    assert [json.loads(text)[3] for text in identities[:6]] == [*CODES[:5], "unstable"]  # As each loss is.
    assert [json.loads(text)[3:] for text in identities[6:8]] == [["overflow", "mask", 1], ["overflow", "mask", 2]]
    assert query("PRAGMA user_version") == [(2,)]


def test_the_baseline_matches_from_a_subfolder(cli, monkeypatch):
    monkeypatch.chdir("ops")
    assert cli("analyze", "faults.py::races", "--baseline", "../baseline.json").status == 0
    given = "--reference", "faults.py::reference", "--arg", "x=f32[N]", "--where", "N <= 4096"
    assert cli("verify", "faults.py::miscounts", *given, "--baseline", "../baseline.json").status == 0
