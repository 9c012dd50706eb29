"""The shipped decoder's layers, one of each kind, beside transformers' with the same weights.

    python benchmarks/qwen3_8_layers.py [--tokens 70]

With a GPU the kernels run in bf16. Without one they run in Triton's interpreter, in float32, since its bf16 arithmetic
is wrong; that is slow. The yardstick is transformers in float32. Each layer takes a prompt, and then one more
token through its caches. It prints the largest gap as a share of the largest change that the layer makes.
"""

import argparse
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ["TRITON_INTERPRET"] = str(int(DEVICE == "cpu"))
sys.modules["fla"] = None  # Where it is installed, transformers would use its kernels for the yardstick.
sys.path[:0] = [str(Path(__file__).resolve().parents[1] / part) for part in ("", "kernels/qwen3_8")]

import decoder  # noqa: E402
import rope  # noqa: E402
import triton.language as tl  # noqa: E402
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen  # noqa: E402

if DEVICE == "cpu":  # The interpreter has no libdevice.
    rope.libdevice = SimpleNamespace(fast_cosf=lambda x: tl.cos(x), fast_sinf=lambda x: tl.sin(x))

DTYPE, TOLERANCE = (torch.bfloat16, 5e-2) if DEVICE == "cuda" else (torch.float32, 5e-3)
CONFIG = qwen.Qwen3_5TextConfig(
    hidden_size=5120,
    intermediate_size=17408,
    num_hidden_layers=4,
    layer_types=[*["linear_attention"] * 3, "full_attention"],
    num_attention_heads=24,
    num_key_value_heads=4,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=48,
    rope_parameters={
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
    attn_implementation="eager",
)
KEYS = {
    r"self_attn\.": "attn.",
    r"linear_attn\.": "deltanet.",
    r"layernorm": "norm",
    r"in_proj_(\w+)": r"\1_proj",
    r"conv1d": "conv",
    r"\.norm\.": ".gated_norm.",
    r"A_log": "decay.a_log",
    r"dt_bias": "decay.dt_bias",
    r"weight$": "w",
}


def key_of(name: str) -> str:
    """The spec's name for one of transformers' parameters."""
    for pattern, ours in KEYS.items():
        name = re.sub(pattern, ours, name)
    return name


@torch.no_grad()
def gaps(number: int, tokens: int) -> list[float]:
    torch.manual_seed(decoder.is_attention(number))
    with torch.device(DEVICE):
        real, angles = qwen.Qwen3_5DecoderLayer(CONFIG, number), qwen.Qwen3_5TextRotaryEmbedding(CONFIG)
        for parameter in real.parameters():
            scale = 0.3 if parameter.dim() == 1 else parameter.shape[-1] ** -0.5
            parameter.copy_((torch.randn_like(parameter) * scale).bfloat16())
        x, positions = torch.randn(tokens + 1, 5120).bfloat16().float(), torch.randint(0, 4096, (3, tokens + 1))
        mask = torch.full((tokens + 1, tokens + 1), -torch.inf).triu(1) if decoder.is_attention(number) else None
    expected = real(x[None], angles(x, positions[:, None]), mask)[0]
    weights = {f"layers[{number}].{key_of(name)}": p.squeeze().to(DTYPE) for name, p in real.named_parameters()}
    layers, errors = range(number, number + 1), []
    cache = decoder.new_cache(tokens + 1, DEVICE, layers, DTYPE)
    for part in slice(0, tokens), slice(tokens, None):
        cos, sin = rope.rotary(positions[:, part].contiguous())
        errors.append(
            decoder.through_layers(x[part].to(DTYPE), weights, cache, part.start, layers, cos, sin) - expected[part]
        )
    return [float(error.abs().max() / (expected - x).abs().max()) for error in errors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=70)
    tokens, found = parser.parse_args().tokens, []
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "Triton's interpreter", DTYPE)
    for number, kind in (0, "gated_deltanet"), (3, "gated_attention"):
        found += (pair := gaps(number, tokens))
        print(f"{kind:16} prompt {pair[0]:.1e}   next token {pair[1]:.1e}", flush=True)
    sys.exit(not all(gap < TOLERANCE for gap in found))


if __name__ == "__main__":
    main()
