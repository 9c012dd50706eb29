"""Sets the process and the arguments up as the finding says, and calls the function and its reference."""

import base64
import contextlib
import functools
import importlib
import importlib.util
import inspect
import math
import os
import re
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from formalera.reports.repro.standalone.case import CASE, DATA, tensors_in

TOLERANCE = 1e-2  # Of a comparison with the reference.


def argument(given: dict[str, Any], device: str) -> Any:
    if "value" in given:
        return given["value"]
    if "torch" in given:
        return getattr(torch, given["torch"])
    name, shape, dtype = given["name"], given["shape"], getattr(torch, given["dtype"])
    length = (
        given["offset"] + torch.empty_strided(shape, given["strides"], device="meta").untyped_storage().nbytes() // 4
    )
    storage = torch.empty(length, dtype=dtype, device=device)
    if given["offset"]:  # What comes before the tensor is someone else's.
        storage[: given["offset"]] = math.nan if dtype.is_floating_point else 1
    tensor = storage.as_strided(shape, given["strides"], given["offset"])
    if given not in CASE["arguments"]:
        tensor.copy_(torch.randn(shape, device=device) if dtype.is_floating_point else torch.zeros(()))
    elif name in DATA:  # Otherwise it is large, and the fault does not depend on what it holds.
        elements = np.frombuffer(zlib.decompress(base64.b85decode(DATA[name])), given["stored"])
        if elements.size == math.prod(shape):
            elements = elements.reshape(shape)
        else:  # They repeat along a row, and a few rows take turns.
            rows = np.split(elements, min(CASE["rows"][name], math.prod(shape[-2:-1])))
            elements = np.stack([np.resize(row, shape[-1]) for row in rows])
            elements = elements[np.arange(shape[-2]) % len(rows)] if len(rows) > 1 else elements[0]
        tensor.copy_(torch.from_numpy(elements.copy()).to(device).to(dtype))
    return tensor.item() if given.get("is_number") else with_origin(name, tensor.data)


def with_origin(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """As the finding says that the function found it: one that requires a gradient, a view, and so on."""
    asked = {text.removeprefix(f"{name}."): answer for text, answer in CASE["answers"].items()}
    with torch.inference_mode(bool(asked.get("is_inference()"))):
        tensor = tensor.clone() if asked.get("is_inference()") else tensor[...] if asked.get("_base") else tensor
        tensor = torch._neg_view(-tensor) if asked.get("is_neg()") else tensor
        for _ in range(asked.get("_version", 0)):
            torch.autograd.graph.increment_version(tensor)
        if asked.get("grad"):
            tensor.grad = torch.zeros_like(tensor)
        if asked.get("requires_grad") or asked.get("retains_grad") or (CASE["backward"] and tensor.is_floating_point()):
            tensor.requires_grad_()
            if asked.get("retains_grad") or not asked.get("is_leaf", CASE["backward"] or name not in CASE["mutable"]):
                tensor = tensor.clone()
            if asked.get("retains_grad"):
                tensor.retain_grad()
    return tensor


def set_up(stack: contextlib.ExitStack, given: dict[str, Any]) -> None:
    """Makes true what the finding says of the process. What cannot be made so, such as torch's build, is simulated."""
    answers = dict(given)
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        answers = {"torch.backends.cuda.is_built()": True, "torch.version.cuda": "12.8", **answers}
    stack.enter_context(getattr(torch, answers.get("grad mode", "no_grad" if CASE["harness"] else "enable_grad"))())
    if CASE["backward"]:
        stack.enter_context(torch.enable_grad())
    torch.set_autocast_enabled("cuda", answers.pop("torch.is_autocast_enabled()", False))
    torch.set_autocast_dtype("cuda", getattr(torch, answers.pop("torch.get_autocast_dtype('cuda')", "float16")))
    torch.set_float32_matmul_precision(answers.pop("torch.get_float32_matmul_precision()", "highest"))
    if answers.pop("torch.are_deterministic_algorithms_enabled()", False):
        torch.use_deterministic_algorithms(True, warn_only=True)
    for text, answer in answers.items():
        if variable := re.fullmatch(r"os\.environ\['(.*)'\]", text):
            os.environ[variable[1]] = answer
            if answer == "unset":
                del os.environ[variable[1]]
        elif query := re.fullmatch(r"torch\.([\w.]+)\.(\w+)(\(\))?(\[0\])?", text):
            owner, name, is_called, is_pair = query.groups()
            value = (
                (answer, torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else answer) if is_pair else answer
            )
            simulated = (lambda *args, value=value, **kwargs: value) if is_called else value
            setattr(functools.reduce(getattr, owner.split("."), torch), name, simulated)


@functools.cache
def imported(file: str, name: str | None) -> Any:
    path = Path(file)
    root = path if name else path.parent
    while not name and (root / "__init__.py").is_file():
        root = root.parent
    sys.path[:0] = [str(root)] if name else [str(path.parent), str(root)]
    if name or root != path.parent:
        dotted = name or ".".join(path.relative_to(root).with_name(path.stem).parts)
        module = importlib.import_module(dotted.removesuffix(".__init__"))
    else:
        found: Any = importlib.util.spec_from_file_location(f"checked_{path.stem}", path)
        module = sys.modules[found.name] = importlib.util.module_from_spec(found)
        found.loader.exec_module(module)
    return module


def member(module: Any, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), module)


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{key}".removeprefix("."): value
        for prefix, part in module.named_modules()
        for key, value in (*part._parameters.items(), *part._buffers.items(), *vars(part).items())
        if isinstance(value, torch.Tensor)
    }


