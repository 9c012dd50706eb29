"""A number that differs from one use to the next, such as the free memory. Code may compare it, or show it."""

from __future__ import annotations

import operator
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from formalera.frontends.standins.base.questions import Question, Sealed, ask
from formalera.frontends.standins.base.recording import ACTIVE, refuse
from formalera.frontends.standins.base.shown import text_is_only_shown
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC, node_of


def _arithmetic(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(amount: Amount, other: Any) -> Any:
        if not isinstance(other, (int, float, Amount, *SYMBOLIC)):
            return amount.refuse()
        operand = other.value if isinstance(other, Amount) else other

        def curve(answer: int) -> Any:
            return operation(operand, amount.curve(answer)) if reflected else operation(amount.curve(answer), operand)

        divides = reflected and operation in (operator.truediv, operator.floordiv)
        is_monotone = amount.is_monotone and not isinstance(other, Amount) and not divides
        return Amount(amount.reading, curve, is_monotone=is_monotone)

    return method


class AmountAnswer:
    """One answer to a question whose answers are a range."""

    def __init__(self, question: Question, span: range) -> None:
        self.question, self.span, self.call = question, span, ACTIVE.get()
        self.answer = int(ask(question) or 0)
        self.has_met_a_size = False


class Amount(Sealed):
    """A function of an answer. Where that is monotone, a comparison cuts the range in two, and each part is traced."""

    def __init__(self, reading: AmountAnswer, curve: Callable[[int], Any] = int, *, is_monotone: bool = True) -> None:
        self.reading, self.curve, self.is_monotone = reading, curve, is_monotone

    @property
    def value(self) -> Any:
        return self.curve(self.reading.answer)

    def then(self, monotone: Callable[[Any], Any]) -> Amount:
        if isinstance(self.value, SYMBOLIC):
            self.refuse()
        return Amount(self.reading, lambda answer: monotone(self.curve(answer)), is_monotone=self.is_monotone)

    def _compare(self, other: Any, relation: Callable[[Any, Any], Any]) -> bool:
        reading, recording = self.reading, ACTIVE.get()
        if not isinstance(other, (int, float, *SYMBOLIC)):
            return relation is operator.ne if other is None else self.refuse()
        # A second reading may differ from the first, and one from another call from both.
        first = recording.compared.setdefault(reading.question.text, reading) if recording else reading
        if not self.is_monotone or reading.call is not recording or first is not reading:
            self.refuse()
        span = reading.span
        if isinstance(other, SYMBOLIC) or isinstance(self.value, SYMBOLIC):
            # The cut moves with the sizes. The ends lie on both sides of one such cut, but not between two.
            if reading.has_met_a_size or relation in (operator.eq, operator.ne):
                self.refuse()
            reading.has_met_a_size, others = True, [span[0], span[-1]]
            others += [] if reading.question.scarce is None else [reading.question.scarce + 1]
        else:
            sign = 1 if self.curve(span[0]) <= self.curve(span[-1]) else -1
            tests = (lambda n: sign * self.curve(n) >= sign * other), (lambda n: sign * self.curve(n) > sign * other)
            cuts = [at for test in tests if 0 < (at := bisect_left(span, True, key=test)) < len(span)]
            pairs = [(span[at - 1], span[at]) for at in cuts]
            others = [n for pair in pairs if len({relation(self.curve(n), other) for n in pair}) > 1 for n in pair]
        ask(replace(reading.question, answers=(*reading.question.answers, *others)))
        return bool(relation(self.value, other))

    def refuse(self, *args: Any) -> NoReturn:
        refuse(
            f"this use of `{self.reading.question.text}` is not modelled: it may be compared with a number, or shown"
        )

    def __format__(self, specification: str) -> str:
        return format(node_of(self.value).hint, specification) if text_is_only_shown() else self.refuse()

    def __repr__(self) -> str:
        return format(self, "")

    def __bool__(self) -> bool:
        return self._compare(0, operator.ne)

    def __round__(self, digits: int | None = None) -> Amount:
        return self.then(lambda value: round(value, digits))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()


for _name in ("add", "sub", "mul", "truediv", "floordiv"):
    setattr(Amount, f"__{_name}__", _arithmetic(getattr(operator, _name)))
    setattr(Amount, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Amount, f"__{_name}__", lambda amount, other, name=_name: amount._compare(other, getattr(operator, name)))
for _name in ("hash", "index", "int", "float"):
    setattr(Amount, f"__{_name}__", Amount.refuse)
