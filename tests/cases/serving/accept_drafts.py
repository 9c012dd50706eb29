import torch
import triton
import triton.language as tl


@triton.jit
def accept(DRAFT, TARGET, ENDS, O, MOST: tl.constexpr):
    b = tl.program_id(0)
    first = 0 if b == 0 else tl.load(ENDS + b - 1)
    rejected = False
    for place in range(tl.load(ENDS + b) - first):
        if not rejected:
            token = tl.load(TARGET + first + place)
            tl.store(O + b * MOST + place, token)
            if tl.load(DRAFT + first + place) != token:
                rejected = True


def run(draft, scores, cu):
    o = draft.new_full((len(cu) - 1, 3), -1)
    accept[(len(o),)](draft, scores.argmax(1).int(), cu[1:], o, MOST=3)
    return o


def reference(draft, scores, cu):
    target, counts = scores.argmax(-1).int(), cu.diff()
    columns, agreed = [], torch.ones_like(counts, dtype=torch.bool)
    for place in range(3):
        at = (cu[:-1] + place).clamp(max=len(draft) - 1)
        columns.append(torch.where(agreed & (place < counts), target[at], -1))
        agreed = agreed & (draft[at] == target[at])
    return torch.stack(columns, 1)
