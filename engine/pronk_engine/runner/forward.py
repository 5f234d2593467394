"""Turns chunks into a batch on the device, and runs the model on it, from a CUDA graph where there is one."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pronk_engine.models.model import Model
from pronk_engine.parallel.group import Group
from pronk_engine.runner.buckets import Bucket, graph_buckets
from pronk_engine.runner.graph import Graph, Pool
from pronk_engine.step import Capacity, Chunk
from pronk_kernels.batch import open_batch
from pronk_kernels.layout import Layout, Shape, Span, pack

LAST_SAMPLE = ~0  # stands for a token that only the device knows yet, as ~1 does for the slot's first draft


def upload(values: Sequence[object] | NDArray[np.int32], device: torch.device) -> Tensor:
    """Integers as int32 on the device, without waiting for it."""
    return _staged(np.asarray(values, np.int32), device).to(device, non_blocking=True)


def _staged(values: NDArray[np.int32], device: torch.device) -> Tensor:
    """Ready for a copy to `device` that does not wait. Torch keeps pinned memory until such a copy is done."""
    host = torch.from_numpy(values)
    return host.pin_memory() if device.type == "cuda" else host


class Forward:
    def __init__(self, model: Model, group: Group, capacity: Capacity, held: Tensor) -> None:
        """`held` has each slot's last sample and drafts."""
        self.model, self.group, self.capacity, self.held = model, group, capacity, held
        self.device = held.device
        # Batches are padded even if graphs are off, so that the results are the same to the bit.
        self.buckets = graph_buckets(capacity) if held.is_cuda else []
        self.graphs: dict[Bucket, tuple[Tensor, Graph[Tensor]]] = {}  # with their inputs
        self.pool: Pool | None = None
        self.first_drafts: dict[int, int] = {}  # by slot: the position of the first that its last chunk checked
        self.table = np.zeros((1 + capacity.max_num_seqs, -(-capacity.max_model_len // capacity.page_size)), np.int32)
        self.table_lengths = [0] * len(self.table)
        self.device_table = torch.zeros(self.table.shape, dtype=torch.int32, device=self.device)

    def clear(self, slot: int) -> None:
        """Empties a slot's page table, and forgets its drafts."""
        self.table_lengths[slot] = 0
        self.first_drafts.pop(slot, None)

    def __call__(self, chunks: Sequence[Chunk]) -> Tensor:
        """The final hidden states of the chunks' tokens, in order. Only scored ones and each chunk's last are sure."""
        self._add_pages(chunks)
        spans = [Span(c.slot, c.start, c.count, c.snapshot_at, c.snapshot_slot, bool(c.scored)) for c in chunks]
        if self.capacity.drafts:
            spans = list(map(self._checking, spans, chunks))
        shape = Shape.of(spans)
        bucket = next((bucket for bucket in self.buckets if bucket.holds(shape, spans)), None)
        if bucket is None:
            # Tokens that divide among the ranks spare each collective a padded copy.
            padding = -shape.tokens % self.group.size if self.buckets else 0
            bucket = Bucket(shape._replace(tokens=shape.tokens + padding), tuple(spans))
        packed = self.pack(spans, bucket.shape, chain.from_iterable(map(_tokens, chunks)))
        if bucket not in self.graphs:
            return self._run(packed, bucket)
        inputs, graph = self.graphs[bucket]
        inputs.copy_(packed, non_blocking=True)
        return graph()

    def rehearse(self, bucket: Bucket) -> Tensor:
        """Runs a batch of padding, which compiles the same kernels and takes the same memory as a real one."""
        return self._run(self.pack([], bucket.shape, ()), bucket)

    def capture(self, bucket: Bucket) -> None:
        """Records a rehearsed bucket. Capture the largest first."""
        packed = self.pack([], bucket.shape, ()).to(self.device)
        largest = next((graph.output for _, graph in self.graphs.values()), None)

        def run() -> Tensor:
            hidden = self._run(packed, bucket)  # an output of its own for each graph would add up to a gigabyte
            return hidden if largest is None else largest[: len(hidden)].copy_(hidden)

        graph = Graph(run, self.group, self.pool)
        self.graphs[bucket], self.pool = (packed, graph), graph.pool

    def _add_pages(self, chunks: Sequence[Chunk]) -> None:
        """The device learns of a page from the first token that it writes there. Only a prefix hit's must be sent."""
        reused: list[tuple[int, int]] = []
        for chunk in chunks:
            if pages := chunk.new_pages:
                first = self.table_lengths[chunk.slot]
                self.table[chunk.slot, first : first + len(pages)] = pages
                self.table_lengths[chunk.slot] += len(pages)
                before = max(0, chunk.start // self.capacity.page_size - first)
                reused += enumerate(pages[:before], chunk.slot * self.table.shape[1] + first)
        if reused:
            where, what = upload(reused, self.device).unbind(1)
            self.device_table.view(-1).index_copy_(0, where.long(), what)

    def pack(self, spans: Sequence[Span], shape: Shape, *columns: Iterable[int]) -> Tensor:
        """The layout and then each column, padded to a value for each token, on the host."""
        padded = (np.fromiter(chain(column, repeat(0)), np.int32, shape.tokens) for column in columns)
        return _staged(np.concatenate([pack(spans, self.table, self.capacity.page_size, shape), *padded]), self.device)

    def _checking(self, span: Span, chunk: Chunk) -> Span:
        """The span with its drafts, and with those of the slot's last chunk that have proved right."""
        kept = span.start - self.first_drafts.pop(span.slot, span.start)
        if chunk.drafts:
            self.first_drafts[span.slot] = span.start + 1
        return span._replace(drafts=chunk.drafts, kept=min(max(kept, 0), self.capacity.drafts))

    def _run(self, packed: Tensor, bucket: Bucket) -> Tensor:
        packed, (shape, known) = packed.to(self.device, non_blocking=True), bucket
        longest = max((span.start + span.count for span in known), default=self.capacity.max_model_len)
        layout = Layout.view(packed, shape, self.device_table, self.capacity.page_size, longest, known)
        open_batch(tokens := packed[-shape.tokens :], self.held, layout)
        return self.model(tokens, layout)


def _tokens(chunk: Chunk) -> Sequence[int]:
    known = chunk.tokens or [LAST_SAMPLE]
    return [*known, *range(~1, ~1 - chunk.drafts, -1)] if chunk.drafts else known
