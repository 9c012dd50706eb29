"""What each tensor of a constructor is made from. Equal recipes give equal values under every seed.

Nothing is drawn. A draw is named by its generator's state, and then replaces that state by a digest of what it took.
So `manual_seed`, `fork_rng` and a generator of the constructor's own mean what they would.
"""

from __future__ import annotations

import hashlib
import math
import secrets
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from formalera.domains.core.primitives import Location
from formalera.frontends.kernelbench.building import Building
from formalera.frontends.kernelbench.tape import Tape
from formalera.frontends.pytorch.aten import name_of
from formalera.frontends.pytorch.steps.dispatch import arguments_of, written_by
from formalera.frontends.pytorch.steps.operations import ALLOCATES
from formalera.frontends.standins.base.recording import here
from formalera.frontends.standins.tensors.memory import key_of, tensors_in

TOLERANCE = 1e-6  # Two ways to compute a bound or a scale differ in their last bits.
_ANY_SEED = secrets.token_hex()  # No constructor can seed a generator to the state that stands for every seed.
_WORDS = slice(64, 96)  # Bytes of a generator's state that are words of its Mersenne Twister.
_WIDE = (torch.float32, torch.float64)
_MOST_SHIFT = 16  # Times the scale. A larger one would round the draws away.
_NO_VALUE = frozenset({"out", "device", "layout", "pin_memory", "memory_format", "non_blocking", "generator"})
_FILLS = {"zero": 0, "zeros": 0, "ones": 1, "full": "fill_value", "fill": "value"}
_DISTRIBUTIONS = {"rand": "uniform", "uniform": "uniform", "randn": "normal", "normal": "normal"}
_COPIES = {"clone": "self", "_to_copy": "self", "copy": "src"}
_AFFINE = frozenset({"add", "sub", "rsub", "neg", "mul", "div"})


@dataclass(frozen=True, slots=True)
class WeightRecipe:
    """The elements, in row-major order, are `source * scale + shift`. A fill has no source."""

    source: str | None
    scale: float = 1.0
    shift: float = 0.0
    draws: frozenset[str] = frozenset()  # The kinds of device whose generators it depends on.

    def equals(self, other: WeightRecipe) -> bool:
        if self.source is None or other.source is None:
            return self.source == other.source and _rounded(self.shift) == _rounded(other.shift)
        gap = abs(self.scale - other.scale) + abs(self.shift - other.shift)
        return self.source == other.source and gap <= TOLERANCE * abs(self.scale)

    def cast(self, source: torch.dtype, target: torch.dtype) -> WeightRecipe:
        if self.source is None:
            return _fill(self.shift, target)
        if source == target or (target in _WIDE and source.is_floating_point):  # It is within the tolerance.
            return self
        return WeightRecipe(_digest("cast", self.text, target), draws=self.draws)

    @property
    def text(self) -> str:
        return f"{self.source} {_rounded(self.scale)} {_rounded(self.shift)}"


UNINITIALISED = WeightRecipe("empty")
_Operands = dict[int, WeightRecipe]  # Of a call, by their ids.


def _rounded(number: Any) -> str:
    return f"{number + 0.0:.7g}" if isinstance(number, float) else repr(number)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _fill(value: Any, dtype: torch.dtype) -> WeightRecipe:
    wide = torch.float64 if isinstance(value, float) else None
    return WeightRecipe(None, shift=torch.tensor(value, dtype=wide).to(dtype).item())


def _bytes(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _spelt_out(tensor: torch.Tensor) -> WeightRecipe:
    if tensor.is_meta:
        return WeightRecipe(secrets.token_hex())  # It was made where nothing watched.
    flat = tensor.detach().reshape(-1)
    if len(flat) and bool((flat == flat[0]).all()):
        return WeightRecipe(None, shift=flat[0].item())
    return WeightRecipe(_digest(tensor.dtype, hashlib.sha256(_bytes(flat).data).digest()))


def _window(tensor: torch.Tensor) -> object:
    """Which elements of its memory a tensor has, in which order."""
    if tensor.is_contiguous():
        return tensor.dtype, tensor.storage_offset(), tensor.numel()
    pairs = [pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] != 1]
    return tensor.dtype, tensor.storage_offset(), pairs


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _transformed(recipe: WeightRecipe, scale: float, shift: float) -> WeightRecipe | None:
    """None where floats would not follow the reals."""
    scale, shift = recipe.scale * scale, recipe.shift * scale + shift
    is_tame = 1e-20 < abs(scale) < 1e20 and abs(shift) <= _MOST_SHIFT * abs(scale)
    return replace(recipe, scale=scale, shift=shift) if is_tame else None


