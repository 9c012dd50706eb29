"""Verifies the kernels that an LLM wrote in Laurawly/kernelagent-artifacts, each against its KernelBench problem.

    python benchmarks/llm_pairs.py PATH [--timeout SECONDS] [--only WORD ...]

It takes every pair of levels 1 and 2, at the problem's own sizes. Most of the kernels were written for bfloat16, so
the inputs and parameters are cast to it, except for those that refuse it or always return float32. Each
`kernel_function` is called with the inputs, the parameters and the settings below; nothing in it is changed.
"""

import os
import tempfile
from collections import Counter
from pathlib import Path

from common import RESULTS, new_parser, table

import formalera

IN_FLOAT32 = {"L1/100", "L2/29", "L2/98"}
EVERYTHING = "*inputs, *self.parameters()"
ARGUMENTS = {
    "L2/9": f"{EVERYTHING}, self.subtract_value, self.multiply_value",
    "L2/22": f"{EVERYTHING}, self.scale_factor, self.clamp_min, self.clamp_max",
    "L2/48": "*inputs, self.conv.weight, self.conv.bias, self.scaling_factor, self.bias",
    "L2/53": f"{EVERYTHING}, self.scaling_factor, self.hardtanh.min_val, self.hardtanh.max_val",
    "L2/63": f"{EVERYTHING}, self.divisor",
    "L2/70": f"{EVERYTHING}, self.scaling_factor",
    "L2/76": "*inputs, self.gemm.weight, self.bias",
    "L2/80": f"{EVERYTHING}, self.max_dim",
    "L2/97": "*inputs, *self.matmul.parameters(), *self.bn.parameters(), self.bn.running_mean, self.bn.running_var, "
    "self.bn.eps, self.bn.momentum, self.bias, self.divide_value",
    "L2/98": f"{EVERYTHING}, self.avg_pool.kernel_size[0], self.scale_factor",
}
ADAPTER = """\
import sys

import torch

sys.path.insert(0, {folder!r})
for name in ("original", "kernel_code"):
    sys.modules.pop(name, None)

import original
from kernel_code import kernel_function

get_init_inputs = original.get_init_inputs


def get_inputs():
    return [x.to(torch.{dtype}) if torch.is_tensor(x) else x for x in original.get_inputs()]


class Model(original.Model):
    def __init__(self, *settings):
        super().__init__(*settings)
        self.to(torch.{dtype})


class ModelNew(Model):
    def forward(self, *inputs):
        return kernel_function({arguments})
"""


def verdict(folder, timeout):
    key = f"{folder.parent.name}/{folder.name.partition('_')[0]}"
    adapter = Path(f"{key.replace('/', '_')}.py")
    dtype = "float32" if key in IN_FLOAT32 else "bfloat16"
    adapter.write_text(ADAPTER.format(folder=str(folder), dtype=dtype, arguments=ARGUMENTS.get(key, EVERYTHING)))
    return formalera.verify(adapter, reference=adapter, timeout=timeout, jobs=1, no_cache=True, bounded=True)


def main():
    parser = new_parser(__doc__)
    parser.add_argument("path", type=lambda text: Path(text).resolve())
    parser.add_argument("--timeout", type=float, default=120.0, metavar="SECONDS")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="pairs whose path has one of these")
    parser.add_argument("--keep", metavar="FOLDER", help="work there, so that `formalera explain` finds the findings")
    options = parser.parse_args()
    folders = sorted(file.parent for file in options.path.glob("L[12]/*/kernel_code.py"))
    if not folders:
        parser.error(f"{options.path} has no L1/*/kernel_code.py")
    counts = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        os.makedirs(options.keep or scratch, exist_ok=True)
        os.chdir(options.keep or scratch)
        for folder in (folder for folder in folders if any(word in str(folder) for word in options.only)):
            report = verdict(folder, options.timeout)
            counts[report.level or report.result] += 1
            name = f"{folder.parent.name}/{folder.name[:50]}"
            print(f"{name:54}{report.level or report.result:8}{report.seconds:6.1f} s", flush=True)
            found = [f"{f.id} {f.kind}, line {f.line}: {f.message}" for f in report.findings]
            for line in filter(None, [*found, report.reason, *(a for a in report.assumptions if "warning" in a)]):
                print(f"    {line.replace(f'{folder}{os.sep}', '')}", flush=True)
    decided = counts.total() - counts["UNKNOWN"]
    share = f"{decided} ({decided / max(counts.total(), 1):.0%})"
    print(table(("Pairs", *RESULTS, "Decided"), [(counts.total(), *(counts[result] for result in RESULTS), share)]))


if __name__ == "__main__":
    main()
