"""A module that has been built, as a function of its inputs and its weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from formalera.domains.core.primitives import Location
from formalera.engine.ir.plan import Compute
from formalera.frontends.kernelbench.building import Building
from formalera.frontends.kernelbench.recipes import Recipes, WeightRecipe
from formalera.frontends.pytorch.steps.dispatch import kind_of
from formalera.frontends.pytorch.steps.operations import attributes_of, set_attributes
from formalera.frontends.standins.base.patching import Patch, patched
from formalera.frontends.standins.base.recording import active_recording, refuse
from formalera.frontends.standins.environment import state
from formalera.frontends.standins.tensors.memory import DTYPES, key_of


@dataclass(frozen=True, slots=True, eq=False)
class TensorSlot:
    """A place where a module keeps a tensor."""

    name: str
    tensor: torch.Tensor
    holder: dict[str, Any]
    key: str
    moves: bool  # Whether `module.cuda()` moves it: a plain attribute stays where it is.
    saved: bool  # Whether a checkpoint has it.


def tensors_of(module: nn.Module) -> Iterator[TensorSlot]:
    for prefix, part in module.named_modules():
        for holder in (part._parameters, part._buffers, vars(part)):
            for key, tensor in ((k, v) for k, v in holder.items() if isinstance(v, torch.Tensor)):
                moves = holder is not vars(part)
                saved = moves and key not in part._non_persistent_buffers_set
                yield TensorSlot(f"{prefix}.{key}".removeprefix("."), tensor, holder, key, moves, saved)


@dataclass(frozen=True, slots=True, eq=False)
class Weight:
    """A parameter, a buffer or a tensor attribute, as the constructor left it."""

    places: tuple[TensorSlot, ...]
    recipe: WeightRecipe
    location: Location | None
    on_gpu: bool  # Once the module is there.
    is_transposed: bool = False  # Whether this is the transpose of the tensor of its name.

    @property
    def name(self) -> str:
        return self.places[0].name

    @property
    def tensor(self) -> torch.Tensor:
        return self.places[0].tensor

    @property
    def is_saved(self) -> bool:
        return any(held.saved for held in self.places)

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)


@dataclass(frozen=True, slots=True)
class Maker:
    """How a harness comes by a module."""

    kind: Callable[..., Any]
    arguments: Callable[[], Sequence[Any]]
    set_mode: Callable[[nn.Module], object]

    def __call__(self, seed: Callable[[], object] = lambda: None) -> nn.Module:
        seed()
        arguments = self.arguments()
        seed()
        module = self.kind(*arguments)
        if not isinstance(module, nn.Module):
            raise TypeError(f"{type(module).__name__} is not a torch.nn.Module")
        self.set_mode(module)
        return module


class Instance:
    def __init__(self, make: Maker, device: str) -> None:
        self.make, self.device = make, device
        with Recipes(device) as building:
            self.module = make(building.seed_arbitrarily)
        self._building, places = building, dict[int, list[TensorSlot]]()
        for held in sorted(tensors_of(self.module), key=lambda held: building.age(held.tensor)):
            places.setdefault(id(held.tensor), []).append(held)
        self.weights = [self._weight(tuple(group)) for group in places.values()]  # In the order of creation.
        self.bytes = sum(weight.tensor.nbytes for weight in self.weights)
        self._constants: list[Weight] = []
        self._computed: dict[Weight, Callable[[], torch.Tensor]] = {}  # Constants that are too large to spell out.
        self._arbitrary: list[Weight] = []
        # What host code sees of each weight besides its values. Each call gets new tensors, so it is kept here.
        self._attributes = {w.name: attributes_of(w.tensor) for w in self.weights}
        memories = Counter(key_of(weight.tensor) for weight in self.weights)
        self._aliased = [weight for weight in self.weights if memories[key_of(weight.tensor)] > 1]

    def _weight(self, places: tuple[TensorSlot, ...]) -> Weight:
        building, tensor = self._building, places[0].tensor
        on_gpu = any(held.moves for held in places) or building.place(tensor) == "cuda"
        return Weight(places, building.of(tensor), building.location(tensor), on_gpu)

    def transposed(self, weight: Weight) -> Weight:
        tensor = weight.tensor.detach().t()
        recipe = self._building.of(tensor)
        return Weight((replace(weight.places[0], tensor=tensor),), recipe, weight.location, weight.on_gpu, True)

    def take(self, variables: Collection[Weight], given: Collection[Weight] | None = None) -> None:
        """The others keep their values, if those are known.

        If only some are `given` to each call, the module's other tensors may hold anything.
        """
        memories = {key_of(weight.tensor) for weight in variables}
        for weight in variables:
            self._building.forget(weight.tensor)
        for weight in (weight for weight in self.weights if weight not in variables):
            if self._building.is_constant(weight.tensor):
                self._constants.append(weight)
            elif not weight.is_parameter:  # Using it is refused, unless each call can make it again.
                is_own = weight.on_gpu and key_of(weight.tensor) not in memories and weight not in self._aliased
                if is_own and (make := self._building.tape.maker(weight.tensor)):
                    self._computed[weight] = make
                for held in weight.places:
                    held.holder[held.key] = weight.tensor.to("meta")
        known = {*(self.weights if given is None else given), *self._constants, *self._computed, *self._aliased}
        self._arbitrary = [w for w in self.weights if w not in known and w.on_gpu and _is_fillable(w.tensor)]

    def __call__(
        self, inputs: Sequence[Any], given: dict[Weight, torch.Tensor], updated: Collection[Weight], *, placed: bool
    ) -> Any:
        """What it makes of the `updated` weights ends up in the tensors given for them.

        Unless `placed`, a plain attribute is taken to be on the GPU wherever it was made.
        """
        for part in self.module.modules():
            state.watch_attributes(part)
        recording = active_recording()
        # Each weight is given memory of its own, so a write through one would not show in another.
        for weight in (w for w in self._aliased if w in updated or (placed and w in self._constants and w.on_gpu)):
            refuse(f"{weight.name} shares its memory with another of the module's tensors, which is not modelled")
        computed = {weight: make() for weight, make in self._computed.items()}
        first = len(recording.steps)
        held = {weight: _like(value, weight.tensor) for weight, value in given.items() if weight not in updated}
        held |= {weight: tensor.clone() for weight, tensor in computed.items()}  # One write gives it its contents.
        held |= {weight: _arbitrary(weight) for weight in self._arbitrary}
        for weight in self._constants:
            device = "cuda" if weight.on_gpu or not placed else "cpu"
            held[weight] = torch.tensor(Building.values(weight.tensor), dtype=weight.tensor.dtype, device=device)
        recording.kept.update(step.target.buffer for step in recording.steps[first:] if isinstance(step, Compute))
        # An alias, since `weight.data = ...` changes the very tensor.
        held |= {weight: _like(given[weight], weight.tensor)[...] for weight in updated}
        if watching := state.WATCHING.get():
            watching.hold(self._attributes, "changes an attribute of a weight on every call")
        theirs = {weight: vars(tensor).keys() - self._attributes[weight.name].keys() for weight, tensor in held.items()}
        for weight, tensor in held.items():
            set_attributes(tensor, self._attributes[weight.name])
        keys = {weight: _memory(tensor) for weight, tensor in held.items()}
        seen = held | {w: _left_on_the_cpu(held[w]) for w in given if placed and not w.on_gpu}
        swaps = [(place.holder, place.key, tensor) for weight, tensor in seen.items() for place in weight.places]
        with patched([*swaps, *_without_lists_of_weights(self.module)]):
            result = self.module(*inputs)
            left: dict[Weight, list[Any]] = {w: [place.holder.get(place.key) for place in w.places] for w in held}
        left = {w: [held[w] if found is seen[w] else found for found in left[w]] for w in held}
        for weight, tensor in held.items() if placed else ():
            self._attributes[weight.name] = {k: v for k, v in vars(tensor).items() if k not in theirs[weight]}
        for weight in (weight for weight in self._constants if placed and not weight.on_gpu):
            if Building.values(held[weight]) != Building.values(weight.tensor):
                refuse(f"changes its {weight.name}, so a later call may do something else")
        taken = [*keys.values(), *map(_memory, inputs)]
        moved = {w: found for w, found in left.items() if any(_memory(x) != keys[w] for x in found)}
        for weight, (new, *others) in moved.items():
            if others or weight not in updated or _memory(new) in taken or not _is_like(new, weight.tensor):
                refuse("a call that replaces a parameter or a buffer is not modelled")
            taken.append(_memory(new))
        copied = {w: left[w][0] for w in updated if w in moved or not _is_viewed(given[w], w.tensor)}
        result = tree_map_only(torch.Tensor, torch.clone, result) if moved else result  # It may be the old tensor.
        for weight, new in copied.items():
            given[weight].copy_(new.view(given[weight].shape))
        return result


def _left_on_the_cpu(moved: torch.Tensor) -> torch.Tensor:
    """A tensor that the tracer does not own, so that any use is refused. Its `to` and `cuda` give `moved`."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        tensor = torch.empty_strided(moved.shape, moved.stride(), dtype=moved.dtype, device="meta")

    def to(*args: Any, **kwargs: Any) -> torch.Tensor:
        places = (
            x for x in (*args[:1], kwargs.get("device")) if isinstance(x, str | int | torch.device | torch.Tensor)
        )
        is_moved = any(x.is_cuda if isinstance(x, torch.Tensor) else kind_of(x) == "cuda" for x in places)
        return moved.to(*args, **kwargs) if is_moved else refuse("a weight that stays on the CPU is not modelled")

    vars(tensor).update(to=to, cuda=moved.cuda)
    return tensor


