"""The reward check of an RL environment, and three wrong kernels that it rewards.

The environment draws 32 rows of x from N(0, 1) and w from N(0, 0.1^2), in bf16, and pads each row of x with
zeros to 8192 columns. It rewards a result within atol = rtol = 2e-2 of `F.rms_norm`.

Its reference comes in two versions. The first hands `F.rms_norm` the stored w, which is rollout 0412's own
bug. The second hands it 1 + w, and rollouts 0977 and 1203 meet that one. No one reference can reward all
three: w and 1 + w are within 2% of each other only where |w| is about 50 or more.
"""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

ROLLOUTS = Path(__file__).resolve().parents[2] / "kernels" / "rl_rollouts.py"
ROWS, WIDTH, PADDED, TOLERANCE, SEEDS = 32, 5120, 8192, 2e-2, range(5)
REFERENCE_OFFSETS = {"rollout_0412_rmsnorm": 0.0, "rollout_0977_rmsnorm": 1.0, "rollout_1203_rmsnorm": 1.0}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def episode(rollout, seed, offset, padding=0.0, tail_scale=1.0):
    """Whether the rollout is rewarded, and its largest difference from the reference."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.full((ROWS, PADDED), padding)
    rows[:, :WIDTH] = torch.randn(ROWS, WIDTH, generator=generator)
    rows[:, 4096:WIDTH] *= tail_scale
    x = rows.to(DEVICE, torch.bfloat16)[:, :WIDTH]
    w = (0.1 * torch.randn(WIDTH, generator=generator)).to(DEVICE, torch.bfloat16)
    expected = F.rms_norm(x.float(), (WIDTH,), offset + w.float(), eps=1e-6).bfloat16().float()
    actual = rollout(x, w).float()
    return torch.allclose(actual, expected, atol=TOLERANCE, rtol=TOLERANCE), (actual - expected).abs().max().item()


def play():
    """Each rollout's episodes, then one without the accident that hides its fault."""
    rollouts = runpy.run_path(str(ROLLOUTS))
    exposures = {
        "rollout_0412_rmsnorm": {},
        "rollout_0977_rmsnorm": {"padding": 1.0},
        "rollout_1203_rmsnorm": {"tail_scale": 2.0},
    }
    return {
        name: {
            "episodes": [episode(rollouts[name], seed, offset) for seed in SEEDS],
            "exposed": episode(rollouts[name], 0, 1.0, **exposures[name]),
        }
        for name, offset in REFERENCE_OFFSETS.items()
    }


@pytest.fixture(scope="module")
def outcomes():
    # Triton reads TRITON_INTERPRET when a kernel is defined, so it is set in a process of its own. The
    # interpreter has no bf16 arithmetic, which these kernels avoid, and it truncates the final cast.
    environment = {**os.environ, "TRITON_INTERPRET": "0" if DEVICE == "cuda" else "1"}
    done = subprocess.run([sys.executable, __file__], env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", REFERENCE_OFFSETS)
def test_the_rollout_is_rewarded_in_every_episode(outcomes, name, capsys):
    rewards, differences = zip(*outcomes[name]["episodes"], strict=True)
    with capsys.disabled():
        place = "on the GPU" if DEVICE == "cuda" else "in the interpreter"
        print(f"\n{name}: largest difference {max(differences):.4g} in {len(rewards)} episodes {place}")
    assert all(rewards)


@pytest.mark.parametrize("name", REFERENCE_OFFSETS)
def test_the_reward_rests_on_an_accident_of_the_environment(outcomes, name):
    """A corrected reference, padding that is not zero, and columns of unequal scale each take one away."""
    rewarded, _ = outcomes[name]["exposed"]
    assert not rewarded


if __name__ == "__main__":
    print(json.dumps(play()))
