"""Prints what each stage makes of mean.py, or of an edited copy: `python steps.py mean.py`.

docs/architecture.md explains the output. The modules that this imports are internal, and may change in any release.
"""

import sys
from pathlib import Path

from formalera import frontends
from formalera.domains.core.dtypes import F32
from formalera.domains.core.primitives import Loop
from formalera.domains.normal.form import Normaliser
from formalera.domains.terms import var
from formalera.domains.terms.printing import show
from formalera.engine.checks.outputs import OutputElement
from formalera.engine.ir.obligations import Obligation
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.prove.driver import analyses
from formalera.engine.prove.results import check_results

M, N = var("M"), var("N")
SIGNATURE = Signature((Buffer("x", F32, (M, N)),), (M, N), (M >= 2) & (M <= 1024) & (N >= 2) & (N <= 4096))


def print_plan(plan):
    print(f"region   {show(plan.region)}")
    for buffer in plan.buffers:
        print(f"buffer   {buffer.name}: {buffer.dtype}{list(buffer.sizes)}")
    for launch in plan.steps:
        print(f"launch   {launch.kernel}, grid {launch.variants[0].grid}")
        for argument in launch.variants[0].arguments:
            print(f"           {argument}")
    print(f"returns  {plan.outputs[0]}")


def print_block(block, indent=""):
    def named(*registers):
        return ", ".join(f"r{register.number}" for register in registers)

    for s in block:
        if isinstance(s, Loop):
            print(f"{indent}for {named(s.index)} in range({named(s.start, s.stop, s.step)}):")
            for c in s.carried:
                ends = f"starts as {named(c.initial)}, becomes {named(c.next)}, ends as {named(c.final)}"
                print(f"{indent}    {named(c.current)} carries `{c.name}`: {ends}")
            print_block(s.body, indent + "    ")
        else:
            result = f"{named(s.result)}: {s.result.dtype}{list(s.result.shape) or ''} = " if s.result else ""
            attribute = "" if s.attribute is None else f" {getattr(s.attribute, 'buffer', s.attribute)}"
            print(f"{indent}{result}{s.primitive.name}({named(*s.operands)}){attribute}")


def main(path):
    module = frontends.load_module(Path(path))
    spec = frontends.lower(module.reference, SIGNATURE, "reference").spec
    (plan,) = frontends.trace(module.mean, SIGNATURE).plans
    (analysis,) = analyses(plan, SIGNATURE, spec)
    print(f"spec     output{list(spec.outputs[0].indices)} = {show(spec.outputs[0].formula)}")
    print_plan(plan)
    print_block(analysis.stages[0].program)
    for access in analysis.accesses[0]:
        print(f"{access.kind} {access.buffer}")
        for field in "offset", "where", "coordinates", "value":
            print(f"  {field:12} {getattr(access, field)}")
    if not (results := analysis.obligations):
        y = OutputElement(analysis.facts, analysis.memory, plan.outputs[0], "output", None)
        print(f"normal   {Normaliser(spec.outputs[0].formula, y.facts).normalise(y.facts, y.value)}")
        results = [result for result in check_results(analysis) if isinstance(result, Obligation)]
    for obligation in results:
        print(f"code       {obligation.code}\nmessage    {obligation.message}")
        print(f"symptom    {type(obligation.symptom).__name__}\ncondition  {obligation.condition}")


if __name__ == "__main__":
    main(sys.argv[1])
