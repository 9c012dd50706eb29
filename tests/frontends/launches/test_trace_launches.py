"""Launches, autotuning, kernel capture and the compile check."""

import pytest
import torch
import triton
import triton.language as tl
from hosting import N, T, argument, copy, halt_of, only_plan, signature
from triton.language.extra import libdevice

from formalera.domains.core.dtypes import F32, I64
from formalera.domains.terms import ONE, ZERO
from formalera.engine.ir.plan import Builtin, Compute, Function, Parameter, View
from formalera.frontends import trace

SCALE = tl.constexpr(2.5)
PLAIN = 3


def configs(*blocks, **options):
    return [triton.Config({"BLOCK": block}, **options) for block in blocks]


def launching(kernel):
    def host(x):
        y = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](x, y, x.shape[-1])
        return y

    return host


def blocks(plan):
    return [variant.arguments[3] for variant in plan.steps[-1].variants]


def test_a_launch_has_its_grid_arguments_defaults_and_line():
    (launch,) = only_plan(launching(copy)).steps
    (variant,) = launch.variants
    assert variant.grid == ((T + 15) // 16, ONE, ONE)
    assert variant.arguments == (View("x", ZERO, (T,), (ONE,)), View("y", ZERO, (T,), (ONE,)), T, 16)
    assert launch.location.text.startswith("kernel[lambda meta")


def test_a_warm_up_launches_nothing():
    assert only_plan(lambda x: copy.warmup(x, torch.float32, 8, grid=(1,))).steps == ()


def test_each_config_is_a_variant_with_its_own_heuristics():
    inner = triton.heuristics({"n": lambda args: 2 * args["BLOCK"]})(copy)
    tuned = triton.autotune(configs(16, 32), key=[], reset_to_zero=["target"], restore_value=["source"])(inner)
    (launch,) = only_plan(lambda x: tuned[(1,)](x, torch.empty_like(x))).steps
    assert [variant.arguments[2:] for variant in launch.variants] == [(32, 16), (64, 32)]
    assert launch.variants[1].label.startswith("BLOCK=32, num_warps=4")
    assert (launch.zeroed, launch.restored) == ({"temporary"}, {"x"})


@pytest.mark.parametrize(("key", "kept"), [(["n"], {32, 64}), ([], {16, 32, 64})])
def test_pruning_counts_only_if_it_reads_nothing_but_the_key(key, kept):
    def prune(configs, arguments, **keywords):
        return [config for config in configs if config.kwargs["BLOCK"] > 16 or arguments["n"] > 5000]

    tuned = triton.autotune(configs(16, 32, 64), key=key, prune_configs_by={"early_config_prune": prune})(copy)
    assert set(blocks(only_plan(launching(tuned), signature(T, N)))) == kept


def test_a_hook_that_zeroes_the_output_runs_before_every_trial():
    tuned = triton.autotune(configs(16, 32, pre_hook=lambda args: args["target"].zero_()), key=["n"])(copy)
    fill, launch = only_plan(launching(tuned)).steps
    assert isinstance(fill, Compute) and fill.formula is ZERO
    assert launch.restored == {"y"}


@pytest.mark.parametrize(
    "options",
    [
        {"configs": configs(16) + configs(32, pre_hook=lambda args: args["target"].zero_())},
        {"configs": configs(16, 32, pre_hook=lambda args: args["target"].add_(1))},
        {"configs": configs(16, 32), "pre_hook": lambda args, reset_only=False: None},
    ],
)
def test_other_hooks_are_unsupported(options):
    assert halt_of(launching(triton.autotune(key=["n"], **options)(copy))).kind == "unsupported"


def test_what_only_a_real_launch_knows_is_unsupported():
    tuned = triton.autotune(configs(16, 32), key=["n"])(copy)
    assert halt_of(lambda x: tuned[(1,)](x, x, 8) and tuned.best_config).kind == "unsupported"
    assert halt_of(lambda x: copy[(1,)](x, x, 8).n_regs).kind == "unsupported"


@triton.jit
def small_only(source, target, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 32)
    copy(source, target, n, BLOCK)


def test_a_config_that_fails_a_static_assert_is_dropped_unless_all_do():
    assert set(blocks(only_plan(launching(triton.autotune(configs(16, 64), key=[])(small_only)), signature(8)))) == {16}
    halt = halt_of(launching(triton.autotune(configs(64, 128), key=[])(small_only)))
    assert (halt.kind, halt.location.text) == ("contract", "tl.static_assert(BLOCK <= 32)")


def test_a_compile_error_is_raised_in_the_wrapper_and_reported_even_if_caught(capsys):
    def host(x):
        try:
            small_only[(1,)](x, x, 8, 24)
        except triton.CompilationError:
            print("caught")
        return x.clone()

    halt = halt_of(host)
    assert "caught" in capsys.readouterr().out and halt.kind == "contract" and "power of 2" in halt.message
    assert halt.location.file.endswith("hosting.py") and "tl.arange" in halt.location.text


@triton.jit
def reads_a_plain_global(target):
    tl.store(target, PLAIN)


@pytest.mark.parametrize(
    "host",
    [
        lambda x: reads_a_plain_global[(1,)](x),
        lambda x: copy[(1,)](x, x),
        lambda x: copy[(1,)](x, x, 8, num_wraps=4),
        lambda x: copy[(1,)](x, x, 8, num_warps=3),
        lambda x: copy[(len(x) / 2,)](x, x, 8),
    ],
)
def test_a_launch_that_triton_would_refuse_breaks_the_contract(host):
    assert halt_of(host, signature()).kind == "contract"


@triton.jit
def load(pointer):
    return tl.load(pointer) * SCALE


@triton.jit(do_not_specialize=["n"])
def names_things(source, n: tl.int64, APPLY: tl.constexpr):
    value = libdevice.rsqrt(tl.math.exp(load(source))).to(tl.float32)
    tl.store(source, tl.maximum(APPLY(source), value, tl.PropagateNan.ALL) + min(n, 3) + float("inf"))


def test_globals_are_resolved_by_dotted_path_with_the_real_builtins():
    plan = only_plan(lambda x: names_things[(1,)](x, min(len(x), float("inf") > 0 and 9), load))
    kernel = plan.kernels["names_things"]
    assert kernel.source.startswith("def names_things(")
    assert kernel.line == names_things.fn.__code__.co_firstlineno + 1
    assert kernel.parameters[1:] == (Parameter("n", dtype=I64, specialised=False), Parameter("APPLY", constexpr=True))
    assert kernel.globals.items() >= {
        ("libdevice.rsqrt", Builtin("libdevice.rsqrt")),
        ("tl.math.exp", Builtin("tl.exp")),
        ("tl.PropagateNan.ALL", Builtin("tl.PropagateNan.ALL")),
        ("tl.float32", F32),
        ("min", Builtin("python.min")),
        ("float", Builtin("python.float")),
        ("load", Function("load")),
    }
    assert argument(plan) == Function("load")
    assert plan.kernels["load"].globals["SCALE"] == 2.5


@pytest.mark.parametrize(("impostor", "seen"), [(load, Function("load")), (tl.load, Builtin("tl.load"))])
def test_a_builtin_is_known_by_identity_and_not_by_name(monkeypatch, impostor, seen):
    @triton.jit
    def kernel(source):
        tl.store(source, tl.sum(source))

    monkeypatch.setattr(tl, "sum", impostor)
    assert only_plan(lambda x: kernel[(1,)](x)).kernels["kernel"].globals["tl.sum"] == seen


def test_a_global_that_follows_the_sizes_is_state():
    def host(x):
        global SCALE
        SCALE = tl.constexpr(1.5 if len(x) > 4 else 2.5)
        names_things[(1,)](x, 2, load)

    first, second, *_ = trace(host, signature()).plans
    assert first.halt is None and second.halt.kind == "contract"


@triton.jit
def takes_halves(target: tl.pointer_type(tl.float16), value):
    tl.store(target, value)


def test_an_argument_that_triton_would_reinterpret_is_unsupported():
    assert only_plan(lambda x: takes_halves[(1,)](x.half(), 2)).steps
    assert halt_of(lambda x: takes_halves[(1,)](x, 2)).kind == "unsupported"
    assert halt_of(lambda x: takes_halves[(1,)](x.half(), tl.constexpr(2))).kind == "unsupported"
    assert halt_of(lambda x: copy[(1,)](triton.reinterpret(x, tl.int32), x, 8)).kind == "unsupported"
