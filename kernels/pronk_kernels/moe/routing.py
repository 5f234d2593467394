"""Chooses each token's experts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.gemm.by_head import MOST_ROWS, by_head
from pronk_kernels.gemm.dense import float32_linear
from pronk_kernels.op import LOWEST, follow, jit, op, ordered

PART = 512  # of a router's inputs


class Router(NamedTuple):
    """A routing rule. The chosen experts' scores are normalised to sum to `scale`."""

    top_k: int
    bias: Tensor | None = None  # [experts]: choose by sigmoid + bias, weigh by sigmoid. None: softmax for both
    scale: float = 1.0
    shared: bool = False  # every token also takes one more expert, numbered last, with weight 1
    terms: int = 1  # a logit is the sum of this many, `experts` apart: two bf16 terms stand for a float32 weight
    root: bool = False  # the root of a softplus takes the sigmoid's place
    table: Tensor | None = None  # [vocabulary, top_k] int32: with `root`, each token id's experts, and no bias


class Routes(NamedTuple):
    experts: Tensor  # [tokens, choices] int32, distinct within a token; -1 for padding
    weights: Tensor  # [tokens, choices] float32


def router_logits(x: Tensor, gate: Tensor) -> Tensor:
    """x @ gate^T, for `route`. A router has too few outputs to keep many SMs busy, so a small batch is cut along K."""
    (tokens, hidden), outputs = x.shape, len(gate)
    if x.is_cpu or tokens > MOST_ROWS or hidden % PART:
        return float32_linear(x, gate)[:, None]
    logits = x.new_empty(tokens, hidden // PART, outputs, dtype=torch.float32)
    by_head(x.unflatten(1, (-1, PART)), gate.view(outputs, -1, PART).transpose(0, 1), logits)
    return logits


def route_reference(logits: Tensor, router: Router, live: Tensor, ids: Tensor | None = None) -> Routes:
    logits = logits.unflatten(2, (router.terms, -1)).sum((1, 2))
    scores = (
        F.softplus(logits).sqrt() if router.root else logits.softmax(-1) if router.bias is None else logits.sigmoid()
    )
    if router.table is None:
        experts = (logits if router.bias is None else scores + router.bias).topk(router.top_k).indices
    else:
        experts = router.table[ids].long()
    weights = scores.gather(1, experts)
    weights = weights / (weights.sum(-1, keepdim=True) + 1e-20) * router.scale
    if router.shared:
        experts, weights = F.pad(experts, (0, 1), value=logits.shape[1]), F.pad(weights, (0, 1), value=1)
    experts[live == 0] = -1
    return Routes(experts.int(), weights)


@op(reference=route_reference)
def route(logits: Tensor, router: Router, live: Tensor, ids: Tensor | None = None) -> Routes:
    """Routes float32 `logits` [tokens, parts, terms x experts], contiguous, whose parts add up like terms.

    Where int32 `live` [tokens] is 0, a token counts as padding. It gets no expert, and so costs no weight reads.
    A router with a table needs the tokens' `ids`.
    """
    (tokens, parts, width), choices = logits.shape, router.top_k + router.shared
    experts = width // router.terms
    routes = Routes(logits.new_empty(tokens, choices, dtype=torch.int32), logits.new_empty(tokens, choices))
    sizes = experts, parts * router.terms, router.top_k, choices, *map(triton.next_power_of_2, (experts, choices))
    rule = router.bias, router.table, None if router.table is None else ids, router.scale, router.root
    _route[(tokens,)](logits, live, *routes, *rule, *sizes, num_warps=1, launch_pdl=True)
    return routes


@jit("live", "ids")
def _route(
    logits: tl.tensor,
    live: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    scale: tl.tensor,
    ROOT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TERMS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOICE_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    expert, choice = tl.arange(0, EXPERT_BLOCK), tl.arange(0, CHOICE_BLOCK)
    exists = expert < EXPERTS
    if bias is not None:
        shift = tl.load(bias + expert, exists, 0.0)
    follow()
    is_live, total = tl.load(live + token) != 0, tl.zeros((EXPERT_BLOCK,), tl.float32)
    for term in tl.static_range(TERMS):
        total += tl.load(logits + (token * TERMS + term) * EXPERTS + expert, exists, 0.0)
    if table is None:
        merit = total if bias is None else _score(total, ROOT) + shift
        # The first test is false for NaN too: whatever the logits, the choices must be distinct and in range.
        rank = tl.where(exists, ordered(tl.where(merit > -1e30, merit, -1e30).to(tl.int32, bitcast=True)), LOWEST)
        chosen = tl.full((CHOICE_BLOCK,), EXPERTS, tl.int32)
        for turn in tl.static_range(TOP_K):
            best = tl.min(tl.where(rank == tl.max(rank), expert, EXPERTS))
            chosen = tl.where(choice == turn, best, chosen)
            rank = tl.where(expert == best, LOWEST, rank)
    else:
        chosen = tl.load(table + tl.load(ids + token) * TOP_K + choice, choice < TOP_K, EXPERTS)
    picked = tl.where(choice < TOP_K, tl.gather(total, tl.minimum(chosen, EXPERTS - 1), 0), -float("inf"))
    score = tl.exp(picked - tl.max(picked, 0)) if bias is None and not ROOT else _score(picked, ROOT)
    weight = tl.where(choice < TOP_K, score / (tl.sum(score, 0) + 1e-20) * scale, 1.0)
    place = token * CHOICES + choice
    tl.store(experts + place, tl.where(is_live, chosen, -1), mask=choice < CHOICES)
    tl.store(weights + place, weight, mask=choice < CHOICES)


@jit()
def _score(logit: tl.tensor, ROOT: tl.constexpr) -> tl.tensor:
    if ROOT:
        small = tl.exp(-tl.abs(logit))  # 1 + `small` would round most of a very small one away
        score = tl.sqrt(tl.maximum(logit, 0.0) + tl.where(small < 2**-7, small * (1 - small / 2), tl.log(1 + small)))
    else:
        score = tl.sigmoid(logit)
    return score
