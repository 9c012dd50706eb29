"""The sizes and inputs that the oracle tries. It reads `--arg` and `--where` for itself, as Python."""

import ast
import itertools
import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

MOST_ELEMENTS = 300_000  # Of all the inputs together.
_ROUNDS = 20
_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "i32": torch.int32, "i64": torch.int64}
_TENSOR = re.compile(
    r"(?P<name>\w+)=(?P<dtype>\w+)\[(?P<dims>.*)\](:(?P<layout>\w+))?"
    r"( (?P<kind>in|offsets) (?P<low>.+)\.\.(?P<high>\S+)(?P<distinct> distinct)?)?"
)
_POISONS = (math.nan, 3e4, -3e4)  # A maximum drops a NaN.
_DRAWS = {
    "normal": (1.0, lambda x: x),
    "small": (1e-3, lambda x: x),
    "large": (30.0, lambda x: x),
    "negative": (1.0, lambda x: -1 - x.abs()),
    "ties": (1.0, torch.round),
    "peaked": (1.0, lambda x: x + 6 * (torch.arange(x.shape[-1]) == x.shape[-1] - 1)),  # A maximum ignores the rest.
}


@dataclass(frozen=True)
class Trial:
    sizes: Mapping[str, int]
    draw: str = "normal"
    poison: float = math.nan
    rounding: bool = False
    tuning: bool = False
    ample: bool = False  # Whether it may run for longer.
    programs: tuple[tuple[int, ...], ...] | None = None  # If given, tensors have no contents: see Machine.
    given: Mapping[str, Any] = field(default_factory=dict)  # Elements, in place of those that would be drawn.
    claim: tuple[tuple[int, ...], float, float] | None = None  # An element, its wrong value and its right one.
    loss: bool = False  # Whether the claim is of precision. Its wrong value then depends on the order of roundings.


@dataclass(frozen=True)
class Call:
    args: Sequence[str]
    where: Sequence[str]
    mutates: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        tensors = [match for match in map(_TENSOR.fullmatch, self.args) if match]
        return list(dict.fromkeys(name for match in tensors for name in re.findall(r"[A-Z]\w*", match["dims"])))

    def admits(self, sizes: Mapping[str, int]) -> bool:
        return all(eval(condition, dict(sizes)) for condition in self.where)

    def elements(self, sizes: Mapping[str, int]) -> int:
        """With the gaps between rows."""
        return sum(t.untyped_storage().nbytes() // t.itemsize for t in self.empty(sizes, "meta").values())

    def empty(self, sizes: Mapping[str, int], device: str) -> dict[str, torch.Tensor]:
        tensors = {}
        for match in filter(None, map(_TENSOR.fullmatch, self.args)):
            *outer, width = shape = eval(f"[{match['dims']}]", dict(sizes))
            options = {"dtype": _DTYPES[match["dtype"]], "device": device}
            if match["layout"] == "strided":
                tensor = torch.empty(*outer, sizes.get(f"{match['name']}.stride", width + 3), **options)[..., :width]
            elif match["layout"] == "transposed":
                tensor = torch.empty(*outer[:-1], width, outer[-1], **options).mT
            else:
                tensor = torch.empty(shape, **options)
            tensors[match["name"]] = tensor
        return tensors

    def ranges(self, sizes: Mapping[str, int]) -> dict[str, tuple[int, int]]:
        declared = (match for match in map(_TENSOR.fullmatch, self.args) if match and match["low"])
        return {match["name"]: eval(f"{match['low']}, {match['high']}", dict(sizes)) for match in declared}

    def _promised(self, name: str) -> re.Match[str]:
        return next(match for match in map(_TENSOR.fullmatch, self.args) if match and match["name"] == name)

    def has_inputs(self, sizes: Mapping[str, int]) -> bool:
        """Distinct elements need as many values."""
        tensors, ranges = self.empty(sizes, "meta"), self.ranges(sizes)
        return all(tensors[n].numel() <= hi - lo + 1 for n, (lo, hi) in ranges.items() if self._promised(n)["distinct"])

    def arguments(self, trial: Trial) -> dict[str, Any]:
        tensors = self.empty(trial.sizes, "cpu" if trial.programs is None else "meta")
        generator, ranges = torch.Generator().manual_seed(0), self.ranges(trial.sizes)
        scale, shape = _DRAWS[trial.draw]
        for name, tensor in tensors.items() if trial.programs is None else ():
            if name in trial.given:
                tensor.copy_(torch.from_numpy(trial.given[name]))
            elif name in ranges:
                (low, high), promised = ranges[name], self._promised(name)
                tensor.random_(low, high + 1, generator=generator)
                if promised["distinct"]:
                    tensor.copy_(low + torch.randperm(high - low + 1, generator=generator)[: len(tensor)])
                if promised["kind"] == "offsets":
                    tensor.copy_(tensor.sort().values)
                    tensor[0], tensor[-1] = low, high
            elif not tensor.is_floating_point():
                tensor.random_(torch.iinfo(tensor.dtype).min, None, generator=generator)
            else:
                tensor.copy_(scale * shape(torch.randn(tensor.shape, generator=generator)))
        pairs = (text.split("=", 1) for text in self.args)
        return {name: tensors[name] if name in tensors else ast.literal_eval(value) for name, value in pairs}


def _admitted(call: Call, wanted: Mapping[str, int]) -> dict[str, int]:
    """Each size in turn is moved into the domain: down to its bound, or up to a multiple."""
    text, sizes = " ".join(call.where), {}
    for name, size in wanted.items():
        bound, multiple = re.search(rf"\b{name} <= (\d+)", text), re.search(rf"\b{name} % (\d+) == 0", text)
        size = max(size, int(least[1])) if (least := re.search(rf"(\d+) <= {name}\b", text)) else size
        step = int(multiple[1]) if multiple else 1
        sizes[name] = min(-(-size // step) * step, int(bound[1]) if bound else 2**31)
    assert call.admits(sizes), (sizes, call.where)
    return sizes


def trials(call: Call, source: str) -> Iterator[Trial]:
    return (trial for trial in _candidates(call, source) if call.has_inputs(trial.sizes))


def _candidates(call: Call, source: str) -> Iterator[Trial]:
    """The least sizes, small ones and the largest; then each size in turn beside a number in the source."""
    generator, names = random.Random(0), call.names
    numbers = {n.value for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Constant) and type(n.value) is int}
    blocks = sorted(n for n in numbers | {8} if 4 <= n <= 16384)
    yield Trial(_admitted(call, dict.fromkeys(names, 1)), ample=True)
    yield Trial(small := _admitted(call, dict(zip(names, itertools.cycle((2, 3))))), tuning=True, ample=True)
    yield Trial(_admitted(call, dict.fromkeys(names, 2**31)), programs=())
    yield Trial(small, "large", rounding=True)
    yield from (Trial(small, draw, poison) for draw, poison in (("small", 3e4), ("large", -3e4), ("negative", 3e4)))
    for number in range(_ROUNDS if names else 0):
        for attempt in range(8):
            wanted = {name: generator.choice((1, 2, 2, 3) if attempt < 4 else (1, 2)) for name in names}
            for name in names[number % len(names)], generator.choice(names):
                block = generator.choice(blocks)
                wanted[name] = generator.choice((block + 1, 2 * block + 1, 3 * block - 1, block, block - 1))
            if call.elements(sizes := _admitted(call, wanted)) <= MOST_ELEMENTS:
                draw = list(_DRAWS)[number // 2 % len(_DRAWS)] if number % 2 else "peaked"
                yield Trial(sizes, draw, _POISONS[number % len(_POISONS)])
                break
