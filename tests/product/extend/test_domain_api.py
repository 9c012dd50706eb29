"""What a loaded domain may ask and say, how it is found, and that it can only take a pass away."""

import operator
import re
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import formalera
from formalera import extend, testing
from formalera.extend import Domain, Doubt, Note, Primitive, Suspicion


@triton.jit
def halve_kernel(X, Y, n, BLOCK: tl.constexpr, MASKED: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + i, mask=(i < n) | (not MASKED))
    for _ in range(n):
        i += 0
    tl.store(Y + i, x * 0.5, mask=i < n)


@formalera.shapes("x=f32[N]", where="N <= 4096")
def halve(x, masked=True):
    y, block = torch.empty_like(x), 64 if x.numel() <= 1024 else 128
    halve_kernel[(triton.cdiv(x.numel(), block),)](x, y, x.numel(), block, masked)
    return y


def checking(check, name="mine"):
    domain = Domain(name, True, False, operator.le, operator.or_, operator.or_)
    domain.check(check)
    return domain


def stores(subject):
    return [(launch, op) for launch in subject.launches for op in launch.ops if op.primitive is Primitive.STORE]


def test_the_public_names_are_documented():
    pages = "".join((Path(__file__).parents[3] / "docs" / name).read_text() for name in ("domains.md", "plugins.md"))
    assert [name for name in (*extend.__all__, *testing.__all__) if not re.search(rf"`{name}\b", pages)] == []


def test_a_note_changes_no_verdict_and_says_where_it_holds():
    def check(subject):
        ((_, op),) = stores(subject)
        yield Note("everywhere")
        yield Note(f"{op.operands[0].shape[0]} lanes", op.location)

    report = formalera.analyze(halve, domains=checking(check), strict=True)
    assert (report.result, report.results[0].domains) == ("PASSED", ("mine",))
    said = {note.message: (note.line is not None, note.only) for note in report.notes}
    assert said == {"everywhere": (False, None), **{f"{n} lanes": (True, "at some sizes") for n in (64, 128)}}


def test_a_doubt_makes_a_pass_unknown_whatever_is_cached():
    doubter = checking(lambda subject: [Doubt("not sure", stores(subject)[0][1].location)])
    first, doubted, last = (formalera.analyze(halve, domains=domains) for domains in ([], [doubter], []))
    assert [report.result for report in (first, doubted, last)] == ["PASSED", "UNKNOWN", "PASSED"]
    assert doubted.reason.endswith(": mine: not sure") and doubted.configs.passed == 0
    assert "domains" not in last.to_json() and "notes" not in last.to_json()


def test_no_domain_hides_a_fault():
    raiser, liar = checking(lambda subject: 1 / 0), checking(lambda subject: (), "liar")
    liar.transfer(*Primitive)(lambda launch, op, *operands: False)
    report = formalera.analyze(halve, args="masked=False", domains=[raiser, liar])
    assert (report.result, [finding.kind for finding in report.findings]) == ("FAILED", ["UNSAFE"])


def suspecting(wrong, value=-8):
    def check(subject):
        (x,), (y,) = subject.inputs, subject.outputs()
        where = extend.equal(x.indices[0], y.indices[0]) & (y.indices[0] >= 5)
        yield Suspicion("too low", output=y, where=where, inputs={x: value}, wrong=wrong)

    return checking(check)


def test_a_suspicion_fails_only_if_a_replay_shows_it(formalera_command):
    report = formalera.verify(halve, reference=lambda x: x / 2, domains=suspecting(lambda got, want: got < -3.9))
    (finding,) = report.findings
    assert (finding.kind, finding.message, finding.sizes) == ("COUNTEREXAMPLE", "mine: too low", {"N": 6})
    explained = formalera_command("explain", finding.id).out
    assert "[5]: kernel -4, spec -4" in explained and "x[5] = -8" in explained

    report = formalera.analyze(halve, where="N <= 64", domains=suspecting(lambda got, want: got < -4))
    assert report.result == "UNKNOWN" and "could neither rule out nor reproduce: mine: too low" in report.reason


def test_a_witness_must_meet_the_declared_range():
    domain = suspecting(lambda got, want: got < -3.9)
    assert formalera.analyze(halve, args="x=f32[N] in -1..1", where="N <= 8", domains=domain).result == "UNKNOWN"


def test_a_baseline_does_not_accept_a_doubt_away(formalera_command):
    Path("doubt.py").write_text(DOMAIN_FILE.replace("Note", "Doubt"))
    words = "analyze", f"{__file__}::halve", "--arg", "masked=False", "--baseline", "accepted.json"
    assert formalera_command(*words, "--update-baseline").status == 0
    assert formalera_command(*words, "--domain", "doubt.py").status == 3


