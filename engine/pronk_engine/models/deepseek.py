"""DeepSeek-V4: compressed attention and routed experts, on an mHC residual."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from pronk_engine.cache import Cache
from pronk_engine.errors import StartupError
from pronk_engine.layers.attention import rope_table
from pronk_engine.layers.compressed import INDEXED, WINDOW_ONLY, CompressedAttention
from pronk_engine.layers.draft import check_draft_layer
from pronk_engine.layers.mlp import Apart, Mlp, MlpPieces, Moe
from pronk_engine.layers.streams import Streams, boundary
from pronk_engine.layers.vocabulary import Vocabulary
from pronk_engine.models.model import Sublayer, require
from pronk_engine.parallel.group import Group
from pronk_engine.parallel.share import Share
from pronk_engine.weights.reader import Weights
from pronk_engine.weights.source import SHORT_SCALES
from pronk_kernels.activation import Swiglu
from pronk_kernels.collectives.reduce import Exchange
from pronk_kernels.gemm.dense import linear
from pronk_kernels.gemm.fp8 import BLOCK
from pronk_kernels.layout import Layout
from pronk_kernels.mhc import STREAMS
from pronk_kernels.moe.routing import Router
from pronk_kernels.norm import rms_norm

NAMES = ("w1", "w3", "w2")  # gate, up and down


def _moe(config: Any, weights: Weights, hashed: bool) -> Moe:
    hidden, width, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
    top_k, form = config.num_experts_per_tok, Swiglu(config.swiglu_limit)
    mlps = [MlpPieces.named(weights.of_experts[f"experts.{index}"], hidden, width, NAMES) for index in range(count)]
    apart, group = None, weights.group
    if weights.is_fp4(mlps[0].gate):  # the shared expert never is, so it cannot be one more of them
        # Where ranks are too many for each to have whole scale blocks of it, several hold the same.
        slices = math.gcd(group.size, -(-width // BLOCK))
        shared = replace(weights["shared_experts"], group=Group(group.rank % slices, slices))
        apart = Apart(Mlp(shared, hidden, width, form, NAMES), slices / group.size)
    else:
        mlps.append(MlpPieces.named(weights.of_experts["shared_experts"], hidden, width, NAMES))
    bias = None if hashed else weights.vector("gate.bias", count, torch.float32)
    table = weights.choices(weights.piece("gate.tid2eid", (config.vocab_size, top_k)), count) if hashed else None
    router = Router(top_k, bias, float(config.routed_scaling_factor), shared=not apart, root=True, table=table)
    return Moe(weights, weights.whole("gate", count, hidden), router, mlps, form, apart)


class Block:
    def __init__(self, config: Any, weights: Weights, cache: Cache, kind: str, table: Tensor, hashed: bool) -> None:
        self.attention = CompressedAttention(config, weights["attn"], cache, kind, table)
        moe = _moe(config, weights["ffn"], hashed)
        self.sublayers: list[Sublayer] = [self.attention, moe]
        self.boundaries = [
            boundary(config, weights, "hc_attn", "attn_norm", self.attention.takes_fp8),
            boundary(config, weights, "hc_ffn", "ffn_norm", moe.takes_fp8),
        ]


class Mtp:
    """The draft layer. It guesses on from the streams, which follow the head's input in each row of `hidden`."""

    def __init__(self, config: Any, weights: Weights, cache: Cache, vocabulary: Vocabulary, table: Tensor) -> None:
        check_draft_layer(weights, "e_proj")
        hidden, self.eps = config.hidden_size, config.rms_norm_eps
        self.vocabulary, self.width = vocabulary, (1 + STREAMS) * hidden
        self.gains = [weights.vector(f"{name}norm.weight", hidden) for name in "eh"]
        self.projections = [weights.matrix(weights.whole(f"{name}_proj", hidden, hidden)) for name in "eh"]
        self.block = Block(config, weights, cache, WINDOW_ONLY, table, hashed=False)
        self.boundaries = [self.block.boundaries[1], boundary(config, weights, "hc_head", "norm", last=True)]

    def remember(self, streams: Tensor, following: Tensor, layout: Layout, share: Share) -> None:
        """Caches the batch's positions, given the share's `streams` and the token `following` each."""
        self.block.attention.remember(self._open(streams, following).read, layout, share)

    def __call__(
        self, hidden: Tensor, tokens: Tensor, layout: Layout, count: int, draw: Callable[[Tensor, int], Tensor]
    ) -> None:
        share, streams = Share(self.vocabulary.group, layout, may_split=False), hidden[:, self.width // (1 + STREAMS) :]
        if not count:
            self.remember(streams, tokens, layout, share)
        for depth in range(count):
            opened = self._open(streams, tokens)
            x = opened.through(self.block.sublayers, self.boundaries, layout.ahead(depth), share, whole=True)
            streams, tokens = opened.values, draw(self.vocabulary.logits(x), depth)

    def _open(self, streams: Tensor, tokens: Tensor) -> Streams:
        embedded = self.vocabulary.embed(tokens)
        parts = zip((embedded, streams.reshape(-1, embedded.shape[1])), self.gains, self.projections, strict=True)
        y, values = (linear(rms_norm(part, gain, self.eps), projection) for part, gain, projection in parts)
        return Streams(y, self.block.boundaries[0], values.view(len(y), STREAMS, -1))


def _check(config: Any, for_gpu: bool) -> None:
    require(
        config,
        hidden_act=("silu",),
        attention_bias=(False,),
        mlp_bias=(False,),
        hc_mult=(STREAMS,),
        n_shared_experts=(1,),
        num_key_value_heads=(1,),
        norm_topk_prob=(True,),
        scoring_func=("sqrtsoftplus",),
        index_head_dim=(16, 32, 64, 128),
        compress_rates=({INDEXED: 4, "heavily_compressed_attention": 128},),
    )
    if for_gpu:
        require(config, head_dim=(512,), qk_rope_head_dim=(64,))
    if config.qk_rope_head_dim > min(config.head_dim, config.index_head_dim):
        raise StartupError("The config's qk_rope_head_dim must be at most its head_dim and its index_head_dim.")
    if config.num_attention_heads % (config.o_groups * (8 if for_gpu else 1)):
        raise StartupError("The config's o_groups must hold whole heads, and on a GPU a multiple of 8 each.")


class DeepseekV4:
    FP8: ClassVar[str] = r"\.(wq_[ab]|attn\.wkv|wo_[ab]|w[123]|[eh]_proj)\."
    ASSUMED: ClassVar[dict[str, object]] = {}

    def __init__(self, config: Any, weights: Weights, cache: Cache) -> None:
        _check(config, weights.for_gpu)
        weights, rotary = replace(weights, scales=SHORT_SCALES), config.qk_rope_head_dim
        # Base releases repeat the embedding and the head in the draft layer.
        self.skipped = r"^mtp\.0\.(emb|head)\." if cache.drafts else r"^mtp\."
        head = None if config.tie_word_embeddings else weights["head"]
        self.vocabulary = Vocabulary(config.vocab_size, config.hidden_size, weights["embed"], head)
        near = rope_table(config, rotary, weights.device, "main", beyond=cache.drafts)
        far = rope_table(config, rotary, weights.device, "compress")
        blocks = [
            Block(config, weights[f"layers.{index}"], cache, kind, near if kind == WINDOW_ONLY else far, mlp != "moe")
            for index, (kind, mlp) in enumerate(zip(config.layer_types, config.mlp_layer_types, strict=True))
        ]
        self.sublayers = [sublayer for block in blocks for sublayer in block.sublayers]
        self.boundaries = [each for block in blocks for each in block.boundaries]
        self.boundaries.append(boundary(config, weights, "hc_head", "norm", last=True))
        self.draft = Mtp(config, weights["mtp.0"], cache, self.vocabulary, near) if cache.drafts else None

    def __call__(self, tokens: Tensor, layout: Layout) -> Tensor:
        share = Share(self.vocabulary.group, layout, may_split=True)
        share.ids = share.take(tokens)
        streams = Streams(self.vocabulary.embed(share.ids), self.boundaries[0])
        hidden = streams.through(self.sublayers, self.boundaries[1:], layout, share, whole=bool(self.draft))
        if not self.draft:
            return share.gather(hidden)
        if len(tokens) > 1:
            self.draft.remember(streams.values, share.take(tokens.roll(-1)), layout, share)
        return share.gather(torch.cat([hidden, streams.values.flatten(1)], 1))

    def try_boundary(self, y: Tensor, exchange: Exchange | None) -> Tensor:
        return Streams(y, self.boundaries[1], exchange=exchange).values.flatten(1)
