"""GLM-5.3-Flash, text only: KDA and sparse MLA layers with routed experts, on an mHC residual."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from pronk_engine.cache import Cache
from pronk_engine.errors import StartupError
from pronk_engine.layers.draft import Draft, check_draft_layer
from pronk_engine.layers.mlp import Mlp, MlpPieces, Moe
from pronk_engine.layers.streams import Streams, boundary
from pronk_engine.layers.vocabulary import Vocabulary
from pronk_engine.models.model import Sublayer, require
from pronk_engine.parallel.group import Group
from pronk_engine.parallel.share import Share
from pronk_engine.weights.reader import ROW_ALIGN, Weights
from pronk_engine.weights.source import Piece
from pronk_kernels.activation import Swiglu
from pronk_kernels.attention.indexer import drops_pools, select_pools
from pronk_kernels.attention.pooling import Pooling
from pronk_kernels.attention.prepare import MlaCache, MlaNorms, prepare_mla
from pronk_kernels.attention.sparse_mla import absorbed_mla, masking_wins, sparse_mla
from pronk_kernels.collectives.reduce import Exchange
from pronk_kernels.gemm.by_head import by_head
from pronk_kernels.gemm.dense import linear
from pronk_kernels.gemm.fp8 import FP8, Matrix
from pronk_kernels.kda.attention import kda
from pronk_kernels.kda.chunked import LOWEST_BOUND
from pronk_kernels.kda.inputs import KdaInputs, KdaWeights
from pronk_kernels.layout import Layout
from pronk_kernels.mhc import STREAMS, Boundary, Normed
from pronk_kernels.moe.routing import Router
from pronk_kernels.norm import rms_norm


class Kda:
    takes_fp8 = False

    def __init__(self, config: Any, weights: Weights, cache: Cache) -> None:
        hidden, dim, taps = config.hidden_size, config.linear_head_dim, config.linear_conv_kernel_dim
        all_heads, group = config.linear_num_heads, weights.group
        heads, full = len(group.share(all_heads, "linear attention heads")), all_heads * dim

        def own(name: str, *shape: int) -> Piece:
            return weights.piece(name, shape, group.share(shape[0], name))

        self.projection = weights.tensor(
            *(weights.rows(f"{name}_proj", full, hidden) for name in "qkv"),
            *(weights.whole(f"{name}_a_proj", dim, hidden) for name in "fg"),
            weights.rows("b_proj", all_heads, hidden),
            align=ROW_ALIGN,
        )
        self.widths = [3 * heads * dim, 2 * dim, heads]
        self.gates = weights.tensor(*(weights.rows(f"{name}_b_proj", full, dim) for name in "fg")).view(2, -1, dim)
        conv = weights.tensor(*(own(f"{name}_conv1d.weight", full, 1, taps) for name in "qkv"))
        self.weights = KdaWeights(
            conv=conv[:, 0].T.contiguous(),
            log_rate=weights.tensor(own("A_log", all_heads), dtype=torch.float32),
            forget_bias=weights.tensor(own("dt_bias", full), dtype=torch.float32),
            norm=weights.vector("o_norm.weight", dim),
            lower_bound=float(config.linear_lower_bound),
            eps=config.rms_norm_eps,
        )
        self.out = weights.matrix(weights.columns("o_proj", hidden, full))
        self.states = cache.slot(heads, dim, dim, dtype=torch.float32)
        self.tails = cache.slot(taps - 1 + cache.drafts, 3 * heads * dim)
        self.writes = cache.slot(cache.drafts, heads, 3, dim, dtype=torch.float32) if cache.drafts else None

    def __call__(self, x: Normed, layout: Layout, share: Share) -> Tensor:
        projected = linear(share.gather(x.plain), Matrix(self.projection))
        qkv, low_rank, beta = projected[:, : sum(self.widths)].split(self.widths, 1)
        gates = qkv.new_empty(2, len(qkv), self.gates.shape[1])
        by_head(low_rank.unflatten(1, (2, -1)), self.gates, gates.transpose(0, 1))
        inputs, writes = KdaInputs(qkv, gates[0], beta, gates[1]), self.writes.data if self.writes else None
        y = kda(self.states.data, self.tails.data, inputs, self.weights, layout, writes)
        return share.reduce(linear(y, self.out))


class Indexer:
    """Chooses the pools of tokens that each token attends to."""

    def __init__(self, config: Any, weights: Weights, cache: Cache) -> None:
        hidden, dim = config.hidden_size, config.index_head_dim
        self.heads, self.dim, self.pool = config.index_n_heads, dim, config.index_kpool
        self.budget = config.index_topk // self.pool
        self.query = weights.matrix(weights.whole("wq_b", self.heads * dim, config.q_lora_rank))
        self.projection = weights.tensor(
            weights.whole("wk", dim, hidden),
            weights.piece("index_kpool_compress_gate", (dim, hidden)),
            weights.whole("weights_proj", self.heads, hidden),
            align=ROW_ALIGN,
        )
        place_bias = weights.tensor(weights.piece("index_kpool_compress_ape", (self.pool, dim)))
        norm = weights.vector("k_norm.weight", dim), weights.vector("k_norm.bias", dim)
        self.pooling = Pooling(*norm, place_bias, eps=1e-6)
        self.keys = cache.paged(dim, every=self.pool)
        self.tails = cache.slot(1 << (self.pool + cache.drafts - 1).bit_length(), 2 * dim)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's key and gate, and its heads' weights."""
        projected = linear(x, Matrix(self.projection))
        return projected[:, : 2 * self.dim], projected.narrow(1, 2 * self.dim, self.heads)

    def __call__(self, q_latent: Tensor, head_weights: Tensor, layout: Layout, first: int) -> Tensor:
        """Chooses for the batch's tokens from `first` on."""
        if drops_pools(layout, self.pool, self.budget):
            q = linear(q_latent, self.query).unflatten(1, (self.heads, self.dim))
        else:
            q = q_latent.new_empty(len(q_latent), self.heads, self.dim)
        # The release scales the scores by two positive constants, which change no ranking.
        return select_pools(q, head_weights, self.keys.data, self.budget, layout, first)


