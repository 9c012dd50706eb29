"""Traces a function under each set of answers that its questions may get. One that asks nothing is traced once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from formalera.domains.core.context import scoped
from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, Term, all_of, any_of
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.placement import is_unusual
from formalera.engine.ir.plan import Gap, Halt, Plan, Trace, identical
from formalera.engine.ir.verdict import Answer, Circumstances
from formalera.frontends.standins.base.questions import ANSWERS, Answers, Question, note

Function = Callable[..., Any]
Given = Mapping[str, tuple[Question, Answer]]


class FirstCallAnswers:
    """The answers under which a first call leaves a state of its own. A later call may get any others."""

    _TEXT = "the first call's answers"

    def __init__(self) -> None:
        self._states: list[Any] = []
        self._given: dict[Answer, Given] = {}

    def before(self, answers: Answers) -> Answers | None:
        """The answers of the call that comes before the traced ones, if there is one."""
        label = answers.to(self._TEXT, None)
        answers.asked[self._TEXT] = Question(self._TEXT, (*dict.fromkeys((None, label)),))
        return Answers(self._given[label]) if label else None

    def offer(self, answers: Answers, state: Any) -> None:
        is_reloaded = any(question.is_early for question, _ in answers.given.values())
        if is_reloaded or answers.to(self._TEXT, None) or state in self._states:
            return
        self._states.append(state)
        if state:
            label = ", ".join(f"{text} = {answer}" for text, (_, answer) in answers.given.items())
            self._given[f"({label or 'the usual ones'})"] = answers.given
        if len(self._states) > 1:
            note(answers.asked, Question(self._TEXT, (None, *self._given)))


def _got(answers: Answers) -> dict[str, Answer]:
    return {text: answers.to(text, question.default) for text, question in answers.asked.items()}


def _alternatives(answers: Answers) -> Iterator[Given]:
    """The sets of answers that differ from this one in a single answer."""
    kept = {
        text: (question, answers.given[text][1]) for text, question in answers.asked.items() if text in answers.given
    }
    for text, question in answers.asked.items():
        yield from ({**kept, text: (question, answer)} for answer in question.answers)


def _is_done(given: Given, done: Iterable[Answers]) -> bool:
    """Whether a trace got these answers to all that it asked."""
    wanted = Answers(given)
    return any(_got(answers) == _got(replace(wanted, asked=answers.asked)) for answers in done)


def _excuses(question: Question, answer: Answer) -> bool:
    return answer != question.answers[0] if question.scarce is None else int(answer or 0) <= question.scarce


def _under(answers: Answers, trace: Trace) -> Trace:
    got = [(answers.asked[text], answer) for text, answer in _got(answers).items()]
    questions = [question for question, answer in got if _excuses(question, answer)]
    statements = tuple((q.text, answer) for q, answer in got if q.is_arbitrary or answer != q.answers[0])

    def is_excused(halt: Halt | None) -> bool:
        raises = halt is not None and halt.message.startswith("raises ")
        return halt is not None and any(q.may_stop or (q.may_raise and raises) for q in questions)

    def stated(plan: Plan) -> Plan:
        circumstances = Circumstances(
            statements,
            plan.circumstances.earlier,
            may_fall_back=any(question.may_fall_back for question in questions),
            may_narrow=any(question.may_narrow for question in questions),
        )
        halt = plan.halt
        if halt and halt.kind == "unsupported" and any(answer != q.answers[0] for q, answer in got):
            halt = replace(halt, message=f"{halt.message} ({replace(circumstances, earlier=())})")
        return replace(plan, circumstances=circumstances, paths=tuple(map(stated, plan.paths)), halt=halt)

    if not statements:
        return trace
    plans = tuple(stated(plan) for plan in trace.plans if not is_excused(plan.halt))
    return Trace(plans) if any(question.may_stop for question in questions) else replace(trace, plans=plans)


def _adds_nothing(plan: Plan, known: Plan) -> bool:
    ours, theirs = plan.circumstances, known.circumstances
    is_as_strict = theirs.may_fall_back <= ours.may_fall_back and theirs.may_narrow <= ours.may_narrow
    if {*plan.assumptions} <= {*known.assumptions}:  # A query whose answer is cached is made only once.
        plan = replace(plan, assumptions=known.assumptions)
    if plan.halt and known.halt and plan.halt.kind == known.halt.kind == "unsupported":
        plan = replace(plan, halt=known.halt)
    return (
        is_as_strict
        and identical(replace(plan, circumstances=theirs, paths=()), replace(known, paths=()))
        and (len(plan.paths) == len(known.paths) and all(map(_adds_nothing, plan.paths, known.paths)))
    )


def merged(traces: Sequence[Trace], domain: Term) -> Trace:
    """Each Plan once. A size is covered only if it is in every one of the traces."""
    if len(traces) == 1:
        return traces[0]
    by_region: dict[Term, list[Plan]] = {}
    plans = []
    for plan in (plan for trace in traces for plan in trace.plans):
        known = by_region.setdefault(plan.region, [])
        if not any(_adds_nothing(plan, other) for other in known):
            known.append(plan)
            plans.append(plan)
    partial = [trace for trace in traces if trace.uncovered is not FALSE]
    gap = next((trace.gap for trace in partial if trace.gap), None)
    if gap is None:
        return Trace(tuple(plans))
    regions = ([plan.region for plan in trace.plans if not is_unusual(plan)] for trace in partial)
    covered = all_of(any_of(map(Facts.of(domain).gist, each)) for each in regions)
    return Trace(tuple(plans), any_of(trace.uncovered for trace in partial), Gap(gap.reason, gap.location, covered))


def reloaded(function: Function, reload: Callable[[], Function] | None, answers: Answers) -> Function | Halt:
    """The function as it would be loaded under these answers."""
    early = [question for question, _ in answers.given.values() if question.is_early]
    if not early:
        return function
    reason = f"`{early[0].text}` is asked as the code is loaded, and it cannot be loaded again; ask in the function"
    try:
        with answers.holding(early=True):
            loaded = reload() if reload else function
    except Unsupported as error:
        halt = Halt("unsupported", error.reason, error.location)
    else:
        if answers.asked:
            return loaded
        halt = Halt("unsupported", reason, early[0].location)
    answers.asked.update((question.text, question) for question in early)
    return halt


def with_every_answer(traces_with: Callable[[Answers], Iterable[Trace]]) -> list[Trace]:
    """`traces_with` notes in its argument what the function asks."""
    traces: list[Trace] = []
    done: list[Answers] = []
    pending: deque[Given] = deque([{}])
    while pending:
        if _is_done(given := pending.popleft(), done):
            continue
        if len(done) == LIMITS.answer_sets:
            asked = [q for q in done[-1].asked.values() if q.answers != (None,)]
            excess = LIMITS.more_than("answer_sets", "sets of answers")
            reason = f"its questions have {excess}: {', '.join(q.text for q in asked)}"
            first = traces[0].plans[0]
            return [*traces, Trace((stopped(first, Halt("unsupported", reason, asked[-1].location)),))]
        with scoped(ANSWERS, answers := Answers(given)):
            found = list(traces_with(answers))
        traces += (_under(answers, trace) for trace in found)
        done.append(answers)
        pending += _alternatives(answers)
    return traces


def stopped(plan: Plan, halt: Halt) -> Plan:
    """A Plan at the same sizes that does nothing but halt."""
    return Plan(plan.region, plan.example, halt=halt, triton=plan.triton)
