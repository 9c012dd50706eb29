"""A KernelBench problem and a solution to it, each as a function of the inputs and the weights."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import methodcaller
from types import ModuleType
from typing import Any

import torch
from torch import nn

from formalera.domains.terms import TRUE, ZERO, const
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.signature import Buffer, Contents, Scalar, Signature
from formalera.engine.ir.verdict import Answer
from formalera.frontends.kernelbench import harness, seeding
from formalera.frontends.kernelbench.building import Building
from formalera.frontends.kernelbench.dry_run import Uses, dry_run
from formalera.frontends.kernelbench.instances import Instance, Maker, Weight
from formalera.frontends.standins.base.questions import Question, ask
from formalera.frontends.standins.base.recording import active_recording, refuse
from formalera.frontends.standins.tensors.memory import DTYPES

_COUNTER = "num_batches_tracked"
_STATISTICS = ("running_mean", "running_var", _COUNTER)
_MEMBERS = ("Model", "get_inputs", "get_init_inputs")


def is_problem(module: ModuleType) -> bool:
    return all(hasattr(module, name) for name in _MEMBERS)


def _as_built(module: nn.Module) -> None:
    """A new module is in training mode, but for the parts that its constructor freezes."""


def _is_declared(weight: Weight) -> bool:
    """Whether it takes every value, whatever the module does with it."""
    return weight.is_parameter or weight.places[0].key in _STATISTICS


class Problem:
    """Its signature has the inputs, and then the weights that take every value, in the order of their creation.

    Those are the parameters, the running statistics, and each other tensor that a call writes or that is random.
    """

    def __init__(self, module: ModuleType, *, training: bool, device: str, copy_weights: bool = False) -> None:
        self._training, self._copy_weights = training, copy_weights
        self.mode = "training mode" if training else "evaluation mode"
        make = Maker(module.Model, module.get_init_inputs, _as_built if training else methodcaller("eval"))
        self._model = model = Instance(make, device)
        uses = Uses(), Uses()
        if not all(weight.is_parameter for weight in model.weights):
            uses = dry_run(replace(make, set_mode=_as_built), module.get_inputs, device)
        own, read, written = uses[not training], uses[0].read | uses[1].read, uses[0].written | uses[1].written
        self._weights = [
            w for w in model.weights if _is_declared(w) or w.name in written or (w.recipe.draws and w.name in own.read)
        ]
        self._updated = [weight for weight in self._weights if weight.name in own.written]
        self._unread = [w for w in self._weights if w.places[0].key == _COUNTER and w.name not in read]
        # A write to a constant would be lost, so one is trusted only after a whole dry run.
        self._doubt = own.error if len(self._weights) < len(model.weights) else None
        model.take(self._weights)
        with Building(device) as building:
            inputs = list(module.get_inputs())
        formals = inspect.signature(model.module.forward).parameters.values()
        names = [formal.name for formal in formals if formal.kind is formal.POSITIONAL_OR_KEYWORD]
        names = [*names, *(f"input{number}" for number in range(len(names), len(inputs)))][: len(inputs)]
        self.inputs = len(inputs)
        self._names = {w: f"self.{w.name}" if w.name in names else w.name for w in self._weights}
        given = {**dict(zip(names, inputs, strict=True)), **{name: w.tensor for w, name in self._names.items()}}
        parameters = tuple(_parameter(name, value, building.range_of(value)) for name, value in given.items())
        scratch = frozenset(self._names[weight] for weight in self._unread if training)
        self.signature = Signature(parameters, (), TRUE, scratch)

    def reference(self, *values: Any) -> Any:
        given = dict(zip(self._weights, values[self.inputs :], strict=True))
        # A norm counts its batches even where nothing reads the count. Then the count is no part of the result.
        given |= {weight: given[weight].clone() for weight in self._unread}
        result = self._model(values[: self.inputs], given, self._updated, placed=False)
        if self._doubt:
            refuse(f"what Model does to its buffers is not known ({self._doubt})")
        return result

    def solution(self, kind: Callable[..., Any]) -> Callable[..., Any]:
        """An instance of the class, as a function of the same signature."""
        make, device = self._model.make, self._model.device
        moves: dict[str, Callable[[nn.Module], nn.Module]] = {}

        def instance(way: str | None, set_mode: Callable[[nn.Module], object]) -> Instance:
            def moved(*arguments: Any) -> Any:
                if not isinstance(module := kind(*arguments), nn.Module):
                    return module
                moves.update(harness.moves(module))
                return moves[way or next(iter(moves))](module)

            return Instance(replace(make, kind=moved, set_mode=set_mode), device)

        before, built = harness.surroundings(kind), instance(None, make.set_mode)
        is_repeatable = harness.surroundings(kind) == before  # A harness builds one, so any other must be like it.
        if self._copy_weights and not harness.loads_plainly(built.module):
            raise Unsupported("it has its own code for loading a state_dict, so what its weights become is not known")
        modes = {False: make.set_mode}
        is_plain, is_models_plain = (harness.has_plain_mode(i.module, self._training) for i in (built, self._model))
        if is_models_plain and not is_plain:
            modes[True] = methodcaller("train", self._training)
        first, *others = [(way, by_train) for way in moves for by_train in modes]
        calls: dict[tuple[Answer, Answer], Callable[..., Any]] = {first: self._bound(built, is_repeatable)}
        for way, by_train in others if is_repeatable else ():
            calls[way, by_train] = self._bound(instance(way, modes[by_train]), is_repeatable)
        moved = Question("the move to the GPU", (*moves,), is_arbitrary=True)
        trained = Question(f"the mode is set by train({self._training})", (*modes,))

        def call(*values: Any) -> Any:
            if (way := (ask(moved), ask(trained))) not in calls:
                refuse("building it changes its class or a global, so it cannot be built again as it first was")
            return calls[way](*values)

        call.__wrapped__ = type(built.module).forward  # type: ignore[attr-defined]  # For its place in the file.
        call.__signature__ = inspect.signature(self.reference)  # type: ignore[attr-defined]
        return call

    def _bound(self, built: Instance, is_repeatable: bool) -> Callable[..., Any]:
        partners = self._matched(built)
        for own, wanted in partners.items() if self._copy_weights else ():
            if own.name == wanted.name and own.is_saved and wanted.is_saved and _squeezed(own) != _squeezed(wanted):
                shapes = f"{own.name} is {tuple(own.tensor.shape)}, and in Model {tuple(wanted.tensor.shape)}"
                raise Unsupported(f"it cannot load Model's state_dict, so its weights depend on the harness: {shapes}")
        turned = {own for own, wanted in partners.items() if _squeezed(own) != _squeezed(wanted)}
        for own in turned:
            if not _is_transposed(own, wanted := partners[own]) or wanted in self._updated:
                raise Unsupported(
                    f"the parameter {own.name} {tuple(own.tensor.shape)} does not fit the problem's "
                    f"{wanted.name} {tuple(wanted.tensor.shape)}; give parameters the problem's names and shapes"
                )
        built.take([*partners, *filter(_is_declared, built.weights)], partners)
        updated = [own for own, wanted in partners.items() if wanted in self._updated]
        why = {w.name: _uncopied(own, w) for own, w in partners.items() if self._copy_weights}
        pairs = ((own, wanted) for own, wanted in partners.items() if why.get(wanted.name, True))
        seeded = [(own, self._model.transposed(wanted) if own in turned else wanted) for own, wanted in pairs]
        names = {weight.name: name for weight, name in self._names.items()}
        found = seeding.differences(built, self._model, seeded, is_repeatable)
        starts = tuple(replace(start, name=names[start.name], uncopied=why.get(start.name)) for start in found)

        def call(*values: Any) -> Any:
            given = dict(zip(self._weights, values[self.inputs :], strict=True))
            active_recording().starts = starts
            held = {own: given[w].t() if own in turned else given[w] for own, w in partners.items()}
            return built(values[: self.inputs], held, updated, placed=True)

        return call

    def _matched(self, built: Instance) -> dict[Weight, Weight]:
        """The problem's weight for each of the solution's that has one: by name, else in the order of creation."""
        by_name, named = {w.name: w for w in self._weights}, {w.name for w in self._model.weights}
        partners = {own: by_name[own.name] for own in built.weights if own.name in by_name}
        others = [own for own in built.weights if own.name not in named]

        def pair(candidates: Sequence[Weight], fits: Callable[[Weight, Weight], bool]) -> None:
            for own in (own for own in candidates if own not in partners):
                free = (w for w in self._weights if w not in partners.values() and fits(own, w))
                partners.update({own: wanted} if (wanted := next(free, None)) else {})

        def is_twin(own: Weight, wanted: Weight) -> bool:
            return _squeezed(own) == _squeezed(wanted) and seeding.starts_alike(own, wanted)

        declared = [own for own in built.weights if _is_declared(own)]
        if not self._copy_weights:
            pair(declared, lambda own, wanted: _role(own) == _role(wanted) and is_twin(own, wanted))
        pair(declared, lambda own, wanted: _role(own) == _role(wanted))
        # Any other tensor may be a constant of the solution's own, so it has to look the part.
        pair(others, lambda own, wanted: is_twin(own, wanted) and bool(own.recipe.draws or not wanted.is_parameter))
        drawn = [own for own in others if own.recipe.draws]
        pair(drawn, lambda own, wanted: _squeezed(own) == _squeezed(wanted) or _is_transposed(own, wanted))
        return partners


def _role(weight: Weight) -> str | bool:
    """Parameters pair with parameters, and statistics with their like."""
    return next((name for name in _STATISTICS if weight.name.endswith(name)), weight.is_parameter)


def _uncopied(own: Weight, wanted: Weight) -> str | None:
    """Why a harness that copies the weights would pass over this pair."""
    if _squeezed(own) != _squeezed(wanted):
        return "it is stored transposed"
    if not (own.is_saved and wanted.is_saved):
        return "it is in no state_dict"
    return (
        None if own.name == wanted.name or own.is_parameter == wanted.is_parameter else "it has another name and kind"
    )


def _is_transposed(own: Weight, wanted: Weight) -> bool:
    return own.tensor.dim() == 2 and own.tensor.shape == wanted.tensor.shape[::-1]


def _squeezed(weight: Weight) -> list[int]:
    return [size for size in weight.tensor.shape if size != 1]


def _parameter(name: str, value: Any, ends: tuple[int, int] | None) -> Buffer | Scalar:
    if not isinstance(value, torch.Tensor):
        return Scalar(name, value)
    if value.dtype not in DTYPES:
        raise Unsupported(f"the problem's {name} is {value.dtype}, which is not modelled")
    dtype, transposed = DTYPES[value.dtype], not value.is_contiguous()
    if transposed and (value.dim() < 2 or not value.mT.is_contiguous()):
        raise Unsupported(f"the layout of the problem's {name} is not modelled")
    contents = Contents(const(ends[0]), const(ends[1])) if ends and dtype.is_integer else None
    if name.endswith(".running_var"):
        contents = Contents(ZERO, const(int(dtype.largest)))
    return Buffer(name, dtype, tuple(map(const, value.shape)), "transposed" if transposed else "contiguous", contents)
