"""Chains of proved kernels, on the small model in chained/. An oracle in plain torch says which ones are wrong."""

import json
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import formalera
from formalera.api import conformance, functions
from formalera.api.chains import check_chains
from formalera.targets.options import Options

CHAINED = Path(__file__).parent / "chained"
SOURCE = (CHAINED / "decoder.py").read_text()
MARKS = SOURCE[SOURCE.index("@formalera") : SOURCE.index("def forward")]
RESIDUAL, STORE_K, HEAD = "x = ops.add(x, update)", "keys[seen:end] = k", 'return ops.linear(x, weights["head.w"])'
ATTEND, FADE = "o = ops.attend(k, keys[:end], values[:end])", 'update, cache[at + "fade.state"] = ops.fade(h, state)'
OPTIONS = Options(verifying=True, reals=True, jobs=1)


def edited(edits):
    source = SOURCE
    for old, new in edits.items():
        assert old in source
        source = source.replace(old, new)
    return source


@pytest.fixture(scope="module")
def proved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chained")
    shutil.copytree(CHAINED, folder, dirs_exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        report, _ = functions.check(["ops.py"], OPTIONS, None, keep=True)
    assert report.level == "PROVED"
    return SimpleNamespace(folder=folder, kernels=report.results)


@pytest.fixture
def check(proved, monkeypatch):
    """The whole report on an edited decoder. The kernels are proved once."""
    monkeypatch.chdir(proved.folder)

    def run(edits, kernels=proved.kernels):
        Path("decoder.py").write_text(edited(edits))
        rows, _ = check_chains("model.py", [Path("decoder.py").absolute()], kernels, OPTIONS, None)
        return conformance.Conformance("model.py", (), kernels, tuple(rows))

    return run


def verdicts(report):
    return [*(row.result.result for row in report.chains), *(pair.status for pair in report.continuations)]


def _conv(x, w, past):
    joined = torch.cat([past, x])
    return torch.nn.functional.silu(joined[:-1] * w[:, 0] + joined[1:] * w[:, 1]), joined[-1:]


def _fade(x, state):
    return torch.stack([state := state / 2 + row for row in x]), state


def _attend(q, k, v):
    hidden = torch.ones(len(q), len(k)).triu(1 + len(k) - len(q)).bool()
    return ((q[:, 0] @ k[:, 0].T / 4).masked_fill(hidden, -torch.inf).softmax(1) @ v[:, 0])[:, None]


IN_TORCH = SimpleNamespace(
    lookup=lambda ids, table: table[ids],
    add=lambda x, update, out=None: torch.add(x, update, out=out),
    linear=lambda x, w: x.flatten(1) @ w.T,
    to_head=lambda x, w: (x @ w.T)[:, None],
    conv=_conv,
    fade=_fade,
    attend=_attend,
)


def is_right_in_torch(edits):
    """Whether a prompt of 3 tokens, and then 2 more, get the logits of the model on all 5."""
    torch.manual_seed(0)
    ids, x = torch.randint(32, (5,)), lambda *shape: torch.randn(*shape) / 3
    weights, cache = {"tokens.table": x(32, 16), "places.table": x(32, 16), "head.w": x(16, 16)}, {}
    h = weights["tokens.table"][ids] + weights["places.table"][:5]
    for even, odd in ("layers[0].", "layers[1]."), ("layers[2].", "layers[3]."):
        weights[even + "conv.w"] = taps = x(16, 2)
        k, v, o = (weights.setdefault(f"{odd}{name}_proj.w", x(16, 16)) for name in "kvo")
        cache |= {even + "conv.past": x(1, 16), even + "fade.state": x(16)}
        cache |= {odd + "decode.k": x(8, 1, 16), odd + "decode.v": x(8, 1, 16)}
        h = h + _fade(_conv(h, taps, torch.zeros(1, 16))[0], torch.zeros(16))[0]
        h = h + _attend(*((h @ w.T)[:, None] for w in (k, k, v)))[:, 0] @ o.T
    expected = h @ weights["head.w"].T
    Path("in_torch.py").write_text(edited(edits))
    with mock.patch.dict(sys.modules, ops=IN_TORCH):
        forward = runpy.run_path("in_torch.py")["forward"]
    logits = [forward(ids[start:end], weights, cache, start) for start, end in ((0, 3), (3, 4), (4, 5))]
    return torch.allclose(torch.cat(logits), expected, atol=1e-4)


RIGHT = {
    "as written": {},
    "a sum the other way round": {RESIDUAL: "x = ops.add(update, x)"},
    "cat beside the cache": {ATTEND: "o = ops.attend(k, torch.cat([keys[:seen], k]), torch.cat([values[:seen], v]))"},
    "states copied in place": {FADE: 'update, final = ops.fade(h, state); cache[at + "fade.state"].copy_(final)'},
    "a kernel that writes into a slice": {RESIDUAL: "x = ops.add(x, update, x.new_empty(len(x) + 1, 16)[1:])"},
    "views, and a branch on a size": {RESIDUAL: "x = ops.add(x.T.clone().T if len(x) > 2 else x.view(-1, 16), update)"},
}


@pytest.mark.sweep(one_in=3)
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_chain_is_proved(check, name):
    assert is_right_in_torch(RIGHT[name])
    assert verdicts(check(RIGHT[name])) == ["PASSED"] * 3


# Each is (old, new), and whether the prefill and the decoding step fail. The fault is on the line that is edited.
WRONG = {
    "a swapped residual": (RESIDUAL, "x = ops.add(update, update)", True, True),
    "a stale slot": (STORE_K, "keys[max(seen - 1, 0) :][: len(x)] = k", False, True),
    "a wrong position": ("arange(seen, seen + len(ids)", "arange(0, len(ids)", False, True),
    "values in the keys' slot": (STORE_K, "keys[seen:end] = v", True, True),
    "keys and values swapped": (ATTEND, "o = ops.attend(k, values[:end], keys[:end])", True, True),
    "no history": (ATTEND, "o = ops.attend(k, k, v)", False, True),
    "a history without the token": (
        ATTEND,
        "o = ops.attend(k, keys[: seen or end], values[: seen or end])",
        False,
        True,
    ),
    "another layer's weight": ('weights[at + "v_proj.w"]', 'weights["layers[1].v_proj.w"]', True, True),
    "another layer's state": ("ops.fade(h, state)", 'ops.fade(h, cache["layers[0].fade.state"])', True, True),
    "a state that is dropped": (FADE, "update, _ = ops.fade(h, state)", True, True),
    "a state that is not cleared": ("ops.fade(h, state)", 'ops.fade(h, cache[at + "fade.state"])', True, False),
    "a state that is always cleared": ("ops.fade(h, state)", "ops.fade(h, torch.zeros_like(state))", False, True),
    "a transposed weight": ('weights["head.w"]', 'weights["head.w"].T.contiguous()', True, True),
    "a change through an alias": (RESIDUAL, "x.view(-1)[:1].zero_(); x = ops.add(x, update)", True, True),
    "at some sizes only": (RESIDUAL, "x = ops.add(x, x if len(x) == 3 else update)", True, False),
    "a scaled result": (HEAD, HEAD + " * 2", True, True),
}


@pytest.mark.sweep(one_in=8, keep=lambda name: name in [*WRONG][:3])
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_chain_fails_on_its_line(check, name):
    old, new, *fails = WRONG[name]
    assert not is_right_in_torch({old: new})
    report, line = check({old: new}), SOURCE[: SOURCE.index(old)].count("\n") + 1
    assert verdicts(report) == [*("FAILED" if fail else "PASSED" for fail in fails), "UNKNOWN"]
    findings = [finding for row in report.chains for finding in row.result.findings]
    assert {(finding.code, finding.file, finding.line) for finding in findings} == {("wrong-value", "decoder.py", line)}
    assert report.result == "FAILED"


def test_a_layer_that_is_left_out_fails(check):
    assert not is_right_in_torch(edits := {"range(4)": "range(3)"})
    assert verdicts(check(edits)) == ["FAILED", "FAILED", "UNKNOWN"]


IMPORT, LOOP = "import formalera\n", "    for layer in range(4):\n"
PATCH = "ops.FADE = ops.tl.constexpr(0.25)\n"
NOT_PROVED = {
    "a constant patched on import": ({IMPORT: IMPORT + PATCH}, "launch of `_fade`"),
    "a constant patched for the call": (
        {FADE: f"kept = ops.FADE; {PATCH}    {FADE}; ops.FADE = kept"},
        "launch of `_fade`",
    ),
    "a kernel patched under its wrapper": (
        {IMPORT: IMPORT + "ops._linear = ops._conv\n"},
        "launch of `_conv`",
    ),
    "a sum in place": ({RESIDUAL: "x = ops.add(x, update, x)"}, "launch of `_add`"),
    "another dtype": ({RESIDUAL: "x = ops.add(x.float(), update.float()).bfloat16()"}, "launch of `_add`"),
    "an address that is not aligned": (
        {RESIDUAL: "x = ops.add(x, update, x.new_empty(x.numel() + 1)[1:].view(-1, 16))"},
        "launch of `_add`",
    ),
    "sizes outside the proof": ({HEAD: HEAD.replace("(x,", "(x.repeat(2, 1),") + "[: len(x)]"}, "launch of `_linear`"),
    "a rounded state": ({"ops.fade(h, state)": "ops.fade(h, state.bfloat16().float())"}, "rounded"),
    "a sum in torch": ({RESIDUAL: "x = x + update"}, "torch has computed"),
    "an index tensor": ({STORE_K: "keys[torch.arange(seen, end, device=x.device)] = k"}, "not modelled"),
    "a weight that is overwritten": ({HEAD: f"y = {HEAD[7:]}; weights['head.w'].zero_(); return y"}, "writes to"),
    "a weight that is replaced": ({HEAD: f"y = {HEAD[7:]}; weights['head.w'] = y; return y"}, "replaces"),
    "a note in the cache": ({LOOP: "    cache['note'] = seen\n" + LOOP}, "with the key 'note'"),
    "a note on a tensor": ({STORE_K: STORE_K + "; keys.note = 1"}, "plain tensor"),
    "another stream": ({RESIDUAL: "with torch.cuda.stream(torch.cuda.Stream()): " + RESIDUAL}, "not modelled"),
    "a right use of what a kernel leaves beside its outputs": (
        {
            'h, cache[at + "conv.past"] = ops.conv(x, weights[at + "conv.w"], past)': (
                "joined, h = torch.cat([past, x]), torch.empty_like(x)\n"
                '    ops._conv[(len(x),)](joined, weights[at + "conv.w"], h)\n'
                '    _, cache[at + "conv.past"] = joined[-1:].clone(), joined[-1:].clone()'
            )
        },
        "no spec says",
    ),
    "a counter": ({IMPORT: IMPORT + "CALLS = []\n", LOOP: "    CALLS.append(1)\n" + LOOP}, "on every call"),
    "a result in the cache's memory": (
        {
            HEAD: f"both = torch.cat([cache['layers[0].conv.past'], {HEAD[7:]}])\n    "
            "cache['layers[0].conv.past'] = both[:1]\n    return both[1:]"
        },
        "sharing its memory",
    ),
}


@pytest.mark.sweep(one_in=3)
@pytest.mark.parametrize("name", NOT_PROVED)
def test_what_is_neither_proved_nor_witnessed_is_unknown(check, name):
    edits, reason = NOT_PROVED[name]
    mark = MARKS.splitlines(keepends=True)[name != "sizes outside the proof"]
    ((result,),) = [[row.result for row in check({**edits, MARKS: mark}).chains]]
    assert result.result == "UNKNOWN" and result.reason.startswith("decoder.py:") and reason in result.reason


def test_a_wrapper_counts_for_what_it_does_and_not_for_its_marks(check):
    wrapper = "import functools\nreal = ops.add\nops.add = functools.wraps(real)(lambda x, update: real(x, {}))\n"
    assert verdicts(check({IMPORT: IMPORT + wrapper.format("update")})) == ["PASSED"] * 3
    assert verdicts(check({IMPORT: IMPORT + wrapper.format("x")})) == ["FAILED", "FAILED", "UNKNOWN"]


def test_a_flag_that_the_prefill_sets_for_the_decoding_step_keeps_the_two_from_passing(check):
    flag = "    if not seen:\n        FLAGS['filled'] = True\n    elif FLAGS:\n        x = ops.add(x, x)\n"
    assert not is_right_in_torch(edits := {IMPORT: IMPORT + "FLAGS = {}\n", LOOP: flag + LOOP})
    assert verdicts(check(edits)) == ["PASSED", "PASSED", "UNKNOWN"]


def test_a_chain_is_not_proved_unless_its_kernels_are(check, proved):
    report = check({}, [result for result in proved.kernels if not result.spec.endswith("decode")])
    assert verdicts(report) == ["PASSED", "UNKNOWN", "UNKNOWN"]


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        (HEAD, HEAD + ", x", "wrong-output-type"),
        (HEAD, HEAD + ".float()", "wrong-output-type"),
        ("head.w", "w", "raises"),
    ],
)
def test_a_broken_call_fails(check, old, new, code):
    assert [finding.code for row in check({old: new}).chains for finding in row.result.findings] == [code] * 2


