"""Where a flat batch's tokens sit: in their sequences, in the paged cache and in slots."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from pronk_kernels.op import jit

TILE = 64


class Span(NamedTuple):
    """One sequence's tokens in a batch: positions `start` to `start + count`."""

    slot: int
    start: int
    count: int  # type: ignore[assignment]  # hides tuple.count, which nobody needs here
    snapshot_at: int = 0
    snapshot_slot: int = 0
    scored: bool = False  # the model's output is read for all its tokens, not just the last
    drafts: int = 0  # all its tokens but the first, if they may yet be taken back
    kept: int = 0  # of the drafts in the sequence's last span: those before `start`

    @property
    def tiles(self) -> range:
        """The first position of each aligned tile that the span touches. A lone token and its drafts take none."""
        lone = self.count - self.drafts <= 1
        return range(0) if lone else range(self.start // TILE * TILE, self.start + self.count, TILE)


class Shape(NamedTuple):
    """A batch's sizes, padding included. Launch grids depend on these alone, so a CUDA graph can be replayed."""

    tokens: int
    seqs: int
    tiles: int  # 0 when every sequence has one token, but for drafts

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Shape":
        return cls(sum(span.count for span in spans), len(spans), sum(len(span.tiles) for span in spans))

    @property
    def offsets(self) -> list[int]:
        """Where each of a layout's arrays starts in its packed buffer, and then the buffer's size."""
        sizes = [self.tokens] * 4 + [self.seqs + 1] + [self.seqs] * 7 + [self.tiles] * 2
        # Triton compiles anew for a pointer that is not 16-byte aligned.
        return [0, *accumulate(size + -size % 4 for size in sizes)]


def pack(spans: Sequence[Span], page_table: NDArray[np.int32], page_size: int, shape: Shape) -> NDArray[np.int32]:
    """The arrays of a layout in one buffer, so that they reach the device in one copy."""
    *offsets, size = shape.offsets
    packed = np.zeros(size, np.int32)
    packed[offsets[-1] :] = -TILE
    positions, rows, token_slots, wanted, starts, *by_seq, tile_seqs, tile_positions = (packed[at:] for at in offsets)
    slots, firsts, counts, snapshot_at, snapshot_slots, scored, *drafts = np.array(spans, np.int32).reshape(-1, 8).T
    ends = counts.cumsum()
    total = int(ends[-1]) if spans else 0
    token_slots[:total] = slots.repeat(counts)
    positions[:total] = np.arange(total) + (firsts - ends + counts).repeat(counts)
    pages, places = np.divmod(positions[:total], page_size)
    rows[:total] = page_table[token_slots[:total], pages] * page_size + places
    wanted[:total] = scored.repeat(counts)
    wanted[ends - 1] = 1
    starts[1 : shape.seqs + 1], starts[1 : len(spans) + 1] = total, ends
    first_tiles, tile = [], 0
    for seq, span in enumerate(spans):
        first_tiles.append(tile)
        if tiles := span.tiles:
            tile_seqs[tile : tile + len(tiles)], tile_positions[tile : tile + len(tiles)] = seq, tiles
            tile += len(tiles)
    columns = firsts + counts, slots, snapshot_at, snapshot_slots, *drafts, np.array(first_tiles, np.int32)
    for array, values in zip(by_seq, columns, strict=True):
        array[: len(spans)] = values
    return packed


@dataclass(frozen=True)
class Layout:
    """A batch as kernels see it. Every tensor is int32, on the device.

    Sequences with one token go to an op's decode kernel, with their drafts if the op takes any. The others are cut
    into tiles of `TILE` positions, aligned to the start of the sequence, for its prefill kernel.

    Padding tokens have position 0, row 0 and slot 0. Their activations may be anything, NaN included, and so may
    cache rows that hold no token: mask such loads, since a zero weight does not cancel a NaN. Padding sequences
    have no tokens, and padding tiles end before position 0.
    """

    positions: Tensor  # [tokens]
    rows: Tensor  # [tokens]: page * page_size + position % page_size
    token_slots: Tensor  # [tokens]
    wanted: Tensor  # [tokens]: 1 where the model's output will be read
    starts: Tensor  # [seqs + 1]: each sequence's first token in the batch, then the count of real tokens
    lengths: Tensor  # [seqs]: tokens in the sequence, this batch's included
    slots: Tensor  # [seqs]
    snapshot_at: Tensor  # [seqs]: the length, a page boundary, at which slot state is also written to...
    snapshot_slots: Tensor  # [seqs]: ...this slot, unless it is 0
    drafts: Tensor  # [seqs]: these two as in `Span`
    kept: Tensor  # [seqs]
    first_tiles: Tensor  # [seqs]
    tile_seqs: Tensor  # [tiles]
    tile_positions: Tensor  # [tiles]
    page_table: Tensor  # [slots, pages a sequence], contiguous
    page_size: int  # for kernels, a multiple of TILE
    max_length: int  # no sequence is longer
    # For ops that plan on the host: the sequences' starts and counts, or none. The last count may include padding.
    known: tuple[Span, ...] = ()

    @classmethod
    def view(
        cls,
        packed: Tensor,
        shape: Shape,
        page_table: Tensor,
        page_size: int,
        max_length: int,
        known: tuple[Span, ...] = (),
    ) -> "Layout":
        """Names the parts of a buffer from `pack`, without copying."""
        offsets = iter(shape.offsets)

        def take(size: int) -> Tensor:
            return packed.narrow(0, next(offsets), size)

        return cls(
            positions=take(shape.tokens),
            rows=take(shape.tokens),
            token_slots=take(shape.tokens),
            wanted=take(shape.tokens),
            starts=take(shape.seqs + 1),
            lengths=take(shape.seqs),
            slots=take(shape.seqs),
            snapshot_at=take(shape.seqs),
            snapshot_slots=take(shape.seqs),
            drafts=take(shape.seqs),
            kept=take(shape.seqs),
            first_tiles=take(shape.seqs),
            tile_seqs=take(shape.tiles),
            tile_positions=take(shape.tiles),
            page_table=page_table,
            page_size=page_size,
            max_length=max_length,
            known=known,
        )

    @property
    def seqs(self) -> int:
        return self.slots.shape[0]

    @property
    def tiles(self) -> int:
        return self.tile_seqs.shape[0]

    def ahead(self, count: int) -> "Layout":
        """Each sequence `count` positions on, with no snapshots. It has no pages there, so only slots are right."""
        if not count:
            return self
        none = torch.zeros_like(self.snapshot_slots)
        return replace(self, positions=self.positions + count, lengths=self.lengths + count, snapshot_slots=none)

    @cached_property
    def spans(self) -> list[Span]:
        """The real sequences, read back to the host. For references only: this waits for the device."""
        counts = self.starts.diff()
        columns = (self.slots, self.lengths - counts, counts, self.snapshot_at, self.snapshot_slots)
        spans = map(Span, *(column.tolist() for column in (*columns, counts * 0, self.drafts, self.kept)))
        return [span for span in spans if span.count]

    def sequences(self) -> Iterator[tuple[slice, Span]]:
        """Each real sequence with its tokens' place in the batch. For references only."""
        first = 0
        for span in self.spans:
            yield slice(first, first + span.count), span
            first += span.count

    def pages(self, span: Span) -> Tensor:
        """The pages that hold a sequence, up to the end of this batch."""
        return self.page_table[span.slot, : -(-(span.start + span.count) // self.page_size)]

    def cached(self, cache: Tensor, span: Span) -> Tensor:
        """A sequence's rows of a paged `cache` of any type, up to the end of this batch. For references only."""
        return cache.view(torch.uint8)[self.pages(span)].view(cache.dtype).flatten(0, 1)[: span.start + span.count]


@jit()
def span_of(seq: tl.tensor, starts: tl.tensor, lengths: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's positions in this batch, `start` to `end`, and what turns one into a token index (int64)."""
    first = tl.load(starts + seq)
    end = tl.load(lengths + seq)
    start = end - (tl.load(starts + seq + 1) - first)
    return start, end, (first - start).to(tl.int64)
