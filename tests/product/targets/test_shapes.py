import contextlib
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from formalera import UsageError
from formalera.domains.core.dtypes import BF16
from formalera.domains.terms import const, var
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.signature import Buffer, Contents, Scalar
from formalera.targets.shapes import parse_signature

B, M, N, T, V = map(var, "BMNTV")


def holds(signature, **sizes):
    return evaluate(signature.domain, {var(name.replace("_", ".")): size for name, size in sizes.items()})


def only(text):
    (parameter,) = parse_signature([text]).parameters
    return parameter


def test_dimensions_are_sums_and_products():
    assert only(" x = bf16[ B+1, 2*(M*N), 5120 ]") == Buffer("x", BF16, (B + 1, 2 * M * N, const(5120)))
    assert only("x=bf16[]").sizes == ()


@pytest.mark.parametrize(
    ("text", "contents"),
    [
        ("ids=i64[T] in -1..V-1", Contents(const(-1), V - 1)),
        ("x=f16[T,64]:strided in -0.1..100", Contents(const(Fraction(-1, 10)), const(100))),
        ("cu=i32[B+1] offsets 0..T", Contents(const(0), T, offsets=True)),
        ("slot=i64[T] in 0 .. V-1 distinct", Contents(const(0), V - 1, distinct=True)),
        ("slot=u8[T] distinct", Contents(const(0), const(255), distinct=True)),
    ],
)
def test_contents(text, contents):
    assert only(text).contents == contents


@pytest.mark.parametrize(
    ("dtype", "spellings"),
    [
        ("f32", "float32 fp32 FP32 float torch.float32 torch.float tl.float32"),
        ("f16", "float16 fp16 half torch.half"),
        ("bf16", "bfloat16 BF16 torch.bfloat16 triton.language.bfloat16"),
        ("f64", "float64 fp64 double"),
        ("i64", "int64 long torch.long"),
        ("i32", "int32 int torch.int"),
        ("u8", "uint8 torch.uint8"),
        ("bool", "bool torch.bool tl.int1"),
        ("f8e4m3", "float8_e4m3fn torch.float8_e4m3fn fp8e4nv tl.float8e4nv fp8_e4m3"),
        ("f8e5m2", "float8_e5m2 fp8e5 tl.float8e5"),
    ],
)
def test_a_dtype_has_its_usual_spellings(dtype, spellings):
    assert {only(f"x={spelling}[N]").dtype.name for spelling in spellings.split()} == {dtype}


@pytest.mark.parametrize(("text", "number"), [("1e6", 10**6), ("1_000_000", 10**6), ("2.5e3", 2500), ("1e23", 10**23)])
def test_a_whole_number_may_be_written_as_a_float(text, number):
    assert parse_signature([f"x=f32[N,{text}]"], [f"N <= {text}"]) == parse_signature(
        [f"x=f32[N,{number}]"], [f"N <= {number}"]
    )


@pytest.mark.parametrize("value", [1e-6, 1e6, True, None, -3, "a=b[c]", (1, 2.0), [1]])
def test_literals(value):
    assert repr(only(f"p={value!r}")) == repr(Scalar("p", value))


def test_values_over_sizes():
    signature = parse_signature(["n=M*N", "x=f32[M,N]", "k=B", "block=2**10"], ["B <= 8"])
    assert [p.value for p in signature.parameters if isinstance(p, Scalar)] == [M * N, B, 1024]


def test_sizes_come_in_order_of_mention_with_strides_last():
    signature = parse_signature(["x=f32[T,N]:strided", "ids=i64[M] in 0..V-1"])
    assert signature.sizes == (T, N, M, V, var("x.stride"))


def test_a_stride_runs_from_the_width_to_the_limit():
    signature = parse_signature(["x=f32[4,N]:strided"])
    assert [holds(signature, N=8, x_stride=s) for s in (7, 8, 2**31 - 1, 2**31)] == [False, True, True, False]
    assert not holds(parse_signature(["x=f32[4,N]:strided"], ["x.stride <= 64"]), N=8, x_stride=65)


