"""DeepSeek-V4's attention sublayer: a sliding window, and in most layers compressed entries."""

from typing import Any

import torch
from torch import Tensor

from pronk_engine.cache import Cache
from pronk_engine.parallel.share import Share
from pronk_engine.weights.reader import ROW_ALIGN, Weights
from pronk_kernels.attention.compressed.compress import Compressor, compress
from pronk_kernels.attention.compressed.far import attend_entries
from pronk_kernels.attention.compressed.window import Window, attend_window
from pronk_kernels.attention.indexer import drops_pools, select_pools
from pronk_kernels.gemm.dense import linear, plain_linear
from pronk_kernels.gemm.fp8 import Matrix
from pronk_kernels.layout import Layout
from pronk_kernels.mhc import Normed
from pronk_kernels.norm import rms_norm
from pronk_kernels.ring import keep_rows
from pronk_kernels.rope import norm_rope

WINDOW_ONLY, INDEXED = "sliding_attention", "compressed_sparse_attention"


class Entries:
    """One compressor and its cache."""

    def __init__(self, config: Any, weights: Weights, cache: Cache, kind: str, dim: int, table: Tensor, packed: bool):
        self.run, width = config.compress_rates[kind], dim * (2 if kind == INDEXED else 1)
        self.pieces = [weights.whole(name, width, config.hidden_size) for name in ("wkv", "wgate")]
        place_bias = weights.tensor(weights.piece("ape", (self.run, width)), dtype=torch.float32)
        self.compressor = Compressor(place_bias, weights.vector("norm.weight", dim), config.rms_norm_eps, table)
        self.width = 2 * width  # of its inputs
        self.values = cache.paged(dim + packed * table.shape[1], every=self.run, dtype=torch.uint8 if packed else None)
        self.scales = cache.paged(every=self.run, dtype=torch.float32) if packed else None

    @property
    def cached(self) -> Matrix:
        return Matrix(self.values.data, self.scales.data if self.scales else None)


class Indexer:
    """Chooses the entries that each token attends to, by keys of its own."""

    def __init__(self, config: Any, weights: Weights, cache: Cache, table: Tensor) -> None:
        self.heads, self.dim, self.budget = config.index_n_heads, config.index_head_dim, config.index_topk
        self.query = weights.matrix(weights.whole("wq_b", self.heads * self.dim, config.q_lora_rank))
        self.head_weights = weights.whole("weights_proj", self.heads, config.hidden_size)
        self.keys = Entries(config, weights["compressor"], cache, INDEXED, self.dim, table, packed=False)

    def __call__(self, q_latent: Tensor, head_weights: Tensor, layout: Layout, share: Share) -> Tensor:
        if drops_pools(layout, self.keys.run, self.budget):
            q = linear(q_latent, self.query).unflatten(1, (self.heads, self.dim))
            norm_rope(q, None, None, self.keys.compressor.table, layout.positions[share.tokens])
        else:
            q = q_latent.new_empty(len(q_latent), self.heads, self.dim)
        # The release scales the scores by two positive constants, which change no ranking.
        return select_pools(q, head_weights, self.keys.values.data, self.budget, layout, share.tokens.start)


class Memory:
    """What lies beyond a layer's window. Its compressors' inputs come from one product, and wait in one ring."""

    def __init__(self, config: Any, weights: Weights, cache: Cache, kind: str, table: Tensor) -> None:
        self.entries = Entries(config, weights["compressor"], cache, kind, config.head_dim, table, cache.fp8)
        self.indexer = Indexer(config, weights["indexer"], cache, table) if kind == INDEXED else None
        self.compressed = [self.entries, self.indexer.keys] if self.indexer else [self.entries]
        pieces = [piece for each in self.compressed for piece in each.pieces]
        if self.indexer:
            pieces.append(self.indexer.head_weights)
        self.projection = weights.tensor(*pieces, align=ROW_ALIGN)
        self.widths = [each.width for each in self.compressed]
        self.ring = cache.slot(self.entries.compressor.members + cache.drafts, sum(self.widths))

    def __call__(self, x: Tensor, q_latent: Tensor, layout: Layout, share: Share) -> list[Tensor]:
        """Caches the entries that the batch completes. Returns the share's choice of entries, if the layer chooses."""
        projected, width = plain_linear(x, self.projection), sum(self.widths)
        inputs = share.gather(projected[:, :width])
        parts = zip(self.compressed, inputs.split(self.widths, 1), self.ring.data.split(self.widths, 2), strict=True)
        for each, own, ring in parts:
            compress(own, ring, each.compressor, each.cached, layout)
        keep_rows(inputs, self.ring.data, layout)
        if not self.indexer:
            return []
        return [self.indexer(q_latent, projected.narrow(1, width, self.indexer.heads), layout, share)]