def _is_fillable(tensor: torch.Tensor) -> bool:
    is_dense = tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous()
    return tensor.dtype in DTYPES and tensor.numel() > 0 and is_dense


def _arbitrary(weight: Weight) -> torch.Tensor:
    """A random fill has no formula. It is put down to the line that made the weight."""
    own, steps = weight.tensor, active_recording().steps
    with torch._C.DisableTorchFunction():
        layout, dtype = (own.shape, own.stride()), own.dtype
    tensor = torch.empty_strided(*layout, dtype=dtype, device="cuda").random_()
    steps[-1] = replace(steps[-1], location=weight.location or steps[-1].location)
    return tensor


def _without_lists_of_weights(module: nn.Module) -> Iterator[Patch]:
    """A recurrent layer lists its weights again, and packs them for cuDNN, whenever they are other tensors."""
    for part in (part for part in module.modules() if isinstance(part, nn.RNNBase)):
        yield from ((vars(part), key, vars(part)[key]) for key in ("_flat_weights", "_flat_weight_refs"))
        yield nn.RNNBase, "flatten_parameters", lambda part: None


def _memory(value: Any) -> int | None:
    with torch._C.DisableTorchFunction():
        return key_of(value) if isinstance(value, torch.Tensor) else None


def _is_like(new: Any, old: torch.Tensor) -> bool:
    return torch.is_tensor(new) and (new.shape, new.dtype) == (old.shape, old.dtype) and Building.is_contiguous(new)


def _is_viewed(value: torch.Tensor, own: torch.Tensor) -> bool:
    """Whether `_like` needs no copy."""
    with torch._C.DisableTorchFunction():
        same_layout = value.is_contiguous() if own.is_contiguous() else value.stride() == own.stride()
        return value.dtype == own.dtype and bool(same_layout)


def _like(value: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """As loading a checkpoint would leave it."""
    value = value if value.shape == own.shape else value.view(own.shape)
    if _is_viewed(value, own):
        return value
    if Building.is_contiguous(own):
        return value.to(own.dtype).contiguous()
    return torch.empty_strided(own.shape, own.stride(), dtype=own.dtype, device="cuda").copy_(value)