def _laid_out(weight: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """A solution may store a matrix transposed."""
    return weight.t() if weight.dim() == 2 and weight.shape == shape[::-1] != shape else weight.reshape(shape)


class Callee:
    """The function that has the fault, and its reference if it has one. Either may be a module of a problem's."""

    def __init__(self, device: str) -> None:
        place, harness = CASE["reference"], CASE["harness"]
        self.device, self.names = device, [given["name"] for given in CASE["arguments"]]
        self.function = member(imported(CASE["path"], CASE["module"]), CASE["function"])
        self.inputs: list[Any] = []  # The problem's own.
        self.weights: list[dict[str, torch.Tensor]] = [{}, {}]  # Of each side, by the reference's names.
        if not harness:
            self.reference = place and (lambda: member(imported(*place[:2]), place[2]))
            return
        problem = imported(*place[:2])
        model = self.built(problem.Model, problem)
        self.reference, theirs = lambda: model, weights_of(model)
        torch.manual_seed(0)
        self.inputs = [x.to(device) if isinstance(x, torch.Tensor) else x for x in problem.get_inputs()]
        self.weights[1] = {name: theirs[name.removeprefix("self.")] for name in self.names[len(self.inputs) :]}
        if harness["is_class"]:
            self.function = self.built(self.function, problem)
            ours = weights_of(self.function)
            spare = [tensor for name, tensor in ours.items() if name not in theirs]
            for name, wanted in self.weights[1].items():  # By name, or else in order.
                alike = next((n for n, tensor in enumerate(spare) if tensor.numel() == wanted.numel()), None)
                if (own := name.removeprefix("self.")) in ours or alike is not None:
                    self.weights[0][name] = ours[own] if own in ours else spare.pop(alike or 0)

    def built(self, kind: Any, problem: Any) -> Any:
        """As KernelBench builds it."""
        torch.manual_seed(seed := int(CASE.get("seed", 0)))
        arguments, training = problem.get_init_inputs(), CASE["harness"]["training"]
        torch.manual_seed(seed)
        module = kind(*arguments).to(self.device)
        if any(text.startswith("the mode is set") for text in CASE["answers"]):
            module.train(training)
        elif not training:
            module.eval()
        return module

    def arguments(self, described: list[dict[str, Any]]) -> list[Any]:
        """A problem has its own for those that the script does not hold."""
        own = dict(zip(self.names, [*self.inputs, *self.weights[1].values()], strict=False))
        is_own = [
            n in own and isinstance(own[n], torch.Tensor) and (n not in DATA or CASE["check"] == "starts")
            for n in self.names
        ]
        pairs = zip(described, is_own, strict=True)
        return [
            with_origin(g["name"], own[g["name"]].data.clone()) if o else argument(g, self.device) for g, o in pairs
        ]

    def load(self, side: int, arguments: list[Any]) -> dict[str, Any]:
        """Gives a module the weights among the arguments. Returns the arguments by name, as that side has them."""
        named = dict(zip(self.names, arguments, strict=True))
        for name, weight in self.weights[side].items():
            if CASE["check"] != "starts" or (CASE["harness"]["copy_weights"] and name != CASE["weight"]):
                weight.data.copy_(_laid_out(named[name].data, weight.shape))
        return named | self.weights[side]

    def call(self, arguments: list[Any]) -> list[torch.Tensor]:
        is_module = CASE["harness"] and CASE["harness"]["is_class"]
        return call(self.function, arguments[: len(self.inputs)] if is_module else arguments)

    def difference(self, described: list[dict[str, Any]]) -> str | None:
        """Between what the two return, or leave in their arguments, on equal ones."""
        state = torch.get_rng_state(), torch.cuda.get_rng_state() if self.device == "cuda" else None
        ours = self.arguments(described)
        torch.set_rng_state(state[0])
        if state[1] is not None:
            torch.cuda.set_rng_state(state[1])
        theirs = self.arguments(described)
        left, right, reference = self.load(0, ours), self.load(1, theirs), self.reference()
        got = self.call(ours)
        if CASE["harness"]:
            wanted = tensors_in(reference(*theirs[: len(self.inputs)]))
        elif (
            inspect.isfunction(reference)
            and (formals := inspect.signature(reference).parameters).keys() <= right.keys()
        ):
            wanted = tensors_in(reference(**{name: right[name] for name in formals}))
        else:
            wanted = tensors_in(reference(*theirs))
        if len(got) != len(wanted):
            return f"it returns {len(got)} tensors, and the reference {len(wanted)}"
        pairs = [(f"output {n}", *pair) for n, pair in enumerate(zip(got, wanted, strict=True))]
        pairs += [
            (n, _laid_out(left[n], right[n].shape), right[n])
            for n in self.names
            if n not in CASE["mutable"] and torch.is_tensor(right[n])
        ]
        return next((f"{name} {text}" for name, a, b in pairs if (text := mismatch(a, b, "the reference's"))), None)


def mismatch(got: torch.Tensor, wanted: torch.Tensor, whose: str) -> str | None:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype}{list(got.shape)}, and {whose} is {wanted.dtype}{list(wanted.shape)}"
    a, b = got.detach().double().flatten(), wanted.detach().double().flatten().to(got.device)
    scale = float(b.nan_to_num(0, 0, 0).abs().mean()) if len(b) else 0.0
    relative, absolute = max(TOLERANCE, CASE["tolerance"]), max(TOLERANCE * scale, CASE["tolerance"])
    wrong = (~torch.isclose(a, b, relative, absolute, equal_nan=True)).nonzero().flatten()
    if not len(wrong):
        return None
    return (
        f"differs from {whose} in {len(wrong)} of {len(a)} elements, first by {a[wrong[0]]:.6g} for {b[wrong[0]]:.6g}"
    )