class MlaHeads:
    """The projections of one rank's heads."""

    def __init__(self, config: Any, weights: Weights) -> None:
        all_heads, k_dim, v_dim = config.num_attention_heads, config.qk_nope_head_dim, config.v_head_dim
        self.count = len(weights.group.share(all_heads, "attention heads"))
        self.query = weights.matrix(weights.rows("q_b_proj", all_heads * k_dim, config.q_lora_rank))
        up = weights.tensor(weights.rows("kv_b_proj", all_heads * (k_dim + v_dim), config.kv_lora_rank))
        self.up = up.unflatten(0, (self.count, -1))
        self.out = weights.matrix(weights.columns("o_proj", config.hidden_size, all_heads * v_dim))

    def queries(self, q_latent: Matrix) -> Tensor:
        return linear(q_latent, self.query).view(len(q_latent.values), self.count, -1)


class SparseMla:
    """Ranks split the heads, or the tokens if that is faster: all heads then share each gathered row."""

    def __init__(self, config: Any, weights: Weights, cache: Cache, may_split: bool = True) -> None:
        hidden, q_rank, rank = config.hidden_size, config.q_lora_rank, config.kv_lora_rank
        self.down = weights.matrix(
            weights.whole("q_a_proj", q_rank, hidden), weights.whole("kv_a_proj_with_mqa", rank, hidden)
        )
        self.ranks, self.takes_fp8 = [q_rank, rank], self.down.block_fp8
        self.own = self.all = MlaHeads(config, weights)
        if may_split and weights.group.size > 1:
            self.all = MlaHeads(config, replace(weights, group=Group()))
        gains = weights.vector("q_a_layernorm.weight", q_rank), weights.vector("kv_a_layernorm.weight", rank)
        self.norms = MlaNorms(*gains, config.rms_norm_eps, self.own.query.block_fp8 and self.all.query.block_fp8)
        self.indexer = Indexer(config, weights["indexer"], cache)
        self.latents = cache.paged(rank, dtype=FP8 if cache.fp8 else None)
        self.scales = cache.paged(dtype=torch.float32) if cache.fp8 else None
        self.scale = config.qk_nope_head_dim**-0.5

    def __call__(self, x: Normed, layout: Layout, share: Share) -> Tensor:
        return self.attend(*self.select(x, layout, share), layout, share)

    def remember(self, x: Normed, layout: Layout, share: Share) -> tuple[Normed, Tensor]:
        """Caches the batch's rows. Returns the share's query latents, and its weights for the indexer's heads."""
        q_latent, latent = linear(x.narrowest, self.down).split(self.ranks, 1)
        keys, head_weights = self.indexer.project(x.plain)
        latent, keys = share.gather_all(latent, keys)
        cache = MlaCache(self._cached(), self.indexer.keys.data, self.indexer.tails.data)
        return prepare_mla(q_latent, latent, keys, self.norms, self.indexer.pooling, cache, layout), head_weights

    def select(self, x: Normed, layout: Layout, share: Share) -> tuple[Normed, Tensor]:
        q_latent, head_weights = self.remember(x, layout, share)
        return q_latent, self.indexer(q_latent.plain, head_weights, layout, share.tokens.start)

    def query(self, x: Normed) -> Normed:
        return Normed(rms_norm(linear(x.narrowest, self.down)[:, : self.ranks[0]], self.norms.query, self.norms.eps))

    def attend(self, q_latent: Normed, pools: Tensor, layout: Layout, share: Share) -> Tensor:
        cache, pool = self._cached(), self.indexer.pool
        if share.split and not masking_wins(layout, self.own.count, self.scales is not None):
            q, positions = self.all.queries(q_latent.narrowest), layout.positions[share.tokens]
            attended = absorbed_mla(q, self.all.up, cache, pools, positions, pool, self.scale)
            return linear(attended.flatten(1), self.all.out)
        gathered, (pools,) = share.gather_matrix(q_latent.narrowest, pools)
        attended = sparse_mla(self.own.queries(gathered), self.own.up, cache, pools, pool, layout, self.scale)
        return share.reduce(linear(attended.flatten(1), self.own.out))

    def _cached(self) -> Matrix:
        return Matrix(self.latents.data, self.scales.data if self.scales else None)


