"""Runs the draft layer once a step has sampled, from a CUDA graph where there is one."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, product

import torch
from torch import Tensor

from pronk_engine.models.model import Drafting
from pronk_engine.runner.forward import LAST_SAMPLE, Forward
from pronk_engine.runner.graph import Graph
from pronk_engine.runner.head import mark
from pronk_engine.runner.sampler import Sampler
from pronk_engine.step import Chunk
from pronk_kernels.drafting import skip_accepted
from pronk_kernels.layout import Layout, Shape, Span


class Drafter:
    """Its batch has each chunk's last accepted position, whose next token the forward pass could not know.

    So it runs even if no drafts are wanted, to cache that position.
    """

    def __init__(self, draft: Drafting, forward: Forward, sampler: Sampler) -> None:
        self.draft, self.forward, self.sampler = draft, forward, sampler
        self.sizes = sorted({shape.seqs for shape, _ in forward.buckets if not shape.tiles})
        self.graphs: dict[tuple[int, int], Graph[None]] = {}  # by size and count of drafts
        most, capacity, embedding = forward.capacity.max_num_seqs, forward.capacity, draft.vocabulary.embedding
        # Every batch's inputs lie at the start of these.
        self.packed = forward.pack([], Shape(most, most, 0), (), ()).to(forward.device)
        self.hidden = embedding.new_zeros(most, draft.width)
        self.depths = torch.arange(1 + capacity.drafts).int()[:, None].repeat(1, most).to(forward.device)

    def __call__(self, hidden: Tensor, chunks: Sequence[Chunk], count: int) -> None:
        """Leaves `count` drafts in each chunk's slot. `hidden` is from the chunks' forward pass."""
        size = next((size for size in self.sizes if size >= len(chunks)), len(chunks))
        spans = [Span(c.slot, c.start + c.count - c.drafts - 1, 1, c.snapshot_at, c.snapshot_slot) for c in chunks]
        tokens = [LAST_SAMPLE if chunk.sample else chunk.following for chunk in chunks]
        sources = [end - c.drafts - 1 for c, end in zip(chunks, accumulate(c.count for c in chunks), strict=True)]
        packed = self.forward.pack(spans, Shape(size, size, 0), tokens, sources)
        self.packed[: len(packed)].copy_(packed, non_blocking=True)
        layout, own_tokens, own_sources = self._unpack(size)
        skip_accepted(hidden, own_sources, own_tokens, self.sampler.state, layout, self.hidden[:size])
        if graph := self.graphs.get((size, count)):
            graph()
        else:
            self._run(size, count)

    def read(self, chunks: Sequence[Chunk], count: int) -> Callable[[], dict[int, list[int]]]:
        """Starts to copy the drafts of the chunks that sample. The returned function waits for them."""
        held, finish = self.sampler.state.tokens.to("cpu", non_blocking=True, copy=True), mark(self.forward.device)

        def wait() -> dict[int, list[int]]:
            finish()
            rows = held[:, 1 : 1 + count].tolist()
            return {index: rows[chunk.slot] for index, chunk in enumerate(chunks) if chunk.sample}

        return wait

    def capture(self) -> None:
        """Records every size and count, once they are rehearsed and the forward passes are recorded."""
        self.packed.zero_()  # padding, at any size
        for size, count in product(reversed(self.sizes), range(len(self.depths))):
            self.graphs[size, count] = Graph(partial(self._run, size, count), self.forward.group, self.forward.pool)

    def _unpack(self, size: int) -> tuple[Layout, Tensor, Tensor]:
        shape = Shape(size, size, 0)
        first, capacity = shape.offsets[-1], self.forward.capacity
        layout = Layout.view(self.packed, shape, self.forward.device_table, capacity.page_size, capacity.max_model_len)
        return layout, self.packed.narrow(0, first, size), self.packed.narrow(0, first + size, size)

    def _run(self, size: int, count: int) -> None:
        layout, tokens, _ = self._unpack(size)
        depths = self.depths[: 1 + count, :size]
        positions = layout.lengths + depths[1:]  # the layer's position p takes token p + 1, and guesses p + 2

        def draw(logits: Tensor, depth: int) -> Tensor:
            return self.sampler.propose(logits, layout.slots, positions[depth], depths[depth], 1 + depth)

        self.draft(self.hidden[:size], tokens, layout, count, draw)
