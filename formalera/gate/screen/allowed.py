"""The allow-list: what a rollout may import and name."""

from __future__ import annotations

import builtins
import collections
import contextlib
import functools
import itertools
import logging
import math
import re
import sys
import types
import typing
from collections.abc import Iterable, Mapping

import torch
import triton
import triton.language as tl
from torch import nn
from torch._library.custom_ops import CustomOpDef
from triton.language.extra import cuda, libdevice
from triton.runtime import autotuner, jit

from formalera.runtime.errors import suggestion


def _public(*owners: object) -> frozenset[str]:
    return frozenset(name for owner in owners for name in dir(owner) if not name.startswith("_"))


def _members(module: types.ModuleType, *, without: str = "") -> frozenset[str]:
    """Its public names, apart from the modules that it happens to import."""
    found = vars(module).items()
    return frozenset(n for n, v in found if n[0] != "_" and not isinstance(v, types.ModuleType)) - _words(without)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _of_kind(owner: object, *kinds: type) -> Iterable[str]:
    return (name for name, value in vars(owner).items() if isinstance(value, kinds))


_TORCH = (_public(torch._C._VariableFunctions) - _words("from_file frombuffer from_numpy")).union(
    _of_kind(torch, torch.dtype, torch.layout, torch.memory_format),
    _words("""
        Tensor FloatTensor HalfTensor BFloat16Tensor IntTensor LongTensor BoolTensor Size device dtype finfo iinfo
        no_grad enable_grad inference_mode set_grad_enabled is_grad_enabled is_tensor get_default_dtype manual_seed
        autocast is_autocast_enabled broadcast_shapes lu unique e pi inf nan newaxis __version__
        is_inference_mode_enabled get_autocast_dtype get_autocast_gpu_dtype get_float32_matmul_precision
        use_deterministic_algorithms are_deterministic_algorithms_enabled
    """),
)
_OVERRIDING = "has_torch_function has_torch_function_unary has_torch_function_variadic handle_torch_function"