def pin_configs() -> None:
    """Each autotuned launch takes the witness's config, and runs no trials."""
    from triton.runtime.autotuner import Autotuner

    run, wanted = Autotuner.run, CASE["config"].split("; ")

    def label(config: Any) -> str:
        shown = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
        return ", ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in shown.items())

    def pinned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        configs = tuner.configs
        tuner.configs = ([c for text in wanted for c in configs if label(c) == text] or configs)[:1]
        if len(configs) > 1 and wanted[:1] == [label(tuner.configs[0])]:
            wanted.append(wanted.pop(0))
        try:
            return run(tuner, *args, **kwargs)
        finally:
            tuner.configs = configs

    Autotuner.run = pinned


def call(function: Any, arguments: list[Any]) -> list[torch.Tensor]:
    split = len(arguments) - len(CASE["keywords"])
    outputs = tensors_in(function(*arguments[:split], **dict(zip(CASE["keywords"], arguments[split:], strict=True))))
    if CASE["backward"]:
        roots, leaves = ([t for t in tensors if t.requires_grad] for tensors in (outputs, tensors_in(arguments)))
        found = torch.autograd.grad(roots, leaves, [torch.ones_like(root) for root in roots], allow_unused=True)
        outputs += [gradient for gradient in found if gradient is not None]
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return outputs
