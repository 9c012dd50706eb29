import json
import pickle
import subprocess
import sys
from fractions import Fraction

import pytest

from formalera.domains.core.dtypes import BF16, I32
from formalera.domains.terms import Cause, Sort, Term, TermOp, const, integers, logic, reals, scans, var
from formalera.domains.terms.core import TABLE, subterms
from formalera.engine.ir import serial
from formalera.engine.ir.vocabulary import Vocabulary, conforms

N, J = var("N"), var("j")
X = reals.read("x", [J])
WHERE = logic.within_box([J], [N])
SAMPLES = (
    integers.bitwise("xor", integers.wrap(N * N * 3 + 1, I32.limits), reals.truncate(X, I32)),
    reals.total([J], WHERE, reals.multiply(reals.literal(0.1), reals.power(reals.rounded(X, BF16), Fraction(1, 2)))),
    reals.choose(reals.compare("<", X, reals.INFINITY), reals.FUNCTIONS["erf"](X), reals.opaque("o")),
    reals.unknown(Cause(reals.UNMODELLED, "why"), Sort.INT, [N]),
    scans.state(scans.scan(J, [], [], const(0), reals.add(scans.previous(J, []), X)), N, []),
    logic.exists([J], WHERE & logic.equal(J % N, 2)),
)


@pytest.mark.parametrize("sample", SAMPLES, ids=range(len(SAMPLES)))
def test_the_constructors_make_what_the_table_declares(sample):
    for term in subterms(sample):
        row = TABLE[term.op]
        assert type(term.op) is TermOp and conforms(term.data, row.data) and row.sort in (None, term.sort)
    assert serial.loads(serial.dumps(sample), Term) is sample is pickle.loads(pickle.dumps(sample))


def test_data_is_read_by_name_and_still_as_a_tuple():
    total, comparison = SAMPLES[1], SAMPLES[2].args[0]
    assert (total.op, total.data, total.binder.arity) == ("sum", (1, 1), 1)
    assert comparison.data == ("<", False) and comparison.comparison.relation == "<"


def test_the_order_of_terms_is_that_of_the_first_release():
    assert [term.key for term in SAMPLES[:3]] == [-7343757071118973668, 1116450999853524254, -4117145112103109770]


def test_terms_need_no_numpy():
    code = "import sys, formalera.domains.terms; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (["var", "int", [], "M"], "variable `M` is not allowed"),
        (["exp", "real", [0], None], "`exp` is not allowed"),
        (["const", "int", [], 1 << 5000], "wrong data"),
        (["const", "int", [], {"fraction": [2, 1]}], "wrong data"),
        (["product", "int", [0], [65]], "too large"),
        (["product", "int", [1], [2]], "too large"),
        (["product", "int", [0], [-1]], "not an integer"),
        (["poly", "int", [0], [{"fraction": [1, 2]}]], "not an integer"),
    ],
    ids=range(8),
)
def test_a_term_outside_the_vocabulary_is_refused(row, complaint):
    ops = dict.fromkeys((TermOp.VAR, TermOp.CONST, TermOp.POLYNOMIAL, TermOp.MONOMIAL), (Sort.INT,))
    text = json.dumps({"format": 1, "terms": [["var", "int", [], "N"], ["poly", "int", [0], [2]], row], "value": 0})
    with pytest.raises(serial.FormatError, match=complaint):
        serial.loads(text, int, Vocabulary(ops, {N}, 64))
