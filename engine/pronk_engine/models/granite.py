"""Granite MoE: Llama with routed experts and four constant multipliers."""

from typing import Any

from torch import Tensor

from pronk_engine.cache import Cache
from pronk_engine.layers.mlp import MlpPieces, Moe
from pronk_engine.models.llama import Llama
from pronk_engine.models.model import Sublayer
from pronk_engine.weights.reader import Weights
from pronk_kernels.layout import Layout
from pronk_kernels.moe.routing import Router


class GraniteMoe(Llama):
    def __init__(self, config: Any, weights: Weights, cache: Cache) -> None:
        super().__init__(config, weights, cache)
        self.embedding_scale = float(config.embedding_multiplier)
        self.residual_scale = float(config.residual_multiplier)
        self.logits_divisor = float(config.logits_scaling)

    def attention_scale(self, config: Any) -> float:
        return float(config.attention_multiplier)

    def mlp(self, config: Any, layer: Weights) -> Sublayer:
        weights, count = layer["block_sparse_moe"], config.num_local_experts
        hidden, width = config.hidden_size, config.intermediate_size
        mine = weights.of_experts.group.share(width, "expert channels")
        gate_up, down = (count, 2 * width, hidden), (count, hidden, width)
        mlps = [
            MlpPieces(
                weights.piece("input_linear.weight", gate_up, expert, mine),
                weights.piece("input_linear.weight", gate_up, expert, range(width + mine.start, width + mine.stop)),
                weights.piece("output_linear.weight", down, expert, range(hidden), mine),
            )
            for expert in (range(index, index + 1) for index in range(count))
        ]
        return Moe(weights, weights.whole("router.layer", count, hidden), Router(config.num_experts_per_tok), mlps)

    def __call__(self, tokens: Tensor, layout: Layout) -> Tensor:
        return super().__call__(tokens, layout) / self.logits_divisor
