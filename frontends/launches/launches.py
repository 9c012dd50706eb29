"""Records kernel launches, with one Variant for each config that the autotuner could pick."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime._allocation import NullAllocator, _allocator
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, MockTensor, mangle_type

from formalera.domains.core.budget import check_deadline
from formalera.domains.terms import ONE, Sort, Term, equal
from formalera.domains.terms.polynomials import monomials
from formalera.engine.ir.plan import Argument, Builtin, Compute, Halt, KernelLaunch, Variant, identical, received
from formalera.engine.ir.verdict import Code
from formalera.frontends.launches import compiling, ordering, pruning
from formalera.frontends.launches.capture import Capture
from formalera.frontends.launches.compiled import UnusableKernel, WarmKernel
from formalera.frontends.standins.base.patching import Patch
from formalera.frontends.standins.base.profiles import current_gpu
from formalera.frontends.standins.base.questions import current_answers
from formalera.frontends.standins.base.recording import Recording, describing, here, refuse
from formalera.frontends.standins.environment.interpreted import JIT_CLASSES
from formalera.frontends.standins.environment.settings import AUTOCAST
from formalera.frontends.standins.python import Substitutions
from formalera.frontends.standins.sizes.guards import active_guards
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC, holds, pinned, term_of
from formalera.frontends.standins.tensors.floats import ReadFloat
from formalera.frontends.standins.tensors.memory import DeviceMemory, tensors_in
from formalera.frontends.standins.tensors.readings import Readings

_DEFAULT_WARPS, _MOST_WARPS = 4, 32
_MAKE_DESCRIPTOR = Builtin("tl.make_tensor_descriptor")
_SCRATCH = (128, 1 << 36)  # Bytes: for one descriptor in one program, and for more than any grid has.
TUNING = ("num_warps", "num_stages", "num_ctas", "maxnreg")  # A Plan keeps these, for the check that it builds.
# Any other option, or value, might not build or might change the result.
_HARMLESS: dict[str, Callable[[Any], bool]] = {
    "num_ctas": lambda value: value in (1, 2, 4, 8, 16),
    "num_stages": lambda value: isinstance(value, int) and value >= 0,
    "maxnreg": lambda value: isinstance(value, int) and value >= 24,
    "debug": operator.not_,  # It turns assertions on, and makes one of every integer overflow.
    **dict.fromkeys(("num_warps", "enable_fp_fusion", "enable_reflect_ftz", "sanitize_overflow"), lambda value: True),
    **dict.fromkeys(("clc", "launch_pdl", "launch_cooperative_grid"), lambda value: True),  # `ordering` has these.
    **dict.fromkeys(("ir_override", "extern_libs"), operator.not_),
}


@dataclass
class _Tuning:
    launches: list[KernelLaunch] = field(default_factory=list)
    may_skip: bool = False  # Whether the tuner would pass over a config that fails a static_assert.


class LaunchRecorder:
    def __init__(
        self, recording: Recording, memory: DeviceMemory, substitutions: Substitutions, readings: Readings | None
    ) -> None:
        self._recording, self._memory, self._substitutions = recording, memory, substitutions
        self.capture = Capture(memory.argument)
        self._tuning: _Tuning | None = None
        self._tuners: dict[Any, int] = {}
        self._readings, self._warmed = readings, list[WarmKernel]()
        # Kernels that are said to have shared memory, by what they were compiled from. A launch of each checks that.
        self._unchecked: dict[str, Halt] = {}

    @property
    def has_used_a_warm_up(self) -> bool:
        return any(kernel._is_used for kernel in self._warmed)

    @property
    def doubt(self) -> Halt | None:
        return next(iter(self._unchecked.values()), None)

    def patches(self) -> list[Patch]:
        def winner(tuner: Any) -> Any:
            return tuner.configs[0] if len(tuner.configs) == 1 else refuse("the tuner's choice is not modelled")

        return [
            (JITFunction, "run", lambda function, /, *args, **kwargs: self._launch(function, args, kwargs)),
            (Autotuner, "run", lambda tuner, /, *args, **kwargs: self._tune(tuner, args, kwargs)),
            (Autotuner, "_bench", lambda *args, **kwargs: refuse("a tuner with a `run` of its own is not modelled")),
            (Autotuner, "best_config", property(winner, lambda tuner, config: None)),
        ]

    @contextmanager
    def _as_tracer(self) -> Iterator[None]:
        with self._recording.running(host_code=False), self._substitutions.lifted(), torch._C.DisableTorchFunction():
            yield

    def _launch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> UnusableKernel:
        check_deadline()
        grid, warmup = kwargs.pop("grid"), kwargs.pop("warmup")
        if type(function) not in JIT_CLASSES:
            refuse(f"a launch of a {type(function).__name__} is not modelled")
        for hook in function.pre_run_hooks:
            hook(*args, **kwargs)
        options = {name: pinned(value) for name, value in kwargs.items() if name not in function.arg_names}
        if not warmup and not (self._tuning and self._tuning.may_skip):
            _check_warps([options.get("num_warps")])
        if options.get("ir_override") or options.get("extern_libs"):
            refuse("a launch with `ir_override` or `extern_libs` is not modelled")
        with self._as_tracer():
            bound = function.signature.bind(*args, **{k: v for k, v in kwargs.items() if k not in options})
            bound.apply_defaults()
            for tensor in tensors_in(bound.arguments):
                if tensor.is_cpu and not warmup:
                    refuse("a CPU tensor, or one from outside this call, as a kernel's argument is not modelled")
            with describing(f"`{function.__name__}`"):
                self.capture.begin()
                key = self.capture.function(function)
                arguments = tuple(self.capture.value(value) for value in bound.arguments.values())
            for parameter, value in zip(function.params, bound.arguments.values(), strict=True):
                if parameter.is_constexpr and isinstance(value, ReadFloat):
                    refuse(f"a float that `.item()` reads, as the constexpr `{parameter.name}`, is not modelled")
                if not warmup and not parameter.is_constexpr:
                    _check_argument(parameter, value)
            self._compile(function, args, {**kwargs, **options}, arguments)
        content = repr((key, arguments, sorted(options.items())))
        if warmup and not self._tuning:
            return self._warm(function, content, arguments, options)
        if not warmup:
            _check_options({"debug": function.debug, **options})
            axes = self._grid(grid(dict(bound.arguments)) if callable(grid) else grid)
            tuning = {name: int(value) for name, value in options.items() if name in TUNING and value is not None}
            launch = KernelLaunch(key, (Variant("", axes, arguments, tuning),), here(), allocator=self._has_allocator())
            if not self._tuning and self._unchecked.pop(content, None) is not None:
                launch = replace(launch, uses_shared=True)
            ordering.check(options, key, self.capture.kernels, launch.variants[0], self._recording)
            (self._tuning.launches.append if self._tuning else self._recording.add)(launch)
        return UnusableKernel()

    def _warm(self, function: Any, content: str, arguments: Argument, options: dict[str, Any]) -> WarmKernel:
        def launch(grid: Any, args: Sequence[Any]) -> None:
            """It was compiled for the values and the alignments of the warm-up's arguments."""
            with self._as_tracer():
                given = tuple(map(self.capture.value, args))
            if function.pre_run_hooks or not identical(given, arguments):
                refuse("a launch of a compiled kernel with other arguments than it was warmed up with is not modelled")
            self._launch(function, args, {**options, "grid": grid, "warmup": False})

        def on_shared() -> None:
            reason = "`metadata.shared` of a kernel that is not then launched as it was warmed up is not modelled"
            self._unchecked[content] = Halt("unsupported", reason, here())

        _check_warps([warps := options.get("num_warps") or _DEFAULT_WARPS])
        self._warmed.append(WarmKernel(launch, on_shared, warps, self._readings))
        return self._warmed[-1]

    def _has_allocator(self) -> bool:
        """With TMA hardware, a descriptor that a kernel makes lives in memory that the launch must allocate."""
        makes = any(_MAKE_DESCRIPTOR in kernel.globals.values() for kernel in self.capture.kernels.values())
        if not makes or current_gpu().capability < (9, 0) or isinstance(allocator := _allocator.get(), NullAllocator):
            return False
        steps = len(self._recording.steps)
        for size in _SCRATCH:
            given = allocator(size, 128, 0)
            if not (isinstance(given, torch.Tensor) and given.is_cuda and given.numel() * given.element_size() >= size):
                refuse("the allocator does not return a CUDA tensor of the size that it is asked for")
        del self._recording.steps[steps:]
        return True

    def _compile(self, function: Any, args: Any, kwargs: Any, arguments: tuple[Argument, ...]) -> None:
        try:
            compiling.check(function, args, kwargs, self.capture.content())
        except Exception as error:
            if isinstance(error, CompileTimeAssertionFailure) and self._tuning and self._tuning.may_skip:
                _rely_on_specialisation(function, arguments)
            else:
                self._note_failure(function, error)
            raise

    def _note_failure(self, function: Any, error: Exception) -> None:
        message, location = compiling.explain(error, self.capture.kernels.values())
        if "SymInt" in message or "SymFloat" in message:
            refuse(f"a size that reaches `{function.__name__}` inside another object is not modelled")
        if self._recording.narrowed and current_answers().to(AUTOCAST.text, False):  # Their stand-ins stay wide.
            refuse(f"the dtypes that autocast gives the arguments of `{function.__name__}` are not modelled")
        self._recording.note("contract", f"`{function.__name__}` does not compile: {message}", location or here())

    def _grid(self, grid: Any) -> tuple[Term, Term, Term]:
        extents = [grid[0], *(grid[axis] for axis in (1, 2) if axis < len(grid))]
        for extent in extents:
            if isinstance(extent, torch.SymFloat):
                raise TypeError("'float' object cannot be interpreted as an integer")
        x, y, z, *_ = *(term_of(n if isinstance(n, torch.SymInt) else +operator.index(n)) for n in extents), ONE, ONE
        simplify = active_guards().domain.simplify
        return simplify(x), simplify(y), simplify(z)

    def _tune(self, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> UnusableKernel:
        if self._tuning:
            refuse("one autotuner inside another is not modelled")
        named = dict(zip(tuner.arg_names, args, strict=False))
        configs = pruning.survivors(tuner, named, kwargs) if len(tuner.configs) > 1 else tuner.configs
        # Older releases time even a lone survivor.
        tunes = len(configs) > 1 or (len(tuner.configs) > 1 and compiling.RELEASE < (3, 9))
        if tunes and (tuner.user_defined_pre_hook or tuner.user_defined_post_hook):
            refuse("an autotuner's own `pre_hook` or `post_hook` is not modelled")
        _check_warps([config.num_warps for config in configs])
        steps, start = self._recording.steps, len(self._recording.steps)
        trials: list[tuple[list[KernelLaunch | Compute], KernelLaunch]] = []
        skipped: list[Exception] = []
        for config in configs:
            tuning = self._tuning = _Tuning(may_skip=tunes)
            try:
                if config.pre_hook is not None:
                    config.pre_hook({**named, **kwargs, **config.all_kwargs()})
                tuner.fn.run(*args, **kwargs, **config.all_kwargs())
            except CompileTimeAssertionFailure as error:
                skipped.append(error)
            finally:
                self._tuning = None
            if len(tuning.launches) > 1:
                refuse("a hook or heuristic that launches a kernel is not modelled")
            for launch in tuning.launches:
                variant = replace(launch.variants[0], label=_label(config))
                trials.append((steps[start:], replace(launch, variants=(variant,))))
            del steps[start:]
        if len(skipped) == len(configs):
            self._note_failure(tuner.base_fn, skipped[0])
            raise skipped[0]
        if trials:
            preparation, launch = trials[0]
            steps += preparation
            if len(tuner.configs) > 1 and not tunes:  # A lone survivor has no trials, but it too is kept under its key.
                with self._as_tracer():
                    launch = replace(launch, key=self._key(tuner, {**named, **kwargs}))
            self._recording.add(self._tuned(tuner, {**named, **kwargs}, trials) if tunes else launch)
        return UnusableKernel()

    def _tuned(self, tuner: Any, named: Mapping[str, Any], trials: Sequence[tuple[Any, KernelLaunch]]) -> KernelLaunch:
        preparation, first = trials[0]
        variants = tuple(launch.variants[0] for _, launch in trials)
        with self._as_tracer():
            refills = all(not s.sources and not s.arithmetic and self._memory.is_whole(s.target) for s in preparation)
            if not refills or any(steps != preparation for steps, _ in trials):
                refuse("a config's `pre_hook` is modelled only if every config has it fill the same whole tensors")
            # What is filled before every trial is as good as put back after it.
            refilled = frozenset(step.target.buffer for step in preparation)
            zeroed, restored = (self._buffers(named, names) for names in (tuner.reset_to_zero, tuner.restore_value))
            key = self._key(tuner, named)
        if zeroed & refilled:
            refuse("a tensor that both a `pre_hook` and `reset_to_zero` fill is not modelled")
        # A lone variant is listed twice, since it too is run many times.
        variants = variants if len(variants) > 1 else variants * 2
        restored, loose = restored | refilled, not _fixes(key or (), variants)
        return replace(first, variants=variants, zeroed=zeroed, restored=restored, key=key, loose_key=loose)

    def _key(self, tuner: Any, named: Mapping[str, Any]) -> tuple[Argument, ...] | None:
        """None if it has an object, such as a tensor, that goes by its identity."""
        given = {name: value for name, value in named.items() if name in tuner.arg_names}
        values = [given[name] for name in tuner.keys if name in given]
        if not all(type(value) in (bool, int, float, str, type(None), tl.dtype, *SYMBOLIC) for value in values):
            return None
        dtypes = [str(value.dtype) for value in given.values() if hasattr(value, "dtype")]
        return self._tuners.setdefault(tuner, len(self._tuners)), *map(self.capture.value, values), *dtypes

    def _buffers(self, named: Mapping[str, Any], names: Sequence[str]) -> frozenset[str]:
        views = [self._memory.view(named[name]) for name in names if named[name] is not None]
        if not all(map(self._memory.is_whole, views)):
            refuse("`reset_to_zero` or `restore_value` of a part of a tensor is not modelled")
        return frozenset(view.buffer for view in views)


def _fixes(key: tuple[Argument, ...], variants: Sequence[Variant]) -> bool:
    """Whether the tuner's key settles every argument that the sizes move."""
    known = set(received(key))
    sizes = {size for term in known if len(moving := monomials(term).keys() - {ONE}) == 1 for size in moving}
    return all(term in known or term.free <= sizes for variant in variants for term in received(variant.arguments))


def _rely_on_specialisation(function: Any, arguments: tuple[Argument, ...]) -> None:
    """Keeps to the sizes at which the kernel compiles as it does at the example."""
    guards = active_guards()

    def visit(argument: Argument, constexpr: bool) -> None:
        if isinstance(argument, tuple):
            for item in argument:
                visit(item, constexpr)
        elif isinstance(argument, Term) and constexpr:
            guards.pin_sizes(argument)
        elif isinstance(argument, Term) and argument.sort is Sort.INT:
            holds(equal(argument, 1))
            holds((argument >= -(1 << 31)) & (argument < 1 << 31))

    for parameter, argument in zip(function.params, arguments, strict=True):
        visit(argument, parameter.is_constexpr)


def _check_warps(choices: Sequence[int | None]) -> None:
    """A tuner passes over the configs that cannot be launched, so one that can is enough."""
    if choices and all(warps and warps > _MOST_WARPS for warps in choices):
        refuse(f"cannot be launched: a program has at most {_MOST_WARPS} warps", Code.RAISES)


def _check_options(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value is not None and not _HARMLESS.get(name, lambda value: False)(value):
            refuse(f"a launch with {name}={value!r} is not modelled")


def _check_argument(parameter: Any, value: Any) -> None:
    """Refuses what Triton would take as something other than the Plan says."""
    is_tensor, declared = isinstance(value, torch.Tensor), parameter.annotation_type.replace("*k", "*")
    if isinstance(value, tuple):
        for item in value:
            _check_argument(parameter, item)
    elif isinstance(value, tl.constexpr):
        refuse(f"a tl.constexpr passed for `{parameter.name}`, which is not declared as one, is not modelled")
    elif hasattr(value, "data_ptr") and not is_tensor:
        refuse(f"`{parameter.name}` is given an object that only imitates a tensor, which is not modelled")
    elif declared not in ("", mangle_type(MockTensor(value.dtype))) if is_tensor else declared.startswith("*"):
        refuse(f"the annotation of `{parameter.name}` reinterprets its argument, which is not modelled")


def _label(config: Any) -> str:
    shown = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in shown.items())
