"""Which plug-ins a run loads, and who may trust them."""

import copy
import operator
from dataclasses import fields
from importlib import metadata
from pathlib import Path

import pytest
import triton
import triton.language as tl

import formalera
from formalera.domains import theories
from formalera.domains.rules.algebra import ALGEBRA
from formalera.domains.values.intervals import INTERVALS
from formalera.engine.checks.table import STEP_CHECKS
from formalera.engine.ir.registry import Registry
from formalera.extend import Domain
from formalera.targets import plugins
from formalera.targets.options import Options

FLAT = Domain("flat", True, False, operator.le, operator.or_, operator.or_)
FLAT_FILE = 'from formalera.extend import Domain\nFLAT = Domain("flat", True, False, lambda a, b: a <= b, max, max)\n'


@triton.jit
def copy_one(X, Y):
    tl.store(Y, tl.load(X))


@formalera.shapes("x=f32[4]")
def first(x):
    y = x.new_empty(1)
    copy_one[(1,)](x, y)
    return y


def loaded(tables, **run):
    run = Options(**{"installed_domains": False, **run})
    return plugins.registries(run, [Options(domains=own).under(run) for own in tables])


def test_every_kind_that_a_registry_holds_can_be_loaded():
    assert {field.name for field in fields(Registry)} == {*plugins.KINDS, "trusted"}


def test_a_name_is_trusted_only_where_it_is_loaded():
    having, plain = loaded([(FLAT,), ()], trust=("flat",))
    assert (having.trusted_domains, plain.trusted) == ((FLAT,), frozenset())
    assert loaded([()], domains=(FLAT,)) == [Registry(domains=(FLAT,))]


@pytest.mark.parametrize(
    ("domains", "trust", "message"),
    [
        ([FLAT], "falt", "no loaded plug-in is named 'falt'; did you mean 'flat'"),
        ([FLAT], "intervals", "the loaded ones are flat"),
        ([], "flat", "load it with --domain"),
        ([FLAT], [FLAT], "`trust` must be a list of strings"),
    ],
)
def test_trusting_what_is_not_loaded_is_a_usage_error(domains, trust, message):
    with pytest.raises(formalera.UsageError, match=message):
        formalera.analyze(first, domains=domains, trust=trust, installed_domains=False)


def test_a_targets_file_cannot_grant_trust():
    Path("t.toml").write_text(f'[t]\ntarget = "{__file__}::first"\ntrust = ["flat"]')
    with pytest.raises(formalera.UsageError, match="only the command line can give --trust"):
        formalera.analyze(targets="t.toml")


def test_a_targets_file_cannot_replace_an_installed_plugin_that_is_trusted(monkeypatch):
    entry = metadata.EntryPoint("flat", f"{__name__}:FLAT", plugins.GROUP)
    monkeypatch.setattr(metadata, "entry_points", lambda group: [entry])
    (file := Path("flat.py").absolute()).write_text(FLAT_FILE)
    run = {"trust": ("flat",), "installed_domains": True}
    with pytest.raises(formalera.UsageError, match="replaces the installed 'flat'"):
        loaded([(file,)], **run)
    assert loaded([("flat",)], **run)[0].trusted_domains == (FLAT,)
    (chosen,) = loaded([(file,)], domains=(file,), **run)[0].trusted_domains
    assert chosen is not FLAT


@pytest.mark.parametrize(
    "own", [INTERVALS, theories.BUILT_IN["distinct"], ALGEBRA[0], STEP_CHECKS[0]], ids=lambda own: own.name
)
def test_a_built_in_name_cannot_be_taken(own):
    assert loaded([(own,)]) == [Registry()]
    with pytest.raises(formalera.UsageError, match=f"named {own.name!r}, and one is built in"):
        loaded([(copy.copy(own),)])


def test_a_pass_names_what_it_trusts_everywhere_and_strict_refuses_it(formalera_command):
    Path("flat.py").write_text(FLAT_FILE)
    given, listed = ("analyze", f"{__file__}::first", "--domain", "flat.py"), "the plug-in `flat` is trusted"
    assert formalera_command(*given, "--strict").status == 0
    done = formalera_command(*given, "--trust", "flat", "--html", "page.html")
    assert done.status == 0 and f"assumption: {listed}" in done.out and listed in Path("page.html").read_text()
    (result,) = formalera_command(*given, "--trust", "flat", "--strict", "--json").results
    assert (result["result"], result["assumptions"]) == ("UNKNOWN", [listed]) and listed in result["reason"]