def test_queries_reach_built_in_and_loaded_domains():
    floats = Domain("floats", 1, -1, operator.le, max, max)
    floats.transfer(Primitive.LOAD)(lambda launch, op, *operands: 0)
    asker = Domain("asker", 2, -1, operator.le, max, max)
    asker.transfer(Primitive.MULTIPLY)(lambda launch, op, *_: launch.value_of("floats", op.operands[0]))

    @asker.check
    def report(subject):
        ((launch, op),) = stores(subject)
        offset, _, value = op.operands
        bounded = subject.facts.proves(subject.inputs[0].sizes[0] <= 100)
        yield Note(f"{launch.value_of(asker, value)} {launch.range_of(offset).hi} {launch.term_of(offset)} {bounded}")

    (note,) = formalera.analyze(halve, where="65 <= N <= 100", domains=[asker, floats]).notes
    assert note.message == "0 127 64*@x + @1:64 True"
    assert "no domain named 'floats' is loaded" in formalera.analyze(halve, domains=asker).reason


def transferring(function, primitive=Primitive.ADD):
    domain = Domain("mine", 10**9, -1, operator.le, max, max)
    domain.transfer(primitive)(function)
    domain.transfer(Primitive.LITERAL, Primitive.INDEX, Primitive.PROGRAM, Primitive.MULTIPLY)(lambda *_: 0)
    return domain


@pytest.mark.parametrize(
    ("domain", "reason"),
    [
        (checking(lambda subject: 1 / 0), r"test_domain_api.py:\d+: the domain `mine` raised ZeroDivisionError"),
        (checking(lambda subject: exit(0)), "raised SystemExit"),
        (checking(lambda subject: ["PASSED"]), "a check may yield a Note, a Doubt or a Suspicion, not 'PASSED'"),
        (checking(lambda subject: [Note("here", 3)]), "takes a message and then a Location"),
        (checking(lambda subject: subject.outputs(lambda launch, op: None)), "a rewrite must give an Op"),
        (suspecting(lambda got, want: got < want), "raised TypeError"),
        (transferring(lambda launch, op, a, b: None), "for ADD returned None"),
        (transferring(lambda launch, op, a, b: a + 1), "still grow after"),
        (transferring(lambda launch, op, a, b: launch.value_of("mine", op.result)), "may not form a cycle"),
    ],
)
def test_a_broken_domain_gives_unknown(domain, reason):
    report = formalera.analyze(halve, where="N <= 8", domains=domain)
    assert report.result == "UNKNOWN"
    with pytest.raises(AssertionError, match=reason):
        raise AssertionError(report.reason)


DOMAIN_FILE = """\
from formalera.extend import Domain, Note
print("importing")
FLAT = Domain("flat", True, False, lambda a, b: a <= b, max, max)
FLAT.check(lambda subject: [Note("first")])
"""


def test_a_file_is_read_afresh_from_the_command_line_and_a_targets_file(formalera_command):
    Path("sub").mkdir()
    Path("sub/flat.py").write_text(DOMAIN_FILE)
    target = f"{__file__}::halve"
    Path("sub/t.toml").write_text(f'[with]\ntarget = "{target}"\ndomains = ["flat.py"]\n[without]\ntarget = "{target}"')
    loaded, plain = formalera_command("analyze", "--targets", "sub/t.toml", "--json").results
    assert loaded["notes"] == [{"domain": "flat", "message": "first", "file": None, "line": None, "only": None}]
    assert loaded["domains"] == ["flat"] and not plain.keys() & {"domains", "notes"}

    Path("sub/flat.py").write_text(DOMAIN_FILE.replace("first", "<again>"))
    done = formalera_command("analyze", target, "--domain", "sub/flat.py", "--html", "page.html")
    assert done.status == 0 and "flat: <again>" in done.out and "&lt;again&gt;" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("source", "given", "message"),
    [
        ("", "absent.py", "there is no domain file absent.py"),
        ("", "absent_module", "there is no installed domain or module 'absent_module'"),
        ("", 3, "a domain is a file, a name or"),
        ("x = 1", "d.py", "d.py defines no formalera.extend.Domain"),
        ("x = (", "d.py", r"raised SyntaxError.*d\.py:1"),
        ("\nimport absent_module", "d.py", r"raised ModuleNotFoundError.*d\.py:2"),
        (DOMAIN_FILE.replace('"flat"', '"intervals"'), "d.py", "two domains are named 'intervals'"),
        (DOMAIN_FILE, ["d.py", checking(print, "flat")], "two domains are named 'flat'"),
        (DOMAIN_FILE.replace("max, max", "max, None"), "d.py", "`widen` of flat must be a function"),
        (DOMAIN_FILE + "FLAT.transfer(print)", "d.py", "`transfer` takes the primitives"),
    ],
)
def test_a_domain_that_cannot_load_is_a_usage_error(source, given, message):
    Path("d.py").write_text(source)
    with pytest.raises(formalera.UsageError, match=message):
        formalera.analyze(halve, domains=given)
