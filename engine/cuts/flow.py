"""Value numbering: what each buffer of a Plan holds, as the calls that made it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from formalera.domains.core.dtypes import BF16, F16, F32, DType
from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.core import rewritten
from formalera.domains.terms.rounding import expanded
from formalera.engine.ir.claim import Claim
from formalera.engine.ir.operators import DROPOUT, OPAQUE, RESEEDS, is_layer
from formalera.engine.ir.plan import Compute, KernelLaunch, Plan, View, buffers_in, views_in
from formalera.engine.ir.signature import Buffer, Signature

Step = KernelLaunch | Compute


@dataclass(frozen=True, slots=True, eq=False)
class Held:
    """What a buffer holds after a step."""

    buffer: Buffer
    number: int  # Values with one number are equal, in either Plan.
    inputs: frozenset[str] = frozenset()  # Those that seem to reach it. Only guesses rest on this.
    step: int | None = None
    sources: tuple[Held, ...] = ()


@dataclass
class Numbers:
    """Shared by the two sides."""

    claim: Claim
    may_narrow: bool  # Whether the caller asks for half precision. Nothing is then claimed in floats.
    _known: dict[Hashable, int] = field(default_factory=dict)

    def of(self, description: Hashable) -> int:
        return self._known.setdefault(description, len(self._known))

    def fresh(self) -> int:
        return self.of(object())

    def kind(self, tensor: Buffer) -> DType:
        return F32 if self.may_narrow and tensor.dtype in (F16, BF16) else tensor.dtype

    def call(self, step: Compute, buffers: Mapping[str, Buffer]) -> int:
        """Steps with one number compute the same function of their operands."""
        types = tuple((self.kind(buffers[view.buffer]), view.sizes) for view in (step.target, *operands(step)))
        if step.formula is not None:
            is_loose = self.claim.allow_tf32 or self.claim.reals  # Either side may then round to tf32.
            formula = expanded(step.formula) if is_loose else step.formula
            if self.may_narrow and is_layer(step.name):
                formula = rewritten(expanded(formula), TermOp.ROUNDED, lambda cast: cast.args[0])
            return self.of((step.name.removesuffix("_"), formula, step.indices, types))
        if step.name not in OPAQUE or step.call is None or step.call.result is None:
            return self.fresh()
        return self.of((step.name, repr(step.call.options), types))


def operands(step: Compute) -> tuple[View, ...]:
    if step.formula is not None or step.call is None:
        return step.sources
    return tuple(views_in(tuple(value for _, value in sorted(step.call.arguments.items()))))


def passed(launch: KernelLaunch) -> list[str]:
    return [*dict.fromkeys(buffers_in(tuple(variant.arguments for variant in launch.variants)))]


def layout(view: View) -> tuple[Term, ...]:
    return (view.offset, *view.sizes, *view.strides)


class ValueFlow:
    """The values of a Plan, as far as its steps have been added."""

    def __init__(self, plan: Plan, signature: Signature, numbers: Numbers) -> None:
        self.numbers, self._inputs = numbers, {tensor.name for tensor in signature.tensors}
        self._kept = plan.kept
        self.buffers = {tensor.name: tensor for tensor in (*signature.tensors, *plan.buffers)}
        self.held = {tensor.name: Held(tensor, numbers.of(numbers.kind(tensor))) for tensor in plan.buffers}
        self.held |= {t.name: Held(t, numbers.of(t.name), frozenset({t.name})) for t in signature.tensors}
        # The state of the random generator, which any operator that is not known may move on.
        self._draws = numbers.fresh() if RESEEDS in plan.assumptions else numbers.of("the seed")
        self.read: list[Sequence[Held]] = []  # By each step.
        self.made: list[Sequence[Held]] = []

    def call(self, step: Compute) -> int:
        """Of the next step. Which element gets which draw depends on the layout."""
        call = self.numbers.call(step, self.buffers)
        return self.numbers.of((call, self._draws, *map(layout, operands(step)))) if step.name == DROPOUT else call

    def operands(self, step: Compute) -> list[Held]:
        return [self.held[view.buffer] for view in operands(step)]

    def add(self, step: Step, equal_to: Sequence[int] | None = None) -> None:
        """`equal_to` has the numbers of its operands, as views, if they are to be proved equal to others."""
        if isinstance(step, KernelLaunch):
            return self._launch(step)
        read, old = self.operands(step), self.held[step.target.buffer]
        call = self.call(step)
        number = self.numbers.of((call, *(equal_to or self.numbered(step)), layout(step.target), old.number))
        is_before_the_call = old.step is None and step.target.buffer in self._kept
        if step.name == DROPOUT or (step.formula is None and step.name not in OPAQUE and not is_before_the_call):
            self._draws = call
        return self._record(read, [old], number)

    def numbered(self, step: Compute) -> list[int]:
        return [self.numbers.of((self.held[view.buffer].number, layout(view))) for view in operands(step)]

    def _launch(self, launch: KernelLaunch) -> None:
        """It may write whatever it is given. It most likely writes what holds no data yet."""
        given = [self.held[name] for name in passed(launch)]
        own = [value for value in given if value.buffer.name not in self._inputs]
        for value in given:
            renumbered = Held(value.buffer, self.numbers.fresh(), value.inputs, value.step, value.sources)
            self.held[value.buffer.name] = renumbered
        self._record(given, [value for value in own if not value.inputs] or own, None)

    def _record(self, read: Sequence[Held], written: Sequence[Held], number: int | None) -> None:
        sources = (*read, *written)
        inputs = frozenset[str]().union(*(value.inputs for value in sources))
        made = [
            Held(old.buffer, self.numbers.fresh() if number is None else number, inputs, len(self.made), sources)
            for old in written
        ]
        self.held |= {value.buffer.name: value for value in made}
        self.read.append(read)
        self.made.append(made)
