"""What host code can ask that has another answer in another use. Each answer that it may get is traced."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import wraps
from types import FrameType
from typing import Any

from formalera.domains.core.context import scoped
from formalera.domains.core.primitives import Location
from formalera.engine.ir.verdict import Answer
from formalera.frontends.standins.base.patching import Patch
from formalera.frontends.standins.base.profiles import STANDING_IN
from formalera.frontends.standins.base.recording import ACTIVE, here, is_installed, is_users, refuse, users_frames

# Modules that ask on their caller's behalf.
_RELAYS = ("torch.backends", "formalera.gate.screen.runtime_checks", "collections.abc", "genericpath", "pathlib")


@dataclass(frozen=True, slots=True)
class ProcessSetting:
    """A part of the process's state, which host code may change too. So an answer is made true, and not just given."""

    get: Callable[[], Answer]
    holding: Callable[[Any], AbstractContextManager[Any]]


@dataclass(frozen=True, slots=True)
class Question:
    text: str  # As a finding states it.
    answers: tuple[Answer, ...]  # The usual one first. With any other:
    may_fall_back: bool = False  # torch may do the work,
    may_narrow: bool = False  # the results may be in half precision,
    may_raise: bool = False  # the call may raise,
    may_stop: bool = False  # or it may do what is not modelled, since an assumption covers that.
    scarce: int | None = None  # If there is one, those hold only for an answer up to this.
    is_arbitrary: bool = False  # Whether the first answer is only one among equals, which a finding must state.
    setting: ProcessSetting | None = None
    subjects: tuple[str, ...] = ()  # Inputs that require a gradient if the answer is yes.
    location: Location | None = None  # Where it was first asked.
    is_early: bool = False  # Whether it was asked as the code was imported, or as a module was built.

    @property
    def default(self) -> Answer:
        return self.setting.get() if self.setting else self.answers[0]


@dataclass
class Answers:
    """The answers that one trace is given, and the questions that it has asked."""

    given: Mapping[str, tuple[Question, Answer]] = field(default_factory=dict)  # The rest have their defaults.
    asked: dict[str, Question] = field(default_factory=dict)

    def to(self, text: str, default: Answer) -> Answer:
        return self.given[text][1] if text in self.given else default

    @contextmanager
    def holding(self, *, early: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            for question, answer in self.given.values():
                if question.setting and question.is_early == early:
                    stack.enter_context(question.setting.holding(answer))
            yield


ANSWERS: ContextVar[Answers | None] = ContextVar("answers", default=None)
ASKED_EARLY = "__formalera_asked__"  # Among a module's globals, since those may hold the answers.


def current_answers() -> Answers:
    return ANSWERS.get() or Answers()


def note(asked: dict[str, Question], question: Question) -> None:
    known = asked.get(question.text) or replace(question, location=question.location or here())
    answers, subjects = (*known.answers, *question.answers), (*known.subjects, *question.subjects)
    known = replace(known, answers=(*dict.fromkeys(answers),), subjects=(*dict.fromkeys(subjects),))
    asked[question.text] = replace(known, is_early=known.is_early or question.is_early)


def ask(question: Question) -> Answer:
    answers = current_answers()
    if len(question.answers) > 1 or question.text in answers.given:
        note(answers.asked, question := replace(question, is_early=ACTIVE.get() is None))
        for frame in users_frames() if question.is_early else ():
            note(frame.f_globals.setdefault(ASKED_EARLY, {}), question)
    return answers.to(question.text, question.answers[0])


def unnoted() -> AbstractContextManager[None]:
    """For a call that no Plan rests on."""
    return scoped(ANSWERS, replace(current_answers(), asked={}))


def recall(namespace: Mapping[str, Any]) -> None:
    """Code that runs may use what its module was told earlier."""
    if answers := ANSWERS.get():
        for question in namespace.get(ASKED_EARLY, {}).values():
            note(answers.asked, question)


def is_users_question(frame: FrameType | None, name: str | None) -> bool:
    """Whether `frame` asks for the user. A library that asks for itself gets the truth.

    With the function's `name`, a library that does not name it is taken to have been handed it by the user.
    """
    recording = ACTIVE.get()
    if recording and not recording.in_host_code:
        return False
    while frame and not (recording and frame is recording.entry):
        module = str(frame.f_globals.get("__name__"))
        if is_users(frame.f_globals):
            # An installed package that is told of a CUDA build as it loads goes looking for the real one.
            return bool(recording) or not is_installed(frame.f_globals)
        is_own = name is None or name in frame.f_code.co_names or module.startswith(("formalera.", "importlib"))
        if is_own and not (module.startswith(_RELAYS) or module == "os"):
            return False
        frame = frame.f_back
    return False


class Sealed:
    """It stands in for a number, which has none of its attributes. So host code may not have them."""

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("__") and is_users_question(sys._getframe(1), None):
            refuse(f"`{name}` of a pointer or of an amount of memory is not modelled")
        return object.__getattribute__(self, name)


def intercepted(
    owner: Any, name: str, answer: Callable[..., Any], is_on: Callable[[], Any] = STANDING_IN.get, relayed: bool = True
) -> Patch:
    """`answer` takes the real function and the arguments. A module may keep the patch, which acts only if `is_on`."""
    real = getattr(owner, name)

    @wraps(real)
    def either(*args: Any, **kwargs: Any) -> Any:
        is_asked = is_on() and is_users_question(sys._getframe(1), name if relayed else None)
        return answer(real, *args, **kwargs) if is_asked else real(*args, **kwargs)

    return owner, name, either
