"""What the caller and a worker say to each other."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, get_args

from formalera.domains.core.primitives import Location
from formalera.engine.ir.claim import Claim
from formalera.engine.ir.verdict import Code, Fault, Verdict
from formalera.runtime.errors import UsageError, strings, suggestion
from formalera.runtime.pool import WorkerLost
from formalera.targets.options import read_options, torch_names

FILE = "rollout.py"  # What reports call the rollout's code.
SOLUTIONS = "solution/"  # What they put before the name of a file in a benchmark suite's solution.
MODULE = "rollout"  # What it is loaded as.
LONGEST_ANSWER = 1_000_000  # Characters, prose included.

RolloutStage = Literal["none", "parses", "builds", "safe", "equal", "stable"]
STAGES: tuple[RolloutStage, ...] = get_args(RolloutStage)


class GateUnavailable(ConnectionError):
    """A gate's server is lost or overloaded, and the rollout was not judged. It may be sent again."""

    __module__ = "formalera"


class UnusableGate(UsageError):
    """The host cannot confine, or the server refuses this client. Unlike a bad task, it stops a whole batch."""


class NoSandbox(WorkerLost):
    """It was dead before it got its job, so the rollout is not the cause."""


def is_blank(value: object) -> bool:
    """What the libraries for tables put in an empty cell."""
    return value is None or (isinstance(value, str) and not value) or (isinstance(value, float) and math.isnan(value))


@dataclass(frozen=True, slots=True)
class RolloutTask:
    """What a rollout is asked for. It is trusted."""

    spec: str | None = None
    reference: str | None = None  # Source text, or the JSON of a benchmark suite's definition.
    entry: str | None = None
    args: tuple[str, ...] = ()
    where: tuple[str, ...] = ()
    mutates: tuple[str, ...] = ()
    allow_torch: tuple[str, ...] = ()
    eval: bool = False
    time_at: tuple[tuple[str, int], ...] | None = None  # The sizes at which a pass is timed on a GPU.
    copy_weights: bool = False
    reals: bool = False
    tolerance: float | None = None
    allow_tf32: bool = False
    min_kernel_share: float | None = None  # Of the reference's arithmetic, the least that may not be left to torch.
    graded: bool = False  # Whether to work out how far a rollout got.

    @property
    def claim(self) -> Claim:
        return Claim(self.reals, self.tolerance, self.allow_tf32)

    @property
    def given(self) -> dict[str, Any]:
        """What `of` makes it from, without the defaults."""
        changed = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}
        return changed if self.time_at is None else {**changed, "time_at": dict(self.time_at)}

    @staticmethod
    def of(given: Mapping[str, Any]) -> RolloutTask:
        """A blank value counts as absent, as it is in a table of mixed tasks."""
        for key in (key for key in given if key not in TASK_KEYS):
            raise UsageError(f"a task has no key {key!r}{suggestion(str(key), TASK_KEYS)}")
        found = {key: value for key, value in given.items() if not is_blank(value)}
        if ("spec" in found) == ("reference" in found):
            raise UsageError("a task needs either `spec` (an id) or `reference` (source text)")
        if isinstance(found.get("reference"), Mapping):
            found["reference"] = _json(found["reference"], "`reference`")
        for key in ("spec", "reference", "entry"):
            if not isinstance(found.get(key, ""), str):
                raise UsageError(f"`{key}` must be a string, not {type(found[key]).__name__}")
        # Loading one would run the file unconfined, and verdicts are cached by the id, whatever the file holds.
        if any(part.strip().endswith(".py") for part in found.get("spec", "").split(":")):
            raise UsageError(
                f"the gate does not load a spec from a file ({found['spec']!r}); "
                "give an id from `formalera spec list`, or source text as `reference`"
            )
        for key in ("eval", "copy_weights", "graded"):
            if not isinstance(found.get(key, False), bool):
                raise UsageError(f"`{key}` must be true or false, not {found[key]!r}")
        if type(least := found.get("min_kernel_share", 0)) not in (int, float) or not 0 <= least <= 1:
            raise UsageError(f"`min_kernel_share` must be a number from 0 to 1, not {least!r}")
        claimed = read_options({field.name: found.get(field.name) for field in fields(Claim)}, verifying=True)
        found.update(asdict(claimed.claim))
        found.update({key: strings(found.get(key, ()), f"`{key}`") for key in ("args", "where", "mutates")})
        found["allow_torch"] = torch_names(found.get("allow_torch", ()))
        if (sizes := found.get("time_at")) is not None:
            if not isinstance(sizes, Mapping) or any(type(n) not in (int, type(None)) for n in sizes.values()):
                raise UsageError(f'`time_at` must give an integer for each size, as in {{"T": 4096}}, not {sizes!r}')
            found["time_at"] = tuple(sorted((str(name), n) for name, n in sizes.items() if n is not None))
        return RolloutTask(**found)


