"""The loaded domains, and what they say over the analyses of one function. One that raises leaves a doubt."""

from __future__ import annotations

import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from formalera.domains.core.primitives import Location, Register
from formalera.domains.terms.printing import show
from formalera.domains.values.domain import Domain
from formalera.engine.checks.suspicion import Undecided
from formalera.engine.interpret.launches import Launch
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.registry import Registry
from formalera.engine.ir.spec import Spec
from formalera.engine.ir.verdict import Reading, Remark
from formalera.engine.plugins import dump, findings
from formalera.engine.plugins.subjects import Subject
from formalera.engine.plugins.trials import lead_for
from formalera.engine.prove.analysis import Analysis
from formalera.engine.refute.witnesses.search import SearchTask

_NOT_THEIRS = (f"{Path(__file__).parents[2]}/", "<")
_LIBRARIES = tuple({f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")})


def raised_at(error: BaseException) -> Location | None:
    """The innermost line of the user's own code, or else of a library."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return Location(error.filename, error.lineno, (error.text or "").strip())
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_NOT_THEIRS)]
    frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames
    return Location(frames[-1].filename, frames[-1].lineno or 0, frames[-1].line or "") if frames else None


class PluginChecks:
    def __init__(self, registry: Registry, spec: Spec | None, *, dumps: bool) -> None:
        self.registry, self.domains, self.spec, self.dumps = registry, registry.domains, spec, dumps
        self.readings: list[Reading] = []
        self.doubts: list[Undecided] = []
        self._labels: list[str] = []  # Of each analysis so far.
        self._notes: dict[Remark, set[int]] = {}  # The analyses that have each.

    def review(self, analysis: Analysis, *, sound: bool) -> list[SearchTask]:
        """What is to be replayed. `sound` says that the engine found the outputs written, safely and in shape."""
        subject, leads = Subject(analysis, self.spec, self.domains, sound=sound), []
        self._labels.append(analysis.label)
        solved = []
        for domain in self.domains:
            with self._blaming(domain):
                for launch in subject.launches:
                    launch.values(domain)
                solved.append(domain)
                for said in (said for check in domain.checks for said in check(subject) or ()):
                    leads += self._heard(domain, said, analysis)
        for stage, launch in subject._launches.items() if self.dumps else ():
            columns = dump.built_in_columns(launch, analysis.memory.buffers)
            columns |= {domain.name: partial(self._shown, domain, launch) for domain in solved}
            step = analysis.stages[stage].step
            parts = f"launch at line {step.location.line}", analysis.label, show(analysis.facts.condition)
            self.readings += dump.readings(
                launch, "; ".join(part for part in parts if part not in ("", "true")), columns
            )
        return leads

    def _shown(self, domain: Domain[Any], launch: Launch, register: Register) -> str | None:
        with self._blaming(domain):
            value = launch.value_of(domain, register)
            return None if domain.leq(domain.top, value) else str(domain.show(value))
        return None

    def _heard(self, domain: Domain[Any], said: object, analysis: Analysis) -> list[SearchTask]:
        match said:
            case findings.Note():
                remark = Remark(domain.name, said.message, said.location)
                self._notes.setdefault(remark, set()).add(len(self._labels) - 1)
            case findings.Doubt():
                self.doubts.append(Undecided(f"{domain.name}: {said.message}", said.location))
            case findings.Suspicion():
                judged = partial(self._judged, domain, said.wrong)
                return [lead_for(replace(said, message=f"{domain.name}: {said.message}", wrong=judged), analysis)]
            case _:
                raise TypeError(f"a check may yield a Note, a Doubt or a Suspicion, not {said!r}")
        return []

    def _judged(self, domain: Domain[Any], wrong: Callable[..., bool], *values: float | None) -> bool:
        with self._blaming(domain):
            return bool(wrong(*values))
        return False

    @contextmanager
    def _blaming(self, domain: Domain[Any]) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            self.doubts.append(Undecided(f"{domain.name}: {error.reason}", error.location))
        except (Exception, SystemExit) as error:
            reason = f"the domain `{domain.name}` raised {type(error).__name__}: {error}".removesuffix(": ")
            self.doubts.append(Undecided(reason, raised_at(error)))

    def remarks(self) -> tuple[Remark, ...]:
        return tuple(replace(remark, only=self._only(having)) for remark, having in self._notes.items())

    def _only(self, having: set[int]) -> str | None:
        """The configs that have a note, unless all do."""
        labels = dict.fromkeys(self._labels[n] for n in sorted(having))
        at_some_sizes = any(label in labels for n, label in enumerate(self._labels) if n not in having)
        configs = " | ".join(filter(None, labels)) if len(labels) < len(set(self._labels)) else ""
        return ", ".join(filter(None, (configs, "at some sizes" * at_some_sizes))) or None
