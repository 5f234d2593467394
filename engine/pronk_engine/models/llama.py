"""Llama, and the models that share its layout, such as SmolLM2."""

from typing import Any, ClassVar

from torch import Tensor

from pronk_engine.cache import Cache
from pronk_engine.layers.attention import Attention, head_dim, rope_table
from pronk_engine.layers.draft import Draft
from pronk_engine.layers.mlp import Mlp
from pronk_engine.layers.vocabulary import Vocabulary
from pronk_engine.models.model import Sublayer, require
from pronk_engine.parallel.share import Share
from pronk_engine.weights.reader import Weights
from pronk_kernels.collectives.reduce import Exchange
from pronk_kernels.layout import Layout
from pronk_kernels.mhc import Normed
from pronk_kernels.norm import add_rms_norm, rms_norm


class Llama:
    FP8: ClassVar[str] = r"_proj\."
    ASSUMED: ClassVar[dict[str, object]] = {}
    draft: Draft | None = None
    embedding_scale = 1.0
    residual_scale = 1.0

    def __init__(self, config: Any, weights: Weights, cache: Cache) -> None:
        require(config, hidden_act=("silu",), attention_bias=(False,), mlp_bias=(False,))
        hidden, body = config.hidden_size, weights["model"]
        head = None if config.tie_word_embeddings else weights["lm_head"]
        self.skipped = r"rotary_emb\.inv_freq$|^lm_head\.weight$"  # old releases store both, even when tied
        self.vocabulary = Vocabulary(config.vocab_size, hidden, body["embed_tokens"], head)
        self.eps, self.group = config.rms_norm_eps, weights.group
        rotations, scale = rope_table(config, head_dim(config), weights.device), self.attention_scale(config)
        self.sublayers: list[Sublayer] = []
        self.norms: list[Tensor] = []  # one before each sublayer, and one before the head
        for index in range(config.num_hidden_layers):
            layer = body[f"layers.{index}"]
            self.sublayers += [Attention(config, layer["self_attn"], cache, rotations, scale), self.mlp(config, layer)]
            self.norms += [layer.vector(f"{name}_layernorm.weight", hidden) for name in ("input", "post_attention")]
        self.norms.append(body.vector("norm.weight", hidden))

    def attention_scale(self, config: Any) -> float:
        return float(head_dim(config) ** -0.5)

    def mlp(self, config: Any, layer: Weights) -> Sublayer:
        return Mlp(layer["mlp"], config.hidden_size, config.intermediate_size)

    def __call__(self, tokens: Tensor, layout: Layout) -> Tensor:
        share = Share(self.group, layout, may_split=False)
        residual = self.vocabulary.embed(tokens) * self.embedding_scale
        x = rms_norm(residual, self.norms[0], self.eps)
        for sublayer, norm in zip(self.sublayers, self.norms[1:], strict=True):
            y = sublayer(Normed(x), layout, share)
            x = add_rms_norm(y, residual, norm, self.eps, self.residual_scale, share.exchange)
        return x

    def try_boundary(self, y: Tensor, exchange: Exchange | None) -> Tensor:
        add_rms_norm(y, residual := y.new_zeros(y.shape), self.norms[0], self.eps, self.residual_scale, exchange)
        return residual
