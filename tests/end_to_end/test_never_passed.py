"""Each of these is wrong in a way that is hard to show. UNKNOWN will do, but PASSED never."""

import inspect

import pytest
from corpus import never_passed
from corpus.tasks import TASKS

from formalera import frontends
from formalera.engine.judge import judge
from formalera.frontends import BUILDS

WRAPPERS = [f for _, f in inspect.getmembers(never_passed, inspect.isfunction) if f.__doc__]


@pytest.mark.parametrize("wrapper", WRAPPERS, ids=lambda wrapper: wrapper.__name__)
def test_a_wrong_kernel_does_not_pass(wrapper):
    spec = TASKS[wrapper.__doc__.partition(":")[0]].spec
    trace = frontends.trace(wrapper, spec.signature)
    assert not any(plan.halt for plan in trace.plans), "the case should reach the engine"
    verdict = judge(trace, spec.signature, None if wrapper.__name__.startswith("nospec") else spec, BUILDS)
    assert verdict.result != "PASSED"