def test_sizes_that_admit_no_contents_are_left_out():
    distinct = parse_signature(["slot=i64[T] in 0..V-1 distinct"])
    assert holds(distinct, T=3, V=3) and not holds(distinct, T=4, V=3)
    offsets = parse_signature(["cu=i8[B] offsets 0..T"])
    assert holds(offsets, B=2, T=127) and not holds(offsets, B=1, T=1) and not holds(offsets, B=2, T=128)


@pytest.mark.parametrize(
    ("args", "where", "cause"),
    [
        (["x"], [], "expected NAME="),
        (["x=f32[N"], [], "] after the dimensions"),
        (["x=f32"], [], "needs its dimensions"),
        (["x=float32"], [], "needs its dimensions"),
        (["x=torch.complex64[N]"], [], "the dtypes are bool, i8"),
        (["x=float8_e4m3fnuz[N]"], [], "unknown dtype"),
        (["x=f32[N]", "n=2.0*N"], [], "2.0 is not an integer"),
        (["x=f32[N]"], ["-1 <= N <= 8"], "never negative"),
        (["x=f32[N]"], ["N in {-2, 4}"], "never negative"),
        (["x=f32[M,N]"], ["0 <= N", "M % N == 0"], "divisor N must be positive"),
        (["x=f32[M,N]", "k=M//N"], ["0 <= N"], "divisor N must be positive"),
        (["ids=i64[T] in 0..V-1"], ["0 <= V"], "declared layout and contents at V = 0"),
        (["x=f32[M,N]:strided"], ["0 <= x.stride"], "declared layout and contents at x.stride = 0"),
        (["x=f32[N]"], ["N <= 1.5"], "1.5 is not an integer"),
        (["x=f32[N]"], ["N <= 1e999"], "too large"),
        (["x=f32[0]"], [], "positive integer"),
        (["x=f32[N-1]"], [], "positive integer"),
        (["x=f32[N,,M]"], [], "missing"),
        (["x=f32[2.5]"], [], "not an integer"),
        (["x=f32[N]:strided"], [], "two dimensions"),
        (["x=f32[M,N]:stride"], [], "unknown layout"),
        (["x=f32[N] positive"], [], "cannot read 'positive'"),
        (["x=f32[N] in 0..N"], [], "numbers for ends"),
        (["x=f32[N] in 0...5"], [], "LOW..HIGH"),
        (["x=f32[N] in 2..1"], [], "range is empty"),
        (["x=f32[N] offsets 0..1"], [], "integer dtype"),
        (["x=i8[N] in 0..300"], [], "cannot hold 300"),
        (["x=f32[N]", "x=f32[M]"], [], "given twice"),
        (["causal=true"], [], "did you mean 'True'"),
        (["x=f32[N]"], ["T <= 4"], "unknown size T; the sizes are N"),
        (["x=f32[M,N]"], ["x.stride <= 4"], "declared :strided"),
        (["x=f32[N]"], ["N = 4"], "compare with =="),
        (["x=f32[N]"], ["N"], "not a condition"),
        (["x=f32[N]"], ["N <= 2^20"], r"with \*\*"),
        (["x=f32[N]"], ["N <= 4,096"], "cannot read|without commas"),
        (["x=f32[N]"], ["N % 0 == 0"], "must be positive"),
        (["x=f32[N]"], ["N <= 9**9**9"], "exponent"),
        (["x=f32[N]"], ["N <= " + "1+" * 5000 + "1"], "too deeply"),
    ],
)
def test_a_slip_is_named(args, where, cause):
    with pytest.raises(UsageError, match=cause):
        parse_signature(args, where)