# Each module, with the members that may be named. One with none may be imported, as test code does, but not used.
MODULES: dict[str, frozenset[str]] = {
    "torch": _TORCH,
    "torch.nn": _members(nn, without="DataParallel"),
    "torch.nn.functional": _members(nn.functional, without=_OVERRIDING + " boolean_dispatch"),
    "torch.nn.init": _members(nn.init) | _words("_calculate_fan_in_and_fan_out _calculate_correct_fan"),
    "torch.nn.parameter": _words("Parameter"),
    "torch.nn.modules": frozenset(),
    "torch.nn.modules.utils": _words("_single _pair _triple"),
    "torch.autograd": _words("Function"),
    "torch.autograd.function": _words("Function FunctionCtx once_differentiable"),
    "torch.cuda.amp": _words("autocast custom_fwd custom_bwd"),
    "torch.amp": _words("autocast custom_fwd custom_bwd"),
    "torch.version": _words("cuda hip"),
    "torch.compiler": _words("is_compiling is_dynamo_compiling is_exporting"),
    "torch.backends": frozenset(),
    "torch.backends.cuda": _words("is_built"),
    "torch.backends.cuda.matmul": _words("allow_tf32"),
    "torch.backends.cudnn": _words("is_available version enabled benchmark deterministic allow_tf32"),
    "torch.library": _words("custom_op triton_op wrap_triton register_fake register_autograd Library define impl"),
    "torch.profiler": _words("record_function"),
    "torch.autograd.profiler": _words("record_function"),
    "torch.cuda.nvtx": frozenset(),
    "torch.random": _words("manual_seed"),
    "torch.linalg": _members(torch.linalg),
    "torch.special": _members(torch.special),
    "torch.cuda": _words("""
        is_available is_bf16_supported device device_count current_device set_device synchronize empty_cache
        current_stream get_device_properties get_device_capability get_device_name manual_seed
        is_initialized is_current_stream_capturing mem_get_info memory_allocated memory_reserved max_memory_allocated
        max_memory_reserved manual_seed_all
    """),
    "triton": _words("""
        jit autotune heuristics Config cdiv next_power_of_2 set_allocator constexpr_function OutOfResources __version__
    """),
    "triton.language": _members(tl, without="str_to_ty"),
    "triton.language.core": _members(tl, without="str_to_ty") & _members(tl.core),
    "triton.language.math": _members(tl.math, without="wraps"),
    "triton.language.random": _members(tl, without="str_to_ty") & _members(tl.random),
    "triton.language.extra": frozenset(),
    "triton.language.extra.libdevice": _members(libdevice),
    "triton.language.extra.cuda": _members(cuda),
    "triton.language.extra.cuda.libdevice": _members(cuda.libdevice),
    "triton.tools": frozenset(),
    "triton.tools.tensor_descriptor": _words("TensorDescriptor"),
    "triton.runtime": _words("driver"),
    "formalera": _words("implements shapes"),
    "math": _members(math),
    "numpy": _words("pi e inf sqrt prod ceil floor log log2 exp __version__"),
    "numpy.random": _words("seed"),
    "random": _words("seed"),
    "sys": _words("exit"),
    "packaging": frozenset(),
    "packaging.version": _words("parse Version"),
    "einops": _words("rearrange repeat reduce einsum"),
    "einops.layers": frozenset(),
    "einops.layers.torch": _words("Rearrange Reduce"),
    "enum": _words("Enum IntEnum StrEnum auto unique"),
    "contextlib": _words("nullcontext suppress"),
    "typing": frozenset(typing.__all__) - _words("get_type_hints ForwardRef get_args get_origin"),
    "functools": _words("reduce partial lru_cache cache"),
    "itertools": _words("product chain repeat accumulate permutations combinations"),
    "operator": _words("add sub mul floordiv truediv"),
    "collections": _words("OrderedDict defaultdict namedtuple Counter"),
    "collections.abc": _words("Callable Iterable Mapping Sequence"),
    "numbers": _words("Integral Number Real"),
    "logging": _words("getLogger debug info warning error critical DEBUG INFO WARNING ERROR CRITICAL"),
    "warnings": _words("warn filterwarnings simplefilter"),
    "dataclasses": _words("dataclass field"),
    "__future__": _words("annotations"),
    **dict.fromkeys(
        _words("os traceback time unittest argparse torch.testing triton.testing numpy.testing"), frozenset()
    ),
}
# What a test that runs on import may name besides. It is dropped, so these only have to leave nothing behind.
TOOLS: dict[str, frozenset[str]] = {
    "time": _words("time perf_counter monotonic time_ns perf_counter_ns sleep"),
    "random": _words("random randint randrange uniform choice sample shuffle"),
    "torch": _words("from_numpy set_printoptions"),
    "torch.cuda": _words("Event reset_peak_memory_stats"),
    "traceback": _words("print_exc format_exc"),
    "torch.testing": _words("assert_close assert_allclose"),
    "triton.testing": _words("do_bench do_bench_cudagraph assert_close"),
    "numpy": _words("array asarray arange zeros ones abs max min mean median std sum allclose float16 float32 float64"),
    "numpy.random": _words("rand randn randint uniform normal"),
    "numpy.testing": _words("assert_allclose assert_array_equal assert_array_almost_equal"),
}

