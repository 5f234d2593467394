"""Turns chunks into a batch on the device, and runs the model on it, from a CUDA graph where there is one."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pronk_engine.models.model import Model
from pronk_engine.parallel.group import Group
from pronk_engine.runner.buckets import Bucket, graph_buckets
from pronk_engine.step import Capacity, Chunk
from pronk_kernels.layout import Layout, Shape, Span, pack
from pronk_kernels.pages import list_pages

LAST_SAMPLE = -1  # stands for a token that only the device knows yet


def upload(values: Sequence[object] | NDArray[np.int32], device: torch.device) -> Tensor:
    """Integers as int32 on the device, without waiting for it."""
    return _staged(np.asarray(values, np.int32), device).to(device, non_blocking=True)


def _staged(values: NDArray[np.int32], device: torch.device) -> Tensor:
    """Ready for a copy to `device` that does not wait. Torch keeps pinned memory until such a copy is done."""
    host = torch.from_numpy(values)
    return host.pin_memory() if device.type == "cuda" else host


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    packed: Tensor  # its input
    hidden: Tensor  # its output, valid until any graph runs again
    modelled_seconds: float


class Forward:
    def __init__(self, model: Model, group: Group, capacity: Capacity, last_tokens: Tensor) -> None:
        self.model, self.group, self.capacity, self.last_tokens = model, group, capacity, last_tokens
        self.device = last_tokens.device
        # Batches are padded even if graphs are off, so that the results are the same to the bit.
        self.buckets = graph_buckets(capacity) if last_tokens.is_cuda else []
        self.graphs: dict[Bucket, Graph] = {}
        self.table = np.zeros((1 + capacity.max_num_seqs, -(-capacity.max_model_len // capacity.page_size)), np.int32)
        self.table_lengths = [0] * len(self.table)
        self.device_table = torch.zeros(self.table.shape, dtype=torch.int32, device=self.device)

    def clear(self, slot: int) -> None:
        """Empties a slot's page table."""
        self.table_lengths[slot] = 0

    def __call__(self, chunks: Sequence[Chunk]) -> Tensor:
        """The final hidden states of the chunks' tokens, in order. Only scored ones and each chunk's last are sure."""
        self._add_pages(chunks)
        spans = [Span(c.slot, c.start, c.count, c.snapshot_at, c.snapshot_slot, bool(c.scored)) for c in chunks]
        shape = Shape.of(spans)
        bucket = next((bucket for bucket in self.buckets if bucket.holds(shape, spans)), None)
        if bucket is None:
            # Tokens that divide among the ranks spare each collective a padded copy.
            padding = -shape.tokens % self.group.size if self.buckets else 0
            bucket = Bucket(shape._replace(tokens=shape.tokens + padding), tuple(spans))
        packed = self._pack(spans, chain.from_iterable(chunk.tokens or [LAST_SAMPLE] for chunk in chunks), bucket.shape)
        if graph := self.graphs.get(bucket):
            graph.packed.copy_(packed, non_blocking=True)
            graph.graph.replay()
            self.group.modelled_seconds += graph.modelled_seconds
            return graph.hidden
        return self._run(packed, bucket)

    def rehearse(self, bucket: Bucket) -> Tensor:
        """Runs a batch of padding, which compiles the same kernels and takes the same memory as a real one."""
        return self._run(self._pack([], [], bucket.shape), bucket)

    def capture(self, bucket: Bucket) -> None:
        """Records a rehearsed bucket. Graphs share their memory, so capture the largest first."""
        packed, graph = self._pack([], [], bucket.shape).to(self.device), torch.cuda.CUDAGraph()
        largest = next(iter(self.graphs.values()), None)
        self.group.modelled_seconds = 0.0
        # NCCL's watchdog polls events from its own thread, which a global capture would forbid.
        with torch.cuda.graph(graph, largest.graph.pool() if largest else None, capture_error_mode="thread_local"):
            hidden = self._run(packed, bucket)
            if largest:  # an output of its own for each graph would add up to a gigabyte
                hidden = largest.hidden[: len(hidden)].copy_(hidden)
        graph.replay()  # the first replay uploads the graph, and is slow
        self.graphs[bucket] = Graph(graph, packed, hidden, self.group.modelled_seconds)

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

    def _pack(self, spans: Sequence[Span], tokens: Iterable[int], shape: Shape) -> Tensor:
        """The layout and then the tokens, on the host."""
        padded = np.fromiter(chain(tokens, repeat(0)), np.int32, shape.tokens)
        return _staged(np.concatenate([pack(spans, self.table, self.capacity.page_size, shape), padded]), self.device)

    def _run(self, packed: Tensor, bucket: Bucket) -> Tensor:
        packed, (shape, known) = packed.to(self.device, non_blocking=True), bucket
        longest = max((span.start + span.count for span in known), default=self.capacity.max_model_len)
        layout = Layout.view(packed, shape, self.device_table, self.capacity.page_size, longest, known)
        list_pages(self.device_table, layout)
        tokens = packed[-shape.tokens :]
        last = self.last_tokens.index_select(0, layout.token_slots)
        return self.model(torch.where(tokens == LAST_SAMPLE, last, tokens), layout)
