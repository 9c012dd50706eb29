"""Kernels with carried state, in many styles. `FAULT` plants one near miss in each."""

import triton
import triton.language as tl

NEG = tl.constexpr(float("-inf"))
LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def _sweep(acc, l, m, q, K, V, rows, lo, hi, T, scale, DIAGONAL: tl.constexpr, FAULT: tl.constexpr):
    d = tl.arange(0, 32)
    for start in range(lo, hi, 32):
        cols = start + tl.arange(0, 32)
        k = tl.load(K + cols[None, :] * 32 + d[:, None], mask=cols[None, :] < T, other=0.0)
        s = tl.dot(q, k)
        if DIAGONAL:
            s = tl.where(rows[:, None] >= cols[None, :], s, NEG)
        top = tl.maximum(m, tl.max(s, 1) * scale)
        p = tl.exp2(s * scale - top[:, None])
        fade = tl.exp2(m - top)
        l = l * fade + tl.sum(p, 1)
        v = tl.load(V + cols[:, None] * 32 + d[None, :], mask=cols[:, None] < T, other=0.0)
        acc = tl.dot(p.to(tl.float16), v, acc if FAULT and DIAGONAL else acc * fade[:, None])
        m = top
    return acc, l, m


@triton.jit
def two_stage_attention(Q, K, V, Out, T, scale, FAULT: tl.constexpr):
    first, base = tl.program_id(0) * 64, tl.program_id(1) * T * 32
    rows, d = first + tl.arange(0, 64), tl.arange(0, 32)
    at = base + rows[:, None] * 32 + d[None, :]
    q = tl.load(Q + at, mask=rows[:, None] < T, other=0.0)
    acc, l, m = tl.zeros([64, 32], tl.float32), tl.full([64], 1.0, tl.float32), tl.full([64], NEG, tl.float32)
    acc, l, m = _sweep(acc, l, m, q, K + base, V + base, rows, 0, first, T, scale * LOG2E, False, FAULT)
    acc, l, m = _sweep(acc, l, m, q, K + base, V + base, rows, first, first + 64, T, scale * LOG2E, True, FAULT)
    tl.store(Out + at, acc / l[:, None], mask=rows[:, None] < T)


@triton.jit
def pool_by_block_maxima(S, V, Out, N, FAULT: tl.constexpr):
    m, l, out = NEG, 0.0, 0.0
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        s = tl.load(S + i, mask=i < N, other=NEG)
        own = tl.max(s, 0)
        p = tl.exp(s - own)
        top = tl.maximum(m, own)
        old, new = tl.exp(m - top), tl.exp(own - top)
        total = old * l + new * tl.sum(p, 0)
        fresh = tl.sum(p * tl.load(V + i, mask=i < N, other=0.0), 0)
        out = out * (l * old / total) + fresh * ((1.0 if FAULT else new) / total)
        m, l = top, total
    tl.store(Out, out)


@triton.jit
def pool_by_logarithm(S, V, Out, N, FAULT: tl.constexpr):
    m, lse, acc = NEG, NEG, 0.0
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        s = tl.load(S + i, mask=i < N, other=NEG)
        top = tl.maximum(tl.max(s, 0), lse)
        p = tl.exp(s - top)
        acc = acc * tl.exp((lse if FAULT else m) - top) + tl.sum(p * tl.load(V + i, mask=i < N, other=0.0), 0)
        lse = top + tl.log(tl.exp(lse - top) + tl.sum(p, 0))
        m = top
    tl.store(Out, acc * tl.exp(m - lse))


@triton.jit
def pool_by_lanes(S, V, Out, N, FAULT: tl.constexpr):
    m, l, acc = tl.full([16], NEG, tl.float32), tl.zeros([16], tl.float32), tl.zeros([16], tl.float32)
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        s = tl.load(S + i, mask=i < N, other=NEG)
        top = tl.maximum(m, s)
        pivot = top if FAULT else tl.where(top == NEG, 0.0, top)
        fade, p = tl.exp(m - pivot), tl.exp(s - pivot)
        l, acc, m = l * fade + p, acc * fade + p * tl.load(V + i, mask=i < N, other=0.0), top
    weight = tl.exp(m - tl.max(m, 0))
    tl.store(Out, tl.sum(acc * weight, 0) / tl.sum(l * weight, 0))


