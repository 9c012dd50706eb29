"""What torch operations compute, in index notation. One that is not here has no formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch

from formalera.domains.dtypes import BOOL, F32, F64, I64, DType
from formalera.domains.primitives import Location
from formalera.domains.terms import ONE, ZERO, Sort, Term, const, equal, integers, reals, select, var, within_box
from formalera.domains.terms.polynomials import multiply_out
from formalera.engine.plan import Compute, View
from formalera.frontends.memory import DTYPES, Memory, tensors_in
from formalera.frontends.symbolic import holds, node_of, pinned, term_of

_LARGEST_TABLE = 64  # Elements of a CPU tensor that a formula spells out.


class _NoFormula(Exception):
    pass


def sort_of(dtype: DType) -> Sort:
    return Sort.REAL if dtype.is_float else Sort.INT if dtype.is_integer else Sort.BOOL


def cast(value: Term, source: DType, target: DType) -> Term:
    if source == target:
        return value
    if target == BOOL:
        return ~(reals.compare("==", value, ZERO, on_machine=True) if source.is_float else equal(value, 0))
    if source == BOOL:
        return select(value, ONE, ZERO)
    if target.is_float:
        exact = target.holds(source) if source.is_float else source.bits <= target.precision
        return value if exact else reals.rounded(value, target)
    if source.is_float:
        raise _NoFormula  # Out of range, the result is undefined.
    fits = target.limits[0] <= source.limits[0] and source.limits[1] <= target.limits[1]
    return value if fits else integers.wrap(value, target.limits)


class _Call:
    """One operation's arguments, by name, read at the target's indices."""

    def __init__(self, func: Any, given: Mapping[str, Any], target: View, dtype: DType, memory: Memory) -> None:
        defaults = {p.name: p.default_value for p in func._schema.arguments if p.has_default_value()}
        self.given = {**defaults, **given}
        self.target, self.dtype, self.memory = target, dtype, memory
        self.indices = tuple(var(f"@{d}") for d in range(len(target.sizes)))
        self.sources: list[View] = []
        self.working = F32 if dtype.is_float and dtype != F64 else dtype  # torch's arithmetic is never narrower.

    def __getitem__(self, name: str) -> Term:
        return self.operand(self.given[name], self.working)

    def operand(self, value: Any, dtype: DType, at: Sequence[Term] | None = None) -> Term:
        if not isinstance(value, torch.Tensor):
            return self._scalar(value, dtype)
        if at is None:
            aligned = zip(
                map(term_of, value.shape), self.indices[-value.dim() :], self.target.sizes[-value.dim() :], strict=False
            )
            at = [i if size is not ONE and holds(equal(size, full)) else ZERO for size, i, full in aligned]
        if not value.is_meta:
            return self._table(value, dtype, at)
        view = self.memory.view(value)
        if view not in self.sources:
            self.sources.append(view)
        held = DTYPES[value.dtype]
        return cast(reals.read(str(self.sources.index(view)), at, sort_of(held)), held, dtype)

    def _scalar(self, value: Any, dtype: DType) -> Term:
        node = node_of(value)
        if node.pytype not in (bool, int, float):
            raise _NoFormula
        if dtype.is_float and not node.term.free:
            return reals.literal(float(node.hint), dtype)
        if node.term.free and (node.pytype is int or (node.pytype is float and dtype.is_float)):
            return cast(node.term, I64 if node.pytype is int else F64, dtype)
        return cast(const(int(pinned(value) != 0 if dtype == BOOL else pinned(value))), I64, dtype)

    def _table(self, tensor: torch.Tensor, dtype: DType, at: Sequence[Term]) -> Term:
        if not 0 < tensor.numel() <= _LARGEST_TABLE:
            raise _NoFormula
        if not at:
            return self._scalar(tensor.item(), dtype)
        *rows, result = (self._table(row, dtype, at[1:]) for row in tensor.unbind())
        for number, row in enumerate(rows):
            result = select(equal(at[0], number), row, result)
        return result

    def reduce(self, fold: Callable[..., Term], *, mean: bool = False) -> Term:
        tensor = self.given["self"]
        sizes = [*map(term_of, tensor.shape)]
        if not sizes:
            return self.operand(tensor, self.working)
        dims = sorted({d % len(sizes) for d in self.given.get("dim") or range(len(sizes))})
        bound = {d: var(f"@r{d}") for d in dims}
        kept = [i for d, i in enumerate(self.indices) if not (self.given.get("keepdim") and d in bound)]
        at = [bound[d] if d in bound else kept.pop(0) for d in range(len(sizes))]
        extents = [sizes[d] for d in dims]
        held = DTYPES[tensor.dtype]
        element = cast(self.operand(tensor, held, at), held, self.dtype)
        total = fold([*bound.values()], within_box([*bound.values()], extents), element, sort_of(self.dtype))
        return reals.divide(total, multiply_out(extents)) if mean else total


def _arange(call: _Call) -> Term:
    start, step = call.given.get("start", 0), call.given.get("step", 1)
    if node_of(start).pytype is not int or node_of(step).pytype is not int:
        raise _NoFormula
    return cast(term_of(start) + term_of(step) * call.indices[0], I64, call.dtype)


def _concatenate(call: _Call) -> Term:
    parts, axis = call.given["tensors"], call.given["dim"] % len(call.indices)
    if any(part.dim() != len(call.indices) for part in parts):
        raise _NoFormula
    end, pieces = ZERO, []
    for part in parts:
        at = [i - end if d == axis else i for d, i in enumerate(call.indices)]
        end += term_of(part.shape[axis])
        pieces.append((call.indices[axis] < end, call.operand(part, call.dtype, at)))
    result = pieces.pop()[1]
    for before, piece in reversed(pieces):
        result = select(before, piece, result)
    return result


def _power(call: _Call) -> Term:
    exponent = call.given["exponent"]
    if type(exponent) not in (int, float) or not exponent or Fraction(exponent).denominator > 2:
        raise _NoFormula
    return reals.power(call["self"], Fraction(exponent))


def _divide(call: _Call) -> Term:
    if call.given.get("rounding_mode"):
        raise _NoFormula
    return reals.divide(call["self"], call["other"])


def _clamp(call: _Call) -> Term:
    value = call["self"]
    for name, bound in (("min", reals.maximum), ("max", reals.minimum)):
        value = value if call.given.get(name) is None else bound(value, call[name])
    return value


def _sigmoid(x: Term) -> Term:
    return reals.divide(ONE, reals.add(ONE, reals.exp(reals.negative(x))))


def _fill(value: int | str) -> Callable[[_Call], Term]:
    return lambda c: c.operand(c.given[value] if isinstance(value, str) else value, c.dtype)


def _unary(function: Callable[[Term], Term]) -> Callable[[_Call], Term]:
    return lambda c: function(c["self"])


Rule = Callable[[_Call], Term]
# Keyed by the operator's name, without the underscore of its in-place form.
_MOVES: dict[str, Rule] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), _fill(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _fill(1)),
    **dict.fromkeys(("full", "full_like", "new_full"), _fill("fill_value")),
    **dict.fromkeys(("clone", "_to_copy"), _fill("self")),
    "fill": _fill("value"),
    "scalar_tensor": _fill("s"),
    "copy": _fill("src"),
    "arange": _arange,
    "cat": _concatenate,
}
_ON_FLOATS: dict[str, Rule] = {
    "add": lambda c: reals.add(c["self"], reals.multiply(c["alpha"], c["other"])),
    "sub": lambda c: reals.subtract(c["self"], reals.multiply(c["alpha"], c["other"])),
    "rsub": lambda c: reals.subtract(c["other"], reals.multiply(c["alpha"], c["self"])),
    "mul": lambda c: reals.multiply(c["self"], c["other"]),
    "div": _divide,
    "pow": _power,
    "maximum": lambda c: reals.maximum(c["self"], c["other"]),
    "minimum": lambda c: reals.minimum(c["self"], c["other"]),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _clamp),
    "neg": _unary(reals.negative),
    "abs": _unary(reals.absolute),
    "reciprocal": _unary(lambda x: reals.power(x, -1)),
    "relu": _unary(lambda x: reals.maximum(x, ZERO)),
    "sigmoid": _unary(_sigmoid),
    "silu": _unary(lambda x: reals.multiply(x, _sigmoid(x))),
    **{name: _unary(reals.FUNCTIONS[name]) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt")},
    **{name: _unary(reals.FUNCTIONS[name]) for name in ("rsqrt", "tanh", "erf", "sin", "cos")},
    "sum": lambda c: c.reduce(reals.total),
    "mean": lambda c: c.reduce(reals.total, mean=True),
    "amax": lambda c: c.reduce(reals.most),
}
_ON_INTEGERS: dict[str, Rule] = {
    "add": lambda c: c["self"] + c["alpha"] * c["other"],
    "sub": lambda c: c["self"] - c["alpha"] * c["other"],
    "mul": lambda c: c["self"] * c["other"],
    "neg": lambda c: -c["self"],
    "sum": lambda c: c.reduce(reals.total),
}


def _formula(name: str, call: _Call) -> Term:
    if "out" in call.given and any(DTYPES.get(t.dtype) != call.dtype for t in tensors_in(call.given)):
        raise _NoFormula  # It computes in the operands' dtype, and casts afterwards.
    if name in _MOVES:
        return _MOVES[name](call)
    if name in _ON_FLOATS and call.dtype.is_float:
        return cast(_ON_FLOATS[name](call), call.working, call.dtype)
    if name in _ON_INTEGERS and call.dtype.is_integer:
        return integers.wrap(_ON_INTEGERS[name](call), call.dtype.limits)
    raise _NoFormula


def compute(
    func: Any, given: Mapping[str, Any], tensor: torch.Tensor, memory: Memory, location: Location, *, alone: bool
) -> Compute:
    """The step that writes `tensor`, which is `alone` if the operation writes nothing else."""
    name, target = func.overloadpacket.__name__, memory.view(tensor)
    call = _Call(func, given, target, DTYPES[tensor.dtype], memory)
    try:
        formula = _formula(name.removesuffix("_"), call)
        # On a GPU, the result of a write that overlaps itself or what it reads depends on timing.
        repeats = any(
            stride is ZERO and size is not ONE for size, stride in zip(target.sizes, target.strides, strict=True)
        )
        if not alone or repeats or any(s.buffer == target.buffer and s != target for s in call.sources):
            raise _NoFormula
    except _NoFormula:
        sources = tuple(memory.view(operand) for operand in tensors_in(given) if operand.is_meta)
        return Compute(f"aten.{name}", target, sources, call.indices, None, location, arithmetic=True)
    arithmetic = name.removesuffix("_") not in _MOVES
    return Compute(f"aten.{name}", target, tuple(call.sources), call.indices, formula, location, arithmetic)
