"""State between calls: wherever it is kept it is found, and a cache that settles is none."""

import textwrap

import pytest
from hosting import T, argument, signature

from formalera.domains.terms import FALSE
from formalera.frontends import load_module, trace

HEAD = """
import collections, functools, io, itertools, logging, os, sys, time, types, warnings
from datetime import datetime
from time import perf_counter
import numpy, torch, triton
from hosting import copy
import helper
"""
HELPER = "count = 0\ndef tick():\n    global count\n    count += 1\n    return count\n"
CLASS = "class C:\n    n = 0\n"
# What the module defines, and what makes `calls` the number of this call.
COUNTERS = {
    "deep": ("S = {'a': [{'b': ([0],)}]}", "S['a'][0]['b'][0][0] += 1\ncalls = S['a'][0]['b'][0][0]"),
    "far": ("S = [0] * 999", "S[998] += 1\ncalls = S[998]"),
    "new global": ("", "globals()['made'] = calls = globals().get('made', 0) + 1"),
    "closure": (
        "def make(n=0):\n    def tick():\n        nonlocal n\n        n += 1\n        return n\n"
        "    return tick\nf = make()",
        "calls = f()",
    ),
    "default": ("def f(seen=[]):\n    seen.append(0)\n    return len(seen)", "calls = f()"),
    "function": ("", "run.n = calls = getattr(run, 'n', 0) + 1"),
    "class": (CLASS, "C.n = calls = C.n + 1"),
    "instance": (f"{CLASS}c = C()", "c.n = calls = c.n + 1"),
    "slots": ("class C:\n    __slots__ = 'n',\nc = C()\nc.n = 0", "c.n = calls = c.n + 1"),
    "namespace": ("c = types.SimpleNamespace(n=0)", "c.n = calls = c.n + 1"),
    "kernel": ("k = triton.jit(copy.fn)", "k.n = calls = getattr(k, 'n', 0) + 1"),
    "count": ("S = itertools.count(1)", "calls = next(S)"),
    "slice of a repeat": ("S = itertools.islice(itertools.repeat(0), 12)", "calls = next(S, 13)"),
    "generator": ("def g():\n    yield from range(1, 99)\nS = g()", "calls = next(S)"),
    "array": ("S = numpy.zeros(1)", "S[0] += 1\ncalls = S[0]"),
    "bytes": ("S = bytearray(1)", "S[0] += 1\ncalls = S[0]"),
    "buffer": ("S = io.StringIO()", "S.write('.')\ncalls = S.tell()"),
    "helper's function": ("", "calls = helper.tick()"),
    "helper's variable": ("", "import helper as h\nh.count = calls = h.count + 1"),
    "exec": ("S = {'n': 0}", "exec('n += 1', S)\ncalls = S['n']"),
    "exec in a helper": ("", "exec('h.count += 1', {'h': helper})\ncalls = helper.count"),
    "exec in a function's globals": (
        "S = {'n': 0}\nexec('def f(): return n', S)\nf = S.pop('f')\ndel S",
        "exec('n += 1', f.__globals__)\ncalls = f()",
    ),
    "exec in globals that the code does not name": (
        "S = {'n': 0}\nexec('def f(): return n', S)\nf = S.pop('f')\ndel S",
        "exec('n += 1', getattr(f, '__%s__' % ''.join(reversed('slabolg'))))\ncalls = f()",
    ),
    "function made by exec": (
        "S = {}",
        "if not S:\n    exec('n = 0\\ndef f():\\n global n\\n n += 1\\n return n', s := {})\n    S[0] = s['f']\n"
        "calls = S[0]()",
    ),
    "addresses": ("S = set()", "S.add(x.data_ptr())\ncalls = len(S)"),
}


def traced(tmp_path, top, body, most=1000, **options):
    (tmp_path / "helper.py").write_text(HELPER)
    (file := tmp_path / "host.py").write_text(f"{HEAD}{top}\ndef run(x):\n{textwrap.indent(body, '    ')}\n")
    return trace(load_module(file).run, signature(most=most), **options)


@pytest.mark.parametrize("name", COUNTERS)
def test_a_counter_is_followed_to_the_call_that_differs(name, tmp_path):
    top, tick = COUNTERS[name]
    stop, *plans = traced(tmp_path, top, f"{tick}\ncopy[(1,)](x, x, int(calls > 12))", most_calls=20).plans
    assert stop.halt.kind == "unsupported" and stop.halt.message.endswith("a later call may do something else")
    assert [(argument(plan), plan.circumstances.call) for plan in plans] == [(0, 1), (1, 13)]


