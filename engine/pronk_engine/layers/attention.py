"""Grouped-query attention with rotary positions."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pronk_engine.cache import Cache
from pronk_engine.errors import StartupError
from pronk_engine.parallel.share import Share
from pronk_engine.weights.reader import Weights
from pronk_engine.weights.source import Piece
from pronk_kernels.attention.paged import paged_attention, store_kv
from pronk_kernels.gemm.dense import linear
from pronk_kernels.layout import Layout
from pronk_kernels.mhc import Normed
from pronk_kernels.rope import rope

FIXED_ROPE_TYPES = ("linear", "llama3", "yarn")  # the others change with a sequence's length, which a cache cannot


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def rope_table(config: Any, dim: int, device: torch.device, layers: str | None = None, beyond: int = 0) -> Tensor:
    """[positions, dim] in float32: cosines, then sines. `dim` is how many of a head's elements turn.

    `layers` names one of a config's several kinds of RoPE. The table goes so far `beyond` the model's last position.
    """
    parameters = config.rope_parameters[layers] if layers else config.rope_parameters
    kind, length = parameters["rope_type"], config.max_position_embeddings + beyond
    if kind == "default":
        frequencies, gain = 1 / parameters["rope_theta"] ** (torch.arange(0, dim, 2) / dim), 1.0
    elif kind in FIXED_ROPE_TYPES:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layers)
    else:
        raise StartupError(f"RoPE type {kind!r} is not supported. Supported: default, {', '.join(FIXED_ROPE_TYPES)}.")
    if device.type == "meta":
        return torch.empty(length, dim, device=device)
    angles = torch.arange(length, device=device)[:, None] * frequencies.to(device)
    return torch.cat([angles.cos(), angles.sin()], 1).mul_(gain)


class Heads:
    """One rank's heads, and its pieces of their projections. Where ranks outnumber KV heads, neighbours repeat one."""

    def __init__(self, config: Any, weights: Weights) -> None:
        hidden, dim, group = config.hidden_size, head_dim(config), weights.group
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.count = len(group.share(heads, "attention heads"))
        if group.size % kv_heads == 0:
            copied = group.rank * kv_heads // group.size
            mine = range(copied, copied + 1)
        else:
            mine = group.share(kv_heads, "key-value heads")
        self.kv_count, self.dim, self._weights = len(mine), dim, weights
        self._kv_shape, self._kv_rows = (kv_heads * dim, hidden), range(mine.start * dim, mine.stop * dim)
        self.q, self.out = weights.rows("q_proj", heads * dim, hidden), weights.columns("o_proj", hidden, heads * dim)
        self.k, self.v = self.by_kv_head("k_proj"), self.by_kv_head("v_proj")

    def by_kv_head(self, layer: str) -> Piece:
        """This rank's outputs of a linear layer that has one head for each KV head."""
        return self._weights.piece(f"{layer}.weight", self._kv_shape, self._kv_rows)


class Attention:
    def __init__(self, config: Any, weights: Weights, cache: Cache, rotations: Tensor, scale: float) -> None:
        if cache.fp8:
            raise StartupError("This model's attention has no FP8 cache. Leave --kv-cache-dtype at auto.")
        heads = Heads(config, weights)
        self.qkv, self.out = weights.matrix(heads.q, heads.k, heads.v), weights.matrix(heads.out)
        self.kv = cache.paged(2 * heads.kv_count, heads.dim)
        self.heads, self.rotated = heads.count, heads.count + heads.kv_count
        self.dim, self.rotations, self.scale = heads.dim, rotations, scale

    def __call__(self, x: Normed, layout: Layout, share: Share) -> Tensor:
        qkv = linear(share.gather(x.plain), self.qkv).unflatten(1, (-1, self.dim))
        rope(qkv[:, : self.rotated], self.rotations, layout.positions)
        store_kv(qkv[:, self.heads :], self.kv.data, layout)
        attended = paged_attention(qkv[:, : self.heads], self.kv.data, layout, self.scale)
        return share.reduce(linear(attended.flatten(1), self.out))
