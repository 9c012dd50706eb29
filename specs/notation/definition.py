"""A function's whole definition: checked, turned into a Spec, and printed as maths."""

from __future__ import annotations

from collections.abc import Sequence

from formalera.domains.terms import FALSE, Term, TermOp, all_of
from formalera.domains.terms.core import subterms
from formalera.domains.terms.rounding import expanded
from formalera.domains.terms.stability import stabilised
from formalera.engine.ir import signature
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.specs.notation.arrays import Array, Equation, Tensor
from formalera.specs.notation.errors import SpecError, listed
from formalera.specs.notation.expressions import Expr, Index, Size, condition, distinct_symbols
from formalera.specs.notation.states import State


class Definition:
    """The parameters in the order of the call, the tensors returned, and any further limits on the sizes."""

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *, given: Sequence[Expr] = ()) -> None:
        self.inputs, self.outputs = _tensors(inputs, "inputs", "x"), _tensors(outputs, "outputs", "y")
        self.given = tuple(map(condition, listed(given, "`given`", "given=[T <= S]")))
        self.sizes = distinct_symbols(size for tensor in self.inputs for size in tensor.sizes)
        self.domain = all_of([*(size.bounds for size in self.sizes), *(limit.term for limit in self.given)])
        self.equations: dict[Array, Equation] = {}  # Each comes after those that it reads.
        if not self.outputs:
            raise SpecError("a definition needs an output")
        for tensor in self.inputs:
            if tensor.equation is not None:
                raise SpecError(f"the input {tensor} has an equation")
        for tensor in self.outputs:
            if tensor.within is not None:
                raise SpecError(f"the output {tensor} has a range, which only an input takes")
        for tensor in self.outputs:
            self._collect(tensor)
        self._check_names()
        self._check_ranges()

    def spec(self, spec_id: str) -> Spec:
        parameters = tuple(map(_parameter, self.inputs))
        outputs = tuple(map(self._output, self.outputs))
        return Spec(spec_id, signature.Signature(parameters, _terms(self.sizes), self.domain), outputs)

    def _output(self, tensor: Tensor) -> SpecOutput:
        equation = self.equations[tensor]
        formula = equation.value.term
        for array in reversed(self.equations):
            formula = array.resolved(formula) if isinstance(array, State) else formula
        plain, stable = expanded(formula), stabilised(formula)
        sizes, indices = _terms(tensor.shape), _terms(equation.indices)
        return SpecOutput(tensor.name, tensor.dtype, sizes, indices, plain, None if stable is plain else stable)

    def describe(self) -> str:
        rows = {
            "inputs": [tensor.declaration for tensor in self.inputs],
            "outputs": [tensor.declaration for tensor in self.outputs],
            "sizes": [*(str(size.bounds) for size in self.sizes), *map(str, self.given)],
        }
        header = [f"{label:9}{', '.join(parts)}" for label, parts in rows.items() if parts]
        lines = [f"{array.left_side()} = {e.value}" for array, e in self.equations.items()]
        return "\n".join([*header, "", *lines])

    def _collect(self, array: Array, stepping: tuple[State, ...] = ()) -> None:
        """`stepping` has the states whose steps lead here."""
        if array in stepping[:-1]:
            raise SpecError(f"{array} and {stepping[-1]} depend on each other: make them one state with one more index")
        if array in self.equations or array in stepping:
            return
        if array.equation is None:
            raise SpecError(f"{array} is not an input and has no equation")
        if isinstance(array, State):
            stepping = (*stepping, array)
            self._collect(array.first, stepping)
        for read in array.equation.value.reads:
            if read.array not in self.inputs:
                if isinstance(read.array, Tensor) and read.array.name in _tensors_read(array.equation.value.term):
                    raise SpecError(f"`{read.text}` is read, but {read.array} is neither an input nor defined before")
                self._collect(read.array, stepping)
        self.equations[array] = array.equation

    def _check_names(self) -> None:
        names = [named.name for named in (*self.inputs, *self.equations) if not isinstance(named, State)]
        for name in names:
            if names.count(name) > 1:
                raise SpecError(f"two arrays are named {name}")
        for limit in self.given:
            if limit.reads or any(isinstance(symbol, Index) for symbol in limit.symbols):
                raise SpecError(f"the limit `{limit}` depends on more than the sizes")
        ends = [end for tensor in self.inputs for end in tensor.within or ()]
        for part in (*self.given, *ends, *(p for e in self.equations.values() for p in (*e.indices, e.value))):
            for symbol in distinct_symbols((*self.sizes, *part.symbols))[len(self.sizes) :]:
                if isinstance(symbol, Size):
                    raise SpecError(f"the size {symbol} is in the shape of no input")

    def _check_ranges(self) -> None:
        doubts = [
            (read, all_of([self.domain, read.outside, *(i.bounds for i in equation.indices)]))
            for equation in self.equations.values()
            for read in equation.value.reads
            if read.outside is not FALSE
        ]
        ranges = {tensor: tensor.within[0].term > tensor.within[1].term for tensor in self.inputs if tensor.within}
        ranges = {tensor: is_empty for tensor, is_empty in ranges.items() if is_empty is not FALSE}
        if not (doubts or ranges or self.given):
            return
        from formalera.domains.polyhedra import Facts  # Most definitions load without isl.

        if Facts.of(self.domain).is_empty():
            raise SpecError(f"no sizes satisfy {self.domain}")
        for tensor, is_empty in ranges.items():
            if not Facts.of(self.domain & is_empty).is_empty():  # Every kernel would pass there.
                raise SpecError(f"the range of {tensor.declaration} may be empty")
        for read, outside in doubts:
            if not Facts.of(outside).is_empty():
                raise SpecError(f"`{read.text}` may lie outside {read.array.written(read.array.shape)}")


def _tensors(given: Sequence[Tensor], role: str, example: str) -> tuple[Tensor, ...]:
    tensors = listed(given, f"`{role}`", f"{role}=[{given if isinstance(given, Array) else example}]")
    for other in (other for other in tensors if not isinstance(other, Tensor)):
        equation = ", give it an equation, as in y[t, i] = ...," if role == "outputs" else ""
        raise SpecError(
            f'`{other}` in `{role}` is not a Tensor: declare {example} = Tensor("{example}", BF16, T, 64){equation} '
            f"and write {role}=[{example}]"
        )
    return tensors


def _parameter(tensor: Tensor) -> signature.Buffer:
    contents = signature.Contents(tensor.within[0].term, tensor.within[1].term) if tensor.within else None
    return signature.Buffer(tensor.name, tensor.dtype, _terms(tensor.shape), contents=contents)


def _terms(expressions: Sequence[Expr]) -> tuple[Term, ...]:
    return tuple(expression.term for expression in expressions)


def _tensors_read(term: Term) -> set[str]:
    return {read.name for read in subterms(term, TermOp.READ)}
