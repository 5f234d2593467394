"""Causal grouped-query attention over a paged cache.

The cache is [pages, page size, 2 * kv heads, dim], contiguous. A row holds one token's keys, then its values.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.attention.merge import merge_splits
from pronk_kernels.layout import TILE, Layout, span_of
from pronk_kernels.op import jit, op

DECODE_HEADS = 16  # the fewest rows that tensor cores multiply
DECODE_PROGRAMS = 4 * 132  # enough loads in flight to fill the memory bus from Hopper's 132 SMs
GATHER_ROWS = 4096  # the reference copies out about this many rows at once, so that they stay in the CPU's cache


def store_kv_reference(kv: Tensor, cache: Tensor, layout: Layout) -> None:
    cache.view(-1, *kv.shape[1:]).index_copy_(0, layout.rows.long(), kv)


@op(reference=store_kv_reference)
def store_kv(kv: Tensor, cache: Tensor, layout: Layout) -> None:
    """Writes each token to its row of `cache`. kv: [tokens, 2 * kv heads, dim], with any token stride."""
    tokens, heads, dim = kv.shape
    _store_kv[tokens, triton.cdiv(heads * dim, 1024)](kv, cache, layout.rows, kv.stride(0), heads * dim, 1024)


@jit()
def _store_kv(
    kv: tl.tensor, cache: tl.tensor, rows: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(kv + token * stride + columns, columns < WIDTH)
    tl.store(cache + tl.load(rows + token).to(tl.int64) * WIDTH + columns, values, columns < WIDTH)


def paged_attention_reference(q: Tensor, cache: Tensor, layout: Layout, scale: float) -> Tensor:
    out = q.new_zeros(q.shape)
    lone = []
    for tokens, span in layout.sequences():
        end = span.start + span.count
        if span.count == 1:
            lone.append((end, span.slot, tokens.start))
            continue
        k, v = cache.index_select(0, layout.pages(span)).flatten(0, 1)[None, :end].transpose(1, 2).chunk(2, 1)
        visible = q.new_ones(span.count, end, dtype=torch.bool).tril_(span.start) if span.start else None
        out[tokens] = F.scaled_dot_product_attention(
            q[None, tokens].transpose(1, 2), k, v, visible, is_causal=visible is None, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)
    for group in _similar_lengths(lone):
        lengths, slots, indices = torch.tensor(group, device=q.device).unbind(1)
        pages = layout.page_table[:, : -(-group[0][0] // layout.page_size)].index_select(0, slots)
        out.index_copy_(0, indices, _decode_reference(q.index_select(0, indices), cache, pages, lengths, scale))
    return out


def _similar_lengths(sequences: list[tuple[int, int, int]]) -> Iterator[list[tuple[int, int, int]]]:
    """Groups tuples that start with a length, longest first, so that padding a group costs little."""
    group: list[tuple[int, int, int]] = []
    for sequence in sorted(sequences, reverse=True):
        if group and (group[0][0] > 1.25 * sequence[0] + 64 or group[0][0] * len(group) >= GATHER_ROWS):
            yield group
            group = []
        group.append(sequence)
    if group:
        yield group


def _decode_reference(q: Tensor, cache: Tensor, pages: Tensor, lengths: Tensor, scale: float) -> Tensor:
    """One query for each sequence. q: [seqs, heads, dim]. pages: [seqs, pages]. lengths: [seqs]."""
    rows = torch.arange(cache.shape[1], device=q.device).add(pages[:, :, None], alpha=cache.shape[1]).flatten(1)
    visible = torch.arange(rows.shape[1], device=q.device) < lengths[:, None]
    # A mask does not cancel a NaN that another request left behind, so pad with the sequence's own first row.
    kv = cache.flatten(0, 1).index_select(0, rows.where(visible, rows[:, :1]).flatten())
    k, v = kv.unflatten(0, rows.shape).transpose(1, 2).chunk(2, 1)
    # Heads that share their keys stand in for query positions, so the keys are read once.
    grouped = q.unflatten(1, (k.shape[1], -1))
    return F.scaled_dot_product_attention(grouped, k, v, visible[:, None, None], scale=scale).flatten(1, 2)


@op(reference=paged_attention_reference)
def paged_attention(q: Tensor, cache: Tensor, layout: Layout, scale: float) -> Tensor:
    """Each token attends to its sequence up to itself. The batch's own keys and values must be in `cache` already.

    q: [tokens, heads, dim], with any token stride and dim up to 256. Returns the same shape, contiguous.
    """
    _, heads, dim = q.shape
    kv_heads = cache.shape[2] // 2
    block = max(triton.next_power_of_2(dim), 16)
    out = q.new_empty(q.shape)
    shared = {
        "q": q,
        "cache": cache,
        "starts": layout.starts,
        "lengths": layout.lengths,
        "slots": layout.slots,
        "page_table": layout.page_table,
        "q_stride": q.stride(0),
        "table_stride": layout.page_table.stride(0),
        "scale": scale * math.log2(math.e),
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "DIM": dim,
        "PAGE": layout.page_size,
        "TILE": TILE,
        "BLOCK": block,
        "num_warps": 4 if block <= 128 else 8,
    }
    if layout.tiles:
        _prefill[heads, layout.tiles](out, layout.tile_seqs, layout.tile_positions, num_stages=3, **shared)

    head_blocks = kv_heads * triton.cdiv(heads // kv_heads, DECODE_HEADS)
    # Even a full batch is split, or one long sequence would finish far behind the rest.
    splits = min(max(DECODE_PROGRAMS // (layout.seqs * head_blocks), 4), 32)
    partial = q.new_empty(layout.seqs, splits, heads, dim, dtype=torch.float32)
    lse = q.new_empty(layout.seqs, splits, heads, dtype=torch.float32)
    # Looking up the page takes half the pipeline's stages, so five keep two tiles in flight.
    _decode[head_blocks, splits, layout.seqs](partial, lse, BLOCK_HEADS=DECODE_HEADS, num_stages=5, **shared)
    merge_splits(partial, lse, out, layout.starts)
    return out


@jit()
def _first_row(pages: tl.tensor, position: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """The cache row of a tile's first position. The others follow it, since a tile lies within one page."""
    return tl.load(pages + position // PAGE).to(tl.int64) * PAGE + position % PAGE


@jit()
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    stored: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    TO_VALUES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax, in log2 units, over the tile that `keys` points to.

    stored: which of its elements to load. visible: [queries, keys], or None if every query sees every key.
    """
    scores = tl.dot(query, tl.load(keys, stored, 0.0).T) * scale
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
    values = tl.load(keys + TO_VALUES, stored, 0.0)
    total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
    return new_peak, mass * decay + tl.sum(weights, 1), total


@jit("table_stride")
def _prefill(
    out: tl.tensor,
    tile_seqs: tl.tensor,
    tile_positions: tl.tensor,
    q: tl.tensor,
    cache: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One head of one tile of queries."""
    ROW: tl.constexpr = 2 * KV_HEADS * DIM
    head = tl.program_id(0)
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # later tiles see more keys, so start them first
    diagonal = tl.load(tile_positions + tile)
    if diagonal < 0:
        return
    seq = tl.load(tile_seqs + tile)
    start, end, to_token = span_of(seq, starts, lengths)
    pages = page_table + tl.load(slots + seq).to(tl.int64) * table_stride
    offsets, dims = tl.arange(0, TILE), tl.arange(0, BLOCK)[None, :]
    positions = diagonal + offsets[:, None]
    inside = (positions >= start) & (positions < end) & (dims < DIM)
    query = tl.load(q + (positions + to_token) * q_stride + head * DIM + dims, inside, 0.0)
    cache += head // (HEADS // KV_HEADS) * DIM
    elements = offsets[:, None] * ROW + dims

    peak = tl.full((TILE,), -float("inf"), tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, BLOCK), tl.float32)
    for position in range(0, diagonal, TILE):
        keys = cache + _first_row(pages, position, PAGE) * ROW + elements
        peak, mass, total = _attend(query, keys, dims < DIM, None, scale, peak, mass, total, ROW // 2)
    keys = cache + _first_row(pages, diagonal, PAGE) * ROW + elements
    stored, causal = (positions < end) & (dims < DIM), offsets[:, None] >= offsets[None, :]
    peak, mass, total = _attend(query, keys, stored, causal, scale, peak, mass, total, ROW // 2)
    tl.store(out + ((positions + to_token) * HEADS + head) * DIM + dims, total / mass[:, None], inside)


@jit("table_stride")
def _decode(
    partial: tl.tensor,
    lse: tl.tensor,
    q: tl.tensor,
    cache: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """One sequence's lone token, for heads that share their keys, over one split of those keys."""
    ROW: tl.constexpr = 2 * KV_HEADS * DIM
    GROUP: tl.constexpr = HEADS // KV_HEADS
    split, splits, seq = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    start, end, to_token = span_of(seq, starts, lengths)
    if end - start != 1:
        return
    kv_head = tl.program_id(0) % KV_HEADS
    members = tl.program_id(0) // KV_HEADS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    heads = kv_head * GROUP + members
    results = (seq.to(tl.int64) * splits + split) * HEADS + heads
    share = tl.cdiv(end, splits * TILE) * TILE
    if split * share >= end:
        tl.store(lse + results, -float("inf"), members < GROUP)
        return
    pages = page_table + tl.load(slots + seq).to(tl.int64) * table_stride
    offsets, dims = tl.arange(0, TILE), tl.arange(0, BLOCK)[None, :]
    inside = (members[:, None] < GROUP) & (dims < DIM)
    query = tl.load(q + (start + to_token) * q_stride + heads[:, None] * DIM + dims, inside, 0.0)
    cache += kv_head * DIM
    elements = offsets[:, None] * ROW + dims

    peak = tl.full((BLOCK_HEADS,), -float("inf"), tl.float32)
    mass = tl.zeros((BLOCK_HEADS,), tl.float32)
    total = tl.zeros((BLOCK_HEADS, BLOCK), tl.float32)
    for position in range(split * share, tl.minimum((split + 1) * share, end), TILE):
        keys = cache + _first_row(pages, position, PAGE) * ROW + elements
        present = position + offsets < end
        stored = present[:, None] & (dims < DIM)
        peak, mass, total = _attend(query, keys, stored, present[None, :], scale, peak, mass, total, ROW // 2)
    tl.store(partial + results[:, None] * DIM + dims, total / mass[:, None], inside)
    tl.store(lse + results, peak + tl.log2(mass), members < GROUP)