def _moe(config: Any, weights: Weights) -> Moe:
    hidden, count = config.hidden_size, config.n_routed_experts
    bias = weights.vector("gate.e_score_correction_bias", count, torch.float32)
    router = Router(config.num_experts_per_tok, bias, float(config.routed_scaling_factor), shared=True)
    names = [*(f"experts.{index}" for index in range(count)), "shared_experts"]
    mlps = [MlpPieces.named(weights.of_experts[name], hidden, config.moe_intermediate_size) for name in names]
    return Moe(weights, weights.whole("gate", count, hidden), router, mlps, Swiglu(config.swiglu_limit))


def _check(config: Any) -> None:
    require(
        config,
        hidden_act=("silu",),
        attention_bias=(False,),
        hc_mult=(STREAMS,),
        n_group=(1,),
        n_shared_experts=(1,),
        norm_topk_prob=(True,),
        linear_head_dim=(16, 32, 64, 128),
        linear_conv_kernel_dim=(2, 4, 8),
        kv_lora_rank=(512,),
        index_head_dim=(16, 32, 64, 128),
        index_kpool=(2, 4, 8, 16),
        index_kpool_always_select_tail=(True,),
        indexer_types=(["full"] * config.num_hidden_layers,),
    )
    if not LOWEST_BOUND <= (config.linear_lower_bound or 0) < 0:
        raise StartupError(f"The config's gate_lower_bound must be negative, and {LOWEST_BOUND} at the least.")


class Glm:
    FP8: ClassVar[str] = r"(gate|up|down|q_a|q_b)_proj\.|kv_a_proj|\.(3|7|11|15|19|23|27|31|35|39|43|45)\..*o_proj"
    ASSUMED: ClassVar[dict[str, object]] = {}

    def __init__(self, config: Any, weights: Weights, cache: Cache) -> None:
        _check(config)
        hidden, body = config.hidden_size, weights["model.language_model"]
        draft_layer = rf"\.layers\.{config.num_hidden_layers}\."
        self.skipped = r"^model\.visual\." + ("" if cache.drafts else f"|{draft_layer}")
        head = None if config.tie_word_embeddings else weights["lm_head"]
        self.vocabulary = Vocabulary(config.vocab_size, hidden, body["embed_tokens"], head)
        self.sublayers: list[Sublayer] = []
        self.boundaries: list[Boundary] = []  # one before each sublayer, and one before the head
        for index, (attention, mlp) in enumerate(zip(config.layer_types, config.mlp_layer_types, strict=True)):
            layer = body[f"layers.{index}"]
            first = (Kda if attention == "linear_attention" else SparseMla)(config, layer["self_attn"], cache)
            second = (
                Mlp(layer["mlp"], hidden, config.intermediate_size, Swiglu(config.swiglu_limit))
                if mlp == "dense"
                else _moe(config, layer["mlp"])
            )
            self.sublayers += [first, second]
            self.boundaries += [
                boundary(config, layer, "hc_attn", "input_layernorm", first.takes_fp8),
                boundary(config, layer, "hc_ffn", "post_attention_layernorm", second.takes_fp8),
            ]
        # The head reads the streams' plain mean: a boundary whose four read gates are fixed at a quarter.
        last = self.boundaries[-1]
        quarter = torch.full_like(last.base, -math.log(1 / (1 / STREAMS - last.eps) - 1))
        norm = body.vector("norm.weight", hidden)
        self.boundaries.append(last._replace(base=quarter, scale=torch.zeros_like(last.scale), norm=norm, fp8=False))
        self.draft = None
        if cache.drafts:
            check_draft_layer(layer := body[f"layers.{config.num_hidden_layers}"], "eh_proj")
            mla = SparseMla(config, layer["self_attn"], cache, may_split=False)
            self.draft = Draft(layer, self.vocabulary, mla, _moe(config, layer["mlp"]), config.rms_norm_eps)

    def __call__(self, tokens: Tensor, layout: Layout) -> Tensor:
        share = Share(self.vocabulary.group, layout, may_split=True)
        streams = Streams(self.vocabulary.embed(share.take(tokens)), self.boundaries[0])
        hidden = share.gather(streams.through(self.sublayers, self.boundaries[1:], layout, share, bool(self.draft)))
        if self.draft and len(tokens) > 1:
            self.draft.remember(hidden, tokens.roll(-1), layout, share)
        return hidden

    def try_boundary(self, y: Tensor, exchange: Exchange | None) -> Tensor:
        return Streams(y, self.boundaries[1], exchange=exchange).values.flatten(1)
