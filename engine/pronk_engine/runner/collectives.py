"""Puts a model's custom collectives on trial, and gives its group those that pass."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pronk_engine.config import EngineConfig
from pronk_engine.layers.mlp import Moe
from pronk_engine.messages import Note
from pronk_engine.models.model import Model
from pronk_engine.parallel.share import SPLIT_TOKENS, Share
from pronk_engine.parallel.trial import Trial, judge
from pronk_engine.runner.device import shares_gpu
from pronk_kernels.collectives.reduce import MOST_TOKENS, Exchange
from pronk_kernels.gemm.fp8 import quantize
from pronk_kernels.layout import Layout, Shape, Span, pack
from pronk_kernels.mhc import Normed
from pronk_kernels.moe.mega import Mailbox

# A waiting kernel gives up no sooner than this: after its trial, one rank may still compile for longer than another.
LEAST_PATIENCE_SECONDS = 120


def adopt_collectives(config: EngineConfig, model: Model, most_tokens: int) -> list[Note]:
    """For real ranks on GPUs. Every rank must call it."""
    if config.disable_custom_all_reduce or config.nnodes > 1:
        reason = "--disable-custom-all-reduce is set" if config.nnodes == 1 else "they cannot cross nodes"
        return [(logging.INFO, f"No custom collective is used, as {reason}.")]
    group, embedding = model.vocabulary.group, model.vocabulary.embedding
    most_tokens += -most_tokens % group.size  # as batches are padded
    generator = torch.Generator(embedding.device).manual_seed(group.rank)

    def rows(count: int) -> Tensor:
        return embedding.new_empty(count, embedding.shape[1]).normal_(generator=generator)

    timed = not shares_gpu()  # ranks that take turns on one card are timed by their turns
    group.fused_reduce, note = judge(_all_reduce(model, rows), group, embedding.device, timed)
    notes, layers = [note], [layer for layer in model.sublayers if isinstance(layer, Moe) and layer.placement]
    if layers and not all(layer.fusable for layer in layers):
        notes.append((logging.INFO, "MegaMoE is not used, as it needs block FP8 experts and a hidden size in 256s."))
    elif layers and most_tokens >= SPLIT_TOKENS:
        group.mega_moe, note = judge(_mega(model, layers[0], rows, most_tokens), group, embedding.device, timed)
        notes.append(note)
    for custom in group.customs:
        custom.patience.fill_(max(config.step_timeout, LEAST_PATIENCE_SECONDS) * 10**9)
    return notes


def _all_reduce(model: Model, rows: Callable[[int], Tensor]) -> Trial[Exchange]:
    group, hidden = model.vocabulary.group, model.vocabulary.embedding.shape[1]

    def run(y: Tensor, exchange: Exchange | None) -> Tensor:
        y = y.clone()  # on both paths, since NCCL overwrites it
        return model.try_boundary(group.all_reduce(y) if exchange is None else y, exchange)

    sizes = [1 << bit for bit in range(MOST_TOKENS.value.bit_length())]
    opening = partial(Exchange.open, ranks=group.size, width=hidden)
    return Trial("The fused all-reduce", sizes, opening, lambda size: partial(run, rows(size)))


def _mega(model: Model, layer: Moe, rows: Callable[[int], Tensor], most: int) -> Trial[Mailbox]:
    group, device = model.vocabulary.group, layer.gate.device

    def draw(size: int) -> Callable[[Mailbox | None], Tensor]:
        spans, table = [Span(1, 0, size)], np.zeros((2, 1), np.int32)
        packed = torch.from_numpy(pack(spans, table, size, Shape.of(spans))).to(device)
        layout = Layout.view(packed, Shape.of(spans), torch.from_numpy(table), size, size)
        share = Share(group, layout, may_split=True)
        share.ids = layout.positions[share.tokens] % model.vocabulary.size
        x = rows(share.count)
        normed = Normed(x, quantize(x))

        def run(mailbox: Mailbox | None) -> Tensor:
            share.mailbox = mailbox
            return layer(normed, layout, share)

        return run

    sizes = [*(size for bit in range(0, most.bit_length(), 2) if (size := SPLIT_TOKENS << bit) < most), most]
    held, hidden, _ = layer.down.values.shape
    room, choices = most // group.size, layer.router.top_k + layer.router.shared
    return Trial("MegaMoE", sizes, lambda connect: Mailbox.open(connect, group.size, held, room, choices, hidden), draw)