class CompressedAttention:
    """Ranks split the heads, in whole groups of the output projection. Each keeps all rows."""

    def __init__(self, config: Any, weights: Weights, cache: Cache, kind: str, table: Tensor) -> None:
        hidden, q_rank, dim, group = config.hidden_size, config.q_lora_rank, config.head_dim, weights.group
        all_heads, all_groups, out_rank = config.num_attention_heads, config.o_groups, config.o_lora_rank
        groups = len(group.share(all_groups, "output groups"))
        heads = group.share(all_heads, "attention heads")
        self.down = weights.matrix(weights.whole("wq_a", q_rank, hidden), weights.whole("wkv", dim, hidden))
        self.widths, self.takes_fp8, self.eps = [q_rank, dim], self.down.block_fp8, config.rms_norm_eps
        self.q_gain, self.row_gain = weights.vector("q_norm.weight", q_rank), weights.vector("kv_norm.weight", dim)
        self.query = weights.matrix(weights.rows("wq_b", all_heads * dim, q_rank))
        sinks = weights.tensor(weights.piece("attn_sink", [all_heads], heads), dtype=torch.float32)
        self.window = Window(config.sliding_window, sinks, dim**-0.5, table)
        self.ring = cache.slot(config.sliding_window + cache.drafts, dim)
        self.memory = None if kind == WINDOW_ONLY else Memory(config, weights, cache, kind, table)
        # Widened, since the release runs this product in bf16.
        by_group = weights.tensor(weights.rows("wo_a", all_groups * out_rank, all_heads // all_groups * dim))
        self.by_group = by_group.view(groups, out_rank, -1)
        self.out = weights.matrix(weights.columns("wo_b", hidden, all_groups * out_rank))

    def __call__(self, x: Normed, layout: Layout, share: Share) -> Tensor:
        q_latent, rows = linear(x.narrowest, self.down).split(self.widths, 1)
        q_latent = rms_norm(q_latent, self.q_gain, self.eps)
        chosen = self.memory(x.plain, q_latent, layout, share) if self.memory else []
        q_latent, rows, *chosen = share.gather_all(q_latent, rows, *chosen)
        norm_rope(rows[:, None], self.row_gain, self.eps, self.window.table, layout.positions)
        q = linear(q_latent, self.query).view(len(rows), -1, rows.shape[1])
        norm_rope(q, None, self.eps, self.window.table, layout.positions)
        far = None
        if self.memory:
            entries = self.memory.entries
            far = attend_entries(q, entries.cached, next(iter(chosen), None), entries.run, layout, self.window.scale)
        attended = attend_window(q, rows, self.ring.data, far, self.window, layout)
        keep_rows(rows, self.ring.data, layout)
        groups = attended.view(len(q), len(self.by_group), -1).unbind(1)
        return share.reduce(linear(torch.cat(list(map(plain_linear, groups, self.by_group)), 1), self.out))

    def remember(self, x: Normed, layout: Layout, share: Share) -> None:
        """Only caches the batch's rows, in a layer that has just a window."""
        rows = share.gather(linear(x.narrowest, self.down)[:, self.widths[0] :])
        norm_rope(rows[:, None], self.row_gain, self.eps, self.window.table, layout.positions)
        keep_rows(rows, self.ring.data, layout)
