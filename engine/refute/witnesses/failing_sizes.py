"""How far a confirmed fault goes: a typical witness, a sweep over small sizes, and where it is absent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, islice, product

from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts, project
from formalera.domains.terms import FALSE, TRUE, Term, TermOp, all_of, any_of, const, equal, substitute
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.printing import show
from formalera.engine.ir.placement import freedoms
from formalera.engine.refute.replay import PATTERNS
from formalera.engine.refute.witnesses.search import Evidence, SearchBudget, SearchTask
from formalera.engine.refute.witnesses.search_hints import Point, ignores_data

_TYPICAL = 8  # How far past the minimal sizes a typical witness lies.
_SEARCH = 100  # What finding a point costs, in operations.
_SWEPT = {True: 64, False: 16}  # Values in all, by whether it is about values. Else the proof has said more.


def typical(task: SearchTask, minimal: Evidence) -> Evidence | None:
    if minimal.work > LIMITS.typical_work:  # Larger sizes would take no less.
        return None
    task = replace(task, budget=SearchBudget(LIMITS.typical_work, LIMITS.typical_work))
    point = task.grown(minimal.call.point, task.sizes, _TYPICAL)
    if point is None or all(point[size] == value for size, value in minimal.call.sizes.items()):
        return None
    return task.attempt(point, replace(PATTERNS[0], seed=1)) or task.like(minimal, point)


@dataclass(frozen=True, slots=True)
class Sweep:
    """One size takes small values while the others keep those of a witness."""

    size: Term
    held: Point
    wrong: dict[int, bool]
    cleared: list[int]  # Values that the proof left open and at which the replay saw no fault.

    def __str__(self) -> str:
        others = ", ".join(f"{show(size)}={value}" for size, value in self.held.items())
        span = f"{show(self.size)} = {min(self.wrong)}..{max(self.wrong)}" + (f" at {others}" if others else "")
        wrong = sum(self.wrong.values())
        return f"swept {span}: {len(self.wrong) - wrong} correct, {wrong} wrong"


def _point_with(task: SearchTask, sizes: Point, earlier: list[Point]) -> Point | None:
    """A point of the task at these sizes. Most stay put or move in step with a size, which saves a search."""
    box = Facts.of(task.condition).box
    if not all((span := box.bounds(size)).lo <= value <= span.hi for size, value in sizes.items()):
        return None
    trend = [{v: 2 * n - earlier[-2].get(v, n) for v, n in earlier[-1].items()}] if len(earlier) > 1 else []
    for guess in [earlier[-1], *trend] if ignores_data(task.condition) else ():
        with suppress(NotEvaluable):
            if task.condition.free <= guess.keys() and evaluate(task.condition, {**guess, **sizes}):
                return {**guess, **sizes}
    fixed = substitute(task.condition, {size: const(value) for size, value in sizes.items()})
    task.budget.left -= 0 if fixed is FALSE else _SEARCH
    return None if fixed is FALSE else task.point(_sizes_at(sizes))


def _shows(task: SearchTask, witness: Evidence, point: Point, *, try_everything: bool) -> bool:
    return bool(
        task.attempt(point, witness.call.pattern, witness.hinted, brief=True)
        or (task.at(point) if try_everything else task.like(witness, point))
    )


def sweeps(tasks: Sequence[SearchTask], witness: Evidence) -> Iterator[Sweep]:
    call = witness.call
    for size in call.sizes:
        share = LIMITS.sweep_work // len(call.sizes) if len(call.sizes) > 1 else 6 * LIMITS.sweep_work
        budget = SearchBudget(share, effort=share)
        tasks = [replace(task, budget=budget) for task in tasks]
        held = {other: value for other, value in call.sizes.items() if other is not size}
        wrong, cleared = {}, list[int]()
        earlier = [call.point]
        for value in range(max(4, _SWEPT[tasks[0].obligation.about_values] // len(call.sizes)) + 1):
            sizes = {**held, size: value}
            if evaluate(call.analysis.signature.domain, sizes):
                points = [(task, point) for task in tasks if (point := _point_with(task, sizes, earlier))]
                earlier += [point for _, point in points[:1]]
                thorough = value >= call.sizes[size] - _TYPICAL and len(cleared) < 4
                wrong[value] = any(_shows(task, witness, point, try_everything=thorough) for task, point in points)
                if (budget.left <= 0 or (points and budget.gave_up)) and not wrong[value]:
                    del wrong[value]
                    break
                cleared += [value] if points and thorough and not wrong[value] else []
        if wrong:
            yield Sweep(size, held, wrong, cleared)


def _filled_tiles(tasks: Sequence[SearchTask], witness: Evidence) -> Iterator[tuple[Term, Point, bool]]:
    """Sizes that fill a tile exactly, where a slip in padding does no harm; and whether the fault shows there."""
    for task in tasks if tasks[0].obligation.about_values else ():
        widths = {n for op in task.analysis.operations() if op.result for n in op.result.shape if n > 1}
        for size, width in product(witness.call.sizes, sorted(widths)):
            trial = replace(task, budget=SearchBudget(LIMITS.typical_work, LIMITS.sweep_work))
            if point := _point_with(trial, sizes := {**witness.call.sizes, size: width}, [witness.call.point]):
                shows = _shows(trial, witness, point, try_everything=False)
                yield size, sizes, shows or bool(trial.budget.gave_up)


def _runs(size: Term, values: Sequence[int]) -> Term:
    groups = ([value for _, value in run] for _, run in groupby(enumerate(values), lambda pair: pair[1] - pair[0]))
    return any_of((size >= run[0]) & (size <= run[-1]) for run in groups)


def as_usual(task: SearchTask) -> str:
    """For a fault that needs an unusual stride or offset, the usual ones."""
    opened = (freedom for size, freedom in freedoms(task.analysis.signature).items() if size in task.sizes)
    return " and ".join(f"{show(freedom.size)} == {show(freedom.usual)}" for freedom in opened)


def _sizes_at(point: Point) -> Term:
    return all_of(equal(size, value) for size, value in point.items())


def only_when(
    tasks: Sequence[SearchTask],
    minimal: Evidence,
    typical: Evidence,
    swept: Sequence[Sweep],
    others: Sequence[Evidence] = (),
) -> tuple[str | None, bool]:
    """The sizes at which the fault is absent, and whether it is proved to occur at all the others.

    It holds at no sizes at which a replay has shown the fault: those of the witnesses, the sweeps and the `others`.
    """
    signature = tasks[0].analysis.signature
    domain, proved = Facts.of(signature.domain), True
    shadows = []
    for task in tasks:
        # Leaving out what depends on data widens the set of suspect sizes.
        plain = [part for part in conjuncts(task.condition) if ignores_data(part)]
        proved &= len(plain) == len(conjuncts(task.condition)) and not task.obligation.about_values
        shadows.append(project(all_of(plain), signature.sizes))
    if None in shadows:
        return None, False
    suspect = any_of(shadow for shadow in shadows if shadow is not None)
    absent = project(signature.domain & ~suspect, signature.sizes)
    if absent is None:
        return None, False
    options = [domain.gist(option) for option in (absent.args if absent.op is TermOp.OR else (absent,))]
    # Where the proof was left open and yet the replays saw nothing.
    filled = list(islice(_filled_tiles(tasks, typical), LIMITS.filled_tiles + 1))
    harmless = [(equal(size, at[size]), at, size) for size, at, shows in filled if not shows]
    if harmless and len(filled) > LIMITS.filled_tiles:  # There may be more such sizes than were tried.
        return None, False
    faulty: list[Point] = [evidence.call.sizes for evidence in (minimal, typical, *others)]
    faulty += [{**s.held, s.size: value} for s in swept for value, wrong in s.wrong.items() if wrong]
    faulty += [at for _, at, shows in filled if shows]

    def is_refuted(option: Term) -> bool:
        return any(evaluate(option, sizes) for sizes in faulty)

    if any(map(is_refuted, options)):
        return None, False
    # Each was tested along one size, with the others held. It is said of all their values unless one refutes that.
    tested = [*harmless, *((_runs(sweep.size, sweep.cleared), sweep.held, sweep.size) for sweep in swept)]
    least = minimal.call.sizes
    tested += [] if proved else [(size < value, least, size) for size, value in least.items()]
    for general, at, size in reversed(tested):
        narrow = general & _sizes_at({other: value for other, value in at.items() if other is not size})
        option = next((option for option in (general, narrow) if not is_refuted(option)), FALSE)
        options += [] if domain.assume(option).proves(any_of(options)) else [domain.gist(option)]
    options = [option for option in dict.fromkeys(options) if option is not TRUE and not domain.proves(~option)]
    for option in options[::-1]:  # One may hold wherever an earlier one does.
        rest = [other for other in options if other is not option]
        options = rest if domain.assume(option).proves(any_of(rest)) else options
    condition = any_of(options)
    return "never" if condition is FALSE else show(condition), proved and not any(s.cleared for s in swept)
