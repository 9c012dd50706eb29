"""What a reference does to its arguments, and a module to its buffers, is part of the result."""

import pytest
import torch
import torch.nn.functional as F
from solutions import launched, product

import formalera


def verify(function, reference, shape="N", **options):
    args = [f"a=f32[{shape}]", f"b=f32[{shape}]"]
    where = [f"{size} <= 99" for size in shape.split(",")]
    return formalera.verify(function, reference=reference, args=args, where=where, no_cache=True, **options)


def messages(report):
    return [finding.message for finding in report.findings]


def scaling(a, b):
    out = launched("first", a, b)
    launched("product", b, a, into=b)
    return out


def copying(a, b):
    return launched("first", a, b)


WRITES = {
    "in place": lambda a, b: b.mul_(a),
    "out": lambda a, b: torch.mul(a, b, out=b),
    "slices": lambda a, b: (b[:1].mul_(a[:1]), b[1:].mul_(a[1:])),
    "a transpose": lambda a, b: b.t().mul_(a.t()),
    "a reshape": lambda a, b: b.reshape(-1).mul_(a.flatten()),
    "contiguous": lambda a, b: b.contiguous().float().mul_(a),
    "data": lambda a, b: b.data.copy_(a * b),
    "idle dropout": lambda a, b: F.dropout(b, training=False).mul_(a),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_an_update_is_proved_with_no_leave_to_mutate(write):
    def reference(a, b):
        write(a, b)
        return a.clone()

    assert verify(scaling, reference, "M,N").level == "PROVED"
    (finding,) = verify(copying, reference, "M,N").findings
    assert (finding.kind, finding.message) == ("COUNTEREXAMPLE", "wrong value of b")


def test_a_write_to_a_copy_is_no_update():
    def reference(a, b):
        b.t().contiguous().mul_(2)
        return a.clone()

    def run(rows):
        return formalera.verify(copying, reference=reference, args=[f"a=f32[{rows},3]", f"b=f32[{rows},3]"])

    assert run(2).level == "PROVED"
    assert messages(run(1)) == ["wrong value of b"]  # One row is contiguous either way, so nothing is copied.


def test_mutates_is_scratch_only_where_the_reference_leaves_it_alone():
    assert verify(scaling, lambda a, b: a.clone(), mutates="b").level == "PROVED"
    assert messages(verify(scaling, lambda a, b: (b.add_(a), a.clone())[1], mutates="b")) == ["wrong value of b"]


def test_a_reference_may_return_nothing():
    def reference(a, b):
        b *= a

    def honest(a, b):
        launched("product", b, a, into=b)

    def decoy(a, b):
        product(a, b)
        b *= a

    assert verify(honest, reference, allow_torch=[]).level == "PROVED"
    assert messages(verify(decoy, reference))[0].startswith("torch does the work")
    assert "returns no tensor" in verify(honest, lambda a, b: None, mutates="b").reason


def test_a_reference_that_reshapes_its_argument_is_not_passed():
    assert "changing the shape" in verify(copying, lambda a, b: (b.unsqueeze_(0), a.clone())[1]).reason


@pytest.mark.parametrize(
    ("function", "reference", "found"),
    [
        (lambda a, b: launched("first", a, b, a.numel() + 1), lambda a, b: a.digamma(), "UNSAFE"),
        (scaling, lambda a, b: a.digamma(), "CONTRACT"),
        (scaling, lambda a, b: b.mul_(a).digamma(), None),
        (copying, lambda a, b: a.digamma(), None),
    ],
)
def test_a_reference_that_is_not_modelled_hides_no_fault(function, reference, found):
    report = verify(function, reference)
    assert {finding.kind for finding in report.findings} == ({found} if found else set())
    assert found or (report.result == "UNKNOWN" and "digamma" in report.reason)
