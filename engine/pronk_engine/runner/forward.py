"""Turns chunks into a batch on the device, and runs the model on it, from a CUDA graph where there is one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pronk_engine.models.model import Model
from pronk_engine.parallel.group import Group
from pronk_engine.runner.buckets import graph_shapes
from pronk_engine.step import Capacity, Chunk
from pronk_kernels.layout import Layout, Shape, Span, pack

LAST_SAMPLE = -1  # stands for a token that only the device knows yet


def upload(values: Sequence[object] | NDArray[np.int32], device: torch.device) -> Tensor:
    """Integers as int32 on the device, without waiting for it. Torch keeps pinned memory until its copy is done."""
    host = torch.from_numpy(np.asarray(values, np.int32))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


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
        self.shapes = graph_shapes(capacity) if last_tokens.is_cuda else []
        self.graphs: dict[Shape, Graph] = {}
        self.table = np.zeros((1 + capacity.max_num_seqs, -(-capacity.max_model_len // capacity.page_size)), np.int32)
        self.table_lengths = [0] * len(self.table)
        self.device_table = torch.zeros(self.table.shape, dtype=torch.int32, device=self.device)

    def clear(self, slot: int) -> None:
        """Empties a slot's page table."""
        self.table_lengths[slot] = 0

    def __call__(self, chunks: Sequence[Chunk]) -> Tensor:
        """The final hidden states of the chunks' tokens, in order, and then any padding."""
        self._add_pages(chunks)
        spans = [Span(c.slot, c.start, c.count, c.snapshot_at, c.snapshot_slot) for c in chunks]
        tokens, seqs, tiles = exact = Shape.of(spans)
        fitting = (s for s in self.shapes if tokens <= s.tokens and seqs <= s.seqs and tiles <= s.tiles)
        shape = next(fitting, exact)
        packed = self._pack(spans, [token for chunk in chunks for token in chunk.tokens or [LAST_SAMPLE]], shape)
        if graph := self.graphs.get(shape):
            graph.packed.copy_(packed)
            graph.graph.replay()
            self.group.modelled_seconds += graph.modelled_seconds
            return graph.hidden
        longest = max(span.start + span.count for span in spans)
        return self._run(packed, shape, self.capacity.max_model_len if shape in self.shapes else longest)

    def rehearse(self, shape: Shape) -> Tensor:
        """Runs a batch of padding, which compiles the same kernels and takes the same memory as a real one."""
        return self._run(self._pack([], [], shape), shape, self.capacity.max_model_len)

    def capture(self, shape: Shape) -> None:
        """Records a rehearsed shape. Graphs share their memory, so capture the largest first."""
        packed, graph = self._pack([], [], shape), torch.cuda.CUDAGraph()
        pool = next(iter(self.graphs.values())).graph.pool() if self.graphs else None
        self.group.modelled_seconds = 0.0
        # NCCL's watchdog polls events from its own thread, which a global capture would forbid.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            hidden = self._run(packed, shape, self.capacity.max_model_len)
        graph.replay()  # the first replay uploads the graph, and is slow
        self.graphs[shape] = Graph(graph, packed, hidden, self.group.modelled_seconds)

    def _add_pages(self, chunks: Sequence[Chunk]) -> None:
        places: list[int] = []
        for chunk in chunks:
            first = chunk.slot * self.table.shape[1] + self.table_lengths[chunk.slot]
            places += range(first, first + len(chunk.new_pages))
            self.table_lengths[chunk.slot] += len(chunk.new_pages)
        if places:
            pages = [page for chunk in chunks for page in chunk.new_pages]
            self.table.put(places, pages)
            where, what = upload([places, pages], self.device)
            self.device_table.view(-1).index_copy_(0, where.long(), what)

    def _pack(self, spans: Sequence[Span], tokens: Sequence[int], shape: Shape) -> Tensor:
        padded = np.zeros(shape.tokens, np.int32)
        padded[: len(tokens)] = tokens
        return upload(np.concatenate([pack(spans, self.table, self.capacity.page_size, shape), padded]), self.device)

    def _run(self, packed: Tensor, shape: Shape, max_length: int) -> Tensor:
        layout = Layout.view(packed, shape, self.device_table, self.capacity.page_size, max_length)
        tokens = packed[-shape.tokens :]
        last = self.last_tokens.index_select(0, layout.token_slots)
        return self.model(torch.where(tokens == LAST_SAMPLE, last, tokens), layout)
