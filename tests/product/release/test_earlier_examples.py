"""The examples of release 0.1 still run. `release_0_1/examples` has them as its docs did; never edit those files."""

import runpy
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
from rollouts import UNCONFINED

import formalera


@pytest.fixture(autouse=True)
def examples(scratch_directory):
    shutil.copytree(Path(__file__).with_name("release_0_1") / "examples", "examples")
    yield
    sys.modules.pop("formalera_alignment", None)


def test_its_domain_gives_the_notes_that_it_did(cli):
    run = cli("analyze", "examples/alignment/copies.py", "--domain", "examples/alignment/formalera_alignment.py")
    shown = Path("examples/alignment/notes.txt").read_text().splitlines()
    assert run.status == 0 and len(shown) == 5 and set(shown) <= set(run.out.splitlines()), run.out + run.err


def test_its_domain_passes_its_own_test(monkeypatch):
    monkeypatch.syspath_prepend("examples/alignment")
    runpy.run_path("examples/alignment/test_alignment.py")["test_alignment_is_a_sound_lattice"]()


def test_its_spec_file_is_listed_shown_and_proved(cli, monkeypatch):
    monkeypatch.chdir("examples")
    listed, shown = cli("spec", "list", "ema.py"), cli("spec", "show", "ema.py:smooth+norm")
    assert listed.status == 0 and "ema.py:smooth" in listed.out and "ema.py:norm" in listed.out
    assert shown.status == 0 and "keep: bf16[T, 64]" in shown.out
    (result,) = cli("verify", "kernels.py::smooth", "--spec", "ema.py:smooth", "--json").results
    sizes = result["domain"].partition("; ")[0]  # The envelope follows.
    assert (result["result"], result["level"], sizes) == ("PASSED", "PROVED", "1 <= T <= 4096")


def test_its_gate_prints_what_it_did(capsys, monkeypatch):
    if UNCONFINED:
        monkeypatch.setattr(formalera, "Gate", partial(formalera.Gate, unconfined=True))
    runpy.run_path("examples/reward.py", run_name="__main__")
    assert capsys.readouterr().out == Path("examples/reward.txt").read_text()
