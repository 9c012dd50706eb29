"""The one record of options, and the three ways to fill it."""

import inspect
from pathlib import Path

import pytest

import formalera
from formalera.targets.options import OPTIONS, Options, read_options
from formalera.targets.requests import gather

CLAIM = ("reals", "tolerance", "allow_tf32")


@pytest.mark.parametrize(
    ("function", "absent"),
    [
        (formalera.analyze, {"reference", "allow_torch", "nan", "eval", "copy_weights", "update_baseline", *CLAIM}),
        (formalera.verify, {"script", "script_args", "update_baseline"}),
    ],
)
def test_each_option_is_a_keyword_with_the_same_default(function, absent):
    _, *keywords = inspect.signature(function).parameters.values()
    assert {p.name: p.default for p in keywords} == {n: getattr(Options(), n) for n in OPTIONS.keys() - absent}


def test_a_runs_options_add_to_the_lists_of_a_table_and_replace_the_rest():
    table = Options("a spec", ("x=f32[N]", "eps=1"), ("N <= 8",), device="a100", allow_torch=("conv",), strict=True)
    run = read_options({"args": "eps = 2", "where": "N > 1", "reference": print, "allow_torch": ""}, verifying=True)
    merged = table.under(run)
    assert (merged.spec, merged.reference.source, merged.allow_torch) == (None, print, ())
    assert (merged.args, merged.where) == (("x=f32[N]", "eps = 2"), ("N <= 8", "N > 1"))
    assert (merged.device, merged.strict) == ("a100", True)


def test_analyze_ignores_a_key_of_verify_but_refuses_its_flag():
    Path("ops.py").touch()
    Path("formalera.toml").write_text('[a]\ntarget = "ops.py"\nreference = "absent.py"\nnan = true')
    (request,) = gather((), Options())
    assert (request.options.reference, request.options.nan) == (None, False)
    with pytest.raises(formalera.UsageError, match="--nan is for verify"):
        read_options({"nan": True}, verifying=False)