def test_a_cache_may_grow(check):
    edits = {
        "numbered=": "grows=True, numbered=",
        '= cache[at + "conv.past"]': '= cache.get(at + "conv.past")',
        'cache[at + "fade.state"]\n': 'cache.get(at + "fade.state")\n',
        "torch.zeros_like(past), torch.zeros_like(state)": "x.new_zeros(1, 16), x.new_zeros(16, dtype=torch.float32)",
        SOURCE[SOURCE.index("    keys, values, end") : SOURCE.index("    return ops.linear(o")]: (
            "    for key, new in (at + 'decode.k', k), (at + 'decode.v', v):\n"
            "        cache[key] = torch.cat([cache[key], new]) if seen else new\n"
            "    o = ops.attend(k, cache[at + 'decode.k'], cache[at + 'decode.v'])\n"
        ),
    }
    assert verdicts(check(edits)) == ["PASSED"] * 3
    assert verdicts(check({**edits, "[cache[key], new]": "[new, cache[key]]"})) == ["PASSED", "FAILED", "UNKNOWN"]


@pytest.mark.parametrize(("rows", "verdict"), [("-1:", "PASSED"), (":1", "FAILED")])
def test_the_last_token_alone(check, rows, verdict):
    edits = {
        MARKS: '@formalera.chains("model.py", numbered="positions", last=True)\n',
        "linear(x, ": f"linear(x[{rows}], ",
    }
    assert verdicts(check(edits)) == [verdict]