def test_what_exec_leaves_in_a_new_dict_is_no_state(tmp_path):
    (plan,) = traced(tmp_path, "", "exec('n = 3', scope := {})\ncopy[(1,)](x, x, scope['n'])", most_calls=5).plans
    assert not plan.halt and argument(plan) == 3


def test_state_that_never_shows_is_named_with_its_line(tmp_path):
    stop, _ = traced(tmp_path, "S = [[0]]", "copy[(1,)](x, x, 1)\nS[0][0] += 1", most_calls=5).plans
    assert "`S`" in stop.halt.message and stop.halt.location.text == "S[0][0] += 1"


def test_the_state_is_left_as_it_was_found():
    seen = [0]

    def host(x):
        seen[0] += 1

    assert trace(host, signature(), most_calls=5).plans[0].halt and seen == [0]


HARMLESS = {
    "a table": ("S = {}", "S.setdefault(x.dtype, 4)"),
    "a table of blocks": ("S = {}", "S.setdefault(triton.next_power_of_2(len(x)), 4)"),
    "lru_cache": ("@functools.lru_cache\ndef f(dtype):\n    return 4", "f(x.dtype)"),
    "the latest shape": (CLASS, "C.n = tuple(x.shape)"),
    "a short warm-up": (CLASS, "C.n = min(C.n + 1, 2)"),
    "a log": ("log = logging.getLogger('state')", "log.warning('called')\nprint('called', file=sys.stderr)"),
    "a warning": ("", "warnings.warn('called')"),
    "a time that is shown": ("", "start = time.time()\nprint(f'{time.time() - start:.3f}', datetime.now())"),
    "a registration": (
        "done = False",
        "global done\nif not done:\n    torch.library.define(f'state::op{id(run)}', '() -> ()')\n    done = True",
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", HARMLESS)
def test_what_settles_is_not_state(name, tmp_path):
    top, body = HARMLESS[name]
    result = traced(tmp_path, top, f"{body}\ncopy[(1,)](x, x, len(x) > 3)", most=8)
    assert result.uncovered is FALSE and not any(plan.halt for plan in result.plans)


@pytest.mark.parametrize(
    ("body", "first", "then"),
    [
        ("wrong = S.setdefault(0, len(x) > 9) and len(x) <= 9", [10], 1),
        ("wrong = not S.setdefault(0, len(x) > 9) and len(x) > 9", [1], 10),
    ],
)
def test_a_cache_is_traced_as_other_sizes_leave_it(body, first, then, tmp_path):
    (wrong,) = filter(argument, traced(tmp_path, "S = {}", f"{body}\ncopy[(1,)](x, x, wrong)").plans)
    assert ([sizes[T.data] for sizes, _ in wrong.circumstances.earlier], wrong.example) == (first, {"T": then})


def installed(tmp_path, body):
    (folder := tmp_path / "site-packages").mkdir()
    return traced(folder, "S = {}", body)


def test_a_region_is_traced_once_from_each_state(tmp_path, capsys):
    body = "S.setdefault(0, 4)\nprint('late' if len(x) > 9 else 'early')\ncopy[(1,)](x, x, 0)"
    assert len(installed(tmp_path, body).plans) == 2
    assert capsys.readouterr().out.count("late") == 3  # The call, its repetition, and one with plain sizes.


def test_a_region_is_traced_again_once_a_package_has_other_state(tmp_path):
    body = "if len(x) > 9:\n    S[0] = 4\ncopy[(1,)](x, x, len(x) <= 9 and 0 in S)"
    (wrong,) = filter(argument, installed(tmp_path, body).plans)
    assert wrong.example == {"T": 1}


@pytest.mark.parametrize("reading", ["time.time()", "perf_counter()", "datetime.now().year", "os.getpid()"])
def test_the_clock_decides_nothing(reading, tmp_path):
    (plan,) = traced(tmp_path, "", f"copy[(1,)](x, x, {reading} > 0)").plans
    assert plan.halt.kind == "unsupported" and reading in plan.halt.location.text


def test_a_file_that_is_read_is_assumed_and_one_that_is_also_written_is_state(tmp_path):
    (file := tmp_path / "n.txt").write_text("4")
    read = f"with open({str(file)!r}) as f:\n    copy[(1,)](x, x, int(f.read()))\n"
    (plan,) = traced(tmp_path, "", read).plans
    assert (argument(plan), plan.assumptions) == (4, (f"the file {file} stays as it is",))
    (plan,) = traced(tmp_path, "", f"{read}open({str(file)!r}, 'w').close()").plans
    assert "reads and writes" in plan.halt.message and file.read_text() == "4"


def test_a_counter_in_the_environment_is_state(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", "0")
    body = "os.environ['CALLS'] = str(int(os.environ['CALLS']) + 1)"
    assert "later call" in traced(tmp_path, "", body, most_calls=0).plans[0].halt.message
