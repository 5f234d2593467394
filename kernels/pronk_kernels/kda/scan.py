"""Carries the state through prepared tiles, and writes the gated and normalised output.

The batch's tiles are cut into equal runs, so that one long sequence fills the SMs as well as many short ones do. What a
run does to a state is affine: S -> S D + S M + Z, with D the decay alone. Where a sequence goes on into the next run,
`_summarize` finds that map. `_scan` then gets to the start of its run through the maps before it.
"""

import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from pronk_kernels.kda.chunked import Prepared
from pronk_kernels.kda.inputs import KdaWeights, gated_norm
from pronk_kernels.layout import TILE, Layout, span_of
from pronk_kernels.op import follow, jit, multiprocessors


def scan(states: Tensor, prepared: Prepared, gate: Tensor, weights: KdaWeights, layout: Layout, out: Tensor) -> None:
    """The kernel before this must open with `follow`, and come after the one that wrote `prepared`."""
    heads, dim = states.shape[1:3]
    runs = max(1, min(multiprocessors(out.device) // heads, layout.tiles))
    values = min(dim, 64)
    maps = out.new_empty(runs, heads, 2, dim, dim)  # Z and M
    map_decays = states.new_empty(runs, heads, dim)
    # One block overwrites a sequence's slot while another may have yet to read it, so they read a copy.
    origins = states.new_empty(runs, heads, dim, dim)
    rows = _reader(prepared.rows, TILE, dim)
    shared = (
        *(prepared.decays, map_decays, origins, states, states.stride(0)),
        *(layout.slots, layout.starts, layout.lengths, layout.first_tiles, layout.tile_seqs, layout.tile_positions),
        *(layout.tiles, heads, dim, TILE),
    )
    _summarize[(2 * dim // values, heads, runs)](
        rows, _reader(prepared.rows, TILE, values), maps, *shared, values, launch_pdl=True
    )
    _scan[(1, heads, runs)](
        *(rows, _reader(prepared.scores, TILE, TILE), _reader(maps, dim, dim), prepared.epsilons),
        *(out, gate, gate.stride(0), weights.norm, layout.snapshot_at, layout.snapshot_slots, *shared),
        num_warps=8 if dim > 64 else 4,
        launch_pdl=True,
    )


def _reader(tensor: Tensor, *box: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor.flatten(0, -2), list(box))


@jit()
def _run(tile_seqs: tl.tensor, tile_positions: tl.tensor, tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tiles in a run, and where this block's begins and stops. Padding tiles are not shared out."""
    real, firsts = tl.zeros((256,), tl.int32), tl.zeros((256,), tl.int32)
    for offset in range(0, tiles, 256):
        tile = offset + tl.arange(0, 256)
        live = tl.load(tile_positions + tile, tile < tiles, -1) >= 0
        previous = tl.load(tile_seqs + tile - 1, (tile > 0) & (tile < tiles), -1)
        real += live
        firsts += live & (tl.load(tile_seqs + tile, tile < tiles) != previous)
    count = tl.sum(real)
    # A map costs about as much as a tile, so a sequence of n tiles is quickest in runs of the root of n.
    shortest = tl.sqrt(count / tl.maximum(tl.sum(firsts), 1) + 0.5).to(tl.int32)
    length = tl.maximum(tl.cdiv(count, tl.num_programs(2)), shortest)
    return length, tl.program_id(2) * length, tl.minimum((tl.program_id(2) + 1) * length, count)


@jit("tiles")
def _summarize(
    rows: tl.tensor_descriptor,
    value_rows: tl.tensor_descriptor,
    maps: tl.tensor,
    decays: tl.tensor,
    map_decays: tl.tensor,
    origins: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    first_tiles: tl.tensor,
    tile_seqs: tl.tensor,
    tile_positions: tl.tensor,
    tiles: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """VALUES rows of a map. Z is what becomes of a zero state; D + M, of the identity when all values are zero."""
    first_row, head = tl.program_id(0) * VALUES, tl.program_id(1)
    _, begin, stop = _run(tile_seqs, tile_positions, tiles)
    seq = tl.load(tile_seqs + stop, (begin < stop) & (stop < tiles), 0)
    goes_on = tl.load(tile_positions + stop, (begin < stop) & (stop < tiles), -1) >= 0
    first_tile, slot = tl.load(first_tiles + seq), tl.load(slots + seq).to(tl.int64)
    if goes_on & (first_tile < stop):
        narrow = maps.dtype.element_ty
        here = tl.program_id(2) * HEADS + head
        row, key = first_row + tl.arange(0, VALUES)[:, None], tl.arange(0, DIM)[None, :]
        is_origin = (first_tile >= begin) & (first_row < DIM)
        origin = tl.load(states + slot * state_stride + (head * DIM + row) * DIM + key, is_origin)
        state, total = tl.where(row == key + DIM, 1.0, 0.0), tl.full((1, DIM), 1.0, tl.float32)
        begin = tl.maximum(begin, first_tile)
        decay = tl.load(decays + (begin * HEADS + head) * DIM + key)
        for tile in range(begin, stop):
            index = tile * HEADS + head
            # Columns past DIM read as zero.
            fresh = value_rows.load([(index * 4 + 2) * TILE, first_row]).T.to(tl.float32)
            written = (fresh - tl.dot(state.to(narrow), rows.load([(index * 4 + 1) * TILE, 0]).T)).to(narrow)
            state = tl.dot(written, rows.load([(index * 4 + 3) * TILE, 0]), state * decay)
            total *= decay
            decay = tl.load(decays + (index + HEADS) * DIM + key)
        tl.store(origins + (here * DIM + row) * DIM + key, origin, is_origin)
        # D stays in float32: rounding a slow decay would compound from run to run.
        tl.store(maps + (here * 2 * DIM + row) * DIM + key, state - tl.where(row == key + DIM, total, 0.0))
        tl.store(map_decays + here * DIM + key, total, first_row == 0)
    follow()


@jit("tiles")
def _scan(
    rows: tl.tensor_descriptor,
    scores: tl.tensor_descriptor,
    maps: tl.tensor_descriptor,
    epsilons: tl.tensor,
    out: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.constexpr,
    norm: tl.tensor,
    snapshot_at: tl.tensor,
    snapshot_slots: tl.tensor,
    decays: tl.tensor,
    map_decays: tl.tensor,
    origins: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    first_tiles: tl.tensor,
    tile_seqs: tl.tensor,
    tile_positions: tl.tensor,
    tiles: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One head, through the sequences of one run. Products are transposed, so that the state stays in registers."""
    head = tl.program_id(1)
    narrow = out.dtype.element_ty
    row, value, key = tl.arange(0, TILE)[:, None], tl.arange(0, DIM)[:, None], tl.arange(0, DIM)[None, :]
    cell = (head * DIM + value) * DIM + key
    length, begin, stop = _run(tile_seqs, tile_positions, tiles)
    follow()
    while begin < stop:
        seq = tl.load(tile_seqs + begin)
        start, end, shift = span_of(seq, starts, lengths)
        slot, snapshot = tl.load(slots + seq).to(tl.int64), tl.load(snapshot_slots + seq).to(tl.int64)
        first_tile = tl.load(first_tiles + seq)
        tile_shift = first_tile - start // TILE
        end_tile, snapshot_tile = tl.cdiv(end, TILE) + tile_shift, tl.load(snapshot_at + seq) // TILE + tile_shift
        first_run = first_tile // length
        is_cut = end_tile > (first_run + 1) * length
        state = tl.load(tl.where(is_cut, origins + first_run * HEADS * DIM * DIM, states + slot * state_stride) + cell)
        for run in tl.range(first_run, tl.program_id(2), num_stages=3):
            index = run * HEADS + head
            added = maps.load([index * 2 * DIM, 0])
            kept = state * tl.load(map_decays + index * DIM + key) + added.to(tl.float32)
            state = tl.dot(state.to(narrow), maps.load([(index * 2 + 1) * DIM, 0]), kept)

        # A snapshot ends a leg: a branch in the loop over tiles would stop its loads running ahead.
        while begin < tl.minimum(end_tile, stop):
            pause = tl.minimum(tl.where((snapshot > 0) & (snapshot_tile > begin), snapshot_tile, end_tile), stop)
            decay = tl.load(decays + (begin * HEADS + head) * DIM + key)
            for tile in range(begin, pause):
                index, first = tile * HEADS + head, (tile - tile_shift) * TILE
                live = (row >= start - first) & (row < end - first)
                raw_gate = tl.load(gate + (first + shift) * gate_stride + (row * gate_stride + head * DIM + key), live)
                eps = tl.load(epsilons + index * TILE + row)
                before = state.to(narrow)
                known = tl.dot(before, rows.load([(index * 4 + 1) * TILE, 0]).T)
                fresh = rows.load([(index * 4 + 2) * TILE, 0]).T
                written = (fresh.to(tl.float32) - known).to(narrow)
                state = tl.dot(written, rows.load([(index * 4 + 3) * TILE, 0]), state * decay)
                result = tl.dot(before, rows.load([index * 4 * TILE, 0]).T)
                result = tl.dot(written, scores.load([index * TILE, 0]).T, result)
                decay = tl.load(decays + (tl.minimum(tile + 1, pause - 1) * HEADS + head) * DIM + key)
                # Joined with a later load, the result takes that load's layout, where a token's values share a warp.
                weight = tl.load(norm + key.broadcast_to(TILE, DIM))
                result, weight = tl.split(tl.join(result.to(narrow).T, weight.to(narrow)))
                result = gated_norm(result.to(tl.float32), raw_gate, weight, eps, DIM)
                tl.store(out + (first + shift) * HEADS * DIM + ((row * HEADS + head) * DIM + key), result, live)
            if (snapshot > 0) & (pause == snapshot_tile):
                tl.store(states + snapshot * state_stride + cell, state)
            if pause == end_tile:
                tl.store(states + slot * state_stride + cell, state)
            begin = pause