def test_one_layer_with_no_cache(check):
    layer = (
        '@formalera.chains("model.py", layers=1)\n@formalera.chains("model.py", layers=3)\n'
        "def layer(x, weights, layers):\n"
        "    k, v, o = (weights[f'layers[{layers[0]}].{name}_proj.w'] for name in 'kvo')\n"
        "    k, v = ops.to_head(x, k), ops.to_head(x, v)\n"
        "    return ops.add(x, ops.linear(ops.attend(k, k, v), o))\n"
    )
    assert verdicts(check({MARKS: layer})) == ["PASSED"] * 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "def forward(ids,",
            "def forward(tokens,",
            "nothing supplies `tokens`; a chain is given, by name: ids, weights",
        ),
        ('numbered="positions")', 'numbered="x")', "`numbered` must name an integer input"),
        ('numbered="positions")', "layers=4)", "has no layers range"),
        ('"model.py", numbered="positions")', '"modle.py")', "cannot read the spec file"),
    ],
)
def test_a_slip_in_a_mark_is_a_usage_error(check, old, new, message):
    with pytest.raises(formalera.UsageError, match=message):
        check({old: new})


def test_the_command_reports_the_chains(cli):
    shutil.copytree(CHAINED, "small")
    words = "conformance", "small/model.py", "small/ops.py", "small/decoder.py", "--reals", "--jobs", 1
    run = cli(*words, "--json")
    report = json.loads(run.out)
    assert [(chain["kernel"], chain["level"], chain["claim"]) for chain in report["chains"]] == [
        ("forward", "PROVED", "reals")
    ] * 2
    assert report["continuations"] == [{"prefill": 0, "decode": 1, "result": "PASSED", "reason": None}]
    assert all(node["splits"] for node in report["nodes"]) and run.status == 0

    Path("small/decoder.py").write_text(edited({ATTEND: "o = ops.attend(k, k, v)"}))
    run = cli(*words)
    lines = [" ".join(line.split()) for line in run.out.splitlines()]
    assert "forward the model, one more token FAILED F-0001" in lines and run.status == 1
    assert lines[-1] == "small/model.py: 3 chains · 1 passed · 1 failed · 1 unknown"
    assert "seen=1, room=2" in cli("explain", "F-0001").out
    assert cli("conformance", "small/model.py", "small/decoder.py").status == 2