def test_nothing_is_executed():
    for args, where in (["p=open('made', 'w')"], []), (["x=f32[N]"], ["N < len(open('made', 'w').name)"]):
        with pytest.raises(UsageError):
            parse_signature(args, where)
    assert not Path("made").exists()


def joined(pattern, *parts):
    return st.tuples(*parts).map(lambda drawn: pattern.format(*drawn))


DIVISORS = st.sampled_from(["M", "N", "3", "16", "(M+N)"])
INTEGERS = st.recursive(
    st.sampled_from(["M", "N"]) | st.integers(-20, 20).map(str),
    lambda inner: (
        joined("({} {} {})", inner, st.sampled_from("+-*"), inner)
        | joined("({} {} {})", inner, st.sampled_from(["//", "%"]), DIVISORS)
    ),
    max_leaves=4,
)
RELATIONS = st.sampled_from(["<", "<=", ">", ">=", "==", "!="])
CONDITIONS = st.recursive(
    joined("{} {} {}", INTEGERS, RELATIONS, INTEGERS)
    | joined("{} {} {} {} {}**2", INTEGERS, RELATIONS, INTEGERS, RELATIONS, DIVISORS)
    | joined("{} {} {{{}, {}}}", INTEGERS, st.sampled_from(["in", "not in"]), INTEGERS, INTEGERS),
    lambda inner: joined("({} {} {})", inner, st.sampled_from(["and", "or", "and not"]), inner),
    max_leaves=3,
)


@given(CONDITIONS, st.integers(1, 20), st.integers(1, 20))
def test_a_condition_means_what_it_means_in_python(text, m, n):
    try:
        signature = parse_signature(["x=f32[M,N]"], [text])
    except UsageError as error:
        assume("never negative" not in str(error) and "must be positive" not in str(error))
        raise
    assert holds(signature, M=m, N=n) == eval(text, {"M": m, "N": n})


@pytest.mark.parametrize(
    "text", ["0 <= N", "N >= 0", "N == 0", "N in {0, 4}", "-1 < N <= 8", "not N < 0", "N == 0 or N >= 16", "0 <= M*N"]
)
def test_comparing_a_size_with_zero_admits_empty_tensors(text):
    assert holds(parse_signature(["x=f32[M,N]"], [text]), M=1, N=0)


@pytest.mark.parametrize("text", ["N <= 8", "N % 16 == 0", "N != 3", "N <= M", "N % 4 >= 0", "0 <= M", "0 <= M - N"])
def test_other_conditions_leave_a_size_at_least_one(text):
    assert not holds(parse_signature(["x=f32[M,N]"], [text]), M=1, N=0)


def test_contents_keep_their_meaning_where_a_size_is_zero():
    offsets = parse_signature(["cu=i32[B+1] offsets 0..T"], ["0 <= B", "0 <= T"])
    assert holds(offsets, B=0, T=0) and holds(offsets, B=2, T=0) and not holds(offsets, B=0, T=1)
    assert holds(parse_signature(["slot=i64[T] in 0..V-1 distinct"], ["0 <= T"]), T=0, V=1)


WORDS = "x = f32 i8 bool [ ] ( ) { } , : . .. N M 0 1 -1 1e999 1j ** * - // % <= == ' in offsets distinct strided"
SOUP = st.lists(st.sampled_from([*WORDS.split(), " ", "\n", "\0", "é", "\ud800", "stride"]), max_size=10).map("".join)


@settings(max_examples=400)
@given(st.sampled_from(["", "x=", "x=i8[", "x=f32[M,N]", "x=i8[N] in ", "x=bool[N] "]), SOUP | st.text(), SOUP)
def test_any_text_is_read_or_refused_as_a_usage_error(start, arg, where):
    with contextlib.suppress(UsageError):
        assert len(parse_signature([start + arg]).parameters) == 1
    with contextlib.suppress(UsageError):
        assert parse_signature(["x=f32[M,N]"], ["N" + where]).domain.free <= {M, N}
