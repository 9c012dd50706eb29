import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from formalera import frontends, specs
from formalera.domains.core.dtypes import BF16
from formalera.domains.core.primitives import Location
from formalera.domains.terms import Cause, Sort, reals, var
from formalera.engine.ir import serial
from formalera.engine.ir.plan import Plan, Trace
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.spec import Spec
from formalera.engine.ir.verdict import Fault, Verdict, Witness
from formalera.targets.shapes import parse_signature

HERE = Location("ops.py", 3, "tl.store(Y + i, x)")
SIGNATURE = parse_signature(
    ["x=f16[T,N]:strided in -0.5..1", "cu=i32[B+1] offsets 0..T", "p=(1, 1.0, True, None, [-1e999], {'a': 'b'})"],
    ["N % 16 == 0 or T in {1, 3}"],
)
VERDICT = Verdict("FAILED", faults=(Fault("UNSAFE", "read", HERE, (Witness("minimal", {"T": 1, "B": 2}, "x[1]"),)),))
TERM = reals.add(
    reals.rounded(reals.literal(1e-6), BF16),
    reals.unknown(Cause(reals.UNDEFINED, "masked", HERE, (1, 2)), Sort.REAL, [var("i")]),
)


@pytest.mark.parametrize(
    "value", [SIGNATURE, VERDICT, (TERM, frozenset("abc")), *map(specs.load, specs.spec_ids())], ids=type
)
def test_round_trip(value):
    text = serial.dumps(value)
    loaded = serial.loads(text, type(value))
    assert loaded == value
    assert serial.dumps(loaded) == text  # Equality alone would take 1 for 1.0 and True.


def test_a_real_trace_round_trips(write_kernels):
    trace = frontends.trace(frontends.load_module(write_kernels().absolute()).double, parse_signature(["x=f32[N]"]))
    assert trace.plans[0].steps
    assert serial.loads(serial.dumps(trace), Trace) == trace
    assert serial.loads(serial.dumps(trace.plans[0]), Plan) == trace.plans[0]


def test_floats_that_json_lacks():
    text = serial.dumps((math.inf, math.nan, -0.0))
    json.loads(text, parse_constant=pytest.fail)
    assert repr(serial.loads(text, tuple)) == "(inf, nan, -0.0)"


def test_a_deep_shared_term_is_written_once():
    term = reals.read("x", [var("i")])
    for _ in range(3000):
        term = reals.multiply(term, term)
    text = serial.dumps(term)
    assert len(json.loads(text)["terms"]) == 3002
    assert serial.loads(text, type(term)) is term


def test_the_text_is_the_same_in_every_process():
    script = (
        "from formalera import specs; from formalera.engine.ir.serial import dumps;"
        "print(dumps((specs.load(specs.spec_ids()[0]), frozenset('abcdef'))))"
    )
    for seed in "1", "2":
        output = subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed})
        assert output.decode().strip() == serial.dumps((specs.load(specs.spec_ids()[0]), frozenset("abcdef")))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "malformed"),
        ("[]", "malformed"),
        ('{"format": 2}', "format 2"),
        ('{"format": 1, "terms": [], "value": {"term": 0}}', "malformed"),
        ('{"format": 1, "terms": [["not", "bool", [0], null]], "value": 0}', "malformed"),
        ('{"format": 1, "terms": [], "value": {"Popen": {}}}', "malformed"),
        (serial.dumps(SIGNATURE), "holds a Signature"),
    ],
    ids=range(7),
)
def test_what_is_not_a_document_is_refused(text, cause):
    with pytest.raises(serial.FormatError, match=cause):
        serial.loads(text, Spec)


def test_what_has_no_json_form_is_refused():
    with pytest.raises(serial.FormatError, match="no JSON form"):
        serial.dumps(Signature((Path(),), (), TERM))
