"""Tests as kernel authors write them, for `pytest --formalera`. Each name starts with what should become of it."""

import numpy
import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close


@triton.jit
def scale_kernel(X, Y, n, alpha, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + i, mask=i < n)
    tl.store(Y + i, alpha * (x if LIMIT is None else tl.minimum(x, LIMIT)), mask=i < n)


@triton.jit
def rows_kernel(X, IDS, Y, stride, BLOCK: tl.constexpr):
    row = tl.load(IDS + tl.program_id(0))
    tl.store(Y + tl.program_id(0), tl.sum(tl.load(X + row * stride + tl.arange(0, BLOCK))))


def scaled(x, alpha=2.0, limit=None, out=None):
    out = torch.empty_like(x) if out is None else out
    scale_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), alpha, limit, BLOCK=64)
    return out


def row_sums(x, ids):
    y = x.new_empty(len(ids))
    rows_kernel[(len(ids),)](x, ids, y, x.stride(0), x.shape[1])
    return y


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope
        return scaled(x)

    @staticmethod
    def backward(ctx, dy):
        return scaled(dy.contiguous(), ctx.slope), None


@pytest.fixture(scope="module")
def x():
    return torch.randn(3, 40, device="cuda")


def test_proved_plainly(x):
    assert_close(scaled(x), 2 * x)


def test_proved_with_the_sides_swapped_and_printed(x):
    y = scaled(x)
    print(f"largest difference: {(y - 2 * x).abs().max().item():.3f}, of {x.abs().max().item()}")
    assert torch.allclose((x + x).cpu(), y.cpu(), atol=1e-3), "they differ"


def test_proved_in_place_and_in_containers(x):
    y = x.clone()
    scaled(y[1], out=y[1])
    expected = x.clone()
    expected[1] *= 2
    assert_close({"y": [y, None]}, {"y": [expected, None]})


def test_proved_within_the_range_of_the_draw():
    x = torch.rand(100, device="cuda")
    assert_close(scaled(x, limit=1.0), 2 * x)


def test_proved_with_indices():
    x = torch.empty(5, 32).uniform_(-1, 1).cuda()
    for ids in torch.randint(5, (7,), device="cuda"), torch.tensor([4, 0], device="cuda"):
        assert_close(row_sums(x[:, :16], ids), x[ids, :16].sum(1))


def gradients(slope):
    x, dy = torch.randn(100, device="cuda", requires_grad=True), torch.randn(100, device="cuda")
    twin = x.detach().clone().requires_grad_()
    Scale.apply(x, slope).backward(dy)
    (2 * twin).backward(dy)
    assert_close(x.grad, twin.grad)


def test_proved_backward():
    gradients(2.0)


def test_proved_with_a_grid_whose_variable_moves_on(x):
    y, programs = torch.empty_like(x), 2
    scale_kernel[lambda meta: (programs,)](x, y, 120, 2.0, None, BLOCK=64)
    programs = 1
    assert_close(y, 2 * x)


def seeded(*shape):
    torch.manual_seed(0)
    return torch.randn(shape, device="cuda")


def test_proved_after_the_same_seed():
    assert_close(scaled(seeded(100)), 2 * seeded(100))


def test_proved_after_the_same_seed_of_the_gpu():
    torch.cuda.manual_seed(3)
    first = torch.randn(40, device="cuda")
    torch.cuda.manual_seed(3)
    torch.randn(5)
    assert_close(scaled(first), 2 * torch.randn(40, device="cuda"))


def test_refuted_on_draws_of_two_devices():
    torch.manual_seed(3)
    first = torch.randn(40, device="cuda")
    torch.manual_seed(3)
    assert_close(scaled(first), 2 * torch.randn(40).cuda())


def test_unproved_on_two_devices(x):
    assert_close(scaled(x), 2 * x.cpu())


def test_unproved_by_allclose_on_two_devices(x):
    assert torch.allclose(scaled(x).cpu(), 2 * x)


def test_unproved_since_its_reference_mixes_devices(x):
    assert_close(scaled(x), x + x.cpu())


def test_proved_where_torch_allows_two_devices(x):
    rows, two = torch.tensor([2, 0]), torch.tensor(2.0)
    assert_close(scaled(x), two * x.cpu(), check_device=False)
    assert_close(scaled(x)[rows], two * x[rows] * x.new_tensor([1.0]) * torch.ones(1).type_as(x))


def test_unproved_where_the_reference_has_no_value(x):
    assert_close(scaled(x.abs().sqrt()), 2 * x.sqrt(), equal_nan=True)


@pytest.mark.xfail(raises=AssertionError, strict=True)
def test_failing_on_a_number_in_a_container(x):
    assert_close((scaled(x), 1), (2 * x, 2))


