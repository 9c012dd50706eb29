"""References as inference libraries write them for experts and for pages, beside torch."""

import numpy as np
import pytest
import torch
from beside_torch import check, lowered

from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.engine.ir.errors import Unsupported

EXPERTS = ["logits=f32[T,20]", "x=f32[T,3]", "w=f32[20,3,3]"]


def by_slot(logits, x, w):
    top, ids = logits.topk(6)
    shares, out = top.softmax(-1), torch.zeros_like(x)
    for e in range(20):
        for k in range(6):
            mask = ids[:, k] == e
            if not mask.any():
                continue
            rows = mask.nonzero().squeeze(1)
            out.index_add_(0, rows, x[rows] @ w[e] * shares[rows, k].unsqueeze(1))
    return out


def by_groups(logits, x, w):
    groups = logits.view(-1, 4, 5).topk(2, sorted=False)[0].sum(-1).topk(2, sorted=False)[1]
    kept = torch.zeros_like(logits[:, :4]).scatter_(1, groups, 1.0).repeat_interleave(5, 1)
    ids = logits.masked_fill(kept == 0, -1e30).topk(3, sorted=False)[1]
    out = torch.zeros_like(x)
    for e in range(20):
        rows = (ids == e).any(1).nonzero().squeeze(1)
        out.index_add_(0, rows, x.index_select(0, rows) @ w[e] * logits[rows, e].unsqueeze(1))
    return out


@pytest.mark.parametrize("reference", [by_slot, by_groups])
def test_experts(reference):
    check(reference, EXPERTS, ["2 <= T"], {"T": 5})


def test_bincount():
    check(lambda ids, w: ids.bincount(minlength=len(w)) * w, ["ids=i32[T] in 0..E-1", "w=f32[E]"], [], {"T": 9, "E": 4})
    with pytest.raises(Unsupported, match="bincount"):
        lowered(lambda ids: ids.bincount(minlength=4), ["ids=i32[T] in 0..4"])


def formula_at(function, args, sizes=(), **arrays):
    (output,) = lowered(function, args).spec.outputs
    shape = [evaluate(size, {v: sizes[v.name] for v in size.free}) for size in output.sizes]
    at = {v: sizes[v.name] for v in output.formula.free if v.name in sizes}
    at |= dict(zip(output.indices, np.indices(shape, sparse=True), strict=True))

    def read(name, index):
        return arrays[name][tuple(np.clip(i, 0, n - 1) for i, n in zip(index, arrays[name].shape, strict=True))]

    return evaluate(output.formula, at, read)


def test_an_order_that_torch_leaves_open_has_no_value():
    x = np.array([1.0, 3.0, 3.0, 2.0])
    assert [*formula_at(lambda x: x.topk(3).values, ["x=f32[4]"], x=x)] == [3, 3, 2]
    assert [*formula_at(lambda x: x.argsort(stable=True), ["x=f32[4]"], x=x)] == [0, 3, 1, 2]
    for function, given in (lambda x: x.topk(1).indices, x), (lambda x: x.topk(2, sorted=False)[0], np.arange(4.0)):
        with pytest.raises(NotEvaluable, match="any order"):
            formula_at(function, ["x=f32[4]"], x=given)


def heads(x, lens):
    return torch.stack([x[b, : int(lens[b])].sum() for b in range(len(x))])


def picked(x, lens):
    return torch.stack([x[b, int(lens[b])] for b in range(len(x))])


def test_an_integer_with_no_range_is_clamped_in_a_slice_and_may_miss_as_an_index():
    x, lens = torch.randn(11, 3, dtype=torch.float64), torch.arange(-5, 6)
    given = {"args": ["x=f64[B,3]", "lens=i64[B]"], "sizes": {"B": 11}, "x": x.numpy(), "lens": lens.numpy()}
    np.testing.assert_allclose(formula_at(heads, **given), heads(x, lens))
    np.testing.assert_allclose(formula_at(picked, **given), [np.nan] * 2 + [*picked(x[2:8], lens[2:8])] + [np.nan] * 3)


def test_an_index_error_that_is_caught_is_no_gap_in_the_spec():
    def caught(x, n):
        try:
            return x[int(n)]
        except IndexError:
            return x[0] * 0 + 7

    try:
        assert formula_at(caught, ["x=f64[3]", "n=i64[]"], x=np.ones(3), n=np.array(5)) == 7
    except Unsupported as error:
        assert "IndexError" in error.reason or "catch" in error.reason or "raises" in error.reason


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float32]
)
def test_integers_viewed_as_floats(dtype):
    words = torch.cat([torch.arange(-(2**15), 2**15), torch.randint(-(2**15), 2**15, (2**16,))]).short()
    found = formula_at(lambda x: x.view(dtype).double(), [f"x=i16[{2**17}]"], x=words.long().numpy())
    np.testing.assert_array_equal(found, words.view(dtype).double())
