"""Runs a few lines of kernel through the lowering and through Triton's own front end, with no GPU."""

import contextlib
import io
import itertools
import linecache
import re
import textwrap
import types
from unittest import mock

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompilationError, make_backend

from formalera.domains.core.dtypes import DTYPES
from formalera.domains.core.primitives import ATTRIBUTES, Branch, Call, Location, Loop, Op, Register, While
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Term, equal, var
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.errors import Invalid, Split
from formalera.engine.ir.plan import KernelLaunch, Plan, Target, Variant, View
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.ir.stage import Stage
from formalera.engine.ir.vocabulary import conforms
from formalera.engine.lowering import lower
from formalera.engine.lowering.builtins import table
from formalera.engine.lowering.emit.values import Pointer, Unsettled
from formalera.engine.refute.replay import PATTERNS, Inputs, Replay
from formalera.frontends.launches.capture import Capture

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
N = var("N")
REJECTED = "rejected"
# Each is also the name of a parameter, a pointer to that dtype.
POINTERS = {"i1": "u1", "f16": "fp16", "bf16": "bf16", "f32": "fp32", "f64": "fp64"} | {
    name: name for name in ("i8", "u8", "i32", "u32", "i64")
}
BUFFERS = {name: Buffer(name, DTYPES["bool" if name == "i1" else name], (N,)) for name in POINTERS}
HEADER = f"""\
import math
import triton
import triton.language as tl
from triton.language.extra import libdevice
@triton.jit
def kernel({", ".join(POINTERS)}, n, C: tl.constexpr):
    pid = tl.program_id(0)
    lanes = tl.arange(0, 16)
"""
FIRST_LINE = HEADER.count("\n") + 1
_serial = itertools.count()


def define(body, helpers=""):
    """The kernel with this body. `tl.static_print(value)` reports a value's type to the test."""
    file = f"snippet_{next(_serial)}.py"
    source = HEADER + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ") + "\n" + textwrap.dedent(helpers)
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    module = types.ModuleType(file.removesuffix(".py"))
    exec(compile(source, file, "exec"), vars(module))
    return module.kernel


def staged(kernel, n=N, constexpr=4, where=(N >= 2) & (N <= 1000), release=RELEASE, capability=90, **options):
    capture = Capture(view=None)
    key = capture.function(kernel)
    views = [View(name, ZERO, (N,), (ONE,)) for name in POINTERS]
    variant = Variant("", (N, ONE, ONE), (*views, n, constexpr), options)
    launch = KernelLaunch(key, (variant,), Location("host.py", 1))
    plan = Plan(
        where, {}, kernels=capture.kernels, steps=(launch,), triton=release, target=Target(capability=capability)
    )
    block = lower(plan, launch, variant, BUFFERS, Facts.of(where)).program
    check_registers(block)
    return Stage(launch, variant, block)


def lowered(kernel, **options):
    return staged(kernel, **options).program


def replayed(stage, size, pid=0):
    """One program's accesses and violations."""
    signature = Signature(tuple(BUFFERS.values()), (N,), N >= 1)
    return Replay(BUFFERS, [stage], Inputs(signature, {N: size}, PATTERNS[0])).run(0, (pid, 0, 0))


def operations(block):
    for statement in block:
        match statement:
            case Op():
                yield statement
            case Branch():
                yield from operations(statement.then + statement.otherwise)
            case While():
                yield from operations(statement.test + statement.body)
            case Loop() | Call():
                yield from operations(statement.body)


