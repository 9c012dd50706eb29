"""Matches a spec's inputs and the `--arg`s to a function's parameters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any

from formalera.engine.ir.signature import Signature
from formalera.runtime.errors import UsageError, suggestion
from formalera.targets.fields import gathering

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_ANYTHING = inspect.Signature([Parameter("args", Parameter.VAR_POSITIONAL)])


@dataclass(frozen=True, slots=True)
class Binding:
    signature: Signature  # In the function's order.
    keywords: tuple[str, ...]  # The function's names for the last parameters, which go by keyword.

    def positional(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, taking every parameter of the signature by position."""
        if not self.keywords:
            return function
        split, gather = len(self.signature.parameters) - len(self.keywords), gathering(function, self.keywords)

        @functools.wraps(function)
        def call(*values: Any) -> Any:
            return function(*values[:split], **gather(dict(zip(self.keywords, values[split:], strict=True))))

        return call


def bind(function: Callable[..., Any], signature: Signature, inputs: int, mutates: Sequence[str]) -> Binding:
    """The first `inputs` parameters are a spec's, and fill the places that the others do not name."""
    try:
        declared = inspect.signature(function).parameters
    except (TypeError, ValueError):
        declared = _ANYTHING.parameters
    kinds = {formal.kind for formal in declared.values()}
    formals = {name: p for name, p in declared.items() if p.kind in (*_POSITIONAL, Parameter.KEYWORD_ONLY)}
    given = {parameter.name: parameter for parameter in signature.parameters}
    unplaced, named = list(given)[:inputs], list(given)[inputs:]
    fields = [name for name in named if "." in name and name.partition(".")[0] in formals]
    extra = [name for name in named if name not in formals and name not in fields]
    gathering(function, [name for name in named if name not in extra])  # For its errors.
    if extra and not kinds & {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}:
        hint = suggestion(extra[0], formals) or f"; it has {', '.join(formals) or 'none'}"
        raise UsageError(f"the function has no parameter {extra[0]!r}{hint}")

    places: dict[str, str] = {}  # The function's name for a parameter -> the signature's.
    positional: list[str] = []
    keywords: dict[str, str] = {}
    skipped: str | None = None
    missing = []
    for name, formal in formals.items():
        if own := [field for field in fields if field.startswith(f"{name}.")]:
            if formal.kind is Parameter.POSITIONAL_ONLY:
                raise UsageError(f"{name} is given by its fields, so the function must take it by name")
            skipped, keywords = skipped or name, keywords | dict(zip(own, own, strict=True))
            continue
        if name in named:
            places[name] = name
        elif unplaced and formal.kind in _POSITIONAL:
            places[name] = unplaced.pop(0)
        else:
            skipped = skipped or (name if formal.kind in _POSITIONAL else None)
            missing += [name] if formal.default is Parameter.empty else []
            continue
        if formal.kind in _POSITIONAL and not skipped:
            positional.append(places[name])
        elif formal.kind is not Parameter.POSITIONAL_ONLY:
            keywords[name] = places[name]
        else:
            missing.append(str(skipped))
    if missing:
        example = f"--arg '{missing[0]}=f32[N]' or --arg {missing[0]}=1"
        advice = f"add {example}" if given else f"give --spec, or {example}"
        raise UsageError(f"nothing supplies {', '.join(dict.fromkeys(missing))}; {advice}")

    if unplaced and Parameter.VAR_POSITIONAL not in kinds:
        wanted = ", ".join(list(given)[:inputs])
        raise UsageError(f"the spec's inputs are {wanted}, and the function has no place for {', '.join(unplaced)}")
    positional += unplaced
    # With only `*args` to go by, as in `autograd.Function.apply`, the order given is the order of the call.
    if Parameter.VAR_POSITIONAL in kinds and not skipped:
        positional += extra
    elif extra and Parameter.VAR_KEYWORD not in kinds:
        raise UsageError(f"nothing supplies {skipped}, which comes before {extra[0]}")
    else:
        keywords.update({name: name for name in extra})

    parameters = tuple(given[name] for name in (*positional, *keywords.values()))
    mutable = signature.mutable | _mutable(signature, places, mutates)
    return Binding(replace(signature, parameters=parameters, mutable=mutable), tuple(keywords))


def like(reference: Callable[..., Any], signature: Signature) -> Callable[..., Any]:
    """`reference`, taking the signature's parameters by position. They go to it by name if it has those names."""
    names = [parameter.name for parameter in signature.parameters]
    try:
        declared = inspect.signature(reference)
    except (TypeError, ValueError):
        return reference
    formals = [name for name, p in declared.parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    fields = [name for name in names if "." in name and name.partition(".")[0] in formals]
    given = [name for name in names if name in formals or name in fields]
    if fields and _accepts(declared, **dict.fromkeys(name.partition(".")[0] for name in given)):
        gather = gathering(reference, given)
        return lambda *values: reference(**gather(dict(zip(names, values, strict=True))))
    shared = [name for name in names if name in formals]
    in_place = all(formals.index(name) == names.index(name) for name in shared)
    if len(shared) < len(names) and _accepts(declared, *names) and in_place:
        return reference
    if not _accepts(declared, **dict.fromkeys(shared)):
        raise UsageError(f"the reference takes ({', '.join(declared.parameters)}), and is given ({', '.join(names)})")
    return lambda *values: reference(**{name: values[names.index(name)] for name in shared})


def by_name(function: Callable[..., Any], own: Signature, signature: Signature) -> Callable[..., Any]:
    """A function of the parameters `own`, as one of those of `signature`, which has them in some order."""
    names = [parameter.name for parameter in signature.parameters]
    return lambda *values: function(*(values[names.index(parameter.name)] for parameter in own.parameters))


def _accepts(declared: inspect.Signature, /, *args: object, **kwargs: object) -> bool:
    try:
        declared.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _mutable(signature: Signature, places: dict[str, str], mutates: Sequence[str]) -> frozenset[str]:
    """An input goes by the function's name for it, or else by the spec's."""
    tensors = [tensor.name for tensor in signature.tensors]
    for name in mutates:
        if places.get(name, name) not in tensors:
            raise UsageError(f"--mutates {name!r} is not a tensor input; those are {', '.join(tensors) or 'none'}")
    return frozenset(places.get(name, name) for name in mutates)
