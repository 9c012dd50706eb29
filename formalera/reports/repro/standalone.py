"""Shows one Formalera finding on real Triton. It needs torch, Triton and the kernel's own file.

    python THIS.py         Memory faults and races: in Triton's interpreter, with every access watched.
                           The rest: on the GPU, or in the interpreter if there is none.
    python THIS.py --gpu   Always compiled. A stray access then shows only if it crashes, or spoils a result.

Exit status: 1 the fault showed, 0 it did not, 3 this script cannot tell.
"""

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
import traceback
import zlib
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

CASE: dict[str, Any] = {}
DATA: dict[str, str] = {}  # Each input's elements: little-endian, compressed, in base 85.

SHOWN, NOT_SHOWN, CANNOT_TELL = 1, 0, 3
WHOLE_GRID = 1024  # The interpreter is slow: of a larger grid, a watched run takes only the witness's programs.
GRID_LIMITS = (2**31 - 1, 65535, 65535)
TOLERANCE, TRIES = (
    1e-2,
    20,
)  # Of a comparison with the reference, and at each size for a fault that is a matter of timing.


def finish(status: int, text: str) -> NoReturn:
    print({SHOWN: "reproduced:", NOT_SHOWN: "not reproduced:", CANNOT_TELL: "cannot tell:"}[status], text)
    raise SystemExit(status)


def argument(given: dict[str, Any], device: str) -> Any:
    if "value" in given:
        return given["value"]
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
        tensor.copy_(torch.from_numpy(elements.copy()).reshape(shape).to(dtype))
    return with_origin(name, tensor.data)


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
                weight.data.copy_(named[name].data.reshape(weight.shape))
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
            (n, left[n].reshape(right[n].shape), right[n])
            for n in self.names
            if n not in CASE["mutable"] and torch.is_tensor(right[n])
        ]
        return next((f"{name} {text}" for name, a, b in pairs if (text := mismatch(a, b, "the reference's"))), None)


def mismatch(got: torch.Tensor, wanted: torch.Tensor, whose: str) -> str | None:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype}{list(got.shape)}, and {whose} is {wanted.dtype}{list(wanted.shape)}"
    a, b = got.detach().double().flatten(), wanted.detach().double().flatten().to(got.device)
    scale = float(b.nan_to_num(0, 0, 0).abs().mean()) if len(b) else 0.0
    wrong = (~torch.isclose(a, b, TOLERANCE, TOLERANCE * scale, equal_nan=True)).nonzero().flatten()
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