def check_registers(block, visible=frozenset(), defined=None):
    """Asserts that each register has one definition, which reaches all its uses. Returns those in scope."""
    visible, defined = set(visible), set() if defined is None else defined

    def define_all(registers):
        assert defined.isdisjoint(registers)
        defined.update(registers)
        return set(registers)

    def same_type(*registers):
        return len({(r.dtype, r.shape) for r in registers}) == 1

    for s in block:
        if isinstance(s, Op):
            assert visible >= set(s.operands), s
            assert conforms(s.attribute, ATTRIBUTES.get(s.primitive)), s
            visible |= define_all([s.result] if s.result else [])
        elif isinstance(s, Branch):
            then, otherwise = (check_registers(arm, visible, defined) for arm in (s.then, s.otherwise))
            assert s.condition in visible
            assert all(m.then in then and m.otherwise in otherwise for m in s.merges)
            assert all(same_type(m.result, m.then, m.otherwise) for m in s.merges)
            visible |= define_all([m.result for m in s.merges])
        elif isinstance(s, Call):
            check_registers(s.body, visible, defined)
            visible |= define_all(s.results)
        elif isinstance(s, Loop | While):
            inside = visible | define_all([c.current for c in s.carried])
            if isinstance(s, Loop):
                assert visible >= {s.start, s.stop, s.step} and same_type(s.index, s.start, s.stop, s.step)
                inside |= define_all([s.index])
            else:
                inside = check_registers(s.test, inside, defined)
                assert s.condition in inside
            inside = check_registers(s.body, inside, defined)
            assert all(c.initial in visible and c.next in inside for c in s.carried)
            assert all(same_type(c.initial, c.current, c.next, c.final) for c in s.carried)
            visible |= define_all([c.final for c in s.carried])
        else:
            assert visible >= set(s.values)
    return visible


def _spelled(value, size):
    """The ways in which Triton may print a value. One that is unsettled stands for a constexpr too."""
    if isinstance(value, Unsettled):
        constexpr = ".*" if value.constant is None else _spelled(value.constant, size)
        return f"{_spelled(value.register, size)}|{constexpr}" if size == 1 else _spelled(value.register, size)
    if isinstance(value, Register | Pointer):
        dtype, shape = (
            (value.dtype, value.shape) if isinstance(value, Register) else (value.element, value.offset.shape)
        )
        name = {"bool": "int1", "bf16": "bf16"}.get(dtype.name) or f"{dtype.kind.replace('float', 'fp')}{dtype.bits}"
        return re.escape(f"{name if isinstance(value, Register) else f'pointer<{name}>'}{list(shape)}")
    return re.escape(str(evaluate(value, {N: size}) if isinstance(value, Term) else value))


def ours(kernel, size):
    """A pattern for the last value printed, from the lowering for all the sizes on this one's side of each split."""
    where, printed = (N >= 1) & (N <= 2**40), []
    with mock.patch.dict(table._TABLE, {"tl.static_print": lambda b, value: printed.append(value)}):
        while True:
            try:
                lowered(kernel, constexpr=N, where=where)
            except Split as split:
                assert Facts.of(where).decide(split.condition) is None and split.location is not None
                side = split.condition if evaluate(split.condition, {N: size}) else ~split.condition
                where &= equal(N, size) if len(where.args) > 6 else side
            except Invalid:
                return REJECTED
            else:
                return _spelled(printed[-1], size)


def front_end(kernel, size):
    """Triton's IR for the kernel, with `n` and `C` equal to `size`."""
    constants = {"C": size} | ({"n": 1} if size == 1 else {})
    signature = {name: f"*{dtype}" for name, dtype in POINTERS.items()} | {"n": "i32" if size < 2**31 else "i64"}
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    target = GPUTarget("cuda", 90, 32)
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options({})
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options)
    return source.make_ir(target, options, functions, backend.get_module_map(), context)


def theirs(kernel, size):
    """What Triton prints last as it compiles."""
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            module = front_end(kernel, size)
    except (CompilationError, RuntimeError):
        return REJECTED
    if not module.verify():
        return REJECTED
    return re.sub(r"constexpr\[(.*?)\]", r"\1", printed.getvalue().splitlines()[-1])


def disagreement(body, helpers="", size=5):
    kernel = define(body, helpers)
    pattern, printed = ours(kernel, size), theirs(kernel, size)
    agree = re.fullmatch(pattern, printed) and (pattern == REJECTED) == (printed == REJECTED)
    return None if agree else f"{body!r} at {size}: Triton has {printed}, the lowering {pattern}"