@triton.jit
def pool_by_pages(S, V, Out, N, FAULT: tl.constexpr):
    m, l, acc = NEG, 0.0, 0.0
    for page in range(0, N, 64):
        for start in range(page, tl.minimum(page + (48 if FAULT else 64), N), 16):
            i = start + tl.arange(0, 16)
            s = tl.load(S + i, mask=i < N, other=NEG)
            top = tl.maximum(m, tl.max(s, 0))
            fade, p = tl.exp(m - top), tl.exp(s - top)
            l, acc = l * fade + tl.sum(p, 0), acc * fade + tl.sum(p * tl.load(V + i, mask=i < N, other=0.0), 0)
            m = top
    tl.store(Out, acc / l)


@triton.jit
def pool_with_guarded_sum(S, V, Out, N, FAULT: tl.constexpr):
    m, l, acc = NEG, 0.0, 0.0
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        s = tl.load(S + i, mask=i < N, other=NEG)
        top = tl.maximum(m, tl.max(s, 0))
        fade, p = tl.exp(m - top), tl.exp(s - top)
        l, acc = l * fade + tl.sum(p, 0), acc * fade + tl.sum(p * tl.load(V + i, mask=i < N, other=0.0), 0)
        m = top
    tl.store(Out, acc / tl.where(l == (1.0 if FAULT else 0.0), 2.0, l))


@triton.jit
def _merge_moments(mean_a, m2_a, n_a, mean_b, m2_b, n_b):
    n, gap = n_a + n_b, mean_b - mean_a
    share = tl.where(n == 0.0, 0.0, n_b / n)
    return mean_a + gap * share, m2_a + m2_b + gap * gap * n_a * share, n


@triton.jit
def _merge_as_equals(mean_a, m2_a, n_a, mean_b, m2_b, n_b):
    gap = mean_b - mean_a
    return mean_a + gap / 2, m2_a + m2_b + gap * gap * n_a / 2, n_a + n_b


