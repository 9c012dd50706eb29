"""What `analyze` and `verify` return. The fields are those of the JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from formalera.engine.ir.claim import Claim
from formalera.engine.ir.verdict import AccessRow, Fault, Inference, Kind, Reading, Remark, Verdict, Witness
from formalera.reports import bounds
from formalera.reports.bounds import Bound, BoundStep, ClaimName
from formalera.runtime.identity import key_of

if TYPE_CHECKING:
    from formalera.engine.ir.plan import Trace
    from formalera.engine.ir.signature import Signature
    from formalera.engine.ir.spec import Spec
    from formalera.targets.options import Options

SCHEMA = 1

Status = Literal["PASSED", "FAILED", "UNKNOWN", "ACCEPTED"]
Judged = tuple["Trace", "Signature", "Spec | None"]  # What the engine was given.
_WORST_FIRST: tuple[Status, ...] = ("FAILED", "UNKNOWN", "ACCEPTED", "PASSED")
# The JSON has these fields only where they are not empty.
_IF_ANY = frozenset({"domains", "notes", "dump", "proof", "circumstances", "claim", "envelope", "bounds"})


class Configs(NamedTuple):
    passed: int
    total: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """One fault, with the smallest sizes that show it."""

    id: str | None  # For `formalera explain`. None if the store could not be written.
    kind: Kind
    code: str  # Such as "out-of-bounds". Unlike the message, it stays the same from release to release.
    message: str
    file: str | None
    line: int | None
    sizes: Mapping[str, int]
    only_when: str | None  # The sizes at which the fault does not occur, if they are known.
    inputs: Literal["ordinary", "extreme"] | None  # Whether a witness has values that a random test might draw.
    circumstances: str = ""  # How the call must be made, such as "with x.requires_grad = True" or "in call 101".
    accepted: bool = False  # Whether the baseline has it.
    _fault: Fault = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Access:
    """One load, store or atomic, over every size and config."""

    file: str
    line: int
    operation: Literal["load", "store", "atomic"]
    tensor: str
    indices: tuple[str, ...]  # For each dimension, a range that holds every index, such as "0..T-1".
    extent: tuple[str, ...]
    verdict: Literal["safe", "failed", "unknown"]
    findings: tuple[str, ...]  # Their ids.


@dataclass(frozen=True, slots=True, kw_only=True)
class DomainNote:
    """What a loaded domain remarked. It has no bearing on the verdict."""

    domain: str
    message: str
    file: str | None
    line: int | None
    only: str | None  # The configs or sizes that have it, unless all do.


@dataclass(frozen=True, slots=True, kw_only=True)
class DumpRow:
    """A row of `--dump`: what each domain knows of one value at a line."""

    case: str  # The launch, its config and the sizes.
    file: str
    line: int
    name: str
    type: str
    values: Mapping[str, str]  # By domain. One that knows nothing is left out.


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """The verdict on one function. It is true only if it passed, or if the baseline accepts its findings."""

    kernel: str
    spec: str | None
    result: Status
    level: Literal["PROVED", "BOUNDED"] | None
    reason: str | None
    domain: str  # The sizes. After a "; ", the envelope, or that the claim is over the reals only.
    configs: Configs
    assumptions: tuple[str, ...]
    rounding: str | None  # For a pass in floats: its bounds, in words.
    seconds: float
    findings: tuple[Finding, ...]
    accesses: tuple[Access, ...]  # Only from `analyze`.
    claim: ClaimName | None = None  # For a pass of `verify`: what is proved.
    envelope: str | None = None  # For a pass in floats: the values of the inputs that it covers.
    bounds: tuple[Bound, ...] = ()  # Those of a pass, the worst first. Otherwise those that could not be proved.
    domains: tuple[str, ...] = ()  # The names of those that were loaded.
    notes: tuple[DomainNote, ...] = ()
    dump: tuple[DumpRow, ...] = ()
    proof: tuple[Inference, ...] = ()
    _verdict: Verdict = field(repr=False)
    _asked: Claim | None = field(default=None, repr=False)  # None for `analyze`.
    _source: str = field(repr=False)  # The target's file or module.
    _file: str | None = field(default=None, repr=False)  # The module's file.
    _reference: str | None = field(default=None, repr=False)  # The reference's file, if it was named by one.
    # Only where they are kept, for `bench`: the job's options, and what the engine was given.
    _options: Options | None = field(default=None, repr=False, compare=False)
    _judged: tuple[Judged, ...] = field(default=(), repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.result in ("PASSED", "ACCEPTED")


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """The results of a run, in the order of its targets. It is true only if all of them are.

    `result`, `level`, `findings`, `accesses`, `notes`, `assumptions` and `seconds` cover all the results. The
    other fields of a Result can be read here too, if there is exactly one.
    """

    results: tuple[Result, ...]

    @property
    def result(self) -> Status:
        seen = {result.result for result in self.results}
        return next((status for status in _WORST_FIRST if status in seen), "UNKNOWN")

    @property
    def level(self) -> Literal["PROVED", "BOUNDED"] | None:
        if self.result != "PASSED":
            return None
        return "PROVED" if all(r.level == "PROVED" for r in self.results) else "BOUNDED"

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(finding for result in self.results for finding in result.findings)

    @property
    def accesses(self) -> tuple[Access, ...]:
        return tuple(access for result in self.results for access in result.accesses)

    @property
    def notes(self) -> tuple[DomainNote, ...]:
        return tuple(note for result in self.results for note in result.notes)

    @property
    def assumptions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(text for result in self.results for text in result.assumptions))

    @property
    def seconds(self) -> float:
        return sum(result.seconds for result in self.results)

    @property
    def kernel(self) -> str:
        return self._only("kernel").kernel

    @property
    def spec(self) -> str | None:
        return self._only("spec").spec

    @property
    def reason(self) -> str | None:
        return self._only("reason").reason

    @property
    def domain(self) -> str:
        return self._only("domain").domain

    @property
    def configs(self) -> Configs:
        return self._only("configs").configs

    @property
    def claim(self) -> ClaimName | None:
        return self._only("claim").claim

    @property
    def envelope(self) -> str | None:
        return self._only("envelope").envelope

    @property
    def rounding(self) -> str | None:
        return self._only("rounding").rounding

    @property
    def bounds(self) -> tuple[Bound, ...]:
        return self._only("bounds").bounds

    def to_json(self) -> str:
        """What `--json` prints."""
        return json.dumps({"schema": SCHEMA, "results": plain(self.results)})

    def __bool__(self) -> bool:
        return self.result in ("PASSED", "ACCEPTED")

    def _only(self, name: str) -> Result:
        if len(self.results) != 1:
            raise AttributeError(f"there are {len(self.results)} results; read `{name}` from one of `results`")
        return self.results[0]


def plain(value: Any) -> Any:
    if isinstance(value, Result | Finding | Access | DomainNote | DumpRow | Inference | Bound | BoundStep):
        public = ((f.name, getattr(value, f.name)) for f in fields(value) if not f.name.startswith("_"))
        return {name: plain(part) for name, part in public if part or name not in _IF_ANY}
    if isinstance(value, Configs):
        return value._asdict()
    return [plain(item) for item in value] if isinstance(value, tuple) else value


def result_of(
    source: str, kernel: str, spec: str | None, verdict: Verdict, seconds: float, asked: Claim | None = None
) -> Result:
    """Its findings have no ids yet."""
    faults = tuple(replace(fault, bound=bounds.behind(fault, verdict)) for fault in verdict.faults)
    verdict, findings = replace(verdict, faults=faults), tuple(map(_finding, faults))
    envelope = verdict.envelope if verdict.result == "PASSED" else None
    return Result(
        kernel=kernel,
        spec=spec,
        result=verdict.result,
        level=verdict.level,
        reason=f"{verdict.location}: {verdict.reason}" if verdict.location and verdict.reason else verdict.reason,
        domain="; ".join(filter(None, (verdict.domain, bounds.REALS_ONLY if asked and asked.reals else envelope))),
        configs=Configs(verdict.configs_passed, verdict.configs_total),
        assumptions=() if verdict.result == "FAILED" else verdict.assumptions,  # Until a baseline accepts it.
        rounding="; ".join(bounds.sentences(verdict, asked)) or None,
        seconds=round(seconds, 4),
        findings=findings,
        accesses=tuple(_access(row, findings) for row in verdict.accesses),
        claim=bounds.claim_name(verdict, asked),
        envelope=envelope,
        bounds=tuple(map(bounds.record_of, bounds.reported(verdict))),
        domains=verdict.domains,
        notes=tuple(map(_note, verdict.remarks)),
        dump=tuple(map(_value, verdict.readings)),
        proof=verdict.proof,
        _verdict=verdict,
        _asked=asked,
        _source=source,
    )


def with_ids(result: Result, ids: Iterator[str]) -> Result:
    findings = tuple(replace(finding, id=next(ids)) for finding in result.findings)
    return replace(
        result, findings=findings, accesses=tuple(_access(row, findings) for row in result._verdict.accesses)
    )


def sizes_text(witness: Witness) -> str:
    return ", ".join(f"{name}={size}" for name, size in witness.sizes.items())


def _access(row: AccessRow, findings: tuple[Finding, ...]) -> Access:
    return Access(
        file=row.location.file,
        line=row.location.line,
        operation=row.operation,
        tensor=row.tensor,
        indices=row.indices,
        extent=row.extent,
        verdict="safe" if row.safe else "failed" if row.faults else "unknown",
        findings=tuple(filter(None, (findings[position].id for position in row.faults))),
    )


def _note(remark: Remark) -> DomainNote:
    file, line = (remark.location.file, remark.location.line) if remark.location else (None, None)
    return DomainNote(domain=remark.domain, message=remark.message, file=file, line=line, only=remark.only)


def _value(r: Reading) -> DumpRow:
    return DumpRow(case=r.case, file=r.location.file, line=r.location.line, name=r.name, type=r.type, values=r.values)


def _inputs(fault: Fault) -> Literal["ordinary", "extreme"] | None:
    if not fault.witnesses:
        return None
    return "extreme" if all(witness.extreme for witness in fault.witnesses) else "ordinary"


def _finding(fault: Fault) -> Finding:
    return Finding(
        id=None,
        kind=fault.kind,
        code=key_of(fault)[0],
        message=fault.message,
        file=fault.location.file if fault.location else None,
        line=fault.location.line if fault.location else None,
        sizes={name: int(size) for name, size in fault.witnesses[0].sizes.items()} if fault.witnesses else {},
        only_when=fault.only_when,
        inputs=_inputs(fault),
        circumstances=str(fault.witnesses[0].circumstances) if fault.witnesses else "",
        _fault=fault,
    )
