"""Log-probabilities of given tokens, and of the likeliest ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.op import jit, op, ordered

BLOCK = 2048
LAST = tl.constexpr(-(2**63))  # ranks below every token


def logprobs_reference(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    table = logits.log_softmax(-1)
    chosen = table.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0].masked_fill(tokens < 0, -torch.inf)
    values, ids = table.topk(top)
    return chosen, ids.int(), values


@op(reference=logprobs_reference)
def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """logits: [rows, vocab], float32, with any row stride. tokens: [rows], int32. `top` is 0 to vocab.

    Returns each token's log-probability, [rows], which is -inf for token -1; then the ids (int32) and the
    log-probabilities of each row's likeliest tokens, [rows, top], likeliest first and ties in any order.
    """
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, BLOCK)
    leaders, sums = logits.new_empty(rows, blocks, dtype=torch.int64), logits.new_empty(rows, blocks)
    chosen, ids, values = logits.new_empty(rows), tokens.new_empty(rows, top), logits.new_empty(rows, top)
    _summarise[rows, blocks](logits, leaders, sums, logits.stride(0), vocab, BLOCK)
    _select[(rows,)](
        logits, tokens, leaders, sums, chosen, ids, values, logits.stride(0), top, vocab, BLOCK,
        triton.next_power_of_2(blocks),
    )  # fmt: skip
    return chosen, ids, values


@jit()
def _ranks(logits: tl.tensor, block: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A block's logits, and distinct int64s that sort as they do and hold the token in their low half."""
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + tokens, tokens < VOCAB, -float("inf"))
    ranks = ordered(values.to(tl.int32, bitcast=True)).to(tl.int64)
    return values, tl.where(tokens < VOCAB, (ranks << 32) + tokens, LAST)


@jit()
def _log_sum_exp(values: tl.tensor) -> tl.tensor:
    peak = tl.maximum(tl.max(values), -3e38)  # finite, so that a block of -inf gives -inf and not NaN
    return peak + tl.log(tl.sum(tl.exp(values - peak)))


@jit()
def _summarise(
    logits: tl.tensor, leaders: tl.tensor, sums: tl.tensor, stride: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    values, ranks = _ranks(logits + row * stride, block, VOCAB, BLOCK)
    tl.store(leaders + row * tl.num_programs(1) + block, tl.max(ranks))
    tl.store(sums + row * tl.num_programs(1) + block, _log_sum_exp(values))


@jit("tokens", "top")
def _select(
    logits: tl.tensor,
    tokens: tl.tensor,
    leaders: tl.tensor,
    sums: tl.tensor,
    chosen: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    stride: tl.tensor,
    top: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    MAX_BLOCKS: tl.constexpr,
) -> None:
    """A tournament: takes the best of the blocks' leaders, then reads that one block again for its successor."""
    BLOCKS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    blocks = tl.arange(0, MAX_BLOCKS)
    normaliser = _log_sum_exp(tl.load(sums + row * BLOCKS + blocks, blocks < BLOCKS, -float("inf")))
    token = tl.load(tokens + row)
    tl.store(chosen + row, tl.where(token >= 0, tl.load(logits + tl.maximum(token, 0)) - normaliser, -float("inf")))
    field = tl.load(leaders + row * BLOCKS + blocks, blocks < BLOCKS, LAST)
    for place in range(top):
        best = tl.max(field)
        winner = best.to(tl.int32)
        tl.store(ids + row * top + place, winner)
        tl.store(values + row * top + place, tl.load(logits + winner) - normaliser)
        ranks = _ranks(logits, winner // BLOCK, VOCAB, BLOCK)[1]
        field = tl.where(field == best, tl.max(tl.where(ranks < best, ranks, LAST)), field)