def test_unproved_since_it_saves_a_result(x, tmp_path):
    assert_close(y := scaled(x), 2 * x)
    torch.save({"y": y}, tmp_path / "golden.pt")


def test_unproved_since_it_compares_texts(x):
    assert_close(y := scaled(x), 2 * x)
    assert str(y) == str(scaled(x, 3.0))


def test_proved_and_shown(x):
    print(y := scaled(x), f"{y}", str(y))
    assert_close(y, 2 * x)


def test_unproved_on_related_draws():
    assert_close(scaled(seeded(100)), 2 * seeded(2, 50).flatten())


def test_refuted_with_a_grid_whose_variable_moves_on(x):
    y, programs = torch.zeros_like(x), 1
    scale_kernel[lambda meta: (programs,)](x, y, 120, 2.0, None, BLOCK=64)
    programs = 2
    assert_close(y, 2 * x)


def test_refuted_backward():
    gradients(3.0)


def test_refuted_on_values_that_a_run_would_miss(x):
    assert_close(scaled(x, limit=20.0), 2 * x)


def test_refuted_after_a_proof(x):
    assert_close(scaled(x), 2 * x)
    assert torch.allclose(scaled(x), 3 * x)


def test_refuted_since_the_input_has_changed(x):
    x = x.clone()
    y = scaled(x)
    x.view(-1)[5] += 1
    assert_close(y, 2 * x)


def test_refuted_on_another_draw(x):
    assert_close(scaled(x), 2 * torch.randn_like(x))


def test_unproved_within_the_tolerance(x):
    assert_close(scaled(x, 2.002), 2 * x, rtol=1e-2, atol=0)


def test_unproved_against_itself(x):
    y = scaled(x)
    assert_close(y, y)


def test_unproved_against_a_kernel(x):
    assert_close(scaled(x), scaled(x.clone()))


def test_unproved_where_the_kernel_cancels(x):
    y = scaled(x)
    assert_close(y - y + x * x, x * x)


def test_unproved_beside_a_comparison_with_no_kernel(x):
    assert_close(scaled(x), 2 * x)
    assert_close(x + x, 2 * x)


def test_unproved_bit_for_bit(x):
    assert torch.equal(scaled(x, 3.0), x + x + x)


def test_unproved_after_a_branch_on_the_values():
    x = torch.randn(100, device="cuda")
    assert_close(scaled(x, 2.0 if x.max() < 50 else 0.0), 2 * x)


def test_unproved_after_numpy_writes():
    x = torch.ones(100)
    y = scaled(x.cuda())
    x.numpy()[:] = 3
    assert_close(y, 2 * x.cuda())


def test_unproved_on_given_values():
    x = torch.from_numpy(numpy.linspace(0, 1, 100, dtype="float32") > 0.5).float().cuda()
    ids = torch.from_numpy(numpy.arange(50) % 2 * 2).cuda()
    assert_close(row_sums(x[:96].view(3, 32), ids), x[:96].view(3, 32).sum(1)[ids // 2 * 2])


def test_unproved_with_two_dropouts(x):
    assert_close(torch.dropout(scaled(x), 0.5, True), torch.dropout(2 * x, 0.5, True))


def test_unproved_under_autocast(x):
    with torch.autocast("cuda"):
        expected = 2 * (x @ x.T)
    assert_close(scaled(x @ x.T), expected)


def test_unproved_on_the_cpu():
    x = torch.randn(100)
    assert_close(scaled(x), 2 * x)


def test_proved_with_a_layer():
    layer, x = torch.nn.Linear(16, 8, device="cuda"), torch.randn(4, 16, device="cuda")
    assert_close(scaled(layer(x)), 2 * layer(x))


def test_unproved_since_it_stops(x):
    assert_close(y := scaled(x), 2 * x)
    assert y.max().item() < 100


def test_unproved_since_it_catches_a_refutation(x):
    with pytest.raises(AssertionError):
        assert_close(scaled(x), 3 * x)


def test_ordinary_with_other_kinds_of_tensor():
    assert torch.zeros_like(torch.eye(3).to_sparse()).to_dense().sum() == 0
    assert torch.from_numpy(numpy.arange(100, dtype="uint32")).long().sum() == 4950
    assert (torch.randn(40, dtype=torch.complex64).conj() * 0).abs().sum() == 0
    assert torch.randn_like(torch.empty(3, device="meta")).is_meta
    assert torch.empty(0).resize_(2, 3).fill_(1).t_().sum(1).tolist() == [2, 2, 2]


def test_ordinary_with_no_kernel(x):
    scaled(x)
    assert_close(x + x, 2 * x)
