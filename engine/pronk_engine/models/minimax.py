"""MiniMax-M3, text only: grouped-query attention over each token's best blocks, with routed experts."""

from collections.abc import Container
from typing import Any, ClassVar

import torch
from torch import Tensor

from pronk_engine.cache import Cache
from pronk_engine.errors import StartupError
from pronk_engine.layers.attention import Heads, rope_table
from pronk_engine.layers.draft import Draft
from pronk_engine.layers.mlp import Mlp, MlpPieces, Moe
from pronk_engine.layers.vocabulary import Vocabulary
from pronk_engine.models.model import Sublayer, require
from pronk_engine.parallel.share import Share
from pronk_engine.weights.reader import Weights
from pronk_kernels.activation import Swiglu
from pronk_kernels.attention.blocks import block_attention, select_blocks
from pronk_kernels.attention.heads import prepare_heads
from pronk_kernels.attention.paged import paged_attention
from pronk_kernels.collectives.reduce import Exchange
from pronk_kernels.gemm.dense import linear
from pronk_kernels.gemm.fp8 import FP8
from pronk_kernels.layout import Layout
from pronk_kernels.mhc import Normed
from pronk_kernels.moe.routing import Router
from pronk_kernels.norm import add_rms_norm, rms_norm


def _gain(weights: Weights, norm: str, size: int) -> Tensor:
    """Every norm multiplies by 1 + w. In bf16 that sum would lose most of a small w."""
    return weights.vector(f"{norm}.weight", size, torch.float32) + 1


def _head_gains(weights: Weights, dim: int, **heads: int) -> Tensor:
    """One row for each head, given how many heads each norm serves."""
    return torch.cat([_gain(weights, norm, dim).expand(count, dim) for norm, count in heads.items()])


class DenseAttention:
    """Its cache is never FP8, which `paged_attention` does not read. The release has only three such layers."""

    def __init__(self, config: Any, weights: Weights, cache: Cache, rotations: Tensor) -> None:
        heads = Heads(config, weights)
        self.projection, self.out = weights.matrix(heads.q, heads.k, heads.v), weights.matrix(heads.out)
        self.gains = _head_gains(weights, heads.dim, q_norm=heads.count, k_norm=heads.kv_count)
        self.kv = cache.paged(2 * heads.kv_count, heads.dim)
        self.count, self.dim, self.rotations, self.eps = heads.count, heads.dim, rotations, config.rms_norm_eps

    def __call__(self, x: Normed, layout: Layout, share: Share) -> Tensor:
        heads = linear(share.gather(x.plain), self.projection).unflatten(1, (-1, self.dim))
        prepare_heads(heads, self.gains, self.eps, self.rotations, self.kv.data, None, layout)
        attended = paged_attention(heads[:, : self.count], self.kv.data, layout, self.dim**-0.5)
        return share.reduce(linear(attended.flatten(1), self.out))


class SparseAttention:
    """Each KV head has an index head that chooses its blocks. All ranks keep the one index key, so none need talk."""

    def __init__(self, config: Any, weights: Weights, cache: Cache, rotations: Tensor) -> None:
        heads = Heads(config, weights)
        count, kv_count, dim = heads.count, heads.kv_count, heads.dim
        index = heads.by_kv_head("index_q_proj"), weights.whole("index_k_proj", dim, config.hidden_size)
        self.projection, self.out = weights.matrix(heads.q, *index, heads.k, heads.v), weights.matrix(heads.out)
        self.gains = _head_gains(weights, dim, q_norm=count, index_q_norm=kv_count, index_k_norm=1, k_norm=kv_count)
        dtype = FP8 if cache.fp8 else None
        self.kv, self.index_keys = cache.paged(2 * kv_count, dim, dtype=dtype), cache.paged(dim, dtype=dtype)
        self.count, self.kv_count, self.dim, self.rotations = count, kv_count, dim, rotations
        self.block, self.top, self.eps = config.index_block_size, config.index_topk_blocks, config.rms_norm_eps

    def __call__(self, x: Normed, layout: Layout, share: Share) -> Tensor:
        heads = linear(share.gather(x.plain), self.projection).unflatten(1, (-1, self.dim))
        prepare_heads(heads, self.gains, self.eps, self.rotations, self.kv.data, self.index_keys.data, layout)
        q, index_q = heads[:, : self.count], heads.narrow(1, self.count, self.kv_count)
        blocks = select_blocks(index_q, self.index_keys.data, layout, self.block, self.top)
        attended = block_attention(q, self.kv.data, blocks, layout, self.block, self.dim**-0.5)
        return share.reduce(linear(attended.flatten(1), self.out))


def _moe(config: Any, weights: Weights, form: Swiglu) -> Moe:
    hidden, width, count = config.hidden_size, config.intermediate_size, config.num_local_experts
    bias = weights.vector("e_score_correction_bias", count, torch.float32)
    terms = torch.float32.itemsize // weights.dtype.itemsize  # the release keeps its routers in float32
    router = Router(config.num_experts_per_tok, bias, float(config.routed_scaling_factor), shared=True, terms=terms)
    inner = weights.of_experts
    mlps = [MlpPieces.named(inner[f"experts.{index}"], hidden, width, ("w1", "w3", "w2")) for index in range(count)]
    mlps.append(MlpPieces.named(inner["shared_experts"], hidden, width))
    return Moe(weights, weights.whole("gate", count, hidden), router, mlps, form)