TASK_KEYS = tuple(field.name for field in fields(RolloutTask))


def _stem(key: object) -> str:
    return str(key).strip().lower().replace("-", "").replace("_", "").removesuffix("s")


def picked(row: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Other keys are the caller's business, unless one looks like a typo: a lost `where` would change the task."""
    missing = {_stem(key): key for key in keys if key not in row}
    for key in row:
        if meant := missing.get(_stem(key)):
            raise UsageError(f"the key {key!r} is not known{suggestion(meant, keys)}")
    return {key: row[key] for key in keys if key in row}


@dataclass(frozen=True, slots=True)
class GateSettings:
    timeout: float
    device: str
    unconfined: bool = False  # Whether to go on where seccomp or Landlock is missing.

    def __post_init__(self) -> None:
        if not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise UsageError(f"the timeout must be a positive number of seconds, not {self.timeout!r}")
        if not isinstance(self.unconfined, bool):  # The text "false" would be true.
            raise UsageError(f"`unconfined` must be True or False, not {self.unconfined!r}")
        if not isinstance(self.device, str):
            raise UsageError(f"`device` must be the name of a device, not {self.device!r}")
        object.__setattr__(self, "device", self.device.lower())


@dataclass(frozen=True, slots=True)
class GateRequest:
    answer: str | None  # Source, or a model's whole answer. None asks about the task alone, and is never PASSED.
    task: RolloutTask
    settings: GateSettings


@dataclass(frozen=True, slots=True)
class GateReply:
    verdict: Verdict
    entry: str = ""
    seconds: float = 0.0
    blame: Literal["task", "gate"] | None = None  # Set if there is no verdict on the rollout. Its reason says why.
    cacheable: bool = True  # Whether a second try would end alike.
    timed: str | None = None  # For a pass that is to be timed: the arguments of a `Runner`, as JSON.
    code: str | None = None  # For a pass: all that was screened and run.
    kernel_share: float | None = None  # For a proof.
    stage: RolloutStage = "none"  # For a graded task: the last that was shown.


class Refused(Exception):
    """The rollout breaks a rule of the gate, as anyone can see from its text."""

    def __init__(
        self, message: str, location: Location | None = None, others: Sequence[tuple[str, Location]] = ()
    ) -> None:
        super().__init__(message)
        faults = (Fault("CONTRACT", text, at, (), code=Code.GATE_RULE) for text, at in ((message, location), *others))
        self.verdict = Verdict("FAILED", faults=tuple(faults))


def undecided(reason: str, *, blame: Literal["task", "gate"] | None = None) -> GateReply:
    """An UNKNOWN that a second try may not repeat, and so is not cached."""
    return GateReply(Verdict("UNKNOWN", reason=reason), blame=blame, cacheable=False)


def _json(document: Mapping[str, Any], what: str) -> str:
    try:
        return json.dumps(dict(document))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{what} cannot be written as JSON: {error}") from None


def answer_of(source: object) -> str:
    """The text itself, the JSON of a benchmark suite's solution or, of chat messages, the assistant's last."""
    if isinstance(source, str):
        return source
    if isinstance(source, Mapping) and "sources" in source:
        return _json(source, "`source`")
    if not (isinstance(source, list | tuple) and all(isinstance(message, Mapping) for message in source)):
        raise UsageError(f"`source` must be a string or a list of chat messages, not {type(source).__name__}")
    said = [message.get("content") or "" for message in source if message.get("role", "assistant") == "assistant"]
    parts = said[-1] if said and isinstance(said[-1], list | tuple) else said[-1:]
    texts = [part.get("text") or "" if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError("a message's `content` must be a string, or a list of parts with `text`")
    return "".join(texts)


def too_long(answer: str) -> GateReply | None:
    if len(answer) <= LONGEST_ANSWER:
        return None
    return GateReply(Refused(f"the answer has {len(answer):,} characters, and the limit is {LONGEST_ANSWER:,}").verdict)


def out_of_time(settings: GateSettings) -> GateReply:
    return undecided(f"timed out after {settings.timeout:g} s")
