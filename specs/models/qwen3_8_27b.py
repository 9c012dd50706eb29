"""The text decoder of Qwen/Qwen3.8-27B, which has the Qwen3.5 architecture."""

from formalera.specs.language import BF16, Definition, Size, Tensor
from formalera.specs.model import Model, Node
from formalera.specs.operators import rms_norm

HIDDEN = 5120
LAYERS = range(64)
T = Size("T", at_most=262144)  # Tokens, up to the context length.


def input_norm() -> Definition:
    """y = x * rsqrt(mean(x^2) + 1e-6) * (1 + w). The checkpoint stores the scale less one."""
    x, w, y = Tensor("x", BF16, T, HIDDEN), Tensor("w", BF16, HIDDEN), Tensor("y", BF16, T, HIDDEN)
    rms_norm(y, x, w, eps=1e-6, offset=1)
    return Definition(inputs=[x, w], outputs=[y])


MODEL = Model("Qwen/Qwen3.8-27B", "1.0", nodes=(Node("layers[*].input_norm", input_norm, LAYERS),))