def mend_interpreter() -> None:
    """It has no libdevice, and in Triton 3.6 a loop bound fails with a recent numpy."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    def patch(tensor: Any, *rest: Any, original: Any = interpreter._patch_lang_tensor) -> None:
        original(tensor, *rest)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch
    libdevice.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
    for name in ("rsqrt", "sqrt", "exp", "exp2", "log", "log2", "erf", "sin", "cos", "floor", "ceil"):
        setattr(libdevice, name, lambda x, name=name: getattr(tl, name)(x))


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, dict | list | tuple):
        return [t for item in (value.values() if isinstance(value, dict) else value) for t in tensors_in(item)]
    inner = getattr(value, "base", value)  # A tensor descriptor wraps one.
    return [inner] if isinstance(inner, torch.Tensor) else []


class AccessChecker:
    """Checks each access of Triton's interpreter before it is made."""

    def __init__(self, inputs: list[torch.Tensor]) -> None:
        from triton.runtime import interpreter

        self.builder = interpreter.interpreter_builder
        self.inputs = {t.untyped_storage().data_ptr(): t for t in inputs}
        self.memory: list[tuple[int, int, int, int]] = []  # Start, length, and the bytes of a row and between rows.
        self.touched: dict[int, list[tuple[Any, str, Any]]] = {}  # By address: the program, the verb and the value.
        self.stored: dict[int, tuple[Any, ...]] = {}  # By address: the program and lane, since the last barrier.
        self.loaded: dict[int, set[Any]] = {}  # Likewise, each that has read it.
        self.elsewhere = ""  # The first stray access on another line than the finding's.
        launch, executor = interpreter.GridExecutor._init_args_hst, interpreter.GridExecutor
        executor._init_args_hst = lambda *given: self.launching(launch(*given), *given)
        self.wrap("create_masked_load", self.load)
        self.wrap("create_masked_store", self.store)
        self.wrap("create_atomic_rmw", self.atomic)
        self.wrap("create_barrier", self.barrier)

    def wrap(self, name: str, watched: Any) -> None:
        setattr(self.builder, name, functools.partial(watched, getattr(self.builder, name)))

    def launching(self, copies: Any, executor: Any, *originals: Any) -> Any:
        self.memory, self.touched, self.stored, self.loaded = [], {}, {}, {}
        for original, copy in zip(tensors_in(originals), tensors_in(copies), strict=True):
            storage, given = copy.untyped_storage(), self.inputs.get(original.untyped_storage().data_ptr())
            start, width, pitch = 0 if given is None else int(given.storage_offset()) * given.itemsize, 1, 1
            if given is not None and given.dim() > 1 and given.stride(-1) == 1 and not given.is_contiguous():
                width, pitch = (n * given.itemsize for n in (given.shape[-1], given.stride(-2)))
            self.memory.append((storage.data_ptr() + start, storage.nbytes() - start, width, pitch))
        kernel = executor.fn

        @functools.wraps(kernel)
        def program(**arguments: Any) -> None:
            grid = self.builder.grid_dim
            if any(n > limit for n, limit in zip(grid, GRID_LIMITS, strict=True)) or math.prod(grid) > GRID_LIMITS[0]:
                finish(SHOWN if CASE["check"] == "grid" else CANNOT_TELL, f"the grid {grid} is past a GPU's limit")
            if CASE["check"] == "undefined" or math.prod(grid) <= WHOLE_GRID or self.program in CASE["programs"]:
                kernel(**arguments)

        # The interpreter reads the kernel's signature and globals before it sets the first program.
        def first(*index: int) -> None:
            executor.fn = program
            del self.builder.set_grid_idx
            self.builder.set_grid_idx(*index)

        self.builder.set_grid_idx = first
        return copies

    @property
    def program(self) -> tuple[int, ...]:
        return tuple(self.builder.grid_idx)

    def barrier(self, do: Any) -> None:
        self.stored, self.loaded = {}, {}

    def load(self, do: Any, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        mask = self.check("reads", pointers, mask)
        loaded = do(pointers, mask, other, *rest)
        if other is None and CASE["check"] == "undefined" and pointers.get_element_ty().is_floating():
            # The interpreter gives 0 where a GPU gives anything. All ones is a NaN in every format.
            off = ~np.broadcast_to(mask.data, loaded.data.shape).astype(bool)
            loaded.data.view(f"i{loaded.data.itemsize}")[off] = -1
        return loaded

    def store(self, do: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        return do(pointers, value, self.check("writes", pointers, mask, value), *rest)

    def atomic(self, do: Any, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        return do(operation, pointers, value, self.check("updates", pointers, mask), *rest)

    def check(self, verb: str, pointers: Any, mask: Any, value: Any = None) -> Any:
        """The mask, without the lanes that stray on the way to the finding's line."""
        active = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses = pointers.data.astype(np.int64)
        inside = np.zeros_like(active)
        for start, length, width, pitch in self.memory:
            inside |= (addresses >= start) & (addresses < start + length) & ((addresses - start) % pitch < width)
        if (stray := active & ~inside).any():
            lane = np.argwhere(stray)[0].tolist()
            text = f"{line()}: program {self.program} {verb} outside every tensor, first in lane {lane}"
            if CASE["check"] != "access" or line().endswith(f":{CASE['line']}"):
                finish(SHOWN if CASE["check"] == "access" else CANNOT_TELL, text)
            self.elsewhere = self.elsewhere or text
            return type(mask)(active & inside, mask.dtype)
        if CASE["check"] == "race":
            values = np.broadcast_to(0 if value is None else value.data, active.shape)[active]
            self.race(verb, addresses[active].tolist(), values.tolist())
            self.unfenced(verb, addresses[active].tolist(), np.argwhere(active).tolist(), values.tolist(), active.shape)
        return mask

    def unfenced(self, verb: str, addresses: list[int], lanes: list[Any], values: list[Any], shape: Any) -> None:
        """A store and another lane's access, with no barrier between. The interpreter runs them in order."""
        for address, lane, value in zip(addresses, lanes, values, strict=True):
            program, place, old = self.stored.get(address, (None, None, None))
            if program == self.program and place != (shape, lane) and (verb != "writes" or differ(old, value)):
                text = f"a lane of program {program} {verb} an element that another stored, with no barrier between"
                finish(SHOWN, f"{line()}: {text}")
            if verb == "reads":
                self.loaded.setdefault(address, set()).add((self.program, shape, tuple(lane)))
            others = self.loaded.get(address, set()) - {(self.program, shape, tuple(lane))} if verb == "writes" else ()
            if any(reader == self.program for reader, *_ in others) and line().endswith(f":{CASE['line']}"):
                text = f"a lane of program {self.program} writes an element that another read, with no barrier between"
                finish(SHOWN, f"{line()}: {text}")
            if verb == "writes":
                self.stored[address] = self.program, (shape, lane), value

    def race(self, verb: str, addresses: list[int], values: list[Any]) -> None:
        together: dict[int, Any] = {}
        for address, value in zip(addresses, values, strict=True):
            if verb == "writes" and differ(together.setdefault(address, value), value):
                finish(SHOWN, f"{line()}: two lanes of program {self.program} write different values to one element")
            earlier = self.touched.setdefault(address, [])
            for program, did, old in earlier:
                if program != self.program and (did != verb or differ(old, value)):
                    finish(SHOWN, f"{line()}: program {self.program} {verb} an element that program {program} {did}")
            if sum(did == verb for _, did, _ in earlier) < 2 and (self.program, verb, value) not in earlier:
                earlier.append((self.program, verb, value))


def differ(a: Any, b: Any) -> bool:
    return bool(a != b) and not (math.isnan(a) and math.isnan(b))


def line() -> str:
    """Of the kernel that is running."""
    ours = (__file__, os.path.dirname(sys.modules["triton"].__file__ or "") + os.sep)
    frame = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(ours))
    return f"{frame.filename}:{frame.lineno}"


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


def judge_element(output: torch.Tensor) -> NoReturn:
    got, name = output[CASE["element"]].item(), f"{CASE['output']}{list(CASE['element'])}"
    if CASE["check"] == "undefined":
        if output.dtype == torch.bool:
            finish(CANNOT_TELL, f"{name} is {got}, and a bool cannot be poisoned")
        poisoned = math.isnan(got) if output.is_floating_point() else got == torch.iinfo(output.dtype).max
        if not poisoned and output.dtype == torch.bfloat16 and os.environ["TRITON_INTERPRET"] == "1":
            finish(CANNOT_TELL, f"{name} is {got}, but the interpreter's bfloat16 arithmetic can lose a NaN; try f16")
        finish(SHOWN if poisoned else NOT_SHOWN, f"{name} is {got}, with all that is uninitialised poisoned")
    wrong, right = float(CASE["wrong"]), float(CASE["right"])
    text = f"{name} is {got:.6g}; it should be {right:.6g}, and the finding says {wrong:.6g}"
    if math.isnan(right):
        finish(NOT_SHOWN if math.isnan(got) else SHOWN, text)
    rounding = 4 * torch.finfo(output.dtype).eps if output.is_floating_point() else 0
    if math.isfinite(wrong) and abs(wrong - right) <= rounding * abs(right):
        finish(CANNOT_TELL, f"{text}: rounding hides the gap")
    nearer_right = math.isfinite(got) and (not math.isfinite(wrong) or abs(got - right) < abs(got - wrong))
    finish(NOT_SHOWN if nearer_right else SHOWN, text)


def judge_state(subject: Callee, arguments: list[Any]) -> NoReturn:
    """Compares the first call on these tensors with a later one."""
    from triton.runtime.jit import KernelInterface

    launches: list[list[Any]] = []
    index = KernelInterface.__getitem__

    def noting(kernel: Any, grid: Any) -> Any:
        def launch(*args: Any, **kwargs: Any) -> Any:
            launches[-1].append([a for a in (grid, *args, *kwargs.values()) if isinstance(a, int | float | tuple)])
            return index(kernel, grid)(*args, **kwargs)

        return launch

    KernelInterface.__getitem__ = noting
    results, last = [], max(2, 1 + sum(count for _, count in CASE["earlier"]))
    for number in range(1, last + 1):
        launches.append([])
        outputs = subject.call(arguments)
        results += [[output.clone() for output in outputs]] if number in (1, last) else []
    for text in filter(None, (mismatch(b, a, "the first call's") for a, b in zip(*results, strict=False))):
        finish(SHOWN, f"a result of call {last} {text}")
    if launches[0] != launches[-1]:
        finish(SHOWN, f"the first call launches with {launches[0]}, and call {last} with {launches[-1]}")
    finish(NOT_SHOWN, f"call {last} does what the first does")


def judge_compiled(subject: Callee) -> NoReturn:
    """The interpreter runs everything in order and takes no hints, so it cannot show these."""
    for described in (CASE["arguments"], *CASE["larger"]):
        shapes = ", ".join(f"{given['name']}{list(given['shape'])}" for given in described if "shape" in given)
        first = None
        for _ in range(TRIES):
            torch.manual_seed(0)
            try:
                outputs = subject.call(subject.arguments(described))
            except Exception as error:
                finish(SHOWN, f"with {shapes} it raises {type(error).__name__}: {str(error).splitlines()[0]}")
            first = first or outputs
            texts = [mismatch(b, a, "an earlier run's") for a, b in zip(first, outputs, strict=True)]
            if text := subject.difference(described) if subject.reference else next(filter(None, texts), None):
                finish(SHOWN, f"with {shapes}, {text if subject.reference else f'a result {text}'}")
    finish(CANNOT_TELL, "every run gave the same right result" if subject.reference else "every run gave one result")


def judge_against_reference(subject: Callee) -> NoReturn:
    if text := subject.difference(CASE["arguments"]):
        finish(SHOWN, text)
    finish(NOT_SHOWN, "it agrees with the reference")


def main(stack: contextlib.ExitStack) -> None:
    check, has_gpu, compiled = CASE["check"], torch.cuda.is_available(), sys.argv[1:] == ["--gpu"]
    if sys.argv[1:] and not compiled:
        finish(CANNOT_TELL, "the only option is --gpu")
    if not has_gpu and (compiled or check in ("trials", "launch", "compiled")):
        finish(CANNOT_TELL, "this needs a GPU, and there is none")
    watched = not compiled and (check in ("access", "race", "undefined") or (check == "grid" and not has_gpu))
    os.environ["TRITON_INTERPRET"] = str(int(watched or not has_gpu))
    print(*CASE["finding"], "in Triton's interpreter:" if watched or not has_gpu else "on the GPU:", sep="\n")
    if watched or not has_gpu:
        mend_interpreter()
    with contextlib.ExitStack() as loading:
        early = {
            text.removesuffix(" at import"): a for text, a in CASE["answers"].items() if text.endswith(" at import")
        }
        set_up(loading, {**CASE["answers"], "grad mode": "enable_grad", **early})
        subject = Callee("cuda" if has_gpu else "cpu")
    set_up(stack, CASE["answers"])
    if check != "trials":
        pin_configs()
    for described, count in CASE["earlier"] if check != "state" else ():
        for _ in range(count):
            subject.call(subject.arguments(described))
    if check == "compiled" or (check == "race" and compiled):
        judge_compiled(subject)
    if check in ("starts", "differs"):
        judge_against_reference(subject)
    arguments = subject.arguments(CASE["arguments"])
    named = subject.load(0, arguments)
    before = named[CASE["input"]].clone() if check == "changed" else None
    if check == "state":
        judge_state(subject, arguments)
    if check == "undefined":
        torch.use_deterministic_algorithms(True, warn_only=True)  # Then torch.empty gives NaNs, or the largest integer.
    watch = AccessChecker(tensors_in(arguments)) if watched else None
    try:
        outputs = subject.call(arguments)
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        # With no GPU, a wrapper may raise for want of one.
        expected = check in ("raises", "launch") and (has_gpu or type(error).__name__ == CASE.get("error"))
        if expected or (check == "grid" and "invalid argument" in text) or (check == "access" and "illegal" in text):
            finish(SHOWN, f"it raises {text}")
        if watch and watch.elsewhere:
            finish(SHOWN, watch.elsewhere)
        raise
    if watch and watch.elsewhere:
        finish(SHOWN, watch.elsewhere)
    if before is not None:
        changed = int((before.double() != named[CASE["input"]].double()).sum())
        finish(SHOWN if changed else NOT_SHOWN, f"{CASE['input']} has changed in {changed} of its elements")
    if "element" in CASE:
        judge_element(outputs[CASE["position"]] if "position" in CASE else named[CASE["output"]])
    if subject.reference and not (watched or CASE["backward"]) and (gap := subject.difference(CASE["arguments"])):
        finish(SHOWN, gap)
    if (watched and check == "access") or (has_gpu and check in ("grid", "raises", "launch")):
        finish(NOT_SHOWN, "the call ran to its end")
    finish(CANNOT_TELL, "it returns " + (", ".join(f"{t.dtype}{list(t.shape)}" for t in outputs) or "no tensor"))


if __name__ == "__main__":
    try:
        with contextlib.ExitStack() as modes:
            main(modes)
    except Exception:  # Python's own status for it would read as "the fault showed".
        traceback.print_exc()
        finish(CANNOT_TELL, "the call failed for another reason")
