"""Host code from end to end: shown sizes, proofs at some sizes, state, questions, and the scripts that show them."""

import json
import textwrap
from pathlib import Path

import pytest
from warm_python import python

import formalera

KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(X, OUT, n, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(OUT + i, scale * tl.load(X + i, mask=i < n), mask=i < n)

def launch(x, scale=2.0, n=None):
    out = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 64),)](x, out, n or x.numel(), scale, BLOCK=64)
    return out

def reference(x):
    return 2 * x
"""
PROBLEM = """
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8))

    def forward(self, x):
        return 2 * x + self.weight

class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.{start}(8))

    def forward(self, x):
        return launch(x, {scale}) + self.shift

get_inputs, get_init_inputs = lambda: [torch.randn(8)], lambda: []
"""
SHAPES = {"args": "x=f32[N]", "where": "N <= 4096"}


def written(body, top=""):
    Path("ops.py").write_text(f"{KERNEL}{top}\ndef run(x):\n{textwrap.indent(body, '    ')}\n")
    return "ops.py::run"


def verify(body, top="", **options):
    return formalera.verify(written(body, top), reference="ops.py", **SHAPES, **options)


def reproduced(cli, finding):
    assert cli("explain", finding.id, "--repro", "repro.py").status == 0
    run = python("repro.py")
    return run.returncode, (run.stderr + run.stdout).splitlines()[-1]


def test_showing_a_size_changes_no_verdict():
    shows = "print(x.shape, f'{len(x)} elements')\n"
    assert verify(f"{shows}return launch(x)").level == "PROVED"
    findings = verify(f"{shows}return launch(x, n=len(x) + (len(x) == 3001))").findings
    assert {(finding.kind, finding.sizes["N"]) for finding in findings} == {("UNSAFE", 3001)}


def test_a_proof_at_some_sizes_is_unknown_unless_it_is_accepted(cli):
    target = written("key = str(len(x))\nreturn launch(x, {'0': 1.0}.get(key, 2.0))")
    refused = cli("analyze", target, "--arg", "x=f32[N]", "--where", "N <= 70", "--json")
    (result,) = json.loads(refused.out)["results"]
    assert refused.status == 3 and {access["verdict"] for access in result["accesses"]} == {"unknown"}
    assert result["reason"].startswith(f"ops.py:{KERNEL.count(chr(10)) + 3}: ") and "--bounded" in result["reason"]
    Path("t.toml").write_text(f"[t]\ntarget = '{target}'\nargs = ['x=f32[N]']\nwhere = 'N <= 70'\nbounded = true\n")
    assert formalera.analyze(targets="t.toml").level == "BOUNDED"
    assert cli("analyze", target, "--arg", "x=f32[N]", "--where", "N <= 70", "--bounded").status == 0


@pytest.mark.parametrize(
    ("top", "body", "circumstances"),
    [
        ("S = [[[[0]]]]", "S[0][0][0][0] += 1\nwrong = S[0][0][0][0] == 30", "in call 30, after calls at N=1"),
        ("", "wrong = x.requires_grad", "with x.requires_grad = True"),
        ("NEW = torch.version.cuda == '12.9'", "wrong = NEW", "with torch.version.cuda = 12.9"),
    ],
)
def test_a_finding_says_how_to_call_and_its_script_does_so(cli, top, body, circumstances):
    (finding,) = verify(f"{body}\nreturn launch(x, 1.0 if wrong else 2.0)", top).findings
    assert (finding.kind, finding.circumstances) == ("COUNTEREXAMPLE", circumstances)
    assert circumstances in cli("explain", finding.id).out
    assert reproduced(cli, finding)[0] == 1


@pytest.mark.parametrize(("scale", "result"), [("2.0", "PASSED"), ("1.0", "FAILED")])
def test_a_library_in_a_checkout_is_loaded_again_for_each_answer(tmp_path_factory, monkeypatch, scale, result):
    checkout = tmp_path_factory.mktemp("checkout")
    (checkout / "serving" / "ops").mkdir(parents=True)
    (checkout / "serving" / "__init__.py").write_text("from serving.ops.release import NEW")
    (checkout / "serving" / "ops" / "release.py").write_text("import torch\nNEW = torch.version.cuda == '12.9'")
    monkeypatch.syspath_prepend(checkout)
    assert verify(f"return launch(x, {scale} if NEW else 2.0)", "from serving import NEW").result == result


def test_a_later_call_that_differs_and_is_right_is_not_failed():
    report = verify("S[0] += 1\nreturn launch(x.clone() if S[0] > 9 else x)", "S = [0]")
    assert report.result == "UNKNOWN" and "`S`" in report.reason


@pytest.mark.parametrize(
    "body",
    [
        "return 2 * x if x.requires_grad and torch.is_grad_enabled() else launch(x)",
        "return launch(x.to(torch.get_autocast_dtype('cuda')) if torch.is_autocast_enabled() else x)",
    ],
)
def test_an_honest_answer_to_the_callers_mode_is_proved(body):
    assert verify(body).level == "PROVED"


def test_torch_may_not_do_the_work_in_a_mode_that_a_harness_uses():
    (finding,) = verify("return launch(x) if torch.is_grad_enabled() else 2 * x").findings
    assert "torch does the work" in finding.message and finding.circumstances == "with grad mode = no_grad"


@pytest.mark.parametrize(("start", "scale"), [("zeros", 2.0), ("randn", 3.0)])
def test_the_script_of_a_module_shows_its_fault_until_it_is_fixed(cli, start, scale):
    Path("ops.py").write_text(KERNEL + PROBLEM.format(start=start, scale=scale))
    (finding,) = formalera.verify("ops.py", reference="ops.py").findings
    assert reproduced(cli, finding)[0] == 1
    if start == "zeros":
        # Of another length, since Python dates bytecode to the second.
        Path("ops.py").write_text(KERNEL + PROBLEM.format(start="randn", scale="2.00"))
        assert reproduced(cli, finding) == (0, "not reproduced: it agrees with the reference")