@triton.jit
def variance_by_tree(X, Out, N, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    parts = (tl.load(X + i, mask=i < N, other=0.0), tl.zeros([64], tl.float32), tl.where(i < N, 1.0, 0.0))
    if FAULT:
        _, m2, n = tl.reduce(parts, 0, _merge_as_equals)
    else:
        _, m2, n = tl.reduce(parts, 0, _merge_moments)
    tl.store(Out, m2 / n)


@triton.jit
def variance_by_blocks(X, Out, N, FAULT: tl.constexpr):
    mean, m2, n = 0.0, 0.0, 0.0
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        x = tl.load(X + i, mask=i < N, other=0.0)
        count = tl.sum(tl.where(i < N, 1.0, 0.0), 0)
        own = tl.sum(x, 0) / count
        spread, gap = tl.sum(tl.where(i < N, (x - own) * (x - own), 0.0), 0), own - mean
        m2 += spread + gap * gap * n * (16.0 if FAULT else count) / (n + count)
        mean += gap * count / (n + count)
        n += count
    tl.store(Out, m2 / n)


@triton.jit
def variance_one_by_one(X, Out, N, FAULT: tl.constexpr):
    mean, m2 = 0.0, 0.0
    for i in range(N):
        x = tl.load(X + i)
        gap = x - mean
        mean += gap / (i + 1)
        m2 += gap * (gap if FAULT else x - mean)
    tl.store(Out, m2 / N)


@triton.jit
def compensated_sum(X, Out, N, FAULT: tl.constexpr):
    total, lost = tl.zeros([16], tl.float32), tl.zeros([16], tl.float32)
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        y = tl.load(X + i, mask=i < N, other=0.0) - lost
        bumped = total + y
        lost, total = (bumped - total) + y if FAULT else (bumped - total) - y, bumped
    tl.store(Out, tl.sum(total, 0))


@triton.jit
def _lesser_with_index(a, i, b, j):
    keep = (a < b) | ((a == b) & (i < j))
    return tl.where(keep, a, b), tl.where(keep, i, j)


@triton.jit
def argmin_by_lanes(X, Out, N, FAULT: tl.constexpr):
    best, at = tl.full([16], float("inf"), tl.float32), tl.zeros([16], tl.int32)
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        x = tl.load(X + i, mask=i < N, other=float("inf"))
        better = x <= best if FAULT else x < best
        best, at = tl.where(better, x, best), tl.where(better, i, at)
    tl.store(Out, tl.reduce((best, at), 0, _lesser_with_index)[1])


@triton.jit
def argmin_by_blocks(X, Out, N, FAULT: tl.constexpr):
    best, at = float("inf"), 0
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        x = tl.load(X + i, mask=i < N, other=float("inf"))
        low = tl.min(x, 0)
        at = tl.where(low <= best if FAULT else low < best, start + tl.argmin(x, 0), at)
        best = tl.minimum(best, low)
    tl.store(Out, at)


@triton.jit
def _compose(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


@triton.jit
def recurrence_by_scans(A, X, Out, N, FAULT: tl.constexpr):
    carry = 0.0
    for start in range(0, N, 16):
        lane = tl.arange(0, 16)
        i = start + lane
        a, x = tl.load(A + i, mask=i < N, other=1.0), tl.load(X + i, mask=i < N, other=0.0)
        scale, h = tl.associative_scan((a, x), 0, _compose)
        h += carry * (a if FAULT else scale)
        tl.store(Out + i, h, mask=i < N)
        carry = tl.sum(tl.where(lane == 15, h, 0.0), 0)


@triton.jit
def recurrence_in_turn(A, X, Out, N, FAULT: tl.constexpr):
    h = 0.0
    for i in range(N):
        a, x = tl.load(A + i), tl.load(X + i)
        h = a * (h + x) if FAULT else a * h + x
        tl.store(Out + i, h)


@triton.jit
def decay_by_chunks(G, X, Out, N, FAULT: tl.constexpr, CHUNK: tl.constexpr = 16):
    carry = 0.0
    for start in range(0, N, CHUNK):
        i = start + tl.arange(0, CHUNK)
        g, x = tl.load(G + i, mask=i < N, other=0.0), tl.load(X + i, mask=i < N, other=0.0)
        decay, whole = tl.cumsum(g, 0), tl.sum(g, 0)
        inside = tl.where(i[:, None] >= i[None, :], tl.exp(decay[:, None] - decay[None, :]), 0.0)
        tl.store(Out + i, tl.sum(inside * x[None, :], 1) + tl.exp(decay) * carry, mask=i < N)
        carry = carry * tl.exp(whole) + tl.sum(tl.exp(whole - decay + (g if FAULT else 0.0)) * x, 0)


@triton.jit
def running_product(X, Out, N, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    tl.store(Out + i, tl.cumprod(tl.load(X + i, mask=i < N, other=1.0), 0, reverse=FAULT), mask=i < N)


@triton.jit
def _times(a, b):
    return a * b


@triton.jit
def product_by_lanes(X, Out, N, FAULT: tl.constexpr):
    total = tl.full([16], 1.0, tl.float32)
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        total *= tl.load(X + i, mask=i < N, other=-1.0 if FAULT else 1.0)
    tl.store(Out, tl.reduce(total, 0, _times))


@triton.jit
def delta_rule(Q, K, V, G, Beta, Out, T, DK, DV, FAULT: tl.constexpr):
    b, dk, dv = tl.program_id(1), tl.arange(0, 16), tl.program_id(0) * 8 + tl.arange(0, 8)
    state = tl.zeros([16, 8], tl.float32)
    for t in range(T):
        row = b * T + t
        q, k = tl.load(Q + row * DK + dk, mask=dk < DK, other=0.0), tl.load(K + row * DK + dk, mask=dk < DK, other=0.0)
        v, decay = tl.load(V + row * DV + dv, mask=dv < DV, other=0.0), tl.exp(tl.load(G + row))
        if not FAULT:
            state *= decay
        state += k[:, None] * ((v - tl.sum(state * k[:, None], 0)) * tl.load(Beta + row))[None, :]
        if FAULT:
            state *= decay
        tl.store(Out + row * DV + dv, tl.sum(state * q[:, None], 0), mask=dv < DV)


@triton.jit
def persistent_matmul(A, B, C, M, N, K, FAULT: tl.constexpr):
    across = tl.cdiv(N, 32)
    for tile in range(tl.program_id(0), tl.cdiv(M, 32) * across, tl.num_programs(0) + FAULT):
        m, n = tile // across * 32 + tl.arange(0, 32), tile % across * 32 + tl.arange(0, 32)
        acc = tl.zeros([32, 32], tl.float32)
        for start in range(0, K, 16):
            k = start + tl.arange(0, 16)
            a = tl.load(A + m[:, None] * K + k[None, :], mask=(m[:, None] < M) & (k[None, :] < K), other=0.0)
            b = tl.load(B + k[:, None] * N + n[None, :], mask=(k[:, None] < K) & (n[None, :] < N), other=0.0)
            acc = tl.dot(a, b, acc)
        tl.store(C + m[:, None] * N + n[None, :], acc, mask=(m[:, None] < M) & (n[None, :] < N))


@triton.jit
def split_matmul(A, B, C, M, N, K, FAULT: tl.constexpr):
    row, column = tl.swizzle2d(tl.program_id(0), tl.program_id(1), tl.num_programs(0), tl.num_programs(1), 4)
    m, n = row * 32 + tl.arange(0, 32), column * 32 + tl.arange(0, 32)
    share = (K // 4) if FAULT else tl.cdiv(K, 4)
    acc, end = tl.zeros([32, 32], tl.float32), tl.minimum((tl.program_id(2) + 1) * share, K)
    for start in range(tl.program_id(2) * share, end, 16):
        k = start + tl.arange(0, 16)
        a = tl.load(A + m[:, None] * K + k[None, :], mask=(m[:, None] < M) & (k[None, :] < end), other=0.0)
        b = tl.load(B + k[:, None] * N + n[None, :], mask=(k[:, None] < end) & (n[None, :] < N), other=0.0)
        acc = tl.dot(a, b, acc)
    tl.atomic_add(C + m[:, None] * N + n[None, :], acc, mask=(m[:, None] < M) & (n[None, :] < N))


@triton.jit
def packed_attention(Q, K, V, Starts, Out, FAULT: tl.constexpr):
    begin, end = tl.load(Starts + tl.program_id(1)), tl.load(Starts + tl.program_id(1) + 1)
    first = begin + tl.program_id(0) * 16
    if first >= end:
        return
    rows, d = first + tl.arange(0, 16), tl.arange(0, 16)
    q = tl.load(Q + rows[:, None] * 16 + d[None, :], mask=rows[:, None] < end, other=0.0)
    acc, l, m = tl.zeros([16, 16], tl.float32), tl.zeros([16], tl.float32), tl.full([16], NEG, tl.float32)
    for start in range(0 if FAULT else begin, end, 16):
        cols = start + tl.arange(0, 16)
        k = tl.load(K + cols[None, :] * 16 + d[:, None], mask=cols[None, :] < end, other=0.0)
        s = tl.where(cols[None, :] < end, tl.dot(q, k), NEG)
        top = tl.maximum(m, tl.max(s, 1))
        p, fade = tl.exp(s - top[:, None]), tl.exp(m - top)
        v = tl.load(V + cols[:, None] * 16 + d[None, :], mask=cols[:, None] < end, other=0.0)
        acc, l, m = tl.dot(p, v, acc * fade[:, None]), l * fade + tl.sum(p, 1), top
    tl.store(Out + rows[:, None] * 16 + d[None, :], acc / l[:, None], mask=rows[:, None] < end)


@triton.jit
def unrolled_convolution(X, W, Out, C, N, FAULT: tl.constexpr):
    i, acc = tl.program_id(0) * 32 + tl.arange(0, 32), tl.zeros([32], tl.float32)
    for c in range(C):
        for tap in tl.static_range(3):
            at = i + tap - 1
            x = tl.load(X + c * N + at, mask=(at >= FAULT) & (at < N), other=0.0)
            acc += x * tl.load(W + c * 3 + tap)
    tl.store(Out + i, 2 / (1 + tl.exp(-2 * acc)) - 1, mask=i < N)


@triton.jit
def unrolled_pooling(X, Out, N, FAULT: tl.constexpr):
    i, best = tl.program_id(0) * 32 + tl.arange(0, 32), tl.full([32], NEG, tl.float32)
    for tap in tl.static_range(3):
        at = 2 * i + tap - 1
        best = tl.maximum(best, tl.load(X + at, mask=(at >= 0) & (at < 2 * N), other=0.0 if FAULT else NEG))
    tl.store(Out + i, tl.sigmoid(best), mask=i < N)


@triton.jit
def layer(X, W, Out, N, FAULT: tl.constexpr):
    i, acc = tl.program_id(0) * 32 + tl.arange(0, 32), tl.zeros([32], tl.float32)
    for start in range(0, N, 32):
        k = start + tl.arange(0, 32)
        w = tl.load(W + i[:, None] * N + k[None, :], mask=(i[:, None] < N) & (k[None, :] < N), other=0.0)
        acc += tl.sum(w * tl.load(X + k, mask=k < N, other=0.0)[None, :], 1)
    cubic = (0.044 if FAULT else 0.044715) * acc * acc * acc
    tl.store(Out + i, acc * tl.sigmoid(1.5957691216057308 * (acc + cubic)), mask=i < N)


@triton.jit
def variance_from_first(X, Out, N, FAULT: tl.constexpr):
    mean, m2, n = tl.zeros([16], tl.float32), tl.zeros([16], tl.float32), tl.zeros([16], tl.float32)
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        x = tl.load(X + i, mask=i < N, other=0.0)
        if start == 16 * FAULT:
            new_mean, new_m2, new_n = x, tl.zeros_like(x), tl.full([16], 1.0, tl.float32)
        else:
            new_n = n + 1
            new_mean = mean + tl.where(x == mean, 0.0, x - mean) / new_n
            new_m2 = m2 + (x - mean) * (x - new_mean)
        mean, m2, n = tl.where(i < N, new_mean, mean), tl.where(i < N, new_m2, m2), tl.where(i < N, new_n, n)
    tl.store(Out, tl.reduce((mean, m2, n), 0, _merge_moments)[1] / N)


@triton.jit
def count_by_lanes(X, Out, N, FAULT: tl.constexpr):
    count = tl.zeros([16], tl.int64)
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        x = tl.load(X + i, mask=i < N, other=1.0)
        count = tl.where(i < N + FAULT, count + (x > 0).to(tl.int64), count)
    tl.store(Out, tl.sum(count, 0))


@triton.jit
def halved_positions(X, Out, N, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    tl.store(Out + i, tl.load(X + (i.to(tl.float32) * (0.25 if FAULT else 0.5)).to(tl.int32), mask=i < N), mask=i < N)


@triton.jit
def dead_only_over_the_reals(X, Out, N, FAULT: tl.constexpr):
    total, lost = 0.0, 0.0
    for i in range(N):
        y = tl.load(X + i) - lost
        bumped = total + y
        lost, total = (bumped - total) - y, bumped
    tl.store(Out, tl.where(lost == 0, total, 0.0) if FAULT else total - lost)


@triton.jit
def argmax_of_computed(X, Out, N, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    x = tl.load(X + i, mask=i < N, other=NEG)
    score = tl.where(i < N, x * x, NEG)
    found = (score + 1e9) - 1e9 if FAULT else score
    tl.store(Out, tl.min(tl.where(found == tl.max(score, 0), i, 64), 0))


@triton.jit
def pool_with_stand_in(S, V, Out, N, FAULT: tl.constexpr):
    m, l, acc = NEG, 0.0, 0.0
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        s = tl.load(S + i, mask=i < N, other=0.0) + tl.where(i < N, 0.0, -120.0 if FAULT else -1e6)
        top = tl.maximum(m, tl.max(s, 0))
        fade, p = tl.exp(m - top), tl.exp(s - top)
        l, acc = l * fade + tl.sum(p, 0), acc * fade + tl.sum(p * tl.load(V + i, mask=i < N, other=0.0), 0)
        m = top
    tl.store(Out, acc / l)


@triton.jit
def block_with_stand_in(S, V, Out, N, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    s = tl.load(S + i, mask=i < N, other=-190.0 if FAULT else -1e9)
    p = tl.exp2((s - tl.max(s, 0)) * LOG2E)
    tl.store(Out, tl.sum(p * tl.load(V + i, mask=i < N, other=0.0), 0) / tl.sum(p, 0))


@triton.jit
def moving_average(X, Keep, Out, T, FAULT: tl.constexpr):
    i = tl.arange(0, 16)
    keep, fixed, learnt = tl.load(Keep + i), tl.zeros([16], tl.float32), tl.zeros([16], tl.float32)
    for t in range(T):
        x = tl.load(X + t * 16 + i)
        fixed = 0.75 * fixed + 0.25 * x
        learnt = keep * (learnt + (1 - keep) * x) if FAULT else keep * learnt + (1 - keep) * x
        tl.store(Out + t * 16 + i, fixed + learnt)


@triton.jit
def swapping_steps(X, Out, N, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    a = tl.load(X + i, mask=i < N, other=0.0)
    b = a + 1.0
    for step in range(3, 1 if FAULT else 0, -1):
        a, b = b, tl.maximum(a * b, step)
    tl.store(Out + i, b - a, mask=i < N)


@triton.jit
def rotated_sum(X, Out, N, FAULT: tl.constexpr):
    total = tl.zeros([16], tl.float32)
    for start in range(0, N, 16):
        i = start + tl.arange(0, 16)
        total += tl.load(X + (i + 5) % N, mask=i < N + FAULT, other=0.0)
    tl.store(Out, tl.sum(total, 0))
