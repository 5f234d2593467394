"""The peers' kernels for block-sparse attention with one KV head, each behind the same two calls.

They are told the batch's true lengths on the host, and get a page table no wider than those need.
"""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_bench import peers
from kernel_bench.block_check import TOP
from kernel_bench.inputs import PAGE
from pronk_kernels.gemm.fp8 import FP8
from pronk_kernels.layout import Layout


class Batch(NamedTuple):
    """Sequences of one length, with equally many tokens each. Tensors are int32."""

    table: Tensor  # [seqs, blocks]
    starts: Tensor  # [seqs + 1]
    lengths: Tensor  # [seqs]
    cached: Tensor  # [seqs]: tokens before the batch's
    visible: Tensor  # [tokens]: blocks up to the token's own
    queries: int  # tokens a sequence
    length: int
    decode: bool

    @classmethod
    def of(cls, layout: Layout, decode: bool) -> "Batch":
        """`layout` is as `lay_out` makes it, with known spans."""
        queries, table = layout.known[0].count, layout.page_table[layout.slots]
        cached, visible = layout.lengths - queries, layout.positions // PAGE + 1
        return cls(table, layout.starts, layout.lengths, cached, visible, queries, layout.max_length, decode)


class Peer(Protocol):
    def select(self, q: Tensor, keys: Tensor) -> Tensor:
        """As `select_blocks`, but q has the keys' type already."""

    def attend(self, q: Tensor, kv: Tensor, blocks: Tensor) -> Tensor:
        """As `block_attention`, with `blocks` from `select` or `ascending`."""


def ascending(blocks: Tensor) -> Tensor:
    """In the order that suits both peers: ascending, then -1."""
    return blocks.gather(2, blocks.where(blocks >= 0, 2**30).argsort(2))


def index_query(q: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded beforehand, as vLLM's fused norm leaves it. vLLM also leaves room for FlashInfer to read past its end."""
    return F.pad(q, (0, 0, 0, 0, 0, PAGE)).to(dtype)[: len(q)]


class Vllm:
    """vLLM's Triton kernels. On Hopper its prefill attention takes 16 tokens at a time; elsewhere it takes one."""

    def __init__(self, batch: Batch, tiled: bool = True) -> None:
        self.batch, self.tiled, self.tuned = batch, tiled, False

    def select(self, q: Tensor, keys: Tensor) -> Tensor:
        ops = peers.vllm_minimax("common.ops.index_topk")
        table, starts, lengths, cached, _, queries, length, decode = self.batch
        if self.tiled and not self.tuned:  # the untiled variant has the same indexer
            _retune((ops._topk_index_partial_kernel if decode else ops._topk_index_kernel).fn)
            self.tuned = True
        if decode:
            blocks = ops.minimax_m3_index_decode(q, keys, table, lengths, length, TOP, 0, 1, 1, queries, queries)
        else:
            scores = ops.minimax_m3_index_score(q, keys, table, starts, lengths, cached, queries, length, 1)
            blocks = ops.minimax_m3_index_topk(scores, starts, cached, queries, TOP, 0, 1)
        return torch.transpose(blocks, 0, 1)

    def attend(self, q: Tensor, kv: Tensor, blocks: Tensor) -> Tensor:
        table, starts, lengths, cached, _, queries, _, decode = self.batch
        ops = peers.vllm_minimax("nvidia.ops.sparse_prefill" if self.tiled and not decode else "common.ops.sparse_attn")
        out, scale = torch.empty_like(q), q.shape[2] ** -0.5
        shared = q, _by_head(kv), blocks.transpose(0, 1), table
        if decode:
            ops.minimax_m3_sparse_attn_decode(*shared, lengths, 1, scale, out, queries)
        else:
            ops.minimax_m3_sparse_attn(*shared, starts, lengths, cached, queries, 1, scale, out)
        return out


class FlashInfer:
    """FlashInfer's MSA kernels. Its attention, and its scores in prefill, need an FP8 cache.

    By default it prefers CuTe DSL kernels to its CUDA ones for FP8 scores in decode, and for attention in long prefill.
    """

    def __init__(self, batch: Batch, cute: bool = True) -> None:
        self.batch, self.cute = batch, cute

    def select(self, q: Tensor, keys: Tensor) -> Tensor:
        msa, (table, starts, lengths, cached, visible, queries, _, decode) = peers.flashinfer_msa(), self.batch
        scores = q.new_empty(1, table.shape[1], len(q), dtype=torch.float32)
        sizes = {"max_seqlen_q": queries, "batch_size": len(table), "q_offset": None if decode else cached}
        with self._preferring("_cute_proxy_decode_preferred"):
            msa.proxy_score_sm90(q, keys[:, None], starts, table, lengths, scores, kv_fp8=keys.dtype == FP8, **sizes)
        out = q.new_empty(len(q), 1, TOP, dtype=torch.int32)
        msa.topk_select_sm90(scores, TOP, out, num_valid_pages=visible, force_end_blocks=1)
        return out

    def attend(self, q: Tensor, kv: Tensor, blocks: Tensor) -> Tensor:
        msa, (table, starts, lengths, cached, _, queries, _, decode) = peers.flashinfer_msa(), self.batch
        shared, out = (q, *_by_head(kv).chunk(2, 3), blocks.view(1, len(q), TOP)), torch.empty_like(q)
        if decode:
            msa.sparse_decode_sm90(*shared, table, lengths, out, seqlen_q=queries)
        else:
            with self._preferring("_cute_prefill_preferred"):
                msa.sparse_prefill_sm90(*shared, starts, table, lengths, out, q_offset=cached)
        return out

    def _preferring(self, rule: str) -> AbstractContextManager[Any]:
        default = getattr(peers.flashinfer_msa(), rule)
        return patch.object(peers.flashinfer_msa(), rule, lambda *tensors: self.cute and default(*tensors))


def _retune(tuner: Any) -> None:
    """vLLM tunes its top-k once, whatever the shape, and would keep what was fastest for an earlier row."""

    def useful(configs: list[Any], arguments: dict[str, Any], **_: Any) -> list[Any]:
        # Sorting networks take seconds each to compile, and one that is twice as wide as the scores sorts padding.
        scores = max(64, arguments.get("chunk_blocks") or arguments["stride_s_n"])
        return [config for config in configs if config.kwargs["BLOCK_SIZE_K"] < 2 * scores]

    tuner.cache.clear()
    tuner.early_config_prune = useful


def _by_head(kv: Tensor) -> Tensor:
    """[pages, 1, page size, 2 * dim]. With one KV head, the peers' cache is ours."""
    return kv.view(len(kv), 1, PAGE, -1)
