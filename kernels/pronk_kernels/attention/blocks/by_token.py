"""Attention for a few tokens. A program takes one token's heads that share a KV head, over a split of their blocks.

Each warp attends to keys of its own, which it loads into registers, so none waits for another until the end. Tensors
have the warps as their first axis.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from pronk_kernels.attention.blocks.fragments import halves, interleave
from pronk_kernels.attention.blocks.merge import merge
from pronk_kernels.gluon import Constants, jit
from pronk_kernels.layout import Layout
from pronk_kernels.op import multiprocessors

WARPS = gl.constexpr(4)
MEMBERS = gl.constexpr(16)  # heads in an MMA
WIDEN = gl.constexpr("{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }")
# Two words' elements, in turns.
ZIP = "{{ .reg .b32 a; prmt.b32 a, $2, $3, {}; prmt.b32 $1, $2, $3, {}; mov.b32 $0, a; }}"
ZIP_BYTES, ZIP_HALVES = gl.constexpr(ZIP.format(0x5140, 0x7362)), gl.constexpr(ZIP.format(0x5410, 0x7632))


@dataclass(frozen=True)
class Plan(Constants):
    kv_heads: int
    group: int  # heads for each of those
    dim: int
    words: int  # int32s in a key
    block: int
    top: int
    splits: int
    keys: int  # that a warp takes in a step


_plan = cache(Plan)


def attend_by_token(q: Tensor, kv: Tensor, blocks: Tensor, layout: Layout, scale: float, out: Tensor) -> None:
    """`block_attention` into `out`, with `scale` in log2 units."""
    (tokens, heads, dim), (_, kv_heads, top), table = q.shape, blocks.shape, layout.page_table
    group, words = heads // kv_heads, kv.view(torch.int32)
    programs = kv_heads * triton.cdiv(group, MEMBERS.value)
    room = max(1, 2 * multiprocessors(q.device) // (tokens * programs))
    splits = min(top, 1 << room.bit_length() - 1)
    partial = q.new_empty(tokens, splits, heads, dim) if splits > 1 else out
    weights = q.new_empty(tokens, splits, heads, 2, dtype=torch.float32) if splits > 1 else None
    # Registers hold 32 rows of bf16 only while there is no running total.
    keys = 32 if kv.element_size() == 1 or splits == top else 16
    plan = _plan(kv_heads, group, dim, words.shape[3], layout.page_size, top, splits, keys)
    _attend_by_token[(splits, programs, tokens)](
        *(q, q.stride(0), words, blocks, partial, weights, scale),
        *(layout.positions, layout.token_slots, table, table.stride(0), plan),
        maxnreg=255,
        launch_pdl=True,
    )
    if weights is not None:
        merge(partial, weights, out)


@jit()
def _axis(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """0 to `SIZE`, along the second or third of three axes."""
    return gl.expand_dims(gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(3 - AXIS, LAYOUT)))[None, :], 3 - AXIS)


@jit()
def _load(kv: gl.tensor, run: gl.tensor, VALUES: gl.constexpr, P: gl.constexpr) -> Any:
    """A step's keys, or its even and its odd rows of values. `run` is twice a warp's first row, plus those it sees."""
    ROW: gl.constexpr = 2 * P.kv_heads * P.words
    VECTOR: gl.constexpr = min(4, P.words // (8 if VALUES else 4))
    # In an MMA, four neighbouring threads hold one key, but different pairs of rows of values.
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, VECTOR], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    run = gl.convert_layout(run, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)), True)[:, None][:, :, None]
    seen = run & 2 * P.keys - 1
    kv += ((run - seen).to(gl.uint32) >> 1).to(gl.int64) * ROW
    if VALUES:  # [warps, vectors of a row, pairs of rows x words of a vector]
        place = _axis(P.keys // 2 * VECTOR, 2, LAYOUT)
        row = place // VECTOR * 2
        kv += ROW // 2 + row * ROW + place % VECTOR + _axis(P.words // VECTOR, 1, LAYOUT) * VECTOR
        loaded = _stream(kv, row < seen), _stream(kv + ROW, row + 1 < seen)
    else:
        row = _axis(P.keys, 1, LAYOUT)
        loaded = _stream(kv + (row * ROW + _axis(P.words, 2, LAYOUT)), row < seen)
    return loaded


@jit()
def _stream(words: gl.tensor, seen: gl.tensor) -> gl.tensor:
    return gl.load(words, seen, 0, eviction_policy="evict_first")


@jit()
def _floats(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """What each word holds, on new last axes: two bf16s, or four E4M3 codes as float16."""
    if DTYPE.is_fp16():
        low, high = gl.inline_asm_elementwise(WIDEN, "=r,=r,r", [words], (gl.int32, gl.int32), True, 1)
        words = gl.join(low, high)
    return halves(words, DTYPE)


@jit()
def _key_operand(words: gl.tensor, DTYPE: gl.constexpr, RUN: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    """[warps, dim, keys], interleaved along dim."""
    return interleave(_floats(words, DTYPE).reshape(WARPS, P.keys, P.dim), RUN).permute(0, 2, 1)


@jit()
def _value_operand(
    even: gl.tensor, odd: gl.tensor, DTYPE: gl.constexpr, RUN: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    """[warps, keys, dim]. Of every eight runs along dim, it takes an element from each in turn."""
    low, high = gl.inline_asm_elementwise(
        ZIP_BYTES if DTYPE.is_fp16() else ZIP_HALVES, "=r,=r,r,r", [even, odd], (gl.int32, gl.int32), True, 1
    )
    values = _floats(gl.join(low, high), DTYPE).reshape(WARPS, P.dim // (8 * RUN), 8, P.keys // 2, RUN, 2)
    return values.permute(0, 3, 5, 1, 4, 2).reshape(WARPS, P.keys, P.dim)


@jit("table_stride")
def _attend_by_token(
    q: gl.tensor,
    q_stride: gl.tensor,
    kv: gl.tensor,
    blocks: gl.tensor,
    partial: gl.tensor,
    weights: gl.tensor,
    scale: gl.tensor,
    positions: gl.tensor,
    token_slots: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    P: gl.constexpr,
) -> None:
    STEPS: gl.constexpr = P.top * P.block // (P.splits * WARPS * P.keys)
    DTYPE: gl.constexpr = gl.float16 if P.words * 4 == P.dim else gl.bfloat16
    KEY_RUN: gl.constexpr = min(4 * P.dim // P.words, P.dim // 4)
    VALUE_RUN: gl.constexpr = min(KEY_RUN, P.dim // 8)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    QUERY: gl.constexpr = gl.BlockedLayout([1, 8], [256 // P.dim, P.dim // 8], [WARPS, 1], [1, 0])
    LIST: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [WARPS, 1], [1, 0])
    split, token = gl.program_id(0), gl.program_id(2).to(gl.int64)
    head, first = gl.program_id(1) % P.kv_heads, gl.program_id(1) // P.kv_heads * MEMBERS
    position = gl.load(positions + token)
    pages = page_table + gl.load(token_slots + token).to(gl.int64) * table_stride
    gdc_wait()
    gdc_launch_dependents()

    # All steps' rows are looked up at once, so the loop waits for nothing but keys and values.
    step = gl.arange(0, STEPS, gl.SliceLayout(0, LIST))[None, :]
    place = ((split * STEPS + step) * WARPS + gl.arange(0, WARPS, gl.SliceLayout(1, LIST))[:, None]) * P.keys
    block = gl.load(blocks + (token * P.kv_heads + head) * P.top + place // P.block)
    member = first + gl.arange(0, MEMBERS, gl.SliceLayout(1, QUERY))[:, None]
    q += token * q_stride + (head * P.group + member) * P.dim
    query = gl.load(q + gl.arange(0, P.dim, gl.SliceLayout(0, QUERY))[None, :], member < P.group, 0.0)
    seen = gl.maximum(gl.minimum(position + 1 - block * P.block - place % P.block, P.keys), 0)
    runs = (gl.load(pages + block, block >= 0, 0) * P.block + place % P.block) * 2 + gl.where(block >= 0, seen, 0)
    run, kv = gl.sum(gl.where(step == 0, runs, 0), 1), kv + head * P.words
    keys = _load(kv, run, False, P)
    even, odd = _load(kv, run, True, P)

    # The barrier in here also holds those loads ahead of the first MMA: ptxas would save registers by delaying some.
    query = interleave(query.to(gl.float32).to(DTYPE), KEY_RUN)
    query = gl.allocate_shared_memory(DTYPE, query.shape, gl.NVMMASharedLayout(min(128, 2 * P.dim), 16), query)
    query = query.load(gl.SliceLayout(0, LEFT))[None, :, :].broadcast_to(WARPS, MEMBERS, P.dim)
    peak = gl.full((WARPS, MEMBERS), -1e30, gl.float32, gl.SliceLayout(2, MMA))  # finite, so none seen is not NaN
    mass, total = gl.zeros_like(peak), gl.zeros((WARPS, MEMBERS, P.dim), gl.float32, MMA)
    for now in range(STEPS):
        count = gl.convert_layout(run & 2 * P.keys - 1, gl.SliceLayout(1, gl.SliceLayout(2, MMA)), True)
        run = gl.sum(gl.where(step == now + 1, runs, 0), 1)
        operand = gl.convert_layout(_key_operand(keys, DTYPE, KEY_RUN, P), RIGHT)
        scores = mma_v2(query, operand, gl.zeros((WARPS, MEMBERS, P.keys), gl.float32, MMA))
        keys = _load(kv, run, False, P)
        scores = gl.where(_axis(P.keys, 2, MMA) < count[:, None][:, :, None], scores * scale, -float("inf"))
        new_peak = gl.maximum(peak, gl.max(scores, 2))
        decay, scores = gl.exp2(peak - new_peak), gl.exp2(scores - new_peak[:, :, None])
        peak, mass = new_peak, mass * decay + gl.sum(scores, 2)
        operand = gl.convert_layout(_value_operand(even, odd, DTYPE, VALUE_RUN, P), RIGHT)
        total = mma_v2(gl.convert_layout(scores.to(DTYPE), LEFT), operand, total * decay[:, :, None])
        even, odd = _load(kv, run, True, P)

    total = total.reshape(WARPS, MEMBERS, P.dim // (8 * VALUE_RUN), VALUE_RUN, 8).permute(0, 1, 2, 4, 3)
    total = total.reshape(WARPS, MEMBERS, P.dim)
    result = ((token * P.splits + split) * P.kv_heads + head) * P.group + first
    _finish(total.to(gl.bfloat16), peak, mass, partial, weights, result, P.group - first)


@jit()
def _finish(
    total: gl.tensor,
    peak: gl.tensor,
    mass: gl.tensor,
    partial: gl.tensor,
    weights: gl.tensor,
    result: gl.tensor,
    heads: gl.tensor,
) -> None:
    """Joins the warps' results, and stores the first `heads` from `result` on. Normalised, if there are no weights."""
    DIM: gl.constexpr = total.shape[2]
    OUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // DIM, DIM // 8], [WARPS, 1], [1, 0])
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    totals = gl.allocate_shared_memory(
        total.dtype,
        [total.numel // DIM, DIM],
        gl.NVMMASharedLayout(min(128, 2 * DIM), 16),
        total.reshape(total.numel // DIM, DIM),
    )
    peaks = gl.allocate_shared_memory(gl.float32, [peak.numel], FLAT, peak.reshape(peak.numel))
    masses = gl.allocate_shared_memory(gl.float32, [mass.numel], FLAT, mass.reshape(mass.numel))
    member = gl.arange(0, MEMBERS, gl.SliceLayout(1, OUT))
    top = gl.full_like(member, -1e30, dtype=gl.float32)
    own: gl.tuple = ()
    for warp in gl.static_range(WARPS):
        own += (peaks.slice(warp * MEMBERS, MEMBERS).load(member.type.layout),)
        top = gl.maximum(top, own[warp])
    joint_mass, joint = gl.zeros_like(top), gl.zeros((MEMBERS, DIM), gl.float32, OUT)
    for warp in gl.static_range(WARPS):
        share = gl.exp2(own[warp] - top)
        joint_mass += share * masses.slice(warp * MEMBERS, MEMBERS).load(member.type.layout)
        joint += share[:, None] * totals.slice(warp * MEMBERS, MEMBERS).load(OUT).to(gl.float32)
    if weights is None:  # the heaviest key weighs 1, so the bound only matters when there is none
        joint *= (1 / gl.maximum(joint_mass, 0.5))[:, None]
    else:
        gl.store(weights + 2 * (result + member), top, member < heads)
        gl.store(weights + 2 * (result + member) + 1, joint_mass, member < heads)
    dims = gl.arange(0, DIM, gl.SliceLayout(0, OUT))[None, :]
    gl.store(partial + (result + member)[:, None] * DIM + dims, joint, (member < heads)[:, None])
