"""Chooses each token's experts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.op import follow, jit, op


class Router(NamedTuple):
    """A routing rule. The chosen experts' scores are normalised to sum to `scale`."""

    top_k: int
    bias: Tensor | None = None  # [experts]: choose by sigmoid + bias, weigh by sigmoid. None: softmax for both
    scale: float = 1.0
    shared: bool = False  # every token also takes one more expert, numbered last, with weight 1
    terms: int = 1  # a logit is the sum of this many, `experts` apart: two bf16 terms stand for a float32 weight


class Routes(NamedTuple):
    experts: Tensor  # [tokens, choices] int32, distinct within a token; -1 for padding
    weights: Tensor  # [tokens, choices] float32


def route_reference(logits: Tensor, router: Router, live: Tensor) -> Routes:
    logits = logits.unflatten(1, (router.terms, -1)).sum(1)
    scores = logits.softmax(-1) if router.bias is None else logits.sigmoid()
    experts = (logits if router.bias is None else scores + router.bias).topk(router.top_k).indices
    weights = scores.gather(1, experts)
    weights = weights / (weights.sum(-1, keepdim=True) + 1e-20) * router.scale
    if router.shared:
        experts, weights = F.pad(experts, (0, 1), value=logits.shape[1]), F.pad(weights, (0, 1), value=1)
    experts[live == 0] = -1
    return Routes(experts.int(), weights)


@op(reference=route_reference)
def route(logits: Tensor, router: Router, live: Tensor) -> Routes:
    """Routes float32 `logits` [tokens, terms x experts].

    Where int32 `live` [tokens] is 0, a token counts as padding. It gets no expert, and so costs no weight reads.
    """
    tokens, experts = len(logits), logits.shape[1] // router.terms
    shape = (tokens, router.top_k + router.shared)
    routes = Routes(logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape))
    sizes = experts, router.terms, router.top_k, shape[1], *map(triton.next_power_of_2, (experts, shape[1]))
    _route[(tokens,)](logits, router.bias, live, *routes, router.scale, *sizes, num_warps=1, launch_pdl=True)
    return routes


@jit()
def _logits(first: tl.tensor, wanted: tl.tensor, EXPERTS: tl.constexpr, TERMS: tl.constexpr) -> tl.tensor:
    total = tl.load(first, mask=wanted, other=0.0)
    for term in tl.static_range(1, TERMS):
        total += tl.load(first + term * EXPERTS, mask=wanted, other=0.0)
    return total


@jit("live")
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    live: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TERMS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOICE_BLOCK: tl.constexpr,
) -> None:
    follow()
    token = tl.program_id(0)
    expert, choice = tl.arange(0, EXPERT_BLOCK), tl.arange(0, CHOICE_BLOCK)
    exists = expert < EXPERTS
    logits += token * TERMS * EXPERTS
    merit = _logits(logits + expert, exists, EXPERTS, TERMS)
    if bias is not None:
        merit = tl.sigmoid(merit) + tl.load(bias + expert, mask=exists, other=0.0)
    # The first test is false for NaN too: whatever the logits, the choices must be distinct and in range.
    merit = tl.where(exists, tl.where(merit > -1e30, merit, -1e30), -float("inf"))
    chosen = tl.full((CHOICE_BLOCK,), EXPERTS, tl.int32)
    for turn in tl.static_range(TOP_K):
        best = tl.argmax(merit, 0)
        chosen = tl.where(choice == turn, best, chosen)
        merit = tl.where(expert == best, -float("inf"), merit)
    picked = tl.where(choice < TOP_K, _logits(logits + chosen, choice < TOP_K, EXPERTS, TERMS), -float("inf"))
    score = tl.exp(picked - tl.max(picked, 0)) if bias is None else tl.sigmoid(picked)
    weight = tl.where(choice < TOP_K, score / (tl.sum(score, 0) + 1e-20) * scale, 1.0)
    place = token * CHOICES + choice
    tl.store(experts + place, tl.where(tl.load(live + token) != 0, chosen, -1), mask=choice < CHOICES)
    tl.store(weights + place, weight, mask=choice < CHOICES)
