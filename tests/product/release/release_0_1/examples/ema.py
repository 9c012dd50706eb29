# ema.py
from formalera.specs import layers
from formalera.specs.language import BF16, Definition, Index, Model, Node, Size, State, Tensor

T, WIDTH = Size("T", at_most=4096), 64


def moving_average():
    x, keep, y = (Tensor(name, BF16, T, WIDTH) for name in ("x", "keep", "y"))
    t, i = Index("t", T), Index("i", WIDTH)
    h = State("h", over=t)
    h[0, i] = 0
    h[t + 1, i] = keep[t, i] * h[t, i] + (1 - keep[t, i]) * x[t, i]
    y[t, i] = h[t + 1, i]
    return Definition(inputs=[x, keep], outputs=[y])


nodes = [
    Node("smooth", moving_average, "x -> h"),
    Node("norm", layers.rms_norm(T, WIDTH, eps=1e-6), "h -> y"),
]
MODEL = Model("ema", "1.0", nodes)