@dataclass(frozen=True, slots=True)
class _LastWrite:
    whole: WeightRecipe
    dtype: torch.dtype
    window: object  # Of the last write,
    written: WeightRecipe  # with what it wrote
    location: Location  # and its line.


class Recipes(Building):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._memories: dict[int, _LastWrite] = {}
        self.tape = Tape(self.is_constant)

    def seed_arbitrarily(self) -> None:
        for place, generator in self.generators.items():
            _advance(generator.manual_seed(0), _ANY_SEED, place)

    def of(self, tensor: torch.Tensor) -> WeightRecipe:
        memory = self._memories.get(key_of(tensor))
        if memory is None or self.is_constant(tensor):  # numpy may have written it.
            return _spelt_out(tensor)
        if memory.window == _window(tensor):
            return memory.written
        whole = memory.whole
        if memory.dtype != tensor.dtype:
            return WeightRecipe(_digest("bits", whole.text, _window(tensor)), draws=whole.draws)
        if whole.source in (None, UNINITIALISED.source) or _is_whole(tensor):
            return whole
        return replace(whole, source=_digest("view", whole.source, _window(tensor)))

    def location(self, tensor: torch.Tensor) -> Location | None:
        """Where it was last written."""
        memory = self._memories.get(key_of(tensor))
        return memory.location if memory and memory.location.line else None

    def _write(self, tensor: torch.Tensor, recipe: WeightRecipe, *, fresh: bool, at: Location | None = None) -> None:
        whole, key = recipe, key_of(tensor)
        if not (_is_whole(tensor) or (fresh and recipe.source in (None, UNINITIALISED.source))):
            old = UNINITIALISED if fresh else self._memories[key].whole if key in self._memories else None
            old = old or WeightRecipe(secrets.token_hex())
            whole = WeightRecipe(
                _digest("write", old.text, _window(tensor), recipe.text), draws=old.draws | recipe.draws
            )
        self.age(tensor)
        self._memories[key] = _LastWrite(whole, tensor.dtype, _window(tensor), recipe, at or here())

    def moved(self, tensor: torch.Tensor, place: str) -> torch.Tensor:
        if (copy := super().moved(tensor, place)) is not tensor:
            with torch._C._DisableTorchDispatch():
                self._write(copy, self.of(tensor), fresh=True, at=self.location(tensor))
                self.tape.add(self.tape.call(torch.ops.aten.clone.default, (tensor,), {}), copy)
        return copy

    def skips(self, initialiser: str, given: dict[str, Any]) -> bool:
        tensor = given["tensor"]
        self.tape.add(None, tensor)
        with torch._C._DisableTorchDispatch():
            taken = initialiser, self._plain({**given, "tensor": (tuple(tensor.shape), _window(tensor))}, set())
            self._write(tensor, self._drawn(given, self.place(tensor), taken), fresh=False)
        return super().skips(initialiser, given)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], place: str) -> Any:
        call = self.tape.call(func, args, kwargs)
        self.tape.add(call, result := self._run(func, args, kwargs, place))
        returned = {*map(id, tensors_in(result))}
        for tensor in written_by(func, arguments_of(func, args, kwargs)):
            if id(tensor) not in returned:  # As a batch norm's running statistics are not.
                self.forget(tensor)
                self.tape.add(None, tensor)
                self._write(tensor, WeightRecipe(secrets.token_hex()), fresh=False)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], place: str) -> Any:
        if func is torch.ops.aten.lift_fresh.default:
            self._write(args[0], _spelt_out(args[0]), fresh=True)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return super().run(func, args, kwargs, place)
        given = arguments_of(func, args, kwargs)
        before = {id(tensor): self.of(tensor) for tensor in tensors_in(given)}
        result = super().run(func, args, kwargs, place)
        for position, tensor in enumerate(tensors_in(result)):
            call = func, given, before, tensor, place
            recipe = _spelt_out(tensor) if self.is_constant(tensor) else self._made_by(*call)
            recipe = recipe or self._opaque((name_of(func), position), *call)
            is_copy = name_of(func) in _COPIES and not func._schema.is_mutable
            self._write(tensor, recipe, fresh=id(tensor) not in before, at=self.location(args[0]) if is_copy else None)
        return result

    def _made_by(
        self, func: Any, given: dict[str, Any], before: _Operands, result: torch.Tensor, place: str
    ) -> WeightRecipe | None:
        """In the form that the usual spellings share, if the operator is one of those."""
        name = name_of(func).removeprefix("new_").removesuffix("_like")
        if func.overloadpacket.__name__ in ALLOCATES:
            return UNINITIALISED
        if name in _FILLS and not torch.is_tensor(value := given.get(str(_FILLS[name]), _FILLS[name])):
            return _fill(value, result.dtype)
        if name in _COPIES:
            source = given[_COPIES[name]]
            fits = source.numel() == result.numel() or before[id(source)].source is None
            return before[id(source)].cast(source.dtype, result.dtype) if fits else None
        if name in _DISTRIBUTIONS and not any(torch.is_tensor(given.get(key)) for key in ("mean", "std")):
            shift = given.get("from", given.get("mean", 0.0))
            scale = given["to"] - shift if "to" in given else given.get("std", 1.0)
            standard = self._drawn(given, place, (_DISTRIBUTIONS[name], _window(result)))
            exact = _transformed(standard, scale, shift) if result.dtype in _WIDE else None
            return exact or replace(standard, source=_digest(standard.source, _rounded(scale), _rounded(shift)))
        return _affine(func, given, before, result) if name in _AFFINE and result.dtype in _WIDE else None

    def _opaque(
        self, name: object, func: Any, given: dict[str, Any], before: _Operands, result: torch.Tensor, place: str
    ) -> WeightRecipe:
        draws = frozenset[str]().union(*(recipe.draws for recipe in before.values()))
        call = name, self._plain(given, before), tuple(result.shape), result.dtype
        if torch.Tag.nondeterministic_seeded in func.tags:
            return replace(self._drawn(given, place, (call, _window(result))), draws=draws | {place})
        return WeightRecipe(_digest(call), draws=draws)

    def _plain(self, value: Any, before: Any) -> object:
        if isinstance(value, torch.Tensor):
            return before[id(value)].text, tuple(value.shape), value.dtype
        if isinstance(value, dict):
            return {key: self._plain(part, before) for key, part in value.items() if key not in _NO_VALUE}
        return [self._plain(part, before) for part in value] if isinstance(value, list | tuple) else repr(value)

    def _drawn(self, given: dict[str, Any], place: str, taken: object) -> WeightRecipe:
        generator = given.get("generator") or self.generators[place]
        return WeightRecipe(_advance(generator, place, taken), draws=frozenset({place}))


