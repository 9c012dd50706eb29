"""liger-kernel's RMSNorm, as installed."""

from liger_kernel.ops.rms_norm import LigerRMSNormFunction

import formalera

node = formalera.implements("Qwen/Qwen3.8-27B@1.0:layers[*].input_norm")


@node
def liger_gemma(x, w):
    """PROVED: offset 1, with every step in float32."""
    return LigerRMSNormFunction.apply(x, w, 1e-6, 1.0, "gemma")


@node
def liger_without_offset(x, w):
    """COUNTEREXAMPLE at T=1: offset 0 scales by w."""
    return LigerRMSNormFunction.apply(x, w, 1e-6, 0.0, "gemma")
