import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, OUT, N, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + i, mask=i < N)
    tl.store(OUT + i, scale * x + 1, mask=i < N)


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out, n = torch.empty_like(x), x.numel()
        if ctx.needs_input_grad[0] and not torch.is_inference_mode_enabled():
            ctx.save_for_backward(x)
        kernel[(triton.cdiv(n, 1024),)](x, out, n, 2.0, BLOCK=1024)
        return out

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def run(x):
    return Affine.apply(x)


def reference(x):
    return 2 * x + 1