def _check(config: Any, weights: Weights, cache: Cache) -> None:
    require(
        config,
        use_gemma_norm=(True,),
        use_qk_norm=(True,),
        qk_norm_type=("per_head",),
        attention_output_gate=(False,),
        scoring_func=("sigmoid",),
        use_routing_bias=(True,),
        n_shared_experts=(1,),
        shared_intermediate_size=(config.intermediate_size,),
    )

    def need(key: str, value: int, allowed: Container[int], rule: str) -> None:
        if value not in allowed:
            raise StartupError(f"The config sets {key} to {value}, but {rule}.")

    experts = config.num_local_experts
    need("num_experts_per_tok", config.num_experts_per_tok, range(1, experts + 1), f"it must be from 1 to {experts}")
    if weights.for_gpu:
        need("head_dim", config.head_dim, [32, 64, 128], "on a GPU it must be 32, 64 or 128")
    if set(config.layer_types) == {"full_attention"}:
        return
    # Each by the release's key, then by the one that transformers saves it under.
    index_dim, index_heads = "sparse_index_dim (index_head_dim)", "sparse_num_index_heads (index_n_heads)"
    block, top = "sparse_block_size (index_block_size)", "sparse_topk_blocks (index_topk_blocks)"
    need(index_dim, config.index_head_dim, [config.head_dim], "it must equal head_dim")
    need(index_heads, config.index_n_heads, [config.num_key_value_heads], "it must equal num_key_value_heads")
    need("sparse_local_block (index_local_blocks)", config.index_local_blocks, [1], "Pronk supports only 1")
    need(block, config.index_block_size, range(1, 2**31), "it must be positive")
    need(top, config.index_topk_blocks, range(1, 2**31), "it must be positive")
    if weights.for_gpu:
        need(block, config.index_block_size, [cache.page_size], f"on a GPU it must be a page, {cache.page_size} tokens")
        need(top, config.index_topk_blocks, [1 << bit for bit in range(7)], "on a GPU it must be a power of two to 64")
        most = 64 * config.num_key_value_heads
        need("num_attention_heads", config.num_attention_heads, range(most + 1), f"on a GPU it must be at most {most}")


def _rotated(config: Any) -> int:
    """How many of a head's elements RoPE turns. transformers ignores `rotary_dim`, whose default may exceed a head."""
    factor, dim = config.rope_parameters.get("partial_rotary_factor", 1.0), config.head_dim
    rotated = int(dim * factor) if isinstance(factor, int | float) and 0 < factor <= 1 else 0
    if not rotated or rotated % 2:
        raise StartupError(
            f"The config sets partial_rotary_factor to {factor!r}, but it must turn an even number of a head's "
            f"{dim} elements, from 2 to all of them."
        )
    if config.rotary_dim <= dim and config.rotary_dim != rotated:
        raise StartupError(
            f"The config's rotary_dim is {config.rotary_dim}, but a partial_rotary_factor of {factor} turns {rotated} "
            f"of a head's {dim} elements. Set both so that they agree."
        )
    return rotated


class MiniMax:
    FP8: ClassVar[str] = r"_proj\.|\.w[123]\."
    ASSUMED: ClassVar[dict[str, object]] = {
        "text_config.sparse_attention_config.use_sparse_attention": True,
        "text_config.sparse_attention_config.sparse_init_block": 0,
        "text_config.sparse_attention_config.sparse_score_type": "max",
    }
    draft: Draft | None = None

    def __init__(self, config: Any, weights: Weights, cache: Cache) -> None:
        _check(config, weights, cache)
        hidden, body = config.hidden_size, weights["language_model.model"]
        # The configs announce draft layers too, but no release holds their tensors.
        self.skipped = r"^(vision_tower|multi_modal_projector|patch_merge_mlp)\."
        head = None if config.tie_word_embeddings else weights["language_model.lm_head"]
        self.vocabulary = Vocabulary(config.vocab_size, hidden, body["embed_tokens"], head)
        self.eps = config.rms_norm_eps
        rotations = rope_table(config, _rotated(config), weights.device)
        form = Swiglu(float(config.swiglu_limit), float(config.swiglu_alpha), shift=1.0)
        self.sublayers: list[Sublayer] = []
        self.norms: list[Tensor] = []  # one before each sublayer, and one before the head
        for index, (attention, mlp) in enumerate(zip(config.layer_types, config.mlp_layer_types, strict=True)):
            layer = body[f"layers.{index}"]
            # The sparse type's name differs between versions of transformers.
            kind = DenseAttention if attention == "full_attention" else SparseAttention
            self.sublayers += [
                kind(config, layer["self_attn"], cache, rotations),
                Mlp(layer["mlp"], hidden, config.dense_intermediate_size, form)
                if mlp == "dense"
                else _moe(config, layer["block_sparse_moe"], form),
            ]
            self.norms += [_gain(layer, f"{name}_layernorm", hidden) for name in ("input", "post_attention")]
        self.norms.append(_gain(body, "norm", hidden))

    def __call__(self, tokens: Tensor, layout: Layout) -> Tensor:
        share = Share(self.vocabulary.group, layout, may_split=True)
        residual = self.vocabulary.embed(share.take(tokens))
        x = rms_norm(residual, self.norms[0], self.eps)
        for sublayer, norm in zip(self.sublayers, self.norms[1:], strict=True):
            if sublayer is self.sublayers[-1]:  # no token sees another from here on, so most need no experts
                share.live = layout.wanted[share.tokens]
            x = add_rms_norm(sublayer(Normed(x), layout, share), residual, norm, self.eps, 1.0, share.exchange)
        return share.gather(x)

    def try_boundary(self, y: Tensor, exchange: Exchange | None) -> Tensor:
        add_rms_norm(y, residual := y.new_zeros(y.shape), self.norms[0], self.eps, 1.0, exchange)
        return residual