# The variables that a rollout may set, with their values. None changes what is computed.
VARIABLES = {
    "CUDA_VISIBLE_DEVICES": r"\d+(,\d+)*",
    **dict.fromkeys(("TRITON_INTERPRET", "TRITON_DEBUG"), "0"),
    **dict.fromkeys(("TRITON_PRINT_AUTOTUNING", "TRITON_ALWAYS_COMPILE", "TRITON_CACHE_AUTOTUNING"), "[01]"),
    **dict.fromkeys(("CUDA_LAUNCH_BLOCKING", "TORCH_USE_CUDA_DSA"), "[01]"),
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "MAX_JOBS", "PYTHONHASHSEED"), r"\d+"),
    **dict.fromkeys(("TRITON_CACHE_DIR", "CUDA_HOME", "CUDA_DEVICE_ORDER", "TORCH_CUDA_ARCH_LIST"), r"[\w ./;+~-]+"),
    **dict.fromkeys(("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "CUBLAS_WORKSPACE_CONFIG"), r"[\w:,.]+"),
    **dict.fromkeys(("TOKENIZERS_PARALLELISM", "KMP_DUPLICATE_LIB_OK"), "(?i:true|false)"),
    "TF_CPP_MIN_LOG_LEVEL": "[0-3]",
    "CUDA_MODULE_LOADING": "LAZY|EAGER",
}
# Any other is taken to be unset. These are set on many a machine with a GPU, and so would tell it from a sandbox.
SET_BY_MACHINES = re.compile(
    r"_|.*(PATH|HOME|DIR|PWD|USER|NAME|HOST|PORT|ADDR|PROXY|TOKEN|RANK|WORLD_SIZE|NUM_THREADS|VERSION)|"
    r"SHELL|SHLVL|TERM|TZ|TMP|TEMP|LANG|LANGUAGE|DISPLAY|EDITOR|MAIL|CI|CC|CXX|CONTAINER|"
    r"(CUDA|CUDNN|CUBLAS|NV|NCCL|TORCH|PYTORCH|PYTHON|PYTEST|TRITON_(?!(INTERPRET|DEBUG)$)|FORMALERA).*|"
    r"(LD|LC|LS|XDG|SSH|OMP|MKL|OPENBLAS|HOMEBREW|KMP|MALLOC|CONDA|VIRTUAL|PIP|UV|SLURM|PBS|OMPI|PMI|RAY|KUBERNETES|MODAL|HF|VLLM)_.*",
    re.IGNORECASE,
)
# The flags that it may set: to anything, or to this value alone. Without cuDNN, a convolution has another layout.
FLAGS: dict[str, object] = {
    **dict.fromkeys(f"torch.backends.cudnn.{name}" for name in ("benchmark", "deterministic", "allow_tf32")),
    **dict.fromkeys(f"torch.backends.cuda.matmul.allow_{n}_reduced_precision_reduction" for n in ("fp16", "bf16")),
    **dict.fromkeys(f"torch.backends.cuda.matmul.{name}" for name in ("allow_tf32", "fp32_precision")),
    "torch.backends.cudnn.enabled": True,
}
# Members that `forms` admits in one form only, which this says. The screen follows their names as it does a module's.
RESTRICTED = {
    **dict.fromkeys(
        ("os.environ", "os.environ.get", "os.environ.setdefault", "os.getenv"),
        "to get a variable of the rollout's own by its name, or to set a harmless one to a constant",
    ),
    **dict.fromkeys((f"torch.cuda.nvtx.{name}" for name in ("range_push", "range_pop", "mark")), "as a statement"),
    **dict.fromkeys(("sys.stdout", "sys.stderr"), "as the stream of `print` or `logging.basicConfig`"),
    "torch.cuda.nvtx.range": "with one argument",
    "functools.wraps": "as `@wraps(f)`, right above a `def`",
    "contextlib.contextmanager": "right above a `def`",
    "logging.basicConfig": "with `level`, `format`, `datefmt`, `force` and `stream`",
    "torch.set_float32_matmul_precision": "in a call",
    "torch.ops": "for an operator of the rollout's own",
}
_NAMESPACES = {schema.name.partition("::")[0] for schema in torch._C._jit_get_all_schemas()}.union(dir(torch.ops))
_NAMESPACES.update(dir(type(torch.ops)), vars(torch.ops), ("inductor", "triton"))
_OF_TESTS = ("torch.testing", "triton.testing", "unittest.")
SCRIPT_ADVICE = 'put tests under `if __name__ == "__main__":`'


def is_free_namespace(name: str) -> bool:
    """Whether operators of the rollout's own may go by it."""
    return name not in _NAMESPACES and not name.startswith("_")


def is_tool(module: str, name: str) -> bool:
    return name in TOOLS.get(module, ())


def is_missing(module: str, name: str) -> bool:
    """Whether this part of the kernel language has no such member at all."""
    return module.startswith("triton.language") and not hasattr(sys.modules[module], name)


def absences(missing: Mapping[str, int]) -> str:
    """Of what the kernel language lacks, by its lines. Much of that is in libdevice."""
    elsewhere = [
        name for name in dict.fromkeys(path.rpartition(".")[2] for path in missing) if hasattr(libdevice, name)
    ]
    places = ", ".join(f"{path} (line {line})" for path, line in missing.items())
    return f"Triton has no {places}" + f"; triton.language.extra.libdevice has {', '.join(elsewhere)}" * bool(elsewhere)


def complaint(module: str, name: str) -> str:
    """Of a member that may not be named. Models often invent one."""
    path, home = f"{module}.{name}", sys.modules.get(module)
    if path.startswith(_OF_TESTS) or is_tool(module, name):
        return f"`{path}` is not allowed; {SCRIPT_ADVICE}"
    if module in ("torch", "triton") and name not in dir(home) and name not in getattr(home, "_lazy_modules", ()):
        return f"`{path}` does not exist{suggestion(name, MODULES[module])}"
    return f"`{path}` is not allowed"


BUILTINS = _words("""
    abs all any bin bool callable classmethod complex dict divmod enumerate filter float format frozenset getattr
    hasattr int isinstance issubclass iter len list map max min next object pow print property range repr reversed
    round set slice sorted staticmethod str sum super tuple type zip Ellipsis NotImplemented
""") | {name for name, value in vars(builtins).items() if isinstance(value, type) and issubclass(value, Exception)}
WITHHELD = frozenset(vars(builtins)) - BUILTINS

# The special methods that a class may define. Few of them may be named as attributes.
SPECIAL_METHODS = _words("__init__ __post_init__ __call__ __repr__ __str__ __len__ __getitem__ __enter__ __exit__")
SPECIAL_NAMES = _words("__all__ __constants__ __doc__ __version__ __author__")

# An attribute is either one of these, or a name of the rollout's own: one that no object in `_LIBRARY` has.
ATTRIBUTES = (
    _public(torch.Tensor, torch.dtype, torch.device, torch.Size, nn.Module, nn.Module(), nn.Sequential)
    | _public(tl.tensor, tl.dtype, tl.constexpr, dict, list, set, str, int, float, itertools.chain)
    | _words("__init__ __name__ kwargs num_warps num_stages num_ctas all_kwargs configs")
    | _words("debug info warning error critical exception setLevel")
    | _words("register_fake register_autograd define impl default")
).difference(_of_kind(tl.dtype, list)) - _words("""
    is_meta is_shared const_data_ptr storage untyped_storage storage_type as_subclass
    share_memory share_memory_ compile module_load format_map
""")


def _library_instances() -> Iterable[object]:
    @triton.jit  # type: ignore[untyped-decorator]
    def kernel(n: int) -> None:
        pass

    # Instances, where a class does not show all the attributes.
    tuner = triton.autotune([triton.Config({})], [])(kernel)
    heuristics = autotuner.Heuristics(kernel, ["n"], {})
    return kernel, heuristics, tuner, jit.ConstexprFunction, functools.cache(len), logging.getLogger(), tl.dtype


# Attributes that lead to the interpreter's or the tracer's insides, on whatever object.
NEVER = (
    _public(types.FrameType, types.TracebackType, types.CodeType, types.GeneratorType, types.CoroutineType)
    | _public(types.AsyncGeneratorType)
    | _words("mro get_capture_scope used_global_vals raw_src is_meta")
) - _words("clear close send replace")
_LIBRARY = (
    *_library_instances(),
    *(torch.Tensor, nn.Module(), torch.SymInt, torch.Generator, functools.partial, collections.OrderedDict),
)
_OF_ARRAYS = _words("dump tofile ctypes")  # `Tensor.numpy()` leads to these, which reach files and raw memory.
LIBRARY_ATTRIBUTES = frozenset(name for owner in _LIBRARY for name in dir(owner)) | _words("node obj") | _OF_ARRAYS
# No kernel can use these, so even their private attributes are left to the checks as the code runs.
_ON_THE_HOST = (
    *(contextlib.contextmanager(iter)(()), torch.profiler.record_function, torch.library.Library, CustomOpDef),
    *(torch.ops.aten.relu, torch.ops.aten.relu.default),
)
_GUARDED = LIBRARY_ATTRIBUTES.union(
    *map(dir, _ON_THE_HOST),
    _words("m ns kind dispatch_key _op_impls _op_defs _registration_handles"),  # Of a Library's instance,
    _words("_lib _abstract_fn _backend_fns _disabled_kernel _init_fn _opoverload _torch_dispatch_fns"),  # and an op's.
)
# What these do outlasts a test that calls them.
LASTING = _words(
    "sys.exit triton.set_allocator torch.cuda.set_device warnings.simplefilter warnings.filterwarnings"
) | {f"torch.library.{name}" for name in MODULES["torch.library"] - {"wrap_triton"}}
SETTABLE = ("data", "grad", "requires_grad")  # Of a tensor.


def is_guarded(name: str) -> bool:
    """Whether the screen lets this attribute through in the hope that its owner is the rollout's."""
    return name in ("__init__", "__name__") or (name in _GUARDED and name not in ATTRIBUTES)


def starts_no_guarded_name(start: str) -> bool:
    names = (*NEVER, *_GUARDED - ATTRIBUTES, "format")
    return start[:1].isalpha() and not any(name.startswith(start) for name in names)
