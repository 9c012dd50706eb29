"""That a launch compiles and fits on the device. An autotuner passes over some of the configs that do not."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import TRUE, Term, all_of, any_of, equal
from formalera.engine.checks.compiled.ordinary import surely_assembles, surely_fits
from formalera.engine.ir.compiler import Build, Point, Unit
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.obligations import Obligation, Symptom, Undecided
from formalera.engine.ir.verdict import Code
from formalera.engine.lowering import Lowered

_ASSEMBLED = 2  # Cases: the most aligned and the least.
# A kernel's name is its symbol in the PTX, where these have a meaning already.
_RESERVED = re.compile(r"_|__.*|WARP_SZ|function_name|inlined_at|global_smem|vprintf")
_NO_ALLOCATOR = "it makes a tensor descriptor, and neither the function nor its module calls `triton.set_allocator`"


@dataclass(frozen=True, slots=True)
class Fit:
    """How one config fares over some sizes."""

    unit: Unit
    facts: Facts
    failures: tuple[tuple[Term, Build], ...] = ()  # Each with the sizes that were seen to have it.
    ever_runs: bool = True
    assemble: bool = False  # Whether it takes a binary to tell.

    @property
    def is_skipped(self) -> bool:
        """Whether a tuner never picks it."""
        return not self.ever_runs and all(build.skipped for _, build in self.failures)

    def build(self, point: Point) -> Build:
        return _built(self.unit, point, assemble=self.assemble)


@dataclass(frozen=True)
class NoConfigBuilds(Symptom):
    """At the sizes of the call, the compiler leaves none of these configs to run."""

    fits: Sequence[Fit]


def _built(unit: Unit, point: Point, *, assemble: bool) -> Build:
    build = unit.build(point, assemble=assemble)
    lacks = build.needs_allocator and not unit.launch.allocator and not build.problem
    return Build(_NO_ALLOCATOR) if lacks else build


def fit_of(unit: Unit, lowered: Lowered, facts: Facts) -> Fit:
    name, target = unit.plan.kernels[unit.launch.kernel].name, unit.plan.target
    assemble = not (name.isascii() and not _RESERVED.fullmatch(name) and surely_assembles(unit, lowered))
    if not assemble and surely_fits(unit, lowered, facts):
        for _, point in unit.extreme_cases(facts)[:_ASSEMBLED] if target.compile_all else ():
            if problem := unit.build(point, assemble=True).problem:
                raise Unsupported(f"the quick check wrongly clears this launch: {problem}", unit.launch.location)
        return Fit(unit, facts)
    failures, runs = list[tuple[Term, Build]](), False
    for number, (case, point) in enumerate(unit.extreme_cases(facts)):
        # What did not assemble in one case may not in the others.
        build = _built(unit, point, assemble=assemble and (number < _ASSEMBLED or bool(failures)))
        failures += [(unit.exactly(facts, case, point), build)] if build.problem else []
        runs |= not build.problem
        if build.problem and not (build.skipped and len(unit.launch.variants) > 1):
            break
    if failures and (build := _built(unit, least := unit.point(facts, TRUE), assemble=assemble)).problem:
        failures.append((all_of(equal(size, least[size]) for size in unit.sizes), build))  # For the witness.
    return Fit(unit, facts, tuple(failures), runs, assemble)


def check_shared_memory(facts: Facts, units: Sequence[Unit]) -> Iterator[Undecided]:
    for unit in (unit for unit in units if unit.launch.uses_shared):
        if not all(unit.build(point).shared_memory for _, point in unit.every_case(facts)):
            reason = "`metadata.shared` is 0 at some sizes, which is not modelled: a division by it would raise"
            yield Undecided(reason, unit.launch.location)


def _refusal(fits: Sequence[Fit], where: Term, message: str) -> Obligation:
    location, problem = fits[0].unit.launch.location, fits[0].failures[0][1].problem
    doubt = Undecided(f"{message} at some sizes: {problem}", location)
    device = fits[0].unit.plan.target.name
    return Obligation(Code.CANNOT_LAUNCH, message, location, where, NoConfigBuilds(fits), doubt, subject=device)


def check_builds(fits: Sequence[Fit], *, tuned: bool, complete: bool) -> Iterator[Obligation]:
    """Of one launch. If `complete`, `fits` has every config at all the sizes."""
    unit = fits[0].unit
    name, device = unit.plan.kernels[unit.launch.kernel].name, unit.plan.target.name
    message = f"`{name}` cannot be launched on the {device}"
    for fit in fits:
        if fatal := [case for case, build in fit.failures if not (tuned and build.skipped)]:
            yield _refusal([fit], fit.facts.condition & any_of(fatal), message)
            return
    if not (tuned and complete):
        return
    failing = [fit for fit in fits if fit.failures]
    if {repr(fit.unit.variant) for fit in failing} == {repr(fit.unit.variant) for fit in fits}:
        where = any_of(fit.facts.condition & case for fit in failing for case, _ in fit.failures)
        yield _refusal(failing, where, f"no config of `{name}` can be launched on the {device}")
        return
    for fit in fits if unit.launch.loose_key else ():
        config = fit.unit.variant
        seen = unit.compiler.fits.setdefault((unit.launch.kernel, config.label, *config.options.items()), set())
        seen.update([False] * bool(fit.failures) + [True] * fit.ever_runs)
        if len(seen) > 1:
            reason = f"the config {config.label} fits the {device} at some sizes only, and the tuner's `key` lets it"
            doubt = Undecided(f"{reason} be kept for the others: add the sizes to the key", unit.launch.location)
            yield Obligation(Code.CANNOT_LAUNCH, message, doubt.location, fit.facts.condition, None, doubt)
            return
