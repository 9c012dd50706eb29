"""What Inductor's wrappers call, in plain torch and Triton. Its own versions are C++, and need a GPU."""

import torch
import triton


class _Tuned:
    def __init__(self, tuner, grid):
        self.tuner, self.grid_source = tuner, grid

    def grid(self, arguments):
        scope = {"max": max, "min": min, **arguments}
        exec(self.grid_source, scope)
        return scope["grid"]

    def run(self, *args, stream):
        self.tuner[self.grid](*args)


def tuned(choices, grid, mutated):
    """Inductor's tuner tries each config on copies of the tensors that the kernel changes."""
    configs = [triton.Config(blocks, num_warps=warps) for blocks, warps in choices]
    return lambda kernel: _Tuned(triton.autotune(configs, key=[], restore_value=mutated)(kernel), grid)


def empty_strided_cuda(sizes, strides, dtype):
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cuda")


def reinterpret_tensor(tensor, sizes, strides, offset=0):
    return tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)


def assert_size_stride(tensor, sizes, strides, operation=None):
    assert tuple(tensor.shape) == tuple(sizes)
    assert all(ours == theirs or n <= 1 for n, ours, theirs in zip(sizes, tensor.stride(), strides, strict=True))


def assert_alignment(tensor, alignment, operation=None):
    assert tensor.storage_offset() * tensor.element_size() % alignment == 0


def copy_if_misaligned(tensor):
    return tensor.clone() if tensor.storage_offset() * tensor.element_size() % 16 else tensor


def get_raw_stream(device):
    return 0