def _advance(generator: torch.Generator, *taken: object) -> str:
    """Names what is drawn, and moves the generator to a state that only the same draws lead to."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        state = generator.get_state()
        name = _digest(state.numpy().tobytes().hex(), *taken)
        state.numpy()[_WORDS] = np.frombuffer(bytes.fromhex(name), np.uint8)
        generator.set_state(state)
    return name


def _affine(func: Any, given: dict[str, Any], before: _Operands, result: torch.Tensor) -> WeightRecipe | None:
    """The recipe of an affine function of one operand, where the others are numbers or fills."""
    operands = {key: x for key, x in given.items() if isinstance(x, torch.Tensor) and key != "out"}
    varying = [key for key, x in operands.items() if before[id(x)].source is not None]
    if len(varying) > 1 or given.get("rounding_mode") or (name_of(func) == "div" and varying == ["other"]):
        return None

    def at(point: float) -> float:
        numbers = {key: point if key in varying else before[id(x)].shift for key, x in operands.items()}
        own, other = numbers["self"], numbers.get("other", given.get("other", 0))
        alpha = given.get("alpha", 1)
        sums = {"add": own + alpha * other, "sub": own - alpha * other, "rsub": other - alpha * own, "neg": -own}
        return float({**sums, "mul": own * other, "div": own / other if other else math.nan}[name_of(func)])

    if not varying:
        return None if math.isnan(at(0)) else _fill(at(0), result.dtype)
    x = operands[varying[0]]
    fits = x.numel() == result.numel() and x.dtype in _WIDE
    return _transformed(before[id(x)], at(1) - at(0), at(0)) if fits else None