def test_the_order_of_the_cache_s_keys_is_state(check):
    moved = (
        "    assert [*cache][0] == 'layers[0].conv.past'\n    cache['layers[0].conv.past'] = cache.pop([*cache][0])\n"
    )
    assert verdicts(check({LOOP: moved + LOOP})) == ["PASSED", "PASSED", "UNKNOWN"]


TWO_SUMS = """
from formalera.specs import layers as L
from formalera.specs.language import Model, Node

MODEL = Model("two", "1", [Node("narrow", L.add(4, 16), "a, b -> c"), Node("wide", L.add(4, 32), "x, y -> z")])
"""
ONE_TUNER = """
import torch, triton, triton.language as tl, formalera

def fitting(configs, args, **_):
    return [config for config in configs if config.kwargs["BLOCK"] == args["N"]]

CONFIGS = [triton.Config({"BLOCK": block}, num_warps=warps) for block in (16, 32) for warps in (1, 2)]

@triton.autotune(CONFIGS, key=KEY, prune_configs_by={"early_config_prune": fitting})
@triton.jit
def _add(X, Y, Z, N, BLOCK: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, BLOCK)
    tl.store(Z + at, tl.load(X + at) + tl.load(Y + at))

@formalera.implements("model.py:narrow")
@formalera.implements("model.py:wide")
def add(x, y):
    _add[(4,)](x, y, z := torch.empty_like(x), x.shape[1])
    return z

@formalera.chains("model.py")
def both(a, b, x, y):
    return add(a, b), add(x, y)
"""


@pytest.mark.parametrize(("key", "verdict"), [(["N"], "PASSED"), ([], "UNKNOWN")])
def test_a_tuner_may_not_carry_its_choice_to_a_node_that_prunes_it(key, verdict, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(TWO_SUMS)
    Path("tuned.py").write_text(ONE_TUNER.replace("KEY", repr(key)))
    report, _ = conformance.check("model.py", ["tuned.py"], OPTIONS, None)
    assert verdicts(report) == [verdict] and all(row.status == "PASSED" for row in report.rows)
